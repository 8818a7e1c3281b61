//! The API server and the pods beside it.

use crate::values::ApiEndpoint;
use agent_ports::names::{GroupName, Version};
use std::collections::BTreeMap;
use std::net::IpAddr;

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
    /// Where in etcd the API server keeps its objects.
    pub etcd_prefix: String,
    /// Routes and the Nodes of terminated instances are then that controller's business.
    pub has_cloud_controller: bool,
    /// The runtime confines containers with SELinux, which would keep these pods from their certificates.
    pub is_under_selinux: bool,
    pub built_in_addons: crate::addons::BuiltIn,
    /// The config lists add-ons of the user's own.
    pub has_manifests: bool,
    /// This node's.
    pub group: GroupName,
    /// For each group that has any, the labels that kubelet may not set.
    pub reserved_labels: BTreeMap<GroupName, BTreeMap<String, String>>,
}

impl ControlPlaneSpec {
    pub fn own_endpoint(&self) -> ApiEndpoint {
        ApiEndpoint::on_loopback(self.port)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StaticPod {
    pub path: String,
    pub manifest: serde_json::Value,
}

/// The job that protokube does on a control plane up to kOps 1.35.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Protokube {
    /// The addresses of the channels of add-ons, in the order in which they are applied.
    pub channels: Vec<String>,
    /// The program that applies one.
    pub program: &'static str,
    pub environment: Vec<(String, String)>,
    /// The path of the one among the node's credentials that may do all this.
    pub kubeconfig: &'static str,
    /// The labels that the Node must have, each with an empty value.
    pub labels: &'static [&'static str],
}
