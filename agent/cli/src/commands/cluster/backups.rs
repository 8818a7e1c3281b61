//! `agent cluster backups` and `agent cluster restore`.

use super::for_a_person;
use crate::Options;
use crate::output::{self, Exit};
use crate::streams::println;
use agent_clients::etcd::backups;
use agent_clients::store::Store;
use agent_core::admin::{self, restore};
use agent_model::{status, text};
use agent_ports::Ports;
use agent_ports::names::Label;
use anyhow::{Context, Result};
use serde_json::json;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;

pub async fn plan_restore(ports: &Ports, store: &Store, only: &[Label], snapshots: &[String]) -> Result<restore::Plan> {
    // A snapshot holds every Secret.
    let private = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o700))
        .tempdir();
    let private = private.context("cannot make a directory for the snapshot; set TMPDIR")?;
    let scratch = format!("{}/snapshot.db", private.path().display());
    restore::plan(ports, store, only, snapshots, &scratch)
        .await
        .map_err(for_a_person)
}

struct BackupRow {
    etcd_cluster: Label,
    taken: String,
    key: String,
}

pub async fn list(options: &Options, ports: &Ports, store: &Store) -> Result<Exit> {
    let config = admin::stored_config(ports, store).await.map_err(for_a_person)?;
    let mut rows = Vec::new();
    for name in config.etcd.keys() {
        for backup in backups::list(ports, store, name).await.map_err(for_a_person)? {
            rows.push(BackupRow {
                etcd_cluster: name.clone(),
                taken: status::timestamp(backup.taken),
                key: text::printable(&backup.key),
            });
        }
    }
    if options.json {
        let object = |row: &BackupRow| json!({ "etcd_cluster": row.etcd_cluster, "taken": row.taken, "key": row.key });
        output::json(&json!({ "backups": Vec::from_iter(rows.iter().map(object)) }))?;
    } else if rows.is_empty() {
        println!("There is no backup.");
    } else {
        for row in &rows {
            println!("{:<8} {}  {}", row.etcd_cluster, row.taken, row.key);
        }
    }
    Ok(Exit::Success)
}
