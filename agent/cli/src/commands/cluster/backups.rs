//! `agent cluster backup` and `backups`.

use super::for_a_person;
use super::laptop::Laptop;
use crate::Options;
use crate::output::{self, Exit};
use crate::streams::println;
use agent_clients::etcd::backups;
use agent_clients::store::Store;
use agent_core::admin;
use agent_core::operations::members;
use agent_model::{status, text};
use agent_ports::Ports;
use agent_ports::names::Label;
use anyhow::Result;
use serde_json::json;

pub async fn take(options: &Options, laptop: &Laptop<'_>) -> Result<Exit> {
    let keys = members::back_up(laptop.operator(), &laptop.scratch())
        .await
        .map_err(for_a_person)?;
    output::done(options, &Vec::from_iter(keys.iter().map(|key| format!("saved {key}"))))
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
