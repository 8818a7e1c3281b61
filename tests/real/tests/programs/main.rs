//! Holds `agent check` against the real kubeadm, kube-apiserver and etcd, with inputs drawn from a seed.
#![allow(clippy::unwrap_used, clippy::panic, reason = "a panic fails the test")]

mod api_server;
mod etcd;
#[path = "../../src/bin/tables/isolation.rs"]
mod isolation;
mod kubeadm;
mod node_list;
mod protections;
mod server;
mod snapshot;
mod trial;
mod upkeep;
