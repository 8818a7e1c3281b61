//! etcd-manager's pods, which may run only while the whole slot is mounted. Left to itself, it would claim another
//! slot, or format a disk that the agent has refused.
//!
//! Each manifest is a link into `/run`, so after a reboot it leads nowhere, even if the agent never starts.

use crate::storage::claim;
use crate::storage::volumes::Mounted;
use agent_clients::originals;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::file::File;
use agent_model::finding::Finding;
use agent_model::plan::NodePlan;
use agent_model::text;
use agent_ports::{Entry, Ports, paths};
use std::{fmt, sync::Arc};

pub struct GatePhase;

#[derive(Clone)]
pub enum Change {
    Open(File),
    Close(String),
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Open(file) => write!(f, "put {} in place", file.path),
            Self::Close(path) => write!(f, "remove {path}, as the slot is not mounted"),
        }
    }
}

/// With whether the volumes' phase is ready. That is only a reason to look: it is also false after each start of the agent.
type Input = (Arc<NodePlan>, bool);

fn target(manifest: &File) -> String {
    format!(
        "{}/{}",
        paths::RUNTIME_MANIFESTS,
        manifest.path.rsplit('/').next().unwrap_or_default()
    )
}

fn manifests(node: &NodePlan) -> impl Iterator<Item = &File> {
    node.etcd
        .hosted()
        .into_iter()
        .flat_map(|it| it.managers.values())
        .map(|manager| &manager.manifest)
}

/// By the kernel's word alone.
async fn is_mounted(ports: &Ports, node: &NodePlan) -> Result<bool, Finding> {
    let (held, mounts) = (
        claim::held(ports, &node.instance.id).await?,
        ports.disks.mounts().await?,
    );
    let mounted = held.iter().filter(|(volume, disk)| {
        let path = paths::mount_point(volume);
        mounts
            .iter()
            .rfind(|mount| mount.path == path)
            .is_some_and(|mount| mount.number == disk.number)
    });
    Ok(mounted.count() == manifests(node).count())
}

impl NodePhase for GatePhase {
    type Reads = Option<Mounted>;

    fn is_needed(node: &NodePlan) -> bool {
        node.etcd.hosted().is_some()
    }

    fn input(node: Arc<NodePlan>, mounted: Self::Reads) -> Option<Self::In> {
        Some((node, mounted.is_some()))
    }
}

impl Phase for GatePhase {
    const INFO: Info = Info::new("gate", Pace::LOCAL).watches_disks().takes_resources(true);
    type In = Input;
    type Seen = (bool, Vec<Change>);
    type Change = Change;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, (node, _): &Input) -> Result<Self::Seen, Finding> {
        let (is_open, mut changes) = (is_mounted(ports, node).await?, Vec::new());
        for manifest in manifests(node) {
            let (entry, target) = (ports.downloads.entry(&manifest.path).await?, target(manifest));
            let is_in_place = ports.files.read(&target).await?.as_ref() == Some(&manifest.content);
            match (is_open, entry == Entry::Link(target)) {
                (true, true) if is_in_place => {}
                (true, _) => changes.push(Change::Open(manifest.clone())),
                (false, true) => changes.push(Change::Close(manifest.path.clone())),
                // A plain file is nodeup's, and its etcd may be running on a slot that the agent has yet to recognise.
                (false, false) => {}
            }
        }
        Ok((is_open, changes))
    }

    fn decide((node, _): &Input, (is_open, changes): &Self::Seen) -> Next<Change, ()> {
        let pods = node
            .etcd
            .hosted()
            .into_iter()
            .flat_map(|it| it.managers.values())
            .map(|manager| &manager.pod);
        match is_open {
            _ if !changes.is_empty() => Next::Do(changes.clone()),
            true => Next::Ready((), text::list(pods)),
            false => Next::Ready((), "etcd-manager is held back until the slot is mounted".into()),
        }
    }

    async fn apply(&mut self, ports: &Ports, _: &Input, change: &Change) -> Result<(), Finding> {
        match change {
            Change::Close(path) => ports.files.remove(path).await?,
            Change::Open(manifest) => {
                originals::save(ports, &manifest.path).await?;
                ports.files.write(&target(manifest), &manifest.content).await?;
                ports.downloads.link(&manifest.path, &target(manifest)).await?;
            }
        }
        Ok(())
    }
}
