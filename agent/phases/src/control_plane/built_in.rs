//! kube-proxy and CoreDNS. kubeadm installs them, and would reset them if it were run again, so it never is while they exist.

use super::api::{kubeadm, kubeadms_images};
use super::claim::CONFIG_MAPS;
use agent_clients::kube;
use agent_model::addons::BuiltIn;
use agent_model::finding::{Code, Finding};
use agent_model::json::{self, items, text};
use agent_model::{text::sha256_hex, yaml};
use agent_ports::{ApiAccess, Ports, Request, paths};
use serde_json::{Value, json};

/// On kube-proxy's ConfigMap, its config without the user's settings.
const ORIGINAL: &str = "bootstrap-agent/original";
/// On its pods, the digest of those settings.
const SETTINGS: &str = "bootstrap-agent/settings";
const CONTAINERS: &str = "/spec/template/spec/containers";

pub struct Addon {
    /// kubeadm's name for it, and that of its workload and its container.
    pub name: &'static str,
    pub kind: &'static str,
    path: &'static str,
}

const KUBE_PROXY: Addon = Addon {
    name: "kube-proxy",
    kind: "DaemonSet",
    path: "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy",
};
const COREDNS: Addon = Addon {
    name: "coredns",
    kind: "Deployment",
    path: "/apis/apps/v1/namespaces/kube-system/deployments/coredns",
};

/// Each, and whether it is wanted.
pub fn all(wanted: &BuiltIn) -> [(Addon, bool); 2] {
    [(KUBE_PROXY, wanted.kube_proxy), (COREDNS, wanted.coredns)]
}

impl Addon {
    pub async fn workload(&self, ports: &Ports, admin: &ApiAccess) -> Result<Option<Value>, Finding> {
        kube::get(ports, admin, self.path).await
    }

    pub async fn install(&self, ports: &Ports) -> Result<(), Finding> {
        kubeadm(ports, &["addon", self.name], &["--kubeconfig", paths::AGENT_KUBECONFIG]).await?;
        Ok(())
    }

    /// Gives it the image of this node's version, and leaves the rest as it is.
    pub async fn upgrade(&self, ports: &Ports, admin: &ApiAccess, workload: &Value) -> Result<(), Finding> {
        let image = self.image(ports).await?;
        let mut containers = workload.pointer(CONTAINERS).cloned().unwrap_or_default();
        for container in containers.as_array_mut().into_iter().flatten() {
            if container["name"] == self.name {
                container["image"] = image.clone();
            }
        }
        let patch = json!({
            "metadata": { "resourceVersion": workload["metadata"]["resourceVersion"] },
            "spec": { "template": { "spec": { "containers": containers } } },
        });
        if kube::change(ports, admin, self.path, Request::Patch(&patch)).await? {
            Ok(())
        } else {
            Err(Finding::new(
                Code::AddonsAwaited,
                format!("something else is changing {}", self.name),
            ))
        }
    }

    async fn image(&self, ports: &Ports) -> Result<Value, Finding> {
        let images = kubeadms_images(ports).await?;
        let image = images.lines().find(|image| image.contains(&format!("/{}:", self.name)));
        let none = || Finding::new(Code::KubeadmFails, format!("kubeadm names no image for {}", self.name));
        image.map(Value::from).ok_or_else(none)
    }

    /// One of that name which kubeadm did not make is someone's replacement for it, and stays.
    pub async fn remove(&self, ports: &Ports, admin: &ApiAccess, workload: &Value) -> Result<(), Finding> {
        let metadata = &workload["metadata"];
        if items(&metadata["managedFields"]).any(|fields| fields["manager"] == "kubeadm") {
            kube::delete(ports, admin, self.path, text(&metadata["uid"])).await?;
        }
        Ok(())
    }
}

/// Lays the settings over kube-proxy's config, as that was before any were laid over it.
pub async fn configure_kube_proxy(ports: &Ports, admin: &ApiAccess, settings: &Value) -> Result<(), Finding> {
    let path = format!("{CONFIG_MAPS}/kube-proxy");
    let config_map: Value = kube::get(ports, admin, &path).await?.unwrap_or_default();
    let saved = config_map["metadata"]["annotations"][ORIGINAL].as_str();
    if saved.is_none() && *settings == json!({}) {
        return Ok(());
    }
    let original = saved.unwrap_or(text(&config_map["data"]["config.conf"]));
    let config = yaml::object("kube-proxy's ConfigMap", original);
    let mut config = config.map_err(|problem| Finding::new(Code::AddonFailing, problem.to_string()))?;
    json::merge(&mut config, settings.clone());
    let patch = json!({ "metadata": { "annotations": { ORIGINAL: original } }, "data": { "config.conf": yaml::write(&config) } });
    kube::change(ports, admin, &path, Request::Patch(&patch)).await?;
    // kube-proxy reads its config only when it starts.
    let annotations = json!({ SETTINGS: format!("{:.16}", sha256_hex(settings.to_string())) });
    let restart = json!({ "spec": { "template": { "metadata": { "annotations": annotations } } } });
    kube::change(ports, admin, KUBE_PROXY.path, Request::Patch(&restart)).await?;
    Ok(())
}
