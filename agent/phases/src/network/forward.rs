//! Letting pods' packets leave and enter this instance under their own addresses.

use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::finding::Finding;
use agent_model::plan::NodePlan;
use agent_ports::Ports;
use ipnet::IpNet;
use sha2::{Digest, Sha256};
use std::{fmt, sync::Arc, time::Duration};
use tokio::time::Instant;

/// Every node asks, and the allowance is the account's.
const ASK_EC2_EVERY: Duration = Duration::from_secs(3 * 3600);

#[derive(Default)]
pub struct ForwardPhase {
    ask_at: Option<Instant>,
}

#[derive(Clone)]
pub enum Change {
    KeepSources(IpNet),
    StopChecking,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::KeepSources(range) => write!(f, "exempt traffic within {range} from masquerading"),
            Self::StopChecking => write!(f, "turn off the instance's source/destination check"),
        }
    }
}

/// A number from 0 to 1, spread evenly over all names.
fn fraction(name: &str) -> f64 {
    let digest = Sha256::digest(name);
    f64::from(u16::from_be_bytes([digest[0], digest[1]])) / f64::from(u16::MAX)
}

impl NodePhase for ForwardPhase {
    type Reads = ();

    fn is_needed(node: &NodePlan) -> bool {
        !node.network.routed_pods.is_empty()
    }

    fn input(node: Arc<NodePlan>, (): Self::Reads) -> Option<Self::In> {
        Some(node)
    }
}

impl Phase for ForwardPhase {
    const INFO: Info = Info::new("forward", Pace::REMOTE).in_background().can_be_paused(true);
    type In = Arc<NodePlan>;
    type Seen = Vec<Change>;
    type Change = Change;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, node: &Arc<NodePlan>) -> Result<Vec<Change>, Finding> {
        if self.ask_at.is_none_or(|at| at <= Instant::now()) {
            let instance = &node.instance;
            if ports.ec2.checks_addresses(&instance.region, &instance.id).await? {
                return Ok(vec![Change::StopChecking]);
            }
            // Nodes that start together must not all come back together.
            let share = if self.ask_at.is_some() {
                1.0
            } else {
                fraction(&node.instance.id)
            };
            self.ask_at = Some(Instant::now() + ASK_EC2_EVERY.mul_f64(share));
        }
        // Only now: until EC2 lets them pass, packets get through by being masqueraded.
        let mut owed = Vec::new();
        for range in &node.network.routed_pods {
            if !ports.host.keeps_sources(*range).await? {
                owed.push(Change::KeepSources(*range));
            }
        }
        Ok(owed)
    }

    fn decide(node: &Arc<NodePlan>, owed: &Vec<Change>) -> Next<Change, ()> {
        if !owed.is_empty() {
            return Next::Do(owed.clone());
        }
        let ranges = agent_model::text::list(&node.network.routed_pods);
        Next::Ready((), format!("pods keep their addresses within {ranges}"))
    }

    async fn apply(&mut self, ports: &Ports, node: &Arc<NodePlan>, change: &Change) -> Result<(), Finding> {
        match change {
            Change::KeepSources(range) => Ok(ports.host.keep_sources(*range).await?),
            Change::StopChecking => Ok(ports
                .ec2
                .stop_checking_addresses(&node.instance.region, &node.instance.id)
                .await?),
        }
    }

    fn recheck_after(&self) -> Duration {
        Duration::from_secs(120)
    }
}
