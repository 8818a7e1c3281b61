//! kubelet, and the way from its start to a Node that is Ready.

pub mod certs;
pub mod cni;
pub mod join;
pub mod kubelet;
pub mod labels;
pub mod manifests;
mod network_pod;
mod pod_mtu;
pub mod proof;
pub mod register;
mod serving_pair;
mod vpc_cni;
