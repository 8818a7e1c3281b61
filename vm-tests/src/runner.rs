//! `cargo lab test`.

use crate::harness::process::{Run, progress};
use crate::harness::setup::{self, Cache, Debian, isolate};
use crate::scenarios::{AnySuite, SUITES};
use anyhow::{Context, Result, ensure};
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::Mutex;

/// Emulation keeps a core busy for each guest.
const AT_ONCE: usize = 2;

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
    for suite in SUITES {
        println!(
            "{}{}",
            suite.name(),
            if suite.by_default() { "" } else { " (with --all)" }
        );
        suite.scenarios().iter().for_each(|name| println!("  {name}"));
    }
    Ok(())
}

pub fn test(cache: &Cache, selection: &Selection) -> Result<()> {
    let known = || {
        SUITES
            .iter()
            .flat_map(|suite| suite.scenarios().into_iter().chain([suite.name()]))
    };
    for name in &selection.names {
        ensure!(
            known().any(|it| it == name),
            "there is no scenario `{name}`; `cargo lab list` shows them"
        );
    }
    let _lock = cache.lock()?;
    if selection.names.is_empty() {
        let moto = setup::moto(cache)?;
        progress("Running the tests that need no guest");
        setup::cargo("test --workspace --locked")
            .env("MOTO_SERVER", moto)
            .show()?;
        progress("Running the simulation's proofs, optimised");
        for proof in ["seeds", "crashes", "fleet"] {
            setup::cargo("sim").arg(proof).show()?;
        }
    }
    let is_for_another_platform = |name: &String| {
        ["debian-12", "containerd-2", "kops"]
            .iter()
            .any(|it| name.starts_with(it))
    };
    setup::prepare(
        cache,
        selection.all || selection.names.iter().any(is_for_another_platform),
    )?;

    let build = setup::digest(&[&setup::image::stamp(cache, Debian::Trixie), &cache.lab_program])?;
    let record = cache.root.join("passed");
    let earlier = fs::read_to_string(&record)
        .ok()
        .filter(|text| selection.resume && text.starts_with(&build))
        .unwrap_or(build + "\n");
    let chosen = |suite: &dyn AnySuite| {
        let is_asked = |name: &&str| match &selection.names[..] {
            [] => suite.by_default() || selection.all,
            names => names.iter().any(|it| it == name || it == suite.name()),
        };
        suite
            .scenarios()
            .into_iter()
            .filter(is_asked)
            .filter(|name| !earlier.lines().any(|it| it == *name))
            .collect()
    };
    let mut work: Vec<(&dyn AnySuite, Vec<&str>)> = SUITES.iter().map(|suite| (*suite, chosen(*suite))).collect();
    for (suite, names) in &mut work {
        if suite.name().starts_with("kops") && !names.is_empty() && !crate::lab::kops::has_samples() {
            println!(
                "skipped {}: kOps' own test data is not beside the checkout",
                suite.name()
            );
            names.clear();
        }
    }
    let total: usize = work.iter().map(|(_, names)| names.len()).sum();
    if work
        .iter()
        .any(|(suite, names)| !suite.by_default() && !names.is_empty())
    {
        setup::kubernetes(cache, setup::OLDER_KUBERNETES, &setup::PROGRAMS)?;
    }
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
    let (clusters, singles): (Vec<_>, Vec<_>) = work
        .iter()
        .filter(|it| !it.1.is_empty())
        .partition(|it| it.0.is_a_cluster());
    let queue = Mutex::new(singles.into_iter());
    std::thread::scope(|scope| {
        for _ in 0..AT_ONCE {
            scope.spawn(|| std::iter::from_fn(|| queue.lock().ok()?.next()).for_each(run));
        }
    });
    clusters.into_iter().for_each(run);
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
