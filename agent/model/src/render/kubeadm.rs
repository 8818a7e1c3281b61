//! kubeadm's config, and the last touch to the static pods that it makes.

use super::etcd::pki_directory;
use crate::etcd_names::{EVENTS_ETCD, MAIN_ETCD};
use crate::file::File;
use crate::json::{items, text};
use crate::plan::{ControlPlaneSpec, NodePlan};
use agent_ports::{Content, paths};
use serde_json::{Value, json};
use std::collections::BTreeMap;

const EVENTS_FLAG: &str = "etcd-servers-overrides";

/// `etcd` has the client URLs of each etcd cluster.
pub fn config(node: &NodePlan, spec: &ControlPlaneSpec, etcd: &BTreeMap<String, Vec<String>>) -> File {
    let init = json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4",
        "kind": "InitConfiguration",
        // kubeadm insists on making a token. The agent makes the ones that are used.
        "bootstrapTokens": [{ "ttl": "1s" }],
        "localAPIEndpoint": { "advertiseAddress": spec.address, "bindPort": spec.port },
        "nodeRegistration": { "name": node.name, "criSocket": format!("unix://{}", paths::CONTAINERD_SOCKET) },
    });
    let mut cluster = spec.kubeadm.clone();
    cluster["etcd"] = json!({ "external": {
        "endpoints": etcd.get(MAIN_ETCD),
        "caFile": format!("{}/ca.crt", pki_directory(MAIN_ETCD)),
        "certFile": format!("{}/apiserver-etcd-client.crt", paths::PKI),
        "keyFile": format!("{}/apiserver-etcd-client.key", paths::PKI),
    } });
    if let (Some(urls), Some(flags)) = (etcd.get(EVENTS_ETCD), cluster["apiServer"]["extraArgs"].as_array_mut()) {
        flags.push(json!({ "name": EVENTS_FLAG, "value": format!("/events#{}", urls.join(";")) }));
    }
    // For the nodes that join by `kubeadm join`.
    let kubelet = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "clusterDNS": node.kubelet.config["clusterDNS"],
    });
    File::new(
        paths::KUBEADM_CONFIG,
        Content::private(
            [init, cluster, kubelet]
                .each_ref()
                .map(crate::yaml::write)
                .join("---\n"),
        ),
    )
}

/// The inverse of [`config`]: the `ClusterConfiguration` as the plan had it.
pub fn planned_part(config: &str) -> Option<Value> {
    let mut cluster: Value = serde_json::from_str(config.split("\n---\n").nth(1)?).ok()?;
    cluster.as_object_mut()?.remove("etcd");
    let flags = cluster.pointer_mut("/apiServer/extraArgs")?.as_array_mut()?;
    flags.retain(|flag| flag["name"] != EVENTS_FLAG);
    Some(cluster)
}

/// Puts a repeated flag's values back in the config's order. kubeadm sorts them, and the order can matter: the first
/// `service-account-issuer` is the one that signs.
pub fn restore_order_of_flags(pod: &mut Value, extra_args: &Value) {
    let Some(words) = pod
        .pointer_mut("/spec/containers/0/command")
        .and_then(Value::as_array_mut)
    else {
        return;
    };
    let as_word = |flag: &Value| format!("--{}={}", text(&flag["name"]), text(&flag["value"]));
    let mut given: Vec<String> = items(extra_args).map(as_word).collect();
    for word in words {
        let name = text(word)
            .split_inclusive('=')
            .next()
            .filter(|name| name.ends_with('='));
        if let Some(next) = name.and_then(|name| given.iter().position(|flag| flag.starts_with(name))) {
            *word = given.remove(next).into();
        }
    }
}

/// kubelet restarts the pod when `inputs` changes.
pub fn manifest(name: &str, pod: &Value, inputs: &str) -> File {
    let mut pod = pod.clone();
    let digest = format!("{:.16}", crate::text::sha256_hex(inputs));
    crate::json::merge(
        &mut pod,
        json!({ "metadata": { "annotations": { super::INPUTS_ANNOTATION: digest } } }),
    );
    File::new(
        format!("{}/{name}.yaml", paths::STATIC_PODS),
        Content::private(crate::yaml::write(&pod)),
    )
}
