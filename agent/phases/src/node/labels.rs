//! The labels of a kOps control plane's Node, which kubelet may not set.
//!
//! kops-controller, the cloud controller and dns-controller are scheduled by them, so no worker joins until they are there.

use super::certs::Held;
use agent_clients::kube;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::finding::Finding;
use agent_model::plan::NodePlan;
use agent_model::text;
use agent_ports::{ApiAccess, Ports, Request};
use serde_json::{Map, json};
use std::{fmt, sync::Arc, time::Duration};

#[derive(Default)]
pub struct LabelsPhase {
    has_seen_node: bool,
}

pub enum Seen {
    NoNode,
    Lacking(Vec<&'static str>),
}

pub struct SetLabels(Vec<&'static str>);

impl fmt::Display for SetLabels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "label the Node with {}", text::list(&self.0))
    }
}

type Input = (Arc<NodePlan>, ApiAccess);

fn wanted(node: &NodePlan) -> &'static [&'static str] {
    node.protokube.as_ref().map_or(&[], |protokube| protokube.labels)
}

impl NodePhase for LabelsPhase {
    type Reads = Held;

    fn is_needed(node: &NodePlan) -> bool {
        node.protokube.is_some()
    }

    fn input(node: Arc<NodePlan>, held: Self::Reads) -> Option<Self::In> {
        Some((node, held.protokube?))
    }
}

impl Phase for LabelsPhase {
    const INFO: Info = Info::new("labels", Pace::REMOTE);
    type In = Input;
    type Seen = Seen;
    type Change = SetLabels;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, (node, admin): &Input) -> Result<Seen, Finding> {
        let object = kube::node(ports, admin, &node.name).await?;
        self.has_seen_node = object.is_some();
        let Some(object) = object else { return Ok(Seen::NoNode) };
        // Each label's value must be the empty text.
        let is_lacking = |label: &&str| object.metadata.labels.get(*label).is_none_or(|value| !value.is_empty());
        Ok(Seen::Lacking(wanted(node).iter().copied().filter(is_lacking).collect()))
    }

    fn decide((node, _): &Input, seen: &Seen) -> Next<SetLabels, ()> {
        match seen {
            // The phase `register` waits for it, and knows better why it is late.
            Seen::NoNode => Next::Ready((), "there is no Node to label yet".into()),
            Seen::Lacking(labels) if labels.is_empty() => Next::Ready((), text::list(wanted(node))),
            Seen::Lacking(labels) => Next::change(SetLabels(labels.clone())),
        }
    }

    async fn apply(&mut self, ports: &Ports, (node, admin): &Input, change: &SetLabels) -> Result<(), Finding> {
        let labels: Map<_, _> = change.0.iter().map(|label| (label.to_string(), "".into())).collect();
        let patch = json!({ "metadata": { "labels": labels } });
        let path = format!("/api/v1/nodes/{}", node.name);
        kube::change(ports, admin, &path, Request::Patch(&patch)).await?;
        Ok(())
    }

    fn recheck_after(&self) -> Duration {
        Duration::from_secs(if self.has_seen_node { 60 } else { 1 })
    }
}
