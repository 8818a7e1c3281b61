//! `cluster.toml`, and its last good copy.
//!
//! Until the node has been ready once, it follows the store, so that a corrected config heals it. From then on
//! it keeps its copy, so that an edit never restarts a fleet and a reboot needs no AWS.

use super::identity::Identity;
use crate::boot::BootConfig;
use crate::config::{self, ClusterConfig, Problem, Role};
use crate::engine::{Board, Next, Pace, Phase, PhaseId};
use crate::finding::{Code, Finding};
use crate::node::Node;
use crate::ports::Ports;
use crate::store::{self, CLUSTER_CONFIG, Store};
use crate::{state, text};
use serde::{Deserialize, Serialize};
use std::{fmt, sync::Arc, time::Duration};

#[derive(Clone, Serialize, Deserialize)]
pub struct Kept {
    pub boot: BootConfig,
    pub text: String,
    converged: bool,
    /// The agent runs the control plane. A copy from before it could has no such field.
    #[serde(default)]
    managed: bool,
}

impl Kept {
    fn differs_from(&self, other: &Self) -> bool {
        (&self.text, self.managed) != (&other.text, other.managed)
    }

    fn summary(&self) -> String {
        format!("sha256 {:.12}{}", text::sha256_hex(&self.text), if self.managed { ", managed" } else { "" })
    }
}

impl state::Record for Kept {
    const FILE: &str = "config.json";
}

pub struct ConfigPhase {
    board: Board,
    /// The agent has just started, or has just fetched its copy.
    copy_is_fresh: bool,
    rest: Duration,
    parsed: Parsed,
}

pub struct Seen {
    kept: Option<(Kept, Arc<Node>)>,
    /// What the store holds, if it was asked.
    offered: Option<Result<(Kept, Arc<Node>), Finding>>,
    node_is_ready: bool,
}

pub struct Keep(Kept);

impl fmt::Display for Keep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = if self.0.converged { "hold on to" } else { "take" };
        write!(f, "{verb} {}/{CLUSTER_CONFIG} ({})", self.0.boot.store, self.0.summary())
    }
}

impl ConfigPhase {
    pub fn new(board: &Board) -> Self {
        Self { board: board.clone(), copy_is_fresh: true, rest: Duration::ZERO, parsed: Parsed::default() }
    }
}

fn invalid(problems: Vec<Problem>) -> Finding {
    let mut problems = problems.iter().take(5);
    let first = Finding::new(Code::ConfigInvalid, problems.next().map(Problem::to_string).unwrap_or_default());
    problems.fold(first, |finding, problem| finding.with("also", problem))
}

/// The last file that was valid. Nearly every pass meets the same one.
#[derive(Default)]
struct Parsed(Option<(Vec<u8>, ClusterConfig)>);

impl Parsed {
    fn load(&mut self, boot: &BootConfig, bytes: &[u8]) -> Result<&ClusterConfig, Finding> {
        let config = match self.0.take_if(|(known, _)| known == bytes) {
            Some((_, config)) => config,
            None => config::load(&format!("{}/{CLUSTER_CONFIG}", boot.store), bytes).map_err(invalid)?.config,
        };
        Ok(&self.0.insert((bytes.into(), config)).1)
    }
}

fn describe(identity: &Identity, config: &ClusterConfig, managed: bool) -> Result<Arc<Node>, Finding> {
    let node = config::describe(config, &identity.boot, &identity.instance, identity.resources, managed);
    node.map(Arc::new).map_err(|problem| invalid(vec![problem]))
}

async fn offer(
    ports: &Ports,
    identity: &Identity,
    old: Option<&Kept>,
    parsed: &mut Parsed,
) -> Result<(Kept, Arc<Node>), Finding> {
    let (boot, store) = (&identity.boot, Store::new(identity.boot.store.clone(), &identity.instance.region));
    let bytes = store.require(ports, CLUSTER_CONFIG).await?;
    let config = parsed.load(boot, &bytes)?;
    let matters = config.groups.get(&boot.group).is_some_and(|group| group.role != Role::Worker);
    // Keys that go missing do not make a cluster someone else's.
    let was_managed = config.is_managed().is_none() && old.is_some_and(|old| old.managed);
    let managed = matters && (was_managed || is_managed(ports, &store, config).await?);
    let kept = Kept { boot: boot.clone(), text: text::decode(&bytes).unwrap_or_default(), converged: false, managed };
    Ok((kept, describe(identity, config, managed)?))
}

