//! Auto Scaling's lifecycle hooks. A launch hook is held until the node works, so that a bad rollout stops at one node.

use super::drain::{DrainPhase, Draining};
use super::leave::LeavePhase;
use crate::control_plane::api::ApiPhase;
use crate::etcd::etcd::EtcdPhase;
use crate::machine::{
    extras::ExtrasPhase, host::HostPhase, images::ImagesPhase, preload::PreloadPhase, runtime::RuntimePhase,
    sandbox::SandboxPhase,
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
/// A PodDisruptionBudget that can never be met must not keep a worker for ever.
const DRAIN_PATIENCE: Duration = Duration::from_secs(900);
/// Auto Scaling's answers may be behind the metadata service's, but not by this much.
const LAG: Duration = Duration::from_secs(600);

const PACE: Pace = Pace::SCARCE;

pub struct HooksPhase {
    progress: Progress,
    /// The launch hook that is held until this node works.
    held_hook: Shared<Option<String>>,
    draining: Draining,
    transition: Option<Transition>,
}

/// What is known since the stage last changed. Once it is over, only a warm instance calls Auto Scaling again.
struct Transition {
    stage: Stage,
    began: Instant,
    /// When to ask Auto Scaling for the instance's state. `None` once its answer is known.
    ask_at: Option<Instant>,
    waiting: Option<Waiting>,
    /// When Auto Scaling last had a heartbeat or a completion from us. Before the first, when the transition began.
    last_call: Instant,
    /// Auto Scaling answered that call by saying that none of our hooks holds the instance.
    is_refused: bool,
}

/// An instance that Auto Scaling holds in a waiting state.
#[derive(Clone)]
pub struct Waiting {
    scaled: Scaled,
    /// One of these holds the instance.
    hooks: Vec<String>,
}

pub struct Seen {
    waiting: Option<Waiting>,
    /// Counts only while the instance is `waiting`.
    hook: HookState,
    is_refused: bool,
}

/// Where a pending hook stands.
#[derive(Clone, Copy)]
enum HookState {
    /// Our last call was refused, and it is too soon for another.
    JustRefused,
    /// The hook stays until the phase of this name is done.
    HeldFor(&'static str),
    /// A phase is still awaited, and Auto Scaling must be asked for more time.
    NeedsHeartbeat,
    /// Nothing is awaited any more.
    Completable,
}

pub enum Change {
    Heartbeat(Waiting),
    Complete(Waiting),
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Heartbeat(waiting) => write!(f, "ask for more time under the hook {}", waiting.hooks.join(" or ")),
            Self::Complete(waiting) => write!(f, "complete the hook {}", waiting.hooks.join(" or ")),
        }
    }
}

type Input = (Arc<NodePlan>, Stage);

/// The hooks that may be holding an instance in this state. `None` if it has yet to come to where they would.
fn hooks_at(node: &NodePlan, stage: &Stage, state: &str) -> Option<Vec<String>> {
    let launch = &node.hooks.launch;
    let termination = &node.hooks.termination;
    let is_warmed = state.starts_with("Warmed:");
    let hooks = match (stage, state.trim_start_matches("Warmed:"), is_warmed) {
        (Stage::InService, "Pending:Wait", false) => vec![launch],
        // An instance that returns to the pool is held by the termination hook, in the same state.
        (Stage::Warm, "Pending:Wait", true) => vec![launch, termination],
        (Stage::Leaving(_), "Terminating:Wait", _) => vec![termination],
        // A refresh that replaces the root volume passes the termination hook, reboots, and then passes the launch hook.
        (Stage::InService, "ReplacingRootVolume:Wait", _) => vec![termination],
        (Stage::InService, "ReplacingRootVolume" | "ReplacingRootVolume:Proceed" | "RootVolumeReplaced", _) => {
            return None;
        }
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
            phases.extend([SandboxPhase::INFO, ImagesPhase::INFO]);
            phases
        }
        // With no heartbeats, a slow join would outlast the hook.
        Stage::InService if node.hooks.complete_only_in_group.is_some() => vec![ExtrasPhase::INFO, KubeletPhase::INFO],
        Stage::InService if node.etcd.quorum().is_some() => vec![ExtrasPhase::INFO, EtcdPhase::INFO, ApiPhase::INFO],
        Stage::InService if node.etcd.slots().is_some() => {
            vec![VolumesPhase::<ETCD>::INFO, ExtrasPhase::INFO, KubeletPhase::INFO]
        }
        Stage::InService => vec![
            ExtrasPhase::INFO,
            SandboxPhase::INFO,
            KubeletPhase::INFO,
            JoinPhase::INFO,
        ],
    }
}

