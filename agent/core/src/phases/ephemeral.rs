//! Instance store, one disk or several in RAID 0, for containerd's and kubelet's data.
//!
//! It is blank again after each stop of the instance, so it carries no marks. It is still formatted only on proof.

use super::marks;
use super::service::{self, UnitSeen};
use super::volumes::contents::{self, History, Verdict};
use crate::engine::{Next, Pace, Phase, PhaseId};
use crate::finding::{Code, Finding};
use crate::node::Node;
use crate::paths::{CONTAINERD_DATA, INSTANCE_STORE, KUBELET_DATA};
use crate::ports::{ARRAY_NAME, Checked, Disk, Filesystem, Format, Mount, Ports, Probe, SCRATCH_PREFIX, Verb};
use crate::render::{containerd, kubelet};
use crate::text;
use std::{fmt, sync::Arc};

pub struct EphemeralPhase;

pub enum Seen {
    NoDisks,
    /// Several that are not yet one array.
    Loose(Vec<(Disk, Probe)>),
    Unmounted(Disk, Box<Probe>),
    Mounted(Disk, Vec<Act>),
}

#[derive(Clone)]
pub enum Act {
    Stripe(Vec<(Disk, Probe)>),
    Assemble(Vec<Disk>),
    Format(Disk, Box<Probe>),
    Mount(Disk, Filesystem),
    Stop(&'static str),
    Copy(&'static str),
    Bind(&'static str),
}

impl fmt::Display for Act {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stripe(disks) => write!(f, "make a RAID 0 array of {}", text::list(disks.iter().map(|it| &it.0))),
            Self::Assemble(disks) => write!(f, "assemble the array of {}", text::list(disks)),
            Self::Format(disk, _) => write!(f, "format {disk}, which is instance store"),
            Self::Mount(disk, _) => write!(f, "check {disk} and mount it at {INSTANCE_STORE}"),
            Self::Stop(unit) => write!(f, "stop {unit}"),
            Self::Copy(path) => write!(f, "copy {path} to {}", home_of(path)),
            Self::Bind(path) => write!(f, "mount {} at {path}", home_of(path)),
        }
    }
}

fn home_of(path: &str) -> String {
    format!("{INSTANCE_STORE}/{}", path.rsplit('/').next().unwrap_or_default())
}

fn format(node: &Node) -> Format {
    Format {
        filesystem: Filesystem::Ext4,
        uuid: marks::uuid(&node.instance.id),
        label: marks::INSTANCE_STORE_LABEL.into(),
    }
}

fn verdict(node: &Node, probe: &Probe) -> Verdict {
    contents::verdict(probe, None, &History { announced: true, ..History::default() }, &format(node))
}

fn foreign(disk: &Disk, what: &str) -> Next<Act, bool> {
    let finding = Finding::new(Code::VolumeUnexpectedContents, format!("the instance store {disk} holds {what}"));
    Next::Refuse(
        finding.fixed_by(
            "Keep cloud-init's `mounts` and other tools off the instance store, or turn `instance_store` off.",
        ),
    )
}

/// What the image has there, such as preloaded images, is copied first.
async fn moves(ports: &Ports, disk: &Disk, mounts: &[Mount]) -> Result<Vec<Act>, Finding> {
    let is_moved = |path: &&str| mounts.iter().rfind(|it| it.path == *path).is_some_and(|it| it.number == disk.number);
    let (unmoved, mut acts) =
        (Vec::from_iter([CONTAINERD_DATA, KUBELET_DATA].into_iter().filter(|it| !is_moved(it))), Vec::new());
    if unmoved.is_empty() {
        return Ok(acts);
    }
    for unit in [kubelet::UNIT, containerd::UNIT] {
        acts.extend((!UnitSeen::read(ports, unit).await?.is_stopped()).then_some(Act::Stop(unit)));
    }
    let names = ports.files.list(INSTANCE_STORE).await?;
    for path in unmoved {
        acts.extend((!names.iter().any(|name| path.ends_with(&format!("/{name}")))).then_some(Act::Copy(path)));
        acts.push(Act::Bind(path));
    }
    Ok(acts)
}

impl Phase for EphemeralPhase {
    const ID: PhaseId = PhaseId::Ephemeral;
    const PACE: Pace = Pace::LOCAL;
    type In = Arc<Node>;
    type Seen = Seen;
    type Act = Act;
    /// Whether the instance has any.
    type Out = bool;

