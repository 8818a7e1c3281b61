//! The plan of one node. A front end makes it from what users write, and the phases see nothing else.

mod control_plane;
mod etcd;
mod instance;
mod login;
mod machine;
mod network;
mod services;
mod storage;

pub use control_plane::*;
pub use etcd::*;
pub use instance::*;
pub use login::*;
pub use machine::*;
pub use network::*;
pub use services::*;
pub use storage::*;

use crate::protections::{Protection, Protections};
use crate::store_layout::StoreUrl;
use crate::values::{Backups, Reporting};
use agent_ports::names::{DnsName, GroupName};

/// The engine starts a phase over whenever its input differs, so this must be `Eq`: a NaN would differ for ever.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodePlan {
    /// The name of the Node in Kubernetes.
    pub name: String,
    pub cluster: DnsName,
    pub instance: Instance,
    pub store: StoreUrl,
    /// The key with which the node writes to the store, if not with the bucket's own.
    pub store_kms_key: Option<String>,
    pub machine: Machine,
    pub storage: Storage,
    pub network: Network,
    pub runtime: RuntimeSpec,
    pub kubelet: KubeletSpec,
    pub login: Login,
    pub etcd: Etcd,
    /// Where the agent makes it with kubeadm.
    pub control_plane: Option<ControlPlaneSpec>,
    /// The static pods whose manifests the front end gives.
    pub static_pods: Vec<StaticPod>,
    pub protokube: Option<Protokube>,
    /// Those in force on this node.
    pub protections: Protections,
    /// Those that the config asks for, and that the cluster had yet to switch on when the node took its config.
    pub pending_protections: Protections,
    /// Its group in `cluster.toml`. A node of kOps or EKS has none, and takes part in no rollout.
    pub group: Option<GroupName>,
    /// Each step of a rotation raises it, and the node then fetches its keys again. It is 0 until the first.
    pub key_generation: u32,
    pub hooks: Hooks,
    pub reporting: Reporting,
    /// What the config asks for and the agent does not do. Any of these refuses a config that the node has not saved yet.
    pub unsupported: Vec<String>,
}

/// The names of Auto Scaling's lifecycle hooks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hooks {
    pub launch: Option<String>,
    pub termination: Option<String>,
    /// The group's name, where the role may do nothing but complete the launch hook.
    pub complete_only_in_group: Option<String>,
}

impl NodePlan {
    pub fn has(&self, protection: Protection) -> bool {
        self.protections.contains(&protection)
    }

    /// The mode of kubelet's and the CNI's files. They hold no secret, but the CIS benchmark wants them closed.
    pub fn mode_of_settings(&self) -> u32 {
        if self.has(Protection::KubeletHardening) {
            0o600
        } else {
            0o644
        }
    }

    /// Whether it asks the control plane for its kubelet's certificates.
    pub fn joins_by_proof(&self) -> bool {
        matches!(self.login, Login::Proof(..))
    }

    /// Whether the store has a token for its kubelet.
    pub fn joins_by_token(&self) -> bool {
        matches!(self.login, Login::BootstrapToken(_))
    }

    /// Whether it runs a member of etcd, and does not only hold one's volumes.
    pub fn is_member(&self) -> bool {
        matches!(self.etcd, Etcd::Member(..))
    }

    /// Whether the agent makes its control plane, with kubeadm.
    pub fn runs_kubeadm(&self) -> bool {
        self.control_plane.is_some()
    }

    /// kOps and EKS have handlers of their own for that.
    pub fn drains_itself(&self) -> bool {
        self.group.is_some() && self.login.endpoint().is_some()
    }

    pub fn needs_pod_cidr(&self) -> bool {
        self.network.cni.needs_pod_cidr()
    }

    pub fn backups(&self) -> Option<&Backups> {
        Some(&self.etcd.quorum()?.backups).filter(|backups| backups.enabled)
    }

    pub fn etcd_clusters(&self) -> &[EtcdCluster] {
        self.etcd.quorum().map_or(&[], |quorum| &quorum.clusters)
    }

    pub fn has_own_names(&self) -> bool {
        self.network
            .dns
            .as_ref()
            .is_some_and(|dns| dns.node_record.is_some() || self.etcd.slots().is_some())
    }

    pub fn has_api_names(&self) -> bool {
        self.network.dns.as_ref().is_some_and(|dns| !dns.api_records.is_empty())
    }

    /// Whether the name by which other nodes find the API is one that this node publishes.
    pub fn publishes_endpoint(&self) -> bool {
        let host = self
            .control_plane
            .as_ref()
            .map(|spec| spec.shared_endpoint.host_and_port().0);
        self.network
            .dns
            .iter()
            .flat_map(|dns| &dns.api_records)
            .any(|record| Some(&*record.name) == host)
    }

    /// For the inputs of a program that reads `keys` only at start. It is empty until the first rotation, so that an
    /// upgrade of the agent restarts nothing.
    pub fn digest_of_keys(&self, keys: &str) -> String {
        if self.key_generation == 0 {
            return String::new();
        }
        crate::text::sha256_hex(keys)
    }

    /// Whether it does a cloud controller's work.
    pub fn tends_nodes(&self) -> bool {
        self.control_plane
            .as_ref()
            .is_some_and(|spec| !spec.has_cloud_controller)
    }
}
