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
use agent_ports::fault::{Fault, Kind};
use agent_ports::names::{InstanceId, Label};
use agent_ports::{PortResult, Ports, Volume};
use serde::Serialize;
use std::{collections::BTreeMap, sync::Arc};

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
}

#[derive(Debug, Serialize)]
pub struct Row {
    pub etcd_cluster: String,
    pub member: String,
    /// `healthy`, `joining` or `unreachable`.
    pub state: &'static str,
    pub id: Option<String>,
    pub volume: String,
    pub holder: Option<String>,
    /// Why it did not answer for a quorum.
    pub error: Option<String>,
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
        let (keys, region) = (output(PkiPhase::default(), ports, &node).await?, &node.instance.region);
        let volumes = ports.ec2.volumes(region, &[marks::cluster_tag(&node.cluster)]).await?;
        let holder = |member: &Member| {
            volumes
                .iter()
                .find(|it| it.id == member.volume)?
                .holder()?
                .instance
                .parse::<InstanceId>()
                .ok()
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
                let address = instances
                    .iter()
                    .find(|it| Some(&it.id) == holder(entry).as_ref())?
                    .addresses
                    .first()?;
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
            let (mut healthy, mut faults, mut listed) = (BTreeMap::new(), BTreeMap::new(), None);
            for (member, answer) in futures_util::future::join_all(asked).await {
                match answer {
                    Ok((client, members)) => {
                        healthy.insert(member, client);
                        listed.get_or_insert(members);
                    }
                    Err(fault) => _ = faults.insert(member, fault),
                }
            }
            clusters.push(Cluster {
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
        let rows = self.clusters.iter().rev().flat_map(|cluster| {
            cluster.stored.roster.members.iter().map(move |(member, entry)| Row {
                etcd_cluster: cluster.name.to_string(),
                member: member.to_string(),
                state: match (entry.started, cluster.healthy.contains_key(member)) {
                    (false, _) => "joining",
                    (true, true) => "healthy",
                    (true, false) => "unreachable",
                },
                id: self
                    .listed(cluster, member)
                    .and_then(|it| it.id.parse::<u64>().ok())
                    .map(|id| format!("{id:x}")),
                volume: entry.volume.to_string(),
                holder: self
                    .volumes
                    .iter()
                    .find(|it| it.id == entry.volume)
                    .and_then(Volume::holder)
                    .map(|it| it.instance.clone()),
                error: cluster.error(member),
            })
        });
        rows.collect()
    }

    /// The volume that is tagged for the member, whether or not it is in the roster yet.
    fn tagged(&self, cluster: &Cluster, member: &Label) -> Result<&Volume, Finding> {
        let mut with_member = self.node.etcd_clusters().to_vec();
        with_member
            .iter_mut()
            .for_each(|cluster| cluster.founders = vec![member.clone()]);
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
        let mut others = cluster
            .stored
            .roster
            .members
            .iter()
            .filter(|(other, _)| *other != member);
        if let Some((other, entry)) =
            others.find(|(other, entry)| !entry.started || !cluster.healthy.contains_key(other))
        {
            let state = match cluster.error(other).filter(|_| entry.started) {
                Some(error) => format!("does not answer ({error})"),
                None => "is still joining".into(),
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
        match roster
            .write(ports, &Store::of(&self.node), &cluster.name, Some(&cluster.stored))
            .await?
        {
            true => Ok(()),
            false => Err(raced(Store::of(&self.node).address(&Roster::key(&cluster.name)))),
        }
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

    /// In each etcd cluster for which the member's tags have moved to another volume.
    pub async fn replace(&self, ports: &Ports, member: &Label) -> Done {
        let (mut changes, mut is_under_way) = (Vec::new(), false);
        for (cluster, entry) in self
            .clusters
            .iter()
            .filter_map(|it| Some((it, it.stored.roster.members.get(member)?)))
        {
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
        match (changes.is_empty(), is_under_way) {
            (false, _) => self.write_all(ports, member, changes).await,
            (true, true) => Ok(vec![format!("{member} is joining already")]),
            (true, false) => Err(self
                .unknown(member)
                .unwrap_or(format!(
                    "{member} still has its recorded volumes, and needs only an instance; \
                 if one is lost, move its tags to a new volume first"
                ))
                .into()),
        }
    }

    /// To `main`, and to each other etcd cluster for which it has a tagged volume.
    pub async fn add(&self, ports: &Ports, member: &Label) -> Done {
        let mut changes = Vec::new();
        for cluster in self
            .clusters
            .iter()
            .filter(|it| !it.stored.roster.members.contains_key(member))
        {
            let volume = match self.tagged(cluster, member) {
                Err(absent) if absent.code() == Code::SlotIncomplete && *cluster.name != *MAIN_ETCD => {
                    continue;
                }
                volume => volume?,
            };
            changes.push((cluster, self.joining(ports, cluster, member, volume).await?));
        }
        match changes.is_empty() {
            true => Ok(vec![format!("{member} is a member already")]),
            false => self.write_all(ports, member, changes).await,
        }
    }

    /// Its volumes are left as they are.
    pub async fn remove(&self, ports: &Ports, member: &Label) -> Done {
        let clusters: Vec<_> = self
            .clusters
            .iter()
            .filter(|it| it.stored.roster.members.contains_key(member))
            .collect();
        let mut ways = Vec::new();
        for cluster in &clusters {
            cluster.has_quorum()?;
            let votes = |(name, entry): &(&Label, &Member)| *name != member && (entry.started || !entry.joins);
            let staying = cluster.stored.roster.members.iter().filter(votes).count();
            let healthy: Vec<_> = cluster
                .healthy
                .iter()
                .filter(|(name, _)| *name != member)
                .map(|it| it.1)
                .collect();
            let too_few = || format!("without {member}, etcd cluster {} would have no quorum", cluster.name);
            ways.push(
                *healthy
                    .first()
                    .filter(|_| 2 * healthy.len() > staying)
                    .ok_or_else(too_few)?,
            );
        }
        let mut done = Vec::new();
        for (cluster, via) in clusters.into_iter().zip(ways) {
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
        self.unknown(member).map_or(Ok(done), |why| Err(why.into()))
    }

    fn unknown(&self, member: &Label) -> Option<String> {
        let members = || {
            self.clusters
                .iter()
                .flat_map(|cluster| cluster.stored.roster.members.keys())
        };
        let all = text::list(members().collect::<std::collections::BTreeSet<_>>());
        members()
            .all(|name| name != member)
            .then(|| format!("there is no member {member}; there are {all}"))
    }
}

impl Cluster {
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
        let (name, errors) = (&self.name, errors.collect::<Vec<_>>().join("; "));
        Err(match self.faults.values().any(|fault| fault.kind == Kind::Server) {
            true => format!(
                "etcd cluster {name} has no quorum, so its membership cannot change ({errors}); bring members back, \
                 or if their volumes are gone for good, run `agent cluster restore`"
            ),
            false => format!(
                "no member of etcd cluster {name} answers this node ({errors}); \
                 run `agent member list` on another member to see whether the fault is here"
            ),
        })
    }
}
