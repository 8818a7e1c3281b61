//! From what users write to a node's plan.
//!
//! [`boot`] reads the user data, which says whose config the node takes. There is one front end for each kind:
//! [`native`] for `cluster.toml`, [`kops`] and [`eks`].

mod add_on_network;
pub mod boot;
pub mod boot_config;
pub mod eks;
mod fields;
pub mod import;
pub mod kops;
pub mod machine_facts;
pub mod native;
mod planning;
mod toml_source;

pub use planning::{Gathered, Inputs, has_network_add_on, plan, refusal};

use agent_ports::names::Version;

/// The first kubelet that reads `containerRuntimeEndpoint` from its config file.
const OLDEST_KUBERNETES: Version = Version::new(1, 27, 0);
