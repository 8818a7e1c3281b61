//! Watching the new instance that tries the published config for a group with no ready node. The phase `signer` names it.

use agent_clients::reports;
use agent_clients::rollout::{self, Gate, GateState, Versioned};
use agent_clients::store::Store;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::finding::Finding;
use agent_model::plan::NodePlan;
use agent_model::protections::Protection;
use agent_model::status::Status;
use agent_ports::Ports;
use agent_ports::names::{GroupName, InstanceId};
use std::{fmt, sync::Arc, time::Duration};

#[derive(Default)]
pub struct CanariesPhase {
    has_a_canary: bool,
}

#[derive(Clone)]
pub struct Verdict {
    group: GroupName,
    gate: Versioned<Gate>,
    state: GateState,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.state {
            GateState::Open => write!(f, "record that the canary of {} has passed", self.group),
            _ => write!(f, "look for another canary for {}", self.group),
        }
    }
}

/// `None` while the canary is still trying.
async fn judge(
    ports: &Ports,
    node: &NodePlan,
    gate: &Gate,
    (instance, arn): (&InstanceId, &str),
) -> Result<Option<GateState>, Finding> {
    let report = Store::of(node).get(ports, &reports::key(arn)).await?;
    let status = report.and_then(|bytes| serde_json::from_slice::<Status>(&bytes).ok());
    if let Some(config) = status.filter(|status| status.ready).and_then(|status| status.config) {
        // It may have got ready on the earlier config before it heard that it was named.
        let has_passed = config.is_published(&gate.awaited_sha256);
        return Ok(Some(if has_passed {
            GateState::Open
        } else {
            GateState::CanaryWanted
        }));
    }
    let described = ports
        .ec2
        .instances(&node.instance.region, std::slice::from_ref(instance))
        .await?;
    let runs = described.iter().any(|canary| canary.state == "running");
    Ok((!runs).then_some(GateState::CanaryWanted))
}

impl NodePhase for CanariesPhase {
    type Reads = ();

    /// A worker volunteers in the way that it asks for certificates.
    fn is_needed(node: &NodePlan) -> bool {
        node.runs_kubeadm() && node.has(Protection::NodeCertificates)
    }

    fn input(node: Arc<NodePlan>, (): Self::Reads) -> Option<Self::In> {
        Some(node)
    }
}

impl Phase for CanariesPhase {
    const INFO: Info = Info::new("canaries", Pace::SCARCE).in_background();
    type In = Arc<NodePlan>;
    type Seen = Vec<Verdict>;
    type Change = Verdict;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, node: &Arc<NodePlan>) -> Result<Vec<Verdict>, Finding> {
        let store = &Store::of(node);
        let mut verdicts = Vec::new();
        self.has_a_canary = false;
        for group in Gate::groups(ports, store).await? {
            if let Some(gate) = rollout::if_allowed(Gate::read(ports, store, &group).await)?
                && let GateState::Canary { instance, arn } = &gate.record.state
            {
                self.has_a_canary = true;
                let state = judge(ports, node, &gate.record, (instance, arn)).await?;
                verdicts.extend(state.map(|state| Verdict { group, gate, state }));
            }
        }
        Ok(verdicts)
    }

    fn decide(_: &Arc<NodePlan>, verdicts: &Vec<Verdict>) -> Next<Verdict, ()> {
        if verdicts.is_empty() {
            return Next::Ready((), "no canary awaits a verdict".into());
        }
        Next::in_any_order(verdicts.iter().cloned())
    }

    async fn apply(&mut self, ports: &Ports, node: &Arc<NodePlan>, verdict: &Verdict) -> Result<(), Finding> {
        // If another control plane or a command was first, the next pass sees that.
        verdict
            .gate
            .move_to(ports, &Store::of(node), verdict.state.clone())
            .await
            .map(drop)
    }

    fn recheck_after(&self) -> Duration {
        Duration::from_secs(if self.has_a_canary { 5 } else { 30 })
    }
}
