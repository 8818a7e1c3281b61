//! Asking the API server, and what its refusals mean.

use crate::fault::{Fault, Kind, Step};
use crate::finding::{Code, Finding};
use crate::names::{InstanceId, Version};
use crate::ports::{ApiAccess, Credential, Ports, Request};
use ipnet::IpNet;
use serde_json::Value;

/// `None` if the object does not exist.
pub async fn get(ports: &Ports, access: &ApiAccess, path: &str) -> Result<Option<Value>, Finding> {
    send(ports, access, path, Request::Get).await
}

/// `false` if the object was not as expected: there already, changed since it was read, or gone.
pub async fn change(ports: &Ports, access: &ApiAccess, path: &str, request: Request<'_>) -> Result<bool, Finding> {
    Ok(send(ports, access, path, request).await?.is_some())
}

async fn send(ports: &Ports, access: &ApiAccess, path: &str, request: Request<'_>) -> Result<Option<Value>, Finding> {
    let endpoint = &access.endpoint;
    let reply = ports.network.api(access, path, request).await.map_err(|fault| unreachable(endpoint, &fault))?;
    let body = serde_json::from_slice::<Value>(&reply.body).ok();
    let finding = match (reply.status, &access.credential) {
        (200..=202, _) if body.is_some() => return Ok(body),
        (409, _) if request != Request::Get => return Ok(None),
        (404, _) if body.as_ref().is_some_and(|body| body["reason"] == "NotFound") => return Ok(None),
        (401, Credential::Token(token)) => Finding::new(Code::TokenRejected, "the API server rejects the join token")
            .with_some("token id", token.expose().split('.').next().filter(|id| id.len() == 6)),
        (403, Credential::Token(_)) => {
            Finding::new(Code::TokenRejected, "the join token may not ask for a certificate").fixed_by(
                "Make the token with `kubeadm token create`, or bind its group to the role system:node-bootstrapper.",
            )
        }
        (401 | 403, Credential::Certificate(_)) => {
            Finding::new(Code::CredentialRejected, "the API server rejects this node's certificate")
        }
        (status, _) => Finding::new(Code::ApiUnreachable, format!("{endpoint} answers with status {status}")),
    };
    Err(finding.with("endpoint", endpoint).with_some("answer", body.as_ref().and_then(|body| body["message"].as_str())))
}

pub async fn node(ports: &Ports, access: &ApiAccess, name: &str) -> Result<Option<Value>, Finding> {
    get(ports, access, &format!("/api/v1/nodes/{name}")).await
}

pub const ROLE_LABEL: &str = "node-role.kubernetes.io/control-plane";

/// A Node, as far as its instance, its routes and its version go.
#[derive(Clone, Debug, PartialEq)]
pub struct Listed {
    pub name: String,
    pub uid: String,
    pub created: String,
    /// If its provider id names an instance in our region.
    pub instance: Option<InstanceId>,
    pub pod_cidrs: Vec<IpNet>,
    pub is_ready: bool,
    pub is_control_plane: bool,
    pub kubelet: Option<Version>,
}

pub fn pod_cidrs(node: &Value) -> Vec<IpNet> {
    items(&node["spec"]["podCIDRs"]).filter_map(|cidr| text(cidr).parse().ok()).collect()
}

pub fn ready_condition(node: &Value) -> &Value {
    items(&node["status"]["conditions"]).find(|condition| condition["type"] == "Ready").unwrap_or(&Value::Null)
}

/// In small pages, since a Node is some 10 KB.
pub async fn nodes(ports: &Ports, access: &ApiAccess, region: &str) -> Result<Vec<Listed>, Finding> {
    let listed = |node: &Value| {
        let place = text(&node["spec"]["providerID"]).strip_prefix("aws:///").and_then(|it| it.split_once('/'));
        let [name, uid, created] = ["name", "uid", "creationTimestamp"].map(|key| text(&node["metadata"][key]).into());
        let instance = place.filter(|(zone, _)| zone.starts_with(region)).and_then(|(_, id)| id.parse().ok());
        let is_ready = ready_condition(node)["status"] == "True";
        let is_control_plane = node["metadata"]["labels"].get(ROLE_LABEL).is_some();
        let kubelet = text(&node["status"]["nodeInfo"]["kubeletVersion"]).parse().ok();
        Listed { name, uid, created, instance, pod_cidrs: pod_cidrs(node), is_ready, is_control_plane, kubelet }
    };
    let (mut nodes, mut from) = (Vec::new(), String::new());
    loop {
        let page = get(ports, access, &format!("/api/v1/nodes?limit=50&continue={from}")).await?.unwrap_or_default();
        nodes.extend(items(&page["items"]).map(listed));
        from = url::form_urlencoded::byte_serialize(text(&page["metadata"]["continue"]).as_bytes()).collect();
        if from.is_empty() {
            return Ok(nodes);
        }
    }
}

pub async fn version(ports: &Ports, access: &ApiAccess) -> Result<Option<Version>, Finding> {
    Ok(get(ports, access, "/version").await?.and_then(|version| version["gitVersion"].as_str()?.parse().ok()))
}

/// A bootstrapper may list certificate requests, so this shows whether a join token works.
pub async fn try_token(ports: &Ports, access: &ApiAccess) -> Result<(), Finding> {
    get(ports, access, "/apis/certificates.k8s.io/v1/certificatesigningrequests?limit=1").await.map(drop)
}

pub fn skew(kubelet: Version, server: Version) -> Option<Finding> {
    let how = match server.minor.checked_sub(kubelet.minor) {
        None => "newer than",
        Some(4..) => "more than three minor versions older than",
        Some(_) => return None,
    };
    let finding = Finding::new(Code::VersionSkew, format!("kubelet {kubelet} is {how} the API server, {server}"));
    Some(finding.with("kubelet", kubelet).with("API server", server))
}

pub fn unreachable(endpoint: &str, fault: &Fault) -> Finding {
    let finding = match &fault.kind {
        Kind::Unreachable { host, step: Step::Dns } => {
            Finding::new(Code::ApiNameUnresolved, format!("{host} does not resolve"))
        }
        Kind::Unreachable { step: Step::Tls, .. } if fault.message.contains("certificate") => {
            Finding::new(Code::ApiUntrusted, format!("the certificate of {endpoint} cannot be trusted"))
        }
        Kind::Unreachable { step, .. } => {
            Finding::new(Code::ApiUnreachable, format!("cannot reach {endpoint}: the {step} fails"))
        }
        _ => return fault.clone().into(),
    };
    finding.with("endpoint", endpoint).with_fault(fault)
}

/// The elements of a JSON list that may be absent.
pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
