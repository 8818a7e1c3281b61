//! Disks that are hard to find, disks that must be formatted, and disks that must not be.
//!
//! The guest has role `etcd`, its unit is enabled in the image, and its user data is gzipped TOML.

use super::{Suite, agent_pid, ensure_eq, heals, policies};
use crate::harness::process::{Run, eventually};
use crate::lab::Lab;
use crate::lab::guest::{Guest, Launch, PATIENCE, Wiring, disks};
use agent_model::finding::Code;
use agent_model::marks;
use agent_ports::names::VolumeId;
use agent_ports::paths;
use agent_sim::example;
use anyhow::{Context, Result, ensure};
use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::FileExt;

pub const SUITE: Suite = Suite {
    name: "volumes",
    by_default: true,
    boot,
    scenarios: &[
        ("noise-that-looks-like-atari", atari_noise),
        ("data-is-never-formatted", data_is_refused),
        ("read-errors-are-not-blank", read_errors),
        ("format-cut-short", format_cut_short),
        ("late-by-id-link", late_link),
        ("stale-by-id-link", stale_link),
        ("xen-device-name", xen_name),
        ("no-nvme-driver", no_driver),
        ("busy-ext4-is-enlarged", |lab, guest| enlarged(lab, guest, "ext4")),
        ("xfs-on-request", xfs),
        ("busy-xfs-is-enlarged", |lab, guest| enlarged(lab, guest, "xfs")),
        ("etcd-policy-is-judged", |lab, guest| policies::of_a_member(lab, guest)),
    ],
};

const XEN_RULE: &str = r#"KERNEL=="vd?", SYMLINK+="$attr{serial}""#;
const AMAZON_LINK: &str = "/dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_";

fn boot(lab: &Lab) -> Result<Guest> {
    let mut cloud = lab.cloud.lock();
    cloud.edit_config("[dns]\nzone = \"demo.example.com\"", "");
    cloud.edit_config(example::EVENTS, "[groups.etcd]\nrole = \"etcd\"");
    drop(cloud);
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    gzip.write_all(example::boot_config("etcd").as_bytes())?;
    let guest = Guest::launch(
        lab,
        Launch {
            user_data: Some(gzip.finish()?),
            unit_enabled: true,
            ..Launch::default()
        },
    )?;
    guest.converges()?;
    Ok(guest)
}

/// Member a's volume, replaced by a new one while the agent is stopped.
struct Trial<'a> {
    lab: &'a Lab<'a>,
    guest: &'a Guest,
    volume: VolumeId,
    file: std::path::PathBuf,
}

impl<'a> Trial<'a> {
    fn new(lab: &'a Lab, guest: &'a Guest) -> Result<Self> {
        guest.sh("systemctl stop bootstrap-agent; for path in /mnt/master-*; do umount -q $path || true; done")?;
        let mut cloud = lab.cloud.lock();
        let old = cloud.volume_of("main", 'a');
        cloud.ec2.delete(&old);
        let volume = cloud.create_volume("main", 'a', 'a');
        drop(cloud);
        eventually(PATIENCE, "the unplug", || guest.sh("[ $(lsblk -dn | wc -l) = 1 ]"))?;
        std::fs::remove_file(disks::file(&lab.place.directory, &old)?)?;
        Ok(Self {
            file: disks::file(&lab.place.directory, &volume)?,
            lab,
            guest,
            volume,
        })
    }

    /// Runs a tool on the volume's file, which `DISK` stands for.
    fn tool(&self, words: &str, input: &str) -> Result<String> {
        self.lab
            .place
            .tool(&words.replace("DISK", &format!("/run/disks/{}.img", self.volume)))
            .text_from(input)
    }

    fn overwrite(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        Ok(OpenOptions::new()
            .write(true)
            .open(&self.file)?
            .write_all_at(bytes, offset)?)
    }

    /// As an operator would, behind the agent's back.
    fn attach(&self, volume: &VolumeId) -> Result<()> {
        self.lab
            .cloud
            .lock()
            .attach(volume, &self.guest.id, "/dev/sdf")
            .map_err(|error| anyhow::anyhow!(error.message))
    }

