//! `agent member`: changing etcd's membership, one member at a time, from any member.
//!
//! Adding and replacing only check and write the roster. The new member's own agent then joins as a learner,
//! and so carries on after any fault.

use super::{Done, Refusal, output, raced};
use crate::startup::config::ConfigPhase;
use crate::startup::handle::Handle;
use crate::startup::identity::IdentityPhase;
use agent_clients::etcd::client::{Client, Listed};
use agent_clients::etcd::{self, Member, Roster, Rosters, Stored};
use agent_clients::store::Store;
use agent_model::etcd_names::MAIN_ETCD;
use agent_model::finding::{Code, Finding};
use agent_model::plan::NodePlan;
use agent_model::render::etcd::peer_url;
use agent_model::{marks, text};
use agent_phases::control_plane::pki::PkiPhase;
use agent_phases::etcd::founding::{tagged, trace_of_use};
use agent_phases::shared::keys::Keys;
use agent_ports::fault::{Fault, Kind};
use agent_ports::names::{InstanceId, Label, Version};
use agent_ports::{PortResult, Ports, Volume};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// A busy machine can be late with one handshake, which says nothing about the member.
const TRIES: usize = 3;

/// Every etcd cluster, as the store, EC2 and etcd itself have it now.
pub struct Membership {
    node: Arc<NodePlan>,
    volumes: Vec<Volume>,
    /// `main` last, since a member of `main` is a slot, which must be whole when it appears.
    clusters: Vec<Cluster>,
}

struct Cluster {
    name: Label,
    stored: Stored,
    /// The members that answer for a quorum.
    healthy: BTreeMap<Label, Client>,
    /// Why each of the others does not.
    faults: BTreeMap<Label, Fault>,
    listed: Vec<Listed>,
    versions: BTreeMap<Label, Version>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MemberState {
    Healthy,
    Joining,
    Unreachable,
}

impl std::fmt::Display for MemberState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Healthy => "healthy",
            Self::Joining => "joining",
            Self::Unreachable => "unreachable",
        })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Row {
    pub etcd_cluster: String,
    pub member: String,
    pub state: MemberState,
    pub id: Option<String>,
    pub volume: String,
    pub holder: Option<String>,
    /// Why it did not answer for a quorum.
    pub error: Option<String>,
    /// etcd's, as it says itself.
    pub version: Option<Version>,
}

impl Row {
    pub fn is_healthy(&self) -> bool {
        self.state == MemberState::Healthy
    }
}

async fn ask(ports: &Ports, client: &Client) -> PortResult<Vec<Listed>> {
    for _ in 1..TRIES {
        match client.members(ports).await {
            Err(Fault {
                kind: Kind::Unreachable { .. },
                ..
            }) => {}
            answer => return answer,
        }
    }
    client.members(ports).await
}

impl Membership {
    pub async fn read(ports: &Ports, boot_config: &str) -> Result<Self, Refusal> {
        let handle = Handle::default();
        let identity = output(IdentityPhase::new(boot_config, &handle), ports, &()).await?;
        let node = output(ConfigPhase::new(&handle), ports, &identity).await?;
        if !node.is_member() {
            return Err(String::from("this node runs no etcd; run this on one that does").into());
        }
        let keys = output(PkiPhase::default(), ports, &node).await?;
        Self::of(ports, node, &keys).await
    }

    pub(crate) async fn of(ports: &Ports, node: Arc<NodePlan>, keys: &Keys) -> Result<Self, Refusal> {
        let region = &node.instance.region;
        let volumes = ports.ec2.volumes(region, &[marks::cluster_tag(&node.cluster)]).await?;
        let holder = |member: &Member| {
            let volume = volumes.iter().find(|volume| volume.id == member.volume)?;
            volume.holder()?.instance.parse::<InstanceId>().ok()
        };
        let mut clusters = Vec::new();
        for name in node.etcd_clusters().iter().rev().map(|cluster| &cluster.name) {
            let unfounded = || format!("etcd cluster {name} is not founded yet; until it is, edit `members` instead");
            let stored = Roster::read(ports, &Store::of(&node), name)
                .await?
                .ok_or_else(unfounded)?;
            let holders: Vec<_> = stored.roster.members.values().filter_map(holder).collect();
            let instances = ports.ec2.instances(region, &holders).await?;
            let client = |entry: &Member| {
                let holder = holder(entry)?;
                let instance = instances.iter().find(|instance| instance.id == holder)?;
                let address = instance.addresses.first()?;
                Some(keys.etcd.get(name)?.1.at(*address, stored.roster.port))
            };
            let asked = stored.roster.members.iter().map(async |(member, entry)| {
                let answer = match client(entry) {
                    Some(client) => ask(ports, &client).await.map(|listed| (client, listed)),
                    None => Err(Fault::local(
                        "ask",
                        member,
                        format!("no instance holds {}", entry.volume),
                    )),
                };
                (member.clone(), answer)
            });
            let mut healthy = BTreeMap::new();
            let mut faults = BTreeMap::new();
            let mut listed = None;
            for (member, answer) in futures_util::future::join_all(asked).await {
                match answer {
                    Ok((client, members)) => {
                        healthy.insert(member, client);
                        listed.get_or_insert(members);
                    }
                    Err(fault) => {
                        faults.insert(member, fault);
                    }
                }
            }
            let mut versions = BTreeMap::new();
            for (member, client) in &healthy {
                let version = client.database(ports).await.ok().and_then(|database| database.version);
                versions.extend(version.map(|version| (member.clone(), version)));
            }
            clusters.push(Cluster {
                versions,
                name: name.clone(),
                stored,
                healthy,
                faults,
                listed: listed.unwrap_or_default(),
            });
        }
        Ok(Self {
            node,
            volumes,
            clusters,
        })
    }

