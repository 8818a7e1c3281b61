//! Runs a graph of phases side by side, or plans them one after another. It names no phase.

mod backoff;
mod board;
mod edge;
mod graph;
mod handles;
pub mod pause;
mod phase;
mod repairs;
mod row;
mod runner;

pub use board::Board;
pub use edge::{Edge, Edges};
pub use graph::{Graph, Lane, Link};
pub use handles::{Heading, Progress, Shared, Waker};
pub use phase::{Info, Next, NodePhase, Pace, Phase};
pub use runner::{Planned, Step};
