//! kubelet's config, unit and bootstrap credentials. JSON is YAML, and needs no escaping rules of ours.

use super::unit::quote;
use super::{File, Service};
use crate::node::KubeletSpec;
use crate::paths;
use crate::pki::Secret;
use crate::ports::Content;
use serde_json::json;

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

pub fn service(spec: &KubeletSpec, resolv_conf: &str) -> Service {
    let mut config = json!({ "resolvConf": resolv_conf });
    super::merge(&mut config, spec.config.clone());
    let flags: String = spec.flags.iter().map(|(k, v)| format!(" \\\n  {}", quote(&format!("--{k}={v}")))).collect();
    let files = vec![
        File::new(paths::KUBELET_CONFIG, Content::public(format!("{config:#}\n"))),
        File::commented(format!("/etc/systemd/system/{UNIT}"), UNIT_FILE),
        // kubelet logs an error each second while this directory is missing. It skips names with a dot in front.
        File::new(format!("{}/.bootstrap-agent", paths::STATIC_PODS), Content::public("")),
    ];
    // With Type=exec the unit is active only once its process has kubelet's own environment.
    Service::new(UNIT, files, &format!("Type=exec\nExecStart=\nExecStart=kubelet{flags}\n"))
}

pub fn ca_file(ca: &str) -> File {
    File::new(paths::CLUSTER_CA, Content::public(ca))
}

pub fn bootstrap_kubeconfig(endpoint: &str, token: &Secret) -> File {
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{ "name": "cluster", "cluster": { "server": endpoint, "certificate-authority": paths::CLUSTER_CA } }],
        "users": [{ "name": "bootstrap", "user": { "token": token.expose() } }],
        "contexts": [{ "name": "bootstrap", "context": { "cluster": "cluster", "user": "bootstrap" } }],
        "current-context": "bootstrap",
    });
    File::new(paths::BOOTSTRAP_KUBECONFIG, Content::private(format!("{config:#}\n")))
}
