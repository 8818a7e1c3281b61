//! A cluster from kOps' own tests, changed only in its names, addresses, hashes, keys and assets.

pub mod controller;
mod mirror;

use super::Lab;
use super::guest::{Guest, Launch};
use crate::harness::addresses::KOPS_CLUSTER;
use crate::harness::setup::project;
use agent_model::text::sha256_hex;
use agent_sim::kops::config_hash;
use anyhow::{Context, Result};
use mirror::Mirror;
use serde_json::Value;
use std::fs;
use std::path::{Path, PathBuf};

/// The bucket and the prefix.
pub const STORE: &str = "tests/minimal.example.com";
const RELEASE_1_34: &str = "kops-releases/1.34/minimal-aws";
pub const NODES: Group = Group {
    name: "nodes",
    folder: "node",
    role: "kops-nodes",
    cluster: RELEASE_1_34,
};
pub const MASTERS: Group = Group {
    name: "master-us-test-1a",
    folder: "control-plane",
    role: "kops-masters",
    cluster: RELEASE_1_34,
};
/// From after 1.35, when a static pod took protokube's place.
pub const MASTERS_WITH_CHANNELS_POD: Group = Group {
    cluster: "kops/minimal-1.34",
    ..MASTERS
};

#[derive(Clone, Copy)]
pub struct Group {
    pub name: &'static str,
    folder: &'static str,
    role: &'static str,
    /// Its folder among the samples.
    cluster: &'static str,
}

impl Group {
    fn path(self, name: &str) -> PathBuf {
        project("../shared").join(self.cluster).join(name)
    }

    fn config_key(self) -> String {
        format!("igconfig/{}/{}/nodeupconfig.yaml", self.folder, self.name)
    }

    /// The Cluster and its InstanceGroups.
    pub fn manifests(self) -> Result<String> {
        read_sample(&self.path("cluster.yaml"))
    }

    pub fn config_path(self) -> String {
        format!("{STORE}/{}", self.config_key())
    }
}

/// It is kOps' data, and so is kept beside the checkout and not in it.
pub fn has_samples() -> bool {
    [NODES, MASTERS_WITH_CHANNELS_POD]
        .iter()
        .all(|group| group.path("store").exists())
}

/// With the lab's names for the cluster and its store.
fn read_sample(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path)?.replace("clusters.example.com/minimal-aws.example.com", STORE);
    Ok(text.replace("minimal-aws.example.com", KOPS_CLUSTER))
}

pub struct Sample {
    group: Group,
    pub config: Value,
    user_data: String,
}

fn store_all(lab: &Lab, directory: &Path, prefix: &str) -> Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let path = format!("{prefix}/{}", entry.file_name().display());
        match entry.path().is_dir() {
            true => store_all(lab, &entry.path(), &path)?,
            false => lab.cloud.lock().put(&path, read_sample(&entry.path())?.into()),
        }
    }
    Ok(())
}

impl Sample {
    pub fn read(group: Group) -> Result<Self> {
        let config = read_sample(&group.path("store").join(group.config_key()))?;
        let user_data = read_sample(&group.path(&format!("{}.user-data", group.name)))?;
        Ok(Self {
            group,
            config: serde_saphyr::from_str(&config)?,
            user_data,
        })
    }

    /// Replaces the rest of the line that begins so.
    fn set(&mut self, start: &str, value: &str) -> Result<()> {
        let line = self
            .user_data
            .lines()
            .find(|line| line.starts_with(start))
            .context("no such line")?;
        self.user_data = self.user_data.replacen(line, &format!("{start}{value}"), 1);
        Ok(())
    }

    pub fn trust(&mut self, ca: &str) -> Result<()> {
        let (head, rest) = self.user_data.split_once("  CACertificates: |\n").context("no CA")?;
        let (_, tail) = rest.split_once("  servers:\n").context("no servers")?;
        let ca: String = ca.lines().map(|line| format!("    {line}\n")).collect();
        self.user_data = format!("{head}  CACertificates: |\n{ca}  servers:\n{tail}");
        Ok(())
    }

    /// Fills the store, and launches an instance with kOps' role from an image that has the drop-in.
    pub fn launch(mut self, lab: &Lab, launch: Launch) -> Result<Guest> {
        store_all(lab, &self.group.path("store"), STORE)?;
        let mirror = Mirror::start(lab)?;
        self.config["Assets"]["amd64"] = mirror.assets.into();
        self.config["images"]["amd64"] = mirror.images;
        // The sample's version has a newer format of config than the lab's containerd reads.
        self.config["containerdConfig"]["version"] = "2.1.0".into();
        let config = self.config.to_string();
        self.set("NODEUP_URL_AMD64=", &mirror::url("nodeup"))?;
        self.set("NODEUP_HASH_AMD64=", &sha256_hex(mirror::NODEUP))?;
        self.set("NodeupConfigHash: ", &config_hash(&config))?;
        lab.cloud.lock().put(&self.group.config_path(), config.into());
        lab.cloud.lock().give_kops_roles(&format!("s3://{STORE}"));
        let (user_data, image) = (Some(self.user_data.into()), Some(mirror::machine_image(lab)?));
        let guest = Guest::launch(
            lab,
            Launch {
                user_data,
                image,
                ..launch
            },
        )?;
        guest.assume_role(lab, self.group.role)?;
        Ok(guest)
    }
}
