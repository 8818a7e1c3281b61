//! What the node has to do with etcd.

use crate::file::File;
use crate::store_layout::StoreUrl;
use crate::values::Backups;
use agent_ports::names::{DnsName, Label};
use agent_ports::{Content, Filesystem};
use std::collections::BTreeMap;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Etcd {
    None,
    /// It holds one member's volumes and names, for an etcd that the user runs.
    VolumesOnly(EtcdSlots),
    /// It holds one member's volumes, on which kOps' etcd-manager runs etcd.
    EtcdManager(EtcdSlots, HostedEtcd),
    /// The agent runs a member here.
    Member(EtcdSlots, EtcdClusters),
    /// The node's API server uses the members that the agent runs on other nodes.
    Client(EtcdClusters),
}

impl Etcd {
    pub fn slots(&self) -> Option<&EtcdSlots> {
        match self {
            Self::VolumesOnly(slots) | Self::EtcdManager(slots, _) | Self::Member(slots, _) => Some(slots),
            Self::None | Self::Client(_) => None,
        }
    }

    /// Where the agent runs etcd, here or elsewhere.
    pub fn quorum(&self) -> Option<&EtcdClusters> {
        match self {
            Self::Member(_, quorum) | Self::Client(quorum) => Some(quorum),
            Self::None | Self::VolumesOnly(_) | Self::EtcdManager(..) => None,
        }
    }

    pub fn hosted(&self) -> Option<&HostedEtcd> {
        if let Self::EtcdManager(_, hosted) = self {
            Some(hosted)
        } else {
            None
        }
    }
}

/// The slots of which this node must hold one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EtcdSlots {
    /// Each member's volumes. The first is the lock.
    pub slots: BTreeMap<Label, Vec<VolumeSpec>>,
    /// A volume without all of these is not the cluster's.
    pub required_tags: BTreeMap<String, String>,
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
pub struct EtcdClusters {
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
    /// Its metrics are served on every address, and not only on loopback.
    pub exposes_metrics: bool,
    /// The runtime confines containers with SELinux, which would keep etcd from its volume and its certificates.
    pub is_under_selinux: bool,
    /// The member's manifest as an earlier agent wrote it, if the node keeps that until `agent apply`.
    pub kept_manifest: Option<Content>,
}

/// Another program runs etcd on the slot's volumes, and the node's role is that program's: it may not tag or detach.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostedEtcd {
    /// Each etcd cluster's etcd-manager.
    pub managers: BTreeMap<Label, EtcdManager>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EtcdManager {
    pub pod: String,
    pub manifest: File,
    /// Where the role may write, and so where the volume's marks are.
    pub marks: StoreUrl,
}
