//! etcd: which member this instance is, founding the cluster, running the member, and backups.

pub mod backup_proof;
pub mod backups;
#[allow(clippy::module_inception, reason = "a phase's file has the phase's name")]
pub mod etcd;
pub mod founding;
pub mod gate;
pub mod members;
pub mod peers;
mod retention;
pub mod slot;
pub mod upkeep;
