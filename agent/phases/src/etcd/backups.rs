//! Scheduled snapshots. Each etcd cluster's leader takes them, and the store itself says when the last one was.
//!
//! The other members only watch the age of the newest, since a leader whose agent is dead cannot report itself.

use super::etcd::Serving;
use super::retention;
use agent_clients::etcd::backups::{self, Backup};
use agent_clients::etcd::client::Client;
use agent_clients::etcd::maintenance::Database;
use agent_clients::store::Store;
use agent_engine::{Heading, Info, Next, NodePhase, Pace, Phase};
use agent_model::finding::{Code, Finding};
use agent_model::plan::NodePlan;
use agent_model::render::etcd::MemberSpec;
use agent_model::values::Backups;
use agent_model::{status, text};
use agent_ports::fault::Fault;
use agent_ports::names::Label;
use agent_ports::{Ports, paths};
use futures_util::future::OptionFuture;
use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};
use std::{fmt, sync::Arc};
use tokio::time::Instant;

pub struct BackupsPhase {
    heading: Heading,
    /// By etcd cluster, when a member that does not lead it next lists its snapshots.
    next_check: BTreeMap<Label, Instant>,
}

/// One etcd cluster, as this node's member of it sees it.
pub struct ClusterSeen {
    name: Label,
    client: Client,
    role: Role,
}

enum Role {
    /// The member does not answer, which is the finding of the phase `etcd`.
    Unknown,
    /// It lists the snapshots only when the newest may be overdue.
    Follower(Option<Listing>),
    /// With what the second store has, if there is one. Its trouble must not stop the backups themselves.
    Leader(Listing, Option<Result<Listing, Finding>>),
}

/// An etcd cluster's snapshots in the store.
struct Listing {
    store: Store,
    /// Oldest first.
    backups: Vec<Backup>,
    /// The token that the cluster has now.
    token: Label,
    now: SystemTime,
}

impl Listing {
    /// Those from before a restore are never expired. One from the future, by a wrong clock, delays nothing.
    fn ours(&self, spec: &Backups) -> Vec<&Backup> {
        let is_ours = |backup: &&Backup| *backup.token == *self.token && backup.taken <= self.now + spec.every.0;
        self.backups.iter().filter(is_ours).collect()
    }

    fn newest(&self, spec: &Backups) -> Option<SystemTime> {
        self.ours(spec).last().map(|backup| backup.taken)
    }

    fn expiries(&self, spec: &Backups) -> Vec<Change> {
        let expired = retention::expired(spec, &self.ours(spec), self.now).into_iter();
        expired
            .map(|backup| Change::Expire(self.store.clone(), backup.key.clone()))
            .collect()
    }

    /// `None` if a snapshot is overdue already.
    fn time_until_overdue(&self, spec: &Backups) -> Option<Duration> {
        (self.newest(spec)? + overdue_after(spec)).duration_since(self.now).ok()
    }
}

#[derive(Clone)]
pub enum Change {
    Take(Client, String),
    Copy(Store, String),
    Expire(Store, String),
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Take(_, key) => write!(f, "save a snapshot as {key}"),
            Self::Copy(copy, key) => write!(f, "copy a snapshot to {}", copy.address(key)),
            Self::Expire(store, key) => write!(f, "delete {}", store.address(key)),
        }
    }
}

#[derive(PartialEq)]
pub struct BackupsInput {
    spec: Backups,
    node: Arc<NodePlan>,
    etcd: Serving,
}

fn failed(fault: Fault) -> Finding {
    Finding::new(Code::BackupFails, "etcd gives no snapshot")
        .with("from", &fault.target)
        .with_fault(&fault)
}

fn overdue(etcd_cluster: &Label, newest: Option<SystemTime>) -> Finding {
    Finding::new(
        Code::BackupOverdue,
        format!("etcd cluster {etcd_cluster} has no recent snapshot"),
    )
    .with("newest", newest.map_or("none".into(), status::timestamp))
}

fn overdue_after(spec: &Backups) -> Duration {
    2 * spec.every.0
}

