//! The replies of etcd's JSON gateway, with only the fields that the agent reads.
//!
//! The gateway sends 64-bit numbers as strings, and leaves out fields that are false or zero.

use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Refusal {
    pub message: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct MemberList {
    pub members: Vec<Member>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Member {
    #[serde(rename = "ID")]
    pub id: String,
    pub name: String,
    #[serde(rename = "peerURLs")]
    pub peer_urls: Vec<String>,
    #[serde(rename = "isLearner")]
    pub is_learner: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Status {
    pub header: Header,
    pub version: String,
    /// The leader's id, if there is a leader.
    pub leader: Option<String>,
    #[serde(rename = "dbSize")]
    pub file_size: Option<String>,
    #[serde(rename = "dbSizeInUse")]
    pub size_in_use: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Alarms {
    pub alarms: Vec<Alarm>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Alarm {
    #[serde(rename = "memberID")]
    pub member_id: String,
    pub alarm: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Range {
    pub kvs: Vec<KeyValue>,
    pub more: bool,
}

/// Both are in base64.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct KeyValue {
    pub key: String,
    pub value: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Header {
    /// The id of the member that answers.
    pub member_id: Option<String>,
    pub revision: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Lease {
    #[serde(rename = "ID")]
    pub id: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Transaction {
    pub succeeded: bool,
}
