//! Formatting volumes on proof, marking them used, and mounting them: a slot's in one phase, and data volumes in another.

pub mod contents;
mod decide;
mod look;
mod target;

pub use look::holdings;
pub use target::Target;

use super::claim::{self, Slot};
use crate::shared::filesystem::{self, Checker};
use agent_clients::state;
use agent_engine::{Info, Next, NodePhase, Pace, Phase, Waker};
use agent_model::finding::{Code, Finding};
use agent_model::plan::NodePlan;
use agent_model::{marks, text};
use agent_ports::names::VolumeId;
use agent_ports::{Disk, Ports};
use contents::History;
use decide::{Change, DiskState, Seen};
use look::{describe, device_is_gone, examine, find, history};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, sync::Arc};

/// The two values of `OF_ETCD`: the phase `volumes` is for the slot, and the phase `data` for data volumes.
pub const ETCD: bool = true;
pub const DATA: bool = false;

pub struct VolumesPhase<const OF_ETCD: bool> {
    /// The phase that attaches the volumes. It knows why one is gone.
    attacher: Waker,
    checker: Checker,
    /// The volumes that were unmounted after a failure, and must be checked before they are mounted again.
    failed: BTreeSet<VolumeId>,
}

/// The volumes that this instance knows to be marked used. For them no AWS call is needed.
#[derive(Default, Serialize, Deserialize)]
struct KnownUsed {
    used: BTreeSet<VolumeId>,
}

impl state::Record for KnownUsed {
    const FILE: &str = "volumes.json";
    const IF_DAMAGED: state::IfDamaged = state::IfDamaged::Rebuild;
}

type Input = (Vec<Target>, Arc<NodePlan>);
/// Each path, and its disk.
pub type Mounted = Vec<(String, Disk)>;

impl<const OF_ETCD: bool> VolumesPhase<OF_ETCD> {
    pub fn new(attacher: Waker) -> Self {
        Self {
            attacher,
            checker: Checker::default(),
            failed: BTreeSet::new(),
        }
    }
}

impl NodePhase for VolumesPhase<ETCD> {
    type Reads = Slot;

    fn is_needed(node: &NodePlan) -> bool {
        node.etcd.slots().is_some()
    }

    fn input(node: Arc<NodePlan>, slot: Self::Reads) -> Option<Self::In> {
        Some((Target::of_slot(&node, &slot), node))
    }
}

impl NodePhase for VolumesPhase<DATA> {
    type Reads = Vec<Target>;

    fn is_needed(node: &NodePlan) -> bool {
        !node.storage.data_volumes.is_empty()
    }

    fn input(node: Arc<NodePlan>, targets: Self::Reads) -> Option<Self::In> {
        Some((targets, node))
    }
}

impl<const OF_ETCD: bool> Phase for VolumesPhase<OF_ETCD> {
    const INFO: Info = Info::new(if OF_ETCD { "volumes" } else { "data" }, Pace::REMOTE)
        .watches_disks()
        .takes_resources(OF_ETCD);
    type In = Input;
    type Seen = Vec<Seen>;
    type Change = Change;
    type Out = Mounted;

