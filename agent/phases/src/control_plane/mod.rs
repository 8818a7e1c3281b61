//! The API server, and what control planes do for the whole cluster.

pub mod addon_sync;
pub mod addons;
pub mod api;
mod built_in;
pub mod canaries;
pub mod channels;
mod claim;
pub mod cleanup;
pub mod coredns;
pub mod encryption;
pub mod group_labels;
pub mod leftovers;
pub mod pki;
pub mod policies;
pub mod protections;
mod restart_turn;
pub mod signer;
pub mod tokens;
pub mod versions;
