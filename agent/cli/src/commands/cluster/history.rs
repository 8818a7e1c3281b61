//! `agent cluster history` and `get`, and adding to that history.

use super::for_a_person;
use crate::Options;
use crate::output::{self, Exit};
use crate::streams::{print, println};
use agent_clients::store::Store;
use agent_core::admin::history;
use agent_model::store_layout::CLUSTER_CONFIG;
use agent_model::text::{printable, sha256_hex};
use agent_ports::Ports;
use anyhow::{Context, Result};
use serde_json::json;

/// After a change. Gives the version's number.
pub async fn record(ports: &Ports, store: &Store, command: &str) -> Result<Option<u32>> {
    let user = std::env::var("USER").unwrap_or("unknown".into());
    let recorded = history::record(ports, store, &user, command).await;
    recorded
        .map_err(for_a_person)
        .context("the change is made, but it is not in the history")
}

/// Before a change, in case an older agent or another tool has written the store.
pub async fn record_what_is_there(ports: &Ports, store: &Store) -> Result<Option<u32>> {
    history::record(ports, store, "unknown", "found in the store")
        .await
        .map_err(for_a_person)
}

pub async fn list(options: &Options, ports: &Ports, store: &Store) -> Result<Exit> {
    store.require(ports, CLUSTER_CONFIG).await.map_err(for_a_person)?;
    let mut rows = Vec::new();
    let mut lines = vec![format!(
        "{:<8} {:<21} {:<13} {:<16} COMMAND",
        "VERSION", "TIME", "SHA256", "BY"
    )];
    for number in history::numbers(ports, store).await.map_err(for_a_person)? {
        let history::Version {
            time,
            by,
            command,
            config,
            ..
        } = history::read(ports, store, number).await.map_err(for_a_person)?;
        let sha256 = sha256_hex(config);
        lines.push(format!(
            "{number:<8} {:<21} {sha256:<13.12} {:<16} {}",
            printable(&time),
            printable(&by),
            printable(&command)
        ));
        rows.push(json!({ "version": number, "time": time, "sha256": sha256, "by": by, "command": command }));
    }
    if options.json {
        output::json(&json!({ "versions": rows }))?;
    } else {
        println!("{}", lines.join("\n"));
    }
    Ok(Exit::Success)
}

pub async fn get(ports: &Ports, store: &Store, version: Option<u32>) -> Result<Exit> {
    let config = match version {
        Some(number) => history::read(ports, store, number).await.map_err(for_a_person)?.config,
        None => {
            let bytes = store.require(ports, CLUSTER_CONFIG).await.map_err(for_a_person)?;
            agent_model::text::decode(&bytes).map_err(anyhow::Error::msg)?
        }
    };
    print!("{config}");
    Ok(Exit::Success)
}