    async fn observe(&mut self, ports: &Ports, _: &Arc<Node>) -> Result<Seen, Finding> {
        let probe = async |disk: &Disk| {
            let summary = format!("the instance store {disk} cannot be examined");
            ports
                .disks
                .probe(disk)
                .await
                .map_err(|fault| Finding::new(Code::DiskUnreadable, summary).with_fault(&fault))
        };
        let disk = match &ports.disks.instance_store().await?[..] {
            [] => return Ok(Seen::NoDisks),
            [(only, _)] => only.clone(),
            [(_, Some(array)), rest @ ..] if rest.iter().all(|(_, other)| other.as_ref() == Some(array)) => {
                array.clone()
            }
            disks => {
                let mut loose = Vec::new();
                for (disk, _) in disks {
                    loose.push((disk.clone(), probe(disk).await?));
                }
                return Ok(Seen::Loose(loose));
            }
        };
        let mounts = ports.disks.mounts().await?;
        Ok(match mounts.iter().any(|mount| mount.path == INSTANCE_STORE && mount.number == disk.number) {
            true => Seen::Mounted(disk.clone(), moves(ports, &disk, &mounts).await?),
            false => Seen::Unmounted(disk.clone(), probe(&disk).await?.into()),
        })
    }

    fn decide(node: &Arc<Node>, seen: &Seen) -> Next<Act, bool> {
        let is_member = |probe: &Probe| {
            let raid = probe.signature.as_ref().filter(|it| it.kind == "linux_raid_member");
            raid.and_then(|it| it.label.as_deref()).is_some_and(|label| label.ends_with(ARRAY_NAME))
        };
        match seen {
            Seen::NoDisks => Next::Ready(false, "this instance has no instance store".into()),
            Seen::Loose(disks) if disks.iter().all(|(_, probe)| is_member(probe)) => {
                Next::act(Act::Assemble(disks.iter().map(|(disk, _)| disk.clone()).collect()))
            }
            // An array that lacks a disk was never finished, or has lost its data.
            Seen::Loose(disks) => {
                match disks.iter().find(|(_, it)| !is_member(it) && verdict(node, it) != Verdict::Format) {
                    Some((disk, probe)) => foreign(disk, probe.signature.as_ref().map_or("other data", |it| &it.kind)),
                    None => Next::act(Act::Stripe(disks.clone())),
                }
            }
            Seen::Unmounted(disk, probe) => match verdict(node, probe) {
                Verdict::Format => Next::act(Act::Format(disk.clone(), probe.clone())),
                Verdict::Mount(filesystem) => Next::act(Act::Mount(disk.clone(), filesystem)),
                Verdict::Emptied(what) | Verdict::Foreign(what) => foreign(disk, &what),
            },
            Seen::Mounted(disk, acts) if acts.is_empty() => Next::Ready(true, format!("{disk} at {INSTANCE_STORE}")),
            Seen::Mounted(_, acts) => Next::Do(acts.clone()),
        }
    }

    async fn apply(&mut self, ports: &Ports, node: &Arc<Node>, act: &Act) -> Result<(), Finding> {
        match act {
            Act::Stripe(disks) => ports.disks.stripe(disks).await?,
            Act::Assemble(disks) => ports.disks.assemble(disks).await?,
            Act::Format(disk, seen) => ports.disks.format(disk, seen, &format(node)).await?,
            Act::Mount(disk, filesystem) => match ports.disks.check(disk, *filesystem).await? {
                Checked::Sound => ports.disks.mount(disk, *filesystem, INSTANCE_STORE).await?,
                Checked::Damaged(words) => {
                    let finding =
                        Finding::new(Code::FilesystemDamaged, format!("the instance store {disk} needs repair"));
                    return Err(finding.with("checker", words).fixed_by("Replace the instance, or stop and start it."));
                }
            },
            Act::Stop(unit) => service::run(ports, Verb::Stop, unit).await?,
            Act::Copy(path) => {
                let scratch = format!("{INSTANCE_STORE}/{SCRATCH_PREFIX}copy");
                ports.files.remove_scratch(&scratch).await?;
                ports.disks.copy_tree(path, &scratch).await?;
                ports.files.move_directory(&scratch, &home_of(path)).await?;
            }
            Act::Bind(path) => ports.disks.bind(&home_of(path), path).await?,
        }
        Ok(())
    }

    fn preview(_: &Arc<Node>, _: &Seen) -> Option<bool> {
        Some(true)
    }
}
