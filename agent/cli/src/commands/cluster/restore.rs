//! `agent cluster restore`.

use super::for_a_person;
use super::laptop::Laptop;
use crate::Options;
use crate::output::{self, Exit};
use crate::streams::eprintln;
use agent_clients::store::Store;
use agent_core::admin::copy;
use agent_core::operations::restore;
use agent_core::report::fleet::Region;
use agent_model::store_layout::StoreUrl;
use agent_model::text;
use agent_ports::Ports;
use agent_ports::names::Label;
use anyhow::Result;

#[derive(clap::Args)]
pub struct Arguments {
    /// Only this etcd cluster; may be repeated [default: all]
    #[arg(long, value_name = "NAME")]
    etcd: Vec<Label>,
    /// An object under backups/NAME/; one for each etcd cluster [default: the newest]
    #[arg(long, value_name = "KEY")]
    snapshot: Vec<String>,
    /// First fill the store, which has been lost, from this one: the config's `backups.copy_to`
    #[arg(long, value_name = "URL", conflicts_with = "dry_run")]
    from: Option<StoreUrl>,
    /// Go back to the volumes that the last restore has kept
    #[arg(long, conflicts_with_all = ["etcd", "snapshot", "from", "dry_run"])]
    undo: bool,
    /// Verify the snapshots and say what would happen, but change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask
    #[arg(long)]
    yes: bool,
}

fn tell(lines: &[String]) {
    for line in lines {
        eprintln!("{}", text::printable(line));
    }
}

pub async fn run(
    options: &Options,
    ports: &Ports,
    store: &Store,
    region: Option<Region<'_>>,
    asked: Arguments,
) -> Result<Exit> {
    if let Some(url) = &asked.from {
        let second = Store::new(url.clone(), &store.region);
        let laptop = Laptop::new(ports, store)?;
        tell(
            &copy::fill_from(ports, store, &second, &asked.snapshot, &laptop.scratch())
                .await
                .map_err(for_a_person)?,
        );
    }
    let laptop = Laptop::at(ports, store, region).await?;
    let operator = laptop.operator();
    if asked.undo {
        output::confirm(
            asked.yes,
            "this replaces the members' instances, and abandons every write since the restore",
        )?;
        return output::done(options, &restore::undo(operator).await.map_err(for_a_person)?);
    }
    let is_unfinished = restore::is_unfinished(operator, &asked.etcd, &asked.snapshot)
        .await
        .map_err(for_a_person)?;
    let mut plan = None;
    if !is_unfinished {
        plan = Some(
            restore::plan(operator, &asked.etcd, &asked.snapshot, &laptop.scratch())
                .await
                .map_err(for_a_person)?,
        );
    }
    let description = match &plan {
        Some(plan) => plan.description.clone(),
        None => vec!["going on with the restore that was cut short".into()],
    };
    if asked.dry_run {
        return output::done(options, &[description, vec!["nothing was changed".into()]].concat());
    }
    tell(&description);
    output::confirm(
        asked.yes,
        "this stops any old member that still runs, and abandons every write since the snapshot",
    )?;
    output::done(
        options,
        &restore::carry_out(operator, plan).await.map_err(for_a_person)?,
    )
}
