//! AWS. Calls take the instance's region, which also selects the partition.

use crate::names::{DnsName, InstanceId, VolumeId, ZoneId};
use crate::{PortResult, Secret};
use async_trait::async_trait;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::SystemTime;

#[async_trait]
pub trait Metadata: Send + Sync {
    /// The item at `path` under `/latest/`, or `None` if the service says that there is none.
    async fn get(&self, path: &str) -> PortResult<Option<Vec<u8>>>;
    /// The time by the service's clock, which is the hypervisor's.
    async fn time(&self) -> PortResult<SystemTime>;
}

#[async_trait]
pub trait S3: Send + Sync {
    /// `None` only if S3 says that the key does not exist.
    async fn get(&self, bucket: Bucket<'_>, key: &str) -> PortResult<Option<Object>>;
    /// Gets an object by S3's own version id. `None` only if S3 says that there is no such version.
    async fn get_version(&self, bucket: Bucket<'_>, key: &str, id: &str) -> PortResult<Option<Object>>;
    /// `false` if the condition did not hold, and nothing was written.
    async fn put(&self, bucket: Bucket<'_>, key: &str, body: &[u8], condition: Condition<'_>) -> PortResult<bool>;
    async fn list(&self, bucket: Bucket<'_>, prefix: &str) -> PortResult<Vec<String>>;
    async fn delete(&self, bucket: Bucket<'_>, key: &str) -> PortResult<()>;
    /// This method and the next stream, for objects that are too large to hold in memory.
    async fn upload(&self, bucket: Bucket<'_>, key: &str, path: &str) -> PortResult<()>;
    async fn download(&self, bucket: Bucket<'_>, key: &str, path: &str) -> PortResult<()>;
}

#[derive(Clone, Copy, Debug)]
pub struct Bucket<'a> {
    /// The caller's region. The bucket may be in any other of the partition.
    pub region: &'a str,
    pub name: &'a str,
    /// The key with which writes are encrypted, if not the bucket's default.
    pub kms_key: Option<&'a str>,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Object {
    pub bytes: Vec<u8>,
    /// Opaque, and good only for [`Condition::Unchanged`].
    pub version: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition<'a> {
    Always,
    Absent,
    Unchanged(&'a str),
}

#[async_trait]
pub trait Ec2: Send + Sync {
    /// The volumes that have every one of `tag_keys`. The answer may be out of date.
    async fn volumes(&self, region: &str, tag_keys: &[String]) -> PortResult<Vec<Volume>>;
    async fn volume(&self, region: &str, id: &VolumeId) -> PortResult<Option<Volume>>;
    async fn attach(&self, region: &str, volume: &VolumeId, instance: &InstanceId, device: &str) -> PortResult<()>;
    /// Never forced, and only from `instance`.
    async fn detach(&self, region: &str, volume: &VolumeId, instance: &InstanceId) -> PortResult<()>;
    async fn tag(&self, region: &str, volume: &VolumeId, key: &str, value: &str) -> PortResult<()>;
    async fn untag(&self, region: &str, volume: &VolumeId, key: &str) -> PortResult<()>;
    /// Makes an empty volume. A second call with the same `token` gives the same one.
    async fn create_volume(&self, region: &str, wanted: &NewVolume, token: &str) -> PortResult<VolumeId>;
    /// The instances among `ids` that EC2 knows. It may not know a new one yet, and forgets a terminated one after an
    /// hour.
    async fn instances(&self, region: &str, ids: &[InstanceId]) -> PortResult<Vec<OtherInstance>>;
    /// The instances that have this tag, with any value. The answer may be out of date.
    async fn tagged_instances(&self, region: &str, tag_key: &str) -> PortResult<Vec<OtherInstance>>;
    /// Whether EC2 drops the instance's packets that are neither from nor to its own address.
    async fn checks_addresses(&self, region: &str, instance: &InstanceId) -> PortResult<bool>;
    async fn stop_checking_addresses(&self, region: &str, instance: &InstanceId) -> PortResult<()>;
    async fn route_tables(&self, region: &str, tag_key: &str) -> PortResult<Vec<RouteTable>>;
    async fn create_route(&self, region: &str, table: &str, destination: IpNet, interface: &str) -> PortResult<()>;
    async fn delete_route(&self, region: &str, table: &str, destination: IpNet) -> PortResult<()>;
    async fn network_limits(&self, region: &str, instance_type: &str) -> PortResult<NetworkLimits>;
    /// Each call that takes effect adds one more.
    async fn assign_ipv6_prefix(&self, region: &str, interface: &str) -> PortResult<()>;
}

/// Proofs of who this instance is: calls of `GetCallerIdentity` that are signed, and left for someone else to send.
/// The signature covers `header`, which ties the proof to its purpose.
#[async_trait]
pub trait Sts: Send + Sync {
    /// The caller's unique id, which is IAM's `aws:userid`. This call alone is sent.
    async fn user_id(&self, region: &str) -> PortResult<String>;
    /// A presigned GET.
    async fn signed_url(&self, region: &str, header: (&str, &str), now: SystemTime) -> PortResult<Secret>;
    /// The headers for a POST of [`CALLER_IDENTITY`], with their names in lower case.
    async fn signed_headers(
        &self,
        region: &str,
        header: (&str, &str),
        now: SystemTime,
    ) -> PortResult<Vec<(String, Secret)>>;
}

pub const CALLER_IDENTITY: &str = "Action=GetCallerIdentity&Version=2011-06-15";

pub fn sts_host(region: &str) -> String {
    let domain = match partition(region) {
        "aws-cn" => "amazonaws.com.cn",
        "aws-iso" => "c2s.ic.gov",
        "aws-iso-b" => "sc2s.sgov.gov",
        "aws-iso-e" => "cloud.adc-e.uk",
        "aws-iso-f" => "csp.hci.ic.gov",
        "aws-eusc" => "amazonaws.eu",
        _ => "amazonaws.com",
    };
    format!("sts.{region}.{domain}")
}

/// The limits of an instance type's first network card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetworkLimits {
    pub interfaces: u32,
    pub ipv4_per_interface: u32,
}

impl NetworkLimits {
    /// With the VPC CNI, each interface keeps one address for itself, and two pods need none.
    pub fn most_pods(self) -> i64 {
        i64::from(
            self.interfaces
                .saturating_mul(self.ipv4_per_interface.saturating_sub(1)),
        ) + 2
    }
}

#[async_trait]
pub trait AutoScaling: Send + Sync {
    /// `None` if no group has it, or none has it yet.
    async fn instance(&self, region: &str, id: &InstanceId) -> PortResult<Option<Scaled>>;
    /// Its group launches another.
    async fn terminate(&self, region: &str, id: &InstanceId) -> PortResult<()>;
    /// This method and the next return `false` if the hook does not hold the instance.
    async fn heartbeat(&self, region: &str, hook: Hook<'_>) -> PortResult<bool>;
    async fn complete(&self, region: &str, hook: Hook<'_>) -> PortResult<bool>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scaled {
    pub group: String,
    /// Such as `Pending:Wait`, `InService` or `Warmed:Stopped`.
    pub state: String,
}

impl Scaled {
    pub fn is_terminating(&self) -> bool {
        self.state.starts_with("Terminat")
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Hook<'a> {
    pub group: &'a str,
    pub name: &'a str,
    pub instance: &'a InstanceId,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OtherInstance {
    pub id: InstanceId,
    /// `pending`, `running`, `stopping`, `stopped`, `shutting-down` or `terminated`.
    pub state: String,
    /// Private, IPv4 first.
    pub addresses: Vec<IpAddr>,
    /// The primary network interface.
    pub interface: Option<String>,
    pub private_dns_name: Option<String>,
    pub vpc: Option<String>,
}

impl OtherInstance {
    pub fn is_gone(&self) -> bool {
        matches!(self.state.as_str(), "shutting-down" | "terminated")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RouteTable {
    pub id: String,
    pub routes: Vec<Route>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub destination: IpNet,
    /// `None` if it leads to a gateway or a peering connection.
    pub interface: Option<String>,
    /// `None` once the interface's instance is terminated.
    pub instance: Option<String>,
    pub blackhole: bool,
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
    pub capacity: Capacity,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capacity {
    /// `gp3`, `io2` and so on.
    pub kind: String,
    pub gib: i32,
    /// These two are `None` for a kind that has no such setting.
    pub iops: Option<i32>,
    pub throughput: Option<i32>,
}

impl Default for Capacity {
    fn default() -> Self {
        Self {
            kind: "gp3".into(),
            gib: 20,
            iops: None,
            throughput: None,
        }
    }
}

/// It is always encrypted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewVolume {
    pub zone: String,
    pub capacity: Capacity,
    pub kms_key: String,
    pub tags: BTreeMap<String, String>,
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
        self.attachments
            .iter()
            .find(|attachment| attachment.state != "detached")
    }

    pub fn attachment_to(&self, instance: &InstanceId) -> Option<&Attachment> {
        self.attachments
            .iter()
            .find(|attachment| attachment.instance == **instance && attachment.state != "detached")
    }
}

#[async_trait]
pub trait Route53: Send + Sync {
    /// Zones with exactly this name, without their name servers and VPCs.
    async fn zones_named(&self, region: &str, name: &DnsName) -> PortResult<Vec<Zone>>;
    async fn zone(&self, region: &str, id: &ZoneId) -> PortResult<Zone>;
    /// The sets at exactly this name, read without scanning the zone.
    async fn records(&self, region: &str, zone: &ZoneId, name: &DnsName) -> PortResult<Vec<RecordSet>>;
    /// Applies all of the changes or none, and returns the change's id.
    async fn change(&self, region: &str, zone: &ZoneId, changes: &[RecordChange]) -> PortResult<String>;
    async fn is_in_sync(&self, region: &str, change: &str) -> PortResult<bool>;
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
    /// The name in lower case, with no final dot.
    pub name: String,
    /// `A`, `AAAA`, `TXT`, `CNAME` and so on.
    pub kind: String,
    pub ttl: u32,
    pub values: Vec<String>,
    /// The set's identifier, if it is one of a name's multivalue sets.
    pub multivalue: Option<String>,
    /// An alias or any other routing policy, in words.
    pub routing: Option<String>,
}

/// There is no upsert: a delete must repeat the current values, which makes a batch a compare-and-swap.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RecordChange {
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
    PREFIXES
        .iter()
        .find(|(prefix, _)| region.starts_with(prefix))
        .map_or("aws", |(_, partition)| partition)
}

/// The resources that a fault names, in the form that an IAM policy takes.
pub mod arn {
    use crate::partition;

    pub fn s3(region: &str, path: &str) -> String {
        format!("arn:{}:s3:::{path}", partition(region))
    }

    /// `kind` is `volume`, `instance` or `route-table`.
    pub fn ec2(region: &str, kind: &str, id: &str) -> String {
        format!("arn:{}:ec2:{region}:*:{kind}/{id}", partition(region))
    }

    pub fn scaling_group(region: &str, name: &str) -> String {
        format!(
            "arn:{}:autoscaling:{region}:*:autoScalingGroup:*:autoScalingGroupName/{name}",
            partition(region)
        )
    }

    pub fn route53(region: &str, path: &str) -> String {
        format!("arn:{}:route53:::{path}", partition(region))
    }
}

/// kOps' variables that give the way to a state store that is not on S3 itself.
pub const S3_VARIABLES: [&str; 4] = ["S3_ENDPOINT", "S3_REGION", "S3_ACCESS_KEY_ID", "S3_SECRET_ACCESS_KEY"];
