//! DNS, the container runtime, kubelet, the API server and etcd.

use crate::{PortResult, Secret};
use async_trait::async_trait;
use serde_json::Value;
use std::net::IpAddr;
use std::time::Duration;

#[async_trait]
pub trait Network: Send + Sync {
    /// Asks this node's own resolver, or `server` without recursion.
    async fn query(&self, server: Option<IpAddr>, name: &str, kind: &str) -> PortResult<Answer>;
    /// The addresses at which a program would try a host, `/etc/hosts` included. None if it does not resolve.
    async fn addresses(&self, host: &str) -> PortResult<Vec<IpAddr>>;
    /// Posts exactly these bytes of JSON.
    async fn post(&self, to: &Recipient<'_>, body: &[u8]) -> PortResult<Reply>;
    /// The runtime's own account of itself, over CRI.
    async fn runtime_status(&self, socket: &str) -> PortResult<RuntimeStatus>;
    /// The runtime's pods, running or not.
    async fn pods(&self, socket: &str) -> PortResult<Vec<Pod>>;
    /// Gives its containers `grace` to end, takes down its network and removes it.
    async fn remove_pod(&self, socket: &str, id: &str, grace: Duration) -> PortResult<()>;
    async fn has_image(&self, socket: &str, image: &str) -> PortResult<bool>;
    /// Pulls through the runtime's mirrors. With no `login`, the runtime uses any that its config has.
    async fn pull_image(&self, socket: &str, image: &str, login: Option<&RegistryLogin>) -> PortResult<()>;
    /// A GET for health checks on loopback. It sends no credentials, and trusts any certificate.
    async fn get(&self, url: &str) -> PortResult<Reply>;
    /// One request to the API server, or to etcd's JSON gateway.
    async fn api(&self, access: &ApiAccess, path: &str, request: Request<'_>) -> PortResult<Reply>;
    /// Streams a snapshot into a private file, and checks the hash at its end.
    async fn etcd_snapshot(&self, access: &ApiAccess, path: &str) -> PortResult<()>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RegistryLogin {
    pub user: String,
    pub password: Secret,
}

pub struct Recipient<'a> {
    pub url: &'a str,
    /// Where to connect. The certificate must be for the URL's host.
    pub addresses: &'a [IpAddr],
    /// PEM. Nothing else is trusted.
    pub ca: &'a str,
    pub authorization: &'a Secret,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pod {
    pub id: String,
    pub name: String,
}

/// It bounds the memory that a burst of changes takes.
pub const WATCH_PORTION: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Request<'a> {
    Get,
    /// A GET of lines that keep coming. The reply ends early, perhaps within a line, once it has a whole line and
    /// [`WATCH_PORTION`] bytes.
    Watch,
    /// A POST that changes nothing, as etcd's reads are.
    Ask(&'a Value),
    Post(&'a Value),
    /// A POST that may take minutes.
    SlowPost(&'a Value),
    /// A JSON merge patch.
    Patch(&'a Value),
    /// A server-side apply.
    Apply(&'a Value),
    Delete(&'a Value),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Answer {
    /// The server answered with something other than "here it is" or "there is none".
    pub failure: Option<String>,
    pub records: Vec<Record>,
    /// A referral's NS records, or a negative answer's SOA, whose TTL says how long that answer is kept.
    pub authority: Vec<Record>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// Names are in lower case, with no final dot.
    pub name: String,
    pub kind: String,
    pub ttl: u32,
    pub value: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RuntimeStatus {
    pub runtime_ready: bool,
    /// It has loaded a CNI config.
    pub network_ready: bool,
    pub message: String,
    /// The CRI plugin's settings in force, in containerd's own JSON.
    pub config: Value,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    pub status: u16,
    pub body: Vec<u8>,
    /// Its `Warning` headers.
    pub warnings: Vec<String>,
}

impl Reply {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self {
            status,
            body: body.into(),
            warnings: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiAccess {
    pub endpoint: String,
    /// The name that the server's certificate must have, if that is not the endpoint's host.
    pub server_name: Option<String>,
    /// PEM. Nothing else is trusted.
    pub ca: String,
    pub credential: Credential,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Credential {
    Anonymous,
    Token(Secret),
    /// A certificate and its key, in PEM.
    Certificate(Secret),
    /// The instance's role. No port takes this: the caller makes a token of it for each request.
    Iam {
        cluster: String,
        region: String,
    },
}

/// The addresses in the text of a `resolv.conf`.
pub fn name_servers(resolv_conf: &str) -> Vec<IpAddr> {
    let address = |line: &str| {
        line.trim()
            .strip_prefix("nameserver")?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    };
    resolv_conf.lines().filter_map(address).collect()
}