fn decide(spec: &Backups, clusters: &[ClusterSeen]) -> Next<Change, ()> {
    let mut changes = Vec::new();
    let mut expired = Vec::new();
    let mut details = Vec::new();
    for ClusterSeen { name, client, role } in clusters {
        match role {
            Role::Unknown => details.push(format!("{name} does not say who leads it")),
            Role::Follower(_) => details.push(format!("{name} is left to its leader")),
            Role::Leader(listing, copy) => {
                match listing.newest(spec) {
                    Some(newest) if listing.now < newest + spec.every.0 => {
                        details.push(format!("{name} at {}", status::timestamp(newest)));
                    }
                    Some(_) | None => {
                        let backup = Backup::new(name, listing.now, &listing.token);
                        changes.push(Change::Take(client.clone(), backup.key));
                    }
                }
                expired.extend(listing.expiries(spec));
                if let Some(Ok(copy)) = copy {
                    let uncopied = listing.ours(spec).pop().filter(|newest| !copy.backups.contains(newest));
                    changes.extend(uncopied.map(|newest| Change::Copy(copy.store.clone(), newest.key.clone())));
                    expired.extend(copy.expiries(spec));
                }
            }
        }
    }
    changes.extend(expired);
    if changes.is_empty() {
        return Next::Ready((), text::list(&details));
    }
    Next::in_any_order(changes)
}

/// Snapshots pass through `path`, on the root disk: filling that is bad, and filling etcd's own is worse.
pub async fn take(ports: &Ports, store: &Store, client: &Client, key: &str, path: &str) -> Result<(), Finding> {
    ports.network.etcd_snapshot(&client.0, path).await.map_err(failed)?;
    upload_and_remove(ports, store, key, path).await
}

pub async fn copy(ports: &Ports, from: &Store, to: &Store, key: &str, path: &str) -> Result<(), Finding> {
    from.download(ports, key, path).await?;
    upload_and_remove(ports, to, key, path).await
}

async fn upload_and_remove(ports: &Ports, store: &Store, key: &str, path: &str) -> Result<(), Finding> {
    let uploaded = store.upload(ports, key, path).await;
    ports.files.remove(path).await?;
    uploaded
}

impl BackupsPhase {
    pub fn new(heading: Heading) -> Self {
        Self {
            heading,
            next_check: BTreeMap::new(),
        }
    }

    async fn role(
        &mut self,
        ports: &Ports,
        input: &BackupsInput,
        member: &MemberSpec,
        client: &Client,
    ) -> Result<Role, Finding> {
        let name = &member.etcd.name;
        let Ok(Database { is_leader, .. }) = client.database(ports).await else {
            return Ok(Role::Unknown);
        };
        let next_check = self
            .next_check
            .entry(name.clone())
            .or_insert_with(|| Instant::now() + overdue_after(&input.spec));
        if !is_leader && Instant::now() < *next_check {
            return Ok(Role::Follower(None));
        }
        let list = async |store: Store| {
            Ok::<_, Finding>(Listing {
                backups: backups::list(ports, &store, name).await?,
                token: member.token.clone(),
                now: ports.host.now(),
                store,
            })
        };
        let listing = list(Store::of(&input.node)).await?;
        let newest = listing
            .newest(&input.spec)
            .and_then(|taken| taken.duration_since(SystemTime::UNIX_EPOCH).ok());
        self.heading.describe(|node| {
            node.newest_backups
                .extend(newest.map(|taken| (name.to_string(), taken.as_secs())))
        });
        if is_leader {
            let copy = OptionFuture::from(listing.store.copy(&input.spec).map(list)).await;
            return Ok(Role::Leader(listing, copy));
        }
        if let Some(left) = listing.time_until_overdue(&input.spec) {
            *next_check = Instant::now() + left;
        }
        Ok(Role::Follower(Some(listing)))
    }
}

impl NodePhase for BackupsPhase {
    type Reads = Serving;

    fn is_needed(node: &NodePlan) -> bool {
        node.is_member() && node.backups().is_some()
    }

    fn input(node: Arc<NodePlan>, etcd: Self::Reads) -> Option<Self::In> {
        let spec = node.backups()?.clone();
        Some(BackupsInput { spec, node, etcd })
    }
}

