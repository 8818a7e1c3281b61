//! The metadata service at its strictest: IMDSv2 only, and no instance tags.

use super::SharedCloud;
use agent_sim::cloud::Ec2Instance;
use axum::extract::{ConnectInfo, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use std::net::{IpAddr, SocketAddr};

const TTL_HEADER: &str = "x-aws-ec2-metadata-token-ttl-seconds";

/// While its own IPv6 address is tentative, a guest connects from the link-local one, which ends as its MAC does.
fn has_address(instance: &Ec2Instance, address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address == instance.ipv4,
        IpAddr::V6(address) if address.is_unicast_link_local() => {
            instance.mac.ends_with(&format!("{:02x}", address.octets()[15]))
        }
        IpAddr::V6(address) => instance.ipv6 == Some(address),
    }
}

pub async fn handle(
    State(cloud): State<SharedCloud>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    (method, uri, headers): (Method, Uri, HeaderMap),
) -> Response {
    let cloud = cloud.lock();
    let Some(instance) = cloud.instances.values().find(|it| has_address(it, peer.ip())) else {
        return StatusCode::FORBIDDEN.into_response();
    };
    let token = format!("lab-metadata-token-{}", instance.id);
    // The first part is `latest`, or a date from cloud-init.
    let (_, path) = uri.path().trim_start_matches('/').split_once('/').unwrap_or_default();
    match (method, headers.get(TTL_HEADER)) {
        (Method::PUT, _) if headers.contains_key("x-forwarded-for") => StatusCode::FORBIDDEN.into_response(),
        (Method::PUT, Some(ttl)) if path == "api/token" => ([(TTL_HEADER, ttl.clone())], token).into_response(),
        (Method::PUT, _) => StatusCode::BAD_REQUEST.into_response(),
        _ if headers
            .get("x-aws-ec2-metadata-token")
            .is_none_or(|given| *given != *token) =>
        {
            StatusCode::UNAUTHORIZED.into_response()
        }
        _ => instance.metadata(path).ok_or(StatusCode::NOT_FOUND).into_response(),
    }
}
