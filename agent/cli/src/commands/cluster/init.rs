//! `agent cluster init`.

use super::{for_a_person, history, origin};
use crate::Options;
use crate::commands::{check, manifests};
use crate::output::{self, Exit};
use crate::streams::eprintln;
use agent_clients::store::Store;
use agent_core::admin::init::{self, Imported};
use agent_core::admin::{self, addons, secrets};
use agent_model::store_layout::CLUSTER_CONFIG;
use agent_ports::Ports;
use anyhow::{Result, anyhow, bail};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Arguments {
    /// The config, or - for standard input
    #[arg(default_value = CLUSTER_CONFIG)]
    file: PathBuf,
    /// Use the keys in a copy of kubeadm's /etc/kubernetes/pki, or of pki/ in a kOps state store
    #[arg(long, value_name = "DIR")]
    import_pki: Option<String>,
    /// Go ahead though the bucket has another store for a cluster of this name
    #[arg(long, value_name = "KEY", value_parser = ["cluster.name"])]
    allow: Option<String>,
}

pub async fn run(options: &Options, ports: &Ports, store: &Store, asked: Arguments) -> Result<Exit> {
    let (config, text) = check::valid(&asked.file)?;
    let objects = manifests::read(&config, &asked.file).map_err(|problem| anyhow!("{problem}"))?;
    if asked.allow.is_none() && asked.import_pki.is_none() {
        init::require_no_other_store(ports, store, &config)
            .await
            .map_err(for_a_person)?;
    }
    let imported = match &asked.import_pki {
        Some(directory) => Imported::from_folder(ports, &config, directory)
            .await
            .map_err(for_a_person)?,
        None => Imported::default(),
    };
    let unset = secrets::unset(ports, store, &config).await.map_err(for_a_person)?;
    let addons = addons::examine(ports, store, &config, &objects)
        .await
        .map_err(for_a_person)?;
    if addons.as_ref().is_some_and(addons::Change::replaces_others) {
        bail!(
            "{} has other add-ons than these; to replace them, use `agent cluster publish`",
            store.url
        );
    }

    let mut done = init::init(ports, store, &config, text.as_bytes(), &imported)
        .await
        .map_err(for_a_person)?;
    if let Some(addons) = addons.filter(addons::Change::is_needed) {
        addons
            .upload(ports, &admin::encrypted(store, &config))
            .await
            .map_err(for_a_person)?;
        done.extend((!objects.is_empty()).then(|| format!("uploaded the add-ons; objects: {}", objects.len())));
    }
    history::record(ports, store, "init").await?;
    origin::remember(ports, store, &asked.file, &text, &objects).await;
    for name in unset {
        eprintln!("warning: nodes that use the secret {name} wait until you run `agent cluster secret set {name}`");
    }
    output::done(options, &done)
}