    fn start(&self) -> Result<()> {
        self.guest.sh("systemctl start bootstrap-agent").map(drop)
    }

    /// Waits until the volume is mounted, found in this way, and checks that it is this very volume.
    fn is_mounted(&self, found_by: &str, filesystem: &str) -> Result<()> {
        let says = |status: &agent_model::status::Status| {
            status
                .phases
                .iter()
                .any(|phase| phase.name == "volumes" && phase.detail.contains(found_by))
        };
        self.guest.until(found_by, |status| status.ready && says(status))?;
        let path = paths::mount_point(&self.volume);
        ensure_eq!(
            self.guest.sh(&format!(
                "touch {path}/written; sync; findmnt --task 1 -no FSTYPE {path}"
            ))?,
            filesystem
        );
        ensure_eq!(
            self.tool("blkid -p -o value -s UUID DISK", "")?,
            marks::uuid(&self.volume).to_string()
        );
        Ok(())
    }

    fn is_refused(&self, code: Code, evidence: &str) -> Result<()> {
        let before = disks::checksum(&self.file)?;
        self.start()?;
        self.guest.names(code, &[&self.volume, evidence])?;
        self.guest
            .sh(&format!("sync; not grep {} /proc/1/mountinfo", self.volume))?;
        ensure_eq!(disks::checksum(&self.file)?, before);
        ensure_eq!(self.lab.cloud.lock().ec2.volume(&self.volume).tags.len(), 2);
        Ok(())
    }
}

fn atari_noise(lab: &Lab, guest: &mut Guest) -> Result<()> {
    let trial = Trial::new(lab, guest)?;
    // A disk size, one active partition with a plausible name, start and length, and no list of bad sectors.
    let sectors = u32::try_from(disks::SIZE / 512)?.to_be_bytes();
    trial.overwrite(
        0x1c2,
        &[
            &sectors[..],
            b"\x01LNX",
            &2_u32.to_be_bytes(),
            &1000_u32.to_be_bytes(),
            &[0; 46],
        ]
        .concat(),
    )?;
    ensure_eq!(trial.tool("blkid -p -o value -s PTTYPE DISK", "")?, "atari");
    trial.start()?;
    trial.is_mounted("sysfs", "ext4")
}

fn data_is_refused(lab: &Lab, guest: &mut Guest) -> Result<()> {
    let others_label = marks::label("other.example.com", "main", "a");
    type Fill<'a> = &'a dyn Fn(&Trial) -> Result<String>;
    let cases: [(&str, Fill); 5] = [
        ("the remains of ext4", &|trial| {
            trial
                .tool("mkfs.ext4 -qF -E nodiscard DISK", "")
                .and(trial.overwrite(0, &[0; 4096]).map(|()| String::new()))
        }),
        ("a gpt partition table", &|trial| {
            trial.tool("sfdisk -q DISK", "label: gpt\n,\n")
        }),
        ("crypto_LUKS", &|trial| {
            trial.tool(
                "cryptsetup -q --disable-locks luksFormat --pbkdf pbkdf2 --pbkdf-force-iterations 1000 DISK -",
                "key",
            )
        }),
        ("another cluster's", &|trial| {
            trial.tool(&format!("mkfs.ext4 -qF -L {others_label} DISK"), "")
        }),
        ("lost+found, member", &|trial| {
            trial
                .tool("mkfs.ext4 -qF DISK", "")
                .and_then(|_| trial.tool("debugfs -w -f - DISK", "mkdir member\n"))
        }),
    ];
    for (evidence, fill) in cases {
        let trial = Trial::new(lab, guest)?;
        fill(&trial)?;
        trial
            .is_refused(Code::VolumeUnexpectedContents, evidence)
            .context(evidence)?;
    }
    Ok(())
}

