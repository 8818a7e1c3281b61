//! `kube_env.yaml`, which kOps' user data writes for nodeup.

use crate::fields::Fields;
use agent_model::finding::{Code, Finding};
use agent_model::plan::Controller;
use agent_model::problem::Problem;
use agent_model::store_layout::StoreUrl;
use agent_model::{pki, yaml};
use agent_ports::names::{DnsName, GroupName};
use base64::prelude::*;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::net::IpAddr;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KubeEnv {
    pub cluster: DnsName,
    /// The instance group's name, as it is spelled in the store.
    pub group: String,
    pub role: Role,
    pub source: Source,
    /// The hash of `nodeupconfig.yaml`, in base64. An empty hash pins nothing.
    pub hash: String,
    pub api_addresses: Vec<IpAddr>,
    pub etcd_addresses: Vec<IpAddr>,
    pub unread: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    ControlPlane,
    ApiServer,
    Node,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    Store(StoreUrl),
    Controller(Controller),
}

impl KubeEnv {
    pub fn is_in(text: &str) -> bool {
        text.lines().any(|line| line.starts_with("CloudProvider:"))
    }

    pub fn parse(file: &str, text: &str) -> Result<Self, Problem> {
        Self::read(Fields::new(String::new(), yaml::object(file, text)?)).map_err(|why| Problem::new(file, why))
    }

    fn read(mut fields: Fields) -> Result<Self, String> {
        if fields.string("CloudProvider") != "aws" {
            return Err(format!("CloudProvider is not aws; {}, on AWS only", super::WHAT_WORKS));
        }
        let role = match fields.string("InstanceGroupRole").as_str() {
            "ControlPlane" | "Master" => Role::ControlPlane,
            "APIServer" => Role::ApiServer,
            "Node" => Role::Node,
            other => {
                return Err(format!(
                    "the agent does not serve groups with the role {other:?}; keep nodeup for this one"
                ));
            }
        };
        let mut server = fields.section("ConfigServer");
        let base = fields.string("ConfigBase");
        let source = match server.strings("servers") {
            servers if !servers.is_empty() => {
                let ca = pki::parse_ca(server.string("CACertificates").as_bytes());
                let name = Some(server.string("tlsServerName")).filter(|name| !name.is_empty());
                let certified_name = name
                    .map(|name| name.parse::<DnsName>())
                    .transpose()?
                    .map(|name| name.to_string());
                Source::Controller(Controller {
                    servers,
                    certified_name,
                    ca: ca.map_err(|why| format!("CACertificates: {why}"))?,
                })
            }
            _ if base.is_empty() => return Err("it has neither ConfigBase nor ConfigServer".into()),
            _ => Source::Store(base.parse()?),
        };
        let group = fields.string("InstanceGroupName");
        group.parse::<GroupName>()?;
        Ok(Self {
            cluster: fields.string("ClusterName").parse()?,
            hash: fields.string("NodeupConfigHash").trim().into(),
            api_addresses: fields.take_as("APIServerIPs"),
            etcd_addresses: fields.take_as("EtcdIPs"),
            unread: [fields.unread(), server.unread()].concat(),
            group,
            role,
            source,
        })
    }

    /// Where `nodeupconfig.yaml` is in the store.
    pub fn config_key(&self) -> String {
        let role = match self.role {
            Role::ControlPlane => "control-plane",
            Role::ApiServer => "apiserver",
            Role::Node => "node",
        };
        format!("igconfig/{role}/{}/nodeupconfig.yaml", self.group)
    }

    pub fn check_hash(&self, config: &[u8]) -> Result<(), Finding> {
        match BASE64_STANDARD.encode(Sha256::digest(config)) {
            found if self.hash.is_empty() || found == self.hash => Ok(()),
            found => Err(Finding::new(
                Code::KopsConfigMismatch,
                format!(
                    "{} is not the one that this instance was launched for",
                    self.config_key()
                ),
            )
            .with("hash in the user data", &self.hash)
            .with("hash of the config", found)),
        }
    }
}
