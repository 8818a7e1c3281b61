//! `cluster.toml`, and its last good copy.
//!
//! Until the node has been ready once, it follows the store, so that a corrected config heals it. From then on
//! it keeps its copy, so that an edit never restarts a fleet and a reboot needs no AWS.

use super::identity::Identity;
use crate::boot::BootConfig;
use crate::config::{self, Problem};
use crate::engine::{Board, Next, Pace, Phase, PhaseId};
use crate::finding::{Code, Finding};
use crate::node::Node;
use crate::ports::Ports;
use crate::store::{CLUSTER_CONFIG, Store};
use crate::{state, text};
use serde::{Deserialize, Serialize};
use std::{fmt, sync::Arc, time::Duration};

#[derive(Clone, Serialize, Deserialize)]
pub struct Kept {
    pub boot: BootConfig,
    pub text: String,
    converged: bool,
}

impl state::Record for Kept {
    const FILE: &str = "config.json";
}

pub struct ConfigPhase {
    board: Board,
    /// The agent has just started, or has just fetched its copy.
    copy_is_fresh: bool,
    rest: Duration,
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
        write!(f, "{verb} {}/{CLUSTER_CONFIG} ({})", self.0.boot.store, digest(&self.0.text))
    }
}

fn digest(text: &str) -> String {
    format!("sha256 {:.12}", text::sha256_hex(text))
}

impl ConfigPhase {
    pub fn new(board: &Board) -> Self {
        Self { board: board.clone(), copy_is_fresh: true, rest: Duration::ZERO }
    }
}

pub fn read(identity: &Identity, bytes: &[u8]) -> Result<(Kept, Arc<Node>), Finding> {
    let Identity { instance, boot, resources } = identity;
    let invalid = |problems: Vec<Problem>| {
        let mut problems = problems.iter().take(5);
        let first = Finding::new(Code::ConfigInvalid, problems.next().map(Problem::to_string).unwrap_or_default());
        problems.fold(first, |finding, problem| finding.with("also", problem))
    };
    let checked = config::load(&format!("{}/{CLUSTER_CONFIG}", boot.store), bytes).map_err(invalid)?;
    let node =
        config::describe(&checked.config, boot, instance, *resources).map_err(|problem| invalid(vec![problem]))?;
    Ok((Kept { boot: boot.clone(), text: text::decode(bytes).unwrap_or_default(), converged: false }, Arc::new(node)))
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
        let kept = match kept.map(|kept| (read(identity, kept.text.as_bytes()), kept)) {
            Some((Ok((_, node)), kept)) => Some((kept, node)),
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
        let store = Store { url: identity.boot.store.clone(), region: identity.instance.region.clone() };
        let offered = match urgent {
            true => None,
            false => Some(store.require(ports, CLUSTER_CONFIG).await.and_then(|bytes| read(identity, &bytes))),
        };
        self.copy_is_fresh = kept.is_none() && matches!(offered, Some(Ok(_)));
        self.rest = Duration::from_secs(match &offered {
            Some(Ok(_)) if converged => 300,
            Some(Err(_)) if converged => 60,
            _ => 10,
        });
        if let Some((_, node)) = &kept {
            self.board.set_reporting(node.reporting.clone(), store);
            self.board.describe(|it| (it.cluster, it.name) = (Some(node.cluster.to_string()), Some(node.name.clone())));
        }
        Ok(Seen { kept, offered, node_is_ready })
    }

    fn decide(_: &Identity, seen: &Seen) -> Next<Keep, Arc<Node>> {
        match (&seen.kept, &seen.offered) {
            (Some((kept, _)), _) if !kept.converged && seen.node_is_ready => {
                Next::act(Keep(Kept { converged: true, ..kept.clone() }))
            }
            (Some((kept, _)), Some(Ok((new, _)))) if !kept.converged && new.text != kept.text => {
                Next::act(Keep(new.clone()))
            }
            (Some((kept, node)), _) => {
                Next::Ready(node.clone(), format!("{} ({})", kept.boot.store, digest(&kept.text)))
            }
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
            (Some((kept, _)), Some(Ok((new, _)))) if kept.converged && new.text != kept.text => vec![
                Finding::new(Code::ConfigPending, "the store has a new cluster.toml, which this node has not taken")
                    .with("in use", digest(&kept.text))
                    .with("in the store", digest(&new.text)),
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