    fn listed<'a>(&self, cluster: &'a Cluster, member: &Label) -> Option<&'a Listed> {
        let url = peer_url(&self.node.cluster, &cluster.name, member, cluster.stored.roster.port);
        cluster.listed.iter().find(|listed| listed.peer_url == url)
    }

    pub fn rows(&self) -> Vec<Row> {
        let mut rows = Vec::new();
        for cluster in self.clusters.iter().rev() {
            for (member, entry) in &cluster.stored.roster.members {
                rows.push(self.row(cluster, member, entry));
            }
        }
        rows
    }

    fn row(&self, cluster: &Cluster, member: &Label, entry: &Member) -> Row {
        let state = if !entry.started {
            MemberState::Joining
        } else if cluster.healthy.contains_key(member) {
            MemberState::Healthy
        } else {
            MemberState::Unreachable
        };
        let id = self
            .listed(cluster, member)
            .and_then(|listed| listed.id.parse::<u64>().ok());
        let volume = self.volumes.iter().find(|volume| volume.id == entry.volume);
        let attachment = volume.and_then(Volume::holder);
        Row {
            etcd_cluster: cluster.name.to_string(),
            member: member.to_string(),
            state,
            version: cluster.versions.get(member).copied(),
            id: id.map(|id| format!("{id:x}")),
            volume: entry.volume.to_string(),
            holder: attachment.map(|attachment| attachment.instance.clone()),
            error: cluster.error(member),
        }
    }

    /// The volume that is tagged for the member, whether or not it is in the roster yet.
    fn tagged(&self, cluster: &Cluster, member: &Label) -> Result<&Volume, Finding> {
        let mut with_member = self.node.etcd_clusters().to_vec();
        for cluster in &mut with_member {
            cluster.founders = vec![member.clone()];
        }
        let spec = etcd::slots(&self.node.cluster, &with_member, &Rosters::new());
        let spec = spec.map_err(|why| Finding::new(Code::ConfigInvalid, why))?;
        tagged(&self.volumes, &spec, &cluster.name, member)
    }

    /// The roster with the member as a learner on a new volume.
    async fn joining(
        &self,
        ports: &Ports,
        cluster: &Cluster,
        member: &Label,
        volume: &Volume,
    ) -> Result<Roster, Refusal> {
        cluster.has_quorum()?;
        // etcd takes no learner while a member is down, and only one at a time.
        let members = &cluster.stored.roster.members;
        let mut others = members.iter().filter(|(other, _)| *other != member);
        if let Some((other, entry)) =
            others.find(|(other, entry)| !entry.started || !cluster.healthy.contains_key(other))
        {
            let state = match cluster.error(other) {
                Some(error) if entry.started => format!("does not answer ({error})"),
                Some(_) | None => "is still joining".into(),
            };
            return Err(format!(
                "{other} of etcd cluster {} {state}; wait for it, or remove it first",
                cluster.name
            )
            .into());
        }
        if let Some(trace) = trace_of_use(ports, &Store::of(&self.node), volume).await? {
            return Err(format!("a member joins on a new volume, and {} {trace}", volume.id).into());
        }
        let mut roster = cluster.stored.roster.clone();
        let replaces = self.listed(cluster, member).map(|listed| listed.id.clone());
        roster.members.insert(
            member.clone(),
            Member {
                volume: volume.id.clone(),
                started: false,
                joins: true,
                replaces,
            },
        );
        Ok(roster)
    }

    async fn write(&self, ports: &Ports, cluster: &Cluster, roster: &Roster) -> Result<(), Refusal> {
        let store = Store::of(&self.node);
        if !roster
            .write(ports, &store, &cluster.name, Some(&cluster.stored))
            .await?
        {
            return Err(raced(store.address(&Roster::key(&cluster.name))));
        }
        Ok(())
    }

    async fn write_all(&self, ports: &Ports, member: &Label, changes: Vec<(&Cluster, Roster)>) -> Done {
        let mut done = Vec::new();
        for (cluster, roster) in changes {
            self.write(ports, cluster, &roster).await?;
            let volume = text::list(roster.members.get(member).map(|entry| &entry.volume));
            done.push(format!(
                "{member} joins etcd cluster {} on {volume}, once an instance holds that",
                cluster.name
            ));
        }
        Ok(done)
    }

    /// Replaces the member in each etcd cluster for which its tags have moved to another volume.
    pub async fn replace(&self, ports: &Ports, member: &Label) -> Done {
        let mut changes = Vec::new();
        let mut is_under_way = false;
        for cluster in &self.clusters {
            let Some(entry) = cluster.stored.roster.members.get(member) else {
                continue;
            };
            let volume = self.tagged(cluster, member)?;
            is_under_way |= entry.joins && !entry.started;
            if volume.id != entry.volume {
                if cluster.healthy.contains_key(member) {
                    return Err(
                        format!("{member} is running on {}; terminate its instance first", entry.volume).into(),
                    );
                }
                changes.push((cluster, self.joining(ports, cluster, member, volume).await?));
            }
        }
        if !changes.is_empty() {
            return self.write_all(ports, member, changes).await;
        }
        if is_under_way {
            return Ok(vec![format!("{member} is joining already")]);
        }
        self.require_known(member)?;
        Err(format!(
            "{member} still has its recorded volumes, and needs only an instance; \
             if one is lost, run `agent cluster member replace {member} --new-volume`"
        )
        .into())
    }

    /// Adds the member to `main`, and to each other etcd cluster for which it has a tagged volume.
    pub async fn add(&self, ports: &Ports, member: &Label) -> Done {
        let mut changes = Vec::new();
        for cluster in self.clusters.iter().filter(|cluster| !cluster.has(member)) {
            let volume = match self.tagged(cluster, member) {
                Err(absent) if absent.code() == Code::SlotIncomplete && *cluster.name != *MAIN_ETCD => {
                    continue;
                }
                volume => volume?,
            };
            changes.push((cluster, self.joining(ports, cluster, member, volume).await?));
        }
        if changes.is_empty() {
            return Ok(vec![format!("{member} is a member already")]);
        }
        self.write_all(ports, member, changes).await
    }

    /// Removes the member from every etcd cluster. Its volumes are left as they are.
    pub async fn remove(&self, ports: &Ports, member: &Label) -> Done {
        // Every cluster is checked before any is changed.
        let mut removals = Vec::new();
        for cluster in self.clusters.iter().filter(|cluster| cluster.has(member)) {
            cluster.has_quorum()?;
            removals.push((cluster, cluster.client_for_removing(member)?));
        }
        let mut done = Vec::new();
        for (cluster, via) in removals {
            // etcd first: while the roster has the member, running this again finishes the job.
            if let Some(listed) = self.listed(cluster, member) {
                via.remove(ports, &listed.id)
                    .await
                    .map_err(|fault| format!("etcd refuses: {}", fault.cause()))?;
            }
            let mut roster = cluster.stored.roster.clone();
            roster.members.remove(member);
            self.write(ports, cluster, &roster).await?;
            done.push(format!("removed {member} from etcd cluster {}", cluster.name));
        }
        self.require_known(member)?;
        Ok(done)
    }

    fn require_known(&self, member: &Label) -> Result<(), String> {
        let rosters = self.clusters.iter().map(|cluster| &cluster.stored.roster);
        let all: BTreeSet<&Label> = rosters.flat_map(|roster| roster.members.keys()).collect();
        if all.contains(&member) {
            return Ok(());
        }
        Err(format!("there is no member {member}; there are {}", text::list(all)))
    }
}

