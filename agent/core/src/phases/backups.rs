//! Scheduled snapshots. Each etcd cluster's leader takes them, and the store itself says when the last one was.

use super::etcd::Serving;
use crate::config::Backups;
use crate::engine::{Next, Pace, Phase, PhaseId};
use crate::etcd::backups::{self, Backup};
use crate::etcd::client::Client;
use crate::fault::Fault;
use crate::finding::{Code, Finding};
use crate::node::Node;
use crate::ports::Ports;
use crate::{paths, status, text};
use std::{fmt, sync::Arc, time::Duration};

pub struct BackupsPhase;

pub struct Seen {
    acts: Vec<Act>,
    newest: Vec<String>,
}

#[derive(Clone)]
pub enum Act {
    Take(Client, String),
    Expire(String),
}

impl fmt::Display for Act {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Take(_, key) => write!(f, "save a snapshot as {key}"),
            Self::Expire(key) => write!(f, "delete {key}"),
        }
    }
}

type Input = (Backups, Arc<Node>, Serving);

fn failed(fault: Fault) -> Finding {
    Finding::new(Code::BackupFails, "etcd gives no snapshot").with("from", &fault.target).with_fault(&fault)
}

impl Phase for BackupsPhase {
    const ID: PhaseId = PhaseId::Backups;
    /// A retry may move gigabytes.
    const PACE: Pace = Pace { first: Duration::from_secs(15), eager: Duration::from_secs(15) };
    const IS_CHORE: bool = true;
    type In = Input;
    type Seen = Seen;
    type Act = Act;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, (spec, node, etcd): &Input) -> Result<Seen, Finding> {
        let (mut seen, mut expired) = (Seen { acts: Vec::new(), newest: Vec::new() }, Vec::new());
        for (seat, client) in &etcd.own {
            // A member that does not answer is the finding of the phase `etcd`.
            if client.is_leader(ports).await != Ok(true) {
                continue;
            }
            let (mut ours, now) = (backups::list(ports, &node.store, &seat.etcd.name).await?, ports.host.now());
            // Those from before a restore are never expired. One from the future, by a wrong clock, delays nothing.
            ours.retain(|backup| *backup.token == *seat.token && backup.taken <= now + spec.every.0);
            if ours.last().is_none_or(|last| last.taken + spec.every.0 <= now) {
                seen.acts.push(Act::Take(client.clone(), Backup::new(&seat.etcd.name, now, &seat.token).key));
            }
            seen.newest
                .extend(ours.last().map(|last| format!("{} at {}", seat.etcd.name, status::timestamp(last.taken))));
            ours.truncate(ours.len().saturating_sub(spec.keep as usize));
            expired.extend(ours.into_iter().map(|backup| Act::Expire(backup.key)));
        }
        seen.acts.extend(expired);
        Ok(seen)
    }

    fn decide(_: &Input, seen: &Seen) -> Next<Act, ()> {
        match (seen.acts.is_empty(), seen.newest.is_empty()) {
            (false, _) => Next::Do(seen.acts.clone()),
            (true, true) => Next::Ready((), "left to the leader".into()),
            (true, false) => Next::Ready((), text::list(&seen.newest)),
        }
    }

    async fn apply(&mut self, ports: &Ports, (_, node, _): &Input, act: &Act) -> Result<(), Finding> {
        match act {
            Act::Expire(key) => node.store.delete(ports, key).await,
            Act::Take(client, key) => {
                // On the root disk: filling that is bad, and filling etcd's own is worse.
                let path = format!("{}/snapshot.db", paths::STATE);
                ports.network.etcd_snapshot(&client.0, &path).await.map_err(failed)?;
                let uploaded = node.store.upload(ports, key, &path).await;
                ports.files.remove(&path).await?;
                uploaded
            }
        }
    }
}
