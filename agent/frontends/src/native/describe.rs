//! The `cluster.toml` front end: from a group and an instance to the description of a node.

use super::schema::*;
use super::{control_plane, extras, kubeadm, kubelet, protections};
use crate::boot_config::BootConfig;
use agent_clients::etcd;
use agent_clients::store::Store;
use agent_model::plan::Etcd;
use agent_model::plan::*;
use agent_model::problem::Problem;
use agent_model::protections::{Protection, Protections};
use agent_model::{store_layout, text};
use agent_ports::names::DnsName;
use agent_ports::{Filesystem, NetworkLimits, Resources, Stripes, paths};
use serde_json::Value;
use std::collections::BTreeMap;

/// What a description takes beyond the config and the machine. A node keeps it with its copy of the config.
#[derive(Clone, Debug)]
pub struct PlanOptions {
    /// The agent runs this cluster's etcd and API servers.
    pub managed: bool,
    pub network: Option<NetworkLimits>,
    /// EC2 names the instance by its id and not by its address, as a subnet can ask for.
    pub has_resource_name: bool,
    /// Those that the cluster has switched on.
    pub protections: Protections,
    pub secrets: agent_model::secrets::Secrets,
    pub key_generation: u32,
}

pub fn describe(
    config: &ClusterConfig,
    boot: &BootConfig,
    instance: &Instance,
    resources: Resources,
    options: &PlanOptions,
) -> Result<NodePlan, Problem> {
    let managed = options.managed;
    let kms_key = config.store.kms_key.as_deref().map(String::from);
    let store = Store {
        kms_key,
        ..Store::new(boot.store.clone(), &instance.region)
    };
    let problem = |message: String| Problem::new(&store.address(store_layout::CLUSTER_CONFIG), message);
    let Some(group) = config.groups.get(&boot.group) else {
        let advice = advice_for_unknown_group(config, &boot.group);
        return Err(problem(format!("there is no group `{}`", boot.group)).suggest(advice));
    };
    let cluster = &config.cluster;
    let name = match cluster.node_name {
        None | Some(NodeNaming::InstanceId) => instance.id.to_string(),
        Some(NodeNaming::PrivateDnsName) if options.has_resource_name => instance.resource_name(),
        Some(NodeNaming::PrivateDnsName) => instance.private_dns_name(),
    };
    let standalone = group.role == Role::Etcd;
    let serves_api = managed && group.role == Role::ControlPlane;
    // A worker cannot tell whose cluster it is in, but only one of the agent's switches the others on.
    let is_foreign = !managed && group.role != Role::Worker;
    let applies = |protection: &Protection| {
        group.role.heeds(*protection) && (!is_foreign || protections::SUIT_ANY_CLUSTER.contains(protection))
    };
    let wanted: Protections = config.wanted_protections().into_iter().filter(applies).collect();
    let mut protections = protections::in_force(config, &options.protections);
    protections.retain(applies);
    let mut extras = extras::extras(config, group, &options.secrets);
    let mut control_plane = None;
    if serves_api {
        let setup = kubeadm::setup(config, extras.files, &protections, &options.secrets);
        extras.files = setup.files;
        control_plane =
            Some(control_plane::spec(config, &boot.group, instance, &name, setup.configuration).map_err(problem)?);
    }
    let quorum = (managed && group.role != Role::Worker).then(|| control_plane::quorum(config, group, &protections));
    let endpoint = cluster.api_endpoint.clone();
    let login = match &control_plane {
        _ if standalone => Login::Standalone,
        Some(control_plane) => Login::OwnCa(control_plane.own_endpoint()),
        None if protections.contains(&Protection::NodeCertificates) => Login::Proof(endpoint, boot.group.clone()),
        None => Login::BootstrapToken(endpoint),
    };
    let kubelet = kubelet::Kubelet {
        config,
        group,
        instance,
        name: &name,
        login: &login,
        protections: &protections,
    };
    let kubelet = kubelet.spec(resources, options.network).map_err(problem)?;
    let sandbox_image = sandbox_image(config);
    let routed = cluster.pod_cidr.iter().filter(|_| config.routes_pods() && !standalone);
    let slots = config
        .runs_etcd(group)
        .then(|| etcd_slots(config))
        .transpose()
        .map_err(problem)?;
    let warm_images = extras::images(config, group, &sandbox_image, quorum.as_ref());
    let etcd = match (slots, quorum) {
        (Some(slots), Some(quorum)) => Etcd::Member(slots, quorum),
        (Some(slots), None) => Etcd::VolumesOnly(slots),
        (None, Some(quorum)) => Etcd::Client(quorum),
        (None, None) => Etcd::None,
    };
    let runtime = RuntimeSpec {
        systemd_cgroups: kubelet.config["cgroupDriver"] == "systemd",
        cni_bin_dir: config.cni.bin_dir.as_deref().unwrap_or(paths::CNI_PLUGINS).into(),
        warm_images,
        ..RuntimeSpec::new(RuntimeSetup::Ours {
            sandbox_image: sandbox_image.clone(),
            overrides: config.containerd_config(group),
            logins: extras::logins(config, &options.secrets).map_err(problem)?,
            nvidia_runtime: nvidia_runtime(group),
        })
    };
    Ok(NodePlan {
        machine: machine(config, group, &kubelet.config, extras),
        storage: storage(group),
        network: Network {
            cni: if standalone {
                CniSpec::External
            } else {
                cni(&config.cni)
            },
            dns: dns(config, group, instance, serves_api).map_err(problem)?,
            routed_pods: routed.flat_map(|cidrs| cidrs.iter()).collect(),
            needs_ipv6_prefix: false,
        },
        hooks: Hooks {
            launch: group.launch_hook.as_deref().map(String::from),
            termination: group.termination_hook.as_deref().map(String::from),
            complete_only_in_group: None,
        },
        name,
        cluster: cluster.name.clone(),
        instance: instance.clone(),
        store: store.url,
        store_kms_key: store.kms_key,
        runtime,
        kubelet,
        login,
        etcd,
        control_plane,
        static_pods: Vec::new(),
        protokube: None,
        pending_protections: &wanted - &protections,
        protections,
        group: Some(boot.group.clone()),
        key_generation: options.key_generation,
        reporting: config.status.clone(),
        unsupported: Vec::new(),
    })
}

