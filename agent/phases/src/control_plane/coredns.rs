//! Spreading CoreDNS. Its pods all start on the first Node that is Ready, and would all be lost with it.

use agent_clients::kube::objects::{List, Pod};
use agent_clients::kube::{self, Listed, NodeList};
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::finding::Finding;
use agent_model::plan::NodePlan;
use agent_ports::{ApiAccess, Ports, Request};
use serde_json::json;
use std::{fmt, rc::Rc, sync::Arc, time::Duration};

const PODS: &str = "/api/v1/namespaces/kube-system/pods";

pub struct CoreDnsPhase {
    nodes: NodeList,
}

pub struct Seen {
    pods: Vec<Pod>,
    /// Read only if the pods are all on one Node.
    nodes: Vec<Rc<Listed>>,
}

#[derive(Debug, PartialEq)]
pub struct Delete {
    name: String,
    uid: String,
}

impl fmt::Display for Delete {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "delete the pod {}, so that another Node gets a copy of CoreDNS",
            self.name
        )
    }
}

type Input = (Arc<NodePlan>, ApiAccess);

/// The Node that has all the pods, if there are several and each of them serves.
fn only_host(pods: &[Pod]) -> Option<&str> {
    let [first, _, ..] = pods else {
        return None;
    };
    let is_beside_first = |pod: &Pod| pod.spec.node_name == first.spec.node_name && pod.is_serving();
    pods.iter().all(is_beside_first).then_some(&first.spec.node_name)
}

impl CoreDnsPhase {
    pub fn new(nodes: &NodeList) -> Self {
        Self { nodes: nodes.clone() }
    }
}

impl NodePhase for CoreDnsPhase {
    type Reads = ApiAccess;

    fn is_needed(node: &NodePlan) -> bool {
        node.runs_kubeadm()
    }

    fn input(node: Arc<NodePlan>, admin: Self::Reads) -> Option<Self::In> {
        Some((node, admin))
    }
}

impl Phase for CoreDnsPhase {
    const INFO: Info = Info::new("coredns", Pace::REMOTE).in_background().can_be_paused(true);
    type In = Input;
    type Seen = Seen;
    type Change = Delete;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, (node, admin): &Input) -> Result<Seen, Finding> {
        let path = format!("{PODS}?labelSelector=k8s-app%3Dkube-dns");
        let pods = kube::get::<List<Pod>>(ports, admin, &path)
            .await?
            .unwrap_or_default()
            .items;
        let mut nodes = Vec::new();
        if only_host(&pods).is_some() {
            nodes = self.nodes.get(ports, admin, &node.instance.region).await?;
        }
        Ok(Seen { pods, nodes })
    }

    /// Every control-plane node picks the same pod. Its successor is newer than every Node, so even if that lands on
    /// the same Node, nothing more is deleted until another joins.
    fn decide((node, _): &Input, Seen { pods, nodes }: &Seen) -> Next<Delete, ()> {
        let newest = pods
            .iter()
            .map(|pod| &pod.metadata)
            .max_by_key(|pod| (&pod.creation_timestamp, &pod.name));
        let (Some(host), Some(newest)) = (only_host(pods), newest) else {
            return Next::Ready((), format!("pods: {}", pods.len()));
        };
        let is_new_room =
            |node: &Rc<Listed>| node.is_ready && node.name != host && node.created > newest.creation_timestamp;
        // Installing an agent restarts nothing, so on a node that an earlier one set up this waits for `agent apply`.
        if node.machine.kept_files.is_empty() && nodes.iter().any(is_new_room) {
            return Next::change(Delete {
                name: newest.name.clone(),
                uid: newest.uid.clone(),
            });
        }
        Next::Ready((), format!("pods: {}, all on {host}", pods.len()))
    }

    async fn apply(&mut self, ports: &Ports, (_, admin): &Input, Delete { name, uid }: &Delete) -> Result<(), Finding> {
        let only_that_one = json!({ "preconditions": { "uid": uid } });
        kube::change(ports, admin, &format!("{PODS}/{name}"), Request::Delete(&only_that_one)).await?;
        Ok(())
    }

    fn recheck_after(&self) -> Duration {
        Duration::from_secs(120)
    }
}
