//! Typed calls to the store, the node's saved state, Kubernetes, etcd and kops-controller. They decide nothing.

pub mod addons;
pub mod eks_token;
pub mod etcd;
mod go_json;
pub mod join_requests;
pub mod join_token;
pub mod kops_controller;
pub mod kube;
pub mod kubeconfig;
pub mod metadata;
pub mod originals;
pub mod programs;
pub mod protections;
pub mod reports;
pub mod rollout;
pub mod secrets;
pub mod state;
pub mod store;
pub mod tasks;
pub mod versions;

#[cfg(test)]
#[path = "../../../tests/stored/fixtures.rs"]
mod stored_fixtures;
#[cfg(test)]
use crate::state::Record;
