//! Admitting a slot's volumes by the roster, and founding an etcd cluster that has none.
//!
//! Nothing is formatted or marked used before this phase is ready. So without a roster, any mark on any slot's
//! volume, any data on ours and any backup is the trace of another cluster. Nothing that cannot be read counts as absent.

use super::slot::place;
use crate::storage::claim::Slot;
use crate::storage::volumes;
use agent_clients::etcd::{Roster, Rosters, backups};
use agent_clients::store::Store;
use agent_engine::Waker;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::etcd_names::MAIN_ETCD;
use agent_model::finding::{Code, Finding};
use agent_model::plan::{EtcdSlots, NodePlan};
use agent_model::{marks, text};
use agent_ports::names::{Label, VolumeId};
use agent_ports::{Ports, Volume};
use std::{collections::BTreeMap, fmt, sync::Arc};

#[derive(Default)]
pub struct FoundingPhase {
    members: Waker,
}

#[derive(PartialEq)]
pub struct FoundingInput {
    node: Arc<NodePlan>,
    slot: Slot,
    /// For each founded etcd cluster, the volume that its roster has for our member.
    recorded: BTreeMap<Label, Option<VolumeId>>,
    ports_taken: Vec<u16>,
}

pub enum Seen {
    Admitted,
    NotRecorded {
        etcd_cluster: Label,
        ours: VolumeId,
        recorded: Option<VolumeId>,
        was_used: bool,
    },
    /// Another member was first, and the roster is on its way to us.
    FoundedMeanwhile(Label),
    Unfounded {
        founding: CreateRoster,
        /// Each volume or backup that tells of an earlier etcd cluster, and what it tells.
        traces: Vec<(String, String)>,
    },
}

#[derive(Clone)]
pub struct CreateRoster {
    etcd_cluster: Label,
    volumes: BTreeMap<Label, VolumeId>,
}

impl fmt::Display for CreateRoster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let members = self
            .volumes
            .iter()
            .map(|(member, volume)| format!("{member} on {volume}"));
        write!(
            f,
            "found etcd cluster {}, with {}",
            self.etcd_cluster,
            text::list(members)
        )
    }
}

impl FoundingInput {
    pub fn new(node: Arc<NodePlan>, slot: Slot, rosters: &Rosters) -> Self {
        let ours = |roster: &Roster| roster.members.get(&slot.member).map(|member| member.volume.clone());
        let recorded = rosters
            .iter()
            .map(|(name, roster)| (name.clone(), ours(roster)))
            .collect();
        Self {
            ports_taken: rosters.values().map(|roster| roster.port).collect(),
            recorded,
            node,
            slot,
        }
    }
}

impl FoundingPhase {
    pub fn new(members: Waker) -> Self {
        Self { members }
    }
}

/// The one volume that is tagged for a member of an etcd cluster.
pub fn tagged<'a>(all: &'a [Volume], spec: &EtcdSlots, etcd: &Label, member: &Label) -> Result<&'a Volume, Finding> {
    let is_match = |volume: &&Volume| {
        !matches!(volume.state.as_str(), "deleting" | "deleted")
            && place(spec, volume).is_some_and(|(cluster, owner, _)| cluster == *etcd && owner == *member)
    };
    match all.iter().filter(is_match).collect::<Vec<_>>()[..] {
        [volume] => Ok(volume),
        [] => Err(
            Finding::new(Code::SlotIncomplete, format!("member {member} has no {etcd} volume")).with(
                "tag looked for",
                format!("{}{etcd}={member}/...", marks::ETCD_TAG_PREFIX),
            ),
        ),
        ref twins => Err(Finding::new(
            Code::SlotAmbiguous,
            format!("several volumes are tagged as member {member}'s volume for etcd cluster {etcd}"),
        )
        .with("volumes", text::list(twins.iter().map(|volume| &volume.id)))),
    }
}

/// Why a volume may hold data, by all that can be known of it without attaching it.
pub async fn trace_of_use(ports: &Ports, store: &Store, volume: &Volume) -> Result<Option<String>, Finding> {
    if volume.tags.contains_key(marks::USED_TAG) {
        return Ok(Some("is marked as used, by a tag".into()));
    }
    if volume.tags.contains_key(marks::PLANNED_TAG) {
        return Ok(Some("has been formatted".into()));
    }
    if let Some(snapshot) = &volume.snapshot {
        return Ok(Some(format!("was made from {snapshot}")));
    }
    let mark = store.get(ports, &marks::used_key(&volume.id)).await?;
    Ok(mark.map(|_| "is marked as used, in the store".into()))
}

