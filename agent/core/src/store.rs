//! The cluster's store: an S3 prefix, or a directory that stands in for one.

use crate::fault::{Fault, Kind};
use crate::finding::{Code, Finding, allow};
use crate::names::is_word;
use crate::ports::{Bucket, Condition, Content, Object, Ports, arn};
use crate::text::sha256_hex;
use serde::{Deserialize, Serialize};
use std::{fmt, str::FromStr};

pub const CLUSTER_CONFIG: &str = "cluster.toml";
pub const CA: &str = "pki/ca.crt";
pub const JOIN_TOKEN: &str = "join/token";
/// Each authority is one object, certificate and key together, so that no race can mix two.
pub const PRIVATE: &str = "pki/private/";
pub const CLUSTER_AUTHORITY: &str = "pki/private/ca.pem";
pub const FRONT_PROXY_AUTHORITY: &str = "pki/private/front-proxy-ca.pem";
pub const SERVICE_ACCOUNT_KEY: &str = "pki/private/service-account.key";
pub const ETCD_AUTHORITIES: &str = "pki/private/etcd/";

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
    pub kms_key: Option<String>,
}

enum Place<'a> {
    S3(Bucket<'a>, String),
    File(String),
}

impl Store {
    pub fn new(url: StoreUrl, region: &str) -> Self {
        Self { url, region: region.into(), kms_key: None }
    }

    pub fn address(&self, key: &str) -> String {
        format!("{}/{key}", self.url)
    }

    fn place(&self, key: &str) -> Place<'_> {
        match &self.url {
            StoreUrl::S3 { bucket, prefix } => {
                let bucket = Bucket { region: &self.region, name: bucket, kms_key: self.kms_key.as_deref() };
                Place::S3(bucket, format!("{prefix}{key}"))
            }
            StoreUrl::Directory(path) => Place::File(format!("{path}/{key}")),
        }
    }

    /// `None` only if the store says that there is no such object. A refusal is never absence.
    pub async fn object(&self, ports: &Ports, key: &str) -> Result<Option<Object>, Finding> {
        let object = |file: Content| Object { version: sha256_hex(&file.bytes), bytes: file.bytes };
        match self.place(key) {
            Place::S3(bucket, key) => ports.s3.get(bucket, &key).await,
            Place::File(path) => ports.files.read(&path).await.map(|file| file.map(object)),
        }
        .map_err(|fault| self.explain(key, fault))
    }

    pub async fn get(&self, ports: &Ports, key: &str) -> Result<Option<Vec<u8>>, Finding> {
        Ok(self.object(ports, key).await?.map(|object| object.bytes))
    }

    pub async fn require(&self, ports: &Ports, key: &str) -> Result<Vec<u8>, Finding> {
        let missing = || Finding::new(Code::StoreObjectMissing, format!("{} does not exist", self.address(key)));
        self.get(ports, key).await?.ok_or_else(missing)
    }

    /// One version of an object in a bucket that keeps them.
    pub async fn version(&self, ports: &Ports, key: &str, version: &str) -> Result<Vec<u8>, Finding> {
        let missing = || {
            Finding::new(Code::StoreObjectMissing, format!("{} has no version {version}", self.address(key)))
                .fixed_by("The user data is stale, or the bucket does not keep versions. Correct `config_version`.")
        };
        let Place::S3(bucket, full) = self.place(key) else { return Err(missing()) };
        let object = ports.s3.get_version(bucket, &full, version).await.map_err(|fault| self.explain(key, fault))?;
        object.map(|object| object.bytes).ok_or_else(missing)
    }

    pub async fn put(&self, ports: &Ports, key: &str, body: &[u8]) -> Result<(), Finding> {
        self.put_if(ports, key, body, Condition::Always).await.map(drop)
    }

    /// `false` if another writer came first.
    pub async fn put_if(&self, ports: &Ports, key: &str, body: &[u8], only: Condition<'_>) -> Result<bool, Finding> {
        let path = match self.place(key) {
            Place::File(path) => path,
            Place::S3(bucket, full) => {
                return ports.s3.put(bucket, &full, body, only).await.map_err(|fault| self.explain(key, fault));
            }
        };
        let is_secret = key.starts_with(PRIVATE) || key == JOIN_TOKEN;
        let content = if is_secret { Content::private(body) } else { Content::public(body) };
        Ok(match only {
            Condition::Always => ports.files.write(&path, &content).await.map(|()| true)?,
            Condition::Absent => ports.files.write_if(&path, &content, None).await?,
            Condition::Unchanged(version) => match self.object(ports, key).await?.filter(|it| it.version == version) {
                Some(old) => ports.files.write_if(&path, &content, Some(&old.bytes)).await?,
                None => false,
            },
        })
    }

    /// The keys in `folder`, which ends with a slash. In a directory, that leaves out those in deeper folders.
    pub async fn list(&self, ports: &Ports, folder: &str) -> Result<Vec<String>, Finding> {
        let names = match self.place(folder) {
            Place::S3(bucket, prefix) => {
                let keys = ports.s3.list(bucket, &prefix).await?;
                keys.iter().filter_map(|key| key.strip_prefix(&prefix)).map(String::from).collect()
            }
            Place::File(path) => ports.files.list(&path).await?,
        };
        Ok(names.iter().map(|name| format!("{folder}{name}")).collect())
    }

    pub async fn delete(&self, ports: &Ports, key: &str) -> Result<(), Finding> {
        match self.place(key) {
            Place::S3(bucket, key) => ports.s3.delete(bucket, &key).await,
            Place::File(path) => ports.files.remove(&path).await,
        }
        .map_err(|fault| self.explain(key, fault))
    }

    pub async fn upload(&self, ports: &Ports, key: &str, from: &str) -> Result<(), Finding> {
        match self.place(key) {
            Place::S3(bucket, key) => ports.s3.upload(bucket, &key, from).await,
            Place::File(path) => ports.files.copy(from, &path).await,
        }
        .map_err(|fault| self.explain(key, fault))
    }

    pub async fn download(&self, ports: &Ports, key: &str, to: &str) -> Result<(), Finding> {
        match self.place(key) {
            Place::S3(bucket, key) => ports.s3.download(bucket, &key, to).await,
            Place::File(path) => ports.files.copy(&path, to).await,
        }
        .map_err(|fault| self.explain(key, fault))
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
            Kind::Rejected if fault.code == "NoSuchKey" => {
                Finding::new(Code::StoreObjectMissing, format!("{address} does not exist"))
            }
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
