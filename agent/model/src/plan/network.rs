//! The node's DNS records, and its pods' network.

use crate::values::{Conflist, Visibility};
use agent_ports::names::{DnsName, ZoneId};
use ipnet::IpNet;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Network {
    pub cni: CniSpec,
    pub dns: Option<DnsSpec>,
    /// The ranges within which VPC routes lead to pods.
    pub routed_pods: Vec<IpNet>,
    pub needs_ipv6_prefix: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum CniSpec {
    FromPodCidr(Generated),
    Given(Conflist),
    /// A DaemonSet writes it, or nothing needs it.
    #[default]
    External,
    /// The same, where that is usually the VPC CNI.
    VpcAddOn {
        ipv6: bool,
    },
    /// containerd writes it, once the Node has a pod CIDR.
    FromTemplate,
}

impl CniSpec {
    pub fn is_an_add_ons(&self) -> bool {
        matches!(self, Self::External | Self::VpcAddOn { .. })
    }

    pub fn needs_pod_cidr(&self) -> bool {
        matches!(self, Self::FromPodCidr(_) | Self::FromTemplate)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Generated {
    pub bridge: bool,
    pub mtu: Option<u32>,
    pub masquerade: bool,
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

/// A name that every API server shares.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiRecord {
    pub name: DnsName,
    /// It gets the instance's public address, if there is one.
    pub public: bool,
}
