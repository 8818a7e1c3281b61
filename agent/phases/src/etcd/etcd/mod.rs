//! etcd: running this slot's members, and knowing that each etcd cluster has a quorum.

mod decide;
mod look;
pub mod reach;
#[cfg(test)]
mod tests;

use crate::shared::certificates::{Issue, Verified};
use crate::shared::keys::Keys;
use crate::shared::pods::{self, PodLogs};
use crate::shared::{files, images};
use crate::storage::claim::Slot;
use agent_clients::etcd::client::Client;
use agent_clients::etcd::{Member, Roster, Rosters};
use agent_clients::store::Store;
use agent_engine::Waker;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::etcd_names::{self, MAIN_ETCD};
use agent_model::file::File;
use agent_model::finding::{Code, Finding};
use agent_model::plan::{EtcdCluster, NodePlan};
use agent_model::render::etcd::{MemberSpec, initial_cluster};
use agent_model::text;
use agent_ports::fault::Fault;
use agent_ports::names::Label;
use agent_ports::{Ports, SCRATCH_PREFIX};
use std::{collections::BTreeMap, fmt, net::Ipv4Addr, sync::Arc, time::Duration};

const SNAPSHOT: &str = "snapshot.db";
/// More revisions than a cluster makes between two backups, so that no client sees its revision go back.
const REVISION_BUMP: u64 = 1_000_000_000;

pub struct EtcdPhase {
    members: Waker,
    volumes: Waker,
    pod_logs: PodLogs,
    verified: Verified,
}

#[derive(PartialEq)]
pub struct EtcdInput {
    node: Arc<NodePlan>,
    keys: Arc<Keys>,
    local: Vec<LocalMember>,
    /// The etcd clusters that the API server needs and this node has no member of.
    remote: BTreeMap<Label, Option<Remote>>,
}

#[derive(Clone, PartialEq)]
struct LocalMember {
    spec: MemberSpec,
    entry: Member,
    founders: Vec<Label>,
    snapshot: Option<String>,
}

#[derive(PartialEq)]
struct Remote {
    token: Label,
    port: u16,
    members: Vec<Label>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Serving {
    /// Where this node's API server finds each etcd cluster. A member uses only itself, as under kubeadm, so that
    /// neither a dead peer nor a change of membership disturbs its API server.
    pub urls: BTreeMap<String, Vec<String>>,
    /// The etcd clusters' tokens. They change with a restore, after which an API server's caches are wrong.
    pub tokens: String,
    /// This node's members, each with a client that leads to it.
    pub local: Vec<(MemberSpec, Client)>,
}

pub struct Seen {
    local: Vec<look::MemberState>,
    remote_trouble: Option<Finding>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Issue(Issue),
    Write(File),
    /// What is on the volume goes where the volume goes, so nothing is saved for a reset.
    WriteOnVolume(File),
    RemoveLost {
        via: Client,
        id: String,
    },
    AddLearner {
        via: Client,
        peer_url: String,
    },
    Promote {
        via: Client,
        id: String,
    },
    Restart(Client, Box<MemberSpec>),
    RecordStarted(Box<MemberSpec>),
    Download {
        key: String,
        to: String,
    },
    Restore(Box<MemberSpec>, Vec<(String, String)>),
    RemoveScratch(String),
    RemoveSnapshot(String),
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Issue(issue) => issue.fmt(f),
            Self::Write(file) | Self::WriteOnVolume(file) => write!(f, "write {}", file.path),
            Self::RemoveLost { id, .. } => write!(f, "remove etcd member {id}, whose disk is lost"),
            Self::AddLearner { peer_url, .. } => write!(f, "add {peer_url} as a learner"),
            Self::Promote { id, .. } => write!(f, "give learner {id} its vote"),
            Self::Restart(_, spec) => write!(f, "restart {} in its turn", spec.host_name()),
            Self::RecordStarted(spec) => write!(f, "record that {} has started", spec.host_name()),
            Self::Download { key, .. } => write!(f, "download {key}"),
            Self::Restore(spec, _) => write!(f, "restore the snapshot into {}", spec.data_directory()),
            Self::RemoveScratch(path) | Self::RemoveSnapshot(path) => write!(f, "remove {path}"),
        }
    }
}

impl LocalMember {
    /// The slot's member of an etcd cluster, if the roster has it on one of the slot's volumes.
    fn find(node: &NodePlan, keys: &Keys, cluster: &EtcdCluster, roster: &Roster, slot: &Slot) -> Option<Self> {
        let entry = roster.members.get(&slot.member)?;
        // The roster may be newer than the slot's admission.
        if !slot.volumes.iter().any(|(_, held)| held.id == entry.volume) {
            return None;
        }
        let spec = MemberSpec {
            cluster: node.cluster.clone(),
            etcd: cluster.clone(),
            member: slot.member.clone(),
            volume: entry.volume.clone(),
            token: roster.token.clone(),
            port: roster.port,
            trust: node.digest_of_keys(keys.etcd.get(&cluster.name).map_or("", |(ca, _)| &ca.certificates)),
        };
        Some(Self {
            spec,
            entry: entry.clone(),
            founders: roster.founders.clone(),
            snapshot: roster.snapshot.clone(),
        })
    }
}

