//! A node's copy of its config, with all that it takes to make the node's plan again without AWS. This is a stored format.

use super::gathered;
use super::kept::Kept;
use agent_clients::state;
use agent_frontends::Gathered;
use agent_frontends::boot::Boot;
use agent_frontends::native::PlanOptions;
use agent_model::finding::Finding;
use agent_model::plan::Instance;
use agent_model::protections::{Protection, Protections};
use agent_model::secrets::Secrets;
use agent_model::status::{ConfigStatus, timestamp};
use agent_model::text;
use agent_ports::Ports;
use agent_ports::names::InstanceId;
use serde::{Deserialize, Serialize};
use std::time::SystemTime;

#[derive(Clone, Serialize, Deserialize)]
pub struct SavedConfig {
    pub boot: Boot,
    pub text: String,
    /// The node has been ready, so it holds on to this copy and no longer follows the store.
    pub(super) converged: bool,
    /// The agent runs the control plane.
    pub(super) managed: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) network: gathered::Limits,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) gathered: Option<Gathered>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) trial: Option<Trial>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) rolled_back: Option<RolledBack>,
    /// The build of the agent that last compared the node with what it would write. The first release did not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) agent: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) kept: Option<Kept>,
    /// Those that the cluster had switched on, and that this node heeds.
    #[serde(default, skip_serializing_if = "Protections::is_empty")]
    pub(crate) protections: Protections,
    #[serde(default, skip_serializing_if = "Secrets::is_empty")]
    pub(crate) secrets: Secrets,
    /// No rollback lowers it, since the store has only the newer keys.
    #[serde(default, skip_serializing_if = "agent_model::json::is_default")]
    pub(crate) key_generation: u32,
    /// The id of the rollout's order that began the last trial.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) order: Option<String>,
    /// It is what passed last in the group, and differs from what was published then.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_earlier: bool,
}

