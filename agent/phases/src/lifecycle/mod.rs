//! Warm pools, Auto Scaling's hooks, draining, and leaving the cluster.

pub mod drain;
pub mod hooks;
pub mod leave;
#[allow(clippy::module_inception, reason = "a phase's file has the phase's name")]
pub mod lifecycle;
mod notices;
pub mod power_off;
