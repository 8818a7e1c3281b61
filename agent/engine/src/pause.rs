//! Letting an operator work in peace. The pause is a file in `/run`, so it outlasts the agent and ends with the boot.

use crate::Board;
use agent_model::deadline;
use agent_model::status::{Pause, timestamp};
use agent_ports::{Content, PortResult, Ports, paths};
use std::time::Duration;

/// Asked before each change, so that none begins after `begin` has returned.
pub async fn current(ports: &Ports, board: &Board) -> PortResult<Option<Pause>> {
    // A file that says nothing sensible is still somebody's wish for a pause.
    let pause = ports
        .files
        .read(paths::PAUSE)
        .await?
        .map(|file| serde_json::from_slice(&file.bytes).unwrap_or_default());
    let time = |text: &str| humantime::parse_rfc3339(text).ok();
    let has_ended = |pause: &Pause| {
        Some(deadline::has_passed(
            time(&pause.since)?,
            time(pause.until.as_ref()?)?,
            ports.host.now(),
        ))
    };
    let pause = pause.filter(|pause| has_ended(pause) != Some(true));
    board.set_pause(pause.clone());
    Ok(pause)
}

pub async fn begin(ports: &Ports, board: &Board, length: Option<Duration>) -> PortResult<Pause> {
    let now = ports.host.now();
    let pause = Pause {
        since: timestamp(now),
        until: length.and_then(|length| now.checked_add(length)).map(timestamp),
    };
    ports
        .files
        .write(paths::PAUSE, &Content::public(serde_json::json!(pause).to_string()))
        .await?;
    board.set_pause(Some(pause.clone()));
    Ok(pause)
}

/// Returns whether there was a pause.
pub async fn end(ports: &Ports, board: &Board) -> PortResult<bool> {
    let was_paused = current(ports, board).await?.is_some();
    ports.files.remove(paths::PAUSE).await?;
    board.set_pause(None);
    Ok(was_paused)
}