impl Cluster {
    fn has(&self, member: &Label) -> bool {
        self.stored.roster.members.contains_key(member)
    }

    /// The client of another healthy member, provided that the healthy ones are a quorum of the voters who stay.
    fn client_for_removing(&self, member: &Label) -> Result<&Client, String> {
        let stays_and_votes = |(name, entry): &(&Label, &Member)| *name != member && (entry.started || !entry.joins);
        let voters = self.stored.roster.members.iter().filter(stays_and_votes).count();
        let others = self.healthy.iter().filter(|(name, _)| *name != member);
        let healthy: Vec<&Client> = others.map(|(_, client)| client).collect();
        match healthy.first() {
            Some(client) if 2 * healthy.len() > voters => Ok(client),
            Some(_) | None => Err(format!(
                "without {member}, etcd cluster {} would have no quorum",
                self.name
            )),
        }
    }

    fn error(&self, member: &Label) -> Option<String> {
        self.faults.get(member).map(|fault| match fault.kind {
            Kind::Unreachable { .. } => format!("{}: {}", fault.target, fault.cause()),
            _ => fault.cause(),
        })
    }

    /// Silence may be this node's own fault, so only a member's word is taken to mean that the quorum is lost.
    fn has_quorum(&self) -> Result<(), String> {
        if !self.healthy.is_empty() {
            return Ok(());
        }
        let errors = self
            .faults
            .keys()
            .filter_map(|member| Some(format!("{member}: {}", self.error(member)?)));
        let errors = errors.collect::<Vec<_>>().join("; ");
        let name = &self.name;
        if self.faults.values().any(|fault| fault.kind == Kind::Server) {
            return Err(format!(
                "etcd cluster {name} has no quorum, so its membership cannot change ({errors}); bring members back, \
                 or if their volumes are gone for good, run `agent cluster restore`"
            ));
        }
        Err(format!(
            "no member of etcd cluster {name} answers this node ({errors}); \
             run `agent member list` on another member to see whether the fault is here"
        ))
    }
}
