//! `cargo lab test`.

use crate::harness::process::{Run, progress};
use crate::harness::setup::{self, Cache, Debian, Extra, KUBERNETES_VERSIONS, isolate};
use crate::scenarios::{AnySuite, ON_BOTH_CORES, suites};
use anyhow::{Context, Result, ensure};
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::Mutex;

/// The simulation's scenarios, which take ten times as long unless they are optimised.
const SKIP_SCENARIOS: &str = "--skip ::run:: --skip crashes:: --skip every_code_in_the_catalogue";
/// Emulation keeps a core busy for each guest.
const AT_ONCE: usize = 2;

/// Plain `cargo lab test` has time for only this much of a suite with several guests.
const CLUSTER_BY_DEFAULT: &str = "from-an-empty-bucket";

#[derive(clap::Args)]
pub struct Selection {
    /// Run only these scenarios or suites; see `cargo lab list`
    names: Vec<String>,
    /// Add every other guest scenario
    #[arg(long, conflicts_with = "names")]
    all: bool,
    /// Skip the scenarios that have passed on this very build
    #[arg(long)]
    resume: bool,
}

pub fn list() -> Result<()> {
    for suite in suites() {
        println!(
            "{}{}",
            suite.name(),
            if suite.by_default() { "" } else { " (with --all)" }
        );
        suite.scenarios().iter().for_each(|name| println!("  {name}"));
    }
    Ok(())
}

impl Selection {
    fn scenarios_of(&self, suite: &dyn AnySuite) -> Vec<&'static str> {
        let mut scenarios = suite.scenarios();
        if self.names.is_empty() {
            scenarios.retain(|scenario| suite.by_default() || *scenario == CLUSTER_BY_DEFAULT || self.all);
        } else {
            scenarios.retain(|scenario| self.names.iter().any(|name| name == scenario || name == suite.name()));
        }
        scenarios
    }
}

fn extras_of(suite: &dyn AnySuite) -> &'static [Extra] {
    match suite.name() {
        "ami" => &[Extra::Containerd2, Extra::Stock],
        "containerd-2" => &[Extra::Containerd2],
        "debian-12" => &[Extra::Bookworm],
        name if name.starts_with("kops") => &[Extra::Containerd2],
        _ => &[],
    }
}

/// Those that only this suite needs.
fn fetch_programs_for(cache: &Cache, suite: &dyn AnySuite) -> Result<()> {
    match suite.name() {
        "first-release" | "package" => setup::released_agent(cache),
        "upgrade-by-downloads" => setup::kubernetes(cache, setup::EARLIER_PATCH, &setup::PROGRAMS),
        "terraform" => setup::moto(cache).and_then(|_| setup::terraform(cache)),
        "trial-resources" => {
            setup::moto(cache)?;
            setup::aws_cli(cache)?;
            setup::terraform(cache)
        }
        "trial-exercises" => setup::aws_cli(cache).map(drop),
        _ => Ok(()),
    }
}

fn test_without_guests(cache: &Cache) -> Result<()> {
    let moto = setup::moto(cache)?;
    let kubernetes = std::env::join_paths(KUBERNETES_VERSIONS.map(|version| cache.kubernetes_programs(version)))?;
    progress("Running the tests that need no guest");
    setup::cargo(&format!("test --workspace --locked -- {SKIP_SCENARIOS}"))
        .env("MOTO_SERVER", moto)
        .env("REAL_KUBERNETES", kubernetes)
        // It needs no library but glibc 2.34, so it runs outside its tree.
        .env("REAL_ETCD", cache.rootfs(Debian::Trixie).join("usr/bin/etcd"))
        .show()?;
    progress("Running the simulation's scenarios and proofs, optimised");
    setup::cargo("test --locked --profile sim --package agent-sim --test scenarios").show()?;
    for proof in ["seeds", "crashes", "fleet", "rollout"] {
        setup::cargo("sim").arg(proof).show()?;
    }
    Ok(())
}