/// How a trial has ended.
pub enum Outcome<'a> {
    Taken,
    RolledBack(&'a str),
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Trial {
    last_good: String,
    /// The first release did not save these.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    last_good_inputs: Option<Inputs>,
    pub(super) began: SystemTime,
    pub(super) ends: SystemTime,
}

/// What a node is rendered from beside the config's text.
#[derive(Clone, Serialize, Deserialize)]
struct Inputs {
    pub(super) network: gathered::Limits,
    pub(super) gathered: Option<Gathered>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    kept: Option<Kept>,
    #[serde(default, skip_serializing_if = "Protections::is_empty")]
    protections: Protections,
    #[serde(default, skip_serializing_if = "Secrets::is_empty")]
    secrets: Secrets,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RolledBack {
    pub(super) sha256: String,
    pub(super) why: String,
    /// The node has not been ready since, so it may still have files of the config that it tried.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_under_way: bool,
}

pub(super) const START_AFRESH: &str = "Delete the file. The node then takes the present config, with any change that was pending. A kOps worker gets that only while its Node is not Ready: drain it, and run `systemctl stop kubelet`.";

impl state::Record for SavedConfig {
    const FILE: &str = state::CONFIG_FILE;
    const IF_DAMAGED: state::IfDamaged = state::IfDamaged::Report(START_AFRESH);
}

impl SavedConfig {
    pub fn new(
        boot: &Boot,
        text: String,
        managed: bool,
        network: gathered::Limits,
        gathered: Option<Gathered>,
    ) -> Self {
        let boot = boot.clone();
        Self {
            boot,
            text,
            converged: false,
            managed,
            network,
            gathered,
            trial: None,
            rolled_back: None,
            agent: None,
            kept: None,
            protections: Protections::new(),
            secrets: Secrets::default(),
            key_generation: 0,
            is_earlier: false,
            order: None,
        }
    }

    /// What the node keeps of an earlier agent's files, if they are still of use.
    pub(crate) fn kept_on(&self, instance: &Instance) -> Option<&Kept> {
        self.kept.as_ref().filter(|kept| kept.suits(instance))
    }

    /// During a trial or a rollback, the files on the node may be half the old config's and half the new one's.
    pub(super) fn awaits_comparison_by(&self, agent: &str) -> bool {
        self.converged && self.trial.is_none() && !self.is_rolling_back() && self.agent.as_deref() != Some(agent)
    }

    pub fn is_on_trial(&self) -> bool {
        self.trial.is_some()
    }

    /// `None` if that order has had no trial here, or it has not ended.
    pub fn outcome_of(&self, order: &str) -> Option<Outcome<'_>> {
        let outcome = match &self.rolled_back {
            Some(rolled_back) => Outcome::RolledBack(&rolled_back.why),
            None => Outcome::Taken,
        };
        (self.order.as_deref() == Some(order) && self.trial.is_none()).then_some(outcome)
    }

    pub fn by_order(self, order: &str) -> Self {
        let order = Some(order.into());
        Self { order, ..self }
    }

    /// An earlier agent's files would not be written anew for the new keys.
    pub fn with_key_generation(&self, key_generation: u32) -> Self {
        Self {
            key_generation,
            kept: None,
            ..self.clone()
        }
    }

    pub fn is_rolling_back(&self) -> bool {
        self.rolled_back
            .as_ref()
            .is_some_and(|rolled_back| rolled_back.is_under_way)
    }

    pub fn known(&self) -> PlanOptions {
        let ec2_name = self
            .gathered
            .as_ref()
            .and_then(|gathered| gathered.facts.private_dns_name.as_ref());
        PlanOptions {
            has_resource_name: ec2_name.is_some_and(|name| name.starts_with("i-")),
            managed: self.managed,
            key_generation: self.key_generation,
            protections: self.protections.clone(),
            secrets: self.secrets.clone(),
            network: self.network.as_ref().map(|(_, limits)| *limits),
        }
    }

    pub async fn load(ports: &Ports, instance: &InstanceId, boot: &Boot) -> Result<Option<Self>, Finding> {
        let saved = state::load::<Self>(ports, instance).await?;
        Ok(saved.filter(|saved| saved.boot.is_for_the_same_place(boot)))
    }

    pub fn differs_from(&self, other: &Self) -> bool {
        (
            &self.text,
            self.managed,
            &self.network,
            &self.gathered,
            &self.protections,
            &self.secrets,
            self.key_generation,
        ) != (
            &other.text,
            other.managed,
            &other.network,
            &other.gathered,
            &other.protections,
            &other.secrets,
            other.key_generation,
        )
    }

    /// `boot` is as it was when the node first took a config, and an EKS node's is the config itself.
    pub fn boot_in_force(&self) -> Boot {
        match (&self.boot, serde_json::from_str(&self.text)) {
            (Boot::Eks { .. }, Ok(eks)) => Boot::Eks { eks },
            _ => self.boot.clone(),
        }
    }

    pub fn is_held(&self) -> bool {
        self.converged
    }

    pub fn status(&self) -> ConfigStatus {
        ConfigStatus {
            sha256: text::sha256_hex(&self.text),
            on_trial_until: self.trial.as_ref().map(|trial| timestamp(trial.ends)),
            rolled_back: self.rolled_back.as_ref().map(|rolled_back| rolled_back.why.clone()),
            protections: Some(self.protections.iter().map(ToString::to_string).collect()),
            is_earlier: self.is_earlier,
            is_pinned: matches!(&self.boot, Boot::Own(boot) if boot.is_pinned()),
        }
    }

    /// This config, with `new` on trial. A trial under way is abandoned, and its config is never the one to go back to.
    pub fn trying(&self, new: &Self, began: SystemTime, ends: SystemTime) -> Self {
        let last_good = self.last_good();
        let inputs = Inputs {
            network: last_good.network,
            gathered: last_good.gathered,
            kept: last_good.kept,
            protections: last_good.protections,
            secrets: last_good.secrets,
        };
        Self {
            trial: Some(Trial {
                last_good: last_good.text,
                last_good_inputs: Some(inputs),
                began,
                ends,
            }),
            ..self.adopting(new)
        }
    }

    /// This node's copy of `new`, with no way back.
    pub fn adopting(&self, new: &Self) -> Self {
        Self {
            text: new.text.clone(),
            network: new.network.clone(),
            gathered: new.gathered.clone(),
            protections: new.protections.clone(),
            secrets: new.secrets.clone(),
            rolled_back: None,
            kept: None,
            order: None,
            is_earlier: false,
            ..self.clone()
        }
    }

    /// This config as it was before any trial.
    pub fn last_good(&self) -> Self {
        let mut saved = self.clone();
        if let Some(trial) = saved.trial.take() {
            saved.text = trial.last_good;
            if let Some(inputs) = trial.last_good_inputs {
                saved.network = inputs.network;
                saved.gathered = inputs.gathered;
                saved.kept = inputs.kept;
                saved.protections = inputs.protections;
                saved.secrets = inputs.secrets;
                // During the trial, this API server may have encrypted Secrets. Going back never takes their key away.
                if self.protections.contains(&Protection::SecretsEncryption) {
                    saved.protections.insert(Protection::EncryptionKey);
                }
            }
        }
        saved
    }

    pub fn summary(&self) -> String {
        let managed = if self.managed { ", managed" } else { "" };
        let trial = if self.trial.is_some() { ", on trial" } else { "" };
        format!("sha256 {:.12}{managed}{trial}", text::sha256_hex(&self.text))
    }
}

#[test]
fn released_state_opens_whole() {
    crate::stored_fixtures::assert_open_whole::<SavedConfig>();
}
