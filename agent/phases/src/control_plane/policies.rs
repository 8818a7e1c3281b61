//! The role bindings and admission policies that the agent keeps in the cluster, beginning with its own rights.

use super::pki::{AGENTS, KUBELET_CLIENT};
use crate::shared::keys::Keys;
use agent_clients::kube::{self, objects::Object};
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::finding::{Code, Finding};
use agent_model::json::text;
use agent_model::pki::{Authority, Subject, Usage};
use agent_model::plan::NodePlan;
use agent_model::protections::Protection;
use agent_ports::{ApiAccess, Credential, Ports, Request};
use serde_json::{Value, json};
use std::{fmt, sync::Arc, time::Duration};

pub const BINDINGS: &str = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings";
const POLICIES: &str = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies";
const POLICY_BINDINGS: &str = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings";
const GUARD: &str = "bootstrap-agent-network-policy-guard";
/// With these, the controller manager signs whatever a token's holder or a kubelet asks for.
const AUTO_APPROVAL: [&str; 2] = [
    "kubeadm:node-autoapprove-bootstrap",
    "kubeadm:node-autoapprove-certificate-rotation",
];

#[derive(Default)]
pub struct PoliciesPhase;

#[derive(PartialEq)]
pub struct PoliciesInput {
    node: Arc<NodePlan>,
    agent: ApiAccess,
    authority: Authority,
}

/// An object, and the collection that it belongs in.
#[derive(Clone)]
pub struct Policy(&'static str, Value);

impl Policy {
    fn path(&self) -> String {
        format!("{}/{}", self.0, text(&self.1["metadata"]["name"]))
    }
}

pub enum Seen {
    /// The agent's certificate has no rights yet.
    Powerless,
    Objects {
        missing: Vec<Policy>,
        unwanted: Vec<String>,
    },
}

pub enum Change {
    GrantOwnRights,
    Create(Policy),
    Delete(String),
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::GrantOwnRights => write!(f, "bind the group {AGENTS} to cluster-admin"),
            Self::Create(policy) => write!(f, "create {}", policy.path()),
            Self::Delete(path) => write!(f, "delete {path}"),
        }
    }
}

pub fn role_binding(name: &str, role: &str, kind: &str, subject: &str) -> Value {
    let rbac = "rbac.authorization.k8s.io";
    json!({
        "metadata": { "name": name },
        "roleRef": { "apiGroup": rbac, "kind": "ClusterRole", "name": role },
        "subjects": [{ "apiGroup": rbac, "kind": kind, "name": subject }],
    })
}

fn network_policy_guard() -> [Policy; 2] {
    let message = "this cluster's CNI mode, bridge or ptp, enforces no NetworkPolicy, so this one would have no effect. \
        Use a network add-on that does, or set network_policy_guard = false under [protections] in cluster.toml";
    let creations = json!({
        "apiGroups": ["networking.k8s.io"],
        "apiVersions": ["*"],
        "operations": ["CREATE"],
        "resources": ["networkpolicies"],
    });
    let policy = json!({
        "matchConstraints": { "resourceRules": [creations] },
        "validations": [{ "expression": "false", "message": message }],
    });
    let binding = json!({ "policyName": GUARD, "validationActions": ["Deny"] });
    [(POLICIES, policy), (POLICY_BINDINGS, binding)]
        .map(|(collection, spec)| Policy(collection, json!({ "metadata": { "name": GUARD }, "spec": spec })))
}

/// The objects that must be there, and the paths of those that must not.
fn wanted_and_unwanted(node: &NodePlan) -> (Vec<Policy>, Vec<String>) {
    let to_kubelets = role_binding(
        "bootstrap-agent:kubelet-api",
        "system:kubelet-api-admin",
        "User",
        KUBELET_CLIENT,
    );
    let mut wanted = vec![Policy(BINDINGS, to_kubelets)];
    let mut unwanted = Vec::new();
    if node.has(Protection::NoJoinToken) {
        unwanted.extend(AUTO_APPROVAL.map(|name| format!("{BINDINGS}/{name}")));
    }
    // Where it is only pending here, another control plane may have taken it already.
    if node.has(Protection::NetworkPolicyGuard) {
        wanted.extend(network_policy_guard());
    } else if !node.pending_protections.contains(&Protection::NetworkPolicyGuard) {
        unwanted.extend(network_policy_guard().iter().map(Policy::path));
    }
    (wanted, unwanted)
}

