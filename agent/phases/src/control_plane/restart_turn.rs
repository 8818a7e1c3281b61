//! API servers restart one at a time. A ConfigMap says which one did so last, and when. This is a stored format.
//!
//! The turn is never given back, since nobody could tell when kubelet has ended the old process. It ends once that must
//! have happened and the API server is back.

use super::claim::{CONFIG_MAPS, write_if_unchanged};
use agent_clients::kube;
use agent_clients::kube::objects::{ConfigMap, EndpointSlice};
use agent_model::finding::{Code, Finding};
use agent_model::plan::{ControlPlaneSpec, NodePlan};
use agent_model::status;
use agent_ports::{ApiAccess, Ports};
use serde_json::json;
use std::time::Duration;

const RECORD: &str = "bootstrap-agent-restart";
/// Each API server keeps its own address here while it serves.
const SERVING: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes";
/// kubelet finds a new manifest within 20 seconds and gives the old pod 30 to end, and its address lasts 15 more.
const GONE_WITHIN: Duration = Duration::from_secs(90);
/// By then, an API server that is not back has been terminated, or its node has rolled back.
const LONGEST_TURN: Duration = Duration::from_secs(600);

/// The right to take the turn, for as long as the record stays as it was read.
#[derive(Clone)]
pub struct FreeTurn(Option<ConfigMap>);

pub async fn look(ports: &Ports, access: &ApiAccess, node: &NodePlan) -> Result<FreeTurn, Finding> {
    let record = kube::get::<ConfigMap>(ports, access, &format!("{CONFIG_MAPS}/{RECORD}")).await?;
    let Some(last) = record.as_ref().filter(|last| last.value("node") != node.name) else {
        return Ok(FreeTurn(record));
    };
    let began = humantime::parse_rfc3339(last.value("began")).unwrap_or(std::time::UNIX_EPOCH);
    // Far in the future, it was written by a wrong clock.
    let age = match ports.host.now().duration_since(began) {
        Err(ahead) if ahead.duration() > LONGEST_TURN => ahead.duration(),
        age => age.unwrap_or_default(),
    };
    let serving: EndpointSlice = kube::get(ports, access, SERVING).await?.unwrap_or_default();
    let mut addresses = serving.endpoints.iter().flat_map(|endpoint| &endpoint.addresses);
    let is_back = age > GONE_WITHIN && addresses.any(|address| address == last.value("address"));
    if is_back || age > LONGEST_TURN {
        return Ok(FreeTurn(record));
    }
    Err(awaited(last.value("node")).with("since", last.value("began")))
}

pub fn awaited(other: &str) -> Finding {
    let summary = format!("this API server must restart, and waits for that of {other}");
    Finding::new(Code::ApiRestartAwaited, summary)
}

impl FreeTurn {
    pub async fn take(
        &self,
        ports: &Ports,
        access: &ApiAccess,
        node: &NodePlan,
        spec: &ControlPlaneSpec,
    ) -> Result<(), Finding> {
        let data = json!({ "node": node.name, "address": spec.address, "began": status::timestamp(ports.host.now()) });
        let is_taken = write_if_unchanged(ports, access, (RECORD, self.0.as_ref()), data).await?;
        if is_taken { Ok(()) } else { Err(awaited("another node")) }
    }
}
