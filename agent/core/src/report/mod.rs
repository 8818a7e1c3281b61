//! Showing a node's status: in a terminal, as metrics, on the serial console, in the store and in a bundle.

pub mod bundle;
pub mod fleet;
pub mod metrics;
pub mod outlets;
pub mod timings;
pub mod view;
