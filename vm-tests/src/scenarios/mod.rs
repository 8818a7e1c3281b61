//! Guest scenarios. A boot is slow, so the scenarios of a suite share their guests; each can also run alone.

mod ami;
mod cloud_node;
#[expect(
    clippy::ptr_arg,
    reason = "a suite's scenarios share one signature, and some add or remove guests"
)]
pub mod cluster;
mod diagnosis;
mod eks;
mod eks_scripts;
mod extras;
mod first_release;
mod fleet;
#[expect(clippy::ptr_arg, reason = "as for `cluster`")]
mod handover;
mod ipv6;
#[expect(clippy::ptr_arg, reason = "as for `cluster`")]
mod kops_control_plane;
mod kops_take_over;
mod kops_worker;
pub mod kubeadm;
mod life;
mod member;
mod network_add_on;
mod one_node;
mod package;
mod platforms;
mod policies;
mod power;
mod production;
mod protections;
mod pulls;
#[expect(clippy::ptr_arg, reason = "as for `cluster`")]
mod quorum;
mod returns;
mod terraform;
mod token_job;
mod trial;
#[expect(clippy::ptr_arg, reason = "as for `cluster`")]
mod upgrade;
mod upgrade_by_downloads;
mod volumes;
mod worker;

use crate::harness::setup::Cache;
use crate::lab::Lab;
use crate::lab::guest::Guest;
use agent_model::finding::Code;
use anyhow::{Context, Result};
use std::time::Instant;

type Scenario<G> = fn(&Lab, &mut G) -> Result<()>;

pub struct Suite<G: 'static = Guest> {
    name: &'static str,
    /// Whether plain `cargo lab test` runs it.
    by_default: bool,
    boot: fn(&Lab) -> Result<G>,
    scenarios: &'static [(&'static str, Scenario<G>)],
}

/// A plain [`Guest`] joins a control plane on the host. A cluster has its own.
pub trait Guests {
    const ARE_A_CLUSTER: bool;
    fn all(&self) -> &[Guest];
}

impl Guests for Guest {
    const ARE_A_CLUSTER: bool = false;
    fn all(&self) -> &[Guest] {
        std::slice::from_ref(self)
    }
}

impl Guests for Vec<Guest> {
    const ARE_A_CLUSTER: bool = true;
    fn all(&self) -> &[Guest] {
        self
    }
}

/// For a suite that needs only the control plane on the host.
pub struct NoGuests;

impl Guests for NoGuests {
    const ARE_A_CLUSTER: bool = false;
    fn all(&self) -> &[Guest] {
        &[]
    }
}

pub trait AnySuite: Sync {
    fn name(&self) -> &'static str;
    fn by_default(&self) -> bool;
    fn scenarios(&self) -> Vec<&'static str>;
    /// Stops at the first failure, since the guests are then in an unknown state.
    fn play(&self, cache: &Cache, only: &[String]) -> Result<()>;
}

/// These mostly keep one core busy. They run two at a time, so the longest come first.
pub const ON_ONE_CORE: &[&dyn AnySuite] = &[
    &one_node::SUITE,
    &power::JOINING,
    &power::FOUNDING,
    &power::CLOUD_INIT,
    &handover::SUITE,
    &kops_control_plane::SUITE,
    &kops_control_plane::WITH_CHANNELS_POD,
    &terraform::SUITE,
    &trial::AGAINST_MOTO,
    &diagnosis::SUITE,
    &member::SUITE,
    &life::SUITE,
    &ami::SUITE,
    &returns::SUITE,
    &extras::SUITE,
    &kops_worker::SUITE,
    &eks::SUITE,
    &eks_scripts::SUITE,
    &kubeadm::SUITE,
    &network_add_on::SUITE,
    &volumes::SUITE,
    &worker::SUITE,
    &package::SUITE,
    &pulls::SUITE,
    &ipv6::SUITE,
    &platforms::DEBIAN_12,
    &platforms::CONTAINERD_2,
    &token_job::SUITE,
];

/// These have several busy guests, and run alone.
pub const ON_BOTH_CORES: &[&dyn AnySuite] = &[
    &cluster::SUITE,
    &kops_take_over::SUITE,
    &trial::AGAINST_GUESTS,
    &upgrade::SUITE,
    &upgrade_by_downloads::SUITE,
    &first_release::SUITE,
    &production::SUITE,
    &fleet::SUITE,
    &quorum::ETCD,
    &quorum::CONTROL_PLANES,
];

pub fn suites() -> impl Iterator<Item = &'static dyn AnySuite> {
    ON_ONE_CORE.iter().chain(ON_BOTH_CORES).copied()
}

pub fn play(cache: &Cache, name: &str, only: &[String]) -> Result<()> {
    suites()
        .find(|suite| suite.name() == name)
        .context("no such suite")?
        .play(cache, only)
}

impl<G: Guests> AnySuite for Suite<G> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn by_default(&self) -> bool {
        self.by_default
    }

    fn scenarios(&self) -> Vec<&'static str> {
        self.scenarios.iter().map(|(name, _)| *name).collect()
    }

    fn play(&self, cache: &Cache, only: &[String]) -> Result<()> {
        let lab = Lab::start(cache, self.name, !G::ARE_A_CLUSTER)?;
        let mut started = Instant::now();
        let mut guests = (self.boot)(&lab)?;
        for (name, scenario) in self
            .scenarios
            .iter()
            .filter(|(name, _)| only.iter().any(|asked| asked == name))
        {
            let result = scenario(&lab, &mut guests);
            println!(
                "{:<6} {name} ({}s)",
                if result.is_ok() { "ok" } else { "FAILED" },
                started.elapsed().as_secs()
            );
            for guest in guests.all().iter().filter(|_| result.is_err()) {
                let logs = guest.sh("journalctl -o short-monotonic; tail -n 40 /var/log/pods/*/*/*.log || true");
                std::fs::write(
                    lab.place.path(&format!("{}.journal", guest.id)),
                    logs.unwrap_or_default(),
                )?;
            }
            result.context(*name)?;
            started = Instant::now();
        }
        Ok(())
    }
}

/// Fails, showing both sides, unless they are equal.
macro_rules! ensure_eq {
    ($actual:expr, $expected:expr) => {{
        let (actual, expected) = (&$actual, &$expected);
        anyhow::ensure!(
            actual == expected,
            "{} is {actual:?}, not {expected:?}",
            stringify!($actual)
        );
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
