//! Auto Scaling's lifecycle hooks. A launch hook is held until the node works, so that a bad rollout stops at one node.

use super::leave::LeavePhase;
use crate::control_plane::api::ApiPhase;
use crate::etcd::etcd::EtcdPhase;
use crate::machine::{
    extras::ExtrasPhase, host::HostPhase, images::ImagesPhase, preload::PreloadPhase, runtime::RuntimePhase,
};
use crate::node::{join::JoinPhase, kubelet::KubeletPhase};
use crate::stage::Stage;
use crate::storage::volumes::{ETCD, VolumesPhase};
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_engine::{Progress, Shared};
use agent_model::finding::{Code, Finding};
use agent_model::plan::NodePlan;
use agent_model::status::State;
use agent_model::text;
use agent_ports::{Hook, Ports, Scaled};
use std::{fmt, sync::Arc, time::Duration};
use tokio::time::Instant;

const HEARTBEAT: Duration = Duration::from_secs(25);
const REST: Duration = Duration::from_secs(300);
/// Termination frees the volumes too, so holding on for longer would only keep the successor waiting.
const LEAVING_PATIENCE: Duration = Duration::from_secs(120);
/// Auto Scaling's answers may be behind the metadata service's, but not by this much.
const LAG: Duration = Duration::from_secs(600);

const PACE: Pace = Pace::SCARCE;

pub struct HooksPhase {
    progress: Progress,
    /// The launch hook that is held until this node works.
    held_hook: Shared<Option<String>>,
    transition: Option<Transition>,
}

/// What is known since the stage last changed. Once it is over, only a warm instance calls Auto Scaling again.
struct Transition {
    stage: Stage,
    began: Instant,
    ask_at: Option<Instant>,
    waiting: Option<Waiting>,
    /// When Auto Scaling last heard from us, or was first seen to wait.
    beaten: Instant,
    is_refused: bool,
}

#[derive(Clone)]
pub struct Waiting {
    scaled: Scaled,
    /// One of these holds the instance.
    hooks: Vec<String>,
}

pub struct Seen {
    waiting: Option<Waiting>,
    awaited: Option<&'static str>,
    is_due: bool,
    is_refused: bool,
}

pub enum Change {
    Heartbeat(Waiting),
    Complete(Waiting),
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Heartbeat(it) => write!(f, "ask for more time under the hook {}", it.hooks.join(" or ")),
            Self::Complete(it) => write!(f, "complete the hook {}", it.hooks.join(" or ")),
        }
    }
}

type Input = (Arc<NodePlan>, Stage);

/// The hooks that may be holding an instance in this state. `None` if it has yet to come to where they would.
fn hooks_at(node: &NodePlan, stage: &Stage, state: &str) -> Option<Vec<String>> {
    let (launch, termination) = (&node.hooks.launch, &node.hooks.termination);
    let hooks = match (stage, state.trim_start_matches("Warmed:"), state.starts_with("Warmed:")) {
        (Stage::InService, "Pending:Wait", false) => vec![launch],
        // An instance that returns to the pool is held by the termination hook, in the same state.
        (Stage::Warm, "Pending:Wait", true) => vec![launch, termination],
        (Stage::Leaving(_), "Terminating:Wait", _) => vec![termination],
        (Stage::InService, rest, false) | (Stage::Warm, rest, true) if rest != "Pending" => Vec::new(),
        (Stage::Leaving(_), "Terminating:Proceed" | "Terminated", _) => Vec::new(),
        _ => return None,
    };
    Some(hooks.into_iter().flatten().cloned().collect())
}

/// The phases that must be done before the hook is completed.
/// A load balancer takes an instance only after the hook, so a member cannot wait for anything behind one.
fn proof(node: &NodePlan, stage: &Stage) -> Vec<Info> {
    match stage {
        Stage::Leaving(_) => vec![LeavePhase::INFO],
        Stage::Warm => {
            let mut phases = vec![LeavePhase::INFO, HostPhase::INFO, ExtrasPhase::INFO, RuntimePhase::INFO];
            if PreloadPhase::is_needed(node) {
                phases.push(PreloadPhase::INFO);
            }
            phases.push(ImagesPhase::INFO);
            phases
        }
        // With no heartbeats, a slow join would outlast the hook.
        Stage::InService if node.hooks.complete_only_in_group.is_some() => vec![ExtrasPhase::INFO, KubeletPhase::INFO],
        Stage::InService if node.etcd.quorum().is_some() => vec![ExtrasPhase::INFO, EtcdPhase::INFO, ApiPhase::INFO],
        Stage::InService if node.etcd.slots().is_some() => {
            vec![VolumesPhase::<ETCD>::INFO, ExtrasPhase::INFO, KubeletPhase::INFO]
        }
        Stage::InService => vec![ExtrasPhase::INFO, KubeletPhase::INFO, JoinPhase::INFO],
    }
}

impl Transition {
    /// Without Auto Scaling's word, the hook is taken to be pending until it is completed or has surely timed out.
    fn unseen(&mut self, node: &NodePlan, group: &str, awaited: Option<&'static str>) -> Seen {
        if (self.is_refused && self.began.elapsed() > LAG) || matches!(self.stage, Stage::Leaving(_)) {
            self.ask_at = None;
        }
        let is_resting = self.is_refused && self.beaten.elapsed() < HEARTBEAT;
        let scaled = Scaled {
            group: group.into(),
            state: String::new(),
        };
        let waiting = Waiting {
            scaled,
            hooks: Vec::from_iter(node.hooks.launch.clone()),
        };
        let is_pending = self.ask_at.is_some() && !is_resting;
        Seen {
            waiting: is_pending.then_some(waiting),
            awaited,
            is_due: false,
            is_refused: false,
        }
    }
}

