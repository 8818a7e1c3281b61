//! kubelet's config, unit and bootstrap credentials.

use super::Service;
use super::unit::{quote, surroundings};
use crate::file::File;
use crate::plan::{Login, NodePlan};
use agent_ports::{Content, Secret, paths};
use serde_json::{Value, json};

pub const UNIT: &str = "kubelet.service";

const UNIT_FILE: &str = "\
[Unit]
Description=kubelet, the Kubernetes node agent
Documentation=https://kubernetes.io/docs/
Wants=containerd.service
After=containerd.service
StartLimitIntervalSec=0

[Service]
ExecStart=kubelet
Restart=always
RestartSec=5

[Install]
WantedBy=multi-user.target
";

/// `embedded` is a digest of credentials that kubelet reads only at start.
pub fn service(node: &NodePlan, resolv_conf: &str, on_instance_store: bool, embedded: &str) -> Service {
    planned_service(node, resolv_conf, on_instance_store, embedded).or_kept(node, embedded)
}

fn planned_service(node: &NodePlan, resolv_conf: &str, on_instance_store: bool, embedded: &str) -> Service {
    let spec = &node.kubelet;
    let mounts = node
        .storage
        .data_volumes
        .iter()
        .map(|volume| &*volume.mount)
        .chain(on_instance_store.then_some(paths::KUBELET_DATA));
    let (more, mut settings) = surroundings(node, mounts);
    // On a disk that was cloned, systemd leaves kubelet stopped, and the agent first removes the other node's keys.
    settings += &format!(
        "ExecCondition=grep -qsxFf {} {}\n",
        paths::DISK_OWNER,
        paths::MACHINE_IDS.join(" ")
    );
    if let Some(given) = &spec.given {
        return Service::given(UNIT, given, (more, format!("{settings}# {embedded}\n")));
    }
    let mut config = json!({ "resolvConf": resolv_conf });
    crate::json::merge(&mut config, spec.config.clone());
    let flags: String = spec
        .flags
        .iter()
        .map(|(k, v)| format!(" \\\n  {}", quote(&format!("--{k}={v}"))))
        .collect();
    let mut files = vec![
        File::new(paths::KUBELET_CONFIG, Content::public(crate::yaml::write(&config))),
        unit_file(),
        pods_directory(paths::STATIC_PODS),
    ];
    if let Login::OwnCa(endpoint) | Login::Proof(endpoint, _) = &node.login {
        files.push(own_kubeconfig(endpoint));
    }
    files.extend(spec.ecr_provider.as_deref().map(credential_providers));
    files.extend(more);
    // With Type=exec the unit is active only once its process has kubelet's own environment.
    let mut settings = format!("Type=exec\nExecStart=\nExecStart=kubelet{flags}\n{settings}");
    if !embedded.is_empty() {
        settings += &format!("# {embedded}\n");
    }
    let mut service = Service::new(UNIT, files, &settings);
    for file in &mut service.files {
        file.content.mode &= node.mode_of_settings();
    }
    service
}

/// The drop-in gives it its command line.
pub fn unit_file() -> File {
    File::commented(format!("{}/{UNIT}", paths::UNITS), UNIT_FILE)
}

/// kubelet logs an error each second while the directory is missing. It skips names with a dot in front.
pub fn pods_directory(path: &str) -> File {
    File::new(format!("{path}/.bootstrap-agent"), Content::public(""))
}

fn credential_providers(program: &str) -> File {
    let provider = json!({
        "name": program,
        "apiVersion": "credentialprovider.kubelet.k8s.io/v1",
        "matchImages": crate::ecr::PRIVATE_HOSTS,
        "defaultCacheDuration": "12h",
    });
    File::new(
        paths::CREDENTIAL_PROVIDERS,
        Content::public(crate::yaml::write(&providers_config(provider))),
    )
}

pub fn providers_config(provider: Value) -> Value {
    json!({ "apiVersion": "kubelet.config.k8s.io/v1", "kind": "CredentialProviderConfig", "providers": [provider] })
}

/// `kubeReserved`, by EKS' formula.
pub fn reserved(cpus: u32, max_pods: u64, most_mib: u64) -> Value {
    let tenths_of_millicores = |core| match core {
        0 => 600_u64,
        1 => 100,
        2 | 3 => 50,
        _ => 25,
    };
    let cpu = (0..cpus.min(4096)).map(tenths_of_millicores).sum::<u64>() / 10;
    let memory = max_pods.saturating_mul(11).saturating_add(255).min(most_mib);
    json!({ "cpu": format!("{cpu}m"), "memory": format!("{memory}Mi"), "ephemeral-storage": "1Gi" })
}

pub fn ca_file(ca: &str) -> File {
    File::new(paths::CLUSTER_CA, Content::public(ca))
}

fn kubeconfig(path: &str, endpoint: &str, name: &str, user: Value) -> File {
    let cluster = json!({ "server": endpoint, "certificate-authority": paths::CLUSTER_CA });
    File::new(
        path,
        Content::private(crate::pki::kubeconfig::document(name, cluster, user)),
    )
}

pub fn bootstrap_kubeconfig(endpoint: &str, token: &Secret) -> File {
    kubeconfig(
        paths::BOOTSTRAP_KUBECONFIG,
        endpoint,
        "bootstrap",
        json!({ "token": token.expose() }),
    )
}

/// The kubeconfig of a node whose agent gets the certificate. kubelet reads the pair again when it is renewed.
fn own_kubeconfig(endpoint: &str) -> File {
    let [certificate, key] = ["crt", "key"].map(|ending| format!("{}.{ending}", paths::KUBELET_OWN_PAIR));
    kubeconfig(
        paths::KUBECONFIG,
        endpoint,
        "kubelet",
        json!({ "client-certificate": certificate, "client-key": key }),
    )
}
