//! The directory of one run, and the programs that run in it.

use super::process::command;
use super::setup::{Cache, Debian};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

pub const KUBECONFIG: &str = "super-admin.conf";

/// Where a lab's files and programs are.
pub struct Place<'a> {
    pub cache: &'a Cache,
    pub directory: PathBuf,
}

impl Place<'_> {
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    pub fn kubectl(&self, words: &str) -> Command {
        let mut kubectl = command(
            self.cache.kubernetes("kubectl"),
            &format!("--kubeconfig {KUBECONFIG} --cache-dir kubectl {words}"),
        );
        kubectl.current_dir(&self.directory);
        kubectl
    }

    /// A program of the guests' Debian tree, run on the host. It sees the lab's directory as `/run`.
    pub fn tool(&self, words: &str) -> Command {
        let mut tool = Command::new("chroot");
        tool.arg(self.cache.rootfs(Debian::Trixie))
            .args(words.split_whitespace());
        tool
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        remove_disks(&self.directory);
    }
}

/// They are large, and a run's logs are all that is worth keeping.
pub fn remove_disks(directory: &Path) {
    for name in ["disks", "etcd"] {
        fs::remove_dir_all(directory.join(name)).ok();
    }
}
