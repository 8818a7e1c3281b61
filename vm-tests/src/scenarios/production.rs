//! A cluster whose network is an add-on, whose images come through a mirror with a login, and whose users log in by OIDC.

use super::cluster::SLOW_MACHINES;
use super::member::{ready_node, run_pod};
use super::{Guests, Suite, ensure_eq};
use crate::cloud::registry::{LOGIN, Registry};
use crate::harness::addresses::GATEWAY;
use crate::harness::process::{Run, command, eventually};
use crate::harness::setup::containers::{Image, SLEEP};
use crate::lab::Lab;
use crate::lab::guest::{Guest, Launch, PATIENCE};
use agent_model::pki::{Authority, ServiceAccountKey, Subject, Usage, oidc};
use agent_sim::example;
use anyhow::{Error, Result, ensure};
use base64::prelude::*;
use serde_json::{Value, json};
use std::fs;
use std::time::SystemTime;

pub const SUITE: Suite<Cluster> = Suite {
    name: "production",
    by_default: false,
    boot,
    scenarios: &[
        ("network-comes-from-an-add-on", comes_up),
        ("oidc-token-is-accepted", logs_in),
        ("add-ons-change-and-are-pruned", add_ons_change),
    ],
};

/// No such name resolves, so the image can come only from its mirror.
const NETWORK_IMAGE: &str = "mirrored.example.net/network:1";
const ISSUER_PORT: u16 = 8443;

pub struct Cluster {
    guests: Vec<Guest>,
    issuer_key: ServiceAccountKey,
    _mirror: Registry,
    _issuer: crate::harness::process::Daemon,
}

impl Guests for Cluster {
    const ARE_A_CLUSTER: bool = true;
    fn all(&self) -> &[Guest] {
        &self.guests
    }
}

fn issuer() -> String {
    format!("https://{GATEWAY}:{ISSUER_PORT}")
}

fn config(mirror: &str, issuers_ca: &str) -> String {
    let authentication = json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "AuthenticationConfiguration",
        "jwt": [{
            "issuer": { "url": issuer(), "audiences": ["lab"], "certificateAuthority": issuers_ca },
            "claimMappings": { "username": { "claim": "email", "prefix": "" } },
        }],
    });
    let flags = "[control_plane.api_server_flags]";
    let config = (example::with_one_volume() + SLOW_MACHINES)
        .replace("\"bridge\"", "\"daemonset\"")
        .replace("[etcd.main]", "[etcd.main]\nexpose_metrics = true")
        .replace("team = ", "'node-role.kubernetes.io/worker' = '', team = ")
        .replace(
            flags,
            &format!("{flags}\nauthentication-config = '/etc/kubernetes/login/config.yaml'"),
        );
    format!(
        "{config}
        [control_plane.files]
        '/etc/kubernetes/login/config.yaml'.content = '{authentication}'
        [addons]
        kube_proxy = false
        coredns = false
        manifests = ['addons']
        [containerd]
        mirrors.'mirrored.example.net' = ['https://{mirror}']
        logins.'{mirror}'.secret = 'mirror-login'
        [groups.nodes.files]
        '/etc/licence'.secret = 'licence'"
    )
}

/// As Cilium does, it runs on the host's network and writes the CNI config.
fn network() -> Value {
    let ipam = json!({ "type": "host-local", "subnet": "100.96.9.0/24" });
    let conflist = json!({ "cniVersion": "1.0.0", "name": "add-on", "plugins": [{ "type": "ptp", "ipam": ipam }] });
    let script = format!(
        "echo '{conflist}' > /host/new && /busybox mv /host/new /host/10-add-on.conflist && exec /busybox sleep 365d"
    );
    let container = json!({
        "name": "network", "image": NETWORK_IMAGE, "command": ["/busybox", "sh", "-c", script],
        "volumeMounts": [{ "name": "cni", "mountPath": "/host" }],
    });
    let labels = json!({ "app": "network" });
    let pod = json!({
        "hostNetwork": true, "tolerations": [{ "operator": "Exists" }], "containers": [container],
        "volumes": [{ "name": "cni", "hostPath": { "path": "/etc/cni/net.d", "type": "DirectoryOrCreate" } }],
    });
    json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": { "name": "network", "namespace": "kube-system" },
        "spec": { "selector": { "matchLabels": labels }, "template": { "metadata": { "labels": labels }, "spec": pod } },
    })
}

