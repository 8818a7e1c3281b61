//! The one object that every node watches. No node may write it.

use super::Versioned;
use crate::store::Store;
use agent_model::finding::Finding;
use agent_ports::Ports;
use agent_ports::names::InstanceId;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Order {
    /// Random. A node's report repeats it, so that an answer to an earlier order counts for nothing.
    pub id: String,
    /// `None` while no rollout runs.
    pub instruction: Option<Instruction>,
    /// Those whose turn it is.
    pub nodes: BTreeSet<InstanceId>,
    /// Every running node has had its turn to reach these, so one that is behind catches up without asking.
    pub settled_keys: KeyGenerations,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Instruction {
    /// As `agent apply` does, after a drain if the change disturbs pods.
    Take {
        config_sha256: String,
        timeout_seconds: u64,
    },
    /// The instance is about to be replaced.
    Drain,
    FetchKeys(KeyGenerations),
}

/// How many steps of rotations there have been that concern each kind of node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyGenerations {
    /// etcd's nodes count among them.
    pub control_planes: u32,
    pub workers: u32,
}

impl KeyGenerations {
    /// They never go down, since a node would then take a later step for one that it has made.
    pub fn raise_to(&mut self, other: Self) {
        self.control_planes = self.control_planes.max(other.control_planes);
        self.workers = self.workers.max(other.workers);
    }

    pub fn of_node(self, holds_private_keys: bool) -> u32 {
        if holds_private_keys {
            self.control_planes
        } else {
            self.workers
        }
    }
}

impl Order {
    pub const KEY: &str = "rollout/order.json";

    pub async fn read(ports: &Ports, store: &Store) -> Result<Versioned<Self>, Finding> {
        Versioned::read(ports, store, Self::KEY.into()).await
    }

    /// For a missing object, each node's look would take a second call, and a dearer one.
    pub async fn create_if_absent(ports: &Ports, store: &Store) -> Result<(), Finding> {
        Self::change(ports, store, |_| {}).await
    }

    /// Changes it, whoever else does meanwhile.
    pub async fn change(ports: &Ports, store: &Store, edit: impl Fn(&mut Self)) -> Result<(), Finding> {
        loop {
            let stored = Self::read(ports, store).await?;
            let mut order = stored.record.clone();
            edit(&mut order);
            if (stored.exists() && order == stored.record) || stored.replace(ports, store, &order).await? {
                return Ok(());
            }
        }
    }

    pub async fn withdraw(ports: &Ports, store: &Store) -> Result<(), Finding> {
        Self::change(ports, store, |order| {
            order.instruction = None;
            order.nodes.clear();
        })
        .await
    }

    pub fn instruction_for(&self, instance: &InstanceId) -> Option<&Instruction> {
        self.instruction.as_ref().filter(|_| self.nodes.contains(instance))
    }
}
