//! The real API server of each release, with the flags and files that kubeadm and the agent make of a config.

use crate::server::{self, Server};
use crate::trial;
use agent_clients::kube;
use agent_model::json::{items, text};
use agent_model::pki::{Authority, EncryptionKeys, Subject, Usage};
use agent_model::{render, yaml};
use agent_ports::names::Version;
use agent_ports::{ApiAccess, Credential, Ports, Request, paths};
use serde_json::{Value, json};
use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::SystemTime;

const FLAGS: &str = r#"
[control_plane.api_server_flags]
service-account-issuer = ["https://z.example.com", "https://a.example.com"]
oidc-issuer-url = "https://127.0.0.1:1"
oidc-client-id = "prod"
oidc-groups-claim = "groups"
oidc-required-claim = ["hd=example.com"]
enable-admission-plugins = "AlwaysPullImages"
disable-admission-plugins = "ServiceAccount"
"#;

/// Puts the node's files under `root`, and returns the API server's flags.
pub fn set_up(kubeadm: &Path, version: Version, root: &Path, keys: &EncryptionKeys) -> Vec<String> {
    let config = agent_sim::example::CONFIG.replace("1.34.3", &version.to_string()) + FLAGS;
    let config = agent_frontends::native::load("cluster.toml", config.as_bytes())
        .unwrap()
        .config;
    let (node, files) = agent_sim::inputs::rendered(&config, "control-plane").unwrap();
    let moved = |text: &str| {
        let below = |folder: &str| format!("{}{folder}", root.display());
        text.replace("/etc/kubernetes", &below("/etc/kubernetes"))
            .replace("/var/log", &below("/var/log"))
    };
    fs::create_dir_all(moved(paths::PKI)).unwrap();
    for file in files
        .iter()
        .filter(|file| file.path.starts_with("/etc/kubernetes/bootstrap-agent"))
    {
        fs::write(moved(&file.path), &file.content.bytes).unwrap();
    }
    fs::write(moved(paths::ENCRYPTION_CONFIG), keys.api_server_config(true).expose()).unwrap();
    let mut spec = node.control_plane.clone().unwrap();
    spec.kubeadm["certificatesDir"] = moved(paths::PKI).into();
    spec.kubeadm["encryptionAlgorithm"] = "ECDSA-P256".into();
    spec.kubeadm["apiServer"]["certSANs"] = json!(["127.0.0.1"]);
    let etcd = [("main".to_owned(), vec!["https://127.0.0.1:2379".to_owned()])].into();
    fs::write(
        root.join("kubeadm.yaml"),
        render::kubeadm::config(&node, &spec, &etcd).content.bytes,
    )
    .unwrap();
    for phase in ["certs all", "control-plane apiserver --dry-run"] {
        let mut command = Command::new(kubeadm);
        command
            .args(["init", "phase"])
            .args(phase.split(' '))
            .args(["--config", "kubeadm.yaml"]);
        let ran = command
            .current_dir(root)
            .env("KUBEADM_INIT_DRYRUN_DIR", root.join("made"))
            .output()
            .unwrap();
        assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
    }
    let found = Command::new("find")
        .arg(root)
        .args(["-name", "kube-apiserver.yaml"])
        .output()
        .unwrap();
    let manifest = fs::read_to_string(String::from_utf8(found.stdout).unwrap().trim()).unwrap();
    let mut pod = yaml::object("kube-apiserver.yaml", &manifest).unwrap();
    render::kubeadm::restore_order_of_flags(&mut pod, &spec.kubeadm["apiServer"]["extraArgs"]);
    let words = items(&pod["spec"]["containers"][0]["command"]).skip(1).map(text);
    // This etcd has no TLS.
    let words = words.filter(|word| !word.starts_with("--etcd-"));
    let words = words.chain(["--etcd-servers=http://127.0.0.1:2379"]);
    let is_moved = |word: &str| word.contains(&*root.to_string_lossy());
    words
        .map(|word| if is_moved(word) { word.into() } else { moved(word) })
        .collect()
}

pub fn admin(root: &Path) -> ApiAccess {
    let read = |name: &str| fs::read(root.join("etc/kubernetes/pki").join(name)).unwrap();
    let authority = Authority::parse(&[read("ca.crt"), read("ca.key")].concat()).unwrap();
    let subject = Subject::new("admin", Some("system:masters"), Usage::Client);
    let issued = authority.issue(&subject, None, SystemTime::now()).unwrap();
    ApiAccess {
        endpoint: "https://127.0.0.1:6443".into(),
        server_name: None,
        ca: authority.certificates,
        credential: Credential::Certificate(issued.identity()),
    }
}

