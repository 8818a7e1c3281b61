//! `agent iam-policy`.

use crate::output::{self, Exit};
use agent_frontends::native::policy;
use agent_model::store_layout::StoreUrl;
use agent_model::text;
use agent_ports::names::{GroupName, Label};
use anyhow::Context;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Arguments {
    /// The cluster.toml, or - for standard input
    file: PathBuf,
    /// The cluster's store, such as s3://example-state/prod
    #[arg(long, value_name = "URL")]
    store: StoreUrl,
    /// The group whose instances get the role
    #[arg(long, value_name = "NAME")]
    group: GroupName,
    /// Needed only in China or GovCloud
    #[arg(long, default_value = "us-east-1")]
    region: Label,
}

pub fn run(
    Arguments {
        file,
        store,
        group,
        region,
    }: &Arguments,
) -> anyhow::Result<Exit> {
    let config = super::check::bootable(file)?;
    let unknown = || {
        format!(
            "there is no group `{group}`; there are {}",
            text::list(config.groups.keys())
        )
    };
    output::json(&policy::for_group(
        &config,
        config.groups.get_key_value(group).with_context(unknown)?,
        store,
        region,
    ))?;
    Ok(Exit::Success)
}
