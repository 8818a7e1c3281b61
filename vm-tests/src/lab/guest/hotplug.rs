//! Makes a guest's disks follow the cloud's attachments, over QEMU's monitor.

use super::disks;
use super::monitor::Monitor;
use crate::cloud::aws::SharedCloud;
use crate::harness::process::eventually;
use crate::lab::Lab;
use agent_ports::names::VolumeId;
use anyhow::{Context, Result};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

pub const PORTS: usize = 4;

/// How a volume reaches the guest.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Wiring {
    /// As on Nitro: a controller of its own, whose serial is the volume's id.
    #[default]
    Nvme,
    /// The same, with every read failing.
    Failing,
    /// A disk with no NVMe serial, as on Xen. QEMU has no Xen disks, so its device name is in a virtio attribute.
    Xen,
}

#[derive(Default)]
pub struct Hotplug(Arc<Mutex<BTreeMap<VolumeId, Wiring>>>);

impl Hotplug {
    pub fn start(lab: &Lab, instance: &str, monitor: Monitor) -> Self {
        let wirings = Arc::default();
        let mut worker = Worker {
            monitor,
            cloud: lab.cloud.clone(),
            instance: instance.into(),
            directory: lab.place.directory.clone(),
            wirings: Arc::clone(&wirings),
            ports: Default::default(),
        };
        std::thread::spawn(move || {
            while Arc::strong_count(&worker.wirings) > 1 {
                match worker.reconcile() {
                    Ok(()) => std::thread::sleep(Duration::from_millis(200)),
                    Err(error) if error.is::<std::io::Error>() => return,
                    Err(error) => return eprintln!("hot-plug stopped: {error:#}"),
                }
            }
        });
        Self(wirings)
    }

    /// A disk that is plugged in already is unplugged and plugged in again.
    pub fn wire(&self, volume: &VolumeId, wiring: Wiring) {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(volume.clone(), wiring);
    }
}

struct Worker {
    monitor: Monitor,
    cloud: SharedCloud,
    instance: String,
    directory: PathBuf,
    wirings: Arc<Mutex<BTreeMap<VolumeId, Wiring>>>,
    ports: [Option<(VolumeId, Wiring, String)>; PORTS],
}

impl Worker {
    fn reconcile(&mut self) -> Result<()> {
        let wirings = self.wirings.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let attached = self.cloud.lock().ec2.plugged(&self.instance);
        let wanted = attached.into_iter().map(|(volume, device)| {
            (
                volume.clone(),
                wirings.get(&volume).copied().unwrap_or_default(),
                device,
            )
        });
        let wanted: Vec<_> = wanted.collect();
        for port in 0..PORTS {
            if self.ports[port].take_if(|plugged| !wanted.contains(plugged)).is_some() {
                self.monitor
                    .execute("device_del", json!({ "id": format!("device{port}") }))?;
                self.insist("blockdev-del", json!({ "node-name": format!("disk{port}") }))?;
            }
        }
        for plug in wanted {
            if !self.ports.iter().flatten().any(|plugged| *plugged == plug) {
                let port = self
                    .ports
                    .iter()
                    .position(Option::is_none)
                    .context("no free PCIe port")?;
                self.plug(port, &plug)?;
                self.ports[port] = Some(plug);
            }
        }
        Ok(())
    }

    /// Repeats a command until it works, or QEMU has ended.
    fn insist(&mut self, command: &str, arguments: Value) -> Result<()> {
        eventually(120, command, || {
            match self.monitor.execute(command, arguments.clone()) {
                Err(error) if !error.is::<std::io::Error>() => Err(error),
                outcome => Ok(outcome.map(drop)),
            }
        })?
    }

    fn plug(&mut self, port: usize, (volume, wiring, device): &(VolumeId, Wiring, String)) -> Result<()> {
        let mut file = json!({ "driver": "file", "filename": disks::file(&self.directory, volume)? });
        if *wiring == Wiring::Failing {
            file = json!({ "driver": "blkdebug", "image": file, "inject-error": [{ "event": "read_aio", "iotype": "read", "errno": 5 }] });
        }
        // The guest that had it last may not have let go of the file yet.
        self.insist(
            "blockdev-add",
            json!({ "driver": "raw", "node-name": format!("disk{port}"), "file": file }),
        )?;
        let (driver, serial) = match wiring {
            Wiring::Nvme | Wiring::Failing => ("nvme", volume.serial()),
            Wiring::Xen => ("virtio-blk-pci", device.trim_start_matches("/dev/").into()),
        };
        let (id, bus, drive) = (format!("device{port}"), format!("port{port}"), format!("disk{port}"));
        self.monitor
            .execute(
                "device_add",
                json!({ "driver": driver, "id": id, "bus": bus, "drive": drive, "serial": serial }),
            )
            .map(drop)
    }
}
