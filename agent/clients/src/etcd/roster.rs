//! The record of an etcd cluster in the store: which cluster it is, and which volume is which member.
//!
//! Writing it first is what founds the cluster. Every later write is a compare-and-swap. This is a stored format.

use crate::store::Store;
use agent_model::finding::{Code, Finding};
use agent_ports::names::{Label, VolumeId};
use agent_ports::{Condition, Ports};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const FORMAT: u32 = 1;
/// etcd's own client port. Each etcd cluster takes three ports in a row: for clients, peers and health checks.
const FIRST_PORT: u16 = 2379;

/// The rosters by etcd cluster. A cluster that is not founded has none.
pub type Rosters = BTreeMap<Label, Roster>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roster {
    format: u32,
    /// Random, and not secret. etcd derives the cluster's id from it, and every volume is stamped with it.
    pub token: Label,
    pub port: u16,
    /// The backup from which the founders start, if this cluster is a restore.
    pub snapshot: Option<String>,
    /// Never changed, so that a founder who starts late arrives at the same ids.
    pub founders: Vec<Label>,
    pub members: BTreeMap<Label, Member>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub volume: VolumeId,
    /// It has had data and a vote. From now on, an empty directory is a lost disk.
    pub started: bool,
    /// It comes in as a learner, and is not a founder.
    pub joins: bool,
    /// etcd's id for the member whose disk was lost, which has to go first.
    pub replaces: Option<String>,
}

/// A roster as it was read, with what it takes to replace that very version.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stored {
    pub roster: Roster,
    version: String,
}

impl Roster {
    pub const FOLDER: &str = "etcd/";

    pub fn key(etcd_cluster: &str) -> String {
        format!("{}{etcd_cluster}.json", Self::FOLDER)
    }

    /// The client ports, in the order in which etcd clusters take them.
    pub fn ports() -> impl Iterator<Item = u16> {
        (FIRST_PORT..u16::MAX).step_by(3)
    }

    /// A cluster that is yet to start. It takes the first ports that none of `others` has.
    pub async fn new(ports: &Ports, volumes: BTreeMap<Label, VolumeId>, others: &[u16]) -> Result<Self, Finding> {
        let token = format!("{:.32}", agent_model::text::sha256_hex(ports.host.random().await?));
        let founder = |(name, volume)| {
            (
                name,
                Member {
                    volume,
                    started: false,
                    joins: false,
                    replaces: None,
                },
            )
        };
        Ok(Self {
            format: FORMAT,
            token: token.parse().map_err(|why| Finding::new(Code::HostError, why))?,
            port: Self::ports().find(|port| !others.contains(port)).unwrap_or(FIRST_PORT),
            snapshot: None,
            founders: volumes.keys().cloned().collect(),
            members: volumes.into_iter().map(founder).collect(),
        })
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let value: serde_json::Value = serde_json::from_slice(bytes).map_err(|error| error.to_string())?;
        if value["format"] != FORMAT {
            return Err(format!(
                "it has format {}, and this agent reads {FORMAT}",
                value["format"]
            ));
        }
        let roster: Self = serde_json::from_value(value).map_err(|error| error.to_string())?;
        let is_backup = |key: &String| key.starts_with(super::backups::FOLDER) && !key.contains("..");
        if !(1024..u16::MAX - 2).contains(&roster.port) {
            return Err("its port is out of range".into());
        }
        if !roster.snapshot.iter().all(is_backup) {
            return Err("its snapshot is not among the backups".into());
        }
        Ok(roster)
    }

    /// `None` only if the store says that there is none.
    pub async fn read(ports: &Ports, store: &Store, etcd_cluster: &str) -> Result<Option<Stored>, Finding> {
        let key = Self::key(etcd_cluster);
        let Some(object) = store.object(ports, &key).await? else {
            return Ok(None);
        };
        let unusable = |why| {
            Finding::new(
                Code::EtcdRosterUnusable,
                format!("{} cannot be used", store.address(&key)),
            )
            .with("error", why)
        };
        Ok(Some(Stored {
            roster: Self::parse(&object.bytes).map_err(unusable)?,
            version: object.version,
        }))
    }

    /// Writes it in place of `old`. `false` if the store holds anything else by now.
    pub async fn write(&self, ports: &Ports, store: &Store, name: &str, old: Option<&Stored>) -> Result<bool, Finding> {
        let condition = old.map_or(Condition::Absent, |old| Condition::Unchanged(&old.version));
        let document = format!("{:#}\n", serde_json::json!(self));
        store
            .put_if(ports, &Self::key(name), document.as_bytes(), condition)
            .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_format_does_not_change() {
        let stored = r#"{"format":1,"token":"0f3a","port":2379,"snapshot":"backups/main/x.db","founders":["a"],
            "members":{"a":{"volume":"vol-01","started":true,"joins":true,"replaces":"42"}}}"#;
        let roster = Roster::parse(stored.as_bytes()).unwrap();
        assert_eq!(
            serde_json::to_string(&roster).unwrap(),
            stored.split_whitespace().collect::<String>()
        );
        assert!(
            Roster::parse(stored.replace(":1,", ":2,").as_bytes())
                .unwrap_err()
                .contains("format 2")
        );
        assert!(Roster::parse(stored.replace("main/x", "../pki/x").as_bytes()).is_err());
    }
}
