//! A simulated cloud, cluster and machines behind the agent's ports.
//!
//! The real engine runs on them under tokio's paused clock, so an hour passes in milliseconds. [`cloud`] keeps
//! the rules of AWS that mocks leave out, and the lab serves the same model to real guests over HTTP.
#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "this is test code, and a panic fails the test"
)]

mod certificate;
pub mod chaos;
pub mod cloud;
pub mod contracts;
pub mod crash_points;
pub mod crashes;
pub mod example;
pub mod fleet;
pub mod fuzz;
pub mod inputs;
pub mod joins;
mod marks;
pub mod operations;
mod resolver;
mod state;
mod world;

pub use certificate::{certificate, issuer_of};
pub use cloud::faults;
pub use resolver::{NEGATIVE_TTL, Resolver};
pub use state::{State, cluster, eks, etcd, kops, machine};
pub use world::instance::Instance;
pub use world::laptop::Laptop;
pub use world::scaled::ScaledCluster;
pub use world::{World, simulate};

pub const fn secs(seconds: u64) -> std::time::Duration {
    std::time::Duration::from_secs(seconds)
}

fn sha256_hex(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(<sha2::Sha256 as sha2::Digest>::digest(bytes))
}
