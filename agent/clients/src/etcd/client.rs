//! Asking etcd, through the JSON gateway on its client port.

use agent_model::json::{items, text};
use agent_ports::fault::{Fault, Kind};
use agent_ports::{ApiAccess, PortResult, Ports, Request};
use base64::prelude::*;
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

    async fn call(&self, ports: &Ports, path: &str, request: Request<'_>) -> PortResult<Value> {
        let reply = ports.network.api(&self.0, path, request).await?;
        match serde_json::from_slice::<Value>(&reply.body) {
            Ok(body) if reply.status == 200 => Ok(body),
            body => {
                let message = format!(
                    "status {}: {}",
                    reply.status,
                    text(&body.unwrap_or_default()["message"])
                );
                Err(Fault::new(Kind::Server, path, &self.0.endpoint, message))
            }
        }
    }

    /// It goes through the log, so an answer also proves that there is a quorum.
    pub async fn members(&self, ports: &Ports) -> PortResult<Vec<Listed>> {
        let list = self
            .call(
                ports,
                "/v3/cluster/member/list",
                Request::Ask(&json!({ "linearizable": true })),
            )
            .await?;
        let listed = |member: &Value| Listed {
            id: text(&member["ID"]).into(),
            name: text(&member["name"]).into(),
            peer_url: text(&member["peerURLs"][0]).into(),
            is_learner: member["isLearner"] == true,
        };
        Ok(items(&list["members"]).map(listed).collect())
    }

    pub async fn is_leader(&self, ports: &Ports) -> PortResult<bool> {
        let status = self
            .call(ports, "/v3/maintenance/status", Request::Ask(&json!({})))
            .await?;
        Ok(status["leader"].is_string() && status["leader"] == status["header"]["member_id"])
    }

    pub async fn add_learner(&self, ports: &Ports, peer_url: &str) -> PortResult<()> {
        let member = json!({ "peerURLs": [peer_url], "isLearner": true });
        self.call(ports, "/v3/cluster/member/add", Request::Post(&member))
            .await
            .map(drop)
    }

    /// etcd refuses until the learner has caught up.
    pub async fn promote(&self, ports: &Ports, id: &str) -> PortResult<()> {
        self.call(ports, "/v3/cluster/member/promote", Request::Post(&json!({ "ID": id })))
            .await
            .map(drop)
    }

    /// Takes the right to restart, unless another member has it. It is never given back, and ends with its lease:
    /// nobody could tell from here when kubelet has ended the old process.
    pub async fn take_turn(&self, ports: &Ports, member: &str) -> PortResult<bool> {
        let lease = self
            .call(ports, "/v3/lease/grant", Request::Post(&json!({ "TTL": TURN_SECONDS })))
            .await?;
        let [key, value] = [TURN_KEY, member].map(|text| BASE64_STANDARD.encode(text));
        let if_free = json!({
            "compare": [{ "key": key, "target": "CREATE", "result": "EQUAL", "create_revision": 0 }],
            "success": [{ "request_put": { "key": key, "value": value, "lease": lease["ID"] } }],
        });
        Ok(self.call(ports, "/v3/kv/txn", Request::Post(&if_free)).await?["succeeded"] == true)
    }

    pub async fn remove(&self, ports: &Ports, id: &str) -> PortResult<()> {
        self.call(ports, "/v3/cluster/member/remove", Request::Post(&json!({ "ID": id })))
            .await
            .map(drop)
    }
}

/// Asks all at once, and takes the first that answers for a quorum. Otherwise gives each one's fault.
pub async fn first_with_quorum(ports: &Ports, clients: &[Client]) -> Result<(Client, Vec<Listed>), Vec<Fault>> {
    use futures_util::stream::{FuturesUnordered, StreamExt};
    let mut asked: FuturesUnordered<_> = clients
        .iter()
        .map(async |it| (it.clone(), it.members(ports).await))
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
