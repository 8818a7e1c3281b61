//! Deleting from the store the reports and certificates of instances that EC2 has forgotten.

use agent_clients::join_requests::instance_in;
use agent_clients::store::Store;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::finding::Finding;
use agent_model::plan::NodePlan;
use agent_model::protections::Protection;
use agent_model::store_layout::{JOIN_ANSWERS, STATUS_FOLDER};
use agent_ports::Ports;
use agent_ports::names::InstanceId;
use std::collections::{BTreeMap, BTreeSet};
use std::{fmt, sync::Arc, time::Duration};
use tokio::time::Instant;

/// After the hour for which EC2 remembers a terminated instance. It also outlasts EC2's not knowing a new one.
const KEPT_FOR: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct LeftoversPhase {
    unknown_since: BTreeMap<InstanceId, Instant>,
}

pub struct Delete(Vec<String>);

impl fmt::Display for Delete {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "delete {} objects of instances that are gone", self.0.len())
    }
}

impl NodePhase for LeftoversPhase {
    type Reads = ();

    /// An earlier IAM policy does not allow it.
    fn is_needed(node: &NodePlan) -> bool {
        node.runs_kubeadm() && node.has(Protection::NodeCertificates)
    }

    fn input(node: Arc<NodePlan>, (): Self::Reads) -> Option<Self::In> {
        Some(node)
    }
}

impl Phase for LeftoversPhase {
    const INFO: Info = Info::new("leftovers", Pace::SCARCE).in_background();
    type In = Arc<NodePlan>;
    /// The keys that have been kept long enough.
    type Seen = Vec<String>;
    type Change = Delete;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, node: &Arc<NodePlan>) -> Result<Vec<String>, Finding> {
        let store = Store::of(node);
        let mut keys = store.list(ports, STATUS_FOLDER).await?;
        keys.extend(store.list(ports, JOIN_ANSWERS).await?);
        let mut unknown = BTreeSet::from_iter(keys.iter().filter_map(|key| instance_in(key)));
        let ids = Vec::from_iter(unknown.clone());
        for known in ports.ec2.instances(&node.instance.region, &ids).await? {
            unknown.remove(&known.id);
        }
        self.unknown_since.retain(|id, _| unknown.contains(id));
        for id in unknown {
            self.unknown_since.entry(id).or_insert_with(Instant::now);
        }
        let unknown_since = |key: &str| self.unknown_since.get(&instance_in(key)?);
        keys.retain(|key| unknown_since(key).is_some_and(|since| since.elapsed() > KEPT_FOR));
        Ok(keys)
    }

    fn decide(_: &Arc<NodePlan>, expired: &Vec<String>) -> Next<Delete, ()> {
        if expired.is_empty() {
            return Next::Ready((), "the store has nothing of instances that are long gone".into());
        }
        Next::change(Delete(expired.clone()))
    }

    async fn apply(&mut self, ports: &Ports, node: &Arc<NodePlan>, Delete(keys): &Delete) -> Result<(), Finding> {
        for key in keys {
            Store::of(node).delete(ports, key).await?;
        }
        Ok(())
    }

    fn recheck_after(&self) -> Duration {
        Duration::from_secs(1800)
    }
}
