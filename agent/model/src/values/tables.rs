//! The tables of `cluster.toml` that go into a node's plan as they are. The comments on their keys are for users.

use super::cluster::{KmsKey, Period};
use super::extras::{Download, PlainPath, Selector, Sha256};
use crate::store_layout::StoreUrl;
use agent_ports::Filesystem;
use serde::Deserialize;
use std::net::SocketAddr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Visibility {
    Public,
    Private,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Backups {
    /// Whether members take snapshots. Default: `true`.
    pub enabled: bool,
    /// From `"30s"` to `"30d"`. Default: `"1h"`.
    pub every: Period,
    /// How many of each etcd cluster's newest snapshots are kept, besides the hourly and the daily ones. Default: 168.
    pub keep: u32,
    /// For how many hours one snapshot of each hour is kept. Default: 168.
    pub keep_hourly: u32,
    /// For how many days one snapshot of each day is kept. Default: 90.
    pub keep_daily: u32,
    /// How often a snapshot is [restored as a test](etcd.md#backups). Default: `"24h"`.
    pub prove_every: Period,
    /// A second store, such as `s3://example-backups/prod`, that gets the snapshots, the keys and the config. It
    /// [alone is enough for a restore](etcd.md#runbook-the-bucket-is-gone).
    pub copy_to: Option<StoreUrl>,
    /// The ARN of the KMS key with which that copy is encrypted. Default: That bucket's default encryption.
    pub copy_kms_key: Option<KmsKey>,
}

impl Default for Backups {
    fn default() -> Self {
        Self {
            enabled: true,
            every: Period(std::time::Duration::from_secs(3600)),
            keep: 7 * 24,
            keep_hourly: 7 * 24,
            keep_daily: 90,
            prove_every: Period(std::time::Duration::from_secs(86_400)),
            copy_to: None,
            copy_kms_key: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Reporting {
    /// Whether each node keeps a report under `status/` in the state store, for `agent cluster status` and
    /// `agent cluster protect`. Default: `true`.
    pub report_to_store: bool,
    /// An address such as `0.0.0.0:9181` on which to serve `/metrics`, with no authentication.
    pub metrics_listen: Option<SocketAddr>,
}

impl Reporting {
    /// For a node that has no store of the agent's.
    pub const NONE: Self = Self {
        report_to_store: false,
        metrics_listen: None,
    };
}

impl Default for Reporting {
    fn default() -> Self {
        Self {
            report_to_store: true,
            ..Self::NONE
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DataVolume {
    /// A volume's id, or a tag as `key=value`. Each instance takes one that is free in its zone.
    pub select: Selector,
    /// Where it is mounted, with `nodev` and `nosuid`. Not over the system's, containerd's or kubelet's directories.
    pub mount: PlainPath,
    /// `ext4` or `xfs`. It applies only when a volume is formatted. Default: `ext4`.
    #[serde(default)]
    pub filesystem: Filesystem,
    /// The ARN of the volume's key, if it is your own. Only `agent iam-policy` uses it.
    pub kms_key: Option<KmsKey>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Binary {
    /// The download's hash.
    pub sha256: Sha256,
    /// `https://` or `s3://`, tried in turn.
    pub urls: Vec<Download>,
    /// Where the links to its programs go. Default: `/usr/local/bin`.
    pub directory: Option<PlainPath>,
    #[serde(skip)]
    pub placement: Placement,
    /// Only the programs whose names begin so, each kind to its own directory. With none, all go to `directory`.
    #[serde(skip)]
    pub selection: &'static [(&'static str, &'static str)],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Placement {
    /// A link, where the image has nothing.
    #[default]
    Link,
    /// A link, with the image's own file set aside.
    Replace,
    /// A copy where there is nothing, since add-ons write over these from containers in which a link leads nowhere.
    Seed,
}
