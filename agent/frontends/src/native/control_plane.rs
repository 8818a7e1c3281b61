//! The part of a node's description that is about etcd and the API server.

use super::labels::may_be_set_by_kubelet;
use super::protections;
use super::schema::*;
use agent_model::etcd_names::{self, MAIN_ETCD};
use agent_model::plan::{ApiRecord, ControlPlaneSpec, EtcdCluster, EtcdClusters, Instance};
use agent_model::protections::{Protection, Protections};
use agent_model::render::containerd::{CRI_1, RUNTIME_2};
use agent_ports::names::{GroupName, Version, nth_address};
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The first kubeadm that reads its config in the form `v1beta4`.
pub const OLDEST_CONTROL_PLANE: Version = Version::new(1, 31, 0);
/// It does not follow Kubernetes' version, so that no upgrade moves etcd's data to a new format unasked.
const ETCD_TAG: &str = "3.5.33-0";

pub(super) const USUAL_REPOSITORY: &str = "registry.k8s.io";

pub(super) fn image_repository(cluster: &Cluster) -> &str {
    cluster.image_repository.as_deref().unwrap_or(USUAL_REPOSITORY)
}

fn uses_selinux(config: &ClusterConfig) -> bool {
    let mut groups = config.groups.values().filter(|group| group.role != Role::Worker);
    groups.any(|group| {
        let plugins = &config.containerd_config(group)["plugins"];
        [CRI_1, RUNTIME_2]
            .iter()
            .any(|table| plugins[table]["enable_selinux"] == true)
    })
}

/// `main` first.
pub fn etcd_clusters(config: &ClusterConfig) -> Vec<EtcdCluster> {
    let usual_image = format!("{}/etcd:{ETCD_TAG}", image_repository(&config.cluster));
    let clusters = config.etcd.iter().map(|(name, etcd)| EtcdCluster {
        name: name.clone(),
        founders: etcd.members.clone(),
        filesystem: etcd.filesystem,
        image: etcd.image.as_deref().unwrap_or(&usual_image).into(),
        settings: json!(etcd.settings),
        exposes_metrics: etcd.expose_metrics,
        is_under_selinux: uses_selinux(config),
        kept_manifest: None,
    });
    let mut clusters: Vec<_> = clusters.collect();
    clusters.sort_by_key(|cluster| &*cluster.name != MAIN_ETCD);
    clusters
}

pub(super) fn quorum(config: &ClusterConfig, group: &Group, on: &Protections) -> EtcdClusters {
    let mut clusters = etcd_clusters(config);
    clusters.retain(|cluster| config.runs_etcd(group) || etcd_names::serves_kubernetes(&cluster.name));
    if on.contains(&Protection::EtcdCorruptionCheck) {
        clusters.iter_mut().for_each(protections::add_corruption_checks);
    }
    EtcdClusters {
        clusters,
        backups: config.backups.clone(),
    }
}

pub fn api_records(config: &ClusterConfig) -> Result<Vec<ApiRecord>, String> {
    let Some(dns) = &config.dns else { return Ok(Vec::new()) };
    let asked = [
        ("api.internal", dns.api_internal != Some(false), false),
        ("api", dns.api_public, true),
    ];
    let record = |(prefix, _, public)| {
        Ok(ApiRecord {
            name: format!("{prefix}.{}", config.cluster.name).parse()?,
            public,
        })
    };
    asked.into_iter().filter(|(_, wanted, _)| *wanted).map(record).collect()
}

pub(super) fn api_port(config: &ClusterConfig) -> Result<u16, String> {
    let (host, shared_port) = config.cluster.api_endpoint.host_and_port();
    // With no load balancer in between, clients come to the endpoint's own port.
    let is_direct = host.parse::<IpAddr>().is_ok() || api_records(config)?.iter().any(|record| *record.name == *host);
    let usual = if is_direct { shared_port } else { 6443 };
    Ok(config.control_plane.port.map_or(usual, u16::from))
}