impl Transition {
    fn begin(stage: &Stage, now: Instant) -> Self {
        Self {
            stage: stage.clone(),
            began: now,
            ask_at: Some(now),
            waiting: None,
            last_call: now,
            is_refused: false,
        }
    }

    fn is_leaving(&self) -> bool {
        matches!(self.stage, Stage::Leaving(_))
    }

    /// No hook is pending, and none is expected.
    fn is_over(&self) -> bool {
        self.ask_at.is_none() && self.waiting.is_none()
    }

    fn is_call_due(&self) -> bool {
        self.last_call.elapsed() >= HEARTBEAT
    }

    fn was_just_refused(&self) -> bool {
        self.is_refused && !self.is_call_due()
    }

    fn hook_state(&self, awaited: Option<&'static str>) -> HookState {
        match awaited {
            _ if self.was_just_refused() => HookState::JustRefused,
            None => HookState::Completable,
            Some(_) if self.is_call_due() => HookState::NeedsHeartbeat,
            Some(phase) => HookState::HeldFor(phase),
        }
    }

    /// Whether this pass must ask Auto Scaling for the instance's state.
    fn must_ask(&self, awaited: Option<&'static str>, now: Instant) -> bool {
        // The hook's name is the same at the next launch, which an old answer would complete with nothing proven.
        let will_complete = self.waiting.is_some() && matches!(self.hook_state(awaited), HookState::Completable);
        // An instance can be taken from the pool and sent back between two looks at the metadata service.
        let may_have_missed = self.stage == Stage::Warm && self.last_call.elapsed() >= REST;
        will_complete || may_have_missed || self.ask_at.is_some_and(|at| at <= now)
    }

    /// Takes in the state that Auto Scaling gave when it was asked at `now`.
    fn note_state(&mut self, node: &NodePlan, scaled: Option<Scaled>, now: Instant) {
        let hooks = scaled
            .as_ref()
            .and_then(|scaled| hooks_at(node, &self.stage, &scaled.state));
        let is_to_come = hooks.is_none() && (self.is_leaving() || self.began.elapsed() < LAG);
        self.ask_at = if is_to_come {
            Some(now + (self.began.elapsed() / 4).clamp(PACE.first, HEARTBEAT))
        } else {
            None
        };
        self.waiting = match (scaled, hooks) {
            (Some(scaled), Some(hooks)) if !hooks.is_empty() => Some(Waiting { scaled, hooks }),
            _ => None,
        };
    }

    fn note_accepted(&mut self, change: &Change) {
        self.last_call = Instant::now();
        self.is_refused = false;
        self.ask_at = None;
        if matches!(change, Change::Complete(_)) {
            self.waiting = None;
        }
    }

    fn note_refused(&mut self) {
        self.last_call = Instant::now();
        self.is_refused = true;
        self.ask_at = Some(Instant::now());
    }

    /// The launch hook that this node holds until it works.
    fn held_launch_hook(&self) -> Option<String> {
        if self.stage != Stage::InService || self.is_refused {
            return None;
        }
        self.waiting.as_ref().map(|waiting| waiting.hooks.concat())
    }