/// Each comes before what it needs.
const TOOLS: &str = "
{ apiVersion: example.com/v1, kind: Widget, metadata: { name: a, namespace: tools }, size: 1, colour: red }
---
{ apiVersion: v1, kind: ConfigMap, metadata: { name: spare, namespace: tools } }
---
{ apiVersion: v1, kind: Namespace, metadata: { name: tools } }
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: { name: widgets.example.com }
spec:
  group: example.com
  scope: Namespaced
  names: { kind: Widget, plural: widgets }
  versions:
    - { name: v1, served: true, storage: true, schema: { openAPIV3Schema: { type: object, x-kubernetes-preserve-unknown-fields: true } } }
";

fn with_config(lab: &Lab, words: &str) -> Result<String> {
    lab.agent(&format!("{words} {}", lab.place.path("cluster.toml").display()))
        .text()
}

fn boot(lab: &Lab) -> Result<Cluster> {
    let mirror = Registry::private(&lab.place)?;
    mirror.push(
        &lab.place,
        "",
        &[Image {
            name: NETWORK_IMAGE.into(),
            entry_point: SLEEP,
        }],
    )?;

    let issuer_key = ServiceAccountKey::generate().map_err(Error::msg)?;
    let authority = Authority::generate("issuer", SystemTime::now()).map_err(Error::msg)?;
    let server = Subject::new("issuer", None, Usage::Server(vec![GATEWAY.into()]));
    let identity = authority
        .issue(&server, None, SystemTime::now())
        .map_err(Error::msg)?
        .identity();
    fs::write(lab.place.path("issuer.pem"), identity.expose())?;
    for (name, document) in oidc::documents(&issuer(), &issuer_key).map_err(Error::msg)? {
        let path = lab.place.path(name);
        fs::create_dir_all(path.with_file_name(""))?;
        fs::write(path, document.to_string())?;
    }
    let mut server = command(
        "openssl",
        &format!("s_server -quiet -WWW -accept {GATEWAY}:{ISSUER_PORT} -cert issuer.pem"),
    );
    let issuer = server
        .current_dir(&lab.place.directory)
        .daemon(&lab.place.path("issuer.log"))?;

    let config = config(mirror.name(), &authority.certificates);
    fs::write(lab.place.path("cluster.toml"), &config)?;
    fs::create_dir(lab.place.path("addons"))?;
    fs::write(lab.place.path("addons/network.json"), network().to_string())?;
    fs::write(lab.place.path("addons/tools.yaml"), TOOLS)?;
    lab.cloud.lock().empty_store(&config);
    lab.agent("cluster secret set mirror-login").text_from(LOGIN)?;
    lab.agent("cluster secret set licence").text_from("only-for-workers")?;
    with_config(lab, "cluster init")?;
    let launch = |group| Guest::launch(lab, Launch::from_image(group, 'a').without_cloud_init());
    let guests = vec![launch("control-plane")?, launch("nodes")?];
    Ok(Cluster {
        guests,
        issuer_key,
        _mirror: mirror,
        _issuer: issuer,
    })
}

fn is_ready(lab: &Lab, cluster: &Cluster) -> Result<()> {
    cluster
        .guests
        .iter()
        .try_for_each(|guest| guest.converges().map(drop))?;
    lab.use_api_of(&cluster.guests[0])
}

