//! EKS's authenticator, as the API server's token webhook.

use super::Lab;
use crate::cloud::aws::{SharedCloud, sts};
use crate::harness::addresses::GATEWAY;
use agent_sim::cloud::Ec2Instance;
use anyhow::{Context, Result, ensure};
use axum::{Json, Router};
use base64::prelude::*;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::time::SystemTime;

const PORT: u16 = 21362;
const CLUSTER_HEADER: &str = "x-k8s-aws-id";
/// A file of the run. The nodes' role is mapped while it exists.
pub const ACCESS_ENTRY: &str = "access-entry";
const PARAMETERS: &str = "Action Version X-Amz-Algorithm X-Amz-Credential X-Amz-Date X-Amz-Expires \
                          X-Amz-Security-Token X-Amz-Signature X-Amz-SignedHeaders";

/// The token does not hold the cluster's name: the verifier supplies its own, and the signature then fits or not.
pub fn bearer(cloud: &SharedCloud, token: &str, cluster: &str, now: SystemTime) -> Result<Ec2Instance> {
    let url = BASE64_URL_SAFE_NO_PAD.decode(token.strip_prefix("k8s-aws-v1.").context("the prefix is wrong")?)?;
    let url = url::Url::parse(str::from_utf8(&url)?)?;
    ensure!(
        url.scheme() == "https" && url.host_str() == Some(&sts::host()) && url.path() == "/",
        "it is not for STS"
    );
    let mut query: BTreeMap<String, String> = url.query_pairs().into_owned().collect();
    ensure!(url.query_pairs().count() == query.len(), "a parameter is repeated");
    ensure!(
        query.keys().eq(PARAMETERS.split_whitespace()),
        "the parameters are others than those allowed"
    );
    let signature = query.remove("X-Amz-Signature").unwrap_or_default();
    ensure!(
        query["Action"] == "GetCallerIdentity" && query["X-Amz-Algorithm"] == sts::ALGORITHM,
        "it is another call"
    );
    ensure!(query["X-Amz-Expires"].parse::<u32>()? <= 900, "it is to last too long");
    ensure!(
        query["X-Amz-SignedHeaders"].split(';').any(|it| it == CLUSTER_HEADER),
        "no cluster is signed"
    );
    let call = sts::Call {
        method: "GET",
        query: &url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs(&query)
            .finish(),
        body: "",
        header: &|name| (name == CLUSTER_HEADER).then(|| cluster.into()),
        signed_headers: &query["X-Amz-SignedHeaders"],
        credential: &query["X-Amz-Credential"],
        date: &query["X-Amz-Date"],
        session_token: &query["X-Amz-Security-Token"],
        signature: &signature,
    };
    call.caller(cloud, now)
}

/// Restarts the lab's API server with the webhook.
pub fn authenticate(lab: &Lab) -> Result<()> {
    let (cloud, entry) = (lab.cloud.clone(), lab.place.path(ACCESS_ENTRY));
    let review = async move |Json(mut review): Json<Value>| {
        let token = review["spec"]["token"].as_str().unwrap_or_default();
        review["status"] = match bearer(&cloud, token, agent_sim::eks::NAME, SystemTime::now()) {
            Ok(instance) if entry.exists() => {
                let name = format!("system:node:{}", instance.private_dns_name());
                json!({ "authenticated": true, "user": { "username": name, "groups": ["system:nodes"] } })
            }
            Ok(_) => json!({ "authenticated": false }),
            Err(error) => json!({ "authenticated": false, "error": error.to_string() }),
        };
        Json(review)
    };
    lab.serve(PORT, Router::new().fallback(review))?;
    let config = json!({
        "clusters": [{ "name": "eks", "cluster": { "server": format!("http://{GATEWAY}:{PORT}") } }],
        "contexts": [{ "name": "eks", "context": { "cluster": "eks" } }],
        "current-context": "eks",
    });
    std::fs::write(lab.place.path("webhook.conf"), config.to_string())?;
    let flags = "--authentication-token-webhook-config-file=webhook.conf --authentication-token-webhook-cache-ttl=2s";
    lab.control_plane
        .as_ref()
        .context("no control plane")?
        .restart_api_server(&lab.place, crate::harness::setup::KUBERNETES, flags)
}
