//! A guest's hardware, and the QEMU process that is its power supply.

use super::hotplug::{self, Hotplug};
use super::monitor::Monitor;
use crate::harness::addresses::{BRIDGE, MTU};
use crate::harness::process::{Daemon, Run, command, eventually};
use crate::harness::setup::Debian;
use crate::harness::setup::image::ROOT_UUID;
use crate::lab::Lab;
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use std::path::{Path, PathBuf};

/// For the hot-plug thread, and for everything else.
const MONITORS: [u16; 2] = [4400, 4500];
const CHEAP_TO_EMULATE: &str = "init=/usr/local/sbin/lab-init mitigations=off no_timer_check init_on_alloc=0 \
    transparent_hugepage=never audit=0 nowatchdog norandmaps preempt=none psi=0 cryptomgr.notests \
    randomize_kstack_offset=off hardened_usercopy=off cgroup.memory=nokmem,nosocket";

pub struct Machine {
    pub number: u16,
    pub debian: Debian,
    pub id: String,
    pub mac: String,
    /// More arguments for the kernel.
    pub kernel: String,
    /// Its root disk honours flushes, and is no NVMe disk, since QEMU cannot save the state of one.
    pub can_be_saved: bool,
    pub cpus: u8,
}

impl Machine {
    fn file(&self, lab: &Lab, ending: &str) -> PathBuf {
        lab.place.path(&format!("disks/{}.{ending}", self.id))
    }

    fn new_root_disk(&self, lab: &Lab, format: &str, base: &Path) -> Result<()> {
        let mut create = command("qemu-img", &format!("create -q -f qcow2 -F {format} -b"));
        create.arg(base).arg(self.file(lab, "qcow2")).text().map(drop)
    }

    pub fn build(&self, lab: &Lab, disk_of: Option<&str>, image: Option<&Path>) -> Result<()> {
        let tap = format!("tap{}", self.number);
        command("ip", "-batch -").text_from(&format!(
            "tuntap add {tap} mode tap\nlink set {tap} master {BRIDGE} mtu {MTU} up\n"
        ))?;
        if self.can_be_saved {
            let kernel = std::fs::read_link(lab.place.cache.rootfs(self.debian).join("vmlinuz"))?
                .display()
                .to_string();
            let release = kernel.split_once("vmlinuz-").unwrap_or_default().1;
            let options = "--auto-modules=no --microcode=no --include-modules=virtio_blk";
            lab.place
                .tool(&format!("mktirfs {options} -o /run/disks/{}.initrd {release}", self.id))
                .text()?;
        }
        match disk_of {
            Some(other) => self.new_root_disk(lab, "qcow2", &lab.place.path(&format!("disks/{other}.qcow2"))),
            None => self.new_root_disk(lab, "raw", image.unwrap_or(&lab.place.cache.image(self.debian))),
        }
    }

