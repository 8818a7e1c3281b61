//! HTTP to peers that must never be reached through a proxy.

use agent_ports::fault::{Fault, Kind, Step, chain};
use agent_ports::{PortResult, Reply};
use std::time::Duration;

/// A node's list of pods is the largest answer that we ask for.
const LARGEST: usize = 16 << 20;

/// A client that trusts no CA until it is given one, follows no redirect, and retries nothing.
pub fn local_client(deadline: Duration) -> reqwest::ClientBuilder {
    let builder = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .redirect(reqwest::redirect::Policy::none());
    builder
        .retry(reqwest::retry::never())
        .connect_timeout(deadline / 2)
        .timeout(deadline)
}

pub fn unreachable(call: &str, url: &str, error: reqwest::Error) -> Fault {
    let host = url::Url::parse(url)
        .ok()
        .and_then(|url| url.host_str().map(String::from))
        .unwrap_or_default();
    let cause = chain(&error.without_url());
    Fault::new(
        Kind::Unreachable {
            host,
            step: Step::of(&cause),
        },
        call,
        url,
        cause,
    )
}

pub async fn send(call: &str, url: &str, request: reqwest::RequestBuilder) -> PortResult<Reply> {
    let unreachable = |error| unreachable(call, url, error);
    let mut response = request.send().await.map_err(unreachable)?;
    let mut reply = Reply {
        status: response.status().as_u16(),
        body: Vec::new(),
    };
    while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
        reply.body.extend_from_slice(&chunk);
        if reply.body.len() > LARGEST {
            return Err(Fault::new(
                Kind::Server,
                call,
                url,
                "the answer is larger than the limit of 16 MiB",
            ));
        }
    }
    Ok(reply)
}
