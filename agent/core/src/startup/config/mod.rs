//! The node's config, and its last good copy.
//!
//! Until the node has been ready once, it follows the store, so that a corrected config heals it. From then on
//! it keeps its copy, so that an edit never restarts a fleet and a reboot needs no AWS. A config that `agent apply`
//! asks for is on trial, with the old one beside it in the same file, so no crash can lose the way back.

mod offer;

pub use offer::{Reader, describe, is_managed};

use super::handle::Handle;
use super::identity::Identity;
use super::saved_config::{RolledBack, SavedConfig, Trial};
use agent_clients::state;
use agent_engine::{Heading, Progress, Waker};
use agent_engine::{Info, Next, Pace, Phase};
use agent_model::finding::{Code, Finding};
use agent_model::plan::NodePlan;
use agent_model::{deadline, text};
use agent_ports::Ports;
use std::time::{Duration, SystemTime};
use std::{fmt, sync::Arc};
use tokio::time::Instant;

/// The API server goes on calling a Node Ready for most of this after its kubelet has fallen silent.
pub const SETTLES: Duration = Duration::from_secs(60);

pub struct ConfigPhase {
    handle: Handle,
    progress: Progress,
    /// The agent has just started, or has just fetched its copy.
    copy_is_fresh: bool,
    rest: Duration,
    reader: Reader,
    /// Readiness from before this may be the old config's.
    changed: Instant,
}

pub struct Seen {
    saved: Option<(SavedConfig, Arc<NodePlan>)>,
    /// What the store holds, if it was asked.
    offered: Option<Result<(SavedConfig, Arc<NodePlan>), Finding>>,
    requested: Option<(SavedConfig, Arc<NodePlan>)>,
    node_is_ready: bool,
    /// How a trial has ended: well, or with this in the way.
    verdict: Option<Result<(), String>>,
}

pub enum Change {
    Take(SavedConfig),
    Hold(SavedConfig),
    Try(SavedConfig),
    RollBack(SavedConfig),
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (verb, saved) = match self {
            Self::Take(saved) => ("take", saved),
            Self::Hold(saved) => ("hold on to", saved),
            Self::Try(saved) => ("try", saved),
            Self::RollBack(saved) => ("go back to the last good", saved),
        };
        write!(
            f,
            "{verb} {} of {} ({})",
            saved.boot.document(),
            saved.boot,
            saved.summary()
        )
    }
}

impl ConfigPhase {
    pub fn new(handle: &Handle) -> Self {
        Self {
            handle: handle.clone(),
            progress: Progress::of(&handle.board),
            copy_is_fresh: true,
            rest: Duration::ZERO,
            reader: Reader::default(),
            changed: Instant::now(),
        }
    }

    /// Has the agent behind `handle` try a config. Its status shows that config from now on.
    pub fn request(handle: &Handle, config: SavedConfig) {
        Heading::of(&handle.board).set_config(config.status());
        handle.requested_config.set(Some(config));
        Waker::of::<Self>(&handle.board).wake();
    }

    fn publish(&self, saved: &SavedConfig, node: &Arc<NodePlan>) {
        let heading = Heading::of(&self.handle.board);
        heading.describe(|status| {
            status.cluster = Some(node.cluster.to_string());
            status.name = Some(node.name.clone());
        });
        heading.set_config(self.handle.requested_config.lock().as_ref().unwrap_or(saved).status());
        self.handle.plan.set(Some(node.clone()));
    }

    /// A node that is ready when time is up gets to finish settling.
    fn verdict(&self, trial: &Trial, now: SystemTime) -> Option<Result<(), String>> {
        match self.progress.ready_for() {
            Some(ready) => (ready.min(self.changed.elapsed()) >= SETTLES).then_some(Ok(())),
            None => deadline::has_passed(trial.began, trial.ends, now).then(|| Err(self.progress.holdup(now))),
        }
    }
}

impl Phase for ConfigPhase {
    const INFO: Info = Info::new("config", Pace::REMOTE).watches_readiness();
    type In = Identity;
    type Seen = Seen;
    type Change = Change;
    type Out = Arc<NodePlan>;

