//! The whole agent, with no I/O of its own: the daemon's [`Agent`], the operator's commands and the doctor.
//!
//! Start reading at `graph.rs`, which is the whole boot. Nothing here or in the crates below reads the wall clock or
//! iterates in hash order, so a simulation replays exactly from its seed.

pub mod admin;
mod agent;
pub mod doctor;
mod graph;
pub mod offline;
pub mod operations;
pub mod protect;
mod remote;
pub mod report;
mod startup;

#[cfg(test)]
#[path = "../../../tests/stored/fixtures.rs"]
mod stored_fixtures;
#[cfg(test)]
use agent_clients::state::Record;

pub use agent::Agent;
pub use startup::config::is_managed;
pub use startup::handle::Handle;
