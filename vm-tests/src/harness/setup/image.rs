//! The guests' root disks: Debian, the lab's few settings and, in all but the stock one, Kubernetes and the agent's .deb.

use super::{Cache, Debian, Extra, authority, digest, project, unless_current};
use crate::harness::process::{Run, command, progress};
use anyhow::Result;
use std::fs;
use std::path::{Path, PathBuf};

pub const ROOT_UUID: &str = "1ab1ab00-0000-4000-8000-000000000001";
const OVERLAY: &str = "vm-tests/image/overlay";
/// The part of the overlay without which the lab cannot reach a guest, or run its images.
const STOCK_OVERLAY: &str = "etc/systemd/system.conf.d/lab.conf etc/systemd/system/lab-shell.service \
    etc/systemd/system/lab-status.service etc/systemd/system/lab-status.socket \
    usr/local/sbin/lab-init usr/local/sbin/runc";

/// It changes whenever the image does.
pub fn stamp(cache: &Cache, debian: Debian) -> PathBuf {
    cache.image(debian).with_extension("img.stamp")
}

pub fn build_all(cache: &Cache, deb: &Path, mirror: &str, extras: &[Extra]) -> Result<()> {
    authority::create_once(cache)?;
    build_node(cache, Debian::Trixie, deb, mirror)?;
    extras.iter().try_for_each(|extra| match extra {
        Extra::Bookworm => build_node(cache, Debian::Bookworm, deb, mirror),
        Extra::Containerd2 => fetch_containerd_2(cache, mirror),
        Extra::Stock => build_stock(cache, mirror),
    })
}

fn fetch_containerd_2(cache: &Cache, mirror: &str) -> Result<()> {
    let recipe = project("vm-tests/image/fetch-containerd-2");
    let directory = cache.containerd_2();
    unless_current(&directory.with_extension("stamp"), &digest(&[&recipe])?, || {
        progress("Getting containerd 2");
        command(&recipe, "")
            .args([&cache.rootfs(Debian::Trixie), &directory])
            .arg(mirror)
            .text()
            .map(drop)
    })
}

fn build_stock(cache: &Cache, mirror: &str) -> Result<()> {
    build_tree(cache, Debian::Stock, "build-stock-rootfs", mirror)?;
    build_disk(cache, Debian::Stock, &[], |root| {
        command("cp", &format!("--parents {STOCK_OVERLAY}"))
            .arg(root)
            .current_dir(project(OVERLAY))
            .text()
            .map(drop)
    })
}

fn build_node(cache: &Cache, debian: Debian, deb: &Path, mirror: &str) -> Result<()> {
    build_tree(cache, debian, "build-rootfs", mirror)?;
    let programs = ["kubelet", "kubeadm"].map(|program| cache.kubernetes(program));
    let trim = project("vm-tests/image/trim-rootfs");
    build_disk(cache, debian, &[&trim, deb, &programs[0]], |root| {
        progress("Installing the agent's package in the guest image");
        fs::copy(deb, root.join("tmp/agent.deb"))?;
        command("chroot", "")
            .arg(root)
            .args("dpkg --force-confnew -i /tmp/agent.deb".split(' '))
            .text()?;
        fs::remove_file(root.join("tmp/agent.deb"))?;
        // Each launch says whether the unit is to start.
        command("chroot", "")
            .arg(root)
            .args("systemctl disable bootstrap-agent".split(' '))
            .text()?;
        command("install", "-t")
            .arg(root.join("usr/bin"))
            .args(&programs)
            .text()?;
        let in_pods = [
            "kube-apiserver",
            "kube-controller-manager",
            "kube-scheduler",
            "kube-proxy",
        ];
        command("install", "-Ct")
            .arg(root.join("usr/local/bin"))
            .args(in_pods.map(|program| cache.kubernetes(program)))
            .arg(cache.coredns())
            .text()?;
        command("cp", "-rT").arg(project(OVERLAY)).arg(root).text()?;
        command(&trim, "").arg(root).text().map(drop)
    })
}

fn build_tree(cache: &Cache, debian: Debian, recipe: &str, mirror: &str) -> Result<()> {
    let root = cache.rootfs(debian);
    let recipe = project("vm-tests/image").join(recipe);
    let inputs = digest(&[&recipe, &project("vm-tests/image/debian-tree")])?;
    unless_current(&root.with_extension("stamp"), &inputs, || {
        progress(format!(
            "Building the Debian tree `{}` (a few minutes, once)",
            debian.name()
        ));
        command("rm", "-rf --one-file-system").arg(&root).text()?;
        command(&recipe, "")
            .arg(&root)
            .args([mirror, debian.suite()])
            .text()
            .map(drop)
    })
}

/// Lets `fill` add to the tree, and makes a disk of that. `inputs` are what `fill` reads, besides the overlay.
fn build_disk(cache: &Cache, debian: Debian, inputs: &[&Path], fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let root = cache.rootfs(debian);
    let common = [
        root.with_extension("stamp"),
        authority::certificate_file(cache),
        project(OVERLAY),
        project("vm-tests/src/harness/setup/image.rs"),
    ];
    let inputs = Vec::from_iter(common.iter().map(PathBuf::as_path).chain(inputs.iter().copied()));
    unless_current(&stamp(cache, debian), &digest(&inputs)?, || {
        fill(&root)?;
        authority::trust_in(cache, &root)?;
        fs::remove_file(cache.image(debian)).ok();
        command("mke2fs", &format!("-q -t ext4 -U {ROOT_UUID} -d"))
            .arg(&root)
            .arg(cache.image(debian))
            .arg("12G")
            .text()
            .map(drop)
    })
}
