//! The cluster's store: an S3 prefix, or a directory that stands in for one.

use crate::fault::{Fault, Kind};
use crate::finding::{Code, Finding, allow};
use crate::names::is_word;
use crate::ports::{Content, Ports, arn};
use serde::{Deserialize, Serialize};
use std::{fmt, str::FromStr};

pub const CLUSTER_CONFIG: &str = "cluster.toml";
pub const CA: &str = "pki/ca.crt";
pub const JOIN_TOKEN: &str = "join/token";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum StoreUrl {
    /// The prefix is empty or ends with a slash.
    S3 {
        bucket: String,
        prefix: String,
    },
    Directory(String),
}

impl FromStr for StoreUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or_default();
        let rest = rest.trim_end_matches('/');
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        match scheme.to_ascii_lowercase().as_str() {
            _ if rest.contains(char::is_control) => Err("the store's address holds a control character".into()),
            _ if rest.contains("${") || rest.contains("{{") => {
                Err(format!("{text:?} holds a template that was not filled in"))
            }
            _ if rest.ends_with("/cluster.toml") => {
                Err("the store is a prefix, not a file; remove /cluster.toml".into())
            }
            "s3" if is_word(bucket, "-._", 255) => {
                let prefix = if prefix.is_empty() { String::new() } else { format!("{prefix}/") };
                Ok(Self::S3 { bucket: bucket.into(), prefix })
            }
            "file" if rest.starts_with('/') => Ok(Self::Directory(rest.into())),
            _ => Err(format!("{text:?} is not a store; write \"s3://BUCKET/PREFIX\" or \"file:///DIRECTORY\"")),
        }
    }
}

impl TryFrom<String> for StoreUrl {
    type Error = String;
    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<StoreUrl> for String {
    fn from(url: StoreUrl) -> Self {
        url.to_string()
    }
}

impl fmt::Display for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::S3 { bucket, prefix } => f.write_str(format!("s3://{bucket}/{prefix}").trim_end_matches('/')),
            Self::Directory(path) => write!(f, "file://{path}"),
        }
    }
}

/// A store, and the region from which it is reached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Store {
    pub url: StoreUrl,
    pub region: String,
}

impl Store {
    pub fn address(&self, key: &str) -> String {
        format!("{}/{key}", self.url)
    }

    /// `None` only if the store says that there is no such object. A refusal is never absence.
    pub async fn get(&self, ports: &Ports, key: &str) -> Result<Option<Vec<u8>>, Finding> {
        match &self.url {
            StoreUrl::S3 { bucket, prefix } => ports.s3.get(&self.region, bucket, &format!("{prefix}{key}")).await,
            StoreUrl::Directory(path) => Ok(ports.files.read(&format!("{path}/{key}")).await?.map(|file| file.bytes)),
        }
        .map_err(|fault| self.explain(key, fault))
    }

    pub async fn require(&self, ports: &Ports, key: &str) -> Result<Vec<u8>, Finding> {
        let missing = || Finding::new(Code::StoreObjectMissing, format!("{} does not exist", self.address(key)));
        self.get(ports, key).await?.ok_or_else(missing)
    }

    pub async fn put(&self, ports: &Ports, key: &str, body: &[u8]) -> Result<(), Finding> {
        match &self.url {
            StoreUrl::S3 { bucket, prefix } => {
                ports.s3.put(&self.region, bucket, &format!("{prefix}{key}"), body).await
            }
            StoreUrl::Directory(path) => ports.files.write(&format!("{path}/{key}"), &Content::public(body)).await,
        }
        .map_err(|fault| self.explain(key, fault))
    }

    /// The keys in `folder`, which ends with a slash.
    pub async fn list(&self, ports: &Ports, folder: &str) -> Result<Vec<String>, Finding> {
        match &self.url {
            StoreUrl::S3 { bucket, prefix } => {
                let keys = ports.s3.list(&self.region, bucket, &format!("{prefix}{folder}")).await?;
                Ok(keys.iter().filter_map(|key| key.strip_prefix(prefix)).map(String::from).collect())
            }
            StoreUrl::Directory(path) => {
                let names = ports.files.list(&format!("{path}/{folder}")).await?;
                Ok(names.iter().map(|name| format!("{folder}{name}")).collect())
            }
        }
    }

    /// S3's 403 has three meanings: the policy, the KMS key, or no such object.
    fn explain(&self, key: &str, fault: Fault) -> Finding {
        let StoreUrl::S3 { bucket, .. } = &self.url else { return fault.into() };
        let address = self.address(key);
        let says = |words: &str| fault.message.contains(words);
        let may_list = allow("s3:ListBucket", &arn::s3(&self.region, bucket));
        let finding = match fault.kind {
            Kind::Denied | Kind::Rejected if says("kms:") || says("master key") || fault.code.starts_with("KMS.") => {
                let action = if fault.call == "s3:PutObject" { "kms:GenerateDataKey" } else { "kms:Decrypt" };
                Finding::new(Code::StoreKeyDenied, format!("the instance's role may not use the KMS key of {address}"))
                    .with("action", action)
            }
            Kind::Denied if says("s3:ListBucket") => {
                let summary = format!("{address} seems not to exist, but S3 confirms that only to a role that may list");
                Finding::new(Code::StoreObjectMissing, summary)
                    .fixed_by(format!("Upload it if it should exist. Otherwise add to the role's policy: {may_list}"))
            }
            Kind::Denied => Finding::new(Code::StoreDenied, format!("S3 refuses {} on {address}", fault.call))
                .with("action", &fault.call)
                .with("resource", &fault.target)
                .fixed_by(format!(
                    "Add to the role's policy: {}. If that is there, the object may not exist, which S3 admits only with: {may_list}",
                    allow(&fault.call, &fault.target)
                )),
            Kind::Rejected if fault.code == "NoSuchBucket" => {
                Finding::new(Code::StoreObjectMissing, format!("the bucket {bucket} does not exist"))
            }
            _ => return fault.into(),
        };
        finding.with("address", address).with_fault(&fault)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slashes_and_case_make_no_difference() {
        for text in ["s3://state/prod", "s3://state/prod/", " S3://state/prod// "] {
            assert_eq!(text.parse::<StoreUrl>().unwrap().to_string(), "s3://state/prod");
        }
        assert_eq!("s3://state/".parse(), Ok(StoreUrl::S3 { bucket: "state".into(), prefix: String::new() }));
        for bad in ["state/prod", "s3://", "file://relative", "https://state", "s3://state/cluster.toml"] {
            assert!(bad.parse::<StoreUrl>().is_err(), "{bad}");
        }
    }
}
