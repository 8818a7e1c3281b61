//! Asking kops-controller for a node's config or certificates, with a signed STS call as proof of who is asking.

use crate::kube;
use agent_model::finding::{Code, Finding};
use agent_model::plan::Controller;
use agent_model::text;
use agent_ports::fault::{Fault, Kind, Step};
use agent_ports::{Ports, Recipient, Reply, Secret};
use base64::prelude::*;
use serde_json::Value;
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;
use url::Url;

/// The server looks headers up by Go's spelling of their names.
fn capitalised(header: &str) -> String {
    let word = |word: &str| {
        word.chars()
            .take(1)
            .flat_map(char::to_uppercase)
            .chain(word.chars().skip(1))
            .collect()
    };
    header.split('-').map(word).collect::<Vec<String>>().join("-")
}

/// The header is good for this one request, whose hash is among the signed headers.
async fn authorization(ports: &Ports, region: &str, body: &[u8]) -> Result<Secret, Finding> {
    let hash = BASE64_STANDARD_NO_PAD.encode(Sha256::digest(body));
    let headers = ports
        .sts
        .signed_headers(region, ("x-kops-request-sha", &hash), ports.host.now())
        .await?;
    let lists: BTreeMap<_, _> = headers
        .iter()
        .map(|(name, value)| (capitalised(name), [value.expose()]))
        .collect();
    Ok(Secret::new(format!(
        "x-aws-sts {}",
        BASE64_STANDARD.encode(serde_json::json!(lists).to_string())
    )))
}

fn failure(server: &str, how: impl std::fmt::Display) -> Finding {
    Finding::new(Code::KopsControllerFails, format!("kops-controller at {server} {how}"))
}

fn unreachable(server: &str, fault: &Fault) -> Finding {
    match &fault.kind {
        Kind::Unreachable { step: Step::Tls, .. } => failure(server, "cannot be trusted").fixed_by(
            "The CA in the user data is not the cluster's. Run `kops update cluster`, and replace the instance.",
        ),
        Kind::Unreachable { step, .. } => failure(server, format!("cannot be reached: the {step} fails")),
        _ => failure(server, "fails"),
    }
    .with_fault(fault)
}

fn answer(server: &str, reply: &Reply) -> Result<Value, Finding> {
    let finding = match reply.status {
        200 => return serde_json::from_slice(&reply.body).map_err(|_| failure(server, "does not answer in JSON")),
        403 => Finding::new(Code::KopsTokenRefused, "kops-controller refuses this instance's proof of identity"),
        409 => Finding::new(Code::KopsNodeExists, "kops-controller has a Ready Node of this name, and will not serve it again"),
        status => failure(server, format!("answers with status {status}")).fixed_by(
            "Read its log: kubectl -n kube-system logs ds/kops-controller. During a CA rotation, update the control plane first.",
        ),
    };
    Err(finding
        .with("server", server)
        .with("answer", String::from_utf8_lossy(&reply.body)))
}

/// The servers are tried in turn. Of their failures, an answer says more than silence.
pub async fn ask(ports: &Ports, controller: &Controller, region: &str, mut request: Value) -> Result<Value, Finding> {
    request["apiVersion"] = "bootstrap.kops.k8s.io/v1alpha1".into();
    let body = request.to_string().into_bytes();
    let authorization = authorization(ports, region, &body).await?;
    let mut finding = failure(&text::list(&controller.servers), "is not named in the user data");
    let mut was_answered = false;
    for server in &controller.servers {
        match post(ports, controller, server, &authorization, &body).await {
            Ok(reply) => match answer(server, &reply) {
                Ok(value) => return Ok(value),
                Err(refusal) => {
                    finding = refusal;
                    was_answered = true;
                }
            },
            Err(silence) if !was_answered => finding = silence,
            Err(_) => {}
        }
    }
    Err(finding)
}

async fn post(
    ports: &Ports,
    controller: &Controller,
    server: &str,
    authorization: &Secret,
    body: &[u8],
) -> Result<Reply, Finding> {
    let url = Url::parse(server).ok().filter(|url| url.scheme() == "https");
    let url = url.ok_or_else(|| failure(server, "has no https address"))?;
    let host = url.host_str().unwrap_or_default();
    let addresses = ports.network.addresses(host.trim_matches(['[', ']'])).await?;
    if let Some(finding) = kube::placeholder(host, &addresses) {
        return Err(finding);
    }
    if addresses.is_empty() {
        let fix = "Check that the cluster's zone is delegated, or associated with this VPC.";
        return Err(failure(server, "has a name that does not resolve").fixed_by(fix));
    }
    let name = controller.certified_name.as_deref().unwrap_or(host);
    let url = &format!("https://{name}:{}/bootstrap", url.port().unwrap_or(443));
    let recipient = Recipient {
        url,
        addresses: &addresses,
        ca: &controller.ca,
        authorization,
    };
    ports
        .network
        .post(&recipient, body)
        .await
        .map_err(|fault| unreachable(server, &fault))
}
