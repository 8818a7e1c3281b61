//! Kubernetes: asking the API server, the objects that it answers with, and what its refusals mean.

mod client;
mod diagnosis;
mod node_list;
pub mod objects;

pub use client::{change, get, node, pods_on, try_token, version};
pub use diagnosis::{out_of_service, placeholder, skew, unreachable};
pub use node_list::{Listed, NodeList, nodes};
pub use objects::ROLE_LABEL;
