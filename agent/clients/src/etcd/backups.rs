//! The snapshots in the store: `backups/<etcd cluster>/<time>-<cluster token>.db`, as `etcdctl snapshot save` writes them.

use crate::store::Store;
use agent_model::finding::Finding;
use agent_model::status::timestamp;
use agent_ports::Ports;
use serde::{Deserialize, Serialize};
use std::time::{Duration, SystemTime};

pub const FOLDER: &str = "backups/";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Backup {
    pub taken: SystemTime,
    /// The token of the cluster that it was taken from. A restore makes a new one.
    pub token: String,
    pub key: String,
}

impl Backup {
    pub fn new(etcd_cluster: &str, taken: SystemTime, token: &str) -> Self {
        let key = format!(
            "{FOLDER}{etcd_cluster}/{}-{token}.db",
            timestamp(taken).replace(':', ".")
        );
        Self {
            taken,
            token: token.into(),
            key,
        }
    }

    pub fn parse(key: String) -> Option<Self> {
        let (time, token) = key.rsplit('/').next()?.strip_suffix(".db")?.rsplit_once('-')?;
        Some(Self {
            taken: humantime::parse_rfc3339(&time.replace('.', ":")).ok()?,
            token: token.into(),
            key,
        })
    }
}

/// Oldest first. Objects with other names are someone else's.
pub async fn list(ports: &Ports, store: &Store, etcd_cluster: &str) -> Result<Vec<Backup>, Finding> {
    let keys = store.list(ports, &format!("{FOLDER}{etcd_cluster}/")).await?;
    let mut backups: Vec<_> = keys.into_iter().filter_map(Backup::parse).collect();
    backups.sort();
    Ok(backups)
}

/// The last time that a snapshot was restored as a test. This is a stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Proof {
    pub snapshot: String,
    pub time: String,
}

impl Proof {
    /// Beside the snapshots' folder, in which any object would count as the trace of an earlier cluster.
    fn key(etcd_cluster: &str) -> String {
        format!("{FOLDER}{etcd_cluster}.proof.json")
    }

    /// A damaged one proves nothing.
    pub async fn read(ports: &Ports, store: &Store, etcd_cluster: &str) -> Result<Option<Self>, Finding> {
        let bytes = store.get(ports, &Self::key(etcd_cluster)).await?;
        Ok(bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    pub async fn write(&self, ports: &Ports, store: &Store, etcd_cluster: &str) -> Result<(), Finding> {
        let document = serde_json::json!(self).to_string();
        store.put(ports, &Self::key(etcd_cluster), document.as_bytes()).await
    }

    /// `None` if it is from the future.
    pub fn age(&self, now: SystemTime) -> Option<Duration> {
        now.duration_since(humantime::parse_rfc3339(&self.time).ok()?).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_names_do_not_change() {
        let backup = Backup::new(
            "main",
            SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(1_800_000_000),
            "0f3a",
        );
        assert_eq!(backup.key, "backups/main/2027-01-15T08.00.00Z-0f3a.db");
        assert_eq!(Backup::parse(backup.key.clone()), Some(backup));
        assert_eq!(Backup::parse("backups/main/before-upgrade.db".into()), None);
    }
}
