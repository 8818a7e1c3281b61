//! etcd: running this slot's members, and knowing that each etcd cluster has a quorum.

mod decide;
mod look;

use crate::shared::certificates::{Issue, Verified};
use crate::shared::files;
use crate::shared::keys::Keys;
use crate::shared::pods::PodLogs;
use crate::storage::claim::Slot;
use agent_clients::etcd::client::Client;
use agent_clients::etcd::{Member, Roster, Rosters};
use agent_clients::store::Store;
use agent_engine::Waker;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::etcd_names::{self, MAIN_ETCD};
use agent_model::file::File;
use agent_model::finding::{Code, Finding};
use agent_model::plan::NodePlan;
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
    pod_logs: PodLogs,
    verified: Verified,
}

#[derive(PartialEq)]
pub struct EtcdInput {
    node: Arc<NodePlan>,
    keys: Arc<Keys>,
    own: Vec<LocalMember>,
    /// Those that the API server needs and this node has no member of.
    remote: BTreeMap<Label, Option<Remote>>,
}

#[derive(Clone, PartialEq)]
struct LocalMember {
    seat: MemberSpec,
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
    /// They change with a restore, after which an API server's caches are wrong.
    pub tokens: String,
    pub own: Vec<(MemberSpec, Client)>,
}

pub struct Seen {
    own: Vec<look::MemberState>,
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
            Self::Restart(_, seat) => write!(f, "restart {} in its turn", seat.host_name()),
            Self::RecordStarted(seat) => write!(f, "record that {} has started", seat.host_name()),
            Self::Download { key, .. } => write!(f, "download {key}"),
            Self::Restore(seat, _) => write!(f, "restore the snapshot into {}", seat.data_directory()),
            Self::RemoveScratch(path) | Self::RemoveSnapshot(path) => write!(f, "remove {path}"),
        }
    }
}

impl EtcdInput {
    pub fn new(node: Arc<NodePlan>, keys: Arc<Keys>, rosters: &Rosters, slot: Option<&Slot>) -> Self {
        let (mut own, mut remote) = (Vec::new(), BTreeMap::new());
        for cluster in node.etcd_clusters() {
            let roster = rosters.get(&cluster.name);
            let seated = roster.zip(slot).and_then(|(roster, slot)| {
                // The roster may be newer than the slot's admission.
                let is_held = |entry: &&Member| slot.volumes.iter().any(|(_, held)| held.id == entry.volume);
                let entry = roster.members.get(&slot.member).filter(is_held)?.clone();
                let seat = MemberSpec {
                    cluster: node.cluster.clone(),
                    etcd: cluster.clone(),
                    member: slot.member.clone(),
                    volume: entry.volume.clone(),
                    token: roster.token.clone(),
                    port: roster.port,
                };
                Some(LocalMember {
                    seat,
                    entry,
                    founders: roster.founders.clone(),
                    snapshot: roster.snapshot.clone(),
                })
            });
            if seated.is_none() && node.control_plane.is_some() && etcd_names::serves_kubernetes(&cluster.name) {
                let of = |it: &Roster| Remote {
                    token: it.token.clone(),
                    port: it.port,
                    members: it.members.keys().cloned().collect(),
                };
                remote.insert(cluster.name.clone(), roster.map(of));
            }
            own.extend(seated);
        }
        Self {
            node,
            keys,
            own,
            remote,
        }
    }

    fn serving(&self) -> Serving {
        let mut serving = Serving {
            urls: BTreeMap::new(),
            tokens: String::new(),
            own: Vec::new(),
        };
        let mut tokens = BTreeMap::new();
        for LocalMember { seat, .. } in &self.own {
            let client = self
                .keys
                .etcd
                .get(&seat.etcd.name)
                .map(|(_, it)| it.at(Ipv4Addr::LOCALHOST.into(), seat.port));
            serving.urls.insert(
                seat.etcd.name.to_string(),
                client.iter().map(|it| it.0.endpoint.clone()).collect(),
            );
            serving.own.extend(client.map(|client| (seat.clone(), client)));
            tokens.insert(&seat.etcd.name, &seat.token);
        }
        for (name, remote) in self
            .remote
            .iter()
            .filter_map(|(name, remote)| Some((name, remote.as_ref()?)))
        {
            let url = |member: &Label| {
                format!(
                    "https://{}:{}",
                    etcd_names::host_name(&self.node.cluster, name, member),
                    remote.port
                )
            };
            serving
                .urls
                .insert(name.to_string(), remote.members.iter().map(url).collect());
            tokens.insert(name, &remote.token);
        }
        serving.tokens = text::list(
            tokens
                .into_iter()
                .filter(|(name, _)| etcd_names::serves_kubernetes(name))
                .map(|it| it.1),
        );
        serving
    }
}

impl EtcdPhase {
    pub fn new(members: Waker) -> Self {
        Self {
            members,
            pod_logs: PodLogs::default(),
            verified: Verified::default(),
        }
    }

