//! What says which cluster an instance belongs to: the agent's own boot config, kOps' or EKS'.

mod cloud_config;
mod parts;
mod scripts;
mod unpack;
mod user_data;

pub use user_data::{DropIns, UserData, is_drop_in};

use crate::boot_config::BootConfig;
use crate::eks::NodeConfig;
use crate::kops::KubeEnv;
use agent_model::problem::Problem;
use agent_model::text;
use serde::{Deserialize, Serialize};
use std::fmt;

pub const MIME_TYPE: &str = "application/vnd.bootstrap-agent+toml";
/// What errors call it.
const USER_DATA: &str = "user data";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Boot {
    Own(BootConfig),
    Kops { kops: KubeEnv },
    Eks { eks: NodeConfig },
}

impl Boot {
    /// A file of any of the three kinds.
    pub fn parse(file: &str, bytes: &[u8]) -> Result<Self, Problem> {
        match text::decode(bytes) {
            Ok(text) if KubeEnv::is_in(&text) => Ok(Self::Kops {
                kops: KubeEnv::parse(file, &text)?,
            }),
            Ok(text) if NodeConfig::is_in(&text) => Ok(Self::Eks {
                eks: user_data::node_config_file(file, bytes)?.unwrap_or_default(),
            }),
            _ => BootConfig::parse(file, bytes).map(Self::Own),
        }
    }

    pub fn group(&self) -> Option<&str> {
        match self {
            Self::Own(own) => Some(&own.group),
            Self::Kops { kops } => Some(&kops.group),
            Self::Eks { .. } => None,
        }
    }

    /// Whether a config that was kept for `other` is one for this too. A new pin does not make it another cluster's.
    pub fn is_for_the_same_place(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Own(a), Self::Own(b)) => (&a.store, &a.group) == (&b.store, &b.group),
            (Self::Kops { kops: a }, Self::Kops { kops: b }) => (&a.cluster, &a.group) == (&b.cluster, &b.group),
            (Self::Eks { eks: a }, Self::Eks { eks: b }) => a.cluster_name() == b.cluster_name(),
            _ => false,
        }
    }

    /// The name of the document from which the node is described.
    pub fn document(&self) -> &'static str {
        match self {
            Self::Own(_) => agent_model::store_layout::CLUSTER_CONFIG,
            Self::Kops { .. } => "nodeupconfig.yaml",
            Self::Eks { .. } => "NodeConfig",
        }
    }
}

/// Where the config is.
impl fmt::Display for Boot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Own(own) => own.store.fmt(f),
            Self::Kops { kops } => write!(f, "kOps cluster {}", kops.cluster),
            Self::Eks { eks } => write!(f, "EKS cluster {}", text::printable(eks.cluster_name())),
        }
    }
}
