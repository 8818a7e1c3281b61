//! Scheduled snapshots. Each etcd cluster's leader takes them, and the store itself says when the last one was.
//!
//! The other members only watch the age of the newest, since a leader whose agent is dead cannot report itself.

use super::etcd::Serving;
use agent_clients::etcd::backups::{self, Backup};
use agent_clients::etcd::client::Client;
use agent_clients::store::Store;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::finding::{Code, Finding};
use agent_model::plan::NodePlan;
use agent_model::values::Backups;
use agent_model::{status, text};
use agent_ports::fault::Fault;
use agent_ports::names::Label;
use agent_ports::{Ports, paths};
use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};
use std::{fmt, sync::Arc};
use tokio::time::Instant;

#[derive(Default)]
pub struct BackupsPhase {
    /// By etcd cluster, when a member that does not lead it next lists its snapshots.
    next_check: BTreeMap<Label, Instant>,
}

#[derive(Default)]
pub struct Seen {
    changes: Vec<Change>,
    /// A few words on each etcd cluster.
    details: Vec<String>,
    overdue: Vec<Finding>,
}

#[derive(Clone)]
pub enum Change {
    Take(Client, String),
    Expire(String),
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Take(_, key) => write!(f, "save a snapshot as {key}"),
            Self::Expire(key) => write!(f, "delete {key}"),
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
    type Seen = Seen;
    type Change = Change;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, input: &BackupsInput) -> Result<Seen, Finding> {
        let BackupsInput { spec, node, etcd } = input;
        let every = spec.every.0;
        let overdue_after = 2 * every;
        let mut seen = Seen::default();
        let mut expired = Vec::new();
        for (member, client) in &etcd.local {
            let name = &member.etcd.name;
            // A member that does not answer is the finding of the phase `etcd`.
            let Ok(is_leader) = client.is_leader(ports).await else {
                seen.details.push(format!("{name} does not say who leads it"));
                continue;
            };
            let next_check = self
                .next_check
                .entry(name.clone())
                .or_insert_with(|| Instant::now() + overdue_after);
            if !is_leader {
                seen.details.push(format!("{name} is left to its leader"));
                if Instant::now() < *next_check {
                    continue;
                }
            }
            let mut ours = backups::list(ports, &Store::of(node), name).await?;
            let now = ports.host.now();
            // Those from before a restore are never expired. One from the future, by a wrong clock, delays nothing.
            ours.retain(|backup| *backup.token == *member.token && backup.taken <= now + every);
            let newest = ours.last().map(|backup| backup.taken);
            if !is_leader {
                match newest.and_then(|newest| (newest + overdue_after).duration_since(now).ok()) {
                    Some(left) => *next_check = Instant::now() + left,
                    None => seen.overdue.push(overdue(name, newest)),
                }
                continue;
            }
            if newest.is_none_or(|newest| newest + every <= now) {
                seen.changes
                    .push(Change::Take(client.clone(), Backup::new(name, now, &member.token).key));
            }
            if let Some(newest) = newest {
                seen.details.push(format!("{name} at {}", status::timestamp(newest)));
            }
            // All but the newest `keep` expire.
            ours.truncate(ours.len().saturating_sub(spec.keep as usize));
            expired.extend(ours.into_iter().map(|backup| Change::Expire(backup.key)));
        }
        seen.changes.extend(expired);
        Ok(seen)
    }

    fn decide(_: &BackupsInput, seen: &Seen) -> Next<Change, ()> {
        if seen.changes.is_empty() {
            return Next::Ready((), text::list(&seen.details));
        }
        Next::in_any_order(seen.changes.clone())
    }

    async fn apply(&mut self, ports: &Ports, input: &BackupsInput, change: &Change) -> Result<(), Finding> {
        let node = &input.node;
        match change {
            Change::Expire(key) => Store::of(node).delete(ports, key).await,
            Change::Take(client, key) => {
                // On the root disk: filling that is bad, and filling etcd's own is worse.
                let path = format!("{}/snapshot.db", paths::STATE);
                ports.network.etcd_snapshot(&client.0, &path).await.map_err(failed)?;
                let uploaded = Store::of(node).upload(ports, key, &path).await;
                ports.files.remove(&path).await?;
                uploaded
            }
        }
    }

    fn notes(_: &BackupsInput, seen: &Seen) -> Vec<Finding> {
        seen.overdue.clone()
    }
}