pub(super) fn spec(
    config: &ClusterConfig,
    group: &GroupName,
    instance: &Instance,
    name: &str,
    kubeadm: Value,
) -> Result<ControlPlaneSpec, String> {
    let cluster = &config.cluster;
    if cluster.kubernetes_version < OLDEST_CONTROL_PLANE {
        return Err(format!(
            "the agent runs control planes of Kubernetes {OLDEST_CONTROL_PLANE} and later"
        ));
    }
    let is_ipv4 = cluster.service_cidr.primary.addr().is_ipv4();
    let address = instance
        .addresses()
        .into_iter()
        .find(|address| address.is_ipv4() == is_ipv4);
    let etcd_prefix = config.control_plane.api_server_flags.get("etcd-prefix");
    let etcd_prefix = etcd_prefix.and_then(|values| values.0.last());
    Ok(ControlPlaneSpec {
        version: cluster.kubernetes_version,
        shared_endpoint: cluster.api_endpoint.clone(),
        address: address.ok_or("this instance has no address of the IP family of `service_cidr`")?,
        names: names(config, instance, name),
        kubeadm,
        etcd_prefix: etcd_prefix.map_or("/registry", String::as_str).into(),
        has_cloud_controller: cluster.cloud_provider == CloudProvider::External,
        is_under_selinux: uses_selinux(config),
        port: api_port(config)?,
        built_in_addons: config.built_in_addons(),
        has_manifests: !config.addons.manifests.is_empty(),
        group: group.clone(),
        reserved_labels: reserved_labels(config),
    })
}

fn reserved_labels(config: &ClusterConfig) -> BTreeMap<GroupName, BTreeMap<String, String>> {
    let mut reserved = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (name, group) in &config.groups {
        for (key, value) in group.labels.iter().filter(|(key, _)| !may_be_set_by_kubelet(key)) {
            reserved
                .entry(name.clone())
                .or_default()
                .insert(key.to_string(), value.to_string());
        }
    }
    reserved
}

pub(super) fn dns_domain(cluster: &Cluster) -> &str {
    cluster.dns_domain.as_deref().unwrap_or("cluster.local")
}

fn names(config: &ClusterConfig, instance: &Instance, node: &str) -> Vec<String> {
    let mut names = common_api_names(config);
    names.insert(node.into());
    names.extend(instance.addresses().iter().map(IpAddr::to_string));
    names.extend(instance.public_ipv4.map(|address| address.to_string()));
    names.into_iter().collect()
}

/// The names and addresses in every API server's certificate.
pub fn common_api_names(config: &ClusterConfig) -> BTreeSet<String> {
    let cluster = &config.cluster;
    let service = cluster.service_cidr.iter().map(|range| match range.network() {
        IpAddr::V4(first) => IpAddr::from(Ipv4Addr::from_bits(first.to_bits() | 1)),
        IpAddr::V6(first) => IpAddr::from(Ipv6Addr::from_bits(first.to_bits() | 1)),
    });
    let fixed = [
        "kubernetes",
        "kubernetes.default",
        "kubernetes.default.svc",
        "localhost",
        "127.0.0.1",
        "::1",
    ];
    let given = config.control_plane.extra_names.iter().map(|name| &**name);
    let mut names: BTreeSet<String> = fixed
        .into_iter()
        .chain([cluster.api_endpoint.host_and_port().0])
        .chain(given)
        .map(String::from)
        .collect();
    names.insert(format!("kubernetes.default.svc.{}", dns_domain(cluster)));
    names.extend(["api", "api.internal"].map(|prefix| format!("{prefix}.{}", cluster.name)));
    names.extend(service.map(|address| address.to_string()));
    names
}

/// The tenth address of the service range, as kubeadm and kOps choose it.
pub(super) fn cluster_dns(cluster: &Cluster) -> Option<IpAddr> {
    cluster.cluster_dns.or(nth_address(cluster.service_cidr.primary, 10))
}
