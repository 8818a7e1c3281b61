//! An API server that someone else runs, and the VPC's caching resolver.

use crate::cloud::Route53;
use crate::example;
use agent_core::ports::{Answer, Credential, Record, Reply};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;
use tokio::time::Instant;

#[derive(Clone, Debug, Default)]
pub struct KubeNode {
    pub pod_cidr: Option<String>,
    pub ready: bool,
    pub message: String,
    pub boot_id: String,
    pub taints: Vec<String>,
}

pub struct Cluster {
    pub version: String,
    pub token: String,
    pub approves_certificates: bool,
    pub accepts_certificates: bool,
    pub allocates_cidrs: bool,
    pub nodes: BTreeMap<String, KubeNode>,
    /// The pods of every node.
    pub pods: Vec<Value>,
    pub(crate) cidrs_given: u32,
}

impl Default for Cluster {
    fn default() -> Self {
        Self {
            version: "v1.34.3".into(),
            token: example::TOKEN.into(),
            approves_certificates: true,
            accepts_certificates: true,
            allocates_cidrs: true,
            nodes: BTreeMap::new(),
            pods: Vec::new(),
            cidrs_given: 0,
        }
    }
}

impl Cluster {
    pub fn get(&self, credential: &Credential, path: &str) -> Reply {
        let accepted = match credential {
            Credential::Anonymous => true,
            Credential::Token(token) => token.expose() == self.token,
            Credential::Certificate(_) => self.accepts_certificates,
        };
        let (status, body) = match (credential, path.strip_prefix("/api/v1/nodes/")) {
            _ if !accepted => (401, json!({ "message": "Unauthorized" })),
            _ if path == "/version" => (200, json!({ "gitVersion": self.version })),
            (Credential::Token(_), _) if path.contains("/certificatesigningrequests") => (200, json!({ "items": [] })),
            (Credential::Certificate(_), Some(name)) => match self.nodes.get(name) {
                Some(node) => (200, node.json()),
                None => (404, json!({ "reason": "NotFound" })),
            },
            (Credential::Certificate(_), None) if path.starts_with("/api/v1/pods?") => {
                (200, json!({ "items": self.pods }))
            }
            _ => (403, json!({ "message": "Forbidden" })),
        };
        Reply { status, body: body.to_string().into() }
    }
}

impl KubeNode {
    fn json(&self) -> Value {
        let ready =
            json!({ "type": "Ready", "status": if self.ready { "True" } else { "False" }, "message": self.message });
        let taints: Vec<_> = self.taints.iter().map(|key| json!({ "key": key })).collect();
        json!({
            "spec": { "podCIDRs": Vec::from_iter(&self.pod_cidr), "taints": taints },
            "status": { "conditions": [ready], "nodeInfo": { "bootID": self.boot_id } },
        })
    }
}

/// Route 53's default for how long a name is cached as missing.
pub const NEGATIVE_TTL: u32 = 900;
const PARENT: &str = "example.com";
const PARENT_SERVER: (&str, &str) = ("ns.example.com", "192.0.2.53");

#[derive(Default)]
pub struct Resolver {
    cache: BTreeMap<(String, String), (Answer, Instant)>,
}

impl Resolver {
    pub fn flush(&mut self) {
        self.cache.clear();
    }

    pub fn query(&mut self, route53: &mut Route53, server: Option<IpAddr>, name: &str, kind: &str) -> Answer {
        let records = |kind: &str, ttl, values: &[String]| {
            values
                .iter()
                .map(|value| Record { name: name.into(), kind: kind.into(), ttl, value: value.clone() })
                .collect()
        };
        if server.is_some() {
            let zone = route53.zones.values().find(|it| it.zone.name == name && !it.zone.private);
            return Answer {
                authority: records("NS", 300, zone.map_or(&[], |it| &it.delegated_to)),
                ..Answer::default()
            };
        }
        let key = (name.to_owned(), kind.to_owned());
        if self.cache.get(&key).is_none_or(|(_, ends)| *ends <= Instant::now()) {
            let found = match (name, kind) {
                (PARENT, "NS") => Some((300, vec![PARENT_SERVER.0.into()])),
                _ if (name, kind) == (PARENT_SERVER.0, "A") => Some((300, vec![PARENT_SERVER.1.into()])),
                _ => route53
                    .zone_for(name)
                    .and_then(|zone| zone.served(name, kind))
                    .map(|set| (set.ttl, set.values.clone())),
            };
            let answer = match &found {
                Some((ttl, values)) => Answer { records: records(kind, *ttl, values), ..Answer::default() },
                None => Answer { authority: records("SOA", NEGATIVE_TTL, &[String::new()]), ..Answer::default() },
            };
            let ttl = found.map_or(NEGATIVE_TTL, |(ttl, _)| ttl);
            self.cache.insert(key.clone(), (answer, Instant::now() + Duration::from_secs(ttl.into())));
        }
        let (mut answer, ends) = self.cache[&key].clone();
        answer
            .records
            .iter_mut()
            .chain(&mut answer.authority)
            .for_each(|it| it.ttl = (ends - Instant::now()).as_secs() as u32);
        answer
    }
}
