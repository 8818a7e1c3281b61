//! The guests' root disk: Debian 13, kubelet, the agent's .deb, and the lab's few settings.

use super::{Cache, digest, project};
use crate::process::{Run, command, progress};
use agent_core::text::sha256_hex;
use anyhow::Result;
use serde_json::json;
use std::fs;
use std::path::Path;

pub const ROOT_UUID: &str = "1ab1ab00-0000-4000-8000-000000000001";
pub const PAUSE_IMAGE: &str = "registry.k8s.io/pause:3.10.1";
pub const PAUSE_ARCHIVE: &str = "/opt/pause.tar";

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
    let inputs = digest(&[
        &cache.root.join("rootfs.stamp"),
        &overlay,
        deb,
        &programs[0],
        &project("vm-tests/src/setup/image.rs"),
    ])?;
    unless_current(&cache.root.join("guest.stamp"), &inputs, || {
        progress("Installing the agent's package in the guest image");
        fs::copy(deb, root.join("tmp/agent.deb"))?;
        command("chroot", "").arg(&root).args("dpkg --force-confnew -i /tmp/agent.deb".split(' ')).text()?;
        fs::remove_file(root.join("tmp/agent.deb"))?;
        command("install", "-t").arg(root.join("usr/bin")).args(&programs).text()?;
        command("cp", "-rT").arg(&overlay).arg(&root).text()?;
        fs::write(root.join(&PAUSE_ARCHIVE[1..]), pause_image(&fs::read(root.join("usr/bin/busybox"))?)?)?;
        fs::remove_file(cache.image()).ok();
        command("mke2fs", &format!("-q -t ext4 -U {ROOT_UUID} -d"))
            .arg(&root)
            .arg(cache.image())
            .arg("12G")
            .text()
            .map(drop)
    })
}

/// A container image that only sleeps, since a guest can reach no registry.
fn pause_image(busybox: &[u8]) -> Result<Vec<u8>> {
    let layer = archive(&[("busybox", busybox)])?;
    let config = json!({
        "architecture": "amd64",
        "os": "linux",
        "config": { "Entrypoint": ["/busybox", "sleep", "365d"] },
        "rootfs": { "type": "layers", "diff_ids": [format!("sha256:{}", sha256_hex(&layer))] },
    });
    let manifest = json!([{ "Config": "config.json", "RepoTags": [PAUSE_IMAGE], "Layers": ["layer.tar"] }]);
    archive(&[
        ("layer.tar", &layer),
        ("config.json", config.to_string().as_bytes()),
        ("manifest.json", manifest.to_string().as_bytes()),
    ])
}

fn archive(files: &[(&str, &[u8])]) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, bytes) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o755);
        archive.append_data(&mut header, name, *bytes)?;
    }
    Ok(archive.into_inner()?)
}
