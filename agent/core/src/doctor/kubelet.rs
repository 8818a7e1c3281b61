//! Finding out how kubelet is set up, whichever tool did it.

use super::{Checked, Not};
use crate::kubeconfig::read_yaml;
use crate::paths;
use crate::ports::Ports;
use crate::render::{self, kubelet::UNIT};
use serde_json::{Value, json};

/// The config and kubeconfig of kubeadm, Kubespray, kOps and EKS, for when kubelet is not running.
const LAYOUTS: &[(&str, &str)] = &[
    (paths::KUBELET_CONFIG, paths::KUBECONFIG),
    ("/etc/kubernetes/kubelet-config.yaml", paths::KUBECONFIG),
    ("/var/lib/kubelet/kubelet.conf", "/var/lib/kubelet/kubeconfig"),
    ("/etc/kubernetes/kubelet/config.json", "/var/lib/kubelet/kubeconfig"),
    ("/etc/kubernetes/kubelet/kubelet-config.json", "/var/lib/kubelet/kubeconfig"),
];

/// The flags that the checks care about, and the config fields that they override.
const FLAGS: &[(&str, &str)] = &[
    ("cgroup-driver", "cgroupDriver"),
    ("fail-swap-on", "failSwapOn"),
    ("resolv-conf", "resolvConf"),
    ("container-runtime-endpoint", "containerRuntimeEndpoint"),
];

pub(super) struct Setup {
    pub config_path: String,
    /// With drop-ins and flags laid over it.
    pub config: Value,
    /// `None` for a standalone kubelet.
    pub kubeconfig_path: Option<String>,
    pub node_name: Option<String>,
}

pub(super) async fn discover(ports: &Ports) -> Checked<Setup> {
    let process = ports.systemd.unit(UNIT).await.ok().and_then(|unit| unit.process);
    let arguments = process.map(|process| process.arguments).unwrap_or_default();
    let flag = |name: &str| {
        let value = |(at, word): (usize, &String)| match word.strip_prefix("--")?.strip_prefix(name)? {
            "" => arguments.get(at + 1).cloned(),
            rest => rest.strip_prefix('=').map(String::from),
        };
        arguments.iter().enumerate().filter_map(value).next_back()
    };
    let running = flag("config").map(|config| (config, flag("kubeconfig")));
    let usual = LAYOUTS.iter().map(|(config, kubeconfig)| (config.to_string(), Some(kubeconfig.to_string())));
    for (config_path, kubeconfig_path) in running.into_iter().chain(usual) {
        let Some(mut config) = read_yaml(ports, &config_path).await? else { continue };
        let drop_ins = flag("config-dir").unwrap_or_else(|| format!("{config_path}.d"));
        for name in ports.files.list(&drop_ins).await?.iter().filter(|name| name.ends_with(".conf")) {
            render::merge(&mut config, read_yaml(ports, &format!("{drop_ins}/{name}")).await?.unwrap_or(json!({})));
        }
        for (field, value) in FLAGS.iter().filter_map(|(name, field)| Some((*field, flag(name)?))) {
            render::merge(&mut config, json!({ field: value.parse::<bool>().map_or(json!(value), Value::Bool) }));
        }
        return Ok(Setup { config_path, config, kubeconfig_path, node_name: flag("hostname-override") });
    }
    Err(Not::Unknown("kubelet is not running, and there is no config where the usual tools put it".into()))
}
