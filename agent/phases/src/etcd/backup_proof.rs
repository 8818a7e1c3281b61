//! Restoring the newest snapshot as a test: from the store, with the members' own etcdutl, into a scratch directory.

use super::etcd::Serving;
use crate::shared::images;
use agent_clients::etcd::backups::{self, Proof};
use agent_clients::store::Store;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::finding::{Code, Finding};
use agent_model::plan::{EtcdCluster, NodePlan};
use agent_model::status::timestamp;
use agent_ports::{Content, Ports, SCRATCH_PREFIX, paths};
use std::{fmt, sync::Arc, time::Duration};
use tokio::time::Instant;

/// Between two tries, which may each move gigabytes, and before the first, so that it does not slow a boot.
const LONGEST_REST: Duration = Duration::from_secs(3600);

pub struct BackupProofPhase {
    resting_since: Instant,
    rest: Duration,
    failure: Option<Finding>,
}

impl Default for BackupProofPhase {
    fn default() -> Self {
        Self {
            resting_since: Instant::now(),
            rest: LONGEST_REST,
            failure: None,
        }
    }
}

#[derive(PartialEq)]
pub struct ProofInput {
    every: Duration,
    node: Arc<NodePlan>,
    etcd: Serving,
}

pub struct Seen {
    due: Vec<(EtcdCluster, String)>,
    failure: Option<Finding>,
}

/// Each etcd cluster, with its snapshot's key.
pub struct Prove(Vec<(EtcdCluster, String)>);

impl fmt::Display for Prove {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "restore {} as a test",
            agent_model::text::list(self.0.iter().map(|(_, key)| key))
        )
    }
}

async fn restore_into(ports: &Ports, node: &NodePlan, image: &str, key: &str, scratch: &str) -> Result<(), Finding> {
    let snapshot = format!("{scratch}/snapshot.db");
    // A download does not make its directory.
    ports.files.write(&snapshot, &Content::private("")).await?;
    Store::of(node).download(ports, key, &snapshot).await?;
    images::pull(ports, node, image).await?;
    let data = format!("--data-dir={scratch}/data");
    let database = format!("{scratch}/data/member/snap/db");
    // The first checks the hash. The second checks the pages of the restored database, and reads every key.
    for words in [vec!["restore", &snapshot, &data], vec!["status", &database]] {
        let command = Vec::from_iter(["etcdutl", "snapshot"].into_iter().chain(words).map(String::from));
        ports.host.run_in_image(image, scratch, &command).await?;
    }
    Ok(())
}

async fn prove(ports: &Ports, node: &NodePlan, cluster: &EtcdCluster, key: &str) -> Result<(), Finding> {
    let scratch = format!("{}/{SCRATCH_PREFIX}proof", paths::STATE);
    ports.files.remove_scratch(&scratch).await?;
    let restored = restore_into(ports, node, &cluster.image, key, &scratch).await;
    ports.files.remove_scratch(&scratch).await?;
    restored?;
    let proof = Proof {
        snapshot: key.into(),
        time: timestamp(ports.host.now()),
    };
    proof.write(ports, &Store::of(node), &cluster.name).await
}

impl NodePhase for BackupProofPhase {
    type Reads = Serving;

    fn is_needed(node: &NodePlan) -> bool {
        node.is_member() && node.backups().is_some()
    }

    fn input(node: Arc<NodePlan>, etcd: Self::Reads) -> Option<Self::In> {
        let every = node.backups()?.prove_every.0;
        Some(ProofInput { every, node, etcd })
    }
}

impl Phase for BackupProofPhase {
    const INFO: Info = Info::new("backup-proof", Pace::SCARCE).in_background();
    type In = ProofInput;
    type Seen = Seen;
    type Change = Prove;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, input: &ProofInput) -> Result<Seen, Finding> {
        self.rest = input.every.min(LONGEST_REST);
        let store = &Store::of(&input.node);
        let mut due = Vec::new();
        if self.resting_since.elapsed() >= self.rest {
            self.failure = None;
            for (member, client) in &input.etcd.local {
                let name = &member.etcd.name;
                let is_leader = client.database(ports).await.is_ok_and(|database| database.is_leader);
                let age = Proof::read(ports, store, name)
                    .await?
                    .and_then(|proof| proof.age(ports.host.now()));
                if is_leader && age.is_none_or(|age| age >= input.every) {
                    let newest = backups::list(ports, store, name).await?.pop();
                    due.extend(newest.map(|backup| (member.etcd.clone(), backup.key)));
                }
            }
        }
        let failure = self.failure.clone();
        Ok(Seen { due, failure })
    }

    fn decide(_: &ProofInput, seen: &Seen) -> Next<Prove, ()> {
        if seen.due.is_empty() {
            return Next::Ready((), "no test of a restore is due here".into());
        }
        Next::change(Prove(seen.due.clone()))
    }

    async fn apply(&mut self, ports: &Ports, input: &ProofInput, Prove(due): &Prove) -> Result<(), Finding> {
        for (cluster, key) in due {
            if let Err(cause) = prove(ports, &input.node, cluster, key).await {
                let finding = Finding::new(Code::BackupUnproved, format!("{key} could not be restored as a test"));
                self.failure = Some(finding.with("error", cause.described()));
            }
        }
        self.resting_since = Instant::now();
        Ok(())
    }

    fn notes(_: &ProofInput, seen: &Seen) -> Vec<Finding> {
        Vec::from_iter(seen.failure.clone())
    }

    fn recheck_after(&self) -> Duration {
        self.rest / 6
    }
}
