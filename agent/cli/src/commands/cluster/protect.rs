//! `agent cluster protect`.

use super::{for_a_person, history};
use crate::Options;
use crate::output::{self, Exit};
use crate::streams::println;
use agent_clients::store::Store;
use agent_core::protect;
use agent_core::report::fleet::{self, Region};
use agent_model::protections::Protection;
use agent_model::text;
use agent_ports::Ports;
use anyhow::Result;
use serde_json::json;

#[derive(clap::Args)]
pub struct Arguments {
    /// Say what would be switched on, but change nothing
    #[arg(long)]
    dry_run: bool,
    /// Switch this one on though it may refuse what runs today, such as pod-security; may be repeated
    #[arg(long, value_name = "NAME")]
    allow: Vec<Protection>,
}

pub async fn run(
    options: &Options,
    ports: &Ports,
    store: &Store,
    region: Option<Region<'_>>,
    asked: Arguments,
) -> Result<Exit> {
    let fleet = fleet::survey(ports, store, region).await.map_err(for_a_person)?;
    let allowed = asked.allow.into_iter().collect();
    let plan = protect::plan(ports, store, &fleet, &allowed)
        .await
        .map_err(for_a_person)?;
    if !asked.dry_run {
        plan.carry_out(ports, store).await.map_err(for_a_person)?;
        history::refresh_copy(ports, store).await?;
    }
    if options.json {
        output::json(&json!({ "dry_run": asked.dry_run, "switched_on": plan.ready, "waiting": plan.waiting }))?;
    } else {
        print(&plan, asked.dry_run);
    }
    Ok(Exit::unless(plan.ready.is_empty() && !plan.waiting.is_empty()))
}

fn print(plan: &protect::Plan, is_dry_run: bool) {
    let ready = text::list(&plan.ready);
    if plan.ready.is_empty() && plan.waiting.is_empty() {
        println!("No protection is pending.");
    } else if is_dry_run {
        println!("Would switch on: {ready}. Nothing was changed.");
    } else if !plan.ready.is_empty() {
        println!("Switched on: {ready}.");
        println!("New nodes take them, if their AMI has this agent. For running nodes, run `agent cluster rollout`.");
    }
    for (protection, reasons) in &plan.waiting {
        println!("\n{protection} waits:");
        for reason in reasons {
            println!("  {}", text::printable(reason));
        }
    }
}