impl Remote {
    fn of(roster: &Roster) -> Self {
        Self {
            token: roster.token.clone(),
            port: roster.port,
            members: roster.members.keys().cloned().collect(),
        }
    }
}

impl EtcdInput {
    pub fn new(node: Arc<NodePlan>, keys: Arc<Keys>, rosters: &Rosters, slot: Option<&Slot>) -> Self {
        let mut local = Vec::new();
        let mut remote = BTreeMap::new();
        for cluster in node.etcd_clusters() {
            let roster = rosters.get(&cluster.name);
            let member = roster
                .zip(slot)
                .and_then(|(roster, slot)| LocalMember::find(&node, &keys, cluster, roster, slot));
            if let Some(member) = member {
                local.push(member);
            } else if node.runs_kubeadm() && etcd_names::serves_kubernetes(&cluster.name) {
                remote.insert(cluster.name.clone(), roster.map(Remote::of));
            }
        }
        Self {
            node,
            keys,
            local,
            remote,
        }
    }

    fn serving(&self) -> Serving {
        let mut urls = BTreeMap::new();
        let mut tokens = BTreeMap::new();
        let mut local = Vec::new();
        for LocalMember { spec, .. } in &self.local {
            let name = &spec.etcd.name;
            let mut endpoints = Vec::new();
            if let Some((_, client)) = self.keys.etcd.get(name) {
                let client = client.at(Ipv4Addr::LOCALHOST.into(), spec.port);
                endpoints.push(client.0.endpoint.clone());
                local.push((spec.clone(), client));
            }
            urls.insert(name.to_string(), endpoints);
            tokens.insert(name, &spec.token);
        }
        for (name, remote) in &self.remote {
            let Some(remote) = remote else { continue };
            let url = |member: &Label| {
                let host = etcd_names::host_name(&self.node.cluster, name, member);
                format!("https://{host}:{}", remote.port)
            };
            urls.insert(name.to_string(), remote.members.iter().map(url).collect());
            tokens.insert(name, &remote.token);
        }
        tokens.retain(|name, _| etcd_names::serves_kubernetes(name));
        Serving {
            urls,
            tokens: text::list(tokens.values()),
            local,
        }
    }
}

impl EtcdPhase {
    pub fn new(members: Waker, volumes: Waker) -> Self {
        Self {
            members,
            volumes,
            pod_logs: PodLogs::default(),
            verified: Verified::default(),
        }
    }

    async fn record_started(&self, ports: &Ports, node: &NodePlan, spec: &MemberSpec) -> Result<(), Finding> {
        let Some(stored) = Roster::read(ports, &Store::of(node), &spec.etcd.name).await? else {
            return Ok(());
        };
        let mut roster = stored.roster.clone();
        let is_same_cluster = roster.token == spec.token;
        if let Some(entry) = roster
            .members
            .get_mut(&spec.member)
            .filter(|entry| is_same_cluster && entry.volume == spec.volume)
        {
            entry.started = true;
            // If another member wrote first, the next pass tries again.
            roster
                .write(ports, &Store::of(node), &spec.etcd.name, Some(&stored))
                .await?;
        }
        self.members.wake();
        Ok(())
    }
}

fn snapshot_path(spec: &MemberSpec) -> String {
    format!("{}/{SNAPSHOT}", spec.directory())
}

/// Restores into a scratch directory, which takes the data directory's name only when it is whole.
async fn restore(
    ports: &Ports,
    node: &NodePlan,
    spec: &MemberSpec,
    members: &[(String, String)],
) -> Result<(), Finding> {
    let directory = spec.directory();
    // A restore that an earlier agent began may still be running, and must not share a directory with this one.
    let scratch = format!(
        "{directory}/{SCRATCH_PREFIX}{:.8}",
        text::sha256_hex(ports.host.random().await?)
    );
    let mut command = [
        "etcdutl",
        "snapshot",
        "restore",
        &snapshot_path(spec),
        "--mark-compacted",
    ]
    .map(String::from)
    .to_vec();
    let flags = [
        ("data-dir", scratch.clone()),
        ("name", spec.member.to_string()),
        ("initial-cluster", initial_cluster(members)),
        ("initial-cluster-token", spec.token.to_string()),
        ("initial-advertise-peer-urls", spec.peer(&spec.member).1),
        ("bump-revision", REVISION_BUMP.to_string()),
    ];
    command.extend(flags.map(|(flag, value)| format!("--{flag}={value}")));
    let image = &spec.etcd.image;
    let restoring = async {
        images::pull(ports, node, image).await?;
        ports.host.run_in_image(image, &directory, &command).await
    };
    if let Err(fault) = restoring.await {
        let summary = format!("etcdutl cannot restore etcd cluster {}", spec.etcd.name);
        let finding = Finding::new(Code::EtcdRestoreFails, summary);
        return Err(finding.with("image", image).with_fault(&fault));
    }
    Ok(ports.files.move_directory(&scratch, &spec.data_directory()).await?)
}