fn comes_up(lab: &Lab, cluster: &mut Cluster) -> Result<()> {
    is_ready(lab, cluster)?;
    let worker = &cluster.guests[1];
    eventually(PATIENCE, "the group's label", || {
        ensure_eq!(
            ready_node(lab, worker)?["metadata"]["labels"]["node-role.kubernetes.io/worker"],
            ""
        );
        Ok(())
    })?;
    ensure!(
        run_pod(lab, worker)?.starts_with("100.96.9."),
        "the pod's address is not from the add-on"
    );
    ensure_eq!(
        lab.kubectl("-n kube-system get daemonsets,deployments -o name")
            .text()?,
        "daemonset.apps/network"
    );
    ensure_eq!(worker.sh("cat /etc/licence")?, "only-for-workers");
    cluster.guests[0].sh("not grep -r only-for-workers /etc /var/lib/bootstrap-agent")?;
    let etcd = format!("curl -fsS http://{}:2381", cluster.guests[0].address);
    worker.sh(&format!(
        "{etcd}/metrics | grep -c ^etcd_server_has_leader; not {etcd}/v3/kv/range -d '{{}}'"
    ))?;
    let metrics = "curl -fsS --unix-socket /run/bootstrap-agent/agent.sock http://localhost/v1/metrics";
    cluster.guests[0].sh(&format!("{metrics} | grep 'newest_backup_timestamp_seconds.*main'"))?;
    lab.agent("cluster status --group nodes --wait 3m").text()?;
    ensure_eq!(lab.kubectl("-n tools get widget a -o jsonpath={.size}").text()?, "1");
    Ok(())
}

fn logs_in(lab: &Lab, cluster: &mut Cluster) -> Result<()> {
    is_ready(lab, cluster)?;
    let claims =
        json!({ "iss": issuer(), "aud": "lab", "sub": "1", "email": "user@example.com", "exp": 4_000_000_000_u32 });
    let [header, claims] =
        [json!({ "alg": "RS256" }), claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()));
    fs::write(lab.place.path("issuer.key"), cluster.issuer_key.private.expose())?;
    let mut sign = command("openssl", "dgst -sha256 -sign issuer.key -out signature");
    sign.current_dir(&lab.place.directory)
        .text_from(&format!("{header}.{claims}"))?;
    let signature = BASE64_URL_SAFE_NO_PAD.encode(fs::read(lab.place.path("signature"))?);
    lab.kubectl(&format!(
        "config set-credentials oidc --token {header}.{claims}.{signature}"
    ))
    .text()?;
    let whoami = eventually(120, "the login", || lab.kubectl("--user=oidc auth whoami").text())?;
    ensure!(whoami.contains("user@example.com"), "{whoami}");
    Ok(())
}

fn add_ons_change(lab: &Lab, cluster: &mut Cluster) -> Result<()> {
    is_ready(lab, cluster)?;
    let objects = || {
        lab.kubectl("-n tools get widget/a configmap/spare --ignore-not-found -o name")
            .text()
    };
    let widget = || {
        lab.kubectl("-n tools get widget a -o jsonpath={.size},{.colour}")
            .text()
    };
    let only_the_widget = TOOLS.split("---").next().unwrap_or_default();
    fs::write(
        lab.place.path("addons/tools.yaml"),
        only_the_widget.replace("size: 1, colour: red", "size: 2"),
    )?;
    with_config(lab, "cluster publish")?;
    eventually(PATIENCE, "the change and the pruning", || {
        ensure_eq!([widget()?, objects()?], ["2,", "widget.example.com/a"]);
        Ok(())
    })?;
    ensure_eq!(
        lab.kubectl("get namespace tools -o jsonpath={.status.phase}").text()?,
        "Active"
    );

    lab.agent("cluster rollback --yes").text()?;
    eventually(PATIENCE, "the first version", || {
        ensure_eq!((&*widget()?, objects()?.lines().count()), ("1,red", 2));
        Ok(())
    })
}
