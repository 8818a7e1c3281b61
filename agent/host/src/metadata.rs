//! IMDSv2. The SDK's client will not do: it returns only UTF-8, and user data may be gzip.

use crate::network::http;
use agent_core::fault::{Fault, Kind};
use agent_core::ports::{Metadata, Outcome, Reply};
use async_trait::async_trait;
use std::time::{Duration, SystemTime};
use tokio::sync::Mutex;

pub struct Imds {
    endpoint: String,
    client: reqwest::Client,
    token: Mutex<Option<String>>,
}

impl Imds {
    pub fn new(endpoint: &str) -> reqwest::Result<Self> {
        // The service is one hop away, so this is generous.
        let client = http::local_client(Duration::from_secs(5)).build()?;
        Ok(Self { endpoint: endpoint.trim_end_matches('/').into(), client, token: Mutex::default() })
    }

    /// Honours the same variables as the SDK.
    pub fn from_environment() -> reqwest::Result<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let ipv6 =
            variable("AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE").is_some_and(|mode| mode.eq_ignore_ascii_case("ipv6"));
        let usual = if ipv6 { "http://[fd00:ec2::254]" } else { "http://169.254.169.254" };
        Self::new(variable("AWS_EC2_METADATA_SERVICE_ENDPOINT").as_deref().unwrap_or(usual))
    }

    async fn token(&self) -> Outcome<String> {
        let mut token = self.token.lock().await;
        if let Some(token) = &*token {
            return Ok(token.clone());
        }
        let url = format!("{}/latest/api/token", self.endpoint);
        let request = self.client.put(&url).header("X-aws-ec2-metadata-token-ttl-seconds", "21600");
        match http::send("PUT", &url, request).await? {
            Reply { status: 200, body } if !body.is_empty() => {
                Ok(token.insert(String::from_utf8_lossy(&body).into()).clone())
            }
            reply => Err(refusal("PUT", &url, reply.status)),
        }
    }
}

fn refusal(call: &str, url: &str, status: u16) -> Fault {
    match status {
        403 => Fault::new(Kind::Denied, call, url, "status 403: the metadata service is switched off"),
        429 | 503 => Fault::new(Kind::Throttled, call, url, format!("status {status}: throttled")),
        _ => Fault::new(Kind::Server, call, url, format!("unexpected answer, with status {status}")),
    }
}

#[async_trait]
impl Metadata for Imds {
    async fn get(&self, path: &str) -> Outcome<Option<Vec<u8>>> {
        let url = format!("{}/latest/{path}", self.endpoint);
        let request = self.client.get(&url).header("X-aws-ec2-metadata-token", self.token().await?);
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

    async fn time(&self) -> Outcome<SystemTime> {
        // Even a refusal has a date, so no token is needed.
        let failed = |why: &dyn std::fmt::Display| Fault::local("reading the time", &self.endpoint, why);
        let reply =
            self.client.get(format!("{}/latest/", self.endpoint)).send().await.map_err(|error| failed(&error))?;
        let date = reply.headers().get("date").and_then(|date| date.to_str().ok()).unwrap_or_default();
        httpdate::parse_http_date(date).map_err(|error| failed(&error))
    }
}
