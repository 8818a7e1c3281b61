//! Reading what has changed in a collection, by a watch that the API server ends after a second.
//!
//! No connection stays open between passes, so there is none that could die unnoticed.

use super::client::{any_reply, judge};
use super::diagnosis;
use crate::go_json;
use agent_model::finding::Finding;
use agent_ports::{ApiAccess, Ports, Request, WATCH_PORTION};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

const GONE: u16 = 410;

pub struct Changes<T> {
    pub events: Vec<Event<T>>,
    pub has_more: bool,
}

pub struct Event<T> {
    pub is_deletion: bool,
    pub object: T,
}

#[derive(Deserialize)]
struct Line {
    r#type: String,
    object: Value,
}

/// `None` if the API server has forgotten that far back.
pub async fn since<T: DeserializeOwned + Default>(
    ports: &Ports,
    access: &ApiAccess,
    collection: &str,
    resource_version: &str,
) -> Result<Option<Changes<T>>, Finding> {
    let path = format!("{collection}?watch=true&timeoutSeconds=1&resourceVersion={resource_version}");
    let reply = any_reply(ports, access, &path, Request::Watch).await?;
    if reply.status == GONE {
        return Ok(None);
    }
    let Some(reply) = judge(access, &path, Request::Watch, reply)? else {
        return Ok(None);
    };
    let undecodable = |error| diagnosis::undecodable(&access.endpoint, &path, &error);
    let mut events = Vec::new();
    // The last line may have been cut short. The next watch begins with it.
    let lines = reply.body.split_inclusive(|byte| *byte == b'\n');
    for line in lines.filter(|line| line.ends_with(b"\n")) {
        let line: Line = serde_json::from_slice(line).map_err(undecodable)?;
        if line.r#type == "ERROR" {
            return Ok(None);
        }
        events.push(Event {
            is_deletion: line.r#type == "DELETED",
            object: go_json::decode(line.object).map_err(undecodable)?,
        });
    }
    Ok(Some(Changes {
        has_more: !events.is_empty() && reply.body.len() >= WATCH_PORTION,
        events,
    }))
}
