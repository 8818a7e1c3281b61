//! `agent cluster`.

mod backups;
mod credentials;
mod history;
mod init;
mod laptop;
mod member;
mod oidc;
mod origin;
mod protect;
mod publish;
mod restore;
mod rollout;
mod secret;
mod status;

use crate::output::{self, Exit};
use crate::{Options, duration, wiring};
use agent_aws::Aws;
use agent_clients::store::Store;
use agent_core::admin::Refusal;
use agent_core::report::fleet::Region;
use agent_frontends::boot_config::BootConfig;
use agent_model::store_layout::{CLUSTER_CONFIG, StoreUrl};
use agent_model::values::KmsKey;
use agent_ports::names::{GroupName, Label, is_word};
use anyhow::{Context, Result, anyhow};
use laptop::Laptop;
use std::path::PathBuf;
use std::time::Duration;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// The cluster's store, such as s3://example-state/prod [default: the one in the boot config]
    #[arg(long, global = true, value_name = "URL", env = "BOOTSTRAP_AGENT_STORE")]
    store: Option<StoreUrl>,
    /// The cluster's region [default: AWS_REGION, or your AWS profile's; for status, the one that the nodes report comes first]
    #[arg(long, global = true)]
    region: Option<Label>,
    /// Encrypt what is written with this KMS key [default: `kms_key` under [store], else as the bucket does]
    #[arg(long, global = true, value_name = "ARN")]
    kms_key: Option<KmsKey>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Create the store: the config, the CAs and the service-account key. It replaces nothing
    Init(init::Arguments),
    /// Check a config and its add-ons, show how they differ from the stored ones, and upload them
    Publish {
        /// The config, or - for standard input
        #[arg(default_value = CLUSTER_CONFIG)]
        file: PathBuf,
        #[command(flatten)]
        flags: publish::Flags,
    },
    /// Bring the running nodes to the published config, in place or by replacing their instances
    Rollout(rollout::Arguments),
    /// Print the published config, or an earlier version of it
    Get { version: Option<u32> },
    /// List the versions of the config, its add-ons and its secrets
    History,
    /// Publish an earlier version again, with its add-ons and secrets
    Rollback {
        /// As `history` lists it [default: the one before the last]
        version: Option<u32>,
        #[command(flatten)]
        flags: publish::Flags,
        /// Do not ask
        #[arg(long)]
        yes: bool,
    },
    /// Keep files' contents and registries' logins out of the config
    #[command(subcommand)]
    Secret(secret::Command),
    /// Write the discovery document and the public key that IAM roles for service accounts (IRSA) need
    Oidc {
        /// The folder to write them in
        #[arg(long, value_name = "DIR")]
        out: String,
    },
    /// Show what blocks the cluster, then its totals, warnings and backups, its etcd slots and its nodes
    Status {
        /// Only this group's nodes
        #[arg(long, value_name = "NAME")]
        group: Option<GroupName>,
        /// Wait up to this long for it to be healthy
        #[arg(long, value_name = "DURATION", value_parser = duration)]
        wait: Option<Duration>,
    },
    /// Switch on the protections that a running cluster lacks and is ready for, and say what the others wait for
    Protect(protect::Arguments),
    /// Print a kubeconfig with a short-lived admin certificate
    Kubeconfig(credentials::KubeconfigArguments),
    /// Print a kubeconfig with a certificate from the control plane, in your AWS identity's name. It needs no CA key
    Login(credentials::Wanted),
    /// Keep a fresh join token in the store, for a cluster that the agent does not run
    Token(credentials::TokenArguments),
    /// List etcd's snapshots, oldest first
    Backups,
    /// Take a snapshot of etcd now
    Backup,
    /// Start etcd anew from a snapshot, on new volumes. The old ones are kept
    Restore(restore::Arguments),
    /// List or change etcd's members
    #[command(subcommand)]
    Member(member::Command),
    /// Replace a key, while the cluster serves
    Rotate(rollout::RotateArguments),
}

fn life(text: &str) -> Result<Duration, String> {
    let usable = Duration::from_secs(60)..=Duration::from_secs(365 * 86_400);
    let life = duration(text).map_err(|error| error.to_string())?;
    usable
        .contains(&life)
        .then_some(life)
        .ok_or("it must be from 1m to 365d".into())
}

pub fn subject_name(text: &str) -> Result<String, String> {
    if text.starts_with("system:") {
        Err("names that begin with `system:` are Kubernetes' own, and their rights cannot be taken away".into())
    } else if is_word(text, "-_.@+:", 64) {
        Ok(text.into())
    } else {
        Err("use at most 64 letters, digits, -, _, ., @, + or :".into())
    }
}

fn for_a_person(refusal: impl Into<Refusal>) -> anyhow::Error {
    anyhow!(refusal.into().for_a_person())
}

pub async fn run(
    options: &Options,
    Arguments {
        command,
        store,
        region,
        kms_key,
    }: Arguments,
) -> Result<Exit> {
    let url = match store {
        Some(url) => url,
        None => {
            let file = output::read(options.config.as_ref()).context("give the cluster's store with --store")?;
            BootConfig::parse(&options.config, &file)
                .map_err(|problem| anyhow!("{problem}"))?
                .store
        }
    };
    let known_region = region.as_deref().map(String::from).or(Aws::usual_region().await);
    // Any region of the right partition leads to the bucket.
    let store = Store::new(url, known_region.as_deref().unwrap_or("us-east-1"));
    let store = &Store {
        kms_key: kms_key.map(|key| key.to_string()),
        ..store
    };
    let ports = &wiring::ports()?.0;
    let given = region.as_deref().map(Region::Given);
    let instances_in = given.or(known_region.as_deref().map(Region::Usual));
    let laptop = async || Laptop::at(ports, store, instances_in).await;
    match command {
        Command::Init(asked) => init::run(options, ports, store, asked).await,
        Command::Publish { file, flags } => publish::publish(options, ports, (store, instances_in), &file, flags).await,
        Command::Rollout(asked) => rollout::run(options, &laptop().await?, asked).await,
        Command::Get { version } => history::get(ports, store, version).await,
        Command::History => history::list(options, ports, store).await,
        Command::Rollback { version, flags, yes } => {
            publish::rollback(options, ports, (store, instances_in), version, flags, yes).await
        }
        Command::Secret(command) => secret::run(options, ports, store, command).await,
        Command::Oidc { out } => oidc::run(options, ports, store, &out).await,
        Command::Status { group, wait } => {
            status::run(options, ports, store, instances_in, group, wait.unwrap_or_default()).await
        }
        Command::Protect(asked) => protect::run(options, ports, store, instances_in, asked).await,
        Command::Kubeconfig(asked) => credentials::kubeconfig(ports, store, asked).await,
        Command::Login(asked) => credentials::login(ports, store, asked).await,
        Command::Token(asked) => credentials::token(options, ports, store, asked).await,
        Command::Backups => backups::list(options, ports, store).await,
        Command::Backup => backups::take(options, &laptop().await?).await,
        Command::Restore(asked) => restore::run(options, ports, store, instances_in, asked).await,
        Command::Member(command) => member::run(options, &laptop().await?, command).await,
        Command::Rotate(asked) => rollout::rotate(options, &laptop().await?, asked).await,
    }
}
