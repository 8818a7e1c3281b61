//! Whether this instance is in service, in a warm pool, or about to go away.

use super::leave::LeavePhase;
use crate::stage::{self, Stage};
use agent_clients::metadata::unreachable;
use agent_engine::Progress;
use agent_engine::{Info, Next, Pace, Phase};
use agent_model::finding::{Code, Finding};
use agent_model::status::State;
use agent_model::text::printable;
use agent_ports::{PortResult, Ports};
use serde_json::Value;
use std::{fmt, time::Duration};

pub struct LifecyclePhase {
    progress: Progress,
    is_spot: Option<bool>,
    is_scaled: bool,
    /// The last stage that was seen. It holds while the metadata service is silent.
    last: Option<Stage>,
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

async fn item(ports: &Ports, path: &str) -> PortResult<Option<String>> {
    let answer = ports.metadata.get(path).await?;
    Ok(answer.map(|bytes| String::from_utf8_lossy(&bytes).trim().into()))
}

impl LifecyclePhase {
    pub fn new(progress: Progress) -> Self {
        Self {
            progress,
            is_spot: None,
            is_scaled: false,
            last: None,
        }
    }

    async fn ask(&mut self, ports: &Ports) -> PortResult<Stage> {
        let target = item(ports, "meta-data/autoscaling/target-lifecycle-state").await?;
        self.is_scaled = target.is_some();
        if self.is_spot.is_none() {
            let life_cycle = item(ports, "meta-data/instance-life-cycle").await?;
            self.is_spot = Some(life_cycle.as_deref() == Some("spot"));
        }
        if self.is_spot == Some(true) {
            let notice = item(ports, "meta-data/spot/instance-action").await?.unwrap_or_default();
            let notice: Value = serde_json::from_str(&notice).unwrap_or_default();
            // A hibernated instance wakes in the same boot, and would find itself still leaving.
            if let Some(action @ ("stop" | "terminate")) = notice["action"].as_str() {
                return Ok(Stage::Leaving(format!("EC2 is about to {action} this spot instance")));
            }
        }
        let is_letting_go = !matches!(
            self.progress.state(LeavePhase::INFO.name),
            State::Ready | State::Blocked
        );
        Ok(match target.unwrap_or_default() {
            state if state.ends_with("Terminated") => {
                Stage::Leaving("Auto Scaling is terminating this instance".into())
            }
            state if state.starts_with("Warmed:") => Stage::Warm,
            // A volume that is on its way out must not be mounted again.
            _ if self.last == Some(Stage::Warm) && is_letting_go => Stage::Warm,
            _ => Stage::InService,
        })
    }
}

impl Phase for LifecyclePhase {
    const INFO: Info = Info::new("lifecycle", Pace::LOCAL).keeps_output_briefly();
    type In = ();
    type Seen = Seen;
    type Change = Latch;
    type Out = Stage;

    async fn observe(&mut self, ports: &Ports, (): &()) -> Result<Seen, Finding> {
        if let Some(why) = stage::latched(ports).await? {
            return Ok(Seen {
                stage: Stage::Leaving(printable(&why)),
                is_latched: true,
            });
        }
        let stage = match self.ask(ports).await {
            Ok(stage) => stage,
            Err(fault) => self.last.clone().ok_or_else(|| unreachable(fault))?,
        };
        Ok(Seen {
            stage: self.last.insert(stage).clone(),
            is_latched: false,
        })
    }

    fn decide((): &(), seen: &Seen) -> Next<Latch, Stage> {
        let detail = match &seen.stage {
            Stage::Leaving(why) if !seen.is_latched => return Next::change(Latch(why.clone())),
            Stage::Leaving(_) => "leaving",
            Stage::Warm => "in a warm pool",
            Stage::InService => "in service",
        };
        Next::Ready(seen.stage.clone(), detail.into())
    }

    async fn apply(&mut self, ports: &Ports, (): &(), Latch(why): &Latch) -> Result<(), Finding> {
        Ok(stage::latch(ports, why).await?)
    }

    fn notes((): &(), seen: &Seen) -> Vec<Finding> {
        match &seen.stage {
            Stage::InService => Vec::new(),
            Stage::Warm => vec![Finding::new(Code::InWarmPool, "this instance waits in a warm pool")],
            Stage::Leaving(why) => vec![Finding::new(
                Code::Leaving,
                format!("this node is leaving, because {why}"),
            )],
        }
    }

    fn partial_output((): &(), seen: &Seen) -> Option<Stage> {
        Some(seen.stage.clone())
    }

    fn keeps_ready(_: &Latch) -> bool {
        true
    }

    fn recheck_after(&self) -> Duration {
        let may_get_notice = self.is_scaled || self.is_spot == Some(true);
        Duration::from_secs(if may_get_notice { 5 } else { 30 })
    }
}
