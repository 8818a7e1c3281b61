//! Serving HTTP to anyone who may connect, without letting one client cost another anything.

use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::serve::Listener;
use axum::{Extension, Router};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;
use tokio::task::AbortHandle;
use tokio::time::timeout;

/// The phases need descriptors too.
const MOST_CONNECTIONS: usize = 128;
/// `apply` may wait for a few calls to AWS.
const CONNECTION_LIFE: Duration = Duration::from_secs(60);
/// For a request's head, and again for its body.
const LARGEST_REQUEST: usize = 16 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    /// By the kernel's word, if it gave one.
    User(Option<u32>),
    Host(IpAddr),
}

pub async fn serve<L: Listener>(mut listener: L, routes: Router, peer_of: fn(&L::Io, &L::Addr) -> Peer) -> Infallible {
    let routes = routes.layer(middleware::from_fn(admit));
    let mut open: VecDeque<(Peer, AbortHandle)> = VecDeque::new();
    loop {
        let (stream, address) = listener.accept().await;
        let peer = peer_of(&stream, &address);
        let service = TowerToHyperService::new(routes.clone().layer(Extension(peer)));
        let connection = hyper::server::conn::http1::Builder::new()
            .max_buf_size(LARGEST_REQUEST)
            .serve_connection(TokioIo::new(stream), service);
        open.retain(|(_, task)| !task.is_finished());
        open.push_back((peer, tokio::spawn(timeout(CONNECTION_LIFE, connection)).abort_handle()));
        if open.len() > MOST_CONNECTIONS {
            // Nobody waits for a place: whoever has the most connections loses their oldest.
            let count = |peer: Peer| open.iter().filter(|(other, _)| *other == peer).count();
            let oldest = (0..open.len()).rev().max_by_key(|index| count(open[*index].0));
            if let Some((_, task)) = oldest.and_then(|index| open.remove(index)) {
                task.abort();
            }
        }
        tokio::task::yield_now().await;
    }
}

/// Before any route, so that a new one cannot forget it.
async fn admit(Extension(peer): Extension<Peer>, request: Request, next: Next) -> Response {
    let headers = request.headers();
    let length = headers
        .get(header::CONTENT_LENGTH)
        .and_then(|length| length.to_str().ok()?.parse::<u64>().ok());
    if !request.method().is_safe() && peer != Peer::User(Some(0)) {
        (StatusCode::FORBIDDEN, "only root may change anything; use sudo\n").into_response()
    } else if length > Some(LARGEST_REQUEST as u64) {
        (
            StatusCode::PAYLOAD_TOO_LARGE,
            "the request is larger than the limit of 16 KiB\n",
        )
            .into_response()
    } else if headers.contains_key(header::TRANSFER_ENCODING) {
        (StatusCode::LENGTH_REQUIRED, "a request must give its length\n").into_response()
    } else {
        next.run(request).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use axum::routing::get;
    use std::net::SocketAddr;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::{TcpListener, TcpSocket, TcpStream};

    /// A client at 127.0.0.1 counts as root, and one at 127.0.0.2 as another user.
    async fn server() -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let routes = Router::new().route("/", get("read").post("changed"));
        tokio::spawn(serve(listener, routes, |_, from| {
            Peer::User(Some(u32::from(from.ip() != IpAddr::from([127, 0, 0, 1]))))
        }));
        address
    }

    async fn connect(server: SocketAddr, user: u8) -> TcpStream {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1 + user], 0).into()).unwrap();
        socket.connect(server).await.unwrap()
    }

    async fn ask(mut stream: TcpStream, request: &str) -> String {
        stream
            .write_all(format!("{request}\r\nconnection: close\r\n\r\n").as_bytes())
            .await
            .ok();
        let mut reply = Vec::new();
        stream.read_to_end(&mut reply).await.ok();
        String::from_utf8(reply).unwrap()
    }

    #[tokio::test]
    async fn clients_that_stall_take_nobodys_place() {
        let server = server().await;
        let early = connect(server, 0).await;
        let mut stalled = Vec::new();
        for _ in 0..2 * MOST_CONNECTIONS {
            stalled.push(connect(server, 1).await);
        }
        assert!(ask(connect(server, 1).await, "GET / HTTP/1.1").await.ends_with("read"));
        // The latest of them still has its place, so that answer did not wait for one to time out.
        assert!(ask(stalled.pop().unwrap(), "GET / HTTP/1.1").await.ends_with("read"));
        assert!(ask(early, "GET / HTTP/1.1").await.ends_with("read"));
        assert_eq!(ask(stalled.remove(0), "GET / HTTP/1.1").await, "");
    }

    #[tokio::test]
    async fn only_root_changes_anything_and_nobody_sends_much() {
        let server = server().await;
        let long_head = format!("GET / HTTP/1.1\r\nx: {}", "x".repeat(2 * LARGEST_REQUEST));
        for (user, request, status) in [
            (0, "POST / HTTP/1.1", "200"),
            (1, "POST / HTTP/1.1", "403"),
            (1, "DELETE /anything HTTP/1.1", "403"),
            (0, "POST / HTTP/1.1\r\ncontent-length: 16385", "413"),
            (0, "POST / HTTP/1.1\r\ntransfer-encoding: chunked", "411"),
            (1, &long_head, "431"),
        ] {
            let reply = ask(connect(server, user).await, request).await;
            assert_eq!(reply.split(' ').nth(1), Some(status), "{request:.40}: {reply}");
        }
    }
}
