//! Asking the daemon.

use agent_core::status::Status;
use anyhow::Context;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Where the daemon keeps its last status, for when it is dead.
pub fn saved_status_path(socket: &Path) -> PathBuf {
    socket.with_file_name("status.json")
}

pub async fn status(socket: &Path) -> anyhow::Result<Status> {
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).unix_socket(socket);
    let request = client.timeout(Duration::from_secs(5)).build()?.get("http://localhost/v1/status");
    let reply = request.send().await.map_err(|error| anyhow::anyhow!("{}", anyhow::Error::from(error).root_cause()));
    let reply = reply.with_context(|| format!("the daemon does not answer on {}", socket.display()))?;
    Ok(reply.error_for_status()?.json().await?)
}

pub fn saved_status(socket: &Path) -> Option<Status> {
    serde_json::from_slice(&std::fs::read(saved_status_path(socket)).ok()?).ok()
}
