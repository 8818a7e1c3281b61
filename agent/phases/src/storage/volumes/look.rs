//! Finding out a volume's history, its disk, and what is on that. Nothing here changes anything.

use super::Target;
use super::contents::{self, History, Verdict};
use crate::storage::claim::Claimed;
use crate::storage::device::{self, LocatedDisk};
use agent_model::finding::{Code, Finding};
use agent_model::plan::{NodePlan, VolumeSpec};
use agent_model::{marks, text};
use agent_ports::fault::Fault;
use agent_ports::names::{Label, VolumeId};
use agent_ports::{Disk, Mount, Ports, Probe, Volume};

fn unreadable(volume: &VolumeId, disk: &Disk, fault: &Fault) -> Finding {
    Finding::new(Code::DiskUnreadable, format!("{volume} ({disk}) cannot be examined")).with_fault(fault)
}

/// Any source that cannot be read is an error here, and so can never pass for "not used".
pub(super) async fn history(
    ports: &Ports,
    node: &NodePlan,
    target: &Target,
    disk: &Disk,
    volumes: &[Volume],
) -> Result<History, Finding> {
    let id = &target.id;
    let unconfirmed = |what: &str| Finding::new(Code::VolumeStuck, format!("EC2 does not yet confirm {what} {id}"));
    let volume = volumes
        .iter()
        .find(|volume| volume.id == *id)
        .ok_or_else(|| unconfirmed("the tags of"))?;
    let attachment = volume
        .attachment_to(&node.instance.id)
        .filter(|attachment| attachment.state == "attached");
    if disk.serial.is_none() && attachment.map(|attachment| &attachment.device) != target.device.as_ref() {
        return Err(unconfirmed("the device name of"));
    }
    let used_by_tag = volume.tags.contains_key(marks::USED_TAG);
    Ok(History {
        used_by_tag,
        // The store is marked first, so the tag vouches for both.
        used_by_store: used_by_tag || target.is_marked_in_store(ports, node).await?,
        has_planned_uuid: target.has_planned_uuid(ports, volume).await?,
        snapshot: volume.snapshot.clone(),
    })
}

pub(super) async fn find(
    ports: &Ports,
    disks: &[Disk],
    Target { id, device, .. }: &Target,
) -> Result<LocatedDisk, Finding> {
    let gone = || {
        Finding::new(
            Code::DeviceMissing,
            format!("the kernel no longer shows a disk for {id}"),
        )
    };
    device::find(ports, disks, id, device.as_deref())
        .await?
        .ok_or_else(gone)
}

/// Probes a disk, and lists its root directory if only that can tell whose it is.
pub(super) async fn examine(
    ports: &Ports,
    target: &Target,
    disk: &Disk,
    history: &History,
) -> Result<(Probe, Option<Vec<String>>), Finding> {
    let id = &target.id;
    let probe = ports
        .disks
        .probe(disk)
        .await
        .map_err(|fault| unreadable(id, disk, &fault))?;
    if target.member.is_none() {
        // A data volume may come with anybody's files, so none of them counts against it.
        return Ok((probe, Some(Vec::new())));
    }
    if !contents::needs_listing(&probe, history, &target.format) {
        return Ok((probe, None));
    }
    let root = ports.disks.root_entries(disk).await;
    let root = root.map_err(|fault| unreadable(id, disk, &fault))?;
    Ok((probe, Some(root)))
}

/// Whether the disk behind a mount has vanished, or has left its name to another disk.
pub(super) async fn device_is_gone(ports: &Ports, mount: &Mount, disks: &[Disk]) -> Result<bool, Finding> {
    let vanished = mount.source.starts_with("/dev/") && ports.disks.follow(&mount.source).await?.is_none();
    let replaced = disks
        .iter()
        .any(|disk| disk.to_string() == mount.source && disk.number != mount.number);
    Ok(vanished || replaced)
}

/// What is on a disk, whatever its marks say. `None` only on proof that it is empty.
pub async fn holdings(
    ports: &Ports,
    node: &NodePlan,
    member: &Label,
    spec: &VolumeSpec,
    claimed: &Claimed,
) -> Result<Option<String>, Finding> {
    let target = Target::of_member(node, member, spec, claimed);
    let disk = find(ports, &ports.disks.list().await?, &target).await?.disk;
    let mounts = ports.disks.mounts().await?;
    if mounts.iter().any(|mount| mount.number == disk.number) {
        return Ok(Some("a filesystem that is mounted".into()));
    }
    let unmarked = History::default();
    let (probe, root) = examine(ports, &target, &disk, &unmarked).await?;
    let verdict = contents::verdict(&probe, root.as_deref(), &unmarked, &target.format);
    Ok(match (verdict, root) {
        (Verdict::Format, _) => None,
        (Verdict::Mount(_), Some(names)) if names.iter().all(|name| name == "lost+found") => None,
        (Verdict::Mount(_), Some(names)) => Some(format!("etcd-manager's or protokube's data: {}", text::list(names))),
        (Verdict::Mount(_), None) => Some("a filesystem that the agent made for this member".into()),
        (Verdict::Emptied(what) | Verdict::Foreign(what), _) => Some(what),
    })
}

/// What EC2 says of the targets' volumes.
pub(super) async fn describe(ports: &Ports, node: &NodePlan, targets: &[Target]) -> Result<Vec<Volume>, Finding> {
    let region = &node.instance.region;
    if targets.iter().all(|target| target.member.is_some()) {
        return Ok(ports.ec2.volumes(region, &[marks::cluster_tag(&node.cluster)]).await?);
    }
    let mut volumes = Vec::new();
    for target in targets {
        volumes.extend(ports.ec2.volume(region, &target.id).await?);
    }
    Ok(volumes)
}
