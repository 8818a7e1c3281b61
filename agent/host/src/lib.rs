//! The Linux machine behind core's ports: files, disks, the kernel, systemd and the network.

pub mod answers;
mod command;
mod disks;
mod downloads;
mod etcd_snapshot;
mod events;
mod files;
mod kernel;
mod metadata;
mod network;
mod packages;
mod programs;
mod systemd;

pub use disks::LinuxDisks;
pub use downloads::LinuxDownloads;
pub use events::DiskEvents;
pub use files::LinuxFiles;
pub use kernel::LinuxHost;
pub use metadata::Imds;
pub use network::{LinuxNetwork, is_ipv6_only};
pub use systemd::SystemBus;

use agent_ports::PortResult;
use agent_ports::fault::Fault;
use std::io;

/// Runs blocking work off the engine's thread. The work goes on even if its caller stops waiting.
async fn blocking<T: Send + 'static>(
    call: &str,
    target: impl std::fmt::Display,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> PortResult<T> {
    let result = tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|error| Err(io::Error::other(error)));
    result.map_err(|error| {
        let mut fault = Fault::local(call, target, &error);
        if error.raw_os_error() == Some(nix::errno::Errno::EUCLEAN as i32) {
            fault.code = agent_ports::DAMAGED_FILESYSTEM.into();
        }
        fault
    })
}

/// Turns "no such file" into `None`, and no other error.
fn if_exists<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// The names in a directory, sorted. A missing directory has none.
fn names_in(directory: impl AsRef<std::path::Path>) -> io::Result<Vec<String>> {
    let entries = if_exists(std::fs::read_dir(directory))?.into_iter().flatten();
    let mut names = entries
        .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
        .collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}
