//! Whether a node that has never been ready takes the published config, or the last one that passed in its group.

use agent_clients::join_requests::Asker;
use agent_clients::rollout::{self, Gate, GateState, Instruction, Order, PassedConfig};
use agent_clients::store::Store;
use agent_model::finding::{Code, Finding};
use agent_model::plan::Instance;
use agent_ports::Ports;
use agent_ports::names::GroupName;
use std::time::Duration;
use tokio::time::Instant;

/// A control plane names a canary within seconds. Without one, the node gets on with the earlier config.
const TIME_TO_BE_NAMED: Duration = Duration::from_secs(30);

/// This node's offers to be its group's canary.
#[derive(Default)]
pub struct Candidacy {
    is_wanted: bool,
    /// Why the node has been given the earlier config, if it has.
    pub withheld: Option<Finding>,
    first_offer: Option<Instant>,
    last_offer: Option<Instant>,
}

impl Candidacy {
    /// `None` if the node is to take the published config.
    pub async fn earlier_config(
        &mut self,
        ports: &Ports,
        store: &Store,
        (instance, group): (&Instance, &GroupName),
        order: &Order,
    ) -> Result<Option<PassedConfig>, Finding> {
        let gate = rollout::if_allowed(Gate::read(ports, store, group).await)?;
        let state = gate.map(|gate| gate.record.state).unwrap_or_default();
        self.withheld = None;
        self.is_wanted = state == GateState::CanaryWanted;
        let awaited = || {
            let summary = format!("the published config has yet to pass a canary in group {group}");
            Finding::new(Code::CanaryAwaited, summary)
        };
        let may_yet_be_named = self.first_offer.is_none_or(|at| at.elapsed() < TIME_TO_BE_NAMED);
        let otherwise = match state {
            _ if matches!(order.instruction_for(&instance.id), Some(Instruction::Take { .. })) => return Ok(None),
            GateState::Open | GateState::Ajar => return Ok(None),
            GateState::Canary { instance: canary, .. } if canary == instance.id => return Ok(None),
            GateState::Canary { instance: canary, .. } => awaited().with("canary", canary),
            GateState::CanaryWanted if may_yet_be_named => return Err(awaited()),
            GateState::CanaryWanted | GateState::Closed => awaited(),
        };
        let passed = PassedConfig::read(ports, store, group).await?;
        if !passed.exists() {
            return Err(otherwise);
        }
        self.withheld = Some(otherwise.with("meanwhile", "the node uses the config that passed last"));
        Ok(Some(passed.record))
    }

    pub fn is_offer_due(&self) -> bool {
        self.is_wanted && self.last_offer.is_none_or(|at| at.elapsed() >= TIME_TO_BE_NAMED)
    }

    pub async fn offer(
        &mut self,
        ports: &Ports,
        store: &Store,
        instance: &Instance,
        group: &GroupName,
    ) -> Result<(), Finding> {
        // Even one that fails counts, so that the node is not kept from the earlier config.
        self.first_offer.get_or_insert_with(Instant::now);
        self.last_offer = Some(Instant::now());
        let asker = Asker {
            group: group.clone(),
            arn: instance.arn(),
            instance: instance.id.clone(),
        };
        asker.volunteer(ports, store).await
    }
}
