//! Ending a pod in the way that its PodDisruptionBudget allows.

use super::client::{any_reply, judge};
use super::objects::Pod;
use crate::go_json;
use agent_model::finding::Finding;
use agent_ports::{ApiAccess, Ports, Request};
use serde::Deserialize;
use serde_json::json;

pub enum Eviction {
    /// The pod is ending, or is gone.
    Accepted,
    /// The API server's words, which name the budget.
    Refused(String),
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Refusal {
    message: String,
    details: Details,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Details {
    causes: Vec<Cause>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Cause {
    message: String,
}

pub async fn evict(ports: &Ports, access: &ApiAccess, pod: &Pod) -> Result<Eviction, Finding> {
    let metadata = &pod.metadata;
    let path = format!(
        "/api/v1/namespaces/{}/pods/{}/eviction",
        metadata.namespace, metadata.name
    );
    let eviction = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": { "name": metadata.name, "namespace": metadata.namespace },
        // A StatefulSet's next pod has the same name.
        "deleteOptions": { "preconditions": { "uid": metadata.uid } },
    });
    let request = Request::Post(&eviction);
    let reply = any_reply(ports, access, &path, request).await?;
    // 429 is a budget that is used up, and 500 a pod that has two.
    if !matches!(reply.status, 429 | 500) {
        return judge(access, &path, request, reply).map(|_| Eviction::Accepted);
    }
    let refusal: Refusal = go_json::decode(serde_json::from_slice(&reply.body).unwrap_or_default()).unwrap_or_default();
    let cause = refusal.details.causes.into_iter().next();
    Ok(Eviction::Refused(cause.map_or(refusal.message, |cause| cause.message)))
}
