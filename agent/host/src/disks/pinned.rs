//! An open disk whose identity was checked after it was opened.

use super::sysfs;
use crate::{command, names_in};
use agent_ports::superblock::{self, BLOCK};
use agent_ports::{Checked, Disk, Filesystem, Format, Probe, Signature};
use nix::libc::{O_DIRECT, O_EXCL};
use nix::mount::MsFlags;
use nix::sys::stat::{major, minor};
use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

/// A volume may move to an older distribution, so it gets the features of e2fsprogs 1.46 and no newer default.
const EXT4_FEATURES: &str = "none,has_journal,ext_attr,resize_inode,dir_index,filetype,extent,64bit,flex_bg,sparse_super,large_file,huge_file,dir_nlink,extra_isize,metadata_csum";
/// The same for XFS: what Linux 5.15 mounts.
const XFS_FEATURES: &str = "/usr/share/xfsprogs/mkfs/lts_5.15.conf";

/// While a disk is open the kernel gives neither its name nor its number to another, even if it is unplugged.
/// So for as long as this exists, `path` leads to the disk that was checked or to nothing.
pub struct Pinned {
    pub(super) file: File,
    pub(super) path: String,
    sysfs: PathBuf,
}

impl Pinned {
    pub fn open(disk: &Disk) -> io::Result<Self> {
        let path = disk.to_string();
        // Past the page cache, so that a read error is seen and a stale page is not.
        let file = OpenOptions::new().read(true).custom_flags(O_DIRECT).open(&path)?;
        let number = file.metadata()?.rdev();
        let sysfs = PathBuf::from(format!("/sys/dev/block/{}:{}", major(number), minor(number)));
        match sysfs::disk(&sysfs) {
            Some(opened) if opened == *disk => Ok(Self { file, path, sysfs }),
            opened => {
                let found = opened.and_then(|opened| opened.serial).unwrap_or_else(|| "none".into());
                Err(io::Error::other(format!(
                    "{path} is now another disk, whose serial is {found}"
                )))
            }
        }
    }

    pub fn is_in_use(&self) -> io::Result<bool> {
        match OpenOptions::new().read(true).custom_flags(O_EXCL).open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => Ok(true),
            other => other.map(|_| false),
        }
    }

    pub fn probe(&self) -> io::Result<Probe> {
        if self.is_in_use()? {
            return Err(io::Error::other("something has it mounted or open exclusively"));
        }
        let mut probe = examine(&self.file, &self.path)?;
        probe.holders = names_in(self.sysfs.join("holders"))?;
        probe.partitions = names_in(&self.sysfs)?;
        probe
            .partitions
            .retain(|name| self.sysfs.join(name).join("partition").exists());
        Ok(probe)
    }

    pub fn root_entries(&self) -> io::Result<Vec<String>> {
        root_entries(&self.path)
    }

    pub fn format(&self, seen: &Probe, format: &Format) -> io::Result<()> {
        // udev, and tools that follow its convention, keep off a disk that is locked.
        self.file.lock()?;
        self.require_unchanged(seen)?;
        mkfs(&self.path, format)
    }

    pub fn require_unchanged(&self, seen: &Probe) -> io::Result<()> {
        if self.probe()? == *seen {
            Ok(())
        } else {
            Err(io::Error::other(
                "its contents changed after they were examined, so nothing was written",
            ))
        }
    }

    pub fn check(&self, filesystem: Filesystem) -> io::Result<Checked> {
        if filesystem == Filesystem::Xfs {
            return Ok(Checked::Sound); // XFS replays its log and checks itself when it is mounted.
        }
        e2fsck(&self.path)
    }

    pub fn mount_with(&self, filesystem: Filesystem, path: &str, options: &str) -> io::Result<()> {
        require_hosts_mounts()?;
        fs::create_dir_all(path)?;
        let mut mount = command::new("mount")?;
        mount.args([
            "-t",
            filesystem.name(),
            "-o",
            &format!("defaults,{options}"),
            "--",
            &self.path,
            path,
        ]);
        command::stdout(mount.output()?).map(drop)
    }

    pub fn mount(&self, filesystem: Filesystem, path: &str) -> io::Result<()> {
        require_hosts_mounts()?;
        DirBuilder::new().recursive(true).mode(0o750).create(path)?;
        let flags = MsFlags::MS_NOATIME | MsFlags::MS_NODEV | MsFlags::MS_NOSUID;
        // By default ext4 goes on writing after it has found itself damaged.
        let options = (filesystem == Filesystem::Ext4).then_some("errors=remount-ro");
        nix::mount::mount(Some(&*self.path), path, Some(filesystem.name()), flags, options)?;
        // AWS's advice: by default a 30-second stall of EBS turns the filesystem read-only. Xen has no such setting.
        fs::write(self.sysfs.join("queue/io_timeout"), u32::MAX.to_string()).ok();
        Ok(())
    }
}

