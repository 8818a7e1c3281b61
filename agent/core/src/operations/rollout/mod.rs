//! `agent cluster rollout`: bringing every running node to the published config, in place or by replacing its instance.
//!
//! `targets` says who takes part, `turns` whose turn it is, and `verdicts` what a report means. `driver` gives the orders.

mod driver;
mod forecast;
mod preconditions;
mod targets;
mod turns;
mod verdicts;

pub use forecast::{Forecast, forecast};
pub(super) use preconditions::{require_all_have, require_all_take_orders, require_nothing_unfinished};
pub use turns::Share;

use super::Operator;
use super::session::Session;
use crate::admin::{Done, Refusal, apply};
use agent_clients::rollout::progress::{Goal, Rollout};
use agent_clients::rollout::{KeyGenerations, Order};
use agent_ports::names::{GroupName, InstanceId};
use serde::Serialize;
use std::collections::BTreeMap;
use std::time::Duration;

#[derive(Clone)]
pub struct Options {
    pub only_group: Option<GroupName>,
    pub replace: bool,
    /// Of each group. The default depends on whether pods are disturbed.
    pub max_unavailable: Option<Share>,
    /// How long a node has to get ready with the new config before it goes back.
    pub timeout: Duration,
    pub drain_timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            only_group: None,
            replace: false,
            max_unavailable: None,
            timeout: apply::USUAL_TIMEOUT,
            drain_timeout: Duration::from_secs(900),
        }
    }
}

impl Options {
    fn goal(&self, config_sha256: String) -> Goal {
        if self.replace {
            Goal::Replace { config_sha256 }
        } else {
            Goal::InPlace { config_sha256 }
        }
    }
}

#[derive(Debug, Default, Serialize)]
pub struct Summary {
    pub finished: usize,
    /// The nodes that it has gone on without, and why.
    pub left_out: BTreeMap<InstanceId, String>,
}

/// `scratch` is a path in a private directory, with room for a snapshot.
pub async fn run(operator: Operator<'_>, options: &Options, scratch: &str) -> Result<Summary, Refusal> {
    let mut session = Session::begin(operator, "rollout").await?;
    let outcome = bring_the_config(&mut session, options, scratch).await;
    session.end(outcome).await
}

async fn bring_the_config(session: &mut Session<'_>, options: &Options, scratch: &str) -> Result<Summary, Refusal> {
    let operator = session.operator;
    preconditions::require_no_restore(&session.progress)?;
    let forecast = session.during(forecast(operator, options)).await?;
    let goal = options.goal(forecast.config_sha256.clone());
    if !options.replace {
        forecast.require_no_obstacle()?;
    }
    let recorded = recorded_with(session, &goal, options.only_group.as_ref())?;
    // A rollout is recorded only after this, so one that is resumed has had it.
    if options.replace && recorded.is_none() {
        session
            .during(preconditions::prepare_replacing(operator, &forecast, scratch))
            .await?;
    }
    let rollout = take_up(operator, recorded, goal, options.only_group.clone()).await?;
    driver::drive(session, rollout, options, forecast.drained_groups()).await
}

/// Has every node that the step of a rotation concerns fetch its keys again.
pub(super) async fn fetch_keys(
    session: &mut Session<'_>,
    wanted: KeyGenerations,
    options: &Options,
) -> Result<Summary, Refusal> {
    let goal = Goal::Keys(wanted);
    let rollout = take_up(session.operator, recorded_with(session, &goal, None)?, goal, None).await?;
    driver::drive(session, rollout, options, Default::default()).await
}

/// The rollout in the store, if it is this one. `Err` if another is unfinished.
fn recorded_with(session: &Session, goal: &Goal, only_group: Option<&GroupName>) -> Result<Option<Rollout>, String> {
    match &session.progress.rollout {
        Some(same) if same.goal == *goal && same.only_group.as_ref() == only_group => Ok(Some(same.clone())),
        Some(other) if other.is_bringing_a_config() => Err(preconditions::unfinished(other)),
        Some(_) | None => Ok(None),
    }
}

/// One that has halted starts over.
async fn take_up(
    operator: Operator<'_>,
    recorded: Option<Rollout>,
    goal: Goal,
    only_group: Option<GroupName>,
) -> Result<Rollout, Refusal> {
    let fresh = Rollout::new(operator.new_id().await?, goal, only_group);
    Ok(match recorded {
        Some(unfinished) if unfinished.halted.is_none() => {
            operator.say(format!(
                "going on with a rollout that has done {} nodes",
                unfinished.finished.len()
            ));
            unfinished
        }
        // Nothing else tells a new instance from an old one.
        Some(Rollout { successors, .. }) => Rollout { successors, ..fresh },
        None => fresh,
    })
}

/// Nodes that are in the middle of a trial finish it, and those that are drained come back.
pub async fn cancel(operator: Operator<'_>) -> Done {
    let mut session = Session::begin(operator, "rollout --cancel").await?;
    let outcome = async {
        let Some(rollout) = session.progress.rollout.take() else {
            return Ok(vec!["no rollout is unfinished".into()]);
        };
        driver::close_tried_gates(operator, &rollout).await?;
        Order::withdraw(operator.ports, operator.store).await?;
        Ok(vec![format!(
            "cancelled the rollout, after {} nodes",
            rollout.finished.len()
        )])
    }
    .await;
    session.end(outcome).await
}
