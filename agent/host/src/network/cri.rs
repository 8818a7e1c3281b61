//! The one CRI call that the agent makes. A unary gRPC call is an HTTP/2 POST with a five-byte prefix,
//! which is not worth a gRPC stack and `protoc` in every build.

use super::http;
use agent_core::fault::Fault;
use agent_core::ports::{Outcome, RuntimeStatus};
use prost::Message;
use std::collections::BTreeMap;
use std::time::Duration;

#[derive(Message)]
struct StatusRequest {
    #[prost(bool, tag = "1")]
    verbose: bool,
}

#[derive(Message)]
struct StatusResponse {
    #[prost(message, optional, tag = "1")]
    status: Option<Conditions>,
    #[prost(btree_map = "string, string", tag = "2")]
    info: BTreeMap<String, String>,
}

#[derive(Message)]
struct Conditions {
    #[prost(message, repeated, tag = "1")]
    conditions: Vec<Condition>,
}

#[derive(Message)]
struct Condition {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(bool, tag = "2")]
    status: bool,
    #[prost(string, tag = "4")]
    message: String,
}

pub async fn status(socket: &str) -> Outcome<RuntimeStatus> {
    let failed = |why: &dyn std::fmt::Display| Fault::local("ask the runtime at", socket, why);
    let client = http::local_client(Duration::from_secs(5)).unix_socket(socket).http2_prior_knowledge();
    let message = StatusRequest { verbose: true }.encode_to_vec();
    let frame = [&[0], &(message.len() as u32).to_be_bytes()[..], &message].concat();
    let url = "http://localhost/runtime.v1.RuntimeService/Status";
    let request = client.build().map_err(|error| failed(&error))?.post(url).header("content-type", "application/grpc");
    let reply = http::send("CRI Status", url, request.body(frame)).await.map_err(|fault| failed(&fault.message))?;
    let body = reply.body.get(5..).ok_or_else(|| failed(&"it answers, but its CRI plugin is off or still starting"))?;
    let response = StatusResponse::decode(body).map_err(|error| failed(&error))?;
    let conditions = response.status.unwrap_or_default().conditions;
    let condition = |kind: &str| conditions.iter().find(|condition| condition.kind == kind);
    Ok(RuntimeStatus {
        runtime_ready: condition("RuntimeReady").is_some_and(|it| it.status),
        network_ready: condition("NetworkReady").is_some_and(|it| it.status),
        message: conditions.iter().find(|it| !it.status).map(|it| it.message.clone()).unwrap_or_default(),
        config: response.info.get("config").and_then(|config| serde_json::from_str(config).ok()).unwrap_or_default(),
    })
}
