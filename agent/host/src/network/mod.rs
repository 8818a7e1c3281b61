//! DNS, the container runtime, kubelet and the API server.

mod cri;
mod dns;
pub mod http;

use agent_core::fault::{Fault, chain};
use agent_core::paths;
use agent_core::phases::name_servers;
use agent_core::ports::{Answer, ApiAccess, Credential, Network, Outcome, Reply, RuntimeStatus};
use async_trait::async_trait;
use std::net::IpAddr;
use std::time::Duration;
use tokio::sync::Mutex;

#[derive(Default)]
pub struct LinuxNetwork {
    /// Kept so that each look at the Node does not cost the API server a handshake.
    api_client: Mutex<Option<(ApiAccess, reqwest::Client)>>,
}

fn api_client(access: &ApiAccess) -> reqwest::Result<reqwest::Client> {
    let roots = reqwest::Certificate::from_pem_bundle(access.ca.as_bytes())?;
    let builder = http::local_client(Duration::from_secs(10)).http1_only().tls_certs_only(roots);
    match &access.credential {
        Credential::Certificate(pem) => builder.identity(reqwest::Identity::from_pem(pem.expose().as_bytes())?).build(),
        Credential::Anonymous | Credential::Token(_) => builder.build(),
    }
}

#[async_trait]
impl Network for LinuxNetwork {
    async fn query(&self, server: Option<IpAddr>, name: &str, kind: &str) -> Outcome<Answer> {
        let servers = match server {
            Some(server) => vec![server],
            None => name_servers(&tokio::fs::read_to_string(paths::RESOLV_CONF).await.unwrap_or_default()),
        };
        let mut result = Err(std::io::Error::other(format!("{} lists no name server", paths::RESOLV_CONF)));
        // Like libc, go on to the next server only if one is silent, and try at most three.
        for address in servers.into_iter().take(3) {
            result = dns::query((address, 53).into(), server.is_none(), name, kind).await;
            if result.is_ok() {
                break;
            }
        }
        result.map_err(|error| Fault::local("look up", name, error))
    }

    async fn runtime_status(&self, socket: &str) -> Outcome<RuntimeStatus> {
        cri::status(socket).await
    }

    async fn get(&self, url: &str) -> Outcome<Reply> {
        let client =
            http::local_client(Duration::from_secs(5)).build().map_err(|error| Fault::local("get", url, error))?;
        http::send("GET", url, client.get(url)).await
    }

    async fn api_get(&self, access: &ApiAccess, path: &str) -> Outcome<Reply> {
        let client = {
            let mut cached = self.api_client.lock().await;
            let client = match cached.take().filter(|(known, _)| known == access) {
                Some((_, client)) => client,
                None => api_client(access)
                    .map_err(|error| Fault::local("use the credentials for", &access.endpoint, chain(&error)))?,
            };
            cached.insert((access.clone(), client)).1.clone()
        };
        let url = format!("{}{path}", access.endpoint);
        let request = match &access.credential {
            Credential::Token(token) => client.get(&url).bearer_auth(token.expose()),
            Credential::Anonymous | Credential::Certificate(_) => client.get(&url),
        };
        http::send("GET", &url, request).await
    }
}
