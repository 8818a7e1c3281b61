//! `agent terraform-input`.

use crate::output::{self, Exit};
use agent_frontends::native::infrastructure;
use agent_model::store_layout::{CLUSTER_CONFIG, StoreUrl};
use agent_ports::names::Label;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Arguments {
    /// The cluster.toml. The module reads the output from this name with .json added
    #[arg(default_value = CLUSTER_CONFIG)]
    file: PathBuf,
    /// The cluster's store, such as s3://example-state/prod
    #[arg(long, value_name = "URL", env = "BOOTSTRAP_AGENT_STORE")]
    store: StoreUrl,
    /// Needed only in China or GovCloud
    #[arg(long, default_value = "us-east-1")]
    region: Label,
}

pub fn run(asked: &Arguments) -> anyhow::Result<Exit> {
    let bytes = output::read(&asked.file)?;
    let config = super::check::bootable_from(&asked.file, &bytes)?;
    let needs = infrastructure::of(&config, &bytes, &asked.store, &asked.region).map_err(anyhow::Error::msg)?;
    output::json(&needs)?;
    Ok(Exit::Success)
}