pub async fn status(ports: &Ports, access: &ApiAccess, path: &str, request: Request<'_>) -> u16 {
    let reply = ports.network.api(access, path, request).await;
    reply.map_or(0, |reply| reply.status)
}

fn pod_on_the_hosts_network() -> Value {
    let containers = json!([{ "name": "a", "image": "a" }]);
    json!({ "metadata": { "name": "a" }, "spec": { "hostNetwork": true, "containers": containers } })
}

#[tokio::test]
async fn every_protection_holds_in_each_release_beside_oidc_flags() {
    let kubeadms = trial::kubernetes("kubeadm", &["version", "--output=short"]);
    let Some((kubeadms, etcd_program)) = kubeadms.zip(trial::variable("REAL_ETCD")) else {
        return;
    };
    crate::isolation::enter_own_network().unwrap();
    let keys = EncryptionKeys::new([7; 32]);
    for (kubeadm, version) in kubeadms {
        let (ports, directory) = (&server::ports(), tempfile::tempdir().unwrap());
        let root = directory.path();
        let (_etcd, etcd) = server::etcd(&etcd_program, root, &[]).await;
        let flags = set_up(&kubeadm, version, root, &keys);
        let mut api = Server::start(kubeadm.with_file_name("kube-apiserver"), root, &flags);
        let admin = &admin(root);
        let anonymous = &ApiAccess {
            credential: Credential::Anonymous,
            ..admin.clone()
        };
        api.until(async || status(ports, anonymous, "/readyz", Request::Get).await == 200)
            .await;
        api.until(async || status(ports, admin, "/api/v1/namespaces/default", Request::Get).await == 200)
            .await;
        assert_eq!(
            status(ports, anonymous, "/version", Request::Get).await,
            401,
            "{version}"
        );
        assert_eq!(
            status(ports, admin, "/debug/pprof/", Request::Get).await,
            404,
            "{version}"
        );
        let discovery: Value = kube::get(ports, admin, "/.well-known/openid-configuration")
            .await
            .unwrap()
            .unwrap();
        assert_eq!(discovery["issuer"], "https://z.example.com");
        let signer = fs::read(root.join("etc/kubernetes/pki/sa.key")).unwrap();
        let signer = agent_model::pki::ServiceAccountKey::parse(&signer).unwrap();
        let [_, (path, ours)] = agent_model::pki::oidc::documents("https://z.example.com", &signer).unwrap();
        assert_eq!(kube::get(ports, admin, &format!("/{path}")).await.unwrap(), Some(ours));
        let words = ["config", "images", "list", "--config", "kubeadm.yaml"];
        let images = Command::new(&kubeadm)
            .args(words)
            .current_dir(root)
            .output()
            .unwrap()
            .stdout;
        let images = String::from_utf8(images).unwrap();
        assert!(
            images.contains(&format!("/kube-proxy:v{version}\n")) && images.contains("/coredns:v"),
            "{images}"
        );

        for (namespace, expected) in [("default", 403), ("kube-system", 201)] {
            let pods = format!("/api/v1/namespaces/{namespace}/pods");
            assert_eq!(
                status(ports, admin, &pods, Request::Post(&pod_on_the_hosts_network())).await,
                expected
            );
        }

        let secret = json!({ "metadata": { "name": "password" }, "stringData": { "key": "hunter2" } });
        kube::put(ports, admin, "/api/v1/namespaces/default/secrets", &secret)
            .await
            .unwrap();
        let is_encrypted = async || {
            etcd.all_values_begin_with(ports, "/registry/secrets/", &keys.prefix_in_etcd())
                .await
        };
        assert!(is_encrypted().await.unwrap());
        for plain in ["k8s\0plain", "{\"kind\": \"Secret\"}"] {
            etcd.put(ports, "/registry/secrets/old/plain", plain).await.unwrap();
            assert!(!is_encrypted().await.unwrap());
        }
        assert_eq!(
            etcd.keys_under(ports, "/registry/secrets/").await.unwrap(),
            ["default/password", "old/plain"]
        );

        let audit_log = || fs::read_to_string(root.join("var/log/kubernetes/audit/audit.log")).unwrap();
        api.until(async || audit_log().contains("\"name\":\"password\"")).await;
        assert!(!audit_log().contains("hunter2") && !audit_log().contains("aHVudGVyMg"));
    }
}