fn read_errors(lab: &Lab, guest: &mut Guest) -> Result<()> {
    let trial = Trial::new(lab, guest)?;
    let label = marks::label(example::CLUSTER, "main", "a");
    trial.tool(
        &format!("mkfs.ext4 -qF -L {label} -U {} DISK", marks::uuid(&trial.volume)),
        "",
    )?;
    trial.tool("debugfs -w -f - DISK", "mkdir precious\n")?;
    guest.hotplug.wire(&trial.volume, Wiring::Failing);
    trial.is_refused(Code::DiskUnreadable, "error")?;
    let pid = agent_pid(guest)?;
    guest.hotplug.wire(&trial.volume, Wiring::Nvme);
    trial.is_mounted("sysfs", "ext4")?;
    ensure_eq!(agent_pid(guest)?, pid);
    guest
        .sh(&format!("test -d {}/precious", paths::mount_point(&trial.volume)))
        .map(drop)
}

/// What mke2fs leaves when it is stopped before its last write.
fn format_cut_short(lab: &Lab, guest: &mut Guest) -> Result<()> {
    let trial = Trial::new(lab, guest)?;
    trial.tool(&format!("mkfs.ext4 -qF -U {} DISK", marks::uuid(&trial.volume)), "")?;
    trial.overwrite(0, &[0; 4096])?;
    lab.cloud
        .lock()
        .ec2
        .volume(&trial.volume)
        .tags
        .insert(marks::PLANNED_TAG.into(), marks::planned_value(&trial.volume));
    trial.start()?;
    trial.is_mounted("sysfs", "ext4")
}

/// Runs `scenario` with a udev rule in place.
fn with_rule(guest: &Guest, rule: &str, scenario: impl FnOnce() -> Result<()>) -> Result<()> {
    guest.sh(&format!(
        "echo '{rule}' > /etc/udev/rules.d/70-lab.rules; udevadm control --reload"
    ))?;
    scenario()?;
    guest
        .sh("rm /etc/udev/rules.d/70-lab.rules; udevadm control --reload")
        .map(drop)
}

fn amazon_rule() -> String {
    format!(
        r#"KERNEL=="nvme*n1", ENV{{ID_SERIAL_SHORT}}=="?*", SYMLINK+="{}$env{{ID_SERIAL_SHORT}}""#,
        &AMAZON_LINK["/dev/".len()..]
    )
}

fn late_link(lab: &Lab, guest: &mut Guest) -> Result<()> {
    let trial = Trial::new(lab, guest)?;
    with_rule(guest, &amazon_rule(), || {
        guest.sh("udevadm control --stop-exec-queue")?;
        trial.start()?;
        trial.is_mounted("its serial in sysfs", "ext4")?;
        guest.sh("udevadm control --start-exec-queue")?;
        trial.is_mounted("its by-id link", "ext4")
    })
}

/// With udev stalled, our disk is unplugged and another takes its kernel name. Our link now leads to that one.
fn stale_link(lab: &Lab, guest: &mut Guest) -> Result<()> {
    let trial = Trial::new(lab, guest)?;
    let link = format!("{AMAZON_LINK}{}", trial.volume.serial());
    let stranger = lab.cloud.lock().ec2.create("us-west-2a", Default::default());
    with_rule(guest, &amazon_rule(), || {
        trial.attach(&trial.volume)?;
        eventually(PATIENCE, "the link", || {
            guest.sh(&format!(
                "test -e {link}; udevadm settle; udevadm control --stop-exec-queue"
            ))
        })?;
        lab.cloud.lock().ec2.release(&trial.volume);
        eventually(PATIENCE, "the unplug", || {
            guest.sh(&format!(
                "test -L {link}; not test -e {link}; not test -e /sys/class/nvme/nvme1"
            ))
        })?;
        trial.attach(&stranger)?;
        let leads_to_stranger = format!(
            "grep {} /sys/block/$(basename $(readlink -f {link}))/device/serial",
            stranger.serial()
        );
        eventually(PATIENCE, "the link to lead astray", || guest.sh(&leads_to_stranger))?;
        let file = disks::file(&lab.place.directory, &stranger)?;
        let before = disks::checksum(&file)?;

        trial.start()?;
        trial.is_mounted("its serial in sysfs", "ext4")?;
        guest.sh(&leads_to_stranger)?;
        ensure!(disks::checksum(&file)? == before, "the other disk was written to");
        lab.cloud.lock().ec2.delete(&stranger);
        guest.sh("udevadm control --start-exec-queue").map(drop)
    })
}

