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
    /// Several disks that are not yet one array.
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
    /// Copies a directory to its home on the instance store.
    Copy {
        path: &'static str,
        home: String,
    },
    /// Mounts that home over the directory.
    Bind {
        path: &'static str,
        home: String,
    },
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stripe(disks) => write!(f, "make an array of {}", text::list(disks.iter().map(|(disk, _)| disk))),
            Self::Assemble(disks) => write!(f, "assemble the array of {}", text::list(disks)),
            Self::Format(disk, _) => write!(f, "format {disk}, which is instance store"),
            Self::Mount(disk, _, path) => write!(f, "check {disk} and mount it at {path}"),
            Self::Stop(unit) => write!(f, "stop {unit}"),
            Self::Copy { path, home } => write!(f, "copy {path} to {home}"),
            Self::Bind { path, home } => write!(f, "mount {home} at {path}"),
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
    let history = History {
        has_planned_uuid: true,
        ..History::default()
    };
    contents::verdict(probe, None, &history, &format(input))
}

fn is_in_our_array(probe: &Probe) -> bool {
    let Some(signature) = &probe.signature else {
        return false;
    };
    signature.kind == "linux_raid_member"
        && signature
            .label
            .as_ref()
            .is_some_and(|label| label.ends_with(ARRAY_NAME))
}

fn make_array(input: &Input, disks: &[(Disk, Probe)]) -> Next<Change, bool> {
    if disks.iter().all(|(_, probe)| is_in_our_array(probe)) {
        return Next::change(Change::Assemble(disks.iter().map(|(disk, _)| disk.clone()).collect()));
    }
    // An array that lacks a disk was never finished, or has lost its data.
    for (disk, probe) in disks {
        if !is_in_our_array(probe) && verdict(input, probe) != Verdict::Format {
            let kind = probe.signature.as_ref().map(|signature| signature.kind.as_str());
            return foreign(disk, kind.unwrap_or("other data"));
        }
    }
    Next::change(Change::Stripe(disks.to_vec()))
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

/// The changes that move directories to the instance store.
/// What the image has in them, such as preloaded images, is copied first.
async fn moves(ports: &Ports, spec: &InstanceStore, disk: &Disk, mounts: &[Mount]) -> Result<Vec<Change>, Finding> {
    let is_moved = |path: &str| {
        let newest = mounts.iter().rfind(|mount| mount.path == path);
        newest.is_some_and(|mount| mount.number == disk.number)
    };
    let unmoved: Vec<_> = spec.moved.iter().copied().filter(|path| !is_moved(path)).collect();
    if unmoved.is_empty() {
        return Ok(Vec::new());
    }
    let mut changes = Vec::new();
    for unit in [kubelet::UNIT, containerd::UNIT] {
        if !UnitSeen::read(ports, unit).await?.is_stopped() {
            changes.push(Change::Stop(unit));
        }
    }
    let copies = ports.files.list(&spec.path).await?;
    for path in unmoved {
        let name = path.rsplit('/').next().unwrap_or_default();
        let home = format!("{}/{name}", spec.path);
        if !copies.iter().any(|copy| copy == name) {
            changes.push(Change::Copy {
                path,
                home: home.clone(),
            });
        }
        changes.push(Change::Bind { path, home });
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
    /// Whether the instance has any instance store.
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
        let is_ours = |mount: &Mount| mount.path == spec.path && mount.number == disk.number;
        if mounts.iter().any(is_ours) {
            let changes = moves(ports, spec, &disk, &mounts).await?;
            return Ok(Seen::Mounted(disk, changes));
        }
        let probe = probe(&disk).await?;
        Ok(Seen::Unmounted(disk, probe.into()))
    }

    fn decide(input @ (spec, _): &Input, seen: &Seen) -> Next<Change, bool> {
        match seen {
            Seen::NoDisks => Next::Ready(false, "this instance has no instance store".into()),
            Seen::Loose(disks) => make_array(input, disks),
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
            Change::Copy { path, home } => {
                let scratch = format!("{}/{SCRATCH_PREFIX}copy", spec.path);
                ports.files.remove_scratch(&scratch).await?;
                ports.disks.copy_tree(path, &scratch).await?;
                ports.files.move_directory(&scratch, home).await?;
            }
            Change::Bind { path, home } => ports.disks.bind(home, path).await?,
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
