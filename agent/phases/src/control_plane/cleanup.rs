//! Deleting what terminated instances and removed members leave behind: Nodes, and addresses under the API's names.

use crate::network::dns::{records, zone};
use agent_clients::etcd::Roster;
use agent_clients::kube::{self, Listed, NodeList};
use agent_clients::store::Store;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::etcd_names::MAIN_ETCD;
use agent_model::finding::Finding;
use agent_model::plan::NodePlan;
use agent_ports::names::{InstanceId, Label, ZoneId};
use agent_ports::{ApiAccess, Ports, RecordChange, RecordSet, Request};
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet};
use std::{fmt, rc::Rc, sync::Arc, time::Duration};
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

pub struct Seen {
    nodes: Vec<Rc<Listed>>,
    /// The instances that are terminated, or that EC2 has not known for long.
    gone: BTreeSet<InstanceId>,
    sets: Vec<OwnedSet>,
    /// The members of etcd. `None` if the roster was not read, or if there is none.
    members: Option<BTreeSet<Label>>,
}

impl Seen {
    fn dead_nodes(&self) -> Vec<&Listed> {
        let is_gone = |node: &Listed| node.instance.as_ref().is_some_and(|id| self.gone.contains(id));
        self.nodes
            .iter()
            .map(Rc::as_ref)
            .filter(|node| !node.is_ready && is_gone(node))
            .collect()
    }

    /// A member's set outlives its instance, since it passes to the slot's next holder.
    fn is_left_over(&self, owned: &OwnedSet) -> bool {
        match (owned.owning_member(), &self.members) {
            (Some(member), Some(members)) => members.iter().all(|name| **name != *member),
            (Some(_), None) => false,
            (None, _) => owned.owning_instance().is_some_and(|id| self.gone.contains(&id)),
        }
    }
}

fn decide(seen: &Seen) -> Next<Change, ()> {
    let mut changes: Vec<_> = seen.dead_nodes().into_iter().cloned().map(Change::DeleteNode).collect();
    for owned in &seen.sets {
        if seen.is_left_over(owned) {
            changes.push(Change::DeleteSet(owned.zone.clone(), owned.set.clone()));
        }
    }
    if changes.is_empty() {
        return Next::Ready((), "nothing is left over".into());
    }
    Next::in_any_order(changes)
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
    type Seen = Seen;
    type Change = Change;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, input: &Input) -> Result<Seen, Finding> {
        let CleanupInput {
            node,
            admin,
            is_published,
        } = input;
        let nodes = if node.tends_nodes() {
            self.nodes.get(ports, admin, &node.instance.region).await?
        } else {
            Vec::new()
        };
        let sets = if *is_published {
            self.api_sets(ports, node).await
        } else {
            Ok(Vec::new())
        };
        let silent = nodes.iter().filter(|listed| !listed.is_ready);
        let silent_instances = silent.filter_map(|listed| listed.instance.clone());
        let owners = sets.iter().flatten().filter_map(OwnedSet::owning_instance);
        let gone = self.gone(ports, node, silent_instances.chain(owners).collect()).await?;
        let mut seen = Seen {
            nodes,
            gone,
            sets: Vec::new(),
            members: None,
        };
        // Trouble with Route 53 or the store must not keep a dead Node in the cluster.
        if !seen.dead_nodes().is_empty() {
            return Ok(seen);
        }
        seen.sets = sets?;
        // Read after the sets, so that a new member's is never taken for a removed one's.
        if seen.sets.iter().any(|owned| owned.owning_member().is_some()) {
            let stored = Roster::read(ports, &Store::of(node), MAIN_ETCD).await?;
            seen.members = stored.map(|stored| stored.roster.members.into_keys().collect());
        }
        Ok(seen)
    }

    fn decide(_: &Input, seen: &Seen) -> Next<Change, ()> {
        decide(seen)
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

#[cfg(test)]
mod tests {
    use super::*;

    const GONE: &str = "i-0000000000000dead";
    const RUNNING: &str = "i-00000000000000001";

    fn deletes(nodes: Vec<Listed>, sets: Vec<OwnedSet>, member: Option<&str>) -> bool {
        let seen = Seen {
            nodes: nodes.into_iter().map(Rc::new).collect(),
            gone: [GONE.parse().unwrap()].into(),
            sets,
            members: member.map(|name| [name.parse().unwrap()].into()),
        };
        !matches!(decide(&seen), Next::Ready(..))
    }

    #[test]
    fn a_node_is_deleted_only_if_it_is_not_ready_and_its_instance_is_gone() {
        let cases = [
            // (instance, is_ready, is_deleted)
            (Some(GONE), false, true),
            (Some(GONE), true, false),
            (Some(RUNNING), false, false),
            (None, false, false),
        ];
        for (instance, is_ready, is_deleted) in cases {
            let node = Listed {
                name: "node".into(),
                uid: "1".into(),
                created: String::new(),
                instance: instance.map(|id| id.parse().unwrap()),
                pod_cidrs: Vec::new(),
                is_ready,
                is_control_plane: false,
                kubelet: None,
                label_keys: Vec::new(),
            };
            assert_eq!(deletes(vec![node.clone()], Vec::new(), None), is_deleted, "{node:?}");
        }
    }

    #[test]
    fn an_address_is_deleted_only_if_its_owner_is_known_to_be_gone() {
        let cases = [
            // (owner, the roster's only member, is_deleted)
            (format!("instance/{GONE}"), None, true),
            (format!("instance/{GONE}"), Some("a"), true),
            (format!("instance/{RUNNING}"), Some("a"), false),
            ("member/a".into(), Some("a"), false),
            ("member/b".into(), Some("a"), true),
            ("member/b".into(), None, false),
            ("something/new".into(), Some("a"), false),
        ];
        for (owner, member, is_deleted) in cases {
            let set = RecordSet {
                name: "api.example.com".into(),
                kind: "A".into(),
                ttl: 60,
                values: vec!["192.0.2.1".into()],
                multivalue: Some(owner.clone()),
                routing: None,
            };
            let owned = OwnedSet {
                zone: "Z0LAB00000001".parse().unwrap(),
                set,
                owner: owner.clone(),
            };
            assert_eq!(
                deletes(Vec::new(), vec![owned], member),
                is_deleted,
                "{owner}, {member:?}"
            );
        }
    }
}
