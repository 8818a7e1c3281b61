//! The files behind volumes.

use crate::process::{Run, command};
use anyhow::Result;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

/// mkfs.xfs refuses less than 300 MiB.
pub const SIZE: u64 = 320 << 20;

/// A volume's file under a lab's directory. A new one is full of random bytes, as an encrypted EBS volume is.
pub fn file(directory: &Path, volume: &str) -> Result<PathBuf> {
    let path = directory.join(format!("disks/{volume}.img"));
    if !path.exists() {
        std::io::copy(&mut File::open("/dev/urandom")?.take(SIZE), &mut File::create(&path)?)?;
    }
    Ok(path)
}

pub fn checksum(file: &Path) -> Result<String> {
    command("sha256sum", "").arg(file).text()
}
