//! Telling systemd, the console and a later `agent status` how things stand.

use super::notify;
use crate::client;
use agent_core::report::outlets::Console;
use agent_engine::Board;
use agent_model::status::Status;
use agent_ports::{Content, Ports};
use sd_notify::NotifyState;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

/// This shares its thread with the engine, so the watchdog goes hungry if the engine ever blocks.
pub async fn forever(ports: &Ports, board: &Board, socket: &Path) {
    let mut console = Console::default();
    let mut last = None;
    loop {
        notify(NotifyState::Watchdog);
        let status = board.status(ports.host.now());
        let states: Vec<_> = status.phases.iter().map(|phase| phase.state).collect();
        let gist = Some((status.headline(), status.findings.len(), states));
        if gist != last {
            notify(NotifyState::Status(&status.headline()));
            save(ports, &status, socket).await;
            last = gist;
        }
        if let Some(message) = console.message(&status) {
            tokio::task::spawn_blocking(move || write_console(&message));
        }
        tokio::time::sleep(Duration::from_secs(if status.ready || status.blocker().is_some() {
            5
        } else {
            1
        }))
        .await;
    }
}

pub async fn save(ports: &Ports, status: &Status, socket: &Path) {
    let content = Content::public(serde_json::to_vec(status).unwrap_or_default());
    if let Err(fault) = ports
        .files
        .write(&client::saved_status_path(socket).to_string_lossy(), &content)
        .await
    {
        tracing::warn!("cannot save the status: {fault}");
    }
}

/// Opened anew each time, because a getty hangs up descriptors that are older than itself.
fn write_console(message: &str) {
    let console = std::fs::OpenOptions::new()
        .write(true)
        .custom_flags(nix::libc::O_NOCTTY)
        .open("/dev/console");
    if let Err(error) = console.and_then(|mut console| console.write_all(message.as_bytes())) {
        tracing::debug!("cannot write to the console: {error}");
    }
}
