//! `cargo lab`: real guests, booted in QEMU beside a local cloud, in a network namespace of their own.

mod bench;
mod cloud;
mod demo;
mod harness;
mod lab;
mod runner;
mod scenarios;
mod tasks;
mod trial;

use anyhow::Result;
use clap::{Parser, Subcommand};
use harness::setup::Cache;
use std::path::PathBuf;

/// Runs bootstrap-agent in real guests, with no AWS account.
#[derive(Parser)]
#[command(name = "cargo lab", bin_name = "cargo lab")]
struct Cli {
    /// Use KVM instead of software emulation. Untested
    #[arg(long, global = true)]
    kvm: bool,
    /// Give guests the release build, which takes long to make and then shortens every scenario
    #[arg(long, global = true)]
    release: bool,
    /// Where images and downloads are kept [default: ~/.cache/bootstrap-agent]
    #[arg(long, global = true, value_name = "DIR")]
    cache: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Launch a control-plane node and a worker at an empty bucket, and watch them become a cluster
    Demo {
        /// Use the simulated world: no root, no QEMU and no SDK build
        #[arg(long)]
        simulated: bool,
        /// Leave it running until Ctrl-C, for `cargo lab shell` and `cargo lab kubectl`
        #[arg(long, conflicts_with = "simulated")]
        keep: bool,
    },
    /// Run the tests that need no guest, then the main guest scenarios
    Test(runner::Selection),
    /// Measure the release build beside `kubeadm join` and the floors. Nothing else should run meanwhile
    Bench(bench::Selection),
    /// Try the agent in your own AWS account: make a cluster, break it, change it, restore it, delete it, and write a report
    AwsTrial(trial::Arguments),
    /// The part of `aws-trial` that a scenario runs against guests
    #[command(hide = true)]
    Exercise(trial::Cluster),
    /// List the guest scenarios
    List,
    /// Open a root shell on the control-plane node of `demo --keep`, or run one command there
    Shell {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// Run kubectl against the cluster of `demo --keep`
    Kubectl {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// The part that runs as root, in namespaces of its own
    #[command(hide = true, subcommand)]
    Inside(tasks::Task),
    /// The part of `shell` that runs in the demo's network namespace
    #[command(hide = true)]
    InGuest { script: String },
    /// The part of a scenario that runs in its guest
    #[command(hide = true)]
    Contracts { instance: String, serial: String },
}

fn main() -> std::process::ExitCode {
    match run(Cli::parse()) {
        Ok(()) => std::process::ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            std::process::ExitCode::FAILURE
        }
    }
}

fn run(cli: Cli) -> Result<()> {
    let cache = || Cache::open(cli.cache.clone(), cli.kvm, cli.release);
    match cli.command {
        Command::Demo { simulated: true, .. } => demo::simulated(),
        Command::Demo { keep, .. } => demo::real(&cache()?, keep),
        Command::Test(ref selection) => runner::test(&cache()?, selection),
        Command::Bench(ref selection) => bench::run(&cache()?.for_release(), selection),
        Command::AwsTrial(ref arguments) => trial::run(&cache()?.for_release(), arguments),
        Command::Exercise(ref cluster) => trial::exercise_alone(cluster),
        Command::List => runner::list(),
        Command::Shell { ref command } => demo::shell(&cache()?, command),
        Command::Kubectl { ref arguments } => demo::kubectl(&cache()?, arguments),
        Command::InGuest { ref script } => demo::in_guest(script),
        Command::Contracts {
            ref instance,
            ref serial,
        } => lab::contracts::inside_a_guest(instance, serial),
        Command::Inside(ref task) => tasks::inside(&cache()?, task),
    }
}
