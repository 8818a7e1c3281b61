//! Guest scenarios. A boot is slow, so the scenarios of a suite share a guest; each can also run alone.

mod diagnosis;
mod kubeadm;
pub mod member;
mod network_add_on;
mod volumes;
mod worker;

use crate::guest::Guest;
use crate::lab::Lab;
use crate::setup::Cache;
use agent_core::finding::Code;
use anyhow::{Context, Result};
use std::time::Instant;

type Scenario = fn(&Lab, &mut Guest) -> Result<()>;

pub struct Suite {
    pub name: &'static str,
    /// Whether plain `cargo lab test` runs it.
    pub by_default: bool,
    boot: fn(&Lab) -> Result<Guest>,
    pub scenarios: &'static [(&'static str, Scenario)],
}

/// They run two at a time, so the two longest come first.
pub const SUITES: &[Suite] =
    &[diagnosis::SUITE, member::SUITE, kubeadm::SUITE, network_add_on::SUITE, volumes::SUITE, worker::SUITE];

/// Stops at the first failure, since the guest is then in an unknown state.
pub fn play(cache: &Cache, name: &str, only: &[String]) -> Result<()> {
    let suite = SUITES.iter().find(|suite| suite.name == name).context("no such suite")?;
    let lab = Lab::start(cache, name)?;
    let mut started = Instant::now();
    let mut guest = (suite.boot)(&lab)?;
    for (name, scenario) in suite.scenarios.iter().filter(|(name, _)| only.iter().any(|it| it == name)) {
        let result = scenario(&lab, &mut guest);
        println!("{:<6} {name} ({}s)", if result.is_ok() { "ok" } else { "FAILED" }, started.elapsed().as_secs());
        if result.is_err() {
            std::fs::write(
                lab.place.path("journal.log"),
                guest.sh("journalctl -o short-monotonic").unwrap_or_default(),
            )?;
        }
        result.context(*name)?;
        started = Instant::now();
    }
    Ok(())
}

/// Fails, showing both sides, unless they are equal.
macro_rules! ensure_eq {
    ($actual:expr, $expected:expr) => {{
        let (actual, expected) = (&$actual, &$expected);
        anyhow::ensure!(actual == expected, "{} is {actual:?}, not {expected:?}", stringify!($actual));
    }};
}
use ensure_eq;

/// Waits for the finding, makes the repair, and checks that the same process then converges and drops the finding.
fn heals(guest: &Guest, code: Code, evidence: &[&str], repair: impl FnOnce() -> Result<()>) -> Result<()> {
    guest.names(code, evidence)?;
    let pid = agent_pid(guest)?;
    repair()?;
    guest.converges()?;
    ensure_eq!(agent_pid(guest)?, pid);
    Ok(())
}

/// The agent's process, which stays the same when a node heals with no restart.
fn agent_pid(guest: &Guest) -> Result<String> {
    guest.sh("systemctl show --value -p MainPID bootstrap-agent")
}
