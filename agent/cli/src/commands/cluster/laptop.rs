//! What the commands that act on a running cluster share.

use super::for_a_person;
use crate::streams::eprintln;
use agent_clients::store::Store;
use agent_core::admin;
use agent_core::operations::Operator;
use agent_core::report::fleet::{self, Region};
use agent_ports::Ports;
use anyhow::{Context, Result};
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use tempfile::TempDir;

pub struct Laptop<'a> {
    ports: &'a Ports,
    store: Store,
    user: String,
    /// Private, since a snapshot holds every Secret.
    folder: TempDir,
}

pub fn user() -> String {
    std::env::var("USER").unwrap_or("unknown".into())
}

fn tell(line: &str) {
    eprintln!("{line}");
}

impl<'a> Laptop<'a> {
    /// With the store as it is given.
    pub fn new(ports: &'a Ports, store: &Store) -> Result<Self> {
        let folder = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o700))
            .tempdir();
        Ok(Self {
            ports,
            store: store.clone(),
            user: user(),
            folder: folder.context("cannot make a directory for snapshots; set TMPDIR")?,
        })
    }

    /// With the cluster's own region and key.
    pub async fn at(ports: &'a Ports, store: &Store, region: Option<Region<'_>>) -> Result<Self> {
        let config = admin::stored_config(ports, store).await.map_err(for_a_person)?;
        let store = Store {
            region: fleet::region(ports, store, region).await.map_err(for_a_person)?,
            ..admin::encrypted(store, &config)
        };
        Self::new(ports, &store)
    }

    pub fn operator(&self) -> Operator<'_> {
        Operator {
            ports: self.ports,
            store: &self.store,
            name: &self.user,
            listener: &tell,
        }
    }

    pub fn scratch(&self) -> String {
        format!("{}/snapshot.db", self.folder.path().display())
    }
}
