//! `agent apply`: checking that a running node can take the store's config. The daemon then puts it on trial.

use super::effects::Effects;
use super::{Refusal, output};
use crate::startup::config::ConfigPhase;
use crate::startup::config::Reader;
use crate::startup::handle::Handle;
use crate::startup::identity::{Identity, IdentityPhase};
use crate::startup::saved_config::SavedConfig;
use crate::startup::upgrade;
use agent_model::text;
use agent_ports::Ports;
use std::time::Duration;

pub const USUAL_TIMEOUT: Duration = Duration::from_secs(300);

/// A config in the store that this node has not taken, or the files that this agent would write for the present one.
pub struct Pending {
    /// A unified difference, safe to show.
    pub difference: Vec<String>,
    /// Why only a new instance can take it, if that is so.
    pub obstacle: Option<String>,
    pub sha256: String,
    pub(crate) effects: Effects,
    /// The node is as the new config wants it already.
    pub(crate) changes_nothing: bool,
    in_use: SavedConfig,
    offered: SavedConfig,
}

/// `None` if the node has that config, or still follows the store by itself.
pub async fn pending(ports: &Ports, boot_config: &str) -> Result<Option<Pending>, Refusal> {
    let identity = output(IdentityPhase::new(boot_config, &Handle::default()), ports, &()).await?;
    pending_on(ports, &identity).await
}

pub(crate) async fn pending_on(ports: &Ports, identity: &Identity) -> Result<Option<Pending>, Refusal> {
    let saved = SavedConfig::load(ports, &identity.instance.id, &identity.boot).await?;
    let Some(in_use) = saved.filter(SavedConfig::is_held) else {
        return Ok(None);
    };
    let mut reader = Reader::default();
    let old = reader.node(identity, &in_use)?;
    let (offered, new) = reader.offer(ports, identity, Some(&in_use)).await?;
    let kept = in_use.kept_on(&identity.instance);
    if !offered.differs_from(&in_use) && kept.is_none() {
        return Ok(None);
    }
    let mut difference = text::difference(&in_use.text, &offered.text);
    let new_protections = &offered.protections - &in_use.protections;
    difference.extend(
        new_protections
            .iter()
            .map(|protection| format!("+ the protection {protection}")),
    );
    let changed_secrets = offered.secrets.changed_since(&in_use.secrets);
    difference.extend(changed_secrets.iter().map(|name| format!("~ the secret {name}")));
    if let Some(kept) = kept {
        difference.extend(upgrade::difference(ports, kept, &old).await?);
    }
    let effects = Effects::between(&old, &new);
    Ok(Some(Pending {
        difference,
        changes_nothing: old == new && kept.is_none() && !in_use.is_on_trial() && !in_use.is_rolling_back(),
        obstacle: effects
            .obstacle
            .map(|what| format!("it changes {what}, which a running node cannot take")),
        sha256: offered.status().sha256,
        effects,
        offered,
        in_use,
    }))
}

impl Pending {
    /// Hands the config to the agent behind `handle`, which goes back if the node is not ready again within `timeout`.
    pub fn request(&self, ports: &Ports, handle: &Handle, timeout: Duration) -> Result<(), Refusal> {
        ConfigPhase::request(handle, self.to_request(ports, handle, timeout)?);
        Ok(())
    }

    pub(crate) fn to_request(&self, ports: &Ports, handle: &Handle, timeout: Duration) -> Result<SavedConfig, Refusal> {
        if let Some(obstacle) = &self.obstacle {
            return Err(format!("{obstacle}; replace the instance").into());
        } else if let Some(pause) = handle.board.status(ports.host.now()).paused {
            return Err(format!("{}; run `agent resume` first", pause.describe()).into());
        }
        let now = ports.host.now();
        let ends = now
            .checked_add(timeout)
            .ok_or(String::from("the timeout is too long"))?;
        Ok(self.in_use.trying(&self.offered, now, ends))
    }

    pub(crate) fn without_a_trial(&self) -> SavedConfig {
        self.in_use.adopting(&self.offered)
    }
}
