//! IMDSv2. The SDK's client will not do: it returns only UTF-8, and user data may be gzip.

use crate::network::http;
use agent_ports::fault::{Fault, Kind};
use agent_ports::{Metadata, PortResult, Reply};
use async_trait::async_trait;
use futures_util::stream::{FuturesUnordered, StreamExt};
use std::pin::pin;
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};
use tokio::sync::Mutex;

const IPV4: &str = "http://169.254.169.254";
const IPV6: &str = "http://[fd00:ec2::254]";
/// How long each address has before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);

pub struct Imds {
    endpoints: Vec<String>,
    client: reqwest::Client,
    /// The first that gave a token.
    answering: OnceLock<String>,
    token: Mutex<Option<String>>,
}

impl Imds {
    pub fn new(endpoints: &[&str]) -> reqwest::Result<Self> {
        // The service is one hop away, so this is generous.
        let client = http::local_client(Duration::from_secs(5)).build()?;
        let endpoints = endpoints
            .iter()
            .map(|endpoint| endpoint.trim_end_matches('/').into())
            .collect();
        Ok(Self {
            endpoints,
            client,
            answering: OnceLock::new(),
            token: Mutex::default(),
        })
    }

    /// Honours the same variables as the SDK. With neither, it tries both of the usual addresses.
    pub fn from_environment() -> reqwest::Result<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        match (
            variable("AWS_EC2_METADATA_SERVICE_ENDPOINT"),
            variable("AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE"),
        ) {
            (Some(endpoint), _) => Self::new(&[&endpoint]),
            (None, Some(mode)) => Self::new(&[if mode.eq_ignore_ascii_case("ipv6") { IPV6 } else { IPV4 }]),
            (None, None) => Self::new(&[IPV4, IPV6]),
        }
    }

    pub fn answers_by_ipv6(&self) -> bool {
        self.endpoint() == IPV6
    }

    fn endpoint(&self) -> &str {
        self.answering
            .get()
            .or(self.endpoints.first())
            .map_or("", String::as_str)
    }

    async fn new_token(&self, endpoint: &str, delay: Duration) -> PortResult<String> {
        tokio::time::sleep(delay).await;
        let url = format!("{endpoint}/latest/api/token");
        let request = self
            .client
            .put(&url)
            .header("X-aws-ec2-metadata-token-ttl-seconds", "21600");
        match http::send("PUT", &url, request).await? {
            Reply { status: 200, body, .. } if !body.is_empty() => {
                self.answering.get_or_init(|| endpoint.into());
                Ok(String::from_utf8_lossy(&body).into())
            }
            reply => Err(refusal("PUT", &url, reply.status)),
        }
    }

    /// If no address answers, the error is the first one's.
    async fn token(&self) -> PortResult<String> {
        let mut token = self.token.lock().await;
        if let Some(token) = &*token {
            return Ok(token.clone());
        }
        let others = self.endpoints.iter().skip(1).filter(|_| self.answering.get().is_none());
        let attempts = others
            .map(|endpoint| self.new_token(endpoint, HEAD_START))
            .collect::<FuturesUnordered<_>>();
        let mut later = pin!(attempts.filter_map(|attempt| std::future::ready(attempt.ok())));
        let new = tokio::select! {
            first = self.new_token(self.endpoint(), Duration::ZERO) => match first {
                Ok(new) => new,
                Err(fault) => later.next().await.ok_or(fault)?,
            },
            Some(new) = later.next() => new,
        };
        Ok(token.insert(new).clone())
    }
}

fn refusal(call: &str, url: &str, status: u16) -> Fault {
    match status {
        403 => Fault::new(
            Kind::Denied,
            call,
            url,
            "status 403: the metadata service is switched off",
        ),
        429 | 503 => Fault::new(Kind::Throttled, call, url, format!("status {status}: throttled")),
        _ => Fault::new(
            Kind::Server,
            call,
            url,
            format!("unexpected answer, with status {status}"),
        ),
    }
}

#[async_trait]
impl Metadata for Imds {
    async fn get(&self, path: &str) -> PortResult<Option<Vec<u8>>> {
        let token = self.token().await?;
        let url = format!("{}/latest/{path}", self.endpoint());
        let request = self.client.get(&url).header("X-aws-ec2-metadata-token", token);
        let reply = http::send("GET", &url, request).await?;
        match reply.status {
            200 => Ok(Some(reply.body)),
            404 => Ok(None),
            status => {
                self.token.lock().await.take_if(|_| status == 401);
                Err(refusal("GET", &url, status))
            }
        }
    }

    async fn time(&self) -> PortResult<SystemTime> {
        // Even a refusal has a date, so no token is needed.
        let failed = |why: &dyn std::fmt::Display| Fault::local("reading the time", self.endpoint(), why);
        let reply = self
            .client
            .get(format!("{}/latest/", self.endpoint()))
            .send()
            .await
            .map_err(|error| failed(&error))?;
        let date = reply
            .headers()
            .get("date")
            .and_then(|date| date.to_str().ok())
            .unwrap_or_default();
        httpdate::parse_http_date(date).map_err(|error| failed(&error))
    }
}