impl NodePhase for EtcdPhase {
    type Reads = (Option<Slot>, Arc<Keys>, Arc<Rosters>);

    fn is_needed(node: &NodePlan) -> bool {
        node.etcd.quorum().is_some()
    }

    fn input(node: Arc<NodePlan>, (slot, keys, rosters): Self::Reads) -> Option<Self::In> {
        Some(EtcdInput::new(node, keys, &rosters, slot.as_ref()))
    }
}

impl Phase for EtcdPhase {
    const INFO: Info = Info::new("etcd", Pace::REMOTE)
        .keeps_output_briefly()
        .takes_resources(true);
    type In = EtcdInput;
    type Seen = Seen;
    type Change = Change;
    type Out = Serving;

    async fn observe(&mut self, ports: &Ports, input: &EtcdInput) -> Result<Seen, Finding> {
        let remote_trouble = look::remote_trouble(ports, input).await?;
        let mut local = Vec::new();
        for member in &input.local {
            local.push(look::at_member(ports, input, member, self).await?);
        }
        Ok(Seen { local, remote_trouble })
    }

    /// Each etcd cluster goes as far as it can, whatever holds up another.
    fn decide(input: &EtcdInput, seen: &Seen) -> Next<Change, Serving> {
        let mut changes = Vec::new();
        // The first refusal, or else the first reason to wait or look again.
        let mut stopped = None;
        for (member, state) in input.local.iter().zip(&seen.local) {
            match decide::next(member, state) {
                Next::Ready((), _) => {}
                Next::Do(more) => changes.push(more),
                Next::DoEach(lists) => changes.extend(lists),
                Next::LookAgain => stopped = stopped.or(Some(Next::LookAgain)),
                Next::Wait(finding) => stopped = stopped.or(Some(Next::Wait(finding))),
                Next::Refuse(finding) if !matches!(stopped, Some(Next::Refuse(_))) => {
                    stopped = Some(Next::Refuse(finding))
                }
                Next::Refuse(_) => {}
            }
        }
        if !changes.is_empty() {
            return Next::DoEach(changes);
        }
        let serving = input.serving();
        let detail = format!("quorum in {}", text::list(serving.urls.keys()));
        stopped
            .or(seen.remote_trouble.clone().map(Next::Wait))
            .unwrap_or(Next::Ready(serving, detail))
    }

    async fn apply(
        &mut self,
        ports: &Ports,
        EtcdInput { node, .. }: &EtcdInput,
        change: &Change,
    ) -> Result<(), Finding> {
        let refused = |fault: Fault| {
            Finding::new(Code::EtcdJoinStalled, format!("etcd does not yet {change}")).with_fault(&fault)
        };
        match change {
            Change::Issue(issue) => issue.apply(ports).await,
            Change::Write(manifest) => pods::install(ports, node, manifest).await,
            Change::WriteOnVolume(file) => Ok(ports.files.write(&file.path, &file.content).await?),
            Change::RemoveLost { via, id } => via.remove(ports, id).await.map_err(refused),
            Change::AddLearner { via, peer_url } => via.add_learner(ports, peer_url).await.map_err(refused),
            Change::Promote { via, id } => via.promote(ports, id).await.map_err(refused),
            Change::Restart(via, spec) => {
                pods::prepare_replacement(ports, node, &spec.manifest()).await?;
                if !via.take_turn(ports, &spec.member).await? {
                    let summary = format!("another member of {} is restarting", spec.etcd.name);
                    return Err(Finding::new(Code::EtcdRestartAwaited, summary));
                }
                files::install(ports, &spec.manifest()).await
            }
            Change::RecordStarted(spec) => self.record_started(ports, node, spec).await,
            Change::Download { key, to } => Store::of(node).download(ports, key, to).await,
            Change::Restore(spec, members) => restore(ports, node, spec, members).await,
            Change::RemoveScratch(path) => Ok(ports.files.remove_scratch(path).await?),
            Change::RemoveSnapshot(path) => Ok(ports.files.remove(path).await?),
        }
    }

    /// While `main` answers, its backups and the API go on, whatever ails another etcd cluster.
    fn partial_output(input: &EtcdInput, seen: &Seen) -> Option<Serving> {
        let mut members = input.local.iter().zip(&seen.local);
        let (_, main) = members.find(|(member, _)| *member.spec.etcd.name == *MAIN_ETCD)?;
        let answers = main
            .trouble
            .as_ref()
            .is_none_or(|finding| finding.code() == Code::EtcdAlarm);
        let has_vote = main.entry.as_ref().is_ok_and(|entry| entry.started);
        let all_are_founded = input.remote.values().all(Option::is_some);
        (answers && has_vote && all_are_founded).then(|| input.serving())
    }

    fn keeps_ready(change: &Change) -> bool {
        matches!(change, Change::Issue(issue) if issue.is_renewal())
    }

    fn recheck_after(&self) -> Duration {
        Duration::from_secs(15)
    }
}
