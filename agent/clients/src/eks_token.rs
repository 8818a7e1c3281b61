//! The token with which an IAM role logs in to EKS.

use agent_ports::{PortResult, Ports, Secret};
use base64::prelude::*;

/// What `aws eks get-token` makes.
pub async fn token(ports: &Ports, region: &str, cluster: &str) -> PortResult<Secret> {
    let url = ports
        .sts
        .signed_url(region, ("x-k8s-aws-id", cluster), ports.host.now())
        .await?;
    Ok(Secret::new(format!(
        "k8s-aws-v1.{}",
        BASE64_URL_SAFE_NO_PAD.encode(url.expose())
    )))
}
