//! What going from one plan to another does to a running node.

use agent_model::plan::{NodePlan, RuntimeSetup};
use agent_ports::names::Label;
use serde::Serialize;
use std::mem::discriminant;

/// kubelet's settings that make it move, refuse or evict pods that are running.
const DISTURBING_SETTINGS: [&str; 12] = [
    "cgroupDriver",
    "cgroupRoot",
    "cgroupsPerQOS",
    "cpuManagerPolicy",
    "cpuManagerPolicyOptions",
    "evictionHard",
    "kubeReserved",
    "memoryManagerPolicy",
    "reservedMemory",
    "reservedSystemCPUs",
    "systemReserved",
    "topologyManagerPolicy",
];
const DISTURBING_FLAGS: [&str; 12] = [
    "cgroup-driver",
    "cgroup-root",
    "cgroups-per-qos",
    "cpu-manager-policy",
    "cpu-manager-policy-options",
    "eviction-hard",
    "kube-reserved",
    "max-pods",
    "memory-manager-policy",
    "reserved-cpus",
    "system-reserved",
    "topology-manager-policy",
];
const KUBELETS_MOST_PODS: u64 = 110;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Effects {
    pub restarts: Vec<&'static str>,
    /// Why the node is drained first, if it is.
    pub disturbance: Option<String>,
    /// What only a new instance can take, if anything.
    pub obstacle: Option<&'static str>,
}

impl Effects {
    pub fn between(old: &NodePlan, new: &NodePlan) -> Self {
        let changes_services = old.machine.proxy != new.machine.proxy || old.machine.binaries != new.machine.binaries;
        let restarts = [
            ("etcd", old.is_member() && old.etcd_clusters() != new.etcd_clusters()),
            ("the control plane's pods", old.control_plane != new.control_plane),
            ("containerd", changes_services || old.runtime.setup != new.runtime.setup),
            ("kubelet", changes_services || old.kubelet != new.kubelet),
            (
                "the config's own units",
                old.machine.extras.units != new.machine.extras.units,
            ),
        ];
        Self {
            restarts: restarts
                .into_iter()
                .filter_map(|(name, is_so)| is_so.then_some(name))
                .collect(),
            disturbance: disturbance(old, new),
            obstacle: obstacle(old, new),
        }
    }
}

/// Pods outlive a restart of kubelet or of containerd, but keep the network and the runtime that they started with.
fn disturbance(old: &NodePlan, new: &NodePlan) -> Option<String> {
    let runtime = |node: &NodePlan| match &node.runtime.setup {
        RuntimeSetup::Ours {
            overrides,
            nvidia_runtime,
            ..
        } => Some((overrides.clone(), *nvidia_runtime)),
        RuntimeSetup::Templates(..) | RuntimeSetup::External => None,
    };
    let most_pods = |node: &NodePlan| node.kubelet.config["maxPods"].as_u64().unwrap_or(KUBELETS_MOST_PODS);
    if old.network.cni != new.network.cni {
        Some("the pods' network changes".into())
    } else if runtime(old) != runtime(new) || old.runtime.systemd_cgroups != new.runtime.systemd_cgroups {
        Some("containerd's settings change".into())
    } else if most_pods(new) < most_pods(old) {
        Some("maxPods is lowered".into())
    } else {
        let setting = DISTURBING_SETTINGS
            .into_iter()
            .find(|name| old.kubelet.config[name] != new.kubelet.config[name]);
        let flag = DISTURBING_FLAGS
            .into_iter()
            .find(|name| old.kubelet.flags.get(*name) != new.kubelet.flags.get(*name));
        setting.or(flag).map(|name| format!("{name} changes"))
    }
}

/// The first change that could not be undone by going back, or that would leave the node two things at once.
fn obstacle(old: &NodePlan, new: &NodePlan) -> Option<&'static str> {
    // A worker stays one, whether it joins by a token or by proof.
    let login = |node: &NodePlan| (!node.joins_by_token() && !node.joins_by_proof()).then(|| discriminant(&node.login));
    let role = |node: &NodePlan| (login(node), discriminant(&node.etcd));
    let api_minor = |node: &NodePlan| {
        let version = &node.control_plane.as_ref()?.version;
        Some((version.major, version.minor))
    };
    let remaining_etcd = etcd_clusters_with_volumes(new);
    let loses_etcd = etcd_clusters_with_volumes(old)
        .iter()
        .any(|name| !remaining_etcd.contains(name));
    let remaining_volumes = &new.storage.data_volumes;
    let loses_data_volume = old
        .storage
        .data_volumes
        .iter()
        .any(|volume| !remaining_volumes.contains(volume));

    if old.cluster != new.cluster {
        Some("the cluster's name")
    } else if old.name != new.name {
        Some("the Node's name")
    } else if role(old) != role(new) {
        Some("the node's role, or who runs the control plane")
    } else if loses_etcd {
        Some("the etcd clusters that the node has volumes of")
    } else if old.storage.device_mounts != new.storage.device_mounts {
        Some("the disks that are mounted")
    } else if old.storage.instance_store != new.storage.instance_store {
        Some("where containerd and kubelet keep their data")
    } else if loses_data_volume {
        Some("a data volume that is in use")
    } else if api_minor(old) != api_minor(new) {
        Some("the API server's minor version")
    } else if changes_etcd_minor(old, new) && old.is_member() {
        Some("etcd's minor version")
    } else {
        None
    }
}

fn etcd_clusters_with_volumes(node: &NodePlan) -> Vec<&Label> {
    let Some(spec) = node.etcd.slots() else {
        return Vec::new();
    };
    spec.slots
        .values()
        .flatten()
        .map(|volume| &volume.etcd_cluster)
        .collect()
}

/// etcd's patch version may change. A newer minor version writes data that the older one cannot read.
fn changes_etcd_minor(old: &NodePlan, new: &NodePlan) -> bool {
    old.etcd_clusters().iter().any(|before| {
        let mut namesakes = new.etcd_clusters().iter().filter(|after| after.name == before.name);
        namesakes.any(|after| minor_of(&after.image) != minor_of(&before.image))
    })
}

/// `3.5` of `registry.k8s.io/etcd:3.5.24-0`, or the whole of an image that has no such tag.
fn minor_of(image: &str) -> String {
    let tag = image
        .split('@')
        .next()
        .and_then(|name| name.rsplit_once(':'))
        .map(|(_, tag)| tag);
    let version = tag.and_then(|tag| tag.parse::<agent_ports::names::Version>().ok());
    version.map_or(image.into(), |version| format!("{}.{}", version.major, version.minor))
}
