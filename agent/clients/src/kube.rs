//! Asking the API server, and what its refusals mean.

use crate::eks_token;
use agent_model::finding::{Code, Finding};
use agent_model::json::{items, text};
use agent_model::values::ApiEndpoint;
use agent_ports::fault::{Fault, Kind, Step};
use agent_ports::names::{InstanceId, Version};
use agent_ports::{ApiAccess, Credential, Ports, Request};
use ipnet::IpNet;
use serde_json::Value;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;
use tokio::sync::Mutex;
use tokio::time::Instant;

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
    let signed = match &access.credential {
        Credential::Iam { cluster, region } => Some(eks_token::token(ports, region, cluster).await?),
        _ => None,
    };
    let signed = signed.map(|token| ApiAccess {
        credential: Credential::Token(token),
        ..access.clone()
    });
    let reply = match ports
        .network
        .api(signed.as_ref().unwrap_or(access), path, request)
        .await
    {
        Ok(reply) => reply,
        Err(fault) => return Err(why_unreachable(ports, access, &fault).await),
    };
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
        (401 | 403, Credential::Certificate(_)) => Finding::new(
            Code::CredentialRejected,
            "the API server rejects this node's certificate",
        ),
        (status @ (401 | 403), Credential::Iam { cluster, .. }) => role_unmapped(cluster, status == 403, path),
        (status, _) => out_of_service(endpoint, format!("{endpoint} answers with status {status}")),
    };
    Err(finding
        .with("endpoint", endpoint)
        .with_some("answer", body.as_ref().and_then(|body| body["message"].as_str())))
}

/// An access entry's type decides the name under which the cluster knows a node, and cannot be changed.
fn role_unmapped(cluster: &str, has_entry: bool, path: &str) -> Finding {
    let is_named_by_id = path
        .strip_prefix("/api/v1/nodes/")
        .is_some_and(|name| name.parse::<InstanceId>().is_ok());
    let kind = if is_named_by_id { "EC2" } else { "EC2_LINUX" };
    let create = format!("aws eks create-access-entry --cluster-name {cluster} --principal-arn ROLE_ARN --type {kind}");
    if has_entry {
        let naming = if is_named_by_id {
            "its instance id"
        } else {
            "its private DNS name"
        };
        let summary = format!("the cluster {cluster} knows this instance's role, but not as this Node");
        return Finding::new(Code::EksRoleUnmapped, summary).fixed_by(format!(
            "A Node that is named by {naming} needs an access entry of type {kind}. Delete the role's entry, and run `{create}`."
        ));
    }
    Finding::new(
        Code::EksRoleUnmapped,
        format!("the cluster {cluster} does not know this instance's role"),
    )
    .fixed_by(format!(
        "Run `{create}`, or map the role in aws-auth. Nodes that are named by their instance id need the type EC2. \
             Check too that the cluster's name is exact."
    ))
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
    items(&node["spec"]["podCIDRs"])
        .filter_map(|cidr| text(cidr).parse().ok())
        .collect()
}

pub fn ready_condition(node: &Value) -> &Value {
    items(&node["status"]["conditions"])
        .find(|condition| condition["type"] == "Ready")
        .unwrap_or(&Value::Null)
}

/// In small pages, since a Node is some 10 KB.
pub async fn nodes(ports: &Ports, access: &ApiAccess, region: &str) -> Result<Vec<Listed>, Finding> {
    let listed = |node: &Value| {
        let place = text(&node["spec"]["providerID"])
            .strip_prefix("aws:///")
            .and_then(|it| it.split_once('/'));
        let [name, uid, created] = ["name", "uid", "creationTimestamp"].map(|key| text(&node["metadata"][key]).into());
        let instance = place
            .filter(|(zone, _)| zone.starts_with(region))
            .and_then(|(_, id)| id.parse().ok());
        let is_ready = ready_condition(node)["status"] == "True";
        let is_control_plane = node["metadata"]["labels"].get(ROLE_LABEL).is_some();
        let kubelet = kubelet_version(node);
        Listed {
            name,
            uid,
            created,
            instance,
            pod_cidrs: pod_cidrs(node),
            is_ready,
            is_control_plane,
            kubelet,
        }
    };
    let (mut nodes, mut from) = (Vec::new(), String::new());
    loop {
        let page = get(ports, access, &format!("/api/v1/nodes?limit=50&continue={from}"))
            .await?
            .unwrap_or_default();
        nodes.extend(items(&page["items"]).map(listed));
        from = url::form_urlencoded::byte_serialize(text(&page["metadata"]["continue"]).as_bytes()).collect();
        if from.is_empty() {
            return Ok(nodes);
        }
    }
}

/// The cluster's Nodes, as last listed by any of the phases that share this.
#[derive(Clone, Default)]
pub struct NodeList(Rc<Mutex<Option<(Vec<Listed>, Instant)>>>);

impl NodeList {
    const LEAST_LIFETIME: Duration = Duration::from_secs(5);
    /// Keeps the traffic to about half a megabyte a second, however large the cluster.
    const LIFETIME_PER_NODE: Duration = Duration::from_millis(20);

    pub async fn get(&self, ports: &Ports, access: &ApiAccess, region: &str) -> Result<Vec<Listed>, Finding> {
        let mut known = self.0.lock().await;
        if let Some((nodes, _)) = known.as_ref().filter(|(_, expires)| Instant::now() < *expires) {
            return Ok(nodes.clone());
        }
        let nodes = nodes(ports, access, region).await?;
        let lifetime = Self::LEAST_LIFETIME.max(Self::LIFETIME_PER_NODE * nodes.len() as u32);
        *known = Some((nodes.clone(), Instant::now() + lifetime));
        Ok(nodes)
    }

