//! The description of one node. A front end makes it from what users write; phases see nothing else.

use crate::config::{ApiEndpoint, Conflist, Reporting, Visibility};
use crate::names::{DnsName, InstanceId, Label, ZoneId};
use crate::ports::Filesystem;
use crate::store::Store;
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
    pub vpc: Option<String>,
    pub role: Option<String>,
}

impl Instance {
    pub fn addresses(&self) -> Vec<IpAddr> {
        self.ipv4.map(IpAddr::from).into_iter().chain(self.ipv6.map(IpAddr::from)).collect()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub name: String,
    pub cluster: DnsName,
    pub instance: Instance,
    pub store: Store,
    pub etcd: Option<EtcdSpec>,
    pub dns: Option<DnsSpec>,
    pub host: HostSpec,
    pub runtime: RuntimeSpec,
    pub cni: CniSpec,
    pub kubelet: KubeletSpec,
    /// `None` for a standalone kubelet.
    pub api: Option<ApiEndpoint>,
    pub reporting: Reporting,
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

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DnsSpec {
    pub zone: ZoneChoice,
    pub ttl: u32,
    /// The node's own name, if it publishes one. A member's names come with its slot.
    pub node_record: Option<DnsName>,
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

#[derive(Clone, Debug, PartialEq)]
pub struct RuntimeSpec {
    pub sandbox_image: String,
    pub systemd_cgroups: bool,
    pub cni_bin_dir: String,
    pub overrides: toml::Table,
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
}
