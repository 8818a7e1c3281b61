//! How far rollouts, rotations and restores have come. No node reads this.
//!
//! It is one object, so that one conditional write both proves that a command is the only one and records its step.

use super::{KeyGenerations, Versioned};
use crate::etcd::Roster;
use crate::store::Store;
use agent_model::finding::Finding;
use agent_model::pki::RotationStep;
use agent_ports::names::{GroupName, InstanceId, Label, VolumeId};
use agent_ports::{NewVolume, Ports};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::{fmt, str::FromStr};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub lease: Option<Lease>,
    /// `None` once it is over.
    pub rollout: Option<Rollout>,
    pub rotations: BTreeMap<KeyKind, Rotation>,
    /// The last one stays, so that it can be undone.
    pub restore: Option<Restore>,
}

impl Progress {
    pub const KEY: &str = "rollout/progress.json";

    pub async fn read(ports: &Ports, store: &Store) -> Result<Versioned<Self>, Finding> {
        Versioned::read(ports, store, Self::KEY.into()).await
    }
}

/// The right to drive. It is lost when the record stands still for a while, so no two clocks are ever compared.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    /// Random.
    pub holder: String,
    /// The user and the command, for whoever has to wait.
    pub description: String,
    pub beats: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rollout {
    /// That of its order.
    pub id: String,
    pub goal: Goal,
    pub only_group: Option<GroupName>,
    /// In the order of their turns.
    pub waiting: Vec<Target>,
    pub active: Vec<Target>,
    /// Among the active ones, those that Auto Scaling is to end.
    pub ending: BTreeSet<InstanceId>,
    pub finished: BTreeSet<InstanceId>,
    /// The new instances that have taken an old one's place.
    pub successors: BTreeSet<InstanceId>,
    /// The nodes that it has gone on without, and why.
    pub left_out: BTreeMap<InstanceId, String>,
    /// The groups whose canary has passed.
    pub proven: BTreeSet<GroupName>,
    pub group_sizes: BTreeMap<GroupName, usize>,
    pub halted: Option<String>,
}

impl Rollout {
    pub fn new(id: String, goal: Goal, only_group: Option<GroupName>) -> Self {
        Self {
            id,
            goal,
            only_group,
            waiting: Vec::new(),
            active: Vec::new(),
            ending: BTreeSet::new(),
            finished: BTreeSet::new(),
            successors: BTreeSet::new(),
            left_out: BTreeMap::new(),
            proven: BTreeSet::new(),
            group_sizes: BTreeMap::new(),
            halted: None,
        }
    }

    /// The one that goes on with it.
    pub fn command(&self) -> String {
        let replace = if matches!(self.goal, Goal::Replace { .. }) {
            " --replace"
        } else {
            ""
        };
        let group = self
            .only_group
            .as_ref()
            .map_or(String::new(), |group| format!(" --group {group}"));
        format!("agent cluster rollout{replace}{group}")
    }

    pub fn covers(&self, group: &GroupName) -> bool {
        self.only_group.as_ref().is_none_or(|only| only == group)
    }

    pub fn known_instances(&self) -> BTreeSet<InstanceId> {
        let targets = self.waiting.iter().chain(&self.active).map(|target| &target.instance);
        let dealt_with = self.finished.iter().chain(&self.successors).chain(self.left_out.keys());
        targets.chain(dealt_with).cloned().collect()
    }

    pub fn is_bringing_a_config(&self) -> bool {
        self.halted.is_none() && self.goal.config_sha256().is_some()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Goal {
    InPlace { config_sha256: String },
    Replace { config_sha256: String },
    Keys(KeyGenerations),
}

impl Goal {
    pub fn config_sha256(&self) -> Option<&str> {
        match self {
            Self::InPlace { config_sha256 } | Self::Replace { config_sha256 } => Some(config_sha256),
            Self::Keys(_) => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub instance: InstanceId,
    pub group: GroupName,
    pub is_worker: bool,
    /// The etcd member that it runs.
    pub member: Option<String>,
    pub was_ready: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum KeyKind {
    Ca,
    EtcdCa,
    ServiceAccount,
    Encryption,
}

impl KeyKind {
    pub const ALL: [Self; 4] = [Self::Ca, Self::EtcdCa, Self::ServiceAccount, Self::Encryption];
}

impl fmt::Display for KeyKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ca => "ca",
            Self::EtcdCa => "etcd-ca",
            Self::ServiceAccount => "service-account",
            Self::Encryption => "encryption",
        })
    }
}

impl FromStr for KeyKind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|kind| kind.to_string() == text);
        found.ok_or_else(|| format!("give one of {}", agent_model::text::list(Self::ALL)))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rotation {
    /// Random. The new keys wait under it.
    pub id: String,
    /// The one that is under way, or comes next.
    pub step: RotationStep,
    /// When the step before it ended on every node, in RFC 3339.
    pub since: String,
    /// What the nodes have to reach for this step, once its keys are in the store.
    pub generations: Option<KeyGenerations>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Restore {
    pub stage: RestoreStage,
    /// `main` first.
    pub clusters: Vec<RestoredCluster>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RestoreStage {
    Restoring,
    Restored,
    Undoing,
    Undone,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RestoredCluster {
    pub name: Label,
    pub old_roster: Option<Roster>,
    /// `None` until every volume is made.
    pub new_roster: Option<Roster>,
    pub port: u16,
    pub snapshot: Option<String>,
    pub members: BTreeMap<Label, VolumeMove>,
}

/// A member's move from one volume to another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VolumeMove {
    /// The one that has the member's tag, unless that is lost or has lost the tag.
    pub from: Option<VolumeId>,
    pub to: Destination,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Destination {
    /// With this token, making it twice gives one volume.
    ToBeMade {
        volume: NewVolume,
        token: String,
    },
    Made(VolumeId),
}
