//! The outside world, as traits. A port makes one attempt, under a deadline, and returns facts.
//! Verdicts and retries are the business of the phases and the engine.

pub mod fault;
pub mod names;
pub mod paths;
pub mod superblock;

mod cloud;
mod disks;
mod downloads;
mod machine;
mod network;
mod secret;

pub use cloud::*;
pub use disks::*;
pub use downloads::*;
pub use machine::*;
pub use network::*;
pub use secret::Secret;

use std::sync::Arc;

pub type PortResult<T> = Result<T, crate::fault::Fault>;

#[derive(Clone)]
pub struct Ports {
    pub metadata: Arc<dyn Metadata>,
    pub s3: Arc<dyn S3>,
    pub ec2: Arc<dyn Ec2>,
    pub route53: Arc<dyn Route53>,
    pub scaling: Arc<dyn AutoScaling>,
    pub sts: Arc<dyn Sts>,
    pub files: Arc<dyn Files>,
    pub host: Arc<dyn Host>,
    pub disks: Arc<dyn Disks>,
    pub systemd: Arc<dyn Systemd>,
    pub network: Arc<dyn Network>,
    pub downloads: Arc<dyn Downloads>,
}
