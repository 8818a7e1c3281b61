//! `agent cluster status`.

use crate::output::{self, Exit};
use crate::{Options, wiring};
use agent_core::boot::BootConfig;
use agent_core::fleet;
use agent_core::store::{Store, StoreUrl};
use anstream::print;
use anyhow::{Context, anyhow};

#[derive(clap::Args)]
pub struct Target {
    /// The cluster's store, such as s3://example-state/prod [default: the one in the boot config]
    #[arg(long, value_name = "URL")]
    store: Option<StoreUrl>,
    /// The cluster's region [default: the one that its nodes report]
    #[arg(long)]
    region: Option<String>,
}

pub async fn status(options: &Options, target: Target) -> anyhow::Result<Exit> {
    let url = match target.store {
        Some(url) => url,
        None => {
            let file = output::read(options.config.as_ref()).context("give the cluster's store with --store")?;
            BootConfig::parse(&options.config, &file).map_err(|problem| anyhow!("{problem}"))?.store
        }
    };
    // Any region of the right partition leads to the bucket.
    let usual = ["AWS_REGION", "AWS_DEFAULT_REGION"].into_iter().find_map(|name| std::env::var(name).ok());
    let store = Store { url, region: target.region.clone().or(usual).unwrap_or_else(|| "us-east-1".into()) };
    let fleet = fleet::survey(&wiring::ports()?.0, &store, target.region.as_deref()).await;
    let fleet =
        fleet.map_err(|finding| anyhow!(finding.described().replace("the instance's role", "your AWS identity")))?;
    match options.json {
        true => output::json(&fleet)?,
        false => print!("{}", fleet.view()),
    }
    Ok(Exit::unless(!fleet.is_healthy()))
}
