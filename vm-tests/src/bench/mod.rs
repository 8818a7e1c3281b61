//! `cargo lab bench`: the release build beside what it replaces, in the same image. The sides take turns.

mod at_rest;
mod cpu;
mod figures;
mod founding;
mod joining;
mod many_nodes;
mod member;
mod snapshot;

use crate::harness::process::{Run, progress};
use crate::harness::setup::{self, Cache, isolate};
use crate::lab::Lab;
use crate::lab::guest::{Guest, PATIENCE};
use anyhow::Result;
use clap::ValueEnum;
use std::time::{Duration, Instant};

#[derive(clap::Args)]
pub struct Selection {
    /// Measure only these
    parts: Vec<Part>,
    /// How often each side runs
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u8).range(1..=9))]
    rounds: u8,
    /// How many CPUs the guests have that are compared with kubeadm's
    #[arg(long, default_values_t = [1, 2], value_delimiter = ',', value_parser = clap::value_parser!(u8).range(1..=8))]
    cpus: Vec<u8>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Part {
    /// From the start of bootstrap to Node Ready
    Join,
    /// From power-on to Node Ready
    PowerOn,
    /// From an empty bucket to a serving API
    Init,
    /// From a free volume to a healthy etcd member, and the steps on the way
    Member,
    /// From an allowed config to its fetch
    Denied,
    /// Size, and a worker's memory and CPU
    AtRest,
    /// A control plane with 5,000 Nodes
    ManyNodes,
    /// 500 and 5,000 workers that join at once, in the simulation
    ManyJoins,
}

/// Each part gets a lab of its own.
pub fn run(cache: &Cache, selection: &Selection) -> Result<()> {
    let _lock = cache.lock()?;
    setup::prepare(cache, &Default::default())?;
    let parts = if selection.parts.is_empty() {
        Part::value_variants()
    } else {
        &selection.parts
    };
    for part in parts {
        let value = part.to_possible_value().unwrap_or_default();
        let title = value.get_help().map(ToString::to_string).unwrap_or_default();
        let measure = |cpus: u8| {
            let words = [value.get_name(), &selection.rounds.to_string(), &cpus.to_string()];
            isolate::command(cache, "bench").args(words).show()
        };
        match part {
            Part::Join | Part::PowerOn | Part::Init => selection.cpus.iter().try_for_each(|cpus| {
                progress(format!("{title}, with {cpus} CPU"));
                measure(*cpus)
            })?,
            Part::Member | Part::Denied | Part::AtRest | Part::ManyNodes => {
                progress(title);
                measure(1)?;
            }
            Part::ManyJoins => {
                progress(title);
                setup::cargo("sim joins").show()?;
            }
        }
    }
    Ok(())
}

impl Part {
    pub fn run_name(self) -> String {
        format!("bench-{}", self.to_possible_value().unwrap_or_default().get_name())
    }

    pub fn measure(self, cache: &Cache, rounds: u8, cpus: u8) -> Result<()> {
        let has_own_control_plane = matches!(self, Self::Init | Self::Member | Self::ManyNodes);
        let lab = Lab::start(cache, &self.run_name(), !has_own_control_plane)?;
        match self {
            Self::Join => joining::from_bootstrap(&lab, rounds, cpus),
            Self::PowerOn => joining::from_power_on(&lab, rounds, cpus),
            Self::Init => founding::from_empty_bucket(&lab, rounds, cpus),
            Self::Member => member::from_free_volume(&lab, rounds),
            Self::Denied => member::from_allowed_config(&lab, rounds),
            Self::AtRest => at_rest::measure(&lab),
            Self::ManyNodes => many_nodes::measure(&lab),
            Self::ManyJoins => anyhow::bail!("the simulation needs no lab"),
        }
    }
}

/// How long it takes until `look` succeeds. It must cost the guest next to nothing.
fn time_until<T>(what: &str, mut look: impl FnMut() -> Result<T>) -> Result<f64> {
    let started = Instant::now();
    while let Err(error) = look() {
        anyhow::ensure!(started.elapsed().as_secs() < PATIENCE, "gave up on {what}: {error:#}");
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(started.elapsed().as_secs_f64())
}

/// Returns a script that puts back these files of the guest, as they are now.
fn copy_of(guest: &Guest, paths: &str) -> Result<String> {
    let archive = guest.sh(&format!("cd /; tar -cz {paths} | base64"))?;
    Ok(format!("base64 -d <<'END' | tar -C / -xz\n{archive}\nEND"))
}
