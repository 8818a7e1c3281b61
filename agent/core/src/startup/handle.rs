//! What the daemon and its socket share with a running agent.

use super::saved_config::SavedConfig;
use agent_engine::{Board, Shared, Waker};
use agent_model::plan::NodePlan;
use agent_phases::lifecycle::{lifecycle::LifecyclePhase, power_off};
use agent_phases::stage;
use agent_ports::{PortResult, Ports};
use std::collections::BTreeMap;
use std::sync::Arc;

/// The default belongs to no agent, and serves a command that runs one phase by itself.
#[derive(Clone, Default)]
pub struct Handle {
    pub board: Board,
    pub(super) plan: Shared<Option<Arc<NodePlan>>>,
    /// A config that an operator has asked to have tried.
    pub(super) requested_config: Shared<Option<SavedConfig>>,
    pub(super) inherited_variables: Shared<BTreeMap<String, String>>,
}

impl Handle {
    /// The plan from the config in force.
    pub fn plan(&self) -> Option<Arc<NodePlan>> {
        self.plan.get()
    }

    pub(crate) fn has_a_request(&self) -> bool {
        self.requested_config.lock().is_some()
    }

    /// The proxy and the endpoints, where they come with the boot config. They may hold a password.
    pub fn inherited_variables(&self) -> BTreeMap<String, String> {
        self.inherited_variables.get()
    }

    /// Has the agent detach the node's etcd volumes and remove its DNS records.
    pub async fn leave(&self, ports: &Ports, why: &str) -> PortResult<()> {
        stage::begin_leaving(ports, why).await?;
        Waker::of::<LifecyclePhase>(&self.board).wake();
        Ok(())
    }

    /// The same, if the machine is powering off for good. Returns whether it is. A node with no config holds nothing.
    pub async fn leave_if_powering_off(&self, ports: &Ports) -> PortResult<bool> {
        let Some(node) = self.plan() else {
            return Ok(false);
        };
        let Some(why) = power_off::is_for_good(ports, &node).await? else {
            return Ok(false);
        };
        self.leave(ports, &why).await?;
        Ok(true)
    }
}
