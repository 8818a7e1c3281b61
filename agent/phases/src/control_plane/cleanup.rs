//! Deleting what terminated instances and removed members leave behind: Nodes, and addresses under the API's names.

use crate::network::dns::{records, zone};
use agent_clients::etcd::Roster;
use agent_clients::kube::{self, Listed, NodeList};
use agent_clients::store::Store;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::etcd_names::MAIN_ETCD;
use agent_model::finding::Finding;
use agent_model::plan::NodePlan;
use agent_ports::names::{InstanceId, ZoneId};
use agent_ports::{ApiAccess, Ports, RecordChange, RecordSet, Request};
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet};
use std::{fmt, sync::Arc, time::Duration};
use tokio::time::Instant;

/// EC2 knows neither a very new instance nor one that ended long ago. Only the second lasts.
const UNKNOWN_MEANS_GONE: Duration = Duration::from_secs(600);
/// Route 53's allowance is the account's.
const LIST_NAMES_EVERY: Duration = Duration::from_secs(300);

pub struct CleanupPhase {
    nodes: NodeList,
    unknown_since: BTreeMap<InstanceId, Instant>,
    listed: Option<(Vec<OwnedSet>, Instant)>,
}

/// One of the API's sets, with its owner.
type OwnedSet = (ZoneId, RecordSet, String);

#[derive(Clone)]
pub enum Change {
    DeleteNode(Listed),
    DeleteSet(ZoneId, RecordSet),
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DeleteNode(node) => write!(f, "delete the Node {}, whose instance is terminated", node.name),
            Self::DeleteSet(_, set) => write!(f, "take {} out of {}", agent_model::text::list(&set.values), set.name),
        }
    }
}

/// With whether this node is in the API's names. Until then a dead address may be their last, and resolvers would cache
/// a name without one as missing.
type Input = (Arc<NodePlan>, ApiAccess, bool);

impl CleanupPhase {
    pub fn new(nodes: &NodeList) -> Self {
        Self {
            nodes: nodes.clone(),
            unknown_since: BTreeMap::new(),
            listed: None,
        }
    }

    async fn api_sets(&mut self, ports: &Ports, node: &NodePlan) -> Result<Vec<OwnedSet>, Finding> {
        let Some(dns) = &node.network.dns else {
            return Ok(Vec::new());
        };
        if let Some((sets, _)) = self.listed.as_ref().filter(|(_, at)| at.elapsed() < LIST_NAMES_EVERY) {
            return Ok(sets.clone());
        }
        let (zone, mut sets) = (zone::find(ports, &node.instance.region, &dns.zone).await?, Vec::new());
        for record in &dns.api_records {
            for set in ports
                .route53
                .records(&node.instance.region, &zone, &record.name)
                .await?
            {
                let owner = records::owner_of_set(&node.cluster, &set).map(String::from);
                sets.extend(owner.map(|owner| (zone.clone(), set, owner)));
            }
        }
        Ok(self.listed.insert((sets, Instant::now())).0.clone())
    }

    async fn gone(
        &mut self,
        ports: &Ports,
        node: &NodePlan,
        asked: BTreeSet<InstanceId>,
    ) -> Result<BTreeSet<InstanceId>, Finding> {
        let ids = Vec::from_iter(asked);
        let known = if ids.is_empty() {
            Vec::new()
        } else {
            ports.ec2.instances(&node.instance.region, &ids).await?
        };
        let unknown = ids.into_iter().filter(|id| known.iter().all(|it| it.id != *id));
        let since = |id: InstanceId| {
            (
                id.clone(),
                self.unknown_since.get(&id).copied().unwrap_or_else(Instant::now),
            )
        };
        self.unknown_since = unknown.map(since).collect();
        let forgotten = self
            .unknown_since
            .iter()
            .filter(|(_, since)| since.elapsed() > UNKNOWN_MEANS_GONE)
            .map(|it| it.0);
        Ok(known
            .iter()
            .filter(|it| it.is_gone())
            .map(|it| &it.id)
            .chain(forgotten)
            .cloned()
            .collect())
    }
}

impl NodePhase for CleanupPhase {
    type Reads = (ApiAccess, Option<()>);

    fn is_needed(node: &NodePlan) -> bool {
        node.runs_kubeadm()
    }

    fn input(node: Arc<NodePlan>, (admin, api_dns): Self::Reads) -> Option<Self::In> {
        Some((node, admin, api_dns.is_some()))
    }
}

impl Phase for CleanupPhase {
    const INFO: Info = Info::new("cleanup", Pace::SCARCE).in_background();
    type In = Input;
    type Seen = Vec<Change>;
    type Change = Change;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, (node, admin, is_published): &Input) -> Result<Vec<Change>, Finding> {
        let mut silent = if node.tends_nodes() {
            self.nodes.get(ports, admin, &node.instance.region).await?
        } else {
            Vec::new()
        };
        silent.retain(|listed| !listed.is_ready);
        let sets = if *is_published {
            self.api_sets(ports, node).await
        } else {
            Ok(Vec::new())
        };
        let instance_of = |owner: &str| owner.strip_prefix("instance/")?.parse::<InstanceId>().ok();
        let owners = sets.iter().flatten().filter_map(|(_, _, owner)| instance_of(owner));
        let gone = self
            .gone(
                ports,
                node,
                silent
                    .iter()
                    .filter_map(|it| it.instance.clone())
                    .chain(owners)
                    .collect(),
            )
            .await?;
        silent.retain(|listed| listed.instance.as_ref().is_some_and(|id| gone.contains(id)));
        if !silent.is_empty() {
            return Ok(silent.into_iter().map(Change::DeleteNode).collect());
        }
        let mut sets = sets?;
        // Read after the sets, so that a new member's is never taken for a removed one's.
        let roster = match sets.iter().any(|(_, _, owner)| owner.starts_with("member/")) {
            true => Roster::read(ports, &Store::of(node), MAIN_ETCD)
                .await?
                .map(|stored| stored.roster),
            false => None,
        };
        sets.retain(|(_, _, owner)| match (owner.strip_prefix("member/"), &roster) {
            (Some(member), Some(roster)) => roster.members.keys().all(|name| **name != *member),
            _ => instance_of(owner).is_some_and(|id| gone.contains(&id)),
        });
        Ok(sets
            .into_iter()
            .map(|(zone, set, _)| Change::DeleteSet(zone, set))
            .collect())
    }

    fn decide(_: &Input, owed: &Vec<Change>) -> Next<Change, ()> {
        if owed.is_empty() {
            Next::Ready((), "nothing is left over".into())
        } else {
            Next::in_any_order(owed.clone())
        }
    }

    async fn apply(&mut self, ports: &Ports, (node, admin, _): &Input, change: &Change) -> Result<(), Finding> {
        match change {
            Change::DeleteNode(Listed { name, uid, .. }) => {
                // A new instance may have taken the name since.
                let only = json!({ "apiVersion": "v1", "kind": "DeleteOptions", "preconditions": { "uid": uid } });
                kube::change(ports, admin, &format!("/api/v1/nodes/{name}"), Request::Delete(&only)).await?;
                self.nodes.forget(uid).await;
                Ok(())
            }
            Change::DeleteSet(zone, set) => {
                self.listed = None;
                Ok(ports
                    .route53
                    .change(&node.instance.region, zone, &[RecordChange::Delete(set.clone())])
                    .await
                    .map(drop)?)
            }
        }
    }
}
