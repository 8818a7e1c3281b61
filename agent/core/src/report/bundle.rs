//! The files of a support archive. Keys, kubeconfigs and user data are never read into it,
//! and everything that is read passes through [`redact::secrets`].

use agent_model::redact;
use agent_phases::node::cni;
use agent_ports::{Ports, paths};
use serde_json::Value;

const UNITS: &[&str] = &["bootstrap-agent.service", "containerd.service", "kubelet.service"];
const JOURNAL_LINES: usize = 5000;

const FILES: &[&str] = &[
    paths::ENVIRONMENT,
    paths::CONTAINERD_CONFIG,
    paths::KUBELET_CONFIG,
    paths::RESOLV_CONF,
    paths::RESOLVED_UPSTREAMS,
    "/etc/eks/kubelet/environment",
    "/etc/kubernetes/kubelet/config.json",
    "/etc/os-release",
    "/etc/sysconfig/kubelet",
    "/var/lib/kubelet/kubelet.conf",
    "/etc/systemd/system/kubelet.service",
    "/proc/1/mountinfo",
    "/proc/swaps",
    "/proc/version",
    paths::ETCD_HOSTS,
    paths::KUBEADM_CONFIG,
    "/var/lib/bootstrap-agent/api-dns.json",
    "/var/lib/bootstrap-agent/dns.json",
    "/var/lib/bootstrap-agent/rosters.json",
    "/var/lib/bootstrap-agent/slot.json",
    "/var/lib/bootstrap-agent/volumes.json",
];
const DIRECTORIES: &[&str] = &[
    paths::STATIC_PODS,
    "/etc/modules-load.d",
    "/etc/sysctl.d",
    "/etc/systemd/networkd.conf.d",
    "/etc/systemd/system/containerd.service.d",
    "/etc/systemd/system/kubelet.service.d",
];

/// Each entry's name and text. What could not be read is listed in `missing.txt`.
pub async fn collect(ports: &Ports, boot_config: &str, reports: Vec<(String, String)>) -> Vec<(String, String)> {
    let mut entries = reports;
    let mut missing = String::new();
    let mut paths: Vec<String> = [boot_config].iter().chain(FILES).map(|path| path.to_string()).collect();
    paths.extend(cni::configs(ports, paths::CNI_DIR).await.unwrap_or_default());
    for directory in DIRECTORIES {
        let names = ports.files.list(directory).await.unwrap_or_default();
        paths.extend(names.iter().map(|name| format!("{directory}/{name}")));
    }
    for path in paths {
        match ports.files.read(&path).await {
            Ok(Some(file)) if path == boot_config => entries.push(("agent.toml".into(), file.text())),
            Ok(Some(file)) => entries.push((format!("files{path}"), file.text())),
            Ok(None) => missing += &format!("{path} does not exist\n"),
            Err(fault) => missing += &format!("{fault}\n"),
        }
    }
    let saved = saved_config(ports).await.unwrap_or_default();
    // Other tools' configs carry users' files and variables, in which no pattern could find every secret.
    match saved["text"].as_str().filter(|_| saved["boot"]["store"].is_string()) {
        Some(text) => entries.push(("cluster.toml".into(), text.into())),
        None => missing += "the node has no cluster.toml\n",
    }
    for unit in UNITS {
        match ports.systemd.journal(unit, JOURNAL_LINES).await {
            Ok(text) => entries.push((format!("journal/{unit}.log"), text)),
            Err(fault) => missing += &format!("{fault}\n"),
        }
    }
    entries.push(("missing.txt".into(), missing));
    let [in_use, earlier] = [&saved["secrets"], &saved["trial"]["last_good_inputs"]["secrets"]]
        .map(|secrets| serde_json::from_value::<agent_model::secrets::Secrets>(secrets.clone()).unwrap_or_default());
    let clean = |text: &str| redact::secrets(&earlier.removed_from(&in_use.removed_from(text)));
    entries.into_iter().map(|(name, text)| (name, clean(&text))).collect()
}

async fn saved_config(ports: &Ports) -> Option<Value> {
    let file = ports
        .files
        .read(&format!("{}/config.json", paths::STATE))
        .await
        .ok()??;
    let saved: Value = serde_json::from_slice(&file.bytes).ok()?;
    saved.get("record").cloned()
}
