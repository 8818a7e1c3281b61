//! DNS, the container runtime, kubelet, the API server and etcd.

mod api_client;
pub mod cri;
mod dns;
pub mod http;
mod snapshot;
mod tls;

use agent_ports::fault::{Fault, chain};
use agent_ports::{
    Answer, ApiAccess, Credential, Network, Pod, PortResult, Recipient, Reply, Request, RuntimeStatus, WATCH_PORTION,
    name_servers, paths,
};
use api_client::ApiClient;
use async_trait::async_trait;
use std::net::{IpAddr, UdpSocket};
use std::time::Duration;
use tokio::sync::Mutex;

const MOST_CLIENTS: usize = 16;

#[derive(Default)]
pub struct LinuxNetwork {
    /// Kept so that each look does not cost a handshake. The last used comes first.
    clients: Mutex<Vec<(ApiAccess, ApiClient)>>,
}

/// Whether only IPv6 leads off this machine. It asks the routing table about addresses kept for examples, and sends nothing.
pub fn is_ipv6_only() -> bool {
    let source = |from: &str, to: &str| {
        let socket = UdpSocket::bind(from).ok()?;
        socket
            .connect(to)
            .and_then(|()| socket.local_addr())
            .ok()
            .map(|address| address.ip())
    };
    let has_ipv4 = matches!(source("0.0.0.0:0", "192.0.2.1:9"), Some(IpAddr::V4(own)) if !own.is_link_local());
    !has_ipv4 && source("[::]:0", "[2001:db8::1]:9").is_some()
}

#[async_trait]
impl Network for LinuxNetwork {
    async fn query(&self, server: Option<IpAddr>, name: &str, kind: &str) -> PortResult<Answer> {
        let servers = match server {
            Some(server) => vec![server],
            None => name_servers(&tokio::fs::read_to_string(paths::RESOLV_CONF).await.unwrap_or_default()),
        };
        let mut result = Err(std::io::Error::other(format!(
            "{} lists no name server",
            paths::RESOLV_CONF
        )));
        // Like libc, go on to the next server only if one is silent, and try at most three.
        for address in servers.into_iter().take(3) {
            result = dns::query((address, 53).into(), server.is_none(), name, kind).await;
            if result.is_ok() {
                break;
            }
        }
        result.map_err(|error| Fault::local("look up", name, error))
    }

    async fn addresses(&self, host: &str) -> PortResult<Vec<IpAddr>> {
        let found = tokio::time::timeout(Duration::from_secs(10), tokio::net::lookup_host((host, 0))).await;
        Ok(found
            .ok()
            .and_then(Result::ok)
            .into_iter()
            .flatten()
            .map(|address| address.ip())
            .collect())
    }

    async fn post(&self, to: &Recipient<'_>, body: &[u8]) -> PortResult<Reply> {
        let unusable = |error: &dyn std::error::Error| Fault::local("post to", to.url, chain(error));
        let url = url::Url::parse(to.url).map_err(|error| unusable(&error))?;
        let roots = reqwest::Certificate::from_pem_bundle(to.ca.as_bytes()).map_err(|error| unusable(&error))?;
        let addresses: Vec<_> = to.addresses.iter().map(|address| (*address, 0).into()).collect();
        let client = http::local_client(Duration::from_secs(20))
            .http1_only()
            .tls_certs_only(roots);
        let client = client
            .resolve_to_addrs(url.host_str().unwrap_or_default(), &addresses)
            .build()
            .map_err(|error| unusable(&error))?;
        let request = client
            .post(url)
            .header("content-type", "application/json")
            .header("authorization", to.authorization.expose());
        http::send("POST", to.url, request.body(body.to_vec())).await
    }

    async fn runtime_status(&self, socket: &str) -> PortResult<RuntimeStatus> {
        cri::status(socket).await
    }

    async fn pods(&self, socket: &str) -> PortResult<Vec<Pod>> {
        cri::pods(socket).await
    }

    async fn remove_pod(&self, socket: &str, id: &str, grace: Duration) -> PortResult<()> {
        cri::remove_pod(socket, id, grace).await
    }

    async fn has_image(&self, socket: &str, image: &str) -> PortResult<bool> {
        Ok(cri::image(socket, image).await?.is_some())
    }

    async fn pull_image(
        &self,
        socket: &str,
        image: &str,
        login: Option<&agent_ports::RegistryLogin>,
    ) -> PortResult<()> {
        cri::pull(socket, image, login).await
    }

    async fn get(&self, url: &str) -> PortResult<Reply> {
        // The controller manager and the scheduler sign their own certificates, and nothing is sent to them.
        let client = http::local_client(Duration::from_secs(10)).tls_danger_accept_invalid_certs(true);
        http::send(
            "GET",
            url,
            client
                .build()
                .map_err(|error| Fault::local("get", url, error))?
                .get(url),
        )
        .await
    }

    async fn api(&self, access: &ApiAccess, path: &str, request: Request<'_>) -> PortResult<Reply> {
        let ApiClient { client, base_url } = self.client(access).await?;
        let url = format!("{base_url}{path}");
        let patch = |kind: &str| client.patch(&url).header("content-type", kind);
        let is_watch = request == Request::Watch;
        let (call, request) = match request {
            Request::Get | Request::Watch => ("GET", client.get(&url)),
            Request::Ask(body) | Request::Post(body) => ("POST", client.post(&url).json(body)),
            Request::SlowPost(body) => ("POST", client.post(&url).json(body).timeout(Duration::from_secs(600))),
            Request::Patch(body) => ("PATCH", patch("application/merge-patch+json").json(body)),
            Request::Apply(body) => ("PATCH", patch("application/apply-patch+yaml").json(body)),
            Request::Delete(body) => ("DELETE", client.delete(&url).json(body)),
        };
        let request = match &access.credential {
            Credential::Token(token) => request.bearer_auth(token.expose()),
            Credential::Anonymous | Credential::Certificate(_) | Credential::Iam { .. } => request,
        };
        let is_enough = |body: &[u8]| is_watch && body.len() >= WATCH_PORTION && body.contains(&b'\n');
        http::send_until(call, &format!("{}{path}", access.endpoint), request, is_enough).await
    }

    async fn etcd_snapshot(&self, access: &ApiAccess, path: &str) -> PortResult<()> {
        let ApiClient { client, base_url } = self.client(access).await?;
        let saved = snapshot::save(&client, &base_url, path).await;
        if saved.is_err() {
            // It may be what filled the disk.
            tokio::fs::remove_file(path).await.ok();
        }
        saved
    }
}

impl LinuxNetwork {
    async fn client(&self, access: &ApiAccess) -> PortResult<ApiClient> {
        let mut clients = self.clients.lock().await;
        // A token goes with each request, and may be new each time.
        let has_token = matches!(access.credential, Credential::Token(_));
        let access = &ApiAccess {
            credential: if has_token {
                Credential::Anonymous
            } else {
                access.credential.clone()
            },
            ..access.clone()
        };
        let client = match clients.iter().position(|(known, _)| known == access) {
            Some(index) => clients.remove(index).1,
            None => ApiClient::new(access)
                .map_err(|error| Fault::local("use the credentials for", &access.endpoint, chain(&*error)))?,
        };
        clients.insert(0, (access.clone(), client.clone()));
        clients.truncate(MOST_CLIENTS);
        Ok(client)
    }
}
