//! Finding out how kubelet is set up, whichever tool did it.

use super::{Checked, NotFine};
use agent_clients::kubeconfig::read_yaml;
use agent_model::json;
use agent_model::render::kubelet::UNIT;
use agent_ports::{PortResult, Ports, paths};
use serde_json::{Value, json};

const SNAP_UNIT: &str = "snap.kubelet-eks.daemon.service";

/// Where kubeadm, Kubespray, kOps, EKS and that snap keep kubelet's flags.
const FLAG_FILES: &[&str] = &[
    "/var/lib/kubelet/kubeadm-flags.env",
    "/etc/kubernetes/kubelet.env",
    "/etc/default/kubelet",
    "/etc/sysconfig/kubelet",
    "/etc/eks/kubelet/environment",
    "/var/snap/kubelet-eks/current/args",
];

/// The config and kubeconfig of kubeadm, Kubespray, kOps and EKS, for when kubelet is not running.
const LAYOUTS: &[(&str, &str)] = &[
    (paths::KUBELET_CONFIG, paths::KUBECONFIG),
    ("/etc/kubernetes/kubelet-config.yaml", paths::KUBECONFIG),
    ("/var/lib/kubelet/kubelet.conf", "/var/lib/kubelet/kubeconfig"),
    ("/etc/kubernetes/kubelet/config.json", "/var/lib/kubelet/kubeconfig"),
    (
        "/etc/kubernetes/kubelet/kubelet-config.json",
        "/var/lib/kubelet/kubeconfig",
    ),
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
    /// The config, with drop-ins and flags laid over it.
    pub config: Value,
    /// `None` for a standalone kubelet.
    pub kubeconfig_path: Option<String>,
    pub node_name: Option<String>,
}

/// `kubelet.service`, unless the machine has only the unit of Canonical's EKS image.
pub(super) async fn unit_name(ports: &Ports) -> &'static str {
    let exists = async |name| {
        ports
            .systemd
            .unit(name)
            .await
            .is_ok_and(|unit| unit.load_state != "not-found")
    };
    if !exists(UNIT).await && exists(SNAP_UNIT).await {
        SNAP_UNIT
    } else {
        UNIT
    }
}

/// The command line of a running kubelet, or else the flags that it would be started with.
async fn arguments(ports: &Ports) -> PortResult<Vec<String>> {
    if let Ok(unit) = ports.systemd.unit(unit_name(ports).await).await
        && let Some(process) = unit.process
    {
        return Ok(process.arguments);
    }
    let mut words = Vec::new();
    for path in FLAG_FILES {
        let file = ports.files.read(path).await?;
        let text = file.map(|file| file.text()).unwrap_or_default();
        for line in text.lines().filter(|line| !line.trim_start().starts_with('#')) {
            let flags = line.find("--").map_or("", |start| &line[start..]);
            words.extend(flags.split_whitespace().map(|word| word.replace(['"', '\''], "")));
        }
    }
    Ok(words)
}

/// The value of the last `--name value` or `--name=value`.
fn flag_value(arguments: &[String], name: &str) -> Option<String> {
    let value = |(at, word): (usize, &String)| match word.strip_prefix("--")?.strip_prefix(name)? {
        "" => arguments.get(at + 1).cloned(),
        rest => rest.strip_prefix('=').map(String::from),
    };
    arguments.iter().enumerate().filter_map(value).next_back()
}

async fn merge_drop_ins(ports: &Ports, config: &mut Value, directory: &str) -> PortResult<()> {
    let names = ports.files.list(directory).await?;
    for name in names.iter().filter(|name| name.ends_with(".conf")) {
        let drop_in = read_yaml(ports, &format!("{directory}/{name}")).await?;
        json::merge(config, drop_in.unwrap_or(json!({})));
    }
    Ok(())
}

fn merge_flags(config: &mut Value, arguments: &[String]) {
    for &(flag, field) in FLAGS {
        if let Some(text) = flag_value(arguments, flag) {
            let value = text.parse::<bool>().map_or(json!(text), Value::Bool);
            json::merge(config, json!({ field: value }));
        }
    }
}

pub(super) async fn discover(ports: &Ports) -> Checked<Setup> {
    let arguments = arguments(ports).await?;
    let flag = |name| flag_value(&arguments, name);
    let named = flag("config").map(|config| (config, flag("kubeconfig")));
    let usual = LAYOUTS
        .iter()
        .map(|(config, kubeconfig)| (config.to_string(), Some(kubeconfig.to_string())));
    for (config_path, kubeconfig_path) in named.into_iter().chain(usual) {
        let Some(mut config) = read_yaml(ports, &config_path).await? else {
            continue;
        };
        let drop_ins = flag("config-dir").unwrap_or_else(|| format!("{config_path}.d"));
        merge_drop_ins(ports, &mut config, &drop_ins).await?;
        merge_flags(&mut config, &arguments);
        return Ok(Setup {
            config_path,
            config,
            kubeconfig_path,
            node_name: flag("hostname-override"),
        });
    }
    Err(NotFine::Unknown(
        "kubelet is not running, and there is no config where the usual tools put it".into(),
    ))
}
