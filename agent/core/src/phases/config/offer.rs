//! From the store's `cluster.toml`, or a copy of it, to this node.

use super::Kept;
use crate::boot::BootConfig;
use crate::config::{self, ClusterConfig, Problem, Role};
use crate::finding::{Code, Finding};
use crate::node::Node;
use crate::phases::identity::Identity;
use crate::ports::Ports;
use crate::store::{self, CLUSTER_CONFIG, Store};
use crate::text;
use std::sync::Arc;

/// It remembers the last file that was valid, since nearly every pass meets the same one.
#[derive(Default)]
pub struct Reader(Option<(Vec<u8>, ClusterConfig)>);

fn invalid(problems: Vec<Problem>) -> Finding {
    let mut problems = problems.iter().take(5);
    let first = Finding::new(Code::ConfigInvalid, problems.next().map(Problem::to_string).unwrap_or_default());
    problems.fold(first, |finding, problem| finding.with("also", problem))
}

impl Reader {
    fn load(&mut self, boot: &BootConfig, bytes: &[u8]) -> Result<&ClusterConfig, Finding> {
        let config = match self.0.take_if(|(known, _)| known == bytes) {
            Some((_, config)) => config,
            None => config::load(&format!("{}/{CLUSTER_CONFIG}", boot.store), bytes).map_err(invalid)?.config,
        };
        Ok(&self.0.insert((bytes.into(), config)).1)
    }

    pub fn node(&mut self, identity: &Identity, kept: &Kept) -> Result<Arc<Node>, Finding> {
        let config = self.load(&kept.boot, kept.text.as_bytes())?;
        let node = config::describe(config, &identity.boot, &identity.instance, identity.resources, kept.known());
        node.map(Arc::new).map_err(|problem| invalid(vec![problem]))
    }

    /// What the store has for this node now.
    pub async fn offer(
        &mut self,
        ports: &Ports,
        identity: &Identity,
        old: Option<&Kept>,
    ) -> Result<(Kept, Arc<Node>), Finding> {
        let (boot, store) = (&identity.boot, Store::new(identity.boot.store.clone(), &identity.instance.region));
        let bytes = fetch(ports, &store, boot).await?;
        let text = text::decode(&bytes);
        let config = self.load(boot, text.as_ref().map_or(&bytes, String::as_bytes))?;
        let matters = config.groups.get(&boot.group).is_some_and(|group| group.role != Role::Worker);
        // Keys that go missing do not make a cluster someone else's.
        let was_managed = config.is_managed().is_none() && old.is_some_and(|old| old.managed);
        let managed = matters && (was_managed || is_managed(ports, &store, config).await?);
        // They are kept even when no longer asked for, since going back to the last good config may need them.
        let mut network = old.and_then(|old| old.network.clone());
        let is_asked = config.groups.get(&boot.group).is_some_and(|group| group.max_pods_from_network);
        let kind = identity.instance.instance_type.as_ref().filter(|_| is_asked);
        if let Some(kind) = kind.filter(|kind| network.as_ref().is_none_or(|(known, _)| known != *kind)) {
            network = Some((kind.clone(), ports.ec2.network_limits(&identity.instance.region, kind).await?));
        }
        let kept = Kept::new(boot, text.unwrap_or_default(), managed, network);
        self.node(identity, &kept).map(|node| (kept, node))
    }
}

async fn fetch(ports: &Ports, store: &Store, boot: &BootConfig) -> Result<Vec<u8>, Finding> {
    let bytes = match &boot.config_version {
        Some(version) => store.version(ports, CLUSTER_CONFIG, version).await?,
        None => store.require(ports, CLUSTER_CONFIG).await?,
    };
    match boot.config_sha256.as_ref().map(|pinned| (pinned, text::sha256_hex(&bytes))) {
        Some((pinned, found)) if **pinned != *found => {
            let summary = format!("{} is not the file that the boot config pins", store.address(CLUSTER_CONFIG));
            Err(Finding::new(Code::ConfigNotPinned, summary).with("pinned", pinned).with("in the store", found))
        }
        Some(_) | None => Ok(bytes),
    }
}

/// Whether the agent runs the control plane. A store with a CA and none of its keys is for joining someone else's.
pub async fn is_managed(ports: &Ports, store: &Store, config: &ClusterConfig) -> Result<bool, Finding> {
    if let Some(stated) = config.is_managed() {
        return Ok(stated);
    }
    match store.list(ports, "pki/").await {
        Ok(keys) if keys.iter().any(|key| format!("{key}/").starts_with(store::PRIVATE)) => Ok(true),
        // With nothing there yet, waiting for the keys is safe, and marking new volumes as used is not.
        Ok(keys) => Ok(keys.is_empty() && config.groups.values().any(|group| group.role == Role::ControlPlane)),
        // A role that may neither list nor read keys was made for joining.
        Err(denied) if denied.code() == Code::PermissionDenied => {
            match store.get(ports, &crate::etcd::authority_key(config::MAIN_ETCD)).await {
                Err(it) if matches!(it.code(), Code::StoreDenied | Code::StoreObjectMissing) => Ok(false),
                key => Ok(key?.is_some()),
            }
        }
        Err(finding) => Err(finding),
    }
}
