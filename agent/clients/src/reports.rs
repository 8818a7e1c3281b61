//! The status reports that nodes keep in the store.

use crate::store::Store;
use agent_model::finding::Finding;
use agent_model::status::Status;
use agent_model::store_layout;
use agent_model::text::printable;
use agent_ports::Ports;
use futures_util::{StreamExt, stream};
use std::time::{Duration, SystemTime};

/// A node reports this often even if nothing changes.
pub const HEARTBEAT: Duration = Duration::from_secs(600);

/// `name` is the instance's ARN, or its id.
pub fn key(name: &str) -> String {
    format!("{}{name}.json", store_layout::STATUS_FOLDER)
}

/// Whether the node has missed a report.
pub fn is_stale(status: &Status, now: SystemTime) -> bool {
    status.age(now).is_none_or(|age| age > 2 * HEARTBEAT)
}

/// Reads one node's report, and says which instance it is from.
async fn read_one(ports: &Ports, store: &Store, key: &str) -> Result<(String, Status), String> {
    let bytes = store.require(ports, key).await.map_err(|finding| finding.to_string())?;
    // A node may write only its own key, so the key says who is speaking, and the body does not.
    let instance = printable(key.rsplit('/').next().unwrap_or_default().trim_end_matches(".json"));
    match serde_json::from_slice(&bytes) {
        Ok(status) => Ok((instance, status)),
        Err(_) => Err(printable(&format!("{} is not a status report", store.address(key)))),
    }
}

/// Each instance's newest report. Those that cannot be read are noted in `unknown`.
pub async fn read(ports: &Ports, store: &Store, unknown: &mut Vec<String>) -> Result<Vec<(String, Status)>, Finding> {
    let keys = store.list(ports, store_layout::STATUS_FOLDER).await?;
    Ok(read_these(ports, store, &keys, unknown).await)
}

/// The same, for some of the keys in the reports' folder.
pub async fn read_these(
    ports: &Ports,
    store: &Store,
    keys: &[String],
    unknown: &mut Vec<String>,
) -> Vec<(String, Status)> {
    let reading = stream::iter(keys).map(|key| read_one(ports, store, key));
    let results: Vec<_> = reading.buffered(16).collect().await;
    let mut reports = Vec::new();
    for result in results {
        match result {
            Ok(report) => reports.push(report),
            Err(why) => unknown.push(why),
        }
    }
    // An instance has two reports if its role has changed.
    reports.sort_by(|(a, older), (b, newer)| (a, &newer.time).cmp(&(b, &older.time)));
    reports.dedup_by(|(a, _), (b, _)| a == b);
    reports
}
