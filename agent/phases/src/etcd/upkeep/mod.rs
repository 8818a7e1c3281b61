//! Keeping etcd's database within its quota. Each agent tends only the members on its own node.

mod decide;

use super::etcd::{Serving, reach};
use agent_clients::etcd::client::Client;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::etcd_names;
use agent_model::finding::{Code, Finding};
use agent_model::plan::NodePlan;
use agent_model::render::etcd::MemberSpec;
use agent_model::text;
use agent_ports::names::Label;
use agent_ports::{PortResult, Ports, paths};
use decide::{Cluster, Member, Step};
use std::collections::BTreeMap;
use std::{fmt, sync::Arc, time::Duration};

/// A key in etcd, with the time at which values were replaced that must not stay in the file, and so in its backups.
/// Below it, each member's name has the last such time for which it has been defragmented.
pub const SCRUB: &str = "/bootstrap-agent/scrub";
/// The API server keeps between five and ten minutes of history.
const COMPACTED_WITHIN: Duration = Duration::from_secs(15 * 60);
const USUAL_QUOTA: u64 = 2 << 30;

#[derive(Default)]
pub struct UpkeepPhase {
    /// By etcd cluster, the revision up to which this agent has compacted it.
    compacted: BTreeMap<Label, u64>,
    is_alarmed: bool,
}

#[derive(Clone)]
pub struct Seen {
    spec: MemberSpec,
    client: Client,
    cluster: Cluster,
    /// The time in [`SCRUB`], once the history from then is gone and unless etcd refuses writes.
    due_scrub: Option<String>,
}

pub enum Change {
    Compact(Seen),
    Defragment(Seen),
    ClearAlarm(Seen),
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Compact(seen) => write!(f, "drop the history of etcd cluster {}", seen.spec.etcd.name),
            Self::Defragment(seen) => write!(f, "defragment {}", seen.spec.host_name()),
            Self::ClearAlarm(seen) => write!(f, "clear the alarm NOSPACE of {}", seen.spec.host_name()),
        }
    }
}

type Input = (Arc<NodePlan>, Serving);

async fn member(ports: &Ports, client: &Client, name: &Label, scrub: Option<&String>) -> PortResult<Member> {
    // This read needs the member's database, and so fails while that is being defragmented.
    let scrubbed = client.get(ports, &format!("{SCRUB}/{name}")).await?;
    Ok(Member {
        name: name.clone(),
        database: client.database(ports).await?,
        owes_scrub: scrub.is_some() && scrub != scrubbed.as_ref(),
    })
}

impl UpkeepPhase {
    /// `None` if the member does not answer, which is the finding of the phase `etcd`.
    async fn look(
        &self,
        ports: &Ports,
        node: &NodePlan,
        spec: &MemberSpec,
        client: &Client,
    ) -> Result<Option<Seen>, Finding> {
        let name = &spec.etcd.name;
        let is_due = |time: &String| {
            let asked = humantime::parse_rfc3339(time);
            asked.is_ok_and(|asked| asked + COMPACTED_WITHIN < ports.host.now())
        };
        let asking = async {
            let without_space = client.members_without_space(ports).await?;
            // A scrub could not be recorded while etcd refuses writes.
            let scrub = client
                .get(ports, SCRUB)
                .await?
                .filter(|time| is_due(time) && without_space.is_empty());
            let own = member(ports, client, &spec.member, scrub.as_ref()).await?;
            PortResult::Ok((scrub, own, without_space))
        };
        let Ok((scrub, own, without_space)) = asking.await else {
            return Ok(None);
        };
        let mut others = Vec::new();
        for (other, address) in reach::addresses(ports, node, name).await? {
            match address {
                _ if other == spec.member => {}
                Some(address) => {
                    let asked = member(ports, &client.at(address, spec.port), &other, scrub.as_ref()).await;
                    others.push(asked.map_err(|_| other));
                }
                None => others.push(Err(other)),
            }
        }
        let usage = ports.disks.usage(&paths::mount_point(&spec.volume)).await?;
        let quota = spec.etcd.settings["quota-backend-bytes"]
            .as_u64()
            .filter(|quota| *quota > 0);
        // Only Kubernetes is known to need no history.
        let awaits_compaction =
            etcd_names::serves_kubernetes(name) && self.compacted.get(name) != Some(&own.database.revision);
        let cluster = Cluster {
            own,
            others: others.into_iter().collect(),
            quota: quota.unwrap_or(USUAL_QUOTA),
            without_space,
            awaits_compaction,
            room: usage.map_or(0, |usage| usage.bytes.available),
        };
        Ok(Some(Seen {
            spec: spec.clone(),
            client: client.clone(),
            cluster,
            due_scrub: scrub,
        }))
    }
}

