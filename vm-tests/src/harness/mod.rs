//! What the lab needs of the host: its tools and images, processes, and a directory for each run.

pub mod addresses;
pub mod place;
pub mod process;
pub mod setup;
pub mod tls;
