//! The guests' container images. They hold little but links into the guest's own `/usr`.

use super::{KUBERNETES, OLDER_KUBERNETES};
use agent_model::text::sha256_hex;
use anyhow::Result;
use serde_json::{Value, json};
use std::io::Write;

pub const PAUSE_IMAGE: &str = "registry.k8s.io/pause:3.10.1";
pub const ARCHIVE: &str = "/opt/images.tar";

/// Go is tuned as for the guest's own services.
const ENVIRONMENT: [&str; 3] = [
    "PATH=/usr/local/bin:/usr/sbin:/usr/bin",
    "GOGC=400",
    "GODEBUG=asyncpreemptoff=1,tlsmlkem=0,cpu.aes=off",
];

/// Under the names that the agent and kubeadm ask for, whatever the programs' own versions.
pub fn archive() -> Result<Vec<u8>> {
    let components = ["apiserver", "controller-manager", "scheduler", "proxy"]
        .into_iter()
        .flat_map(|it| [KUBERNETES, OLDER_KUBERNETES].map(|version| format!("registry.k8s.io/kube-{it}:v{version}")));
    let sleepers = components.chain(["registry.k8s.io/etcd:3.5.24-0", PAUSE_IMAGE].map(String::from));
    let images = [
        (json!(["/busybox", "sleep", "365d"]), sleepers.collect()),
        (
            json!(["lab-coredns"]),
            [0, 1]
                .map(|patch| format!("registry.k8s.io/coredns/coredns:v1.12.{patch}"))
                .to_vec(),
        ),
    ];
    archive_of(images, [])
}

/// Each image is an entry point and its names. All have `programs` beside the links.
pub fn archive_of(
    images: impl IntoIterator<Item = (Value, Vec<String>)>,
    programs: impl IntoIterator<Item = (String, Vec<u8>)>,
) -> Result<Vec<u8>> {
    let mut layer = tar::Builder::new(Vec::new());
    let merged = ["bin", "sbin", "lib", "lib64"].map(|name| (name.to_owned(), format!("usr/{name}")));
    let iptables = ["iptables", "ip6tables"]
        .into_iter()
        .flat_map(|name| ["", "-save", "-restore"].map(|end| name.to_owned() + end));
    let iptables = iptables.map(|name| (format!("etc/alternatives/{name}"), "/usr/sbin/xtables-nft-multi".into()));
    for (name, target) in merged
        .into_iter()
        .chain(iptables)
        .chain([("busybox".into(), "usr/bin/busybox".into())])
    {
        let mut header = header(0);
        header.set_entry_type(tar::EntryType::Symlink);
        layer.append_link(&mut header, name, target)?;
    }
    append(&mut layer, programs)?;
    let layer = layer.into_inner()?;

    let (mut files, mut manifest) = (Vec::new(), Vec::new());
    for (index, (entrypoint, names)) in images.into_iter().enumerate() {
        let config = json!({
            "architecture": "amd64",
            "os": "linux",
            "config": { "Entrypoint": entrypoint, "Env": ENVIRONMENT },
            "rootfs": { "type": "layers", "diff_ids": [format!("sha256:{}", sha256_hex(&layer))] },
        });
        files.push((format!("{index}.json"), config.to_string().into_bytes()));
        manifest.push(json!({ "Config": format!("{index}.json"), "RepoTags": names, "Layers": ["layer.tar"] }));
    }
    files.extend([
        ("layer.tar".into(), layer),
        ("manifest.json".into(), json!(manifest).to_string().into_bytes()),
    ]);
    let mut archive = tar::Builder::new(Vec::new());
    append(&mut archive, files)?;
    Ok(archive.into_inner()?)
}

pub fn append(
    archive: &mut tar::Builder<impl Write>,
    files: impl IntoIterator<Item = (String, Vec<u8>)>,
) -> Result<()> {
    for (name, bytes) in files {
        archive.append_data(&mut header(bytes.len()), name, &bytes[..])?;
    }
    Ok(())
}

fn header(size: usize) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_size(size as u64);
    header.set_mode(0o755);
    header
}
