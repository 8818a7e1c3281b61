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
use agent_model::plan::{EtcdManager, NodePlan};
use agent_model::text;
use agent_ports::{Entry, Ports, paths};
use std::{fmt, sync::Arc};

#[derive(Default)]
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

#[derive(PartialEq)]
pub struct GateInput {
    node: Arc<NodePlan>,
    /// A change in this is only a reason to look again, since it is also false after each start of the agent.
    volumes_are_ready: bool,
}

pub struct Seen {
    slot_is_mounted: bool,
    changes: Vec<Change>,
}

/// The file in `/run` to which a manifest's link leads.
fn target(manifest: &File) -> String {
    let name = manifest.path.rsplit('/').next().unwrap_or_default();
    format!("{}/{name}", paths::RUNTIME_MANIFESTS)
}

fn managers(node: &NodePlan) -> impl Iterator<Item = &EtcdManager> {
    node.etcd
        .hosted()
        .into_iter()
        .flat_map(|hosted| hosted.managers.values())
}

/// Whether the whole slot is mounted, by the kernel's word alone.
async fn is_mounted(ports: &Ports, node: &NodePlan) -> Result<bool, Finding> {
    let held = claim::held(ports, &node.instance.id).await?;
    let mounts = ports.disks.mounts().await?;
    let mounted = held.iter().filter(|(volume, disk)| {
        let path = paths::mount_point(volume);
        mounts
            .iter()
            .rfind(|mount| mount.path == path)
            .is_some_and(|mount| mount.number == disk.number)
    });
    Ok(mounted.count() == managers(node).count())
}

impl NodePhase for GatePhase {
    type Reads = Option<Mounted>;

    fn is_needed(node: &NodePlan) -> bool {
        node.etcd.hosted().is_some()
    }

    fn input(node: Arc<NodePlan>, mounted: Self::Reads) -> Option<Self::In> {
        Some(GateInput {
            node,
            volumes_are_ready: mounted.is_some(),
        })
    }
}

impl Phase for GatePhase {
    const INFO: Info = Info::new("gate", Pace::LOCAL).watches_disks().takes_resources(true);
    type In = GateInput;
    type Seen = Seen;
    type Change = Change;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, input: &GateInput) -> Result<Seen, Finding> {
        let slot_is_mounted = is_mounted(ports, &input.node).await?;
        let mut changes = Vec::new();
        for EtcdManager { manifest, .. } in managers(&input.node) {
            let target = target(manifest);
            let is_linked = ports.downloads.entry(&manifest.path).await? == Entry::Link(target.clone());
            let is_current = ports.files.read(&target).await?.as_ref() == Some(&manifest.content);
            if slot_is_mounted {
                if !is_linked || !is_current {
                    changes.push(Change::Open(manifest.clone()));
                }
            } else if is_linked {
                // Only our link is removed. A plain file is nodeup's, and its etcd may be running on a slot that the
                // agent has yet to recognise.
                changes.push(Change::Close(manifest.path.clone()));
            }
        }
        Ok(Seen {
            slot_is_mounted,
            changes,
        })
    }

    fn decide(input: &GateInput, seen: &Seen) -> Next<Change, ()> {
        if !seen.changes.is_empty() {
            return Next::Do(seen.changes.clone());
        }
        if !seen.slot_is_mounted {
            return Next::Ready((), "etcd-manager is held back until the slot is mounted".into());
        }
        Next::Ready((), text::list(managers(&input.node).map(|manager| &manager.pod)))
    }

    async fn apply(&mut self, ports: &Ports, _: &GateInput, change: &Change) -> Result<(), Finding> {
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
