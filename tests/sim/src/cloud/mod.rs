//! One AWS account, with the rules that matter for volumes and DNS. It moves with tokio's clock, real or paused.

mod allowance;
mod api;
mod ec2;
pub mod faults;
mod iam;
mod instances;
mod route53;
mod scaling;
mod vpc;

pub use allowance::Allowance;
pub use api::{Caller, OPERATOR, PERSON};
pub use ec2::{Ec2, Quirk};
pub use iam::Iam;
pub use instances::Ec2Instance;
pub use route53::{HostedZone, Route53};
pub use scaling::{SCALING_GROUP, Scaling};
pub use vpc::{ROUTE_TABLE, Vpc};

use faults::Faults;
use std::collections::BTreeMap;
use tokio::time::Instant;

pub const ACCOUNT: &str = "123456789012";
pub const CLUSTER: &str = "demo.example.com";
pub const STORE: &str = "s3://example-state/demo";
pub const REGION: &str = "us-west-2";
pub const VPC: &str = "vpc-0123456789abcdef0";
pub const ROLE: &str = "demo-nodes";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiError {
    pub status: u16,
    pub code: String,
    pub message: String,
}

impl ApiError {
    pub fn new(status: u16, code: &str, message: impl ToString) -> Self {
        Self {
            status,
            code: code.into(),
            message: message.to_string(),
        }
    }
}

pub type Api<T> = Result<T, ApiError>;

pub struct Cloud {
    pub instances: BTreeMap<String, Ec2Instance>,
    terminated: BTreeMap<String, Instant>,
    pub iam: Iam,
    pub vpc: Vpc,
    pub ec2: Ec2,
    pub route53: Route53,
    /// By `bucket/key`.
    pub objects: BTreeMap<String, Vec<u8>>,
    /// Every version of `cluster.toml`. A version's id is its index.
    pub configs: Vec<Vec<u8>>,
    /// The KMS keys of the objects that have one.
    pub encrypted: BTreeMap<String, String>,
    pub faults: Faults,
    /// Of the whole bucket, as long as S3 has not split it: S3 User Guide, "Best practices design patterns".
    s3_reads: Allowance,
    s3_writes: Allowance,
    /// How many calls EC2 and S3 have refused for their rate.
    pub throttled: usize,
}

impl Cloud {
    pub fn new(seed: u64) -> Self {
        let (instances, terminated, iam, vpc, route53, objects, configs, encrypted, faults) = Default::default();
        Self {
            instances,
            terminated,
            iam,
            vpc,
            ec2: Ec2::new(seed),
            route53,
            objects,
            configs,
            encrypted,
            faults,
            s3_reads: Allowance::new(5500, 5500),
            s3_writes: Allowance::new(3500, 3500),
            throttled: 0,
        }
    }

    /// Counts a call against the rate limit of EC2 or S3.
    pub fn spend(&mut self, action: &str) -> Api<()> {
        let is_within_s3s = match action {
            "s3:PutObject" | "s3:DeleteObject" => self.s3_writes.take(1),
            _ => !action.starts_with("s3:") || self.s3_reads.take(1),
        };
        let spent = if is_within_s3s {
            self.ec2.spend(action)
        } else {
            Err(ApiError::new(503, "SlowDown", "Please reduce your request rate."))
        };
        self.throttled += usize::from(spent.is_err());
        spent
    }

    pub fn put(&mut self, path: &str, body: Vec<u8>) {
        if path.ends_with("/cluster.toml") {
            self.iam.follow(&body);
            self.configs.push(body.clone());
        }
        self.encrypted.remove(path);
        self.objects.insert(path.into(), body);
    }

    pub fn object(&self, path: &str) -> Api<Vec<u8>> {
        self.objects
            .get(path)
            .cloned()
            .ok_or_else(|| ApiError::new(404, "NoSuchKey", "The specified key does not exist."))
    }

    pub fn attach(&mut self, volume: &str, instance: &str, device: &str) -> Api<()> {
        let unknown = || ApiError::new(400, "InvalidInstanceID.NotFound", format!("no instance {instance}"));
        let zone = self.instances.get(instance).ok_or_else(unknown)?.zone.clone();
        self.ec2.attach(volume, instance, &zone, device)
    }

    pub(crate) fn time_since_end(&self, instance: &str) -> Option<std::time::Duration> {
        self.terminated.get(instance).map(Instant::elapsed)
    }

    /// The instance is gone at once, and its volumes come free.
    pub fn terminate(&mut self, instance: &str) {
        self.instances.remove(instance);
        self.terminated.insert(instance.into(), Instant::now());
        self.ec2.release_all(instance);
    }
}
