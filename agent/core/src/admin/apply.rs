//! `agent apply`: checking that a running node can take the store's config. The daemon then puts it on trial.

use super::{Refusal, output};
use crate::startup::config::ConfigPhase;
use crate::startup::config::Reader;
use crate::startup::handle::Handle;
use crate::startup::identity::IdentityPhase;
use crate::startup::saved_config::SavedConfig;
use crate::startup::upgrade;
use agent_model::plan::NodePlan;
use agent_model::text;
use agent_ports::Ports;
use agent_ports::names::Label;
use std::mem::discriminant;
use std::time::Duration;

pub const USUAL_TIMEOUT: Duration = Duration::from_secs(300);

/// A config in the store that this node has not taken, or the files that this agent would write for the present one.
pub struct Pending {
    /// A unified difference, safe to show.
    pub difference: Vec<String>,
    /// Why only a new instance can take it, if that is so.
    pub obstacle: Option<String>,
    pub sha256: String,
    in_use: SavedConfig,
    offered: SavedConfig,
}

/// `None` if the node has that config, or still follows the store by itself.
pub async fn pending(ports: &Ports, boot_config: &str) -> Result<Option<Pending>, Refusal> {
    let identity = output(IdentityPhase::new(boot_config, &Handle::default()), ports, &()).await?;
    let saved = SavedConfig::load(ports, &identity.instance.id, &identity.boot).await?;
    let Some(in_use) = saved.filter(SavedConfig::is_held) else {
        return Ok(None);
    };
    let mut reader = Reader::default();
    let old = reader.node(&identity, &in_use)?;
    let (offered, new) = reader.offer(ports, &identity, Some(&in_use)).await?;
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
    Ok(Some(Pending {
        difference,
        obstacle: obstacle(&old, &new).map(|what| format!("it changes {what}, which a running node cannot take")),
        sha256: offered.status().sha256,
        offered,
        in_use,
    }))
}

/// The first change that could not be undone by going back, or that would leave the node two things at once.
fn obstacle(old: &NodePlan, new: &NodePlan) -> Option<&'static str> {
    // A worker stays one, whether it joins by a token or by proof.
    let login = |node: &NodePlan| (!node.joins_by_token() && !node.joins_by_proof()).then(|| discriminant(&node.login));
    let role = |node: &NodePlan| (login(node), discriminant(&node.etcd));
    let api_minor = |node: &NodePlan| {
        let version = &node.control_plane.as_ref()?.version;
        Some((version.major, version.minor))
    };
    let remaining_etcd = etcd_clusters_with_volumes(new);
    let loses_etcd = etcd_clusters_with_volumes(old)
        .iter()
        .any(|name| !remaining_etcd.contains(name));
    let remaining_volumes = &new.storage.data_volumes;
    let loses_data_volume = old
        .storage
        .data_volumes
        .iter()
        .any(|volume| !remaining_volumes.contains(volume));

    if old.cluster != new.cluster {
        Some("the cluster's name")
    } else if old.name != new.name {
        Some("the Node's name")
    } else if role(old) != role(new) {
        Some("the node's role, or who runs the control plane")
    } else if loses_etcd {
        Some("the etcd clusters that the node has volumes of")
    } else if old.storage.device_mounts != new.storage.device_mounts {
        Some("the disks that are mounted")
    } else if old.storage.instance_store != new.storage.instance_store {
        Some("where containerd and kubelet keep their data")
    } else if loses_data_volume {
        Some("a data volume that is in use")
    } else if api_minor(old) != api_minor(new) {
        Some("the API server's minor version")
    } else if changes_etcd_minor(old, new) && old.is_member() {
        Some("etcd's minor version")
    } else {
        None
    }
}

fn etcd_clusters_with_volumes(node: &NodePlan) -> Vec<&Label> {
    let Some(spec) = node.etcd.slots() else {
        return Vec::new();
    };
    spec.slots
        .values()
        .flatten()
        .map(|volume| &volume.etcd_cluster)
        .collect()
}

/// etcd's patch version may change. A newer minor version writes data that the older one cannot read.
fn changes_etcd_minor(old: &NodePlan, new: &NodePlan) -> bool {
    old.etcd_clusters().iter().any(|before| {
        let mut namesakes = new.etcd_clusters().iter().filter(|after| after.name == before.name);
        namesakes.any(|after| minor_of(&after.image) != minor_of(&before.image))
    })
}

/// `3.5` of `registry.k8s.io/etcd:3.5.24-0`, or the whole of an image that has no such tag.
fn minor_of(image: &str) -> String {
    let tag = image
        .split('@')
        .next()
        .and_then(|name| name.rsplit_once(':'))
        .map(|(_, tag)| tag);
    let version = tag.and_then(|tag| tag.parse::<agent_ports::names::Version>().ok());
    version.map_or(image.into(), |version| format!("{}.{}", version.major, version.minor))
}

impl Pending {
    /// Hands the config to the agent behind `handle`, which goes back if the node is not ready again within `timeout`.
    pub fn request(&self, ports: &Ports, handle: &Handle, timeout: Duration) -> Result<(), Refusal> {
        if let Some(obstacle) = &self.obstacle {
            return Err(format!("{obstacle}; replace the instance").into());
        } else if let Some(pause) = handle.board.status(ports.host.now()).paused {
            return Err(format!("{}; run `agent resume` first", pause.describe()).into());
        }
        let now = ports.host.now();
        let ends = now
            .checked_add(timeout)
            .ok_or(String::from("the timeout is too long"))?;
        ConfigPhase::request(handle, self.in_use.trying(&self.offered, now, ends));
        Ok(())
    }
}
