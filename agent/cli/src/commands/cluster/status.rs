//! `agent cluster status`.

use super::for_a_person;
use crate::Options;
use crate::output::{self, Exit};
use crate::streams::print;
use agent_clients::store::Store;
use agent_core::admin;
use agent_core::report::fleet::{self, Fleet, Region};
use agent_model::text;
use agent_ports::Ports;
use agent_ports::names::GroupName;
use anyhow::{Result, bail};
use std::time::{Duration, Instant};

pub async fn run(
    options: &Options,
    ports: &Ports,
    store: &Store,
    region: Option<Region<'_>>,
    group: Option<GroupName>,
    patience: Duration,
) -> Result<Exit> {
    const PAUSE: Duration = Duration::from_secs(10);
    if let Some(group) = &group {
        let groups = admin::stored_config(ports, store).await.map_err(for_a_person)?.groups;
        if !groups.contains_key(group) {
            bail!("there is no group `{group}`; there are {}", text::list(groups.keys()));
        }
    }
    let started = Instant::now();
    let fleet = loop {
        let mut surveyed = fleet::survey(ports, store, region).await;
        if let (Ok(fleet), Some(group)) = (&mut surveyed, &group) {
            fleet.keep_only_group(group);
        }
        let time_left = patience.saturating_sub(started.elapsed());
        if time_left.is_zero() || surveyed.as_ref().is_ok_and(Fleet::is_healthy) {
            break surveyed.map_err(for_a_person)?;
        }
        tokio::time::sleep(time_left.min(PAUSE)).await;
    };
    if options.json {
        output::json(&fleet)?;
    } else {
        print!("{}", fleet.view());
    }
    Ok(Exit::unless(!fleet.is_healthy()))
}