    pub fn power_on(&self, lab: &Lab, more_options: &str) -> Result<(Daemon, Hotplug)> {
        let (
            Self {
                number,
                id,
                mac,
                kernel,
                cpus,
                ..
            },
            place,
        ) = (self, &lab.place);
        // cloud-init takes a machine for EC2 if its UUID begins with "ec2".
        let uuid = format!("ec2a1b2c-0000-4000-8000-{number:012x}");
        // An older model has none of the string and vector instructions that are slow to emulate.
        let processors = if place.cache.kvm {
            "kvm -cpu host"
        } else {
            "tcg -cpu Westmere"
        };
        let port = |port| format!(" -device pcie-root-port,id=port{port},chassis={}", port + 1);
        let ports: String = (0..hotplug::PORTS).map(port).collect();
        let monitors = MONITORS
            .map(|first| format!("-qmp tcp:127.0.0.1:{},server=on,wait=off", first + number))
            .join(" ");
        let (root, initrd) = if self.can_be_saved {
            ("cache=writeback -device virtio-blk-pci", self.file(lab, "initrd"))
        } else {
            (
                "cache=unsafe -device nvme",
                place.cache.rootfs(self.debian).join("initrd.img"),
            )
        };
        let options = format!(
            "-nodefaults -display none -M q35 -accel {processors} -smp {cpus} -m 3072 -uuid {uuid} \
             -drive if=none,id=root,file=disks/{id}.qcow2,{root},drive=root,serial=vol0root{ports} \
             -netdev tap,id=net,ifname=tap{number},script=no,downscript=no -device virtio-net-pci,netdev=net,mac={mac},host_mtu={MTU},romfile= \
             -device virtio-rng-pci -serial file:{id}.console {monitors} {more_options}"
        );
        let security_modules = if self.debian == Debian::Stock {
            ""
        } else {
            "lsm=capability"
        };
        let arguments = format!(
            "root=UUID={ROOT_UUID} rw console=ttyS0 quiet {CHEAP_TO_EMULATE} {security_modules} \
             systemd.wants=lab-status.socket systemd.wants=lab-shell.service {kernel}"
        );
        let mut qemu = command("qemu-system-x86_64", &options);
        qemu.args([
            "-smbios",
            &format!("type=1,manufacturer=Amazon EC2,serial={uuid}"),
            "-append",
            &arguments,
        ]);
        // The emulator looks up translated code all the time, in tables that are on its heap.
        qemu.env("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1");
        qemu.arg("-kernel")
            .arg(place.cache.rootfs(self.debian).join("vmlinuz"))
            .arg("-initrd")
            .arg(initrd);
        let qemu = qemu
            .current_dir(&place.directory)
            .daemon(&place.path(&format!("{id}.qemu.log")))?;
        Ok((qemu, Hotplug::start(lab, id, Monitor::connect(MONITORS[0] + number)?)))
    }

    /// QEMU tells the guest of this only for a disk that is wired as for Xen.
    pub fn resize(&self, volume: &str, bytes: u64) -> Result<()> {
        let mut monitor = Monitor::connect(MONITORS[1] + self.number)?;
        let nodes = monitor.execute("query-named-block-nodes", json!({ "flat": true }))?;
        let is_the_volume =
            |node: &&Value| node["drv"] == "raw" && node["file"].as_str().is_some_and(|file| file.contains(volume));
        let node = nodes
            .as_array()
            .into_iter()
            .flatten()
            .find(is_the_volume)
            .context("the guest has no such disk")?;
        monitor
            .execute("block_resize", json!({ "node-name": node["node-name"], "size": bytes }))
            .map(drop)
    }

    pub fn press_power_button(&self) -> Result<()> {
        Monitor::connect(MONITORS[1] + self.number)?
            .execute("system_powerdown", json!({}))
            .map(drop)
    }

    /// A second network interface, on a network of its own where only QEMU's DHCP server answers.
    pub fn plug_interface(&self, mac: &str) -> Result<()> {
        let mut monitor = Monitor::connect(MONITORS[1] + self.number)?;
        monitor.execute(
            "netdev_add",
            json!({ "type": "user", "id": "second", "restrict": true }),
        )?;
        let bus = format!("port{}", hotplug::PORTS - 1);
        let device = json!({ "driver": "virtio-net-pci", "netdev": "second", "bus": bus, "mac": mac, "romfile": "" });
        monitor.execute("device_add", device).map(drop)
    }

    /// Keeps its memory and its root disk. It does not run afterwards.
    pub fn save(&self, lab: &Lab) -> Result<()> {
        let mut monitor = Monitor::connect(MONITORS[1] + self.number)?;
        monitor.execute("migrate-set-parameters", json!({ "max-bandwidth": 1_u64 << 34 }))?;
        monitor.execute("migrate", json!({ "uri": format!("file:disks/{}.memory", self.id) }))?;
        eventually(300, "the snapshot", || {
            let progress = monitor.execute("query-migrate", json!({}))?;
            ensure!(progress["status"] == "completed", "{progress}");
            Ok(())
        })?;
        Ok(std::fs::rename(self.file(lab, "qcow2"), self.file(lab, "saved.qcow2"))?)
    }

    pub fn restore(&self, lab: &Lab) -> Result<(Daemon, Hotplug)> {
        self.new_root_disk(lab, "qcow2", &self.file(lab, "saved.qcow2"))?;
        self.power_on(lab, &format!("-incoming file:disks/{}.memory", self.id))
    }
}
