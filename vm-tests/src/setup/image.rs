//! The guests' root disk: Debian 13, Kubernetes, the agent's .deb, and the lab's few settings.

use super::{Cache, containers, digest, project};
use crate::process::{Run, command, progress};
use anyhow::Result;
use std::fs;
use std::path::Path;

pub const ROOT_UUID: &str = "1ab1ab00-0000-4000-8000-000000000001";

/// Does `work` unless it was last done for the same `inputs`.
fn unless_current(stamp: &Path, inputs: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    if fs::read_to_string(stamp).ok().as_deref() != Some(inputs) {
        fs::remove_file(stamp).ok();
        work()?;
        fs::write(stamp, inputs)?;
    }
    Ok(())
}

pub fn build(cache: &Cache, deb: &Path, mirror: &str) -> Result<()> {
    let (root, recipe, overlay) =
        (cache.rootfs(), project("vm-tests/image/build-rootfs"), project("vm-tests/image/overlay"));
    unless_current(&cache.root.join("rootfs.stamp"), &digest(&[&recipe])?, || {
        progress("Building the Debian 13 tree (a few minutes, once)");
        command("rm", "-rf --one-file-system").arg(&root).text()?;
        command(&recipe, "").arg(&root).arg(mirror).text().map(drop)
    })?;
    let programs = ["kubelet", "kubeadm"].map(|program| cache.kubernetes(program));
    let trim = project("vm-tests/image/trim-rootfs");
    let inputs = digest(&[
        &trim,
        &cache.root.join("rootfs.stamp"),
        &overlay,
        deb,
        &programs[0],
        &project("vm-tests/src/setup/image.rs"),
        &project("vm-tests/src/setup/containers.rs"),
    ])?;
    unless_current(&cache.root.join("guest.stamp"), &inputs, || {
        progress("Installing the agent's package in the guest image");
        fs::copy(deb, root.join("tmp/agent.deb"))?;
        command("chroot", "").arg(&root).args("dpkg --force-confnew -i /tmp/agent.deb".split(' ')).text()?;
        fs::remove_file(root.join("tmp/agent.deb"))?;
        command("install", "-t").arg(root.join("usr/bin")).args(&programs).text()?;
        let in_pods = ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy"]
            .map(|it| cache.kubernetes(it));
        command("install", "-Ct").arg(root.join("usr/local/bin")).args(in_pods).arg(cache.coredns()).text()?;
        command("cp", "-rT").arg(&overlay).arg(&root).text()?;
        command(&trim, "").arg(&root).text()?;
        fs::write(root.join(&containers::ARCHIVE[1..]), containers::archive()?)?;
        fs::remove_file(cache.image()).ok();
        command("mke2fs", &format!("-q -t ext4 -O ^metadata_csum -U {ROOT_UUID} -d"))
            .arg(&root)
            .arg(cache.image())
            .arg("12G")
            .text()
            .map(drop)
    })
}