    /// For a node that may only complete its hook. Without Auto Scaling's word, the hook is taken to be pending until
    /// it is completed or has surely timed out.
    fn assume_pending(&mut self, node: &NodePlan, group: &str, awaited: Option<&'static str>) -> Seen {
        let has_timed_out = self.is_refused && self.began.elapsed() > LAG;
        if has_timed_out || self.is_leaving() {
            self.ask_at = None;
        }
        let is_pending = self.ask_at.is_some() && !self.was_just_refused();
        let waiting = Waiting {
            scaled: Scaled {
                group: group.into(),
                state: String::new(),
            },
            hooks: Vec::from_iter(node.hooks.launch.clone()),
        };
        Seen {
            waiting: is_pending.then_some(waiting),
            hook: awaited.map_or(HookState::Completable, HookState::HeldFor),
            is_refused: false,
        }
    }
}

impl HooksPhase {
    pub fn new(progress: Progress, held_hook: &Shared<Option<String>>, draining: &Draining) -> Self {
        Self {
            draining: draining.clone(),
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
        let now = Instant::now();
        self.transition.take_if(|transition| transition.stage != *stage);
        let transition = self.transition.get_or_insert_with(|| Transition::begin(stage, now));
        // Out of service, a phase that is shown as skipped has not yet heard of the new stage.
        let is_done = |state: State| state == State::Ready || (state.is_done() && *stage == Stage::InService);
        let awaited_phase = |transition: &Transition| {
            let awaits_drain = node.drains_itself() && !node.runs_kubeadm() && !self.draining.is_over();
            if transition.is_leaving() && awaits_drain && transition.began.elapsed() < DRAIN_PATIENCE {
                return Some(DrainPhase::INFO.name);
            }
            if transition.is_leaving() && transition.began.elapsed() >= LEAVING_PATIENCE {
                return None;
            }
            let mut phases = proof(node, stage).into_iter().map(|info| info.name);
            phases.find(|phase| !is_done(self.progress.state(phase)))
        };
        let awaited = awaited_phase(transition);
        if let Some(group) = &node.hooks.complete_only_in_group {
            return Ok(transition.assume_pending(node, group, awaited));
        }
        if transition.must_ask(awaited, now) {
            let scaled = ports.scaling.instance(&node.instance.region, &node.instance.id).await?;
            transition.note_state(node, scaled, now);
        }
        self.held_hook.set(transition.held_launch_hook());
        Ok(Seen {
            waiting: transition.waiting.clone(),
            // The other phases may have moved on while Auto Scaling was asked.
            hook: transition.hook_state(awaited_phase(transition)),
            is_refused: transition.is_refused,
        })
    }

    fn decide(_: &Input, seen: &Seen) -> Next<Change, ()> {
        let Some(waiting) = &seen.waiting else {
            return Next::Ready((), "no hook of ours is pending".into());
        };
        let hooks = waiting.hooks.join(" or ");
        match seen.hook {
            HookState::JustRefused => Next::Ready((), format!("{hooks} is not pending")),
            HookState::Completable => Next::change(Change::Complete(waiting.clone())),
            HookState::NeedsHeartbeat => Next::change(Change::Heartbeat(waiting.clone())),
            HookState::HeldFor(phase) => Next::Ready((), format!("holding {hooks} until {phase} is ready")),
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
        if let Some(transition) = &mut self.transition {
            if was_held {
                transition.note_accepted(change);
            } else {
                transition.note_refused();
            }
        }
        Ok(())
    }

    fn notes(_: &Input, seen: &Seen) -> Vec<Finding> {
        match &seen.waiting {
            Some(Waiting { scaled, hooks }) if seen.is_refused => {
                let summary = format!("Auto Scaling holds this instance, but not by {}", text::list(hooks));
                let finding = Finding::new(Code::HookNotPending, summary);
                vec![finding.with("group", &scaled.group).with("state", &scaled.state)]
            }
            Some(_) | None => Vec::new(),
        }
    }

    fn recheck_after(&self) -> Duration {
        let is_over = self.transition.as_ref().is_some_and(Transition::is_over);
        if is_over { REST } else { Duration::from_secs(1) }
    }
}