    async fn record_started(&self, ports: &Ports, node: &NodePlan, seat: &MemberSpec) -> Result<(), Finding> {
        let Some(stored) = Roster::read(ports, &Store::of(node), &seat.etcd.name).await? else {
            return Ok(());
        };
        let mut roster = stored.roster.clone();
        let is_same_cluster = roster.token == seat.token;
        if let Some(entry) = roster
            .members
            .get_mut(&seat.member)
            .filter(|it| is_same_cluster && it.volume == seat.volume)
        {
            entry.started = true;
            // If another member wrote first, the next pass tries again.
            roster
                .write(ports, &Store::of(node), &seat.etcd.name, Some(&stored))
                .await?;
        }
        self.members.wake();
        Ok(())
    }
}

/// In a directory of its own, which takes the data directory's name only when it is whole.
async fn restore(ports: &Ports, seat: &MemberSpec, members: &[(String, String)]) -> Result<(), Finding> {
    let directory = seat.directory();
    // A restore that an earlier agent began may still be running, and must not share a directory with this one.
    let scratch = format!(
        "{directory}/{SCRATCH_PREFIX}{:.8}",
        text::sha256_hex(ports.host.random().await?)
    );
    let words = [
        "etcdutl",
        "snapshot",
        "restore",
        &format!("{directory}/{SNAPSHOT}"),
        "--mark-compacted",
    ]
    .map(String::from);
    let flags = [
        ("data-dir", scratch.clone()),
        ("name", seat.member.to_string()),
        ("initial-cluster", initial_cluster(members)),
        ("initial-cluster-token", seat.token.to_string()),
        ("initial-advertise-peer-urls", seat.peer(&seat.member).1),
        ("bump-revision", REVISION_BUMP.to_string()),
    ];
    let words: Vec<_> = words
        .into_iter()
        .chain(flags.map(|(flag, value)| format!("--{flag}={value}")))
        .collect();
    ports
        .host
        .run_in_image(&seat.etcd.image, &directory, &words)
        .await
        .map_err(|fault| {
            Finding::new(
                Code::EtcdRestoreFails,
                format!("etcdutl cannot restore etcd cluster {}", seat.etcd.name),
            )
            .with("image", &seat.etcd.image)
            .with_fault(&fault)
        })?;
    Ok(ports.files.move_directory(&scratch, &seat.data_directory()).await?)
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
        let mut seen = Seen {
            own: Vec::new(),
            remote_trouble: look::remote_trouble(ports, input).await?,
        };
        for own in &input.own {
            seen.own.push(look::at_own(ports, input, own, self).await?);
        }
        Ok(seen)
    }

    /// Each etcd cluster goes as far as it can, whatever holds up another.
    fn decide(input: &EtcdInput, seen: &Seen) -> Next<Change, Serving> {
        let (mut changes, mut stopped) = (Vec::new(), None);
        for (own, sight) in input.own.iter().zip(&seen.own) {
            match decide::next(own, sight) {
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
            Change::Write(file) => files::install(ports, file).await,
            Change::WriteOnVolume(file) => Ok(ports.files.write(&file.path, &file.content).await?),
            Change::RemoveLost { via, id } => via.remove(ports, id).await.map_err(refused),
            Change::AddLearner { via, peer_url } => via.add_learner(ports, peer_url).await.map_err(refused),
            Change::Promote { via, id } => via.promote(ports, id).await.map_err(refused),
            Change::Restart(via, seat) => match via.take_turn(ports, &seat.member).await? {
                true => files::install(ports, &seat.manifest()).await,
                false => Err(Finding::new(
                    Code::EtcdRestartAwaited,
                    format!("another member of {} is restarting", seat.etcd.name),
                )),
            },
            Change::RecordStarted(seat) => self.record_started(ports, node, seat).await,
            Change::Download { key, to } => Store::of(node).download(ports, key, to).await,
            Change::Restore(seat, members) => restore(ports, seat, members).await,
            Change::RemoveScratch(path) => Ok(ports.files.remove_scratch(path).await?),
            Change::RemoveSnapshot(path) => Ok(ports.files.remove(path).await?),
        }
    }

    /// While `main` answers, its backups and the API go on, whatever ails another etcd cluster.
    fn partial_output(input: &EtcdInput, seen: &Seen) -> Option<Serving> {
        let (_, main) = input
            .own
            .iter()
            .zip(&seen.own)
            .find(|(own, _)| *own.seat.etcd.name == *MAIN_ETCD)?;
        let answers = main
            .trouble
            .as_ref()
            .is_none_or(|finding| finding.code() == Code::EtcdAlarm);
        let has_vote = main.entry.as_ref().is_ok_and(|entry| entry.started);
        (answers && has_vote && input.remote.values().all(Option::is_some)).then(|| input.serving())
    }

    fn keeps_ready(change: &Change) -> bool {
        matches!(change, Change::Issue(issue) if issue.is_renewal())
    }

    fn recheck_after(&self) -> Duration {
        Duration::from_secs(15)
    }
}
