//! The phases of a boot. `engine` wires them together.

mod api;
mod cni;
mod config;
mod device;
mod dns;
mod files;
mod host;
mod identity;
mod join;
mod kubelet;
mod register;
mod runtime;
mod service;
mod slot;
mod volumes;

pub(crate) use cni::CniPhase;
pub(crate) use config::ConfigPhase;
pub(crate) use dns::{DnsInput, DnsPhase};
pub(crate) use host::HostPhase;
pub(crate) use identity::IdentityPhase;
pub(crate) use join::JoinPhase;
pub(crate) use kubelet::KubeletPhase;
pub(crate) use register::RegisterPhase;
pub(crate) use runtime::RuntimePhase;
pub(crate) use slot::SlotPhase;
pub(crate) use volumes::VolumesPhase;

pub use host::name_servers;
pub use volumes::marks;
