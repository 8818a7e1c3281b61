//! The agent's own boot config: where the store is, and which group the instance belongs to.

use crate::toml_source::Source;
use agent_model::problem::Problem;
use agent_model::store_layout::StoreUrl;
use agent_ports::checked_string;
use agent_ports::names::GroupName;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BootConfig {
    pub store: StoreUrl,
    pub group: GroupName,
    /// The S3 version of `cluster.toml` to use, in place of the latest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub config_version: Option<ObjectVersion>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub config_sha256: Option<Sha256>,
}

checked_string!(ObjectVersion, |text| {
    let is_valid = (1..=1024).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic());
    is_valid
        .then(|| text.into())
        .ok_or("this is not an S3 version id; take it from `aws s3api list-object-versions`".into())
});

checked_string!(Sha256, |text| {
    let hash = text.to_ascii_lowercase().trim_start_matches("sha256:").to_owned();
    let is_valid = hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_valid
        .then_some(hash)
        .ok_or("this is not a SHA-256 hash; give the 64 digits that `sha256sum` prints".into())
});

impl BootConfig {
    pub fn is_pinned(&self) -> bool {
        self.config_version.is_some() || self.config_sha256.is_some()
    }

    pub fn parse(file: &str, bytes: &[u8]) -> Result<Self, Problem> {
        Source::new(file, bytes)?.parse()
    }
}
