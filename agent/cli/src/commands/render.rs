//! `agent render`.

use crate::Options;
use crate::output::{self, Exit};
use crate::streams::{eprintln, println};
use agent_core::offline::{self, Facts};
use agent_frontends::boot::{Boot, DropIns, UserData, is_drop_in};
use agent_frontends::boot_config::BootConfig;
use agent_host::LinuxFiles;
use agent_model::problem::Problem;
use agent_model::store_layout::{self, StoreUrl};
use agent_model::{pki, text};
use agent_ports::Files;
use anyhow::{Context, anyhow, bail};
use serde_json::json;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Inputs {
    /// The instance's user data, in any form that the agent accepts
    #[arg(long, value_name = "FILE")]
    user_data: PathBuf,
    /// A directory that stands in for the S3 prefix. Not needed for a file:// store
    #[arg(long, value_name = "DIR")]
    store: Option<PathBuf>,
    /// For EKS, a directory that stands in for the image's /etc/eks/nodeadm.d
    #[arg(long, value_name = "DIR")]
    drop_ins: Option<PathBuf>,
    /// The instance's facts, as JSON
    #[arg(long, value_name = "FILE")]
    facts: PathBuf,
    /// The directory under which the files are written
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

fn refused(problem: Problem) -> anyhow::Error {
    anyhow!("{problem}")
}

fn read_facts(inputs: &Inputs) -> anyhow::Result<Facts> {
    let text = text::decode(&output::read(&inputs.facts)?).map_err(|why| anyhow!(why));
    text.and_then(|text| Ok(serde_json::from_str(&text)?))
        .with_context(|| inputs.facts.display().to_string())
}

/// The image's, with those that the user data writes.
fn drop_ins(inputs: &Inputs, user_data: &UserData) -> anyhow::Result<DropIns> {
    let mut files = DropIns::new();
    if let Some(directory) = &inputs.drop_ins {
        for entry in std::fs::read_dir(directory).with_context(|| directory.display().to_string())? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if is_drop_in(&name) && !entry.path().is_dir() {
                files.insert(name, output::read(&entry.path())?);
            }
        }
    } else if user_data.has_unforeseen_drop_ins() {
        bail!(
            "the user data writes to {} in a way that only running it would show; put what it writes in a directory, \
             and give that with --drop-ins DIR",
            agent_ports::paths::NODE_CONFIGS
        );
    }
    files.extend(user_data.foreseen_drop_ins());
    Ok(files)
}

fn boot_config(inputs: &Inputs, user_data: &UserData) -> anyhow::Result<Boot> {
    if let Some(boot) = user_data.own().or(user_data.kops().map_err(refused)?) {
        return Ok(boot);
    }
    user_data
        .eks(&drop_ins(inputs, user_data)?)
        .map_err(refused)?
        .with_context(|| {
            format!(
                "{} holds no boot config that can be read offline. That is the TOML itself, a MIME part of type {}, \
             cloud-config with {} under write_files, kOps' script or a NodeConfig. Other scripts and templates take \
             effect only on a live boot",
                inputs.user_data.display(),
                agent_frontends::boot::MIME_TYPE,
                agent_ports::paths::BOOT_CONFIG,
            )
        })
}

/// The local copy of the store. An EKS node needs none.
fn store_directory(inputs: &Inputs, boot: &Boot) -> anyhow::Result<PathBuf> {
    let directory = match (&inputs.store, boot) {
        (Some(directory), _) => std::path::absolute(directory)?,
        (
            None,
            Boot::Own(BootConfig {
                store: StoreUrl::Directory(directory),
                ..
            }),
        ) => directory.into(),
        (None, Boot::Eks { .. }) => PathBuf::new(),
        (None, Boot::Own(own)) => bail!("render works offline, so give a copy of {} with --store DIR", own.store),
        (None, Boot::Kops { .. }) => {
            bail!("render works offline, so give a copy of the state store of the {boot} with --store DIR")
        }
    };
    Ok(directory)
}

