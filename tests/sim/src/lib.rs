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
pub mod cluster;
pub mod contracts;
pub mod crashes;
pub mod eks;
pub mod etcd;
pub mod example;
pub mod faults;
pub mod fleet;
pub mod fuzz;
pub mod inputs;
mod instance;
pub mod kops;
mod kubeadm;
pub mod machine;
mod ports;
mod resolver;
mod rules;
mod state;
mod world;

pub use certificate::certificate;
pub use instance::Instance;
pub use resolver::{NEGATIVE_TTL, Resolver};
pub use state::State;
pub use world::{World, simulate};

pub const fn secs(seconds: u64) -> std::time::Duration {
    std::time::Duration::from_secs(seconds)
}
