//! Whether this instance is in service, in a warm pool, or about to go away.

use super::leave::LeavePhase;
use super::notices::{item, spot_notice, target_state, termination};
use crate::stage::{self, Stage};
use agent_clients::metadata::unreachable;
use agent_engine::Progress;
use agent_engine::{Info, Next, Pace, Phase};
use agent_model::finding::{Code, Finding};
use agent_model::plan::{Hooks, Instance, NodePlan};
use agent_model::status::State;
use agent_model::text::printable;
use agent_ports::{PortResult, Ports};
use std::{fmt, sync::Arc, time::Duration};
use tokio::time::Instant;

/// The metadata service has no target state until Auto Scaling has set the first, a moment after the launch.
const STATE_PATIENCE: Duration = Duration::from_secs(90);
/// For this long an instance without one looks often, in case it belongs to a warm pool after all.
const FIRST_MINUTES: Duration = Duration::from_secs(300);

pub struct LifecyclePhase {
    progress: Progress,
    started: Instant,
    is_spot: Option<bool>,
    is_scaled: bool,
    /// The last stage that was seen. It holds while the metadata service is silent.
    last: Option<Stage>,
}

/// What the config says about Auto Scaling.
#[derive(Clone, PartialEq)]
pub enum Scaling {
    Unmentioned,
    /// It has hooks, and the role may ask for the instance's state.
    MayAsk(Instance),
    /// It has a hook, and the role may only complete that.
    MayNotAsk,
}

impl Scaling {
    pub fn of(node: Arc<NodePlan>) -> Self {
        if node.hooks == Hooks::default() {
            Self::Unmentioned
        } else if node.hooks.complete_only_in_group.is_some() {
            Self::MayNotAsk
        } else {
            Self::MayAsk(node.instance.clone())
        }
    }
}

pub struct Seen {
    stage: Stage,
    is_latched: bool,
}

pub struct Latch(String);

impl fmt::Display for Latch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "begin to leave, because {}", self.0)
    }
}

impl LifecyclePhase {
    pub fn new(progress: Progress) -> Self {
        Self {
            progress,
            started: Instant::now(),
            is_spot: None,
            is_scaled: false,
            last: None,
        }
    }

    /// `None` if the metadata service has no target state.
    async fn ask_metadata(&mut self, ports: &Ports) -> PortResult<Option<Stage>> {
        let target = target_state(ports).await?;
        self.is_scaled = target.is_some();
        if self.is_spot.is_none() {
            let life_cycle = item(ports, "meta-data/instance-life-cycle").await?;
            self.is_spot = Some(life_cycle.as_deref() == Some("spot"));
        }
        if self.is_spot == Some(true)
            && let Some(why) = spot_notice(ports).await?
        {
            return Ok(Some(Stage::Leaving(why)));
        }
        Ok(target.map(|target| self.stage_in(&target)))
    }

    fn stage_in(&self, state: &str) -> Stage {
        if let Some(why) = termination(state) {
            return Stage::Leaving(why);
        }
        // A volume that is on its way out must not be mounted again.
        let is_letting_go = !matches!(
            self.progress.state(LeavePhase::INFO.name),
            State::Ready | State::Blocked
        );
        if state.starts_with("Warmed:") || (self.last == Some(Stage::Warm) && is_letting_go) {
            Stage::Warm
        } else {
            Stage::InService
        }
    }

    /// An instance that is meant for a warm pool must not join, or take etcd's volumes, because it booted early.
    async fn without_target_state(&self, ports: &Ports, scaling: &Scaling) -> Result<Stage, Finding> {
        let awaited = Finding::new(
            Code::LifecycleStateAwaited,
            "Auto Scaling has not said whether this instance is for a warm pool",
        );
        let awaited = match scaling {
            _ if self.last == Some(Stage::InService) => return Ok(Stage::InService),
            Scaling::Unmentioned => return Ok(self.stage_in("")),
            Scaling::MayNotAsk => awaited,
            Scaling::MayAsk(instance) => match ports.scaling.instance(&instance.region, &instance.id).await {
                Ok(scaled) => return Ok(self.stage_in(&scaled.map(|scaled| scaled.state).unwrap_or_default())),
                Err(fault) => awaited.with_fault(&fault),
            },
        };
        match &self.last {
            Some(last) => Ok(last.clone()),
            None if self.started.elapsed() < STATE_PATIENCE => Err(awaited),
            None => Ok(Stage::InService),
        }
    }
}

impl Phase for LifecyclePhase {
    const INFO: Info = Info::new("lifecycle", Pace::REMOTE).keeps_output_briefly();
    type In = Scaling;
    type Seen = Seen;
    type Change = Latch;
    type Out = Stage;

    async fn observe(&mut self, ports: &Ports, scaling: &Scaling) -> Result<Seen, Finding> {
        if let Some(why) = stage::latched(ports).await? {
            return Ok(Seen {
                stage: Stage::Leaving(printable(&why)),
                is_latched: true,
            });
        }
        let stage = match self.ask_metadata(ports).await {
            Ok(Some(stage)) => stage,
            Ok(None) => self.without_target_state(ports, scaling).await?,
            Err(fault) => self.last.clone().ok_or_else(|| unreachable(fault))?,
        };
        Ok(Seen {
            stage: self.last.insert(stage).clone(),
            is_latched: false,
        })
    }

    fn decide(_: &Scaling, seen: &Seen) -> Next<Latch, Stage> {
        let detail = match &seen.stage {
            Stage::Leaving(why) if !seen.is_latched => return Next::change(Latch(why.clone())),
            Stage::Leaving(_) => "leaving",
            Stage::Warm => "in a warm pool",
            Stage::InService => "in service",
        };
        Next::Ready(seen.stage.clone(), detail.into())
    }

    async fn apply(&mut self, ports: &Ports, _: &Scaling, Latch(why): &Latch) -> Result<(), Finding> {
        Ok(stage::latch(ports, why).await?)
    }

    fn notes(_: &Scaling, seen: &Seen) -> Vec<Finding> {
        match &seen.stage {
            Stage::InService => Vec::new(),
            Stage::Warm => vec![Finding::new(Code::InWarmPool, "this instance waits in a warm pool")],
            Stage::Leaving(why) => vec![Finding::new(
                Code::Leaving,
                format!("this node is leaving, because {why}"),
            )],
        }
    }

    fn partial_output(_: &Scaling, seen: &Seen) -> Option<Stage> {
        Some(seen.stage.clone())
    }

    fn keeps_ready(_: &Latch) -> bool {
        true
    }

    fn recheck_after(&self) -> Duration {
        let may_get_notice = self.is_scaled || self.is_spot == Some(true) || self.started.elapsed() < FIRST_MINUTES;
        Duration::from_secs(if may_get_notice { 5 } else { 30 })
    }
}
