//! etcd's snapshot stream: lines of JSON, each with a piece in base64. The last piece is the hash of the rest.

use super::http;
use agent_ports::PortResult;
use agent_ports::fault::{Fault, Kind};
use base64::prelude::*;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use std::time::Duration;
use tokio::io::AsyncWriteExt;

const DEADLINE: Duration = Duration::from_secs(1200);
/// etcd sends pieces of 32 KiB.
const LONGEST_LINE: usize = 1 << 20;

pub async fn save(client: &reqwest::Client, endpoint: &str, path: &str) -> PortResult<()> {
    let url = format!("{endpoint}/v3/maintenance/snapshot");
    let unreachable = |error| http::unreachable("POST", &url, error);
    let unwritable = |error| Fault::local("write", path, error);
    let broken = |why: &dyn std::fmt::Display| Fault::new(Kind::Server, "POST", &url, why);
    let mut reply = client
        .post(&url)
        .json(&json!({}))
        .timeout(DEADLINE)
        .send()
        .await
        .map_err(unreachable)?;
    let mut options = tokio::fs::OpenOptions::new();
    let mut file = options
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(path)
        .await
        .map_err(unwritable)?;
    let mut pending = Vec::new();
    let mut hash = Sha256::new();
    let mut last = Vec::new();
    while let Some(chunk) = reply.chunk().await.map_err(unreachable)? {
        pending.extend_from_slice(&chunk);
        while let Some(end) = pending.iter().position(|byte| *byte == b'\n') {
            let line: Value =
                serde_json::from_slice(pending.drain(..=end).as_slice()).map_err(|error| broken(&error))?;
            let piece = line["result"]["blob"].as_str().ok_or_else(|| broken(&line["error"]))?;
            hash.update(&last);
            last = BASE64_STANDARD.decode(piece).map_err(|error| broken(&error))?;
            file.write_all(&last).await.map_err(unwritable)?;
        }
        if pending.len() > LONGEST_LINE {
            return Err(broken(&"it is not etcd's stream"));
        }
    }
    file.flush().await.map_err(unwritable)?;
    if hash.finalize()[..] == last[..] {
        Ok(())
    } else {
        Err(broken(&format!(
            "the snapshot is cut short or damaged (status {})",
            reply.status()
        )))
    }
}
