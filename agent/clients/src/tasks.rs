//! What a laptop asks a control plane to do, through the store. These are stored formats.
//!
//! Only an operator may write a task. A person who may log in can write only the key that holds a Kubernetes group and
//! their own IAM id, so that key proves both.

use crate::store::Store;
use agent_model::finding::Finding;
use agent_model::store_layout::TASKS;
use agent_ports::Ports;
use agent_ports::names::{InstanceId, Label};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Task {
    ListMembers,
    AddMember(Label),
    RemoveMember(Label),
    ReplaceMember(Label),
    TakeBackup,
    ListDeprecatedApis,
    /// The time is in RFC 3339.
    ListPodsOlderThan(String),
    /// The answer is whether every Secret in etcd is under the key that is in use by now.
    EncryptSecrets,
    /// The API servers add their CAs to a ConfigMap for aggregated API servers, and never take one out.
    ForgetOldCas,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    pub task: Task,
    /// In Unix time. A node that comes back later must not do what nobody waits for any more.
    pub expires: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    UnderWay,
    Done(Value),
    Refused(String),
    /// The trouble may be this node's alone.
    Unable(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LoginRequest {
    /// In PEM.
    pub public_key: String,
    pub seconds: u64,
}

/// It names the key, since the last login's answer may still be there.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LoginAnswer {
    pub public_key: String,
    pub certificate: Result<String, String>,
}

pub const OUTCOMES: &str = "tasks/outcomes/";
pub const LOGIN_ANSWERS: &str = "tasks/certificates/";
const LOGINS: &str = "tasks/logins/";

pub fn folder_of(instance: &InstanceId) -> String {
    format!("{TASKS}for/{instance}/")
}

pub fn outcome_key(task_key: &str) -> String {
    format!("{OUTCOMES}{}", task_key.rsplit('/').next().unwrap_or_default())
}

/// `user` may be a policy's variable.
pub fn login_key(group: &str, user: &str) -> String {
    format!("{LOGINS}{group}/{user}")
}

/// The group and the user, if this is a login's key.
pub fn login_in(key: &str) -> Option<(&str, &str)> {
    key.strip_prefix(LOGINS)?.split_once('/')
}

/// `None` if it is absent, or is not what it should be.
pub async fn read<Message: DeserializeOwned>(
    ports: &Ports,
    store: &Store,
    key: &str,
) -> Result<Option<Message>, Finding> {
    let bytes = store.get(ports, key).await?;
    Ok(bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
}

pub async fn write(ports: &Ports, store: &Store, key: &str, message: &impl Serialize) -> Result<(), Finding> {
    store.put(ports, key, json!(message).to_string().as_bytes()).await
}
