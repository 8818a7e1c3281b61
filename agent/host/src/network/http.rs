//! HTTP to peers that must never be reached through a proxy.

use agent_ports::fault::{Fault, Kind, Step, chain};
use agent_ports::{PortResult, Reply};
use std::error::Error;
use std::io;
use std::time::Duration;
use tokio_rustls::rustls;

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
    let step = failed_step(&error);
    Fault::new(Kind::Unreachable { host, step }, call, url, chain(&error.without_url()))
}

fn failed_step(error: &reqwest::Error) -> Step {
    let tls_error = causes(error).find_map(|cause| cause.downcast_ref::<rustls::Error>());
    if error.is_dns() {
        Step::Dns
    } else if error.is_connect() {
        let was_hung_up_on = causes(error)
            .filter_map(|cause| cause.downcast_ref::<io::Error>())
            .any(|cause| cause.kind() == io::ErrorKind::UnexpectedEof);
        if tls_error.is_some() || was_hung_up_on {
            Step::Tls
        } else {
            Step::Tcp
        }
    } else if matches!(tls_error, Some(rustls::Error::AlertReceived(_))) {
        // In TLS 1.3, a server refuses a client's certificate after the client has finished its handshake.
        Step::Tls
    } else {
        Step::Reply
    }
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    // The `source` of an `io::Error` skips the error that it wraps.
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(wrapper) => wrapper.get_ref().map(|inner| inner as &(dyn Error + 'static)),
        None => error.source(),
    })
}

pub async fn send(call: &str, url: &str, request: reqwest::RequestBuilder) -> PortResult<Reply> {
    send_until(call, url, request, |_| false).await
}

/// Stops reading once the body so far `is_enough`.
pub async fn send_until(
    call: &str,
    url: &str,
    request: reqwest::RequestBuilder,
    is_enough: impl Fn(&[u8]) -> bool,
) -> PortResult<Reply> {
    let unreachable = |error| unreachable(call, url, error);
    let mut response = request.send().await.map_err(unreachable)?;
    let warnings = response.headers().get_all(reqwest::header::WARNING).iter();
    let warnings = warnings.map(|header| String::from_utf8_lossy(header.as_bytes()).into());
    let mut reply = Reply {
        status: response.status().as_u16(),
        body: Vec::new(),
        warnings: warnings.collect(),
    };
    while !is_enough(&reply.body)
        && let Some(chunk) = response.chunk().await.map_err(unreachable)?
    {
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
