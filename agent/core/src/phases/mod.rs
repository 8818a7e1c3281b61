//! The phases of a boot. `engine` wires them together.

pub(crate) mod api;
pub(crate) mod cni;
pub(crate) mod config;
mod device;
pub(crate) mod dns;
mod files;
pub(crate) mod host;
pub(crate) mod identity;
pub(crate) mod join;
pub(crate) mod kubelet;
mod register;
pub(crate) mod runtime;
pub(crate) mod service;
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
pub(crate) use slot::{SlotPhase, place};
pub(crate) use volumes::VolumesPhase;

pub use host::name_servers;
pub use volumes::marks;
