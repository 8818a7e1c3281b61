//! `agent cluster history` and `get`, and adding to that history.

use super::{for_a_person, laptop};
use crate::Options;
use crate::output::{self, Exit};
use crate::streams::{self, println};
use agent_clients::store::Store;
use agent_core::admin::{copy, history};
use agent_model::store_layout::CLUSTER_CONFIG;
use agent_model::text::{printable, sha256_hex};
use agent_ports::Ports;
use anyhow::{Context, Result};
use serde_json::json;
use std::io::Write;

pub async fn refresh_copy(ports: &Ports, store: &Store) -> Result<()> {
    let refreshed = copy::refresh(ports, store).await.map_err(for_a_person);
    refreshed
        .context("the change is made, but not in `backups.copy_to`; once that is mended, run `agent cluster backup`")
}

/// After a change, which the second store gets too. Gives the version's number.
pub async fn record(ports: &Ports, store: &Store, command: &str) -> Result<Option<u32>> {
    let recorded = history::record(ports, store, &laptop::user(), command).await;
    let version = recorded
        .map_err(for_a_person)
        .context("the change is made, but it is not in the history")?;
    refresh_copy(ports, store).await?;
    Ok(version)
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

/// Byte for byte, so that its hash is the one that a pin needs.
pub async fn get(ports: &Ports, store: &Store, version: Option<u32>) -> Result<Exit> {
    let config = match version {
        Some(number) => history::read(ports, store, number)
            .await
            .map_err(for_a_person)?
            .config
            .into_bytes(),
        None => store.require(ports, CLUSTER_CONFIG).await.map_err(for_a_person)?,
    };
    let mut output = std::io::stdout();
    streams::note(output.write_all(&config).and_then(|()| output.flush()));
    Ok(Exit::Success)
}
