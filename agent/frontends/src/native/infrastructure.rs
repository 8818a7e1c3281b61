//! What a cluster needs of AWS, as the Terraform module reads it. Terraform cannot read TOML.

use super::{CloudProvider, ClusterConfig, Group, Role, api_records, control_plane, policy};
use agent_clients::etcd::Roster;
use agent_model::store_layout::StoreUrl;
use agent_model::values::{LabelKey, LabelValue, Taint, Visibility};
use agent_ports::names::{DnsName, GroupName, Label};
use serde::Serialize;
use std::collections::BTreeMap;

/// The module refuses any other.
const FORMAT: u32 = 1;

#[derive(Serialize)]
pub struct Infrastructure<'a> {
    format: u32,
    /// Of the file's bytes, by which the module tells that this is stale.
    config_sha256: String,
    /// The policies' ARNs are of this partition.
    partition: &'static str,
    name: &'a DnsName,
    store: Store<'a>,
    api: Api<'a>,
    /// The name of a private hosted zone, which a new VPC cannot have yet.
    private_zone: Option<&'a DnsName>,
    pod_cidrs: Vec<String>,
    service_cidrs: Vec<String>,
    routes_pods: bool,
    has_cloud_controller: bool,
    /// The issuer of pods' tokens, if AWS can reach it.
    public_issuer: Option<&'a str>,
    etcd: BTreeMap<&'a Label, Etcd<'a>>,
    /// For each etcd cluster, in no order: which cluster has which is settled when it is founded.
    etcd_ports: Vec<EtcdPorts>,
    agent_metrics_port: Option<u16>,
    groups: BTreeMap<&'a GroupName, InstanceGroup<'a>>,
}

#[derive(Serialize)]
struct Store<'a> {
    url: &'a StoreUrl,
    bucket: &'a str,
    prefix: &'a str,
    kms_key: Option<&'a str>,
}

#[derive(Serialize)]
struct Api<'a> {
    host: &'a str,
    /// The one that clients dial.
    port: u16,
    /// The one on which the API servers listen.
    server_port: u16,
    needs_load_balancer: bool,
    /// Whether `/readyz` answers a load balancer, which has no credentials.
    has_open_health: bool,
}

#[derive(Serialize)]
struct Etcd<'a> {
    members: &'a [Label],
    kms_key: Option<&'a str>,
}

#[derive(Serialize)]
struct EtcdPorts {
    client: u16,
    peer: u16,
    metrics: Option<u16>,
}

#[derive(Serialize)]
struct InstanceGroup<'a> {
    role: Role,
    runs_etcd: bool,
    instances: Option<u32>,
    has_gpu: bool,
    labels: &'a BTreeMap<LabelKey, LabelValue>,
    taints: &'a [Taint],
    launch_hook: Option<&'a str>,
    termination_hook: Option<&'a str>,
    policy: serde_json::Value,
}

/// `file` is the bytes that `config` was read from. `region` only selects the partition.
pub fn of<'a>(
    config: &'a ClusterConfig,
    file: &[u8],
    store: &'a StoreUrl,
    region: &str,
) -> Result<Infrastructure<'a>, String> {
    let StoreUrl::S3 { bucket, prefix } = store else {
        return Err(format!("instances cannot reach {store}; give a store in S3"));
    };
    let cluster = &config.cluster;
    let pod_cidrs = cluster.pod_cidr.iter().flat_map(|ranges| ranges.iter());
    let private_dns = config
        .dns
        .as_ref()
        .filter(|dns| dns.visibility == Some(Visibility::Private) && dns.zone_id.is_none());
    let etcd = config.etcd.iter().map(|(name, etcd)| {
        let needs = Etcd {
            members: &etcd.members,
            kms_key: etcd.kms_key.as_deref(),
        };
        (name, needs)
    });
    let groups = config.groups.iter().map(|(name, group)| {
        let policy = policy::for_group(config, (name, group), store, region);
        (name, instance_group(config, group, policy))
    });
    let metrics_address = config.status.metrics_listen;
    Ok(Infrastructure {
        format: FORMAT,
        config_sha256: agent_model::text::sha256_hex(file),
        partition: agent_ports::partition(region),
        name: &cluster.name,
        store: Store {
            url: store,
            bucket,
            prefix,
            kms_key: config.store.kms_key.as_deref(),
        },
        api: api(config)?,
        private_zone: private_dns.and_then(|dns| dns.zone.as_ref()),
        pod_cidrs: pod_cidrs.map(|range| range.to_string()).collect(),
        service_cidrs: cluster.service_cidr.iter().map(|range| range.to_string()).collect(),
        routes_pods: config.routes_pods(),
        has_cloud_controller: cluster.cloud_provider == CloudProvider::External,
        public_issuer: config.public_issuer(),
        etcd: etcd.collect(),
        etcd_ports: etcd_ports(config),
        agent_metrics_port: metrics_address
            .filter(|address| !address.ip().is_loopback())
            .map(|address| address.port()),
        groups: groups.collect(),
    })
}

fn api(config: &ClusterConfig) -> Result<Api<'_>, String> {
    let (host, port) = config.cluster.api_endpoint.host_and_port();
    let has_servers = config.groups.values().any(|group| group.role == Role::ControlPlane);
    let is_published = api_records(config)?.iter().any(|record| *record.name == *host);
    let is_address = host.parse::<std::net::IpAddr>().is_ok();
    let anonymous = config.control_plane.api_server_flags.get("anonymous-auth");
    Ok(Api {
        host,
        port,
        server_port: control_plane::api_port(config)?,
        needs_load_balancer: has_servers && !is_published && !is_address,
        has_open_health: anonymous.is_none_or(|values| values.0 == ["true"]),
    })
}

fn etcd_ports(config: &ClusterConfig) -> Vec<EtcdPorts> {
    let exposes_metrics = config.etcd.values().any(|etcd| etcd.expose_metrics);
    let ports = Roster::ports().take(config.etcd.len()).map(|client| EtcdPorts {
        client,
        peer: client + 1,
        metrics: exposes_metrics.then_some(client + 2),
    });
    ports.collect()
}

fn instance_group<'a>(config: &ClusterConfig, group: &'a Group, policy: serde_json::Value) -> InstanceGroup<'a> {
    InstanceGroup {
        role: group.role,
        runs_etcd: config.runs_etcd(group),
        instances: group.instances,
        has_gpu: group.gpu.is_some(),
        labels: &group.labels,
        taints: group.taints.as_deref().unwrap_or_default(),
        launch_hook: group.launch_hook.as_deref(),
        termination_hook: group.termination_hook.as_deref(),
        policy,
    }
}
