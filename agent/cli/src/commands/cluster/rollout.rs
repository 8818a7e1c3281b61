//! `agent cluster rollout` and `rotate`.

use super::for_a_person;
use super::laptop::Laptop;
use crate::output::{self, Exit};
use crate::streams::eprintln;
use crate::{Options, duration};
use agent_clients::rollout::progress::KeyKind;
use agent_core::operations::rollout::{self, Share};
use agent_core::operations::rotate::{self, Consent};
use agent_model::text;
use agent_ports::names::GroupName;
use anyhow::Result;
use std::time::Duration;

#[derive(clap::Args)]
pub struct Pace {
    /// How many of each group's workers at once, such as 5 or 50% [default: 25%, or 10% if they are drained]
    #[arg(long, value_name = "N")]
    max_unavailable: Option<Share>,
    /// How long a node has to get ready again [default: 5m]
    #[arg(long, value_name = "DURATION", value_parser = super::life)]
    timeout: Option<Duration>,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// Only this group's nodes
    #[arg(long, value_name = "NAME")]
    group: Option<GroupName>,
    /// Drain each node and replace its instance, for a new AMI or minor version
    #[arg(long)]
    replace: bool,
    #[command(flatten)]
    pace: Pace,
    /// Halt if a node's pods have not all gone by then [default: 15m]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    drain_timeout: Option<Duration>,
    /// Say what would restart where, but change nothing
    #[arg(long)]
    dry_run: bool,
    /// End an unfinished rollout, and uncordon its nodes
    #[arg(long, conflicts_with_all = ["group", "replace", "dry_run"])]
    cancel: bool,
    /// Do not ask
    #[arg(long)]
    yes: bool,
}

#[derive(clap::Args)]
pub struct RotateArguments {
    /// ca, etcd-ca, service-account or encryption
    key: KeyKind,
    #[command(flatten)]
    pace: Pace,
    /// Go on though pods may lose the API (old-pods), or their tokens may be refused (stale-tokens)
    #[arg(long, value_name = "HARM", value_parser = ["old-pods", "stale-tokens"])]
    allow: Vec<String>,
    /// Do not ask
    #[arg(long)]
    yes: bool,
}

impl Pace {
    fn options(&self) -> rollout::Options {
        let usual = rollout::Options::default();
        rollout::Options {
            max_unavailable: self.max_unavailable,
            timeout: self.timeout.unwrap_or(usual.timeout),
            ..usual
        }
    }
}

pub async fn run(options: &Options, laptop: &Laptop<'_>, asked: Arguments) -> Result<Exit> {
    if asked.cancel {
        return output::done(
            options,
            &rollout::cancel(laptop.operator()).await.map_err(for_a_person)?,
        );
    }
    let usual = asked.pace.options();
    let wanted = rollout::Options {
        only_group: asked.group,
        replace: asked.replace,
        drain_timeout: asked.drain_timeout.unwrap_or(usual.drain_timeout),
        ..usual
    };
    let forecast = rollout::forecast(laptop.operator(), &wanted)
        .await
        .map_err(for_a_person)?;
    if asked.dry_run && options.json {
        output::json(&forecast)?;
        return Ok(Exit::Success);
    } else if asked.dry_run {
        return output::done(
            options,
            &[forecast.describe(), vec!["nothing was changed".into()]].concat(),
        );
    }
    for line in forecast.describe() {
        eprintln!("{}", text::printable(&line));
    }
    if !forecast.batches.is_empty() {
        output::confirm(asked.yes, "this changes the running nodes")?;
    }
    let summary = carry_out(laptop, &wanted).await?;
    if options.json {
        output::json(&summary)?;
    }
    Ok(Exit::unless(!summary.left_out.is_empty()))
}

pub async fn carry_out(laptop: &Laptop<'_>, wanted: &rollout::Options) -> Result<rollout::Summary> {
    let summary = rollout::run(laptop.operator(), wanted, &laptop.scratch())
        .await
        .map_err(for_a_person)?;
    for (instance, why) in &summary.left_out {
        eprintln!("warning: {instance} was left out: {}", text::printable(why));
    }
    eprintln!("The rollout has finished. Nodes done: {}.", summary.finished);
    Ok(summary)
}

pub async fn rotate(options: &Options, laptop: &Laptop<'_>, asked: RotateArguments) -> Result<Exit> {
    let consequence = match asked.key {
        KeyKind::Ca => "every kubeconfig and certificate from the present CA will be refused",
        KeyKind::EtcdCa => "etcd will refuse every certificate from its present CA",
        KeyKind::ServiceAccount => "tokens that are kept in Secrets will be refused",
        KeyKind::Encryption => "every Secret is written anew",
    };
    output::confirm(
        asked.yes,
        &format!("each control plane restarts three times, and {consequence}"),
    )?;
    let allows = |harm: &str| asked.allow.iter().any(|allowed| allowed == harm);
    let consent = Consent {
        old_pods: allows("old-pods"),
        stale_tokens: allows("stale-tokens"),
    };
    let done = rotate::rotate(
        laptop.operator(),
        asked.key,
        consent,
        &asked.pace.options(),
        &laptop.scratch(),
    )
    .await;
    output::done(options, &done.map_err(for_a_person)?)
}
