//! Asking etcd, through the JSON gateway on its client port.

use super::replies::{Lease, MemberList, Refusal, Transaction};
use crate::go_json;
use agent_ports::fault::{Fault, Kind};
use agent_ports::{ApiAccess, PortResult, Ports, Request};
use base64::prelude::*;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use std::net::{IpAddr, SocketAddr};

const TURN_KEY: &str = "/bootstrap-agent/restarting";
/// kubelet finds a new manifest within 20 seconds, and gives the old pod 30 to end.
const TURN_SECONDS: u32 = 120;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Client(pub ApiAccess);

/// A member as etcd itself lists it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    pub id: String,
    /// Empty until it has started once.
    pub name: String,
    pub peer_url: String,
    pub is_learner: bool,
}

impl Client {
    /// The same credentials, for another member.
    pub fn at(&self, address: IpAddr, port: u16) -> Self {
        Self(ApiAccess {
            endpoint: format!("https://{}", SocketAddr::new(address, port)),
            ..self.0.clone()
        })
    }

    pub(super) async fn call<T: DeserializeOwned + Default>(
        &self,
        ports: &Ports,
        path: &str,
        request: Request<'_>,
    ) -> PortResult<T> {
        let fault = |message: String| Fault::new(Kind::Server, path, &self.0.endpoint, message);
        let reply = ports.network.api(&self.0, path, request).await?;
        match serde_json::from_slice::<Value>(&reply.body) {
            Ok(body) if reply.status == 200 => {
                go_json::decode(body).map_err(|error| fault(format!("the reply cannot be read: {error}")))
            }
            body => {
                let refusal: Refusal = go_json::decode(body.unwrap_or_default()).unwrap_or_default();
                Err(fault(format!("status {}: {}", reply.status, refusal.message)))
            }
        }
    }

    /// Asks for a change whose reply says nothing that we need.
    pub(super) async fn change(&self, ports: &Ports, path: &str, body: &Value) -> PortResult<()> {
        self.call::<IgnoredAny>(ports, path, Request::Post(body)).await?;
        Ok(())
    }

    /// It goes through the log, so an answer also proves that there is a quorum.
    pub async fn members(&self, ports: &Ports) -> PortResult<Vec<Listed>> {
        let question = json!({ "linearizable": true });
        let list: MemberList = self
            .call(ports, "/v3/cluster/member/list", Request::Ask(&question))
            .await?;
        let members = list.members.into_iter().map(|member| Listed {
            id: member.id,
            name: member.name,
            peer_url: member.peer_urls.into_iter().next().unwrap_or_default(),
            is_learner: member.is_learner,
        });
        Ok(members.collect())
    }

    pub async fn add_learner(&self, ports: &Ports, peer_url: &str) -> PortResult<()> {
        let member = json!({ "peerURLs": [peer_url], "isLearner": true });
        self.change(ports, "/v3/cluster/member/add", &member).await
    }

    /// etcd refuses until the learner has caught up.
    pub async fn promote(&self, ports: &Ports, id: &str) -> PortResult<()> {
        self.change(ports, "/v3/cluster/member/promote", &json!({ "ID": id }))
            .await
    }

    /// Takes the right to restart, unless another member has it. It is never given back, and ends with its lease:
    /// nobody could tell from here when kubelet has ended the old process.
    pub async fn take_turn(&self, ports: &Ports, member: &str) -> PortResult<bool> {
        let lease: Lease = self
            .call(ports, "/v3/lease/grant", Request::Post(&json!({ "TTL": TURN_SECONDS })))
            .await?;
        let key = BASE64_STANDARD.encode(TURN_KEY);
        let value = BASE64_STANDARD.encode(member);
        let if_free = json!({
            "compare": [{ "key": key, "target": "CREATE", "result": "EQUAL", "create_revision": 0 }],
            "success": [{ "request_put": { "key": key, "value": value, "lease": lease.id } }],
        });
        let transaction: Transaction = self.call(ports, "/v3/kv/txn", Request::Post(&if_free)).await?;
        Ok(transaction.succeeded)
    }

    pub async fn holder_of_turn(&self, ports: &Ports) -> PortResult<Option<String>> {
        self.get(ports, TURN_KEY).await
    }

    pub async fn remove(&self, ports: &Ports, id: &str) -> PortResult<()> {
        self.change(ports, "/v3/cluster/member/remove", &json!({ "ID": id }))
            .await
    }
}

/// Asks all at once, and takes the first that answers for a quorum. Otherwise gives each one's fault.
pub async fn first_with_quorum(ports: &Ports, clients: &[Client]) -> Result<(Client, Vec<Listed>), Vec<Fault>> {
    use futures_util::stream::{FuturesUnordered, StreamExt};
    let mut asked: FuturesUnordered<_> = clients
        .iter()
        .map(async |client| (client.clone(), client.members(ports).await))
        .collect();
    let mut faults = Vec::new();
    while let Some((client, answer)) = asked.next().await {
        match answer {
            Ok(members) => return Ok((client, members)),
            Err(fault) => faults.push(fault),
        }
    }
    Err(faults)
}