    async fn observe(&mut self, ports: &Ports, identity: &Identity) -> Result<Seen, Finding> {
        let node_is_ready = self.progress.ready_for().is_some();
        let saved = match SavedConfig::load(ports, &identity.instance.id, &identity.boot)
            .await?
            .map(|saved| (self.reader.node(identity, &saved), saved))
        {
            Some((Ok(node), saved)) => Some((saved, node)),
            // Falling back to the store would let an upgrade of the agent roll out a pending config.
            Some((Err(finding), SavedConfig { converged: true, .. })) => {
                let summary = format!(
                    "this agent cannot use the config in {}/config.json",
                    agent_ports::paths::STATE
                );
                let fix = format!(
                    "Install the agent that saved it. Or else: {}",
                    <SavedConfig as state::Record>::IF_DAMAGED
                );
                return Err(Finding::new(Code::StateUnreadable, summary)
                    .with("error", finding)
                    .fixed_by(fix));
            }
            Some((Err(_), _)) | None => None,
        };
        let copy = saved.as_ref().map(|(saved, _)| saved);
        let (converged, trial) = (
            copy.is_some_and(|it| it.converged),
            copy.and_then(|it| it.trial.as_ref()),
        );
        let requested = self
            .handle
            .requested_config
            .get()
            .and_then(|it| Some((it.clone(), self.reader.node(identity, &it).ok()?)));
        // With a copy in hand, neither starting on it, holding on to it nor going back to it waits for S3.
        let is_busy = requested.is_some() || trial.is_some();
        let offered = match copy.is_some() && (self.copy_is_fresh || is_busy || (node_is_ready && !converged)) {
            true => None,
            false => Some(self.reader.offer(ports, identity, copy).await),
        };
        self.copy_is_fresh = saved.is_none() && matches!(offered, Some(Ok(_)));
        self.rest = Duration::from_secs(match &offered {
            Some(Ok(_)) if converged => 300,
            Some(Err(_)) if converged => 60,
            _ if is_busy => 2,
            _ => 10,
        });
        if let Some((saved, node)) = &saved {
            self.publish(saved, node);
        }
        let verdict = trial.and_then(|trial| self.verdict(trial, ports.host.now()));
        Ok(Seen {
            saved,
            offered,
            requested,
            node_is_ready,
            verdict,
        })
    }

    fn decide(_: &Identity, seen: &Seen) -> Next<Change, Arc<NodePlan>> {
        let (saved, node) = match (&seen.requested, &seen.saved, &seen.offered) {
            (Some((requested, _)), ..) => return Next::change(Change::Try(requested.clone())),
            (None, Some(saved), _) => saved,
            (None, None, Some(Ok((new, _)))) => return Next::change(Change::Take(new.clone())),
            (None, None, Some(Err(finding))) => return Next::Wait(finding.clone()),
            (None, None, None) => return Next::LookAgain,
        };
        let held = || SavedConfig {
            converged: true,
            trial: None,
            ..saved.clone()
        };
        match (saved.trial.as_ref().zip(seen.verdict.as_ref()), &seen.offered) {
            (Some((_, Ok(()))), _) => Next::change(Change::Hold(held())),
            (Some((_, Err(why))), _) => {
                let rolled_back = Some(RolledBack {
                    sha256: text::sha256_hex(&saved.text),
                    why: why.clone(),
                });
                Next::change(Change::RollBack(SavedConfig {
                    converged: true,
                    rolled_back,
                    ..saved.last_good()
                }))
            }
            (None, _) if !saved.converged && seen.node_is_ready => Next::change(Change::Hold(held())),
            (None, Some(Ok((new, _)))) if !saved.converged && new.differs_from(saved) => {
                Next::change(Change::Take(new.clone()))
            }
            (None, _) => Next::Ready(node.clone(), format!("{} ({})", saved.boot, saved.summary())),
        }
    }

    async fn apply(&mut self, ports: &Ports, identity: &Identity, change: &Change) -> Result<(), Finding> {
        let (Change::Take(saved) | Change::Hold(saved) | Change::Try(saved) | Change::RollBack(saved)) = change;
        self.changed = Instant::now();
        state::save(ports, &identity.instance.id, saved).await?;
        if matches!(change, Change::Try(_)) {
            // A request that came in meanwhile stays.
            self.handle
                .requested_config
                .lock()
                .take_if(|requested| !requested.differs_from(saved));
        }
        self.copy_is_fresh |= matches!(change, Change::RollBack(_));
        Ok(())
    }

    fn notes(_: &Identity, seen: &Seen) -> Vec<Finding> {
        let Some((saved, node)) = &seen.saved else {
            return Vec::new();
        };
        let (document, mut notes) = (saved.boot.document(), Vec::new());
        if !node.unsupported.is_empty() {
            let summary = format!("this node runs without a part of {document}, and a new one would be refused");
            let finding = Finding::new(Code::NotCarriedOut, summary);
            notes.push(
                node.unsupported
                    .iter()
                    .fold(finding, |finding, what| finding.with("left out", what)),
            );
        }
        notes.extend(match &seen.offered {
            Some(Err(finding)) => Some(finding.clone().with("meanwhile", "the node uses its last good config")),
            Some(Ok((new, _))) if saved.converged && new.differs_from(saved) => {
                let finding = match saved
                    .rolled_back
                    .as_ref()
                    .filter(|it| it.sha256 == text::sha256_hex(&new.text))
                {
                    Some(it) => Finding::new(
                        Code::ConfigRolledBack,
                        format!("this node tried the new {document}, and went back"),
                    )
                    .with("because", &it.why),
                    None => Finding::new(
                        Code::ConfigPending,
                        format!("there is a new {document}, which this node has not taken"),
                    ),
                };
                Some(
                    finding
                        .with("in use", saved.summary())
                        .with("in the store", new.summary()),
                )
            }
            Some(Ok(_)) | None => None,
        });
        notes
    }

    fn preview(_: &Identity, seen: &Seen) -> Option<Arc<NodePlan>> {
        let offered = seen.offered.as_ref().and_then(|offered| offered.as_ref().ok());
        Some(seen.requested.as_ref().or(offered).or(seen.saved.as_ref())?.1.clone())
    }

    fn keeps_ready(change: &Change) -> bool {
        matches!(change, Change::Hold(_))
    }

    fn recheck_after(&self) -> Duration {
        self.rest
    }
}
