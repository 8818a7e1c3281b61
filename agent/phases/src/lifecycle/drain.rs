//! Draining this node: for a rollout, under a termination hook, or on a spot notice.
//!
//! kubelet's own credentials may cordon its Node and evict its pods, and no others. So a node drains itself, in
//! anyone's cluster, and the API server enforces the PodDisruptionBudgets.

use super::notices::notice_to_leave;
use crate::stage::Stage;
use agent_clients::kube::{self, Eviction, objects::Pod};
use agent_clients::kubeconfig::Kubeconfig;
use agent_clients::state;
use agent_engine::{Info, Next, NodePhase, Pace, Phase, Shared, Waker};
use agent_model::finding::{Code, Finding};
use agent_model::plan::NodePlan;
use agent_model::text;
use agent_ports::{ApiAccess, Ports, Request, paths};
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet};
use std::{fmt, sync::Arc, time::Duration};
use tokio::time::Instant;

const EVICT_AGAIN_AFTER: Duration = Duration::from_secs(5);
/// Past the end of its grace period by this much, a pod waits only for a kubelet that is down.
const OVERDUE: Duration = Duration::from_secs(60);

/// What others ask of this phase, and learn from it.
#[derive(Clone, Default)]
pub struct Draining {
    /// `None` until the node has read the rollout's order. A restart of the agent must not uncordon it.
    pub is_ordered: Shared<Option<bool>>,
    pub state: Shared<DrainState>,
    phase: Waker,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum DrainState {
    #[default]
    Unknown,
    /// The node has no cordon of the agent's, and is to have none.
    NotWanted,
    /// The instance is leaving, and for a reason that calls for no drain.
    NotWantedToLeave,
    /// With what it waits for.
    UnderWay(String),
    /// With why an eviction was refused, as by a PodDisruptionBudget.
    Blocked(String),
    Drained,
}

impl Draining {
    pub fn new(phase: Waker) -> Self {
        Self {
            phase,
            ..Self::default()
        }
    }

    /// The state is then unknown until the phase has looked again.
    pub fn order(&self, is_wanted: bool) {
        if self.is_ordered.lock().replace(is_wanted) != Some(is_wanted) {
            self.state.set(DrainState::Unknown);
            self.phase.wake();
        }
    }

    /// Whether an instance that is leaving has no more pods to wait for.
    pub fn is_over(&self) -> bool {
        matches!(self.state.get(), DrainState::NotWantedToLeave | DrainState::Drained)
    }
}

/// It exists while the cordon is the agent's, so that a person's is never lifted.
#[derive(Serialize, Deserialize)]
struct OwnCordon {}

impl state::Record for OwnCordon {
    const FILE: &str = "cordon.json";
    const IF_DAMAGED: state::IfDamaged = state::IfDamaged::Rebuild;
}

pub struct DrainPhase {
    draining: Draining,
    has_notice: bool,
    /// The pods that were there after the cordon. One that tolerates it and comes back is not chased for ever.
    owed: Option<BTreeSet<String>>,
    /// By pod, why its eviction was refused.
    refusals: BTreeMap<String, String>,
    evicted_at: Option<Instant>,
}

pub enum Seen {
    InService,
    CordonedInVain(Option<ApiAccess>),
    Schedulable(ApiAccess),
    Evictable(ApiAccess, Vec<Pod>),
    Refused(Finding),
    Waiting(Finding),
    Drained,
}

pub enum Change {
    Cordon(ApiAccess),
    Uncordon(Option<ApiAccess>),
    Evict(ApiAccess, Vec<Pod>),
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cordon(_) => f.write_str("cordon the Node"),
            Self::Uncordon(_) => f.write_str("uncordon the Node"),
            Self::Evict(_, pods) => write!(f, "evict {}", names(pods)),
        }
    }
}

type Input = (Arc<NodePlan>, Stage);

fn names(pods: &[Pod]) -> String {
    text::list(text::at_most(5, pods.iter().map(Pod::full_name).collect()))
}

