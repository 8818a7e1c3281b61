//! The guests' container images. They hold little but links into the guest's own `/usr`.

use super::{EARLIER_PATCH, KUBERNETES_VERSIONS};
use agent_frontends::native;
use agent_model::text::sha256_hex;
use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::io::Write;

pub const PAUSE_IMAGE: &str = "registry.k8s.io/pause:3.10.1";
pub const SLEEP: &[&str] = &["/busybox", "sleep", "365d"];
/// The default of earlier agents, which their nodes keep.
const EARLIER_ETCD_IMAGE: &str = "registry.k8s.io/etcd:3.5.24-0";
/// Those that kubeadm asks for, in each of the lab's versions.
const COREDNS_TAGS: [&str; 3] = ["v1.11.3", "v1.12.0", "v1.12.1"];

/// Go is tuned as for the guest's own services.
const GO_SETTINGS: [&str; 2] = ["GOGC=400", "GODEBUG=asyncpreemptoff=1,tlsmlkem=0,cpu.aes=off"];

/// A container runs the programs in this directory of its guest, if there are any, in place of the usual ones.
pub fn programs_of_tag(tag: &str) -> String {
    format!("/usr/local/lib/lab/{tag}")
}

pub struct Image {
    /// With its registry and its tag.
    pub name: String,
    pub entry_point: &'static [&'static str],
}

/// The agent's default.
pub fn etcd_image() -> Result<String> {
    let example = native::load("cluster.toml", agent_sim::example::CONFIG.as_bytes())
        .map_err(|problems| anyhow!("the example is refused: {problems:?}"))?;
    let clusters = native::etcd_clusters(&example.config);
    Ok(clusters.first().context("the example has no etcd")?.image.clone())
}

/// Under the names that the agent and kubeadm ask for, whatever the programs' own versions.
pub fn of_kubernetes() -> Result<Vec<Image>> {
    let mut sleepers = BTreeSet::from([PAUSE_IMAGE.into(), EARLIER_ETCD_IMAGE.into(), etcd_image()?]);
    for component in ["apiserver", "controller-manager", "scheduler", "proxy"] {
        let versions = KUBERNETES_VERSIONS.into_iter().chain([EARLIER_PATCH]);
        sleepers.extend(versions.map(|version| format!("registry.k8s.io/kube-{component}:v{version}")));
    }
    let sleepers = sleepers.into_iter().map(|name| Image {
        name,
        entry_point: SLEEP,
    });
    let coredns = COREDNS_TAGS.map(|tag| Image {
        name: format!("registry.k8s.io/coredns/coredns:{tag}"),
        entry_point: &["lab-coredns"],
    });
    Ok(sleepers.chain(coredns).collect())
}

impl Image {
    /// The label gives each image an id of its own, so that a node which has one still lacks the others.
    pub fn config(&self, layer: &[u8]) -> Value {
        let tag = self.name.rsplit(':').next().unwrap_or_default();
        let path = format!("PATH={}:/usr/local/bin:/usr/sbin:/usr/bin", programs_of_tag(tag));
        let environment = [&[path.as_str()], &GO_SETTINGS[..]].concat();
        json!({
            "architecture": "amd64",
            "os": "linux",
            "config": { "Entrypoint": self.entry_point, "Env": environment, "Labels": { "name": self.name } },
            "rootfs": { "type": "layers", "diff_ids": [format!("sha256:{}", sha256_hex(layer))] },
        })
    }
}

/// An image's only layer, with `programs` beside the links.
pub fn layer(programs: impl IntoIterator<Item = (String, Vec<u8>)>) -> Result<Vec<u8>> {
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
    Ok(layer.into_inner()?)
}

/// As `docker save` writes it.
pub fn archive(images: impl IntoIterator<Item = Image>, layer: Vec<u8>) -> Result<Vec<u8>> {
    let mut files = Vec::new();
    let mut manifest = Vec::new();
    for (index, image) in images.into_iter().enumerate() {
        files.push((format!("{index}.json"), image.config(&layer).to_string().into_bytes()));
        manifest.push(json!({ "Config": format!("{index}.json"), "RepoTags": [image.name], "Layers": ["layer.tar"] }));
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
