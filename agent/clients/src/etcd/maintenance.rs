//! The size of a member's database, and the calls that make it smaller.

use super::client::Client;
use super::replies::{Alarms, Status};
use agent_ports::names::Version;
use agent_ports::{PortResult, Ports, Request};
use serde::de::IgnoredAny;
use serde_json::json;

const NO_SPACE: &str = "NOSPACE";

/// One member's account of itself. Sizes are in bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Database {
    pub member_id: String,
    pub version: Option<Version>,
    pub is_leader: bool,
    pub revision: u64,
    /// This is what counts against the quota.
    pub file_size: u64,
    /// What would be left after a defragmentation.
    pub size_in_use: u64,
}

impl Client {
    pub async fn database(&self, ports: &Ports) -> PortResult<Database> {
        let status: Status = self
            .call(ports, "/v3/maintenance/status", Request::Ask(&json!({})))
            .await?;
        let number = |text: Option<String>| text.and_then(|text| text.parse().ok()).unwrap_or(0);
        Ok(Database {
            version: status.version.parse().ok(),
            is_leader: status.leader.is_some() && status.leader == status.header.member_id,
            member_id: status.header.member_id.unwrap_or_default(),
            revision: number(status.header.revision),
            file_size: number(status.file_size),
            size_in_use: number(status.size_in_use),
        })
    }

    /// The ids of the members that have raised the alarm NOSPACE. While there is one, etcd refuses writes.
    pub async fn members_without_space(&self, ports: &Ports) -> PortResult<Vec<String>> {
        let question = json!({ "action": "GET", "alarm": NO_SPACE });
        let raised: Alarms = self
            .call(ports, "/v3/maintenance/alarm", Request::Ask(&question))
            .await?;
        let of_space = raised.alarms.into_iter().filter(|raised| raised.alarm == NO_SPACE);
        Ok(of_space.map(|raised| raised.member_id).collect())
    }

    pub async fn clear_space_alarm(&self, ports: &Ports, member_id: &str) -> PortResult<()> {
        let order = json!({ "action": "DEACTIVATE", "alarm": NO_SPACE, "memberID": member_id });
        self.change(ports, "/v3/maintenance/alarm", &order).await
    }

    /// Drops the history before a revision, on every member. It is no error if that has been done.
    pub async fn compact(&self, ports: &Ports, revision: u64) -> PortResult<()> {
        let order = json!({ "revision": revision.to_string(), "physical": true });
        match self
            .call::<IgnoredAny>(ports, "/v3/kv/compaction", Request::SlowPost(&order))
            .await
        {
            Err(fault) if fault.message.contains("has been compacted") => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// Rewrites this member's file without its free pages. The member answers nobody meanwhile.
    pub async fn defragment(&self, ports: &Ports) -> PortResult<()> {
        self.call::<IgnoredAny>(ports, "/v3/maintenance/defragment", Request::SlowPost(&json!({})))
            .await?;
        Ok(())
    }
}
