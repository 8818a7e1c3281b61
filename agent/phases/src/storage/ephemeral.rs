//! Instance store, one disk or several in an array, for containerd's and kubelet's data.
//!
//! It is blank again after each stop of the instance, so it carries no marks. It is still formatted only on proof.

use super::volumes::contents::{self, History, Verdict};
use crate::shared::filesystem::Checker;
use crate::shared::service::{self, UnitSeen};
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::finding::{Code, Finding};
use agent_model::plan::{InstanceStore, NodePlan};
use agent_model::render::{containerd, kubelet};
use agent_model::{marks, text};
use agent_ports::{ARRAY_NAME, Disk, Filesystem, Format, Mount, Ports, Probe, SCRATCH_PREFIX, Stripes, Verb};
use std::{fmt, sync::Arc};

#[derive(Default)]
pub struct EphemeralPhase {
    checker: Checker,
}

pub enum Seen {
    NoDisks,
    /// Several that are not yet one array.
    Loose(Vec<(Disk, Probe)>),
    Unmounted(Disk, Box<Probe>),
    Mounted(Disk, Vec<Change>),
}

#[derive(Clone)]
pub enum Change {
    Stripe(Vec<(Disk, Probe)>),
    Assemble(Vec<Disk>),
    Format(Disk, Box<Probe>),
    Mount(Disk, Filesystem, String),
    Stop(&'static str),
    /// These two with its home on the instance store.
    Copy(&'static str, String),
    Bind(&'static str, String),
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stripe(disks) => write!(f, "make an array of {}", text::list(disks.iter().map(|it| &it.0))),
            Self::Assemble(disks) => write!(f, "assemble the array of {}", text::list(disks)),
            Self::Format(disk, _) => write!(f, "format {disk}, which is instance store"),
            Self::Mount(disk, _, path) => write!(f, "check {disk} and mount it at {path}"),
            Self::Stop(unit) => write!(f, "stop {unit}"),
            Self::Copy(path, home) => write!(f, "copy {path} to {home}"),
            Self::Bind(path, home) => write!(f, "mount {home} at {path}"),
        }
    }
}

type Input = (InstanceStore, Arc<NodePlan>);

fn format((spec, node): &Input) -> Format {
    Format {
        filesystem: spec.filesystem,
        uuid: marks::uuid(&node.instance.id),
        label: marks::INSTANCE_STORE_LABEL.into(),
    }
}

fn verdict(input: &Input, probe: &Probe) -> Verdict {
    contents::verdict(
        probe,
        None,
        &History {
            announced: true,
            ..History::default()
        },
        &format(input),
    )
}

fn foreign(disk: &Disk, what: &str) -> Next<Change, bool> {
    let finding = Finding::new(
        Code::VolumeUnexpectedContents,
        format!("the instance store {disk} holds {what}"),
    );
    Next::Refuse(
        finding.fixed_by(
            "Keep cloud-init's `mounts` and other tools off the instance store, or turn `instance_store` off.",
        ),
    )
}

/// What the image has there, such as preloaded images, is copied first.
async fn moves(ports: &Ports, spec: &InstanceStore, disk: &Disk, mounts: &[Mount]) -> Result<Vec<Change>, Finding> {
    let is_moved = |path: &&str| {
        mounts
            .iter()
            .rfind(|it| it.path == *path)
            .is_some_and(|it| it.number == disk.number)
    };
    let (unmoved, mut changes) = (
        Vec::from_iter(spec.moved.iter().copied().filter(|it| !is_moved(it))),
        Vec::new(),
    );
    if unmoved.is_empty() {
        return Ok(changes);
    }
    for unit in [kubelet::UNIT, containerd::UNIT] {
        changes.extend((!UnitSeen::read(ports, unit).await?.is_stopped()).then_some(Change::Stop(unit)));
    }
    let names = ports.files.list(&spec.path).await?;
    for path in unmoved {
        let name = path.rsplit('/').next().unwrap_or_default();
        let home = format!("{}/{name}", spec.path);
        changes.extend((!names.iter().any(|it| it == name)).then(|| Change::Copy(path, home.clone())));
        changes.push(Change::Bind(path, home));
    }
    Ok(changes)
}

impl NodePhase for EphemeralPhase {
    type Reads = ();

    fn is_needed(node: &NodePlan) -> bool {
        node.storage.instance_store.is_some()
    }

