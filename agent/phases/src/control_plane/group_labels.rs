//! Giving Nodes the labels of their group that kubelet may not set, such as `node-role.kubernetes.io/worker`.
//!
//! A Node says what it likes of itself. Its group is the one that IAM vouched for when its certificates were signed.

use agent_clients::join_requests::{self, Answer};
use agent_clients::kube::{self, Listed, NodeList};
use agent_clients::store::Store;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::finding::Finding;
use agent_model::plan::{ControlPlaneSpec, NodePlan};
use agent_model::text;
use agent_ports::names::GroupName;
use agent_ports::{ApiAccess, Ports, Request};
use serde_json::json;
use std::collections::BTreeMap;
use std::{fmt, sync::Arc, time::Duration};

pub struct GroupLabelsPhase {
    nodes: NodeList,
    /// By the Node's uid.
    proven_groups: BTreeMap<String, GroupName>,
}

#[derive(Clone)]
pub struct Label {
    node: String,
    uid: String,
    labels: BTreeMap<String, String>,
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "label the Node {} with {}",
            self.node,
            text::list(self.labels.keys())
        )
    }
}

type Input = (Arc<NodePlan>, ControlPlaneSpec, ApiAccess);

impl GroupLabelsPhase {
    pub fn new(nodes: &NodeList) -> Self {
        Self {
            nodes: nodes.clone(),
            proven_groups: BTreeMap::new(),
        }
    }
}

async fn proven_group(ports: &Ports, (own, spec, _): &Input, node: &Listed) -> Result<Option<GroupName>, Finding> {
    if node.name == own.name {
        return Ok(Some(spec.group.clone()));
    }
    let Some(instance) = node.instance.as_ref().filter(|_| !node.is_control_plane) else {
        return Ok(None);
    };
    let arn = own.instance.arn_of_neighbour(instance);
    Ok(match join_requests::answer_to(ports, &Store::of(own), &arn).await? {
        // kubelet chooses the Node's provider id, but not its name.
        Some(Answer::Signed { group, node: name, .. }) if *name == *node.name => Some(group),
        _ => None,
    })
}

impl NodePhase for GroupLabelsPhase {
    type Reads = ApiAccess;

    fn is_needed(node: &NodePlan) -> bool {
        node.control_plane
            .as_ref()
            .is_some_and(|spec| !spec.reserved_labels.is_empty())
    }

    fn input(node: Arc<NodePlan>, admin: Self::Reads) -> Option<Self::In> {
        Some((node.clone(), node.control_plane.clone()?, admin))
    }
}

impl Phase for GroupLabelsPhase {
    const INFO: Info = Info::new("group-labels", Pace::REMOTE).in_background();
    type In = Input;
    type Seen = Vec<Label>;
    type Change = Label;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, input @ (own, spec, admin): &Input) -> Result<Vec<Label>, Finding> {
        let mut owed = Vec::new();
        let mut groups = BTreeMap::new();
        for node in self.nodes.get(ports, admin, &own.instance.region).await? {
            let group = match self.proven_groups.get(&node.uid) {
                Some(group) => Some(group.clone()),
                None => proven_group(ports, input, &node).await?,
            };
            let Some(group) = group else { continue };
            let mut labels = spec.reserved_labels.get(&group).cloned().unwrap_or_default();
            // No value is replaced, so control planes with different configs do not undo each other's work.
            labels.retain(|key, _| !node.label_keys.contains(key));
            self.proven_groups.insert(node.uid.clone(), group.clone());
            groups.insert(node.uid.clone(), group);
            if !labels.is_empty() {
                owed.push(Label {
                    node: node.name.clone(),
                    uid: node.uid.clone(),
                    labels,
                });
            }
        }
        self.proven_groups = groups;
        Ok(owed)
    }

    fn decide(_: &Input, owed: &Vec<Label>) -> Next<Label, ()> {
        if owed.is_empty() {
            return Next::Ready((), "each proven Node has its group's labels".into());
        }
        Next::in_any_order(owed.clone())
    }

    async fn apply(&mut self, ports: &Ports, (_, _, admin): &Input, label: &Label) -> Result<(), Finding> {
        let patch = json!({ "metadata": { "uid": label.uid, "labels": label.labels } });
        kube::change(
            ports,
            admin,
            &format!("/api/v1/nodes/{}", label.node),
            Request::Patch(&patch),
        )
        .await?;
        self.nodes.note_labels(&label.node, label.labels.keys()).await;
        Ok(())
    }

    fn recheck_after(&self) -> Duration {
        Duration::from_secs(15)
    }
}