pub fn test(cache: &Cache, selection: &Selection) -> Result<()> {
    for name in &selection.names {
        let has_it = |suite: &dyn AnySuite| suite.name() == name || suite.scenarios().contains(&name.as_str());
        ensure!(
            suites().any(has_it),
            "there is no scenario `{name}`; `cargo lab list` shows them"
        );
    }
    let mut work: Vec<(&dyn AnySuite, Vec<&str>)> = Vec::new();
    for suite in suites() {
        let scenarios = selection.scenarios_of(suite);
        if scenarios.is_empty() {
            continue;
        }
        if suite.name().starts_with("kops") && !crate::lab::kops::has_samples() {
            println!(
                "skipped {}: kOps' own test data is not beside the checkout",
                suite.name()
            );
        } else {
            work.push((suite, scenarios));
        }
    }

    let _lock = cache.lock()?;
    let extras = work.iter().flat_map(|(suite, _)| extras_of(*suite));
    setup::prepare(cache, &extras.copied().collect())?;
    setup::iam_simulator(cache)?;
    work.iter()
        .try_for_each(|(suite, _)| fetch_programs_for(cache, *suite))?;
    for version in KUBERNETES_VERSIONS {
        setup::kubernetes(cache, version, &setup::PROGRAMS)?;
    }
    if selection.names.is_empty() {
        test_without_guests(cache)?;
    }

    let build = setup::digest(&[&setup::image::stamp(cache, Debian::Trixie), &cache.lab_program])?;
    let record = cache.root.join("passed");
    let earlier = fs::read_to_string(&record)
        .ok()
        .filter(|text| selection.resume && text.starts_with(&build))
        .unwrap_or(build + "\n");
    for (_, names) in &mut work {
        names.retain(|name| !earlier.lines().any(|passed| passed == *name));
    }
    let total: usize = work.iter().map(|(_, names)| names.len()).sum();
    progress(format!("Running {total} guest scenarios"));

    let passed = Mutex::new((0, earlier.clone()));
    let note_pass = |name: &str| {
        if let Ok(mut passed) = passed.lock() {
            *passed = (passed.0 + 1, format!("{}{name}\n", passed.1));
            fs::write(&record, &passed.1).ok();
        }
    };
    let run = |(suite, names): &(&dyn AnySuite, Vec<&str>)| {
        if let Err(error) = run_suite(cache, *suite, names, note_pass) {
            eprintln!(
                "{}: {error}; its logs are in {}",
                suite.name(),
                cache.run_directory(suite.name()).display()
            );
        }
    };
    let (alone, in_pairs): (Vec<_>, Vec<_>) = work
        .iter()
        .filter(|(_, names)| !names.is_empty())
        .partition(|(suite, _)| ON_BOTH_CORES.iter().any(|other| other.name() == suite.name()));
    let queue = Mutex::new(in_pairs.into_iter());
    std::thread::scope(|scope| {
        for _ in 0..AT_ONCE {
            scope.spawn(|| std::iter::from_fn(|| queue.lock().ok()?.next()).for_each(run));
        }
    });
    alone.into_iter().for_each(run);
    let passed = passed.lock().map_or(0, |passed| passed.0);
    println!("guests: {passed} passed, {} failed", total - passed);
    ensure!(passed == total, "guest scenarios failed");
    Ok(())
}

fn run_suite(cache: &Cache, suite: &dyn AnySuite, names: &[&str], note_pass: impl Fn(&str)) -> Result<()> {
    let mut child = isolate::command(cache, "suite")
        .arg(suite.name())
        .args(names)
        .stdout(Stdio::piped())
        .spawn()?;
    for line in BufReader::new(child.stdout.take().context("no pipe")?).lines() {
        let line = line?;
        println!("{line}");
        if let ["ok", name, ..] = line.split_whitespace().collect::<Vec<_>>()[..] {
            note_pass(name);
        }
    }
    ensure!(child.wait()?.success(), "it failed");
    Ok(())
}
