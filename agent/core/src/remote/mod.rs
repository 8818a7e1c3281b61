//! What a node does because a laptop has asked for it, through the store. `operations` is the laptop's side.

pub mod orders;
pub mod tasks;