    pub async fn forget(&self, uid: &str) {
        if let Some((nodes, _)) = self.0.lock().await.as_mut() {
            nodes.retain(|node| node.uid != uid);
        }
    }
}

pub async fn version(ports: &Ports, access: &ApiAccess) -> Result<Option<Version>, Finding> {
    Ok(get(ports, access, "/version")
        .await?
        .and_then(|version| version["gitVersion"].as_str()?.parse().ok()))
}

pub fn kubelet_version(node: &Value) -> Option<Version> {
    text(&node["status"]["nodeInfo"]["kubeletVersion"]).parse().ok()
}

/// A bootstrapper may list certificate requests, so this shows whether a join token works.
pub async fn try_token(ports: &Ports, access: &ApiAccess) -> Result<(), Finding> {
    get(
        ports,
        access,
        "/apis/certificates.k8s.io/v1/certificatesigningrequests?limit=1",
    )
    .await
    .map(drop)
}

pub fn skew(kubelet: Version, server: Version) -> Option<Finding> {
    let how = match server.minor.checked_sub(kubelet.minor) {
        None => "newer than",
        Some(4..) => "more than three minor versions older than",
        Some(_) => return None,
    };
    let finding = Finding::new(
        Code::VersionSkew,
        format!("kubelet {kubelet} is {how} the API server, {server}"),
    );
    Some(finding.with("kubelet", kubelet).with("API server", server))
}

/// kOps creates its records with these, until dns-controller knows better.
pub fn placeholder(host: &str, addresses: &[IpAddr]) -> Option<Finding> {
    let address = addresses
        .iter()
        .find(|it| ["203.0.113.123", "fd00:dead:add::"].contains(&&*it.to_string()))?;
    Some(Finding::new(
        Code::PlaceholderAddress,
        format!("{host} still has kOps' placeholder address, {address}"),
    ))
}

/// The addresses that the name leads to often say more than the error does.
async fn why_unreachable(ports: &Ports, access: &ApiAccess, fault: &Fault) -> Finding {
    let finding = unreachable(&access.endpoint, fault);
    let is_iam = matches!(access.credential, Credential::Iam { .. });
    let host = match &fault.kind {
        Kind::Unreachable { host, step: Step::Tcp } if host.parse::<IpAddr>().is_err() => host,
        Kind::Unreachable { host, step: Step::Dns } if is_iam => {
            return finding.restated(Code::EksEndpointBlocked, format!("{host} does not resolve")).fixed_by(
                "Compare `apiServerEndpoint` with `aws eks describe-cluster`. A private endpoint needs enableDnsHostnames, \
                 enableDnsSupport and AmazonProvidedDNS in the VPC.",
            );
        }
        _ => return finding,
    };
    let addresses = ports.network.addresses(host).await.unwrap_or_default();
    if !is_iam {
        return placeholder(host, &addresses).unwrap_or(finding);
    }
    let is_private = |it: &IpAddr| matches!(it, IpAddr::V4(it) if it.is_private() || it.octets()[0] == 100);
    let (kind, fix) = match addresses.iter().any(is_private) {
        true => (
            "private",
            "Let the cluster's security group admit port 443 from this node's. From another VPC, add a route too.",
        ),
        false => (
            "public",
            "Turn on the endpoint's private access, or give the subnet a NAT gateway whose address is in `publicAccessCidrs`.",
        ),
    };
    let summary = format!("the cluster's {kind} endpoint does not answer this node");
    finding
        .restated(Code::EksEndpointBlocked, summary)
        .with("addresses", agent_model::text::list(addresses))
        .fixed_by(fix)
}

/// No security group stands between a node and its own API server.
pub fn out_of_service(endpoint: &str, summary: String) -> Finding {
    let is_loopback = |host: &str| host == "localhost" || host.parse::<IpAddr>().is_ok_and(|it| it.is_loopback());
    let finding = Finding::new(Code::ApiUnreachable, summary);
    if !endpoint
        .parse::<ApiEndpoint>()
        .is_ok_and(|it| is_loopback(it.host_and_port().0))
    {
        return finding;
    }
    finding.fixed_by("The endpoint is on this node: read the log of its API server, or of the proxy that leads to one.")
}

pub fn unreachable(endpoint: &str, fault: &Fault) -> Finding {
    let finding = match &fault.kind {
        Kind::Unreachable { host, step: Step::Dns } => {
            Finding::new(Code::ApiNameUnresolved, format!("{host} does not resolve"))
        }
        Kind::Unreachable { step: Step::Tls, .. } if fault.message.contains("certificate") => Finding::new(
            Code::ApiUntrusted,
            format!("the certificate of {endpoint} cannot be trusted"),
        ),
        Kind::Unreachable { step, .. } => {
            out_of_service(endpoint, format!("cannot reach {endpoint}: the {step} fails"))
        }
        _ => return fault.clone().into(),
    };
    finding.with("endpoint", endpoint).with_fault(fault)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn security_groups_are_blamed_only_for_an_endpoint_elsewhere() {
        let kind = Kind::Unreachable {
            host: String::new(),
            step: Step::Tcp,
        };
        let fix = |endpoint| {
            unreachable(endpoint, &Fault::new(kind.clone(), "GET", "", "refused"))
                .fix()
                .to_owned()
        };
        for own in [
            "https://127.0.0.1",
            "https://127.0.0.1:6443",
            "https://[::1]:6443",
            "https://localhost:6443",
        ] {
            assert!(fix(own).contains("on this node"), "{own}");
        }
        for other in ["https://172.20.0.1:6443", "https://api.internal.demo.example.com"] {
            assert!(fix(other).contains("security groups"), "{other}");
        }
    }
}
