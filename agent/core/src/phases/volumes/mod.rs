//! Formatting a slot's volumes on proof, marking them used, and mounting them.

mod contents;
pub mod marks;

use super::device::{self, Found};
use super::slot::{self, Claimed, Slot};
use crate::engine::{Next, Pace, Phase, PhaseId};
use crate::fault::Fault;
use crate::finding::{Code, Finding};
use crate::names::{Label, VolumeId};
use crate::node::{Node, VolumeSpec};
use crate::ports::{Checked, Disk, Filesystem, Format, Mount, Ports, Probe, Volume};
use crate::{paths, state, text};
use contents::{History, Verdict};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, fmt, sync::Arc, time::Duration};
use tokio::time::Instant;

/// A check writes to the disk, and whoever repairs a damaged one should have it to themselves.
const RECHECK_DAMAGE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct VolumesPhase {
    damage: Option<(VolumeId, Finding, Instant)>,
}

/// The volumes that this instance knows to be marked used. For them no AWS call is needed.
#[derive(Default, Serialize, Deserialize)]
struct KnownUsed {
    used: BTreeSet<VolumeId>,
}

impl state::Record for KnownUsed {
    const FILE: &str = "volumes.json";
}

pub struct Seen {
    id: VolumeId,
    found: Found,
    format: Format,
    history: History,
    remembered: bool,
    state: DiskState,
}

enum DiskState {
    Mounted {
        read_only: bool,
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

pub enum Act {
    Announce(VolumeId),
    Format { volume: VolumeId, disk: Disk, seen: Box<Probe>, format: Format },
    MarkInStore(VolumeId),
    MarkByTag(VolumeId),
    Remember(VolumeId),
    Mount { volume: VolumeId, disk: Disk, filesystem: Filesystem },
    Unmount(String),
}

impl fmt::Display for Act {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Announce(volume) => write!(f, "tag {volume} with the UUID that it will get"),
            Self::Format { volume, disk, format, .. } => {
                write!(f, "format {volume} ({disk}) as {}", format.filesystem.name())
            }
            Self::MarkInStore(volume) => write!(f, "mark {volume} as used, in the store"),
            Self::MarkByTag(volume) => write!(f, "mark {volume} as used, by a tag"),
            Self::Remember(volume) => write!(f, "record that {volume} is marked as used"),
            Self::Mount { volume, disk, .. } => {
                write!(f, "check {disk} and mount it at {}", paths::mount_point(volume))
            }
            Self::Unmount(path) => write!(f, "unmount {path}, whose disk is gone"),
        }
    }
}

type Input = (Arc<Node>, Slot);

fn unreadable(volume: &VolumeId, disk: &Disk, fault: &Fault) -> Finding {
    Finding::new(Code::DiskUnreadable, format!("{volume} ({disk}) cannot be examined")).with_fault(fault)
}

/// Any source that cannot be read is an error here, and so can never pass for "not used".
async fn history(
    ports: &Ports,
    node: &Node,
    claimed: &Claimed,
    disk: &Disk,
    volumes: &[Volume],
) -> Result<History, Finding> {
    let id = &claimed.id;
    let unconfirmed = |what: &str| Finding::new(Code::VolumeStuck, format!("EC2 does not yet confirm {what} {id}"));
    let volume = volumes.iter().find(|volume| volume.id == *id).ok_or_else(|| unconfirmed("the tags of"))?;
    let attachment = volume.attachment_to(&node.instance.id).filter(|attachment| attachment.state == "attached");
    if disk.serial.is_none() && attachment.map(|attachment| &attachment.device) != claimed.device.as_ref() {
        return Err(unconfirmed("the device name of"));
    }
    let used_by_tag = volume.tags.contains_key(marks::USED_TAG);
    Ok(History {
        used_by_tag,
        // The store is marked first, so the tag vouches for both.
        used_by_store: used_by_tag || node.store.get(ports, &marks::used_key(id)).await?.is_some(),
        announced: volume.tags.get(marks::PLANNED_TAG) == Some(&marks::planned_value(id)),
        snapshot: volume.snapshot.clone(),
    })
}

async fn find(ports: &Ports, disks: &[Disk], Claimed { id, device, .. }: &Claimed) -> Result<Found, Finding> {
    let gone = || Finding::new(Code::DeviceMissing, format!("the kernel no longer shows a disk for {id}"));
    device::find(ports, disks, id, device.as_deref()).await?.ok_or_else(gone)
}