/// What cannot be rendered, since the copy of the store lacks its secret, each with that reason.
fn unset_secrets(
    config: &agent_frontends::native::ClusterConfig,
    boot: &BootConfig,
    store: &std::path::Path,
) -> Vec<(String, String)> {
    let files = config
        .groups
        .get(&boot.group)
        .into_iter()
        .flat_map(|group| config.files_of(group));
    let files = files.filter_map(|(path, file)| Some((path.to_string(), file.secret.as_ref()?)));
    let logins = config
        .containerd
        .logins
        .iter()
        .map(|(host, login)| (format!("the login for {host}"), &login.secret));
    let unset = files
        .chain(logins)
        .filter(|(_, name)| !store.join(agent_clients::secrets::key(name)).exists());
    unset
        .map(|(what, name)| (what, format!("the secret {name} is not set")))
        .collect()
}

pub async fn run(options: &Options, inputs: &Inputs) -> anyhow::Result<Exit> {
    let found = UserData::read(&output::read(&inputs.user_data)?).map_err(refused)?;
    let boot = boot_config(inputs, &found)?;
    let store = store_directory(inputs, &boot)?;
    let facts = read_facts(inputs)?;
    let ca_file = store.join(store_layout::CA);
    let is_own = matches!(boot, Boot::Own(_));
    let config = if is_own {
        let (config, _text) = super::check::valid(&store.join(store_layout::CLUSTER_CONFIG))?;
        Some(config)
    } else {
        None
    };
    let unset = match (&boot, &config) {
        (Boot::Own(boot), Some(config)) => unset_secrets(config, boot, &store),
        _ => Vec::new(),
    };
    let copy = StoreUrl::Directory(store.display().to_string());
    let ports = crate::wiring::ports()?.0;
    let node = facts
        .node(&ports, boot, &copy, config.as_ref(), found.has_parts_for_cloud_init())
        .await;
    let node = node.map_err(|why| anyhow!(why))?;
    let warnings = Vec::from_iter(agent_frontends::eks::unusable_ca(&node).map(|why| text::printable(&why)));
    let ca = if is_own && ca_file.try_exists()? {
        Some(pki::parse_ca(&output::read(&ca_file)?).map_err(|why| anyhow!("{}: {why}", ca_file.display()))?)
    } else {
        None
    };
    let mut rendered = offline::all(&node, &facts, ca.as_deref()).map_err(|why| anyhow!(why))?;
    rendered
        .files
        .retain(|file| unset.iter().all(|(path, _)| *path != file.path));
    rendered.left_out.extend(unset);

    let out = inputs
        .out
        .to_str()
        .context("the output directory's name is not UTF-8")?;
    for file in &rendered.files {
        LinuxFiles
            .write(
                &format!("{}{}", out.trim_end_matches('/'), file.path),
                &file.content.clone().owned_by(None),
            )
            .await?;
    }
    report(options, &rendered, &warnings)?;
    Ok(Exit::Success)
}

fn report(options: &Options, rendered: &offline::Rendered, warnings: &[String]) -> anyhow::Result<()> {
    if options.json {
        let files: Vec<_> = rendered
            .files
            .iter()
            .map(|file| json!({ "path": file.path, "mode": format!("{:04o}", file.content.mode) }))
            .collect();
        let left_out: Vec<_> = rendered
            .left_out
            .iter()
            .map(|(path, reason)| json!({ "path": path, "reason": reason }))
            .collect();
        output::json(&json!({ "files": files, "left_out": left_out, "warnings": warnings }))?;
    } else {
        for file in &rendered.files {
            println!("{}", file.path);
        }
        for (path, reason) in &rendered.left_out {
            eprintln!("left out: {path}: {reason}");
        }
        for warning in warnings {
            eprintln!("warning: {warning}");
        }
    }
    Ok(())
}
