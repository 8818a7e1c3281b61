//! Every decision that the agent makes, with no I/O of its own.
//!
//! [`config`], [`kops`] and [`eks`] turn what users write into a [`node::Node`], the description of one machine.
//! [`phases`] compare that description with what the [`ports`] report, and the [`engine`] repeats them.
//! Nothing here starts a thread, reads the wall clock or iterates in hash order, so that a
//! simulation replays exactly from its seed.

pub mod admin;
pub mod boot;
pub mod bundle;
pub mod config;
mod deadline;
pub mod doctor;
pub mod eks;
pub mod engine;
pub mod enrol;
pub mod etcd;
pub mod fault;
mod fields;
pub mod finding;
pub mod fleet;
pub mod import;
pub mod join_token;
pub mod kops;
pub mod kubeconfig;
pub mod lifecycle;
pub mod machine_facts;
pub mod metrics;
pub mod names;
pub mod node;
mod originals;
pub mod paths;
pub mod pause;
pub mod phases;
pub mod pki;
pub mod policy;
pub mod ports;
pub mod redact;
pub mod render;
pub mod report;
pub mod state;
pub mod status;
pub mod store;
pub mod superblock;
pub mod text;
pub mod timings;
mod undo;
pub mod versions;
pub mod view;
pub mod yaml;