/// Looks for the founders' volumes, and for traces of an earlier etcd cluster.
async fn survey(
    ports: &Ports,
    FoundingInput { node, slot, .. }: &FoundingInput,
    etcd: &Label,
) -> Result<Seen, Finding> {
    let all = ports
        .ec2
        .volumes(&node.instance.region, &[marks::cluster_tag(&node.cluster)])
        .await?;
    let spec = node.etcd.slots().cloned().unwrap_or_default();
    // An etcd cluster that is added later is founded beside used volumes. The first one never is.
    let matters = |cluster: &Label| **etcd == *MAIN_ETCD || cluster == etcd;
    let store = Store::of(node);
    let mut founding = CreateRoster {
        etcd_cluster: etcd.clone(),
        volumes: BTreeMap::new(),
    };
    let mut traces = Vec::new();
    for (member, specs) in &spec.slots {
        for cluster in specs
            .iter()
            .map(|spec| &spec.etcd_cluster)
            .filter(|cluster| matters(cluster))
        {
            let volume = tagged(&all, &spec, cluster, member)?;
            if let Some(trace) = trace_of_use(ports, &store, volume).await? {
                traces.push((volume.id.to_string(), trace));
            }
            if cluster == etcd {
                founding.volumes.insert(member.clone(), volume.id.clone());
            }
        }
    }
    for (spec, claimed) in slot.volumes.iter().filter(|(spec, _)| matters(&spec.etcd_cluster)) {
        if let Some(what) = volumes::holdings(ports, node, &slot.member, spec, claimed).await? {
            traces.push((claimed.id.to_string(), format!("holds {what}")));
        }
    }
    let saved = store.list(ports, &format!("{}{etcd}/", backups::FOLDER)).await?;
    if let Some(key) = saved.last() {
        traces.push((key.clone(), "is a backup, which only a restore would use".into()));
    }
    // Read last: a founder writes the roster before it leaves any trace.
    Ok(match Roster::read(ports, &store, etcd).await? {
        Some(_) => Seen::FoundedMeanwhile(etcd.clone()),
        None => Seen::Unfounded { founding, traces },
    })
}

impl NodePhase for FoundingPhase {
    type Reads = (Slot, Arc<Rosters>);

    fn is_needed(node: &NodePlan) -> bool {
        node.is_member()
    }

    fn input(node: Arc<NodePlan>, (slot, rosters): Self::Reads) -> Option<Self::In> {
        Some(FoundingInput::new(node, slot, &rosters))
    }
}

impl Phase for FoundingPhase {
    const INFO: Info = Info::new("founding", Pace::REMOTE).takes_resources(true);
    type In = FoundingInput;
    type Seen = Seen;
    type Change = CreateRoster;
    type Out = Slot;

    async fn observe(&mut self, ports: &Ports, input: &FoundingInput) -> Result<Seen, Finding> {
        for (_, volume) in &input.slot.volumes {
            let etcd_cluster = volume.etcd_cluster.clone();
            let ours = volume.id.clone();
            match input.recorded.get(&etcd_cluster).cloned() {
                Some(Some(recorded)) if recorded == ours => {}
                Some(recorded) => {
                    let was_used = Store::of(&input.node)
                        .get(ports, &marks::used_key(&ours))
                        .await?
                        .is_some();
                    return Ok(Seen::NotRecorded {
                        etcd_cluster,
                        ours,
                        recorded,
                        was_used,
                    });
                }
                None => return survey(ports, input, &etcd_cluster).await,
            }
        }
        Ok(Seen::Admitted)
    }

    fn decide(FoundingInput { node, slot, .. }: &FoundingInput, seen: &Seen) -> Next<CreateRoster, Slot> {
        let member = &slot.member;
        match seen {
            Seen::Admitted => Next::Ready(
                slot.clone(),
                format!("the roster has these volumes for member {member}"),
            ),
            Seen::NotRecorded {
                etcd_cluster,
                ours,
                recorded,
                was_used,
            } => {
                let finding = if *was_used {
                    let summary = format!("{ours} is no longer member {member} of etcd cluster {etcd_cluster}");
                    Finding::new(Code::EtcdVolumeSuperseded, summary)
                } else {
                    let summary = format!(
                        "member {member} of etcd cluster {etcd_cluster} has its data on another volume than {ours}"
                    );
                    Finding::new(Code::EtcdDiskLost, summary).fixed_by(format!(
                        "If the recorded volume still exists, move the tags back to it and terminate this instance. \
                         If it is gone, run: agent cluster member replace {member}"
                    ))
                };
                Next::Refuse(finding.with("recorded volume", text::list(recorded)))
            }
            Seen::FoundedMeanwhile(name) => Next::Wait(Finding::new(
                Code::EtcdNoQuorum,
                format!("etcd cluster {name} has just been founded"),
            )),
            Seen::Unfounded { founding, traces } if traces.is_empty() => Next::change(founding.clone()),
            Seen::Unfounded {
                founding: CreateRoster { etcd_cluster, .. },
                traces,
            } => {
                let roster = Store::of(node).address(&Roster::key(etcd_cluster));
                let summary = format!("there are traces of an earlier etcd cluster, and no {roster}");
                let finding = Finding::new(Code::EtcdFoundingRefused, summary);
                Next::Refuse(
                    traces
                        .iter()
                        .fold(finding, |finding, (volume, trace)| finding.with(volume, trace)),
                )
            }
        }
    }

    async fn apply(&mut self, ports: &Ports, input: &FoundingInput, change: &CreateRoster) -> Result<(), Finding> {
        let roster = Roster::new(ports, change.volumes.clone(), &input.ports_taken).await?;
        // Losing the race is as good as winning it.
        let written = roster
            .write(ports, &Store::of(&input.node), &change.etcd_cluster, None)
            .await;
        self.members.wake();
        written.map(drop)
    }
}
