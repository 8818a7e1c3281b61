//! Keeping the store's account of the cluster's versions current.

use agent_clients::kube::NodeList;
use agent_clients::store::Store;
use agent_clients::versions::{KEY, Running};
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::finding::Finding;
use agent_model::plan::NodePlan;
use agent_ports::names::Version;
use agent_ports::{ApiAccess, Ports};
use std::{fmt, sync::Arc, time::Duration};

pub struct VersionsPhase {
    nodes: NodeList,
}

impl VersionsPhase {
    pub fn new(nodes: &NodeList) -> Self {
        Self { nodes: nodes.clone() }
    }
}

pub struct Record(Running);

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "record {}", summary(&self.0))
    }
}

fn summary(running: &Running) -> String {
    format!(
        "control plane {}, oldest kubelet {}",
        running.control_plane, running.oldest_kubelet
    )
}

pub struct Seen {
    running: Running,
    stored: Option<Running>,
}

/// The version is the one whose add-ons are installed.
type Input = (Arc<NodePlan>, ApiAccess, Version);

impl NodePhase for VersionsPhase {
    type Reads = (ApiAccess, Version);

    fn is_needed(node: &NodePlan) -> bool {
        node.runs_kubeadm()
    }

    fn input(node: Arc<NodePlan>, (admin, installed): Self::Reads) -> Option<Self::In> {
        Some((node, admin, installed))
    }
}

impl Phase for VersionsPhase {
    const INFO: Info = Info::new("versions", Pace::SCARCE).in_background();
    type In = Input;
    type Seen = Seen;
    type Change = Record;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, (node, admin, installed): &Input) -> Result<Seen, Finding> {
        let nodes = self.nodes.get(ports, admin, &node.instance.region).await?;
        let oldest_kubelet = nodes.iter().filter_map(|listed| listed.kubelet).min();
        Ok(Seen {
            running: Running::new(*installed, oldest_kubelet.unwrap_or(*installed)),
            stored: Running::read(ports, &Store::of(node)).await?,
        })
    }

    fn decide(_: &Input, Seen { running, stored }: &Seen) -> Next<Record, ()> {
        if Some(running) == stored.as_ref() {
            Next::Ready((), summary(running))
        } else {
            Next::change(Record(*running))
        }
    }

    async fn apply(&mut self, ports: &Ports, (node, ..): &Input, Record(running): &Record) -> Result<(), Finding> {
        Store::of(node)
            .put(ports, KEY, format!("{}\n", serde_json::json!(running)).as_bytes())
            .await
    }

    /// This may be the only phase that follows the Nodes, and an API server remembers their changes for 75 seconds.
    fn recheck_after(&self) -> Duration {
        Duration::from_secs(30)
    }
}