fn format_of(node: &Node, member: &Label, spec: &VolumeSpec, id: &VolumeId) -> Format {
    let label = marks::label(&node.cluster, &spec.etcd_cluster, member);
    Format { filesystem: spec.filesystem, uuid: marks::uuid(id), label }
}

async fn examine(
    ports: &Ports,
    id: &VolumeId,
    disk: &Disk,
    history: &History,
    ours: &Format,
) -> Result<(Probe, Option<Vec<String>>), Finding> {
    let probe = ports.disks.probe(disk).await.map_err(|fault| unreadable(id, disk, &fault))?;
    let root = match contents::needs_listing(&probe, history, ours) {
        true => Some(ports.disks.root_entries(disk).await.map_err(|fault| unreadable(id, disk, &fault))?),
        false => None,
    };
    Ok((probe, root))
}

/// What is on a disk, whatever its marks say. `None` only on proof that it is empty.
pub async fn holdings(
    ports: &Ports,
    node: &Node,
    member: &Label,
    spec: &VolumeSpec,
    claimed: &Claimed,
) -> Result<Option<String>, Finding> {
    let disk = find(ports, &ports.disks.list().await?, claimed).await?.disk;
    if ports.disks.mounts().await?.iter().any(|mount| mount.number == disk.number) {
        return Ok(Some("a filesystem that is mounted".into()));
    }
    let (unmarked, ours) = (History::default(), format_of(node, member, spec, &claimed.id));
    let (probe, root) = examine(ports, &claimed.id, &disk, &unmarked, &ours).await?;
    Ok(match (contents::verdict(&probe, root.as_deref(), &unmarked, &ours), root) {
        (Verdict::Format, _) => None,
        (Verdict::Mount(_), Some(names)) if names.iter().all(|name| name == "lost+found") => None,
        (Verdict::Mount(_), Some(names)) => Some(format!("etcd-manager's or protokube's data: {}", text::list(names))),
        (Verdict::Mount(_), None) => Some("a filesystem that the agent made for this member".into()),
        (Verdict::Emptied(what) | Verdict::Foreign(what), _) => Some(what),
    })
}

impl Seen {
    fn changes(&self) -> Result<Vec<Act>, Finding> {
        let (id, disk, path) = (&self.id, &self.found.disk, paths::mount_point(&self.id));
        let mount = |filesystem| Act::Mount { volume: id.clone(), disk: disk.clone(), filesystem };
        let marks = [
            (!self.history.used_by_store).then(|| Act::MarkInStore(id.clone())),
            (!self.history.used_by_tag).then(|| Act::MarkByTag(id.clone())),
            (!self.remembered).then(|| Act::Remember(id.clone())),
        ];
        let marks = marks.into_iter().flatten();
        let (probe, root) = match &self.state {
            DiskState::Unmounted { probe, root } => (probe, root.as_deref()),
            DiskState::Mounted { read_only: false } => return Ok(marks.collect()),
            DiskState::Mounted { read_only: true } => {
                return Err(Finding::new(Code::FilesystemDamaged, format!("{path} is read-only")).with("device", disk));
            }
            DiskState::Covered { device_is_gone: true, .. } => return Ok(vec![Act::Unmount(path)]),
            DiskState::Covered { by, .. } => {
                return Err(Finding::new(
                    Code::MountInTheWay,
                    format!("{} is mounted at {path}, not {disk}", by.source),
                ));
            }
        };
        match contents::verdict(probe, root, &self.history, &self.format) {
            Verdict::Mount(filesystem) => Ok(marks.chain([mount(filesystem)]).collect()),
            Verdict::Format => {
                let announce = (!self.history.announced).then(|| Act::Announce(id.clone()));
                let format = Act::Format {
                    volume: id.clone(),
                    disk: disk.clone(),
                    seen: probe.clone().into(),
                    format: self.format.clone(),
                };
                Ok(announce.into_iter().chain([format]).chain(marks).chain([mount(self.format.filesystem)]).collect())
            }
            Verdict::Emptied(why) => {
                Err(Finding::new(Code::VolumeEmptied, format!("{id} shows no filesystem, though {why}"))
                    .with("device", disk))
            }
            Verdict::Foreign(what) => {
                Err(Finding::new(Code::VolumeUnexpectedContents, format!("{id} holds {what}")).with("device", disk))
            }
        }
    }
}

