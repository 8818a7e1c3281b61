//! The address of a cluster's store, and the keys in it.

use agent_ports::names::is_word;
use serde::{Deserialize, Serialize};
use std::{fmt, str::FromStr};

pub const CLUSTER_CONFIG: &str = "cluster.toml";
pub const CA: &str = "pki/ca.crt";
pub const JOIN_TOKEN: &str = "join/token";
/// Workers' requests for certificates, and the control plane's answers.
pub const JOIN_REQUESTS: &str = "join/requests/";
pub const JOIN_ANSWERS: &str = "join/answers/";
/// One object for each protection that is switched on. None is ever removed.
pub const PROTECTIONS: &str = "protections/";
pub const SECRETS: &str = "secrets/";
pub const ADDONS: &str = "addons/";
/// Earlier configs, with copies of their secrets.
pub const HISTORY: &str = "history/";
/// Rollouts' orders and progress, and what new instances take meanwhile.
pub const ROLLOUT: &str = "rollout/";
/// What a laptop asks of a control plane, and the answers.
pub const TASKS: &str = "tasks/";
/// Nodes' reports.
pub const STATUS_FOLDER: &str = "status/";
/// Each authority is one object, certificate and key together, so that no race can mix two.
pub const PRIVATE: &str = "pki/private/";
pub const CLUSTER_AUTHORITY: &str = "pki/private/ca.pem";
pub const FRONT_PROXY_AUTHORITY: &str = "pki/private/front-proxy-ca.pem";
pub const SERVICE_ACCOUNT_KEY: &str = "pki/private/service-account.key";
pub const ENCRYPTION_KEYS: &str = "pki/private/encryption.json";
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

agent_ports::written_as_text!(StoreUrl);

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
                let prefix = if prefix.is_empty() {
                    String::new()
                } else {
                    format!("{prefix}/")
                };
                Ok(Self::S3 {
                    bucket: bucket.into(),
                    prefix,
                })
            }
            "file" if rest.starts_with('/') => Ok(Self::Directory(rest.into())),
            _ => Err(format!(
                "{text:?} is not a store; write \"s3://BUCKET/PREFIX\" or \"file:///DIRECTORY\""
            )),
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
