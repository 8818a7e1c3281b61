//! The description of one node. A front end makes it from what users write; phases see nothing else.

use crate::config::{ApiEndpoint, Backups, Binary, Conflist, DataVolume, Reporting, Visibility};
use crate::names::{DnsName, InstanceId, Label, Version, ZoneId};
use crate::pki::Secret;
use crate::ports::Filesystem;
use crate::render::File;
use crate::store::Store;
use ipnet::IpNet;
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// What the metadata service says about this instance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instance {
    pub id: InstanceId,
    pub instance_type: Option<String>,
    pub region: String,
    pub zone: String,
    pub ipv4: Option<Ipv4Addr>,
    pub ipv6: Option<Ipv6Addr>,
    /// It can change while the instance runs.
    pub public_ipv4: Option<Ipv4Addr>,
    pub account: Option<String>,
    pub vpc: Option<String>,
    pub role: Option<String>,
}

impl Instance {
    pub fn addresses(&self) -> Vec<IpAddr> {
        self.ipv4.map(IpAddr::from).into_iter().chain(self.ipv6.map(IpAddr::from)).collect()
    }
}

/// The engine starts a phase over whenever its input differs, so this must be `Eq`: a NaN would differ for ever.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub name: String,
    pub cluster: DnsName,
    pub instance: Instance,
    pub store: Store,
    pub etcd: Option<EtcdSpec>,
    pub quorum: Option<QuorumSpec>,
    pub control_plane: Option<ControlPlaneSpec>,
    pub dns: Option<DnsSpec>,
    pub host: HostSpec,
    pub runtime: RuntimeSpec,
    pub cni: CniSpec,
    pub kubelet: KubeletSpec,
    /// `None` for a standalone kubelet.
    pub api: Option<ApiEndpoint>,
    /// The ranges within which VPC routes lead to pods.
    pub routed_pods: Vec<IpNet>,
    pub reporting: Reporting,
    pub hooks: Hooks,
    /// To be pulled while it waits in a warm pool.
    pub images: Vec<String>,
    pub binaries: BTreeMap<String, Binary>,
    pub extras: Extras,
    pub data_volumes: Vec<DataVolume>,
    /// containerd and kubelet keep their data on instance store, if there is any.
    pub instance_store: bool,
    /// For containerd and kubelet.
    pub proxy: Option<ProxySpec>,
}

/// The names of Auto Scaling's lifecycle hooks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hooks {
    pub launch: Option<String>,
    pub termination: Option<String>,
}

/// What is there only for as long as the config asks for it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Extras {
    /// Those of units included.
    pub files: Vec<File>,
    /// The units to enable and start, by name.
    pub units: BTreeMap<String, ExtraUnit>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExtraUnit {
    /// Of its file and its drop-ins.
    pub digest: String,
    /// It has done its work when it has ended.
    pub is_oneshot: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProxySpec {
    /// It may hold a password.
    pub url: Secret,
    pub exceptions: Vec<String>,
}

/// The slots of which this node must hold one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EtcdSpec {
    /// Each member's volumes. The first is the lock.
    pub slots: BTreeMap<Label, Vec<VolumeSpec>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VolumeSpec {
    pub etcd_cluster: Label,
    pub filesystem: Filesystem,
    /// The name that goes with the volume.
    pub record: DnsName,
}

/// The etcd clusters that the agent runs, and that this node is a member or a client of.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QuorumSpec {
    /// `main` first.
    pub clusters: Vec<EtcdCluster>,
    pub backups: Backups,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EtcdCluster {
    pub name: Label,
    /// They count only until the cluster is founded.
    pub founders: Vec<Label>,
    pub filesystem: Filesystem,
    pub image: String,
    pub settings: serde_json::Value,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ControlPlaneSpec {
    pub version: Version,
    /// Where everyone else finds the API.
    pub shared_endpoint: ApiEndpoint,
    pub port: u16,
    pub address: IpAddr,
    /// The names and addresses in the API server's certificate.
    pub names: Vec<String>,
    /// kubeadm's `ClusterConfiguration`, but for `etcd`.
    pub kubeadm: serde_json::Value,
    /// Routes and the Nodes of terminated instances are then that controller's business.
    pub has_cloud_controller: bool,
}

impl ControlPlaneSpec {
    pub fn own_endpoint(&self) -> ApiEndpoint {
        ApiEndpoint::on_loopback(self.port)
    }
}

/// A name that every API server shares.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiRecord {
    pub name: DnsName,
    /// It gets the instance's public address, if there is one.
    pub public: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DnsSpec {
    pub zone: ZoneChoice,
    pub ttl: u32,
    /// The node's own name, if it publishes one. A member's names come with its slot.
    pub node_record: Option<DnsName>,
    pub api_records: Vec<ApiRecord>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ZoneChoice {
    Id(ZoneId),
    Named(DnsName, Option<Visibility>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostSpec {
    pub modules: Vec<String>,
    pub sysctls: BTreeMap<String, String>,
    pub swap_allowed: bool,
    pub cgroup_v1_allowed: bool,
    /// The user chose kubelet's `resolvConf`, so the agent need not.
    pub resolver_given: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RuntimeSpec {
    pub sandbox_image: String,
    pub systemd_cgroups: bool,
    pub cni_bin_dir: String,
    pub overrides: serde_json::Value,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CniSpec {
    FromPodCidr(Generated),
    Given(Conflist),
    /// A DaemonSet writes it, or nothing needs it.
    NotOurs,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Generated {
    pub bridge: bool,
    pub mtu: Option<u32>,
    pub masquerade: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KubeletSpec {
    /// The whole `KubeletConfiguration`, but for a `resolvConf` that the host decides.
    pub config: serde_json::Value,
    pub flags: BTreeMap<String, String>,
    /// The file name of the program that gets credentials for ECR.
    pub ecr_provider: Option<String>,
}

impl Node {
    /// Whether it runs a member of etcd, and does not only hold one's volumes.
    pub fn is_member(&self) -> bool {
        self.etcd.is_some() && self.quorum.is_some()
    }

    pub fn backups(&self) -> Option<&Backups> {
        Some(&self.quorum.as_ref()?.backups).filter(|backups| backups.enabled)
    }

    pub fn etcd_clusters(&self) -> &[EtcdCluster] {
        self.quorum.as_ref().map_or(&[], |quorum| &quorum.clusters)
    }

    pub fn has_own_names(&self) -> bool {
        self.dns.as_ref().is_some_and(|dns| dns.node_record.is_some() || self.etcd.is_some())
    }

    pub fn has_api_names(&self) -> bool {
        self.dns.as_ref().is_some_and(|dns| !dns.api_records.is_empty())
    }

    /// Whether the name by which other nodes find the API is one that this node publishes.
    pub fn publishes_endpoint(&self) -> bool {
        let host = self.control_plane.as_ref().map(|spec| spec.shared_endpoint.host_and_port().0);
        self.dns.iter().flat_map(|dns| &dns.api_records).any(|record| Some(&*record.name) == host)
    }

    /// Whether it does a cloud controller's work.
    pub fn tends_nodes(&self) -> bool {
        self.control_plane.as_ref().is_some_and(|spec| !spec.has_cloud_controller)
    }
}
