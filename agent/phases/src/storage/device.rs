//! From a volume to the disk that the kernel shows for it.

use agent_ports::names::VolumeId;
use agent_ports::{Disk, PortResult, Ports};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocatedDisk {
    pub disk: Disk,
    /// How it was found, in words.
    pub by: &'static str,
}

/// `attached_as` is the device name of a finished attachment to this instance, if there is one.
pub async fn find(
    ports: &Ports,
    disks: &[Disk],
    volume: &VolumeId,
    attached_as: Option<&str>,
) -> PortResult<Option<LocatedDisk>> {
    let serial = volume.serial();
    let has_serial = |disk: &&Disk| disk.serial.as_ref() == Some(&serial);
    let at = async |path: &str| -> PortResult<Option<&Disk>> {
        Ok(ports
            .disks
            .follow(path)
            .await?
            .and_then(|name| disks.iter().find(|disk| disk.name == name)))
    };
    let found = |disk: &Disk, by| Ok(Some(LocatedDisk { disk: disk.clone(), by }));

    // The link may be missing, late, or left over from an earlier disk. Only the serial counts.
    let linked = at(&format!("/dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_{serial}")).await?;
    if let Some(disk) = linked.filter(has_serial) {
        return found(disk, "its by-id link");
    }
    if let Some(disk) = disks.iter().find(has_serial) {
        return found(disk, "its serial in sysfs");
    }
    let Some(letters) = attached_as.and_then(letters) else {
        return Ok(None);
    };
    for prefix in ["xvd", "sd"] {
        if let Some(disk) = at(&format!("/dev/{prefix}{letters}"))
            .await?
            .filter(|disk| disk.serial.is_none())
        {
            return found(disk, "its Xen name");
        }
    }
    Ok(None)
}

/// `f` for both `/dev/sdf` and `/dev/xvdf`, which name the same place.
pub fn letters(device: &str) -> Option<&str> {
    let name = device.trim_start_matches("/dev/");
    let letters = name.strip_prefix("xvd").or_else(|| name.strip_prefix("sd"))?;
    letters.bytes().all(|byte| byte.is_ascii_lowercase()).then_some(letters)
}
