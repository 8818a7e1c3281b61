//! The kinds of cluster that a life can have.

use super::ZONES;
use crate::{Instance, World, eks, example};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Shape {
    /// Someone else runs the control plane. The agents hold its volumes and names, and join it.
    Joined,
    Stacked,
    DedicatedEtcd,
    /// The nodes have kOps' user data, and etcd-manager holds the volumes.
    Kops,
    /// The nodes have nodeadm's user data, and are all workers.
    Eks,
}

impl Shape {
    pub fn has_cluster_toml(self) -> bool {
        !matches!(self, Self::Kops | Self::Eks)
    }

    /// Whether the agents run etcd and the control plane.
    pub fn is_managed(self) -> bool {
        matches!(self, Self::Stacked | Self::DedicatedEtcd)
    }

    pub fn config(self) -> String {
        if self == Self::DedicatedEtcd {
            example::with_dedicated_etcd()
        } else {
            example::CONFIG.into()
        }
    }

    /// The group and the zone of each node that is not a worker. The members come first.
    pub fn servers(self) -> Vec<(&'static str, char)> {
        let three = |group| ZONES.map(|zone| (group, zone)).to_vec();
        match self {
            Self::Joined | Self::Stacked | Self::Kops => three("control-plane"),
            Self::DedicatedEtcd => [three("etcd"), vec![("control-plane", 'a')]].concat(),
            Self::Eks => Vec::new(),
        }
    }

    /// An elaborate kOps cluster has protokube's job to do.
    pub async fn set_up(self, world: &World, config: &str, is_elaborate: bool) {
        match self {
            Self::Joined => world.cloud(|cloud| cloud.store("cluster.toml", config)),
            Self::Stacked | Self::DedicatedEtcd => world.manage(config).await,
            Self::Kops if is_elaborate => world.kops_with_protokube(),
            Self::Kops => world.kops(),
            Self::Eks => {}
        }
    }

    /// An elaborate EKS node makes an array of its instance store.
    pub fn launch(self, world: &World, (group, zone): (&str, char), is_elaborate: bool) -> Instance {
        match self {
            Self::Joined | Self::Stacked | Self::DedicatedEtcd => world.launch(group, zone),
            Self::Kops if group == "nodes" => world.kops_worker(),
            Self::Kops => world.kops_control_plane(zone),
            Self::Eks if is_elaborate => {
                let node = world.eks_worker(eks::node_config("instance: {localStorage: {strategy: RAID0}}"));
                node.give_instance_store(2);
                node
            }
            Self::Eks => world.eks_worker(eks::node_config("")),
        }
    }

    /// As the tally calls it.
    pub fn kind_of_node(self, group: &str) -> &'static str {
        match (self, group) {
            (Self::Eks, _) => "EKS worker",
            (Self::Kops, "nodes") => "kOps worker",
            (Self::Kops, _) => "kOps control plane",
            (_, "nodes") => "worker",
            (_, "etcd") => "etcd member",
            (Self::Joined, _) => "volume holder",
            _ => "control plane",
        }
    }
}
