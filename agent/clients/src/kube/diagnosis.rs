//! Why an API server cannot be reached, or refuses this node.

use agent_model::finding::{Code, Finding};
use agent_model::values::ApiEndpoint;
use agent_ports::fault::{Fault, Kind, Step};
use agent_ports::names::{InstanceId, Version};
use agent_ports::{ApiAccess, Credential, Ports};
use std::net::IpAddr;

/// kOps creates its records with these, until dns-controller knows better.
const KOPS_PLACEHOLDERS: [&str; 2] = ["203.0.113.123", "fd00:dead:add::"];

/// What an HTTP status means, which depends on the credential.
pub(super) fn refusal(access: &ApiAccess, path: &str, status: u16) -> Finding {
    let endpoint = &access.endpoint;
    let finding = match (status, &access.credential) {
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
        (401 | 403, Credential::Iam { cluster, .. }) => role_unmapped(cluster, status == 403, path),
        _ => out_of_service(endpoint, format!("{endpoint} answers with status {status}")),
    };
    finding.with("endpoint", endpoint)
}

pub(super) fn undecodable(endpoint: &str, path: &str, error: &serde_json::Error) -> Finding {
    let summary = format!("{endpoint} answers {path} with an object that cannot be read");
    out_of_service(endpoint, summary)
        .with("endpoint", endpoint)
        .with("error", error)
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

pub fn placeholder(host: &str, addresses: &[IpAddr]) -> Option<Finding> {
    let address = addresses
        .iter()
        .find(|address| KOPS_PLACEHOLDERS.contains(&address.to_string().as_str()))?;
    Some(Finding::new(
        Code::PlaceholderAddress,
        format!("{host} still has kOps' placeholder address, {address}"),
    ))
}

/// The addresses that the name leads to often say more than the error does.
pub(super) async fn why_unreachable(ports: &Ports, access: &ApiAccess, fault: &Fault) -> Finding {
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
    let (kind, fix) = if addresses.iter().any(is_private) {
        (
            "private",
            "Let the cluster's security group admit port 443 from this node's. From another VPC, add a route too.",
        )
    } else {
        (
            "public",
            "Turn on the endpoint's private access, or give the subnet a NAT gateway whose address is in `publicAccessCidrs`.",
        )
    };
    let summary = format!("the cluster's {kind} endpoint does not answer this node");
    finding
        .restated(Code::EksEndpointBlocked, summary)
        .with("addresses", agent_model::text::list(addresses))
        .fixed_by(fix)
}

fn is_private(address: &IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_private() || address.octets()[0] == 100,
        IpAddr::V6(_) => false,
    }
}

fn is_on_this_node(endpoint: &str) -> bool {
    let Ok(endpoint) = endpoint.parse::<ApiEndpoint>() else {
        return false;
    };
    let (host, _) = endpoint.host_and_port();
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// No security group stands between a node and its own API server.
pub fn out_of_service(endpoint: &str, summary: String) -> Finding {
    let finding = Finding::new(Code::ApiUnreachable, summary);
    if !is_on_this_node(endpoint) {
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
