//! The protections that a node has yet to take, and what stands in their way. It changes nothing.
//!
//! `agent cluster protect` reads these findings in the nodes' reports, so it needs no way to the API.

use super::policies::BINDINGS;
use agent_clients::kube::objects::{Binding, Object};
use agent_clients::kube::{self, NodeList};
use agent_clients::protections;
use agent_clients::store::Store;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::finding::{Code, Finding};
use agent_model::plan::NodePlan;
use agent_model::protections::{NODE_COUNT, Protection};
use agent_model::{store_layout, text};
use agent_ports::{ApiAccess, Ports};
use serde_json::json;
use std::{convert::Infallible, sync::Arc, time::Duration};

const ENFORCE: &str = "pod-security.kubernetes.io/enforce";
/// For each protection. A report must stay small.
const MOST_NAMED: usize = 20;

pub struct ProtectionsPhase {
    nodes: NodeList,
    /// Once it has, it is not asked again.
    has_current_policy: bool,
}

pub struct Seen {
    has_current_policy: bool,
    /// What runs today and would be refused. `None` if this node has no API server to ask.
    in_the_way: Option<Vec<(Protection, String)>>,
    ready_nodes: usize,
}

type Input = (Arc<NodePlan>, Option<ApiAccess>);

/// Tries something harmless that only the IAM policies which allow for protections allow.
async fn has_current_policy(ports: &Ports, node: &NodePlan) -> Result<bool, Finding> {
    let store = Store::of(node);
    if !node.runs_kubeadm() {
        return Ok(protections::if_allowed(protections::marks(ports, &store).await)?.is_some());
    }
    match store.get(ports, store_layout::CA).await {
        Err(finding) if finding.code() == Code::StoreDenied => Ok(false),
        read => read.map(|_| true),
    }
}

async fn in_the_way_of(ports: &Ports, admin: &ApiAccess, protection: Protection) -> Result<Vec<String>, Finding> {
    match protection {
        Protection::PodSecurity => pods_above_baseline(ports, admin).await,
        Protection::NetworkPolicyGuard => {
            let policies: Vec<Object> = kube::list(ports, admin, "/apis/networking.k8s.io/v1/networkpolicies").await?;
            let named = |Object { metadata }| format!("NetworkPolicy {}/{}", metadata.namespace, metadata.name);
            Ok(policies.into_iter().map(named).collect())
        }
        Protection::LimitedAnonymous => rights_of_anonymous(ports, admin).await,
        _ => Ok(Vec::new()),
    }
}

/// The API server itself judges a namespace's pods when it is asked to try a level.
async fn pods_above_baseline(ports: &Ports, admin: &ApiAccess) -> Result<Vec<String>, Finding> {
    let label = json!({ "metadata": { "labels": { ENFORCE: "baseline" } } });
    let mut pods = Vec::new();
    for Object { metadata } in kube::list(ports, admin, "/api/v1/namespaces").await? {
        if metadata.name == "kube-system" || metadata.labels.contains_key(ENFORCE) {
            continue;
        }
        let path = format!("/api/v1/namespaces/{}", metadata.name);
        let mut warnings = kube::warnings_for(ports, admin, &path, &label).await?;
        warnings.retain(|warning| !warning.starts_with("existing pods in namespace"));
        pods.extend(
            warnings
                .iter()
                .map(|warning| format!("in namespace {}, {warning}", metadata.name)),
        );
    }
    Ok(pods)
}

async fn rights_of_anonymous(ports: &Ports, admin: &ApiAccess) -> Result<Vec<String>, Finding> {
    const USUAL: [&str; 2] = ["system:public-info-viewer", "kubeadm:bootstrap-signer-clusterinfo"];
    let mut bindings: Vec<Binding> = kube::list(ports, admin, BINDINGS).await?;
    bindings.extend(kube::list(ports, admin, "/apis/rbac.authorization.k8s.io/v1/rolebindings").await?);
    bindings.retain(|binding| {
        let mut subjects = binding.subjects.iter();
        subjects.any(|subject| ["system:anonymous", "system:unauthenticated"].contains(&&*subject.name))
            && !USUAL.contains(&&*binding.metadata.name)
    });
    let named = |binding: Binding| format!("anonymous clients of the role binding {}", binding.metadata.name);
    Ok(bindings.into_iter().map(named).collect())
}

impl ProtectionsPhase {
    pub fn new(nodes: &NodeList) -> Self {
        Self {
            nodes: nodes.clone(),
            has_current_policy: false,
        }
    }
}

impl NodePhase for ProtectionsPhase {
    type Reads = Option<ApiAccess>;

    fn is_needed(node: &NodePlan) -> bool {
        !node.pending_protections.is_empty()
    }

    fn input(node: Arc<NodePlan>, admin: Self::Reads) -> Option<Self::In> {
        Some((node, admin))
    }
}

impl Phase for ProtectionsPhase {
    const INFO: Info = Info::new("protections", Pace::SCARCE).in_background();
    type In = Input;
    type Seen = Seen;
    type Change = Infallible;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, (node, admin): &Input) -> Result<Seen, Finding> {
        self.has_current_policy = self.has_current_policy || has_current_policy(ports, node).await?;
        let mut seen = Seen {
            has_current_policy: self.has_current_policy,
            in_the_way: None,
            ready_nodes: 0,
        };
        let Some(admin) = admin else { return Ok(seen) };
        let nodes = self.nodes.get(ports, admin, &node.instance.region).await?;
        seen.ready_nodes = nodes.iter().filter(|node| node.is_ready).count();
        let named = seen.in_the_way.insert(Vec::new());
        for &protection in &node.pending_protections {
            let obstacles = text::at_most(MOST_NAMED, in_the_way_of(ports, admin, protection).await?);
            named.extend(obstacles.into_iter().map(|what| (protection, what)));
        }
        Ok(seen)
    }

    fn decide((node, _): &Input, _: &Seen) -> Next<Infallible, ()> {
        Next::Ready((), format!("pending: {}", text::list(&node.pending_protections)))
    }

    async fn apply(&mut self, _: &Ports, _: &Input, change: &Infallible) -> Result<(), Finding> {
        match *change {}
    }

    fn notes((node, _): &Input, seen: &Seen) -> Vec<Finding> {
        let mut notes = Vec::new();
        if !seen.has_current_policy {
            let summary = "the instance's role lacks permissions that the cluster's protections need";
            notes.push(Finding::new(Code::PolicyOutdated, summary));
        }
        if let Some(in_the_way) = &seen.in_the_way {
            // By the names in this summary, `agent cluster protect` knows which protections were looked into.
            let summary = format!(
                "this control plane runs without {}",
                text::list(&node.pending_protections)
            );
            let mut finding = Finding::new(Code::ProtectionPending, summary).with(NODE_COUNT, seen.ready_nodes);
            for (protection, what) in in_the_way {
                finding = finding.with(protection.would_refuse(), what);
            }
            notes.push(finding);
        }
        notes
    }

    fn recheck_after(&self) -> Duration {
        Duration::from_secs(120)
    }
}
