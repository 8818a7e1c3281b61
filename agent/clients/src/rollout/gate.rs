//! Which config a group's new instances take while the published one has yet to pass a canary.

use super::Versioned;
use crate::store::Store;
use agent_model::finding::Finding;
use agent_model::secrets::Secrets;
use agent_ports::Ports;
use agent_ports::names::{GroupName, InstanceId};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gate {
    pub state: GateState,
    /// Of the config that has to pass.
    pub awaited_sha256: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GateState {
    /// The published config has passed, and new instances take it.
    #[default]
    Open,
    /// They take the one that passed last.
    Closed,
    /// The same, but for the first to volunteer, whom a control plane then names.
    CanaryWanted,
    Canary {
        instance: InstanceId,
        arn: String,
    },
    /// Any takes the published one. This is for an instance's replacement, where no control plane can name a canary.
    Ajar,
}

impl Gate {
    pub const FOLDER: &str = "rollout/gates/";

    pub fn key(group: &str) -> String {
        format!("{}{group}.json", Self::FOLDER)
    }

    pub async fn read(ports: &Ports, store: &Store, group: &GroupName) -> Result<Versioned<Self>, Finding> {
        Versioned::read(ports, store, Self::key(group)).await
    }

    /// The groups that have one.
    pub async fn groups(ports: &Ports, store: &Store) -> Result<Vec<GroupName>, Finding> {
        let group = |key: &String| key.strip_prefix(Self::FOLDER)?.strip_suffix(".json")?.parse().ok();
        Ok(store
            .list(ports, Self::FOLDER)
            .await?
            .iter()
            .filter_map(group)
            .collect())
    }
}

impl Versioned<Gate> {
    /// `false` if the gate has changed since it was read.
    pub async fn move_to(&self, ports: &Ports, store: &Store, state: GateState) -> Result<bool, Finding> {
        let gate = Gate {
            state,
            awaited_sha256: self.record.awaited_sha256.clone(),
        };
        self.replace(ports, store, &gate).await
    }
}

/// A copy of the config that last passed in a group. It has that group's secrets, so only that group may read it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PassedConfig {
    pub text: String,
    pub secrets: Secrets,
}

impl PassedConfig {
    pub fn key(group: &str) -> String {
        format!("rollout/passed/{group}.json")
    }

    pub async fn read(ports: &Ports, store: &Store, group: &GroupName) -> Result<Versioned<Self>, Finding> {
        Versioned::read(ports, store, Self::key(group)).await
    }
}