impl Seen {
    fn waiting(&self, why: &str) -> Finding {
        let summary = format!("{} is to be defragmented, but {why}", self.spec.host_name());
        Finding::new(Code::EtcdDefragAwaited, summary)
    }

    async fn defragment(&self, ports: &Ports) -> Result<(), Finding> {
        let Self {
            spec, client, cluster, ..
        } = self;
        let takes_writes = cluster.without_space.is_empty();
        let is_alone = cluster.others.as_ref().is_ok_and(Vec::is_empty);
        // The same turn as for a restart, since either takes a member away.
        if takes_writes && !is_alone && !client.take_turn(ports, &spec.member).await? {
            return Err(self.waiting("another member has its turn"));
        }
        let defragmented = client.defragment(ports).await;
        defragmented.map_err(|fault| self.waiting("etcd fails to do it").with_fault(&fault))?;
        if let Some(time) = &self.due_scrub {
            client.put(ports, &format!("{SCRUB}/{}", spec.member), time).await?;
        }
        Ok(())
    }
}

impl NodePhase for UpkeepPhase {
    type Reads = Serving;

    fn is_needed(node: &NodePlan) -> bool {
        node.is_member()
    }

    fn input(node: Arc<NodePlan>, etcd: Self::Reads) -> Option<Self::In> {
        Some((node, etcd))
    }
}

impl Phase for UpkeepPhase {
    const INFO: Info = Info::new("upkeep", Pace::SCARCE).in_background().can_be_paused(true);
    type In = Input;
    type Seen = Vec<Seen>;
    type Change = Change;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, (node, etcd): &Input) -> Result<Vec<Seen>, Finding> {
        let mut members = Vec::new();
        for (spec, client) in &etcd.local {
            members.extend(self.look(ports, node, spec, client).await?);
        }
        self.is_alarmed = members.iter().any(|seen| !seen.cluster.without_space.is_empty());
        Ok(members)
    }

    fn decide(_: &Input, members: &Vec<Seen>) -> Next<Change, ()> {
        let mut changes = Vec::new();
        let mut waiting = None;
        for seen in members {
            match seen.cluster.next_step() {
                Step::Nothing => {}
                Step::Compact => changes.push(Change::Compact(seen.clone())),
                Step::Defragment => changes.push(Change::Defragment(seen.clone())),
                Step::ClearAlarm => changes.push(Change::ClearAlarm(seen.clone())),
                Step::Wait(why) => waiting = Some(seen.waiting(&why)),
            }
        }
        if !changes.is_empty() {
            return Next::in_any_order(changes);
        }
        let size = |seen: &Seen| {
            let mib = |bytes: u64| bytes >> 20;
            let Cluster { own, quota, .. } = &seen.cluster;
            format!(
                "{} {} of {} MiB",
                seen.spec.etcd.name,
                mib(own.database.file_size),
                mib(*quota)
            )
        };
        waiting.map_or(Next::Ready((), text::list(members.iter().map(size))), Next::Wait)
    }

    async fn apply(&mut self, ports: &Ports, _: &Input, change: &Change) -> Result<(), Finding> {
        match change {
            Change::Compact(Seen {
                spec, client, cluster, ..
            }) => {
                let revision = cluster.own.database.revision;
                client.compact(ports, revision).await?;
                self.compacted.insert(spec.etcd.name.clone(), revision);
                Ok(())
            }
            Change::Defragment(seen) => seen.defragment(ports).await,
            Change::ClearAlarm(Seen { client, cluster, .. }) => {
                Ok(client.clear_space_alarm(ports, &cluster.own.database.member_id).await?)
            }
        }
    }

    fn notes(_: &Input, members: &Vec<Seen>) -> Vec<Finding> {
        let nearly_full = |Seen { spec, cluster, .. }: &Seen| {
            let percent = cluster.own.database.size_in_use * 100 / cluster.quota;
            let summary = format!(
                "the data of etcd cluster {} takes {percent}% of its quota",
                spec.etcd.name
            );
            Finding::new(Code::EtcdNearlyFull, summary).with("quota-backend-bytes", cluster.quota)
        };
        members
            .iter()
            .filter(|seen| seen.cluster.is_nearly_full())
            .map(nearly_full)
            .collect()
    }

    fn recheck_after(&self) -> Duration {
        Duration::from_secs(if self.is_alarmed { 10 } else { 60 })
    }
}
