//! HTTP on the socket, and on the metrics port if the config asks for one.

use super::connections::{self, Peer};
use super::shared::Shared;
use agent_core::report::metrics;
use agent_model::pki::Certificate;
use agent_model::status::Status;
use agent_ports::paths;
use axum::extract::State;
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use std::time::Duration;
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio::time::sleep;

pub async fn serve_socket(listener: UnixListener, shared: &Shared) -> std::convert::Infallible {
    let routes = super::control::routes()
        .route("/v1/status", get(status))
        .route("/v1/metrics", get(metrics));
    let user = |stream: &UnixStream, _: &_| Peer::User(stream.peer_cred().ok().map(|peer| peer.uid()));
    connections::serve(listener, routes.with_state(shared.clone()), user).await
}

/// Follows the config's `metrics_listen`. Never returns.
pub async fn serve_metrics(shared: &Shared) {
    let wanted = || shared.handle.plan().and_then(|node| node.reporting.metrics_listen);
    loop {
        let address = wanted();
        let changed = async {
            while wanted() == address {
                sleep(Duration::from_secs(5)).await;
            }
        };
        let serve = async {
            let Some(address) = address else {
                return std::future::pending().await;
            };
            let routes = Router::new().route("/metrics", get(metrics)).with_state(shared.clone());
            match TcpListener::bind(address).await {
                Ok(listener) => match connections::serve(listener, routes, |_, from| Peer::Host(from.ip())).await {},
                Err(error) => tracing::warn!("cannot serve metrics on {address}: {error}"),
            }
            sleep(Duration::from_secs(60)).await;
        };
        tokio::select! {
            () = changed => {}
            () = serve => {}
        }
    }
}

async fn status(State(shared): State<Shared>) -> Json<Status> {
    Json(shared.handle.board.status(shared.ports.host.now()))
}

async fn metrics(State(Shared { handle, ports, aws, .. }): State<Shared>) -> impl IntoResponse {
    let mut expiries = Vec::new();
    let is_the_agents = handle
        .plan()
        .is_some_and(|node| node.runs_kubeadm() || node.joins_by_proof());
    let kubelet = if is_the_agents {
        format!("{}.crt", paths::KUBELET_OWN_PAIR)
    } else {
        paths::KUBELET_CERTIFICATE.into()
    };
    let api_server = format!("{}/apiserver.crt", paths::PKI);
    let etcd = format!("{}/etcd/member.crt", paths::PKI);
    let all = [
        ("cluster-ca", paths::CLUSTER_CA),
        ("kubelet-client", &kubelet),
        ("api-server", &api_server),
        ("etcd", &etcd),
    ];
    for (name, path) in all {
        let file = ports.files.read(path).await.ok().flatten();
        expiries.extend(
            file.and_then(|file| Certificate::parse(&file.text()))
                .map(|certificate| (name, certificate.not_after)),
        );
    }
    let text = metrics::render(&handle.board.status(ports.host.now()), &aws.calls(), &expiries);
    ([("content-type", "text/plain; version=0.0.4")], text)
}