impl HooksPhase {
    pub fn new(progress: Progress, held_hook: &Shared<Option<String>>) -> Self {
        Self {
            progress,
            held_hook: held_hook.clone(),
            transition: None,
        }
    }
}

impl NodePhase for HooksPhase {
    type Reads = Stage;

    fn is_needed(node: &NodePlan) -> bool {
        node.hooks != Default::default()
    }

    fn input(node: Arc<NodePlan>, stage: Self::Reads) -> Option<Self::In> {
        Some((node, stage))
    }
}

impl Phase for HooksPhase {
    const INFO: Info = Info::new("hooks", PACE).in_background();
    type In = Input;
    type Seen = Seen;
    type Change = Change;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, (node, stage): &Input) -> Result<Seen, Finding> {
        let (now, is_leaving) = (Instant::now(), matches!(stage, Stage::Leaving(_)));
        self.transition.take_if(|it| it.stage != *stage);
        let it = self.transition.get_or_insert_with(|| Transition {
            stage: stage.clone(),
            began: now,
            ask_at: Some(now),
            waiting: None,
            beaten: now,
            is_refused: false,
        });
        // Out of service, a phase that is shown as skipped has not yet heard of the new stage.
        let is_done = |state: State| state == State::Ready || (state.is_done() && *stage == Stage::InService);
        let awaited = |began: Instant| {
            let awaited = proof(node, stage)
                .into_iter()
                .map(|info| info.name)
                .find(|phase| !is_done(self.progress.state(phase)));
            awaited.filter(|_| !is_leaving || began.elapsed() < LEAVING_PATIENCE)
        };
        if let Some(group) = &node.hooks.complete_only_in_group {
            return Ok(it.unseen(node, group, awaited(it.began)));
        }
        // The hook's name is the same at the next launch, which an old answer would complete with nothing proven.
        let may_act = it.waiting.is_some() && (!it.is_refused || it.beaten.elapsed() >= HEARTBEAT);
        let will_complete = may_act && awaited(it.began).is_none();
        // An instance can be taken from the pool and sent back between two looks at the metadata service.
        let may_have_missed = *stage == Stage::Warm && it.beaten.elapsed() >= REST;
        if will_complete || may_have_missed || it.ask_at.is_some_and(|at| at <= now) {
            let scaled = ports.scaling.instance(&node.instance.region, &node.instance.id).await?;
            let hooks = scaled.as_ref().and_then(|scaled| hooks_at(node, stage, &scaled.state));
            let is_to_come = hooks.is_none() && (is_leaving || it.began.elapsed() < LAG);
            it.ask_at = is_to_come.then(|| now + (it.began.elapsed() / 4).clamp(PACE.first, HEARTBEAT));
            it.waiting = scaled
                .zip(hooks)
                .filter(|it| !it.1.is_empty())
                .map(|(scaled, hooks)| Waiting { scaled, hooks });
        }
        let launch = it
            .waiting
            .as_ref()
            .filter(|_| *stage == Stage::InService && !it.is_refused);
        self.held_hook.set(launch.map(|waiting| waiting.hooks.concat()));
        Ok(Seen {
            waiting: it.waiting.clone(),
            awaited: awaited(it.began),
            is_due: it.beaten.elapsed() >= HEARTBEAT,
            is_refused: it.is_refused,
        })
    }

    fn decide(_: &Input, seen: &Seen) -> Next<Change, ()> {
        let Some(waiting) = &seen.waiting else {
            return Next::Ready((), "no hook of ours is pending".into());
        };
        let hooks = waiting.hooks.join(" or ");
        match (seen.awaited, seen.is_due) {
            (_, false) if seen.is_refused => Next::Ready((), format!("{hooks} is not pending")),
            (None, _) => Next::change(Change::Complete(waiting.clone())),
            (Some(_), true) => Next::change(Change::Heartbeat(waiting.clone())),
            (Some(phase), false) => Next::Ready((), format!("holding {hooks} until {phase} is ready")),
        }
    }

    async fn apply(&mut self, ports: &Ports, (node, _): &Input, change: &Change) -> Result<(), Finding> {
        let (Change::Heartbeat(Waiting { scaled, hooks }) | Change::Complete(Waiting { scaled, hooks })) = change;
        let mut was_held = false;
        for name in hooks {
            let hook = Hook {
                group: &scaled.group,
                name,
                instance: &node.instance.id,
            };
            was_held |= match change {
                Change::Heartbeat(_) => ports.scaling.heartbeat(&node.instance.region, hook).await?,
                Change::Complete(_) => ports.scaling.complete(&node.instance.region, hook).await?,
            };
        }
        if let Some(it) = &mut self.transition {
            (it.beaten, it.is_refused, it.ask_at) = (Instant::now(), !was_held, (!was_held).then(Instant::now));
            it.waiting
                .take_if(|_| was_held && matches!(change, Change::Complete(_)));
        }
        Ok(())
    }

    fn notes(_: &Input, seen: &Seen) -> Vec<Finding> {
        let finding = |Waiting { scaled, hooks }: &Waiting| {
            Finding::new(
                Code::HookNotPending,
                format!("Auto Scaling holds this instance, but not by {}", text::list(hooks)),
            )
            .with("group", &scaled.group)
            .with("state", &scaled.state)
        };
        seen.waiting.iter().filter(|_| seen.is_refused).map(finding).collect()
    }

    fn recheck_after(&self) -> Duration {
        let is_over = self
            .transition
            .as_ref()
            .is_some_and(|it| it.ask_at.is_none() && it.waiting.is_none());
        if is_over { REST } else { Duration::from_secs(1) }
    }
}
