//! Disks as the kernel shows them, and what is on them.

use super::Machine;
use agent_ports::names::VolumeId;
use agent_ports::{Disk, Probe};
use std::collections::BTreeMap;

/// The contents of a volume. They go wherever the volume goes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Platter {
    pub probe: Probe,
    /// What others have left at its top.
    pub root: Vec<String>,
    pub files: super::files::Tree,
    /// Formatting it would lose something.
    pub precious: bool,
    pub unreadable: bool,
    pub damaged: bool,
    pub formats: u32,
    /// In bytes: what the volume has gained, what its filesystem has, and what is in that.
    pub enlarged_by: u64,
    pub grown_by: u64,
    pub used: u64,
}

impl Platter {
    pub const SIZE: u64 = 20 << 30;
}

impl Machine {
    /// Follows EC2's attachments. As in Linux, a new NVMe disk takes the lowest free name.
    /// Returns whether anything changed.
    pub(crate) fn plug(&mut self, mut attached: BTreeMap<VolumeId, String>) -> bool {
        attached.extend(
            self.instance_store
                .iter()
                .chain(&self.array)
                .map(|id| (id.clone(), String::new())),
        );
        let before = (self.disks.len(), self.devices_seen);
        self.disks.retain(|volume, _| attached.contains_key(volume));
        for (volume, device) in &attached {
            if self.disks.contains_key(volume) || !(self.xen || self.nvme_driver) {
                continue;
            }
            let is_free = |name: &String| self.disks.values().all(|disk| disk.name != *name);
            let (name, serial) = match self.xen {
                true => (device.replace("/dev/sd", "xvd").replace("/dev/", ""), None),
                false => (
                    (1..).map(|n| format!("nvme{n}n1")).find(is_free).unwrap(),
                    Some(volume.serial()),
                ),
            };
            self.devices_seen += 1;
            self.disks.insert(
                volume.clone(),
                Disk {
                    name,
                    number: format!("259:{}", self.devices_seen),
                    serial,
                },
            );
        }
        before != (self.disks.len(), self.devices_seen)
    }

    pub(crate) fn follow(&self, path: &str) -> Option<String> {
        let name = self
            .links
            .get(path)
            .map(String::as_str)
            .or(path.strip_prefix("/dev/"))?;
        self.disks.values().any(|disk| disk.name == name).then(|| name.into())
    }

    /// The volume behind an opened disk, if the disk is still the one that the caller saw.
    pub(crate) fn open(&self, disk: &Disk) -> Result<VolumeId, String> {
        let volume = self.disks.iter().find(|(_, current)| *current == disk);
        volume
            .map(|(volume, _)| volume.clone())
            .ok_or(format!("{disk} is now another disk"))
    }

    pub(crate) fn is_in_use(&self, volume: &VolumeId) -> bool {
        let in_pod = self
            .pods
            .values()
            .filter_map(|pod| pod.etcd.as_ref())
            .any(|etcd| etcd.data.contains(&**volume));
        in_pod || self.is_mounted(volume) || self.used_by_containers.contains(volume)
    }

    pub fn is_mounted(&self, volume: &VolumeId) -> bool {
        self.disks
            .get(volume)
            .is_some_and(|disk| self.mounts.iter().any(|mount| mount.number == disk.number))
    }
}
