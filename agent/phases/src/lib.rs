//! The phases that turn a node's plan into a working node, in folders by subject.
//!
//! A phase's file has the name that `agent status` shows. It says when the phase is needed, what it reads from earlier
//! phases, and how it observes, decides and makes one change. `agent-core` puts the phases in order.

pub mod control_plane;
pub mod etcd;
pub mod lifecycle;
pub mod machine;
pub mod network;
pub mod node;
pub mod shared;
pub mod stage;
pub mod storage;
pub mod undo;

#[cfg(test)]
#[path = "../../../tests/stored/fixtures.rs"]
mod stored_fixtures;
#[cfg(test)]
use agent_clients::state::Record;
