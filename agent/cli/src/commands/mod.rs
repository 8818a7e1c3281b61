//! One module for each command other than `run`.

pub mod check;
pub mod explain;
pub mod plan;
pub mod render;
pub mod status;
