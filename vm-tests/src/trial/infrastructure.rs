//! What a trial makes in AWS. Its folder has the name of it all, and Terraform's state.

use super::account::Account;
use super::exercises::Cluster;
use crate::harness::process::{Run, command};
use crate::harness::setup::{KUBERNETES, project};
use anyhow::{Context, Result, ensure};
use serde_json::json;
use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

const NAME_PREFIX: &str = "agent-trial-";
const NO_ENDPOINT_YET: &str = "https://load-balancer.invalid:6443";

pub struct Infrastructure<'a> {
    account: &'a Account,
    /// Of the folder, the bucket and the cluster.
    name: String,
    pub folder: PathBuf,
}

impl<'a> Infrastructure<'a> {
    pub fn new(account: &'a Account, parent: &Path) -> Result<Self> {
        let folder = parent.join(format!("{NAME_PREFIX}{:08x}", fastrand::u32(..)));
        fs::create_dir(&folder)?;
        fs::write(folder.join("account"), place_of(account))?;
        Self::in_folder(account, &folder)
    }

    /// Deletion goes by the name, so this refuses any folder but a trial's, and any account but that trial's.
    pub fn in_folder(account: &'a Account, folder: &Path) -> Result<Self> {
        let folder = folder.canonicalize().with_context(|| folder.display().to_string())?;
        let name = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
        ensure!(name.starts_with(NAME_PREFIX), "{name} is not the folder of a trial");
        let place = fs::read_to_string(folder.join("account"))?;
        ensure!(place == place_of(account), "that trial ran in {place}");
        Ok(Self { account, name, folder })
    }

    pub fn store(&self) -> String {
        format!("s3://{}", self.name)
    }

    fn tag(&self) -> String {
        format!("kubernetes.io/cluster/{}.internal", self.name)
    }

    fn terraform(&self, words: &str) -> Command {
        let mut terraform = command("terraform", words);
        terraform.env("AWS_REGION", &self.account.region).env("TF_INPUT", "0");
        terraform.env_remove("TF_WORKSPACE").current_dir(&self.folder);
        terraform
    }

    /// Gives the AMI.
    pub fn bake(&self, agent: &Path, subnet: Option<&str>) -> Result<String> {
        let package = self.folder.join("bootstrap-agent.deb");
        command(project("packaging/build-deb"), "")
            .arg(agent)
            .arg(&package)
            .text()?;
        let variables = json!({ "region": self.account.region, "package": package, "subnet_id": subnet, "tags": { self.tag(): "owned" } });
        fs::write(self.folder.join("packer.json"), variables.to_string())?;
        let packer = |words| {
            let mut packer = command("packer", words);
            packer.arg(project("packaging/packer")).current_dir(&self.folder).text()
        };
        packer("init")?;
        let output = packer("build -machine-readable -var-file=packer.json")?;
        ami_in(&output).context("Packer has named no AMI")
    }

    /// By the steps of docs/getting-started.md, with a network that needs no add-on.
    pub fn apply(&self, cluster: &Cluster, ami: &str, address: Ipv4Addr) -> Result<()> {
        command("cp", "-rT")
            .arg(project("packaging/terraform"))
            .arg(self.folder.join("module"))
            .text()?;
        let root = json!({
            "module": { "cluster": {
                "source": "./module", "config": "applied.toml", "amis": { "amd64": ami },
                "public_api": true, "api_cidrs": [format!("{address}/32")], "deletion_protection": false,
            } },
            "output": { "api_endpoint": { "value": "${module.cluster.load_balancer_endpoint}" } },
        });
        fs::write(self.folder.join("main.tf.json"), format!("{root:#}"))?;
        self.describe(cluster, NO_ENDPOINT_YET)?;
        self.terraform("init").text()?;
        self.terraform("apply -auto-approve").text()?;
        self.describe(cluster, &self.terraform("output -raw api_endpoint").text()?)
    }

    fn describe(&self, cluster: &Cluster, endpoint: &str) -> Result<()> {
        let config = include_str!("cluster.toml")
            .replace("NAME", &self.name)
            .replace("VERSION", KUBERNETES)
            .replace("ENDPOINT", endpoint);
        fs::write(self.folder.join("cluster.toml"), &config)?;
        // Terraform gets a copy, which the exercises leave as it is.
        fs::write(self.folder.join("applied.toml"), config)?;
        let input = cluster.agent("terraform-input applied.toml").text()?;
        Ok(fs::write(self.folder.join("applied.toml.json"), input)?)
    }

    /// Terraform goes first, since it cannot plan without the AMI.
    pub fn delete(&self) -> Result<()> {
        if self.folder.join("terraform.tfstate").exists() {
            // In a process group of its own, which Ctrl-C does not reach.
            let destroy = || self.terraform("destroy -auto-approve").process_group(0).text();
            destroy().or_else(|_| destroy())?;
        }
        self.account.delete_all_with(&self.tag())
    }
}

fn place_of(account: &Account) -> String {
    format!("the account {} and the region {}", account.id, account.region)
}

/// Packer's line is `TIME,BUILDER,artifact,0,id,REGION:AMI`.
fn ami_in(packer_output: &str) -> Option<String> {
    let (_, artifact) = packer_output
        .lines()
        .find_map(|line| line.split_once(",artifact,0,id,"))?;
    Some(artifact.split_once(':')?.1.into())
}