impl Phase for VolumesPhase {
    const ID: PhaseId = PhaseId::Volumes;
    const PACE: Pace = Pace::REMOTE;
    type In = Input;
    type Seen = Vec<Seen>;
    type Act = Act;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, (node, slot): &Input) -> Result<Vec<Seen>, Finding> {
        let known = state::load::<KnownUsed>(ports, &node.instance.id).await?.unwrap_or_default();
        let described = match slot.volumes.iter().all(|(_, volume)| known.used.contains(&volume.id)) {
            true => Vec::new(),
            false => ports.ec2.volumes(&node.instance.region, &[marks::cluster_tag(&node.cluster)]).await?,
        };
        let (disks, mounts) = (ports.disks.list().await?, ports.disks.mounts().await?);
        let mut seen = Vec::new();
        for (spec, claimed) in &slot.volumes {
            let id = &claimed.id;
            let found = find(ports, &disks, claimed).await?;
            let (disk, remembered) = (&found.disk, known.used.contains(id));
            let history = match remembered {
                true => History { used_by_tag: true, used_by_store: true, ..History::default() },
                false => history(ports, node, claimed, disk, &described).await?,
            };
            let format = format_of(node, &slot.member, spec, id);
            let state = match mounts.iter().rfind(|mount| mount.path == paths::mount_point(id)) {
                Some(mount) if mount.number == disk.number => DiskState::Mounted { read_only: mount.read_only },
                Some(mount) => {
                    let vanished =
                        mount.source.starts_with("/dev/") && ports.disks.follow(&mount.source).await?.is_none();
                    let replaced = disks.iter().any(|it| it.to_string() == mount.source && it.number != mount.number);
                    DiskState::Covered { by: mount.clone(), device_is_gone: vanished || replaced }
                }
                None => {
                    let (probe, root) = examine(ports, id, disk, &history, &format).await?;
                    DiskState::Unmounted { probe, root }
                }
            };
            seen.push(Seen { id: id.clone(), found, format, history, remembered, state });
        }
        Ok(seen)
    }

    /// If any volume of the slot is refused, none is touched.
    fn decide(_: &Input, seen: &Vec<Seen>) -> Next<Act, ()> {
        match seen.iter().map(Seen::changes).collect::<Result<Vec<_>, _>>() {
            Err(finding) => Next::Refuse(finding),
            Ok(changes) if changes.iter().all(Vec::is_empty) => {
                let mount = |it: &Seen| format!("{} (found by {})", it.found.disk, it.found.by);
                Next::Ready((), format!("mounted {}", text::list(seen.iter().map(mount))))
            }
            Ok(changes) => Next::Do(changes.into_iter().flatten().collect()),
        }
    }

    async fn apply(&mut self, ports: &Ports, (node, slot): &Input, act: &Act) -> Result<(), Finding> {
        let tag = async |volume, key, value: &str| ports.ec2.tag(&node.instance.region, volume, key, value).await;
        match act {
            Act::Announce(volume) => Ok(tag(volume, marks::PLANNED_TAG, &marks::planned_value(volume)).await?),
            Act::Format { disk, seen, format, .. } => Ok(ports.disks.format(disk, seen, format).await?),
            Act::MarkInStore(volume) => {
                let mark =
                    serde_json::json!({ "format": 1, "used": true, "cluster": node.cluster, "member": slot.member });
                node.store.put(ports, &marks::used_key(volume), format!("{mark}\n").as_bytes()).await
            }
            Act::MarkByTag(volume) => Ok(tag(volume, marks::USED_TAG, marks::USED_VALUE).await?),
            Act::Remember(volume) => {
                let mut known = state::load::<KnownUsed>(ports, &node.instance.id).await?.unwrap_or_default();
                known.used.insert(volume.clone());
                state::save(ports, &node.instance.id, &known).await
            }
            Act::Mount { volume, disk, filesystem } => {
                self.damage.take_if(|(damaged, _, since)| damaged != volume || since.elapsed() > RECHECK_DAMAGE);
                if let Some((_, finding, _)) = &self.damage {
                    return Err(finding.clone());
                }
                if let Checked::Damaged(words) = ports.disks.check(disk, *filesystem).await? {
                    let summary = format!("the filesystem on {volume} ({disk}) needs repair");
                    let finding = Finding::new(Code::FilesystemDamaged, summary).with("checker", words);
                    self.damage = Some((volume.clone(), finding.clone(), Instant::now()));
                    return Err(finding);
                }
                Ok(ports.disks.mount(disk, *filesystem, &paths::mount_point(volume)).await?)
            }
            Act::Unmount(path) => slot::unmount(ports, node, path).await,
        }
    }
}
