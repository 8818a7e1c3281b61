//! The files behind volumes.

use crate::harness::process::{Run, command};
use anyhow::Result;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

/// mkfs.xfs refuses less than 300 MiB.
pub const SIZE: u64 = 320 << 20;

/// A volume's file under a lab's directory. A new one is full of random bytes, as an encrypted EBS volume is.
pub fn file(directory: &Path, volume: &str) -> Result<PathBuf> {
    let path = directory.join(format!("disks/{volume}.img"));
    if !path.exists() {
        let mut file = File::create(&path)?;
        std::io::copy(&mut File::open("/dev/urandom")?.take(SIZE), &mut file)?;
        file.set_modified(UNIX_EPOCH)?;
    }
    Ok(path)
}

pub fn is_written(file: &Path) -> Result<bool> {
    Ok(file.metadata()?.modified()? != UNIX_EPOCH)
}

pub fn checksum(file: &Path) -> Result<String> {
    command("sha256sum", "").arg(file).text()
}