/// From the disk, since the phase `kubelet` does not run on an instance that is leaving. `None` if it has never joined.
async fn kubelets_access(ports: &Ports, node: &NodePlan) -> Result<Option<ApiAccess>, Finding> {
    if let Some(access) = node.login.iam_access() {
        return Ok(Some(access.clone()));
    }
    match Kubeconfig::read(ports, paths::KUBECONFIG).await? {
        Some(kubeconfig) => Ok(Some(kubeconfig.access(kubeconfig.credential(ports).await?))),
        None => Ok(None),
    }
}

/// A DaemonSet's pod would only come back, and a static one is not the API server's to end.
fn must_go(pod: &Pod, now: std::time::SystemTime) -> bool {
    let deadline = pod.metadata.deletion_timestamp.as_deref().map(humantime::parse_rfc3339);
    let is_overdue = deadline.is_some_and(|deadline| deadline.is_ok_and(|deadline| deadline + OVERDUE < now));
    !pod.is_owned_by("DaemonSet") && !pod.is_owned_by("Node") && !pod.has_ended() && !is_overdue
}

async fn set_unschedulable(ports: &Ports, access: &ApiAccess, node: &NodePlan, is_so: bool) -> Result<(), Finding> {
    let patch = json!({ "spec": { "unschedulable": is_so } });
    let path = format!("/api/v1/nodes/{}", node.name);
    kube::change(ports, access, &path, Request::Patch(&patch))
        .await
        .map(drop)
}

impl DrainPhase {
    pub fn new(draining: &Draining) -> Self {
        Self {
            draining: draining.clone(),
            has_notice: false,
            owed: None,
            refusals: BTreeMap::new(),
            evicted_at: None,
        }
    }

    async fn look(&mut self, ports: &Ports, (node, stage): &Input) -> Result<Seen, Finding> {
        // Not for `agent leave` or a power-off, which may be no more than a stop.
        if !stage.is_staying() && !self.has_notice {
            self.has_notice = notice_to_leave(ports).await?.is_some();
        }
        let is_ordered = self.draining.is_ordered.get();
        if self.has_notice || is_ordered == Some(true) {
            return self.look_at_pods(ports, node).await;
        }
        self.owed = None;
        self.refusals.clear();
        let may_uncordon = is_ordered == Some(false) && stage.is_in_service();
        if may_uncordon && state::load::<OwnCordon>(ports, &node.instance.id).await?.is_some() {
            return Ok(Seen::CordonedInVain(kubelets_access(ports, node).await?));
        }
        Ok(Seen::InService)
    }

    async fn look_at_pods(&mut self, ports: &Ports, node: &NodePlan) -> Result<Seen, Finding> {
        // On a control plane that is leaving, the API server has gone since.
        if self.has_notice && self.owed.as_ref().is_some_and(BTreeSet::is_empty) {
            return Ok(Seen::Drained);
        }
        let Some(access) = kubelets_access(ports, node).await? else {
            return Ok(Seen::Drained);
        };
        match kube::node(ports, &access, &node.name).await? {
            None => return Ok(Seen::Drained),
            Some(object) if !object.spec.unschedulable => {
                // Someone may have uncordoned it, and pods have come since.
                self.owed = None;
                return Ok(Seen::Schedulable(access));
            }
            Some(_) => {}
        }
        let mut pods = kube::pods_on(ports, &access, &node.name).await?.unwrap_or_default();
        let was_there = |pod: &Pod| self.owed.as_ref().is_none_or(|owed| owed.contains(&pod.metadata.uid));
        pods.retain(|pod| must_go(pod, ports.host.now()) && was_there(pod));
        self.owed = Some(pods.iter().map(|pod| pod.metadata.uid.clone()).collect());
        if pods.is_empty() {
            return Ok(Seen::Drained);
        }
        let (ending, running): (Vec<_>, Vec<_>) = pods
            .into_iter()
            .partition(|pod| pod.metadata.deletion_timestamp.is_some());
        if !running.is_empty() && self.evicted_at.is_none_or(|at| at.elapsed() >= EVICT_AGAIN_AFTER) {
            return Ok(Seen::Evictable(access, running));
        }
        let refused = running
            .iter()
            .find_map(|pod| self.refusals.get_key_value(&pod.full_name()));
        if let Some((pod, why)) = refused {
            let summary = format!("{pod} cannot be evicted: {why}");
            return Ok(Seen::Refused(Finding::new(Code::DrainBlocked, summary)));
        }
        let summary = format!("waiting for the end of {}", names(&[ending, running].concat()));
        Ok(Seen::Waiting(Finding::new(Code::DrainBlocked, summary)))
    }

