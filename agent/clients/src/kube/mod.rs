//! Kubernetes: asking the API server, the objects that it answers with, and what its refusals mean.

mod client;
mod diagnosis;
mod discovery;
mod eviction;
mod metrics;
mod node_list;
pub mod objects;
mod watch;

pub use client::{apply, change, delete, get, list, node, pods_on, put, try_token, version, warnings_for};
pub use diagnosis::{out_of_service, placeholder, skew, unreachable};
pub use discovery::Discovery;
pub use eviction::{Eviction, evict};
pub use metrics::{DeprecatedApi, deprecated_apis_in_use};
pub use node_list::{Listed, NodeList};
pub use objects::ROLE_LABEL;
