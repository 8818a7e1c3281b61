//! The guests' root disk: Debian, Kubernetes, the agent's .deb, and the lab's few settings.

use super::{Cache, Debian, containers, digest, project};
use crate::harness::process::{Run, command, progress};
use anyhow::Result;
use std::fs;
use std::path::{Path, PathBuf};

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

/// It changes whenever the image does.
pub fn stamp(cache: &Cache, debian: Debian) -> PathBuf {
    cache.image(debian).with_extension("img.stamp")
}

pub fn build_other_platforms(cache: &Cache, deb: &Path, mirror: &str) -> Result<()> {
    let (recipe, directory) = (project("vm-tests/image/fetch-containerd-2"), cache.containerd_2());
    unless_current(&directory.with_extension("stamp"), &digest(&[&recipe])?, || {
        progress("Getting containerd 2");
        command(&recipe, "")
            .args([&cache.rootfs(Debian::Trixie), &directory])
            .arg(mirror)
            .text()
            .map(drop)
    })?;
    build(cache, Debian::Bookworm, deb, mirror)
}

pub fn build(cache: &Cache, debian: Debian, deb: &Path, mirror: &str) -> Result<()> {
    let (root, recipe, overlay) = (
        cache.rootfs(debian),
        project("vm-tests/image/build-rootfs"),
        project("vm-tests/image/overlay"),
    );
    unless_current(&root.with_extension("stamp"), &digest(&[&recipe])?, || {
        progress(format!(
            "Building the tree of Debian {} (a few minutes, once)",
            debian.suite()
        ));
        command("rm", "-rf --one-file-system").arg(&root).text()?;
        command(&recipe, "")
            .arg(&root)
            .args([mirror, debian.suite()])
            .text()
            .map(drop)
    })?;
    let programs = ["kubelet", "kubeadm"].map(|program| cache.kubernetes(program));
    let trim = project("vm-tests/image/trim-rootfs");
    let inputs = digest(&[
        &trim,
        &root.with_extension("stamp"),
        &overlay,
        deb,
        &programs[0],
        &project("vm-tests/src/harness/setup/image.rs"),
        &project("vm-tests/src/harness/setup/containers.rs"),
    ])?;
    unless_current(&stamp(cache, debian), &inputs, || {
        progress("Installing the agent's package in the guest image");
        fs::copy(deb, root.join("tmp/agent.deb"))?;
        command("chroot", "")
            .arg(&root)
            .args("dpkg --force-confnew -i /tmp/agent.deb".split(' '))
            .text()?;
        fs::remove_file(root.join("tmp/agent.deb"))?;
        command("install", "-t")
            .arg(root.join("usr/bin"))
            .args(&programs)
            .text()?;
        let in_pods = [
            "kube-apiserver",
            "kube-controller-manager",
            "kube-scheduler",
            "kube-proxy",
        ]
        .map(|it| cache.kubernetes(it));
        command("install", "-Ct")
            .arg(root.join("usr/local/bin"))
            .args(in_pods)
            .arg(cache.coredns())
            .text()?;
        command("cp", "-rT").arg(&overlay).arg(&root).text()?;
        command(&trim, "").arg(&root).text()?;
        fs::write(root.join(&containers::ARCHIVE[1..]), containers::archive()?)?;
        fs::remove_file(cache.image(debian)).ok();
        command("mke2fs", &format!("-q -t ext4 -U {ROOT_UUID} -d"))
            .arg(&root)
            .arg(cache.image(debian))
            .arg("12G")
            .text()
            .map(drop)
    })
}