    /// A refusal is no failure, since the budget may allow it a moment later.
    async fn evict(&mut self, ports: &Ports, access: &ApiAccess, pods: &[Pod]) -> Result<(), Finding> {
        self.refusals.clear();
        for pod in pods {
            if let Eviction::Refused(why) = kube::evict(ports, access, pod).await? {
                self.refusals.insert(pod.full_name(), why);
            }
        }
        self.evicted_at = Some(Instant::now());
        Ok(())
    }
}

impl NodePhase for DrainPhase {
    type Reads = Stage;

    fn is_needed(node: &NodePlan) -> bool {
        node.drains_itself()
    }

    fn input(node: Arc<NodePlan>, stage: Self::Reads) -> Option<Self::In> {
        Some((node, stage))
    }
}

impl Phase for DrainPhase {
    const INFO: Info = Info::new("drain", Pace::REMOTE).in_background();
    type In = Input;
    type Seen = Seen;
    type Change = Change;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, input: &Input) -> Result<Seen, Finding> {
        let was_ordered = self.draining.is_ordered.get();
        let seen = self.look(ports, input).await;
        let (_, stage) = input;
        let state = match &seen {
            Ok(Seen::InService) if !stage.is_staying() => DrainState::NotWantedToLeave,
            Ok(Seen::InService) => DrainState::NotWanted,
            Ok(Seen::Drained) => DrainState::Drained,
            Ok(Seen::Refused(finding)) => DrainState::Blocked(finding.summary().into()),
            Ok(Seen::Waiting(finding)) | Err(finding) => DrainState::UnderWay(finding.summary().into()),
            // The last refusal says more than that there is another try.
            Ok(Seen::Evictable(..)) if !self.refusals.is_empty() => self.draining.state.get(),
            Ok(Seen::Evictable(..) | Seen::Schedulable(_)) => DrainState::UnderWay("evicting its pods".into()),
            Ok(Seen::CordonedInVain(_)) => DrainState::UnderWay("uncordoning".into()),
        };
        if self.draining.is_ordered.get() == was_ordered {
            self.draining.state.set(state);
        }
        seen
    }

    fn decide(_: &Input, seen: &Seen) -> Next<Change, ()> {
        match seen {
            Seen::InService => Next::Ready((), "no drain is wanted".into()),
            Seen::Drained => Next::Ready((), "the node is drained".into()),
            Seen::CordonedInVain(access) => Next::change(Change::Uncordon(access.clone())),
            Seen::Schedulable(access) => Next::change(Change::Cordon(access.clone())),
            Seen::Evictable(access, pods) => Next::change(Change::Evict(access.clone(), pods.clone())),
            Seen::Refused(finding) | Seen::Waiting(finding) => Next::Wait(finding.clone()),
        }
    }

    async fn apply(&mut self, ports: &Ports, (node, _): &Input, change: &Change) -> Result<(), Finding> {
        match change {
            Change::Cordon(access) => {
                state::save(ports, &node.instance.id, &OwnCordon {}).await?;
                set_unschedulable(ports, access, node, true).await
            }
            Change::Uncordon(access) => {
                if let Some(access) = access {
                    set_unschedulable(ports, access, node, false).await?;
                }
                Ok(state::forget::<OwnCordon>(ports).await?)
            }
            Change::Evict(access, pods) => self.evict(ports, access, pods).await,
        }
    }
}
