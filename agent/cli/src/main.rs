//! The `agent` command.

mod client;
mod commands;
mod daemon;
mod help;
mod output;
mod streams;
mod wiring;

use agent_ports::paths;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use commands::*;
use output::Exit;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

const EXIT_CODES: &str =
    "Exit codes: 0 success; 1 not ready, problems found or input refused; 2 wrong usage; 3 daemon not reachable.";

/// Turns an EC2 instance into a working Kubernetes node, and says why when it cannot.
#[derive(Parser)]
#[command(name = "agent", version, after_help = EXIT_CODES)]
struct Cli {
    #[command(flatten)]
    options: Options,
    #[command(subcommand)]
    command: Command,
}

#[derive(Args)]
#[command(next_help_heading = "Options for every command")]
struct Options {
    /// The boot config. If the file does not exist, the user data is read instead
    #[arg(long, global = true, value_name = "FILE", default_value = paths::BOOT_CONFIG)]
    config: String,
    /// The daemon's socket
    #[arg(long, global = true, value_name = "PATH", default_value = paths::SOCKET)]
    socket: PathBuf,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon. It formats disks and rewrites /etc: start it only on a node
    Run,
    /// Show the root cause of any trouble, then each phase
    Status {
        /// Keep showing it until interrupted
        #[arg(long)]
        watch: bool,
        /// Show the boot as a waterfall, with its critical path
        #[arg(long, conflicts_with = "watch")]
        timings: bool,
    },
    /// Block until the node is ready, showing progress
    Wait {
        /// Give up after this long, such as 90s or 10m
        #[arg(long, value_name = "DURATION", value_parser = duration)]
        timeout: Option<Duration>,
    },
    /// Show what the agent would change now, and what a pending config would. Change nothing
    Plan,
    /// Take the store's config, and go back to the last good one if the node is not ready again in time
    Apply {
        /// How long the node has to be ready again
        #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "5m")]
        timeout: Duration,
    },
    /// Stop repairs, until `agent resume` or a reboot
    Pause {
        /// Resume after this long, such as 30m or 1h
        #[arg(long = "for", value_name = "DURATION", value_parser = duration)]
        length: Option<Duration>,
    },
    /// End a pause
    Resume,
    /// Detach this node's etcd volumes and remove its DNS records, so that another instance can take over. A reboot undoes it
    Leave(control::Leave),
    /// Leave the cluster, and remove what the agent made. etcd's data stays on its volumes
    Reset {
        /// Do not ask
        #[arg(long)]
        yes: bool,
        /// Only list the steps
        #[arg(long)]
        dry_run: bool,
    },
    /// Diagnose this node, reading only. Works on nodes that other tools made
    Doctor {
        /// Check instead that this disk is fit to become an AMI, for the groups of FILE if it is given
        #[arg(long, value_name = "FILE")]
        image: Option<Option<PathBuf>>,
    },
    /// Save programs' versions and the pause image on this disk, for faster boots. Run it when you bake an AMI
    PrepareImage(prepare_image::Arguments),
    /// Write a support archive, with secrets removed
    Bundle {
        /// The file to create [default: bootstrap-agent-TIME.tar.gz]
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
    /// Validate a cluster.toml, offline
    Check {
        /// The file, or - for standard input
        file: PathBuf,
        /// Fail on warnings too
        #[arg(long)]
        strict: bool,
    },
    /// Write, offline, the files that an instance would get
    Render(render::Inputs),
    /// Say what a finding means and how to fix it, or list all codes
    Explain { code: Option<String> },
    /// Print a cluster.toml for another tool's config
    #[command(subcommand)]
    Import(Import),
    /// Create, change, restore or look at a whole cluster
    Cluster(cluster::Arguments),
    /// List or change etcd's members. Run it on a node that is one
    #[command(subcommand)]
    Member(member::Command),
    /// Print the least IAM policy for a group, offline
    IamPolicy(iam_policy::Arguments),
    /// Print what the Terraform module needs to know of a cluster.toml, offline
    TerraformInput(terraform_input::Arguments),
    /// Print the token with which kubelet logs in to an EKS cluster
    #[command(subcommand)]
    Eks(eks::Command),
    /// Boot this kOps node in place of nodeup. The program also does this when its file is named `nodeup`
    Nodeup(nodeup::Arguments),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a directory
    Man { directory: PathBuf },
}

#[derive(Subcommand)]
enum Import {
    /// Convert kOps Cluster and InstanceGroup manifests; warnings go to standard error
    Kops {
        /// The manifests, or - for standard input
        file: PathBuf,
    },
}

fn duration(text: &str) -> Result<Duration, humantime::DurationError> {
    text.parse()
        .map(Duration::from_secs)
        .or_else(|_| humantime::parse_duration(text))
}

fn main() -> ExitCode {
    let matches = help::grouped(Cli::command()).try_get_matches_from(nodeup::arguments());
    let exit = match matches.and_then(|matches| Cli::from_arg_matches(&matches)) {
        Ok(cli) => run(cli),
        Err(usage) => output::usage(&usage),
    };
    if streams::has_failed() {
        Exit::Problems.into()
    } else {
        exit.into()
    }
}

fn run(Cli { options, command }: Cli) -> Exit {
    if matches!(
        command,
        Command::Plan
            | Command::Reset { .. }
            | Command::Doctor { .. }
            | Command::Bundle { .. }
            | Command::Cluster(_)
            | Command::Member(_)
            | Command::Nodeup(_)
    ) {
        wiring::adopt_daemon_environment();
    }
    // One thread: the engine is sequential, and blocking work has a pool of its own.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let result = runtime.map_err(anyhow::Error::from).and_then(|runtime| {
        let result = runtime.block_on(dispatch(&options, command));
        // A hung read must not keep the process alive.
        runtime.shutdown_background();
        result
    });
    result.unwrap_or_else(|error| output::failure(&options, &error))
}

