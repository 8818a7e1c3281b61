//! Terraform with the real AWS provider, against moto.

use super::Lab;
use crate::harness::process::{Daemon, Run, command, eventually};
use agent_sim::cloud::{ACCOUNT, REGION};
use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const PORT: u16 = 5000;

/// An empty AWS account.
pub struct Account {
    _moto: Daemon,
    /// What points a program at it.
    variables: Vec<(&'static str, String)>,
}

impl Account {
    pub fn start(lab: &Lab) -> Result<Self> {
        // The provider calls S3 Control at a name that begins with the account's number.
        let hosts = lab.place.path("hosts");
        fs::write(&hosts, format!("127.0.0.1 localhost {ACCOUNT}.localhost\n"))?;
        command("mount", "--bind").arg(hosts).arg("/etc/hosts").text()?;

        let cache = lab.place.cache;
        let moto =
            command(cache.moto_server(), &format!("-H 127.0.0.1 -p {PORT}")).daemon(&lab.place.path("moto.log"))?;
        eventually(120, "moto", || Ok(std::net::TcpStream::connect(("127.0.0.1", PORT))?))?;

        let settings = lab.place.path("terraformrc");
        let plugins = cache.terraform().join("plugins");
        fs::write(
            &settings,
            format!(
                "disable_checkpoint = true\nprovider_installation {{\n  filesystem_mirror {{ path = {plugins:?} }}\n}}\n"
            ),
        )?;
        let variables = vec![
            ("PATH", std::env::var("PATH")?),
            ("TF_CLI_CONFIG_FILE", settings.display().to_string()),
            ("TF_CLI_ARGS", "-no-color".into()),
            ("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{PORT}")),
            ("AWS_ENDPOINT_URL_S3_CONTROL", format!("http://localhost:{PORT}")),
            ("AWS_EC2_METADATA_SERVICE_ENDPOINT", "http://127.0.0.1:1".into()),
            ("AWS_ACCESS_KEY_ID", "lab".into()),
            ("AWS_SECRET_ACCESS_KEY", "lab".into()),
            ("AWS_REGION", REGION.into()),
            ("AWS_DEFAULT_REGION", REGION.into()),
        ];
        Ok(Self { _moto: moto, variables })
    }

    pub fn command(&self, program: &Path, words: &str) -> Command {
        let mut command = command(program, words);
        command.env_clear().envs(self.variables.iter().cloned());
        command
    }

    /// The XML that a call of EC2's query API gives.
    pub fn ec2(&self, query: &str) -> Result<String> {
        self.ask("ec2", &format!("-d Version=2016-11-15&{query}"))
    }

    pub fn list_buckets(&self) -> Result<String> {
        self.ask("s3", "")
    }

    fn ask(&self, service: &str, options: &str) -> Result<String> {
        let signed = format!("--aws-sigv4 aws:amz:{REGION}:{service} --user lab:lab");
        command(
            "curl",
            &format!("-fsS --noproxy * {signed} {options} http://127.0.0.1:{PORT}/"),
        )
        .text()
    }

    /// One of those that moto comes with.
    pub fn any_ami(&self) -> Result<String> {
        let images = self.ec2("Action=DescribeImages&Filter.1.Name=architecture&Filter.1.Value.1=x86_64")?;
        let start = images.find("ami-").context("moto has no image")?;
        Ok(images[start..].split('<').next().unwrap_or_default().into())
    }
}

/// A user's folder of Terraform files.
pub struct Root<'a> {
    pub lab: &'a Lab<'a>,
    pub account: &'a Account,
    pub folder: PathBuf,
}

#[derive(Debug, Deserialize)]
pub struct ResourceChange {
    pub address: String,
    pub change: Change,
}

#[derive(Debug, Deserialize)]
pub struct Change {
    pub actions: Vec<String>,
    before: Value,
    after: Value,
}

impl Change {
    pub fn changed_attributes(&self) -> Vec<&str> {
        let after = self.after.as_object().into_iter().flatten();
        let changed = after.filter(|(name, value)| self.before[name] != **value);
        changed.map(|(name, _)| name.as_str()).collect()
    }
}

#[derive(Debug, Deserialize)]
pub struct Resource {
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(default)]
    pub index: Value,
    pub values: Value,
}

impl Root<'_> {
    pub fn terraform(&self, words: &str) -> Result<String> {
        let program = self.lab.place.cache.terraform().join("bin/terraform");
        self.account.command(&program, words).current_dir(&self.folder).text()
    }

    pub fn agent(&self, words: &str) -> Result<String> {
        let mut agent = self.account.command(&self.lab.place.cache.agent(), words);
        agent
            .env("XDG_STATE_HOME", &self.folder)
            .current_dir(&self.folder)
            .text()
    }

    pub fn write(&self, name: &str, text: &str) -> Result<()> {
        Ok(fs::write(self.folder.join(name), text)?)
    }

    pub fn read(&self, name: &str) -> Result<String> {
        Ok(fs::read_to_string(self.folder.join(name))?)
    }

    /// moto mostly answers at once, and the provider mostly sleeps.
    pub fn apply(&self, options: &str) -> Result<String> {
        self.terraform(&format!("apply -input=false -auto-approve -parallelism=30 {options}"))
    }

    /// The module's own script. Its apply makes no refresh, since moto cannot correct its own differences.
    pub fn destroy(&self, answer: &str) -> Result<String> {
        let programs = self.lab.place.cache.terraform().join("bin");
        let mut script = self
            .account
            .command(&self.folder.join("../../packaging/terraform/destroy"), "");
        script.env("PATH", format!("{}:/usr/bin:/bin", programs.display()));
        script
            .env("TF_CLI_ARGS_apply", "-refresh=false")
            .env("TF_CLI_ARGS_destroy", "-parallelism=30");
        script.current_dir(&self.folder).text_from(&format!("{answer}\n"))
    }

    /// What an apply would do.
    pub fn plan(&self) -> Result<Vec<ResourceChange>> {
        self.terraform("plan -input=false -out=plan")?;
        let mut plan: Value = serde_json::from_str(&self.terraform("show -json plan")?)?;
        let mut changes: Vec<ResourceChange> = serde_json::from_value(plan["resource_changes"].take())?;
        changes.retain(|resource| resource.change.actions != ["no-op"] && resource.change.actions != ["read"]);
        Ok(changes)
    }

    /// Those of the module, as the state has them.
    pub fn resources(&self) -> Result<Vec<Resource>> {
        let mut state: Value = serde_json::from_str(&self.terraform("show -json")?)?;
        let module = &mut state["values"]["root_module"]["child_modules"][0];
        Ok(serde_json::from_value(module["resources"].take())?)
    }
}