    fn input(node: Arc<NodePlan>, (): Self::Reads) -> Option<Self::In> {
        Some((node.storage.instance_store.clone()?, node))
    }
}

impl Phase for EphemeralPhase {
    const INFO: Info = Info::new("ephemeral", Pace::LOCAL).watches_disks();
    type In = Input;
    type Seen = Seen;
    type Change = Change;
    /// Whether the instance has any.
    type Out = bool;

    async fn observe(&mut self, ports: &Ports, (spec, _): &Input) -> Result<Seen, Finding> {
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
        Ok(
            match mounts
                .iter()
                .any(|mount| mount.path == spec.path && mount.number == disk.number)
            {
                true => Seen::Mounted(disk.clone(), moves(ports, spec, &disk, &mounts).await?),
                false => Seen::Unmounted(disk.clone(), probe(&disk).await?.into()),
            },
        )
    }

    fn decide(input @ (spec, _): &Input, seen: &Seen) -> Next<Change, bool> {
        let is_member = |probe: &Probe| {
            let raid = probe.signature.as_ref().filter(|it| it.kind == "linux_raid_member");
            raid.and_then(|it| it.label.as_deref())
                .is_some_and(|label| label.ends_with(ARRAY_NAME))
        };
        match seen {
            Seen::NoDisks => Next::Ready(false, "this instance has no instance store".into()),
            Seen::Loose(disks) if disks.iter().all(|(_, probe)| is_member(probe)) => {
                Next::change(Change::Assemble(disks.iter().map(|(disk, _)| disk.clone()).collect()))
            }
            // An array that lacks a disk was never finished, or has lost its data.
            Seen::Loose(disks) => {
                match disks
                    .iter()
                    .find(|(_, it)| !is_member(it) && verdict(input, it) != Verdict::Format)
                {
                    Some((disk, probe)) => foreign(disk, probe.signature.as_ref().map_or("other data", |it| &it.kind)),
                    None => Next::change(Change::Stripe(disks.clone())),
                }
            }
            Seen::Unmounted(disk, probe) => match verdict(input, probe) {
                Verdict::Format => Next::change(Change::Format(disk.clone(), probe.clone())),
                Verdict::Mount(filesystem) => Next::change(Change::Mount(disk.clone(), filesystem, spec.path.clone())),
                Verdict::Emptied(what) | Verdict::Foreign(what) => foreign(disk, &what),
            },
            Seen::Mounted(disk, changes) if changes.is_empty() => Next::Ready(true, format!("{disk} at {}", spec.path)),
            Seen::Mounted(_, changes) => Next::Do(changes.clone()),
        }
    }

    async fn apply(&mut self, ports: &Ports, input @ (spec, _): &Input, change: &Change) -> Result<(), Finding> {
        match change {
            Change::Stripe(disks) => ports.disks.stripe(disks, spec.stripes).await?,
            Change::Assemble(disks) => ports.disks.assemble(disks).await?,
            Change::Format(disk, seen) => ports.disks.format(disk, seen, &format(input)).await?,
            Change::Mount(disk, filesystem, path) => {
                let name = format!("the instance store {disk}");
                let checked = self.checker.require_sound(ports, disk, *filesystem, &name).await;
                checked.map_err(|finding| match finding.code() {
                    Code::FilesystemDamaged => finding.fixed_by("Replace the instance, or stop and start it."),
                    _ => finding,
                })?;
                ports.disks.mount(disk, *filesystem, path).await?;
            }
            Change::Stop(unit) => service::run(ports, Verb::Stop, unit).await?,
            Change::Copy(path, home) => {
                let scratch = format!("{}/{SCRATCH_PREFIX}copy", spec.path);
                ports.files.remove_scratch(&scratch).await?;
                ports.disks.copy_tree(path, &scratch).await?;
                ports.files.move_directory(&scratch, home).await?;
            }
            Change::Bind(path, home) => ports.disks.bind(home, path).await?,
        }
        Ok(())
    }

    /// How many disks an instance has shows only on the node, so this cannot be refused with the config.
    fn notes((spec, _): &Input, seen: &Seen) -> Vec<Finding> {
        let is_one_disk = matches!(seen, Seen::Mounted(disk, _) if disk.serial.is_some());
        if spec.stripes != Stripes::Mirrored || !is_one_disk {
            return Vec::new();
        }
        let finding = Finding::new(
            Code::NotCarriedOut,
            "RAID10 is asked for, and this instance has one local disk",
        );
        vec![finding.fixed_by("Choose RAID0, or an instance type with at least four local disks.")]
    }

    fn preview(_: &Input, _: &Seen) -> Option<bool> {
        Some(true)
    }
}