async fn dispatch(options: &Options, command: Command) -> anyhow::Result<Exit> {
    match command {
        Command::Run => daemon::run(options).await,
        Command::Status { timings: true, .. } => status::timings(options).await,
        Command::Status { watch: true, .. } => status::watch(options).await,
        Command::Status { .. } => status::once(options).await,
        Command::Wait { timeout } => status::wait(options, timeout).await,
        Command::Plan => plan::run(options).await,
        Command::Apply { timeout } => control::apply(options, timeout).await,
        Command::Pause { length } => control::pause(options, length).await,
        Command::Resume => control::resume(options).await,
        Command::Leave(arguments) => control::leave(options, arguments).await,
        Command::Reset { yes, dry_run } => reset::run(options, yes, dry_run).await,
        Command::Doctor { image: None } => doctor::run(options).await,
        Command::Doctor { image: Some(file) } => doctor::image(options, file.as_deref()).await,
        Command::PrepareImage(arguments) => prepare_image::run(options, arguments).await,
        Command::Bundle { out } => doctor::bundle(options, out).await,
        Command::Import(Import::Kops { file }) => import::kops(options, &file),
        Command::Cluster(arguments) => cluster::run(options, arguments).await,
        Command::Member(command) => member::run(options, command).await,
        Command::IamPolicy(arguments) => iam_policy::run(&arguments),
        Command::TerraformInput(arguments) => terraform_input::run(&arguments),
        Command::Eks(command) => eks::run(command).await,
        Command::Nodeup(arguments) => nodeup::run(options, arguments).await,
        Command::Check { file, strict } => check::run(options, &file, strict),
        Command::Render(inputs) => render::run(options, &inputs).await,
        Command::Completions { shell } => manual::completions(shell),
        Command::Man { directory } => manual::pages(&directory),
        Command::Explain { code } => explain::run(options, code.as_deref()),
    }
}
