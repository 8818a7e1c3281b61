//! From what is seen of a volume to the changes that it needs. Nothing here calls anything.

use super::Target;
use super::contents::{self, History, Verdict};
use crate::storage::claim;
use crate::storage::device::LocatedDisk;
use agent_model::finding::{Code, Finding};
use agent_model::plan::NodePlan;
use agent_ports::names::VolumeId;
use agent_ports::{Disk, Filesystem, Format, Mount, Probe};
use std::fmt;

pub struct Seen {
    pub(super) target: Target,
    pub(super) located: LocatedDisk,
    pub(super) history: History,
    /// It is in `KnownUsed`.
    pub(super) remembered: bool,
    pub(super) state: DiskState,
}

pub(super) enum DiskState {
    Mounted,
    /// The kernel has made it read-only or shut it down.
    Failed,
    /// It is not mounted at our path, and a container still has it mounted.
    InUse {
        filesystem: Filesystem,
        has_failed: bool,
    },
    /// Another device is mounted at our path.
    Covered {
        by: Mount,
        device_is_gone: bool,
    },
    Unmounted {
        probe: Probe,
        root: Option<Vec<String>>,
    },
}

pub enum Change {
    RecordPlannedUuid(Target),
    Format {
        volume: VolumeId,
        disk: Disk,
        seen: Box<Probe>,
        format: Format,
    },
    MarkInStore(Target),
    MarkByTag(VolumeId),
    Remember(VolumeId),
    Mount {
        volume: VolumeId,
        disk: Disk,
        filesystem: Filesystem,
        path: String,
    },
    /// It shares the filesystem that a container has mounted, which can be neither checked nor harmed by this.
    MountAgain {
        disk: Disk,
        filesystem: Filesystem,
        path: String,
    },
    Unmount(String),
    UnmountFailed {
        volume: VolumeId,
        disk: Disk,
        path: String,
    },
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::RecordPlannedUuid(Target {
                id, mark_store: None, ..
            }) => write!(f, "tag {id} with the UUID that it will get"),
            Self::RecordPlannedUuid(Target { id, .. }) => write!(f, "note in the store the UUID that {id} will get"),
            Self::Format {
                volume, disk, format, ..
            } => {
                write!(f, "format {volume} ({disk}) as {}", format.filesystem.name())
            }
            Self::MarkInStore(target) => write!(f, "mark {} as used, in the store", target.id),
            Self::MarkByTag(volume) => write!(f, "mark {volume} as used, by a tag"),
            Self::Remember(volume) => write!(f, "record that {volume} is marked as used"),
            Self::Mount { disk, path, .. } => write!(f, "check {disk} and mount it at {path}"),
            Self::MountAgain { disk, path, .. } => write!(f, "mount {disk} at {path} again"),
            Self::UnmountFailed { volume, .. } => {
                write!(f, "stop etcd and unmount {volume}, whose filesystem has failed")
            }
            Self::Unmount(path) => write!(f, "unmount {path}, whose disk is gone"),
        }
    }
}

impl Seen {
    /// The marks of use that the volume still lacks. The store is marked first.
    fn owed_marks(&self) -> Vec<Change> {
        let mut marks = Vec::new();
        if !self.history.used_by_store {
            marks.push(Change::MarkInStore(self.target.clone()));
        }
        if !self.history.used_by_tag && self.target.mark_store.is_none() {
            marks.push(Change::MarkByTag(self.target.id.clone()));
        }
        if !self.remembered {
            marks.push(Change::Remember(self.target.id.clone()));
        }
        marks
    }

    pub(super) fn changes(&self, node: &NodePlan) -> Result<Vec<Change>, Finding> {
        let Target { id, path, format, .. } = &self.target;
        let disk = &self.located.disk;
        let mount = |filesystem| Change::Mount {
            volume: id.clone(),
            disk: disk.clone(),
            filesystem,
            path: path.clone(),
        };
        let marks = self.owed_marks().into_iter();
        let (probe, root) = match &self.state {
            DiskState::Unmounted { probe, root } => (probe, root.as_deref()),
            DiskState::Mounted => return Ok(marks.collect()),
            DiskState::Failed if node.is_member() && self.target.member.is_some() => {
                return Ok(vec![Change::UnmountFailed {
                    volume: id.clone(),
                    disk: disk.clone(),
                    path: path.clone(),
                }]);
            }
            // The agent cannot stop what uses it, and that would go on in the empty directory beneath.
            DiskState::Failed => {
                let summary = format!("the filesystem on {id} has failed, and {path} is read-only");
                let fix = "Look for the cause with `dmesg`, and reboot the instance. The agent checks the filesystem before it mounts it.";
                return Err(Finding::new(Code::FilesystemDamaged, summary)
                    .with("device", disk)
                    .fixed_by(fix));
            }
            DiskState::InUse { has_failed: true, .. } => {
                let summary = format!(
                    "the filesystem on {id} has failed, and cannot be checked until every container that has it mounted has ended"
                );
                return Err(claim::in_use(disk, summary).with("device", disk));
            }
            DiskState::InUse { filesystem, .. } => {
                return Ok(vec![Change::MountAgain {
                    disk: disk.clone(),
                    filesystem: *filesystem,
                    path: path.clone(),
                }]);
            }
            DiskState::Covered {
                device_is_gone: true, ..
            } => return Ok(vec![Change::Unmount(path.clone())]),
            DiskState::Covered { by, .. } => {
                return Err(Finding::new(
                    Code::MountInTheWay,
                    format!("{} is mounted at {path}, not {disk}", by.source),
                ));
            }
        };
        match contents::verdict(probe, root, &self.history, format) {
            Verdict::Mount(filesystem) => Ok(marks.chain([mount(filesystem)]).collect()),
            Verdict::Format => {
                let mut changes = Vec::new();
                if !self.history.has_planned_uuid {
                    changes.push(Change::RecordPlannedUuid(self.target.clone()));
                }
                changes.push(Change::Format {
                    volume: id.clone(),
                    disk: disk.clone(),
                    seen: probe.clone().into(),
                    format: format.clone(),
                });
                changes.extend(marks);
                changes.push(mount(format.filesystem));
                Ok(changes)
            }
            Verdict::Emptied(why) => Err(Finding::new(
                Code::VolumeEmptied,
                format!("{id} shows no filesystem, though {why}"),
            )
            .with("device", disk)),
            Verdict::Foreign(what) => {
                Err(Finding::new(Code::VolumeUnexpectedContents, format!("{id} holds {what}")).with("device", disk))
            }
        }
    }
}
