//! AWS. Calls take the instance's region, which also selects the partition.

use super::Outcome;
use crate::names::{DnsName, InstanceId, VolumeId, ZoneId};
use async_trait::async_trait;
use std::collections::BTreeMap;
use std::time::SystemTime;

#[async_trait]
pub trait Metadata: Send + Sync {
    /// The item at `path` under `/latest/`, or `None` if the service says that there is none.
    async fn get(&self, path: &str) -> Outcome<Option<Vec<u8>>>;
    /// The time by the service's clock, which is the hypervisor's.
    async fn time(&self) -> Outcome<SystemTime>;
}

#[async_trait]
pub trait S3: Send + Sync {
    /// `None` only if S3 says that the key does not exist. The bucket may be in any region.
    async fn get(&self, region: &str, bucket: &str, key: &str) -> Outcome<Option<Vec<u8>>>;
    async fn put(&self, region: &str, bucket: &str, key: &str, body: &[u8]) -> Outcome<()>;
    async fn list(&self, region: &str, bucket: &str, prefix: &str) -> Outcome<Vec<String>>;
}

#[async_trait]
pub trait Ec2: Send + Sync {
    /// The volumes that have every one of `tag_keys`. The answer may be out of date.
    async fn volumes(&self, region: &str, tag_keys: &[String]) -> Outcome<Vec<Volume>>;
    async fn attach(&self, region: &str, volume: &VolumeId, instance: &InstanceId, device: &str) -> Outcome<()>;
    /// Never forced, and only from `instance`.
    async fn detach(&self, region: &str, volume: &VolumeId, instance: &InstanceId) -> Outcome<()>;
    async fn tag(&self, region: &str, volume: &VolumeId, key: &str, value: &str) -> Outcome<()>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    pub id: VolumeId,
    pub zone: String,
    /// `creating`, `available`, `in-use`, `deleting`, `deleted` or `error`.
    pub state: String,
    pub multi_attach: bool,
    pub snapshot: Option<String>,
    pub kms_key: Option<String>,
    pub tags: BTreeMap<String, String>,
    pub attachments: Vec<Attachment>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attachment {
    pub instance: String,
    pub device: String,
    /// `attaching`, `attached`, `detaching`, `detached` or `busy`.
    pub state: String,
}

impl Volume {
    pub fn holder(&self) -> Option<&Attachment> {
        self.attachments.iter().find(|attachment| attachment.state != "detached")
    }

    pub fn attachment_to(&self, instance: &InstanceId) -> Option<&Attachment> {
        self.attachments.iter().find(|attachment| attachment.instance == **instance && attachment.state != "detached")
    }
}

#[async_trait]
pub trait Route53: Send + Sync {
    /// Zones with exactly this name, without their name servers and VPCs.
    async fn zones_named(&self, region: &str, name: &DnsName) -> Outcome<Vec<Zone>>;
    async fn zone(&self, region: &str, id: &ZoneId) -> Outcome<Zone>;
    /// The sets at exactly this name, read without scanning the zone.
    async fn records(&self, region: &str, zone: &ZoneId, name: &DnsName) -> Outcome<Vec<RecordSet>>;
    /// Applies all of the changes or none, and returns the change's id.
    async fn change(&self, region: &str, zone: &ZoneId, changes: &[Change]) -> Outcome<String>;
    async fn is_in_sync(&self, region: &str, change: &str) -> Outcome<bool>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Zone {
    pub id: ZoneId,
    pub name: String,
    pub private: bool,
    pub name_servers: Vec<String>,
    pub vpcs: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecordSet {
    /// In lower case, with no final dot.
    pub name: String,
    /// `A`, `AAAA`, `TXT`, `CNAME` and so on.
    pub kind: String,
    pub ttl: u32,
    pub values: Vec<String>,
    /// An alias or a routing policy, in words. A plain set has none.
    pub routing: Option<String>,
}

/// There is no upsert: a delete must repeat the current values, which makes a batch a compare-and-swap.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Create(RecordSet),
    Delete(RecordSet),
}

/// The partition of a region, for ARNs.
pub fn partition(region: &str) -> &'static str {
    const PREFIXES: &[(&str, &str)] = &[
        ("cn-", "aws-cn"),
        ("us-gov-", "aws-us-gov"),
        ("us-iso-", "aws-iso"),
        ("us-isob-", "aws-iso-b"),
        ("eu-isoe-", "aws-iso-e"),
        ("us-isof-", "aws-iso-f"),
        ("eusc-", "aws-eusc"),
    ];
    PREFIXES.iter().find(|(prefix, _)| region.starts_with(prefix)).map_or("aws", |(_, partition)| partition)
}

/// The resources that a fault names, in the form that an IAM policy takes.
pub mod arn {
    use super::partition;

    pub fn s3(region: &str, path: &str) -> String {
        format!("arn:{}:s3:::{path}", partition(region))
    }

    pub fn volume(region: &str, id: &str) -> String {
        format!("arn:{}:ec2:{region}:*:volume/{id}", partition(region))
    }

    pub fn route53(region: &str, path: &str) -> String {
        format!("arn:{}:route53:::{path}", partition(region))
    }
}
