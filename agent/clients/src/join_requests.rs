//! How a worker asks for its kubelet's certificates, and gets them: through the store. These are stored formats.
//!
//! A role may write only the one key that holds its own group's name and the calling instance's ARN. So the key of a
//! request proves who wrote it, and its contents prove nothing. Neither a request nor an answer holds a secret.

use crate::store::Store;
use agent_model::finding::Finding;
use agent_model::store_layout::{JOIN_ANSWERS, JOIN_REQUESTS};
use agent_ports::Ports;
use agent_ports::names::{DnsName, GroupName, InstanceId};
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::net::IpAddr;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub node: DnsName,
    pub addresses: Vec<IpAddr>,
    /// In PEM.
    pub public_key: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Signed {
        /// The group that IAM has vouched for.
        group: GroupName,
        node: DnsName,
        client_certificate: String,
        serving_certificate: String,
    },
    Refused {
        why: String,
    },
}

/// In place of a request for certificates: the instance offers to be its group's canary.
const VOLUNTEER: &[u8] = br#"{"canary":true}"#;

#[derive(Clone, Debug, PartialEq)]
pub enum Wish {
    Certificates(Request),
    ToBeTheCanary,
}

/// What a request asks for, or why it cannot be read.
pub type Contents = Result<Wish, String>;

impl Wish {
    fn parse(bytes: &[u8]) -> Contents {
        match serde_json::from_slice(bytes) {
            Ok(request) => Ok(Self::Certificates(request)),
            Err(_) if bytes == VOLUNTEER => Ok(Self::ToBeTheCanary),
            Err(_) => Err("it is not a request".to_owned()),
        }
    }
}

/// Who has written a request, by its key.
#[derive(Clone, Debug, PartialEq)]
pub struct Asker {
    pub group: GroupName,
    pub arn: String,
    pub instance: InstanceId,
}

/// `arn` may be a policy's variable.
pub fn request_key(group: &str, arn: &str) -> String {
    format!("{JOIN_REQUESTS}{group}/{arn}.json")
}

pub fn answer_key(arn: &str) -> String {
    format!("{JOIN_ANSWERS}{arn}.json")
}

/// The instance whose report, request or answer has this key.
pub fn instance_in(key: &str) -> Option<InstanceId> {
    key.rsplit('/').next()?.strip_suffix(".json")?.parse().ok()
}

impl Asker {
    fn of(key: &str) -> Option<Self> {
        let (group, arn) = key
            .strip_prefix(JOIN_REQUESTS)?
            .strip_suffix(".json")?
            .split_once('/')?;
        let asker = Self {
            group: group.parse().ok()?,
            arn: arn.into(),
            instance: instance_in(key)?,
        };
        // Names are parsed into lower case, and a key is not.
        (asker.key() == key).then_some(asker)
    }

    fn key(&self) -> String {
        request_key(&self.group, &self.arn)
    }

    /// All who wait for an answer.
    pub async fn all(ports: &Ports, store: &Store) -> Result<Vec<Self>, Finding> {
        let keys = store.list(ports, JOIN_REQUESTS).await?;
        Ok(keys.iter().filter_map(|key| Self::of(key)).collect())
    }

    pub async fn ask(&self, ports: &Ports, store: &Store, request: &Request) -> Result<(), Finding> {
        store
            .put(ports, &self.key(), json!(request).to_string().as_bytes())
            .await
    }

    pub async fn volunteer(&self, ports: &Ports, store: &Store) -> Result<(), Finding> {
        store.put(ports, &self.key(), VOLUNTEER).await
    }

    pub async fn dismiss(&self, ports: &Ports, store: &Store) -> Result<(), Finding> {
        store.delete(ports, &self.key()).await
    }

    /// `None` if it has been answered meanwhile. The outer error is the store's, and calls for another try. The one in
    /// [`Contents`] is the request's own, and calls for a refusal.
    pub async fn contents(&self, ports: &Ports, store: &Store) -> Result<Option<Contents>, Finding> {
        let key = self.key();
        match store.read(ports, &key).await {
            Ok(object) => Ok(object.map(|object| Wish::parse(&object.bytes))),
            // A read may list the bucket, to learn whether the request is gone. A failure of that is the store's.
            Err(fault) if fault.call == "s3:ListBucket" => Err(store.explain(&key, fault)),
            // The asker chose the request's size and encryption, and must not stop the others from being answered.
            Err(fault) if fault.may_be_caused_by_target() => Ok(Some(Err(store.explain(&key, fault).to_string()))),
            Err(fault) => Err(store.explain(&key, fault)),
        }
    }

    /// The request goes last, so that one whose answer was not written is seen again.
    pub async fn reply(&self, ports: &Ports, store: &Store, answer: &Answer) -> Result<(), Finding> {
        let document = json!(answer).to_string();
        store.put(ports, &answer_key(&self.arn), document.as_bytes()).await?;
        self.dismiss(ports, store).await
    }

    /// The latest, which may be to an earlier request.
    pub async fn answer(&self, ports: &Ports, store: &Store) -> Result<Option<Answer>, Finding> {
        answer_to(ports, store, &self.arn).await
    }
}

pub async fn answer_to(ports: &Ports, store: &Store, arn: &str) -> Result<Option<Answer>, Finding> {
    let document = store.get(ports, &answer_key(arn)).await?;
    Ok(document.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
}