/// Its exit code is a sum: 1 and 2 for repairs, 4 for errors that are left, and 8 if it could not check at all.
fn e2fsck(path: &str) -> io::Result<Checked> {
    let output = command::new("e2fsck")?.args(["-p", path]).output()?;
    match output.status.code() {
        Some(0..=3) => Ok(Checked::Sound),
        Some(4..=7) => Ok(Checked::Damaged(command::last_words(&output))),
        _ => Err(io::Error::other(command::last_words(&output))),
    }
}

fn require_hosts_mounts() -> io::Result<()> {
    if fs::read_link("/proc/self/ns/mnt")? != fs::read_link("/proc/1/ns/mnt")? {
        let why = "the host would not see it, since the agent has a mount namespace of its own; \
                   remove PrivateTmp=, ProtectSystem= and their like from its unit";
        return Err(io::Error::other(why));
    }
    Ok(())
}

fn examine(mut file: &File, path: &str) -> io::Result<Probe> {
    let mut probe = Probe::default();
    let size = file.seek(SeekFrom::End(0))?;
    if size < BLOCK {
        return Err(io::Error::other("it has no size yet"));
    }
    let mut storage = Vec::new();
    for (offset, length) in superblock::sites(size) {
        // Direct I/O needs an aligned buffer.
        storage.resize((length + BLOCK) as usize, 0);
        let start = storage.as_ptr().align_offset(BLOCK as usize);
        let bytes = &mut storage[start..start + length as usize];
        file.read_exact_at(bytes, offset)
            .map_err(|error| io::Error::other(format!("at byte {offset}: {error}")))?;
        probe.unfinished |= offset == 0 && superblock::is_unfinished(bytes);
        probe.remains.extend(superblock::recognise(bytes));
    }
    probe.remains.dedup();

    let output = command::new("blkid")?
        .args(["--probe", "--output", "export", path])
        .output()?;
    match output.status.code() {
        Some(0) => {}
        // blkid also says "nothing found" when it could not look, but then it complains.
        Some(2) if output.stderr.is_empty() => {}
        Some(8) => probe.conflicting = true,
        _ => return Err(io::Error::other(format!("blkid: {}", command::last_words(&output)))),
    }
    let text = String::from_utf8_lossy(&output.stdout);
    let fields: BTreeMap<&str, &str> = text.lines().filter_map(|line| line.split_once('=')).collect();
    let field = |name| fields.get(name).map(|value| value.to_string());
    probe.partition_table = field("PTTYPE");
    let uuid = field("UUID").and_then(|uuid| uuid.parse().ok());
    probe.signature = field("TYPE").map(|kind| Signature {
        kind,
        uuid,
        label: field("LABEL"),
    });
    Ok(probe)
}

fn root_entries(path: &str) -> io::Result<Vec<String>> {
    let output = command::new("debugfs")?.args(["-R", "ls -p /", path]).output()?;
    let text = String::from_utf8_lossy(&output.stdout);
    // Each line is /inode/mode/uid/gid/name/size/, and a deleted entry has inode 0.
    let names: Vec<&str> = text
        .lines()
        .filter(|line| !line.starts_with("/0/"))
        .filter_map(|line| line.split('/').nth(5))
        .collect();
    // debugfs exits with 0 whatever happens.
    if !names.contains(&".") {
        return Err(io::Error::other(format!("debugfs: {}", command::last_words(&output))));
    }
    Ok(names
        .into_iter()
        .filter(|name| !matches!(*name, "" | "." | ".."))
        .map(String::from)
        .collect())
}

/// mkfs is forced, since its own guard is weaker than the proof that came before, and trips over noise.
fn mkfs(
    path: &str,
    Format {
        filesystem,
        uuid,
        label,
    }: &Format,
) -> io::Result<()> {
    let mut command = command::new(&format!("mkfs.{}", filesystem.name()))?;
    match filesystem {
        Filesystem::Ext4 => command.args(["-F", "-m0", "-O", EXT4_FEATURES, "-U", &uuid.to_string()]),
        Filesystem::Xfs => command.args(["-f", "-m", &format!("uuid={uuid}")]),
    };
    if *filesystem == Filesystem::Xfs && mkfs_takes_xfs_features(path)? {
        command.args(["-c", &format!("options={XFS_FEATURES}")]);
    }
    command::stdout(command.args(["-q", "-L", label, path]).output()?).map(drop)
}

