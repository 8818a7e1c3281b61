//! Values from a config that were checked when they were read. In an error, advice follows the last semicolon.

mod cluster;
mod extras;
mod tables;

pub use cluster::*;
pub use extras::*;
pub use tables::*;
