//! etcd's keys and the size of its files: what the agent's upkeep and encryption look at.

use crate::State;
use base64::prelude::*;
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use tokio::time::Instant;

const SECRETS: &str = "/registry/secrets/";

/// Of `main`. Sizes are in bytes.
#[derive(Default)]
pub struct Database {
    pub live_data: u64,
    /// Old revisions, which are in use until a compaction.
    pub history: u64,
    /// By member id, what a compaction has freed and only a defragmentation gives back.
    pub free_pages: BTreeMap<String, u64>,
    /// The members that have raised NOSPACE.
    pub without_space: BTreeSet<String>,
    /// Each defragmentation: by whom, whether that was the leader, and when.
    pub defragmented: Vec<(String, bool, Instant)>,
    pub(super) keys: BTreeMap<String, Value>,
}

fn decoded(base64: &Value) -> String {
    String::from_utf8(BASE64_STANDARD.decode(base64.as_str().unwrap()).unwrap()).unwrap()
}

impl State {
    /// Compacts, as the API server does every five minutes.
    pub fn compact_etcd(&mut self) {
        let database = &mut self.etcd.database;
        let freed = std::mem::take(&mut database.history);
        let main = self.etcd.clusters.values().filter(|raft| raft.port == 2379);
        for member in main.flat_map(|raft| raft.members.keys()) {
            *database.free_pages.entry(member.clone()).or_default() += freed;
        }
    }

    /// `None` if the call is not about the database.
    pub(super) fn database_call(
        &mut self,
        port: u16,
        member: &String,
        leader: Option<&String>,
        call: &str,
        body: &Value,
    ) -> Option<Result<Value, &'static str>> {
        let mut empty = Database::default();
        let database = if port == 2379 {
            &mut self.etcd.database
        } else {
            &mut empty
        };
        Some(Ok(match call {
            "maintenance/status" => {
                let in_use = database.live_data + database.history;
                let file = in_use + database.free_pages.get(member).unwrap_or(&0);
                let header = json!({ "member_id": member, "revision": "7" });
                json!({ "header": header, "version": self.etcd_version, "leader": leader, "dbSize": file.to_string(), "dbSizeInUse": in_use.to_string() })
            }
            "maintenance/alarm" => {
                if body["action"] == "DEACTIVATE" {
                    database.without_space.remove(body["memberID"].as_str().unwrap());
                }
                let alarms = database
                    .without_space
                    .iter()
                    .map(|id| json!({ "memberID": id, "alarm": "NOSPACE" }));
                json!({ "alarms": Vec::from_iter(alarms) })
            }
            "maintenance/defragment" => {
                database.free_pages.remove(member);
                database
                    .defragmented
                    .push((member.clone(), leader == Some(member), Instant::now()));
                json!({})
            }
            "kv/compaction" => {
                self.compact_etcd();
                json!({})
            }
            "kv/put" | "lease/grant" if !database.without_space.is_empty() => {
                return Some(Err("etcdserver: mvcc: database space exceeded"));
            }
            "kv/put" => {
                database.keys.insert(decoded(&body["key"]), body["value"].clone());
                json!({})
            }
            "kv/range" if body["keys_only"] == true => {
                let key = |name| json!({ "key": BASE64_STANDARD.encode(format!("{SECRETS}{name}")) });
                json!({ "kvs": Vec::from_iter(self.cluster.plain_secrets.iter().chain(self.cluster.secret_keys.keys()).map(key)) })
            }
            "kv/range" => {
                let value = database.keys.get(&decoded(&body["key"]));
                json!({ "kvs": Vec::from_iter(value.map(|value| json!({ "value": value }))) })
            }
            "kv/txn" if body["compare"][0]["target"] == "VALUE" => {
                assert_eq!(decoded(&body["compare"][0]["key"]), SECRETS);
                let start = decoded(&body["compare"][0]["value"]);
                let are_under_it = self
                    .cluster
                    .secret_keys
                    .values()
                    .all(|key| start.ends_with(&format!(":{key}:")));
                json!({ "succeeded": self.cluster.plain_secrets.is_empty() && are_under_it })
            }
            _ => return None,
        }))
    }
}