fn xen_name(lab: &Lab, guest: &mut Guest) -> Result<()> {
    let trial = Trial::new(lab, guest)?;
    guest.hotplug.wire(&trial.volume, Wiring::Xen);
    with_rule(guest, XEN_RULE, || {
        trial.start()?;
        trial.is_mounted("its Xen name", "ext4")
    })
}

/// The driver is built into this kernel, so it is unbound from the volume's controller instead.
fn no_driver(lab: &Lab, guest: &mut Guest) -> Result<()> {
    const DRIVER: &str = "/sys/bus/pci/drivers/nvme";
    let trial = Trial::new(lab, guest)?;
    trial.attach(&trial.volume)?;
    let find = format!(
        "cat $(dirname $(grep -l {} /sys/class/nvme/*/serial))/address",
        trial.volume.serial()
    );
    let address = eventually(PATIENCE, "the controller", || guest.sh(&find))?;
    guest.sh(&format!("echo {address} > {DRIVER}/unbind"))?;
    trial.start()?;
    let lacks = format!("the image lacks: an NVMe driver for the controller at {address}");
    guest.names(
        Code::DeviceMissing,
        &["EC2 says: attached", "the kernel shows: nvme0n1 (vol0root)", &lacks],
    )?;
    guest.sh(&format!("echo {address} > {DRIVER}/bind"))?;
    trial.is_mounted("sysfs", "ext4")
}

/// On a disk that is wired as for Xen, since QEMU cannot enlarge an NVMe disk.
fn enlarged(lab: &Lab, guest: &mut Guest, filesystem: &str) -> Result<()> {
    let trial = Trial::new(lab, guest)?;
    let table = format!("[etcd.main]\nfilesystem = {filesystem:?}");
    let config = lab.cloud.lock().stored("cluster.toml").context("no config")?;
    lab.cloud.lock().store(
        "cluster.toml",
        config
            .replace("filesystem = \"xfs\"\n", "")
            .replace("[etcd.main]", &table),
    );
    guest.sh("rm /var/lib/bootstrap-agent/config.json")?;
    guest.hotplug.wire(&trial.volume, Wiring::Xen);
    with_rule(guest, XEN_RULE, || {
        trial.start()?;
        trial.is_mounted("its Xen name", filesystem)?;
        let path = paths::mount_point(&trial.volume);
        let mount = guest.sh(&format!(
            "cd {path}; fallocate -l $(( $(df --output=avail -k . | tail -1) - 9000 ))K filler; findmnt -no ID .
             systemd-run --quiet --unit busy -p StandardOutput=append:{path}/log sh -c 'while sleep 1; do date; done'
             systemctl restart bootstrap-agent"
        ))?;
        heals(guest, Code::VolumeNearlyFull, &[&path], || {
            guest.enlarge(&trial.volume, 3 * disks::SIZE)
        })?;
        let after = format!(
            "systemctl -q is-active busy; systemctl stop busy; fallocate -l 400M {path}/more; findmnt -no ID {path}"
        );
        ensure_eq!(guest.sh(&after)?, mount);
        Ok(())
    })?;
    lab.cloud.lock().store("cluster.toml", config);
    Ok(())
}

fn xfs(lab: &Lab, guest: &mut Guest) -> Result<()> {
    let trial = Trial::new(lab, guest)?;
    lab.cloud
        .lock()
        .edit_config("[etcd.main]", "[etcd.main]\nfilesystem = \"xfs\"");
    guest.sh("rm /var/lib/bootstrap-agent/config.json")?;
    trial.start()?;
    trial.is_mounted("sysfs", "xfs")
}