    async fn observe(&mut self, ports: &Ports, (targets, node): &Input) -> Result<Vec<Seen>, Finding> {
        let known = state::load::<KnownUsed>(ports, &node.instance.id)
            .await?
            .unwrap_or_default();
        let described = if targets.iter().all(|target| known.used.contains(&target.id)) {
            Vec::new()
        } else {
            describe(ports, node, targets).await?
        };
        let disks = ports.disks.list().await?;
        let mounts = ports.disks.mounts().await?;
        let mut seen = Vec::new();
        for target in targets {
            let located = find(ports, &disks, target)
                .await
                .inspect_err(|_| self.attacher.wake())?;
            let disk = &located.disk;
            let remembered = known.used.contains(&target.id);
            let history = if remembered {
                History {
                    used_by_tag: true,
                    used_by_store: true,
                    ..History::default()
                }
            } else {
                history(ports, node, target, disk, &described).await?
            };
            let state = match mounts.iter().rfind(|mount| mount.path == target.path) {
                Some(mount) if mount.number == disk.number => {
                    if filesystem::has_failed(ports, mount).await? {
                        DiskState::Failed
                    } else {
                        DiskState::Mounted
                    }
                }
                Some(mount) => DiskState::Covered {
                    by: mount.clone(),
                    device_is_gone: device_is_gone(ports, mount, &disks).await?,
                },
                None => match ports.disks.mounted_as(disk).await? {
                    // Only a volume whose contents this instance has already accepted is mounted unexamined.
                    Some(filesystem) if remembered => DiskState::InUse {
                        filesystem,
                        has_failed: self.failed.contains(&target.id),
                    },
                    Some(_) | None => {
                        let (probe, root) = examine(ports, target, disk, &history).await?;
                        DiskState::Unmounted { probe, root }
                    }
                },
            };
            seen.push(Seen {
                target: target.clone(),
                located,
                history,
                remembered,
                state,
            });
        }
        Ok(seen)
    }

    /// If any volume of the slot is refused, none is touched.
    fn decide((_, node): &Input, seen: &Vec<Seen>) -> Next<Change, Mounted> {
        let is_ending = |seen: &Seen| matches!(seen.state, DiskState::InUse { has_failed: true, .. });
        match seen
            .iter()
            .map(|seen| seen.changes(node))
            .collect::<Result<Vec<_>, _>>()
        {
            Err(finding) if seen.iter().any(is_ending) => Next::Wait(finding),
            Err(finding) => Next::Refuse(finding),
            Ok(changes) if changes.iter().all(Vec::is_empty) => {
                let mount = |seen: &Seen| format!("{} (found by {})", seen.located.disk, seen.located.by);
                let mounted = seen
                    .iter()
                    .map(|seen| (seen.target.path.clone(), seen.located.disk.clone()))
                    .collect();
                Next::Ready(mounted, format!("mounted {}", text::list(seen.iter().map(mount))))
            }
            Ok(changes) => Next::Do(changes.into_iter().flatten().collect()),
        }
    }

    async fn apply(&mut self, ports: &Ports, (_, node): &Input, change: &Change) -> Result<(), Finding> {
        match change {
            Change::RecordPlannedUuid(target) => target.record_planned_uuid(ports, node).await,
            Change::Format { disk, seen, format, .. } => Ok(ports.disks.format(disk, seen, format).await?),
            Change::MarkInStore(target) => target.mark_in_store(ports, node).await,
            Change::MarkByTag(volume) => Ok(ports
                .ec2
                .tag(&node.instance.region, volume, marks::USED_TAG, marks::USED_VALUE)
                .await?),
            Change::Remember(volume) => {
                let mut known = state::load::<KnownUsed>(ports, &node.instance.id)
                    .await?
                    .unwrap_or_default();
                known.used.insert(volume.clone());
                state::save(ports, &node.instance.id, &known).await
            }
            Change::Mount {
                volume,
                disk,
                filesystem,
                path,
            } => {
                let name = format!("{volume} ({disk})");
                self.checker
                    .check_and_mount(ports, disk, *filesystem, path, &name)
                    .await?;
                self.failed.remove(volume);
                Ok(())
            }
            Change::MountAgain { disk, filesystem, path } => {
                ports.disks.mount(disk, *filesystem, path).await.map_err(|fault| {
                    let summary = format!("{disk} is in use elsewhere, and cannot be mounted at {path} again");
                    Finding::new(Code::MountInTheWay, summary).with_fault(&fault)
                })
            }
            Change::UnmountFailed { volume, disk, path } => {
                if self.failed.insert(volume.clone()) {
                    self.checker.note_failure(disk);
                }
                claim::unmount(ports, node, path).await
            }
            Change::Unmount(path) => claim::unmount(ports, node, path).await,
        }
    }
}

#[test]
fn released_state_opens_whole() {
    crate::stored_fixtures::assert_open_whole::<KnownUsed>();
}
