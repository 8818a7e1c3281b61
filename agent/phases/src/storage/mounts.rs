//! Disks that come with the instance, and that the config names by their device.
//!
//! The role may not ask EC2 about them, so what marks one as used is a record on this machine. That record also finds
//! the disk again, since NVMe names change between boots. No slot is claimed until these are mounted, so that a name
//! cannot lead to a volume that the agent has just attached for etcd.

use super::claim;
use super::volumes::contents::{self, History, Verdict};
use crate::shared::filesystem::Checker;
use agent_clients::state;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::finding::{Code, Finding};
use agent_model::plan::{Device, DeviceMount, NodePlan};
use agent_model::{marks, text};
use agent_ports::{Disk, Filesystem, Format, Ports, Probe};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, fmt, sync::Arc};

#[derive(Default)]
pub struct MountsPhase {
    checker: Checker,
}

/// By path, the disk that has been mounted there.
#[derive(Default, Serialize, Deserialize)]
struct Used(BTreeMap<String, String>);

impl state::Record for Used {
    const FILE: &str = "mounts.json";
    const IF_DAMAGED: &str = "Replace the instance. The file is the only record of which disks hold data, and without it one that has lost its filesystem would be formatted.";
}

#[derive(Clone)]
pub enum Change {
    Format(Disk, Box<Probe>, Format),
    Remember(Disk, String),
    Mount(Disk, DeviceMount),
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Format(disk, _, format) => write!(f, "format {disk} as {}", format.filesystem.name()),
            Self::Remember(disk, path) => write!(f, "record that {disk} is used for {path}"),
            Self::Mount(disk, mount) => write!(f, "check {disk} and mount it at {}", mount.path),
        }
    }
}

/// A Xen disk has no serial, and keeps its name.
fn identity(disk: &Disk) -> &str {
    disk.serial.as_deref().unwrap_or(&disk.name)
}

/// Each mount with its one disk.
async fn resolve(
    ports: &Ports,
    node: &NodePlan,
    used: &Used,
    local: &[Disk],
) -> Result<Vec<(Disk, DeviceMount)>, Finding> {
    let (mut disks, mut found) = (ports.disks.list().await?, Vec::new());
    let etcds = claim::held(ports, &node.instance.id).await?;
    disks.retain(|disk| etcds.iter().all(|(_, held)| held != disk));
    for mount in &node.storage.device_mounts {
        let Device::Named(device) = &mount.device else {
            let at = |number| DeviceMount {
                path: format!("{}/{number}", mount.path),
                ..mount.clone()
            };
            found.extend(local.iter().zip(1..).map(|(disk, number)| (disk.clone(), at(number))));
            continue;
        };
        let (name, known) = (ports.disks.follow(device).await?, used.0.get(&mount.path));
        let is_anothers = |disk: &Disk| used.0.values().any(|it| it == identity(disk));
        let named = || {
            disks
                .iter()
                .find(|disk| Some(&disk.name) == name.as_ref() && !is_anothers(disk))
        };
        let disk = disks
            .iter()
            .find(|disk| known.is_some_and(|it| it == identity(disk)))
            .or_else(named);
        let missing = || {
            Finding::new(
                Code::DeviceMissing,
                format!("{device}, for {}, is no disk that may be used", mount.path),
            )
            .with("the kernel shows", text::list(&disks))
            .fixed_by("Correct the device in `volumeMounts`. On Nitro, a name such as /dev/xvdd needs a udev rule.")
        };
        found.push((disk.ok_or_else(missing)?.clone(), mount.clone()));
    }
    Ok(found)
}