/// An old xfsprogs lacks the file, and xfsprogs 6.1 (Debian 12) rejects its own copy. Both can do without it, since
/// Linux 5.15 mounts their defaults.
fn mkfs_takes_xfs_features(path: &str) -> io::Result<bool> {
    if !fs::exists(XFS_FEATURES)? {
        return Ok(false);
    }
    // With -N, nothing is written.
    let dry_run = command::new("mkfs.xfs")?
        .args(["-N", "-f", "-c", &format!("options={XFS_FEATURES}"), path])
        .output()?;
    let blames_the_file = String::from_utf8_lossy(&dry_run.stderr).contains(XFS_FEATURES);
    Ok(dry_run.status.success() || !blames_the_file)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;

    /// `None` if this machine lacks e2fsprogs.
    fn ext4_image() -> Option<tempfile::NamedTempFile> {
        if command::find("debugfs").is_none() {
            writeln!(io::stderr(), "skipped: this needs e2fsprogs").unwrap();
            return None;
        }
        let image = tempfile::NamedTempFile::new().unwrap();
        image.as_file().set_len(1 << 30).unwrap();
        let format = Format {
            filesystem: Filesystem::Ext4,
            uuid: uuid::Uuid::from_u128(7),
            label: "test".into(),
        };
        mkfs(image.path().to_str().unwrap(), &format).unwrap();
        Some(image)
    }

    fn debugfs(path: &str, request: &str) -> String {
        command::stdout(
            command::new("debugfs")
                .unwrap()
                .args(["-w", "-R", request, path])
                .output()
                .unwrap(),
        )
        .unwrap()
    }

    #[test]
    fn ext4_gets_no_feature_that_e2fsprogs_1_46_lacks_or_leaves_off() {
        let Some(image) = ext4_image() else { return };
        assert_eq!(
            debugfs(image.path().to_str().unwrap(), "feature").trim(),
            "Filesystem features: has_journal ext_attr resize_inode dir_index filetype extent 64bit flex_bg sparse_super large_file huge_file dir_nlink extra_isize metadata_csum"
        );
    }

    #[test]
    fn a_feature_that_the_checker_does_not_know_is_not_damage() {
        let Some(image) = ext4_image() else { return };
        let path = image.path().to_str().unwrap();
        assert_eq!(e2fsck(path).unwrap(), Checked::Sound);
        debugfs(path, "feature FEATURE_C30");
        assert!(e2fsck(path).unwrap_err().to_string().contains("FEATURE_C30"));
    }

    /// The real mkfs and blkid, on a sparse file.
    #[test]
    fn a_filesystem_is_still_seen_with_its_start_wiped() {
        for filesystem in [Filesystem::Ext4, Filesystem::Xfs] {
            let mkfs_name = format!("mkfs.{}", filesystem.name());
            if ["blkid", "debugfs", &mkfs_name]
                .iter()
                .any(|program| command::find(program).is_none())
            {
                // Not `eprintln!`, which the test harness would hide.
                writeln!(io::stderr(), "skipped: this needs blkid, debugfs and {mkfs_name}").unwrap();
                continue;
            }
            let image = tempfile::NamedTempFile::new().unwrap();
            let file = image.as_file();
            let path = image.path().to_str().unwrap();
            file.set_len(1 << 30).unwrap();
            assert_eq!(examine(file, path).unwrap(), Probe::default());
            assert!(root_entries(path).is_err());

            let format = Format {
                filesystem,
                uuid: uuid::Uuid::from_u128(7),
                label: "ba1-01234567".into(),
            };
            mkfs(path, &format).unwrap();
            let made = Signature {
                kind: filesystem.name().into(),
                uuid: Some(format.uuid),
                label: Some(format.label),
            };
            let probe = examine(file, path).unwrap();
            assert_eq!((probe.signature.as_ref(), probe.unfinished), (Some(&made), false));
            match filesystem {
                Filesystem::Ext4 => assert_eq!(root_entries(path).unwrap(), ["lost+found"]),
                Filesystem::Xfs => {
                    file.write_all_at(&[1], 126).unwrap();
                    assert!(examine(file, path).unwrap().unfinished);
                }
            }

            file.write_all_at(&vec![0; 8 << 20], 0).unwrap();
            let probe = examine(file, path).unwrap();
            assert_eq!(
                (probe.signature, probe.remains),
                (None, vec![Signature { label: None, ..made }])
            );
        }
    }
}
