//! A group of a `cluster.toml` that names an EKS cluster, as the NodeConfig that says the same.

use super::schema::*;
use crate::eks::NodeConfig;
use crate::machine_facts::MachineFacts;
use agent_model::plan::NodePlan;
use agent_model::plan::{Machine, Network, Preload, RuntimeSetup};
use agent_model::render::containerd::{CRI_1, IMAGES_2, RUNTIME_2, registry_logins};
use serde_json::json;

/// `own` is the node as it would be in a cluster of the agent's.
pub fn node_config(
    config: &ClusterConfig,
    eks: &Eks,
    group: &Group,
    facts: &MachineFacts,
    own: &NodePlan,
) -> NodeConfig {
    let cluster = &config.cluster;
    let mut kubelet = json!(group.kubelet);
    let mut containerd = config.containerd_config(group);
    if let RuntimeSetup::Ours { logins, .. } = &own.runtime.setup
        && !logins.is_empty()
    {
        // nodeadm takes format 2 for any containerd, unless the settings say otherwise.
        let table = if containerd["plugins"][IMAGES_2].is_object() || containerd["plugins"][RUNTIME_2].is_object() {
            IMAGES_2
        } else {
            CRI_1
        };
        agent_model::json::merge(
            &mut containerd,
            json!({ "plugins": { table: { "registry": registry_logins(logins) } } }),
        );
    }
    let settings = [
        ("registerWithTaints", group.taints.as_ref().map(|taints| json!(taints))),
        ("clusterDNS", cluster.cluster_dns.map(|address| json!([address]))),
        ("clusterDomain", cluster.dns_domain.as_ref().map(|domain| json!(domain))),
    ];
    for (key, value) in settings {
        if let Some(value) = value
            && !group.kubelet.contains_key(key)
        {
            kubelet[key] = value;
        }
    }
    if containerd == json!({}) {
        containerd.take();
    }
    let labels: Vec<_> = group
        .labels
        .iter()
        .map(|(key, value)| format!("{key}={value}"))
        .collect();
    let labels = (!labels.is_empty()).then(|| format!("--node-labels={}", labels.join(",")));
    let flags: Vec<_> = labels
        .into_iter()
        .chain(
            group
                .kubelet_flags
                .iter()
                .map(|(flag, value)| format!("--{flag}={}", value.0)),
        )
        .collect();
    // Unless the config chooses, the private name is looked up for every node but one that has joined under its id.
    let is_named_by_id = cluster.node_name.map_or(facts.private_dns_name.is_none(), |naming| {
        naming == NodeNaming::InstanceId
    });
    let provider = group
        .ecr_credential_provider
        .as_ref()
        .map(|path| json!({ crate::eks::PROVIDER_VARIABLE: path }));
    NodeConfig(json!({
        "cluster": {
            "name": eks.name,
            "apiServerEndpoint": cluster.api_endpoint,
            "certificateAuthority": eks.certificate_authority,
            "cidr": cluster.service_cidr.primary,
        },
        "featureGates": { "InstanceIdNodeName": is_named_by_id },
        "instance": { "environment": { "default": provider.unwrap_or(json!({})) } },
        "kubelet": { "config": kubelet, crate::eks::VERBATIM_FLAGS: flags },
        "containerd": { "config": containerd, crate::eks::CNI_BIN_DIR: config.cni.bin_dir },
    }))
}

/// kubelet and containerd are nodeadm's, and all that a group adds to them stays.
pub fn combine(mut own: NodePlan, eks: NodePlan, config: &ClusterConfig) -> NodePlan {
    // Every field is named, so that a new one makes someone decide. Those with `_` come from the group.
    let NodePlan {
        name,
        cluster: _,
        instance: _,
        store: _,
        store_kms_key: _,
        machine:
            Machine {
                host,
                packages: _,
                binaries: _,
                extras: _,
                proxy: _,
                needed_programs,
                kept_files: _,
            },
        storage: _,
        network:
            Network {
                cni,
                dns: _,
                routed_pods: _,
                needs_ipv6_prefix: _,
            },
        mut runtime,
        kubelet,
        login,
        etcd: _,
        control_plane: _,
        static_pods: _,
        protokube: _,
        protections: _,
        pending_protections: _,
        group: _,
        key_generation: _,
        hooks: _,
        reporting: _,
        mut unsupported,
    } = eks;
    if config.cluster.service_cidr.iter().count() > 1 {
        unsupported.push("the second range of cluster.service_cidr: an EKS cluster has one IP family".into());
    }
    for preload in &mut runtime.preloads {
        if let Preload::Alias { of, .. } = preload {
            *of = super::describe::sandbox_image(config);
        }
    }
    runtime.warm_images = own.runtime.warm_images;
    own.machine.host.sysctl_floors = host.sysctl_floors;
    for (key, value) in host.sysctls {
        own.machine.host.sysctls.entry(key).or_insert(value);
    }
    own.machine.needed_programs.extend(needed_programs);
    own.network.cni = cni;
    NodePlan {
        name,
        runtime,
        kubelet,
        login,
        unsupported,
        ..own
    }
}
