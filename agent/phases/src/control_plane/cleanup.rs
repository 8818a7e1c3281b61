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

/// A record set under one of the API's names.
#[derive(Clone)]
struct OwnedSet {
    zone: ZoneId,
    set: RecordSet,
    owner: String,
}

impl OwnedSet {
    fn owning_instance(&self) -> Option<InstanceId> {
        self.owner.strip_prefix("instance/")?.parse().ok()
    }

    fn owning_member(&self) -> Option<&str> {
        self.owner.strip_prefix("member/")
    }
}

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

#[derive(PartialEq)]
pub struct CleanupInput {
    node: Arc<NodePlan>,
    admin: ApiAccess,
    /// Whether this node is in the API's names. Until it is, a dead address may be their last, and resolvers would
    /// cache a name without one as missing.
    is_published: bool,
}

type Input = CleanupInput;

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
        let region = &node.instance.region;
        let zone = zone::find(ports, region, &dns.zone).await?;
        let mut sets = Vec::new();
        for record in &dns.api_records {
            for set in ports.route53.records(region, &zone, &record.name).await? {
                if let Some(owner) = records::owner_of_set(&node.cluster, &set).map(String::from) {
                    sets.push(OwnedSet {
                        zone: zone.clone(),
                        set,
                        owner,
                    });
                }
            }
        }
        self.listed = Some((sets.clone(), Instant::now()));
        Ok(sets)
    }

    /// Those of the instances that are terminated, or that EC2 has not known for long.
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
        let terminated = known.iter().filter(|instance| instance.is_gone());
        let mut gone: BTreeSet<_> = terminated.map(|instance| instance.id.clone()).collect();
        let mut unknown_since = BTreeMap::new();
        for id in ids {
            if known.iter().any(|instance| instance.id == id) {
                continue;
            }
            let since = self.unknown_since.get(&id).copied().unwrap_or_else(Instant::now);
            if since.elapsed() > UNKNOWN_MEANS_GONE {
                gone.insert(id.clone());
            }
            unknown_since.insert(id, since);
        }
        self.unknown_since = unknown_since;
        Ok(gone)
    }
}

impl NodePhase for CleanupPhase {
    type Reads = (ApiAccess, Option<()>);

    fn is_needed(node: &NodePlan) -> bool {
        node.runs_kubeadm()
    }

    fn input(node: Arc<NodePlan>, (admin, api_dns): Self::Reads) -> Option<Self::In> {
        Some(CleanupInput {
            node,
            admin,
            is_published: api_dns.is_some(),
        })
    }
}

impl Phase for CleanupPhase {
    const INFO: Info = Info::new("cleanup", Pace::SCARCE).in_background();
    type In = Input;
    type Seen = Vec<Change>;
    type Change = Change;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, input: &Input) -> Result<Vec<Change>, Finding> {
        let CleanupInput {
            node,
            admin,
            is_published,
        } = input;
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
        let silent_instances = silent.iter().filter_map(|listed| listed.instance.clone());
        let owners = sets.iter().flatten().filter_map(OwnedSet::owning_instance);
        let gone = self.gone(ports, node, silent_instances.chain(owners).collect()).await?;
        silent.retain(|listed| listed.instance.as_ref().is_some_and(|id| gone.contains(id)));
        if !silent.is_empty() {
            return Ok(silent.into_iter().map(Change::DeleteNode).collect());
        }
        let mut sets = sets?;
        // Read after the sets, so that a new member's is never taken for a removed one's.
        let roster = if sets.iter().any(|owned| owned.owning_member().is_some()) {
            let stored = Roster::read(ports, &Store::of(node), MAIN_ETCD).await?;
            stored.map(|stored| stored.roster)
        } else {
            None
        };
        sets.retain(|owned| match (owned.owning_member(), &roster) {
            (Some(member), Some(roster)) => roster.members.keys().all(|name| **name != *member),
            _ => owned.owning_instance().is_some_and(|id| gone.contains(&id)),
        });
        let deletions = sets.into_iter().map(|owned| Change::DeleteSet(owned.zone, owned.set));
        Ok(deletions.collect())
    }

    fn decide(_: &Input, owed: &Vec<Change>) -> Next<Change, ()> {
        if owed.is_empty() {
            Next::Ready((), "nothing is left over".into())
        } else {
            Next::in_any_order(owed.clone())
        }
    }

    async fn apply(&mut self, ports: &Ports, input: &Input, change: &Change) -> Result<(), Finding> {
        let CleanupInput { node, admin, .. } = input;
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
                let deletion = [RecordChange::Delete(set.clone())];
                ports.route53.change(&node.instance.region, zone, &deletion).await?;
                Ok(())
            }
        }
    }
}