async fn changes_to_mount(
    ports: &Ports,
    node: &NodePlan,
    disk: &Disk,
    mount: &DeviceMount,
    is_used: bool,
) -> Result<Vec<Change>, Finding> {
    let unreadable =
        |fault| Finding::new(Code::DiskUnreadable, format!("{disk} cannot be examined")).with_fault(&fault);
    let format = Format {
        filesystem: mount.filesystem,
        uuid: marks::uuid(identity(disk)),
        label: marks::DATA_LABEL.into(),
    };
    let history = History {
        used_by_store: is_used,
        announced: true,
        ..History::default()
    };
    let probe = ports.disks.probe(disk).await.map_err(unreadable)?;
    // etcd-manager's filesystems have no label, so where there is etcd only an empty one is taken for a data disk.
    let may_be_etcds = node.etcd.slots().is_some() && contents::needs_listing(&probe, &history, &format);
    let names = if may_be_etcds {
        ports.disks.root_entries(disk).await.map_err(unreadable)?
    } else {
        Vec::new()
    };
    let verdict = match names.iter().find(|name| *name != "lost+found") {
        Some(name) => Verdict::Foreign(format!("{name}, and may be etcd's")),
        None => contents::verdict(&probe, Some(&[]), &history, &format),
    };
    let mount_as = |filesystem: Filesystem| {
        Change::Mount(
            disk.clone(),
            DeviceMount {
                filesystem,
                ..mount.clone()
            },
        )
    };
    match verdict {
        Verdict::Format => Ok(vec![
            Change::Format(disk.clone(), probe.into(), format),
            mount_as(mount.filesystem),
        ]),
        Verdict::Mount(filesystem) => Ok(vec![mount_as(filesystem)]),
        Verdict::Emptied(why) => Err(Finding::new(
            Code::VolumeEmptied,
            format!("{disk} shows no filesystem, though {why}"),
        )
        .fixed_by("Replace the instance.")),
        Verdict::Foreign(what) => Err(
            Finding::new(Code::VolumeUnexpectedContents, format!("{disk} holds {what}"))
                .fixed_by(format!("Check that this is the disk that is meant for {}.", mount.path)),
        ),
    }
}

impl NodePhase for MountsPhase {
    type Reads = ();

    fn is_needed(node: &NodePlan) -> bool {
        !node.storage.device_mounts.is_empty()
    }

    fn input(node: Arc<NodePlan>, (): Self::Reads) -> Option<Self::In> {
        Some(node)
    }
}

impl Phase for MountsPhase {
    const INFO: Info = Info::new("mounts", Pace::LOCAL).watches_disks();
    type In = Arc<NodePlan>;
    type Seen = (Vec<Change>, Vec<String>);
    type Change = Change;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, node: &Arc<NodePlan>) -> Result<Self::Seen, Finding> {
        let used = state::load::<Used>(ports, &node.instance.id).await?.unwrap_or_default();
        let local: Vec<Disk> = ports
            .disks
            .instance_store()
            .await?
            .into_iter()
            .map(|(disk, _)| disk)
            .collect();
        let (mounts, mut changes, mut done) = (ports.disks.mounts().await?, Vec::new(), Vec::new());
        for (disk, mount) in resolve(ports, node, &used, &local).await? {
            let is_known = used.0.get(&mount.path).is_some_and(|it| it == identity(&disk));
            let remember = (!is_known).then(|| Change::Remember(disk.clone(), mount.path.clone()));
            match mounts.iter().rfind(|it| it.path == mount.path) {
                Some(it) if it.number == disk.number => changes.extend(remember),
                // Instance store may come up in another order.
                Some(it) if local.contains(&disk) && local.iter().any(|other| other.number == it.number) => {}
                Some(it) => {
                    let summary = format!("{} is mounted at {}, not {disk}", it.source, it.path);
                    return Err(Finding::new(Code::MountInTheWay, summary));
                }
                None => {
                    // Instance store is blank again after each stop.
                    let mut owed =
                        changes_to_mount(ports, node, &disk, &mount, is_known && !local.contains(&disk)).await?;
                    let mounting = owed.pop();
                    changes.extend(owed.into_iter().chain(remember).chain(mounting));
                }
            }
            done.push(format!("{disk} at {}", mount.path));
        }
        Ok((changes, done))
    }

    fn decide(_: &Arc<NodePlan>, (changes, done): &Self::Seen) -> Next<Change, ()> {
        if changes.is_empty() {
            Next::Ready((), text::list(done))
        } else {
            Next::Do(changes.clone())
        }
    }

    async fn apply(&mut self, ports: &Ports, node: &Arc<NodePlan>, change: &Change) -> Result<(), Finding> {
        match change {
            Change::Format(disk, seen, format) => Ok(ports.disks.format(disk, seen, format).await?),
            Change::Remember(disk, path) => {
                let mut used = state::load::<Used>(ports, &node.instance.id).await?.unwrap_or_default();
                used.0.insert(path.clone(), identity(disk).into());
                state::save(ports, &node.instance.id, &used).await
            }
            Change::Mount(disk, mount) => {
                self.checker
                    .require_sound(ports, disk, mount.filesystem, &disk.to_string())
                    .await?;
                Ok(ports
                    .disks
                    .mount_with(disk, mount.filesystem, &mount.path, &mount.options)
                    .await?)
            }
        }
    }

    fn preview(_: &Arc<NodePlan>, _: &Self::Seen) -> Option<()> {
        Some(())
    }
}

#[test]
fn released_state_opens_whole() {
    crate::stored_fixtures::assert_open_whole::<Used>();
}
