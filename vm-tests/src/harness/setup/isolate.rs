//! Moving the lab into namespaces of its own. When its first process ends, the kernel ends all the others
//! and removes their network and mounts, so nothing outlives a run, however that run ends.

use super::Cache;
use crate::harness::process::as_root;
use std::process::Command;

/// This program again, as root, for one of the tasks. Only the image build needs the host's network.
pub fn command(cache: &Cache, task: &str) -> Command {
    let network = if task == "image" { "" } else { "--net" };
    let mut command = as_root(
        "setpriv",
        &format!("--pdeathsig KILL unshare --pid --fork --kill-child --mount-proc {network}"),
    );
    command
        .arg(&cache.lab_program)
        .arg("--cache")
        .arg(&cache.root)
        .args(cache.kvm.then_some("--kvm"))
        .args(cache.release.then_some("--release"))
        .args(["inside", task]);
    command
}