impl Phase for BackupsPhase {
    /// A retry may move gigabytes.
    const INFO: Info = Info::new(
        "backups",
        Pace {
            first: Duration::from_secs(15),
            eager: Duration::from_secs(15),
        },
    )
    .in_background();
    type In = BackupsInput;
    type Seen = Vec<ClusterSeen>;
    type Change = Change;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, input: &BackupsInput) -> Result<Self::Seen, Finding> {
        let mut clusters = Vec::new();
        for (member, client) in &input.etcd.local {
            clusters.push(ClusterSeen {
                name: member.etcd.name.clone(),
                client: client.clone(),
                role: self.role(ports, input, member, client).await?,
            });
        }
        Ok(clusters)
    }

    fn decide(input: &BackupsInput, clusters: &Self::Seen) -> Next<Change, ()> {
        decide(&input.spec, clusters)
    }

    async fn apply(&mut self, ports: &Ports, input: &BackupsInput, change: &Change) -> Result<(), Finding> {
        let store = &Store::of(&input.node);
        let path = &format!("{}/snapshot.db", paths::STATE);
        match change {
            Change::Take(client, key) => take(ports, store, client, key, path).await,
            Change::Copy(to, key) => copy(ports, store, to, key, path).await,
            Change::Expire(holder, key) => holder.delete(ports, key).await,
        }
    }

    fn notes(input: &BackupsInput, clusters: &Self::Seen) -> Vec<Finding> {
        let mut notes = Vec::new();
        for cluster in clusters {
            if let Role::Leader(_, Some(Err(finding))) = &cluster.role {
                notes.push(
                    finding
                        .clone()
                        .with("meanwhile", "no snapshot is copied to `backups.copy_to`"),
                );
            }
            if let Role::Follower(Some(listing)) = &cluster.role
                && listing.time_until_overdue(&input.spec).is_none()
            {
                notes.push(overdue(&cluster.name, listing.newest(&input.spec)));
            }
        }
        notes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use agent_ports::{ApiAccess, Credential};

    /// In minutes, like every time here.
    const NOW: u64 = 600;

    fn time(minute: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(60 * minute)
    }

    fn listing(before_restore: &[u64], since_restore: &[u64]) -> Listing {
        let older = before_restore
            .iter()
            .map(|minute| Backup::new("main", time(*minute), "old"));
        let newer = since_restore
            .iter()
            .map(|minute| Backup::new("main", time(*minute), "new"));
        Listing {
            store: Store::new("s3://state".parse().unwrap(), "us-west-2"),
            backups: older.chain(newer).collect(),
            token: "new".parse().unwrap(),
            now: time(NOW),
        }
    }

    /// With a snapshot every hour, of which two are kept.
    fn changes(role: Role) -> Vec<String> {
        let spec = Backups {
            keep: 2,
            keep_hourly: 0,
            keep_daily: 0,
            ..Backups::default()
        };
        let client = Client(ApiAccess {
            endpoint: String::new(),
            server_name: None,
            ca: String::new(),
            credential: Credential::Anonymous,
        });
        let name = "main".parse().unwrap();
        match decide(&spec, &[ClusterSeen { name, client, role }]) {
            Next::Ready(..) => Vec::new(),
            Next::DoEach(lists) => lists.iter().flatten().map(Change::to_string).collect(),
            _ => panic!("no case expects this"),
        }
    }

    #[test]
    fn only_the_leader_deletes_and_only_the_oldest_of_its_own() {
        let key = |minute| Backup::new("main", time(minute), "new").key;
        let take = || format!("save a snapshot as {}", key(NOW));
        let delete = |minute| format!("delete s3://state/{}", key(minute));
        let leader = |minutes: &[u64]| Role::Leader(listing(&[], minutes), None);
        let cases = [
            ("none yet", leader(&[]), vec![take()]),
            ("not yet due", leader(&[481, 541]), vec![]),
            ("due, and none goes ahead of it", leader(&[480, 540]), vec![take()]),
            ("too many", leader(&[1, 2, 3, 590]), vec![delete(1), delete(2)]),
            ("due and too many", leader(&[1, 2, 3]), vec![take(), delete(1)]),
            ("from the future", leader(&[1, 2, 700, 800]), vec![take()]),
            (
                "before a restore",
                Role::Leader(listing(&[1, 2, 590], &[]), None),
                vec![take()],
            ),
            ("a follower", Role::Follower(Some(listing(&[], &[1, 2, 3]))), vec![]),
            ("a silent member", Role::Unknown, vec![]),
        ];
        for (case, role, expected) in cases {
            assert_eq!(changes(role), expected, "{case}");
        }
    }
}