/// Whether the agent runs the control plane. A store with a CA and none of its keys is for joining someone else's.
pub async fn is_managed(ports: &Ports, store: &Store, config: &ClusterConfig) -> Result<bool, Finding> {
    if let Some(stated) = config.is_managed() {
        return Ok(stated);
    }
    match store.list(ports, "pki/").await {
        Ok(keys) if keys.iter().any(|key| format!("{key}/").starts_with(store::PRIVATE)) => Ok(true),
        // With nothing there yet, waiting for the keys is safe, and marking new volumes as used is not.
        Ok(keys) => Ok(keys.is_empty() && config.groups.values().any(|group| group.role == Role::ControlPlane)),
        // A role that may neither list nor read keys was made for joining.
        Err(denied) if denied.code() == Code::PermissionDenied => {
            match store.get(ports, &crate::etcd::authority_key(config::MAIN_ETCD)).await {
                Err(it) if matches!(it.code(), Code::StoreDenied | Code::StoreObjectMissing) => Ok(false),
                key => Ok(key?.is_some()),
            }
        }
        Err(finding) => Err(finding),
    }
}

impl Phase for ConfigPhase {
    const ID: PhaseId = PhaseId::Config;
    const PACE: Pace = Pace::REMOTE;
    type In = Identity;
    type Seen = Seen;
    type Act = Keep;
    type Out = Arc<Node>;

    async fn observe(&mut self, ports: &Ports, identity: &Identity) -> Result<Seen, Finding> {
        let node_is_ready = self.board.is_ready();
        let kept = state::load::<Kept>(ports, &identity.instance.id).await?.filter(|kept| kept.boot == identity.boot);
        let mut node =
            |kept: &Kept| describe(identity, self.parsed.load(&kept.boot, kept.text.as_bytes())?, kept.managed);
        let kept = match kept.map(|kept| (node(&kept), kept)) {
            Some((Ok(node), kept)) => Some((kept, node)),
            // Falling back to the store would let an upgrade of the agent roll out a pending config.
            Some((Err(finding), Kept { converged: true, .. })) => {
                let summary = format!("this agent cannot use the config in {}/config.json", crate::paths::STATE);
                return Err(Finding::new(Code::StateUnreadable, summary).with("error", finding));
            }
            Some((Err(_), _)) | None => None,
        };
        let converged = kept.as_ref().is_some_and(|(kept, _)| kept.converged);
        // With a copy in hand, neither starting on it nor holding on to it waits for S3.
        let urgent = kept.is_some() && (self.copy_is_fresh || (node_is_ready && !converged));
        let offered = match urgent {
            true => None,
            false => Some(offer(ports, identity, kept.as_ref().map(|(kept, _)| kept), &mut self.parsed).await),
        };
        self.copy_is_fresh = kept.is_none() && matches!(offered, Some(Ok(_)));
        self.rest = Duration::from_secs(match &offered {
            Some(Ok(_)) if converged => 300,
            Some(Err(_)) if converged => 60,
            _ => 10,
        });
        if let Some((_, node)) = &kept {
            self.board.set_node(node.clone());
        }
        Ok(Seen { kept, offered, node_is_ready })
    }

    fn decide(_: &Identity, seen: &Seen) -> Next<Keep, Arc<Node>> {
        match (&seen.kept, &seen.offered) {
            (Some((kept, _)), _) if !kept.converged && seen.node_is_ready => {
                Next::act(Keep(Kept { converged: true, ..kept.clone() }))
            }
            (Some((kept, _)), Some(Ok((new, _)))) if !kept.converged && new.differs_from(kept) => {
                Next::act(Keep(new.clone()))
            }
            (Some((kept, node)), _) => Next::Ready(node.clone(), format!("{} ({})", kept.boot.store, kept.summary())),
            (None, Some(Ok((new, _)))) => Next::act(Keep(new.clone())),
            (None, Some(Err(finding))) => Next::Wait(finding.clone()),
            (None, None) => Next::Do(Vec::new()),
        }
    }

    async fn apply(&mut self, ports: &Ports, identity: &Identity, Keep(kept): &Keep) -> Result<(), Finding> {
        state::save(ports, &identity.instance.id, kept).await
    }

    fn notes(_: &Identity, seen: &Seen) -> Vec<Finding> {
        match (&seen.kept, &seen.offered) {
            (Some(_), Some(Err(finding))) => {
                vec![finding.clone().with("meanwhile", "the node uses its last good config")]
            }
            (Some((kept, _)), Some(Ok((new, _)))) if kept.converged && new.differs_from(kept) => vec![
                Finding::new(Code::ConfigPending, "the store has a new cluster.toml, which this node has not taken")
                    .with("in use", kept.summary())
                    .with("in the store", new.summary()),
            ],
            _ => Vec::new(),
        }
    }

    fn preview(_: &Identity, seen: &Seen) -> Option<Arc<Node>> {
        Some(seen.offered.as_ref()?.as_ref().ok()?.1.clone())
    }

    fn is_bookkeeping(Keep(kept): &Keep) -> bool {
        kept.converged
    }

    fn rest(&self) -> Duration {
        self.rest
    }
}
