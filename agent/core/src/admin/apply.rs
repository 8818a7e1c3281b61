//! `agent apply`: checking that a running node can take the store's config. The daemon then puts it on trial.

use super::{Refusal, output};
use crate::startup::config::ConfigPhase;
use crate::startup::config::Reader;
use crate::startup::handle::Handle;
use crate::startup::identity::IdentityPhase;
use crate::startup::saved_config::SavedConfig;
use agent_model::plan::NodePlan;
use agent_model::text;
use agent_ports::Ports;
use std::mem::discriminant;
use std::time::Duration;

pub const USUAL_TIMEOUT: Duration = Duration::from_secs(300);

/// A config in the store that this node has not taken.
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
    let (identity, mut reader) = (
        output(IdentityPhase::new(boot_config, &Handle::default()), ports, &()).await?,
        Reader::default(),
    );
    let Some(in_use) = SavedConfig::load(ports, &identity.instance.id, &identity.boot)
        .await?
        .filter(SavedConfig::is_held)
    else {
        return Ok(None);
    };
    let (old, (offered, new)) = (
        reader.node(&identity, &in_use)?,
        reader.offer(ports, &identity, Some(&in_use)).await?,
    );
    Ok(offered.differs_from(&in_use).then(|| Pending {
        difference: text::difference(&in_use.text, &offered.text),
        obstacle: obstacle(&old, &new).map(|what| format!("it changes {what}, which a running node cannot take")),
        sha256: offered.status().sha256,
        offered,
        in_use,
    }))
}

/// These could not be undone by going back, or would leave the node two things at once.
fn obstacle(old: &NodePlan, new: &NodePlan) -> Option<&'static str> {
    let role = |node: &NodePlan| (discriminant(&node.login), discriminant(&node.etcd));
    let etcd = |it: &NodePlan| {
        Vec::from_iter(
            it.etcd
                .slots()
                .into_iter()
                .flat_map(|it| it.slots.values().flatten().map(|it| it.etcd_cluster.clone())),
        )
    };
    let loses_etcd = etcd(old).iter().any(|name| !etcd(new).contains(name));
    let minor = |it: &NodePlan| {
        it.control_plane
            .as_ref()
            .map(|spec| (spec.version.major, spec.version.minor))
    };
    // Its patch version may change. A newer minor version writes data that the older one cannot read.
    let etcd_minors = |it: &NodePlan| {
        Vec::from_iter(
            it.etcd_clusters()
                .iter()
                .map(|it| (it.name.clone(), minor_of(&it.image))),
        )
    };
    let moves_etcd = etcd_minors(old)
        .iter()
        .any(|(name, was)| etcd_minors(new).iter().any(|(it, is)| it == name && is != was));
    let obstacles = [
        (old.cluster != new.cluster, "the cluster's name"),
        (old.name != new.name, "the Node's name"),
        (role(old) != role(new), "the node's role, or who runs the control plane"),
        (loses_etcd, "the etcd clusters that the node has volumes of"),
        (
            old.storage.device_mounts != new.storage.device_mounts,
            "the disks that are mounted",
        ),
        (
            old.storage.instance_store != new.storage.instance_store,
            "where containerd and kubelet keep their data",
        ),
        (
            !old.storage
                .data_volumes
                .iter()
                .all(|it| new.storage.data_volumes.contains(it)),
            "a data volume that is in use",
        ),
        (minor(old) != minor(new), "the API server's minor version"),
        (moves_etcd && old.is_member(), "etcd's minor version"),
    ];
    obstacles
        .into_iter()
        .find_map(|(changes, what)| changes.then_some(what))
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
    /// Hands it to the agent behind `handle`, which goes back if the node is not ready again within `timeout`.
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
