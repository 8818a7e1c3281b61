//! What rollouts keep in the store. These are stored formats.

mod gate;
mod order;
pub mod progress;

pub use gate::{Gate, GateState, PassedConfig};
pub use order::{Instruction, KeyGenerations, Order};

use crate::store::Store;
use agent_model::finding::{Code, Finding};
use agent_ports::{Condition, Ports};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

const FORMAT: u32 = 1;

/// A record as it was read, with what it takes to replace that very version. An absent one reads as the default.
#[derive(Clone, Debug, PartialEq)]
pub struct Versioned<Record> {
    pub record: Record,
    key: String,
    version: Option<String>,
}

impl<Record: Serialize + DeserializeOwned + Default> Versioned<Record> {
    async fn read(ports: &Ports, store: &Store, key: String) -> Result<Self, Finding> {
        let Some(object) = store.object(ports, &key).await? else {
            return Ok(Self {
                record: Record::default(),
                key,
                version: None,
            });
        };
        let document: Value = serde_json::from_slice(&object.bytes).unwrap_or_default();
        let is_known = document["format"] == FORMAT;
        let record = serde_json::from_value(document).ok().filter(|_| is_known);
        let unusable = || {
            Finding::new(
                Code::ConfigInvalid,
                format!("{} is damaged, or from a newer agent", store.address(&key)),
            )
            .fixed_by("Use the agent that wrote it, or put back an earlier version of the object.")
        };
        Ok(Self {
            record: record.ok_or_else(unusable)?,
            version: Some(object.version),
            key,
        })
    }

    pub fn exists(&self) -> bool {
        self.version.is_some()
    }

    /// `false` if the store holds anything else by now.
    pub async fn replace(&self, ports: &Ports, store: &Store, record: &Record) -> Result<bool, Finding> {
        let mut document = json!(record);
        document["format"] = FORMAT.into();
        let condition = self.version.as_deref().map_or(Condition::Absent, Condition::Unchanged);
        store
            .put_if(ports, &self.key, document.to_string().as_bytes(), condition)
            .await
    }
}

/// `None` if the role may not read it, as with a policy from before there were rollouts.
pub fn if_allowed<Record>(read: Result<Versioned<Record>, Finding>) -> Result<Option<Versioned<Record>>, Finding> {
    match read {
        Err(finding) if matches!(finding.code(), Code::StoreDenied | Code::StoreObjectMissing) => Ok(None),
        read => read.map(Some),
    }
}

#[test]
fn the_stored_formats_do_not_change() {
    fn opens_whole<Record: Serialize + DeserializeOwned>(stored: Value) {
        assert_eq!(
            json!(serde_json::from_value::<Record>(stored.clone()).map_err(|why| why.to_string())),
            json!({ "Ok": stored })
        );
    }
    let keys = json!({ "control_planes": 4, "workers": 3 });
    let take = json!({ "take": { "config_sha256": "ab", "timeout_seconds": 300 } });
    for instruction in [take, json!("drain"), json!({ "fetch_keys": keys }), Value::Null] {
        opens_whole::<Order>(json!({ "id": "1", "instruction": instruction, "nodes": ["i-01"], "settled_keys": keys }));
    }
    let canary = json!({ "canary": { "instance": "i-01", "arn": "arn" } });
    for state in ["open", "closed", "canary_wanted", "ajar"]
        .map(Value::from)
        .into_iter()
        .chain([canary])
    {
        opens_whole::<Gate>(json!({ "state": state, "awaited_sha256": "ab" }));
    }
    opens_whole::<progress::Progress>(json!({
        "lease": { "holder": "1", "description": "`restore` by root", "beats": 2 },
        "rollout": null,
        "rotations": { "etcd-ca": { "id": "1", "step": "use", "since": "2027-01-15T08:00:00Z", "generations": keys } },
        "restore": { "stage": "restored", "clusters": [{
            "name": "main", "old_roster": null, "new_roster": null, "port": 2379, "snapshot": null,
            "members": { "a": { "from": "vol-01", "to": { "made": "vol-02" } } },
        }] },
    }));
}