fn advice_for_unknown_group(config: &ClusterConfig, group: &str) -> String {
    let names = || config.groups.keys().map(|name| &**name);
    match text::closest(group, names()) {
        Some(near) => format!("did you mean group = \"{near}\" in the boot config?"),
        None => format!(
            "add it, or use one of these in the boot config: {}",
            text::list(names())
        ),
    }
}

fn machine(config: &ClusterConfig, group: &Group, kubelet: &Value, extras: Extras) -> Machine {
    Machine {
        host: host(config, group, kubelet),
        packages: None,
        binaries: group
            .binaries
            .iter()
            .map(|(name, binary)| (name.to_string(), binary.clone()))
            .collect(),
        extras,
        proxy: extras::proxy(config),
        needed_programs: Vec::from_iter(nvidia_runtime(group)),
        kept_files: BTreeMap::new(),
    }
}

fn nvidia_runtime(group: &Group) -> Option<&'static str> {
    group.gpu.map(|Gpu::Nvidia| crate::machine_facts::NVIDIA_RUNTIME)
}

fn storage(group: &Group) -> Storage {
    let instance_store = group.instance_store.then(|| InstanceStore {
        path: paths::INSTANCE_STORE.into(),
        stripes: Stripes::Plain,
        filesystem: Filesystem::Ext4,
        moved: vec![paths::CONTAINERD_DATA, paths::KUBELET_DATA],
    });
    Storage {
        device_mounts: Vec::new(),
        instance_store,
        data_volumes: group.volumes.clone(),
    }
}

const PAUSE: &str = "pause:3.10.1";

/// The pause image of a config that names neither it nor a repository.
pub fn usual_sandbox_image() -> String {
    format!("{}/{PAUSE}", control_plane::USUAL_REPOSITORY)
}

pub(super) fn sandbox_image(config: &ClusterConfig) -> String {
    match &config.containerd.sandbox_image {
        Some(image) => image.to_string(),
        None => format!("{}/{PAUSE}", control_plane::image_repository(&config.cluster)),
    }
}

pub(super) fn internal_domain(cluster: &DnsName) -> DnsName {
    format!("internal.{cluster}")
        .parse()
        .unwrap_or_else(|_| cluster.clone())
}

/// The slots as `cluster.toml` lists them.
pub fn etcd_slots(config: &ClusterConfig) -> Result<EtcdSlots, String> {
    etcd::slots(
        &config.cluster.name,
        &control_plane::etcd_clusters(config),
        &Default::default(),
    )
}

fn dns(config: &ClusterConfig, group: &Group, instance: &Instance, api: bool) -> Result<Option<DnsSpec>, String> {
    let api_records = if api {
        control_plane::api_records(config)?
    } else {
        Vec::new()
    };
    let publishes = group.publish_dns || config.runs_etcd(group) || !api_records.is_empty();
    let Some(dns) = config.dns.as_ref().filter(|_| publishes) else {
        return Ok(None);
    };
    let zone = match (&dns.zone_id, &dns.zone) {
        (Some(id), _) => ZoneChoice::Id(id.clone()),
        (None, Some(name)) => ZoneChoice::Named(name.clone(), dns.visibility),
        (None, None) => return Err("[dns] names no zone".into()),
    };
    // One suffix for all nodes, so that IAM can confine workers to it.
    let own = || format!("{}.nodes.internal.{}", instance.id, config.cluster.name).parse();
    let node_record = group.publish_dns.then(own).transpose()?;
    Ok(Some(DnsSpec {
        zone,
        ttl: dns.ttl.unwrap_or(60),
        node_record,
        api_records,
    }))
}

fn host(config: &ClusterConfig, group: &Group, kubelet: &Value) -> HostSpec {
    let has_ipv6 = config.cluster.service_cidr.iter().any(|range| range.addr().is_ipv6());
    let mut host = HostSpec::for_kubelet(kubelet, config.cluster.kubernetes_version, has_ipv6);
    if kubelet["protectKernelDefaults"] == true {
        let demanded = protections::SYSCTLS_OF_KUBELET.map(|(key, value)| (key.into(), value.into()));
        host.sysctls.extend(demanded);
    }
    host.sysctls.extend(
        group
            .sysctls
            .iter()
            .map(|(key, value)| (key.to_string(), value.0.to_string())),
    );
    host.modules
        .extend(group.kernel_modules.iter().map(|name| name.to_string()));
    host
}

fn cni(cni: &Cni) -> CniSpec {
    match (cni.mode, &cni.conflist) {
        (CniMode::Bridge | CniMode::Ptp, _) => CniSpec::FromPodCidr(Generated {
            bridge: cni.mode == CniMode::Bridge,
            mtu: cni.mtu,
            masquerade: cni.masquerade.unwrap_or(true),
        }),
        (CniMode::Conflist, Some(conflist)) => CniSpec::Given(conflist.clone()),
        (CniMode::Conflist, None) | (CniMode::Daemonset, _) => CniSpec::External,
    }
}