/// `system:masters` needs no binding, and cannot be revoked. So such a certificate is made only for this, and never stored.
async fn grant_own_rights(ports: &Ports, input: &PoliciesInput) -> Result<(), Finding> {
    let master = Subject {
        lifetime: Duration::from_secs(300),
        ..Subject::new("bootstrap-agent", Some("system:masters"), Usage::Client)
    };
    let issued = input.authority.issue(&master, None, ports.host.now());
    let issued = issued.map_err(|why| Finding::new(Code::PkiInvalid, why))?;
    let access = ApiAccess {
        credential: Credential::Certificate(issued.identity()),
        ..input.agent.clone()
    };
    kube::put(
        ports,
        &access,
        BINDINGS,
        &role_binding(AGENTS, "cluster-admin", "Group", AGENTS),
    )
    .await
}

impl NodePhase for PoliciesPhase {
    type Reads = (ApiAccess, Arc<Keys>);

    fn is_needed(node: &NodePlan) -> bool {
        node.runs_kubeadm()
    }

    fn input(node: Arc<NodePlan>, (agent, keys): Self::Reads) -> Option<Self::In> {
        let authority = keys.cluster_authority.clone()?;
        Some(PoliciesInput { node, agent, authority })
    }
}

impl Phase for PoliciesPhase {
    const INFO: Info = Info::new("policies", Pace::REMOTE).keeps_output_briefly();
    type In = PoliciesInput;
    type Seen = Seen;
    type Change = Change;
    /// The way into this node's own API server, with every right.
    type Out = ApiAccess;

    async fn observe(&mut self, ports: &Ports, input: &PoliciesInput) -> Result<Seen, Finding> {
        let exists =
            async |path: &str| Ok::<_, Finding>(kube::get::<Object>(ports, &input.agent, path).await?.is_some());
        match exists(&format!("{BINDINGS}/{AGENTS}")).await {
            Ok(true) => {}
            Err(finding) if finding.code() != Code::CredentialRejected => return Err(finding),
            Ok(false) | Err(_) => return Ok(Seen::Powerless),
        }
        let (wanted, forbidden) = wanted_and_unwanted(&input.node);
        let mut missing = Vec::new();
        for policy in wanted {
            if !exists(&policy.path()).await? {
                missing.push(policy);
            }
        }
        let mut unwanted = Vec::new();
        for path in forbidden {
            if exists(&path).await? {
                unwanted.push(path);
            }
        }
        Ok(Seen::Objects { missing, unwanted })
    }

    fn decide(input: &PoliciesInput, seen: &Seen) -> Next<Change, ApiAccess> {
        let Seen::Objects { missing, unwanted } = seen else {
            return Next::change(Change::GrantOwnRights);
        };
        let mut changes = Vec::from_iter(unwanted.iter().cloned().map(Change::Delete));
        changes.extend(missing.iter().cloned().map(Change::Create));
        if changes.is_empty() {
            return Next::Ready(
                input.agent.clone(),
                "role bindings and admission policies are in place".into(),
            );
        }
        Next::in_any_order(changes)
    }

    async fn apply(&mut self, ports: &Ports, input: &PoliciesInput, change: &Change) -> Result<(), Finding> {
        match change {
            Change::GrantOwnRights => grant_own_rights(ports, input).await,
            Change::Create(Policy(collection, object)) => kube::put(ports, &input.agent, collection, object).await,
            Change::Delete(path) => kube::change(ports, &input.agent, path, Request::Delete(&json!({})))
                .await
                .map(drop),
        }
    }

    fn partial_output(input: &PoliciesInput, seen: &Seen) -> Option<ApiAccess> {
        matches!(seen, Seen::Objects { .. }).then(|| input.agent.clone())
    }

    fn recheck_after(&self) -> Duration {
        Duration::from_secs(60)
    }
}
