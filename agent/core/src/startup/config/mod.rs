//! The node's config, and its last good copy.
//!
//! Until the node has been ready once, it follows the store, so that a corrected config heals it. From then on
//! it keeps its copy, so that an edit never restarts a fleet and a reboot needs no AWS. A config that `agent apply`
//! asks for is on trial, with the old one beside it in the same file, so no crash can lose the way back.

mod offer;

pub use offer::{Reader, describe, is_managed};

use super::handle::Handle;
use super::identity::Identity;
use super::saved_config::{Kept, RolledBack, Trial};
use agent_clients::state;
use agent_engine::{Heading, Progress, Waker};
use agent_engine::{Info, Next, Pace, Phase};
use agent_model::finding::{Code, Finding};
use agent_model::plan::Node;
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
    kept: Option<(Kept, Arc<Node>)>,
    /// What the store holds, if it was asked.
    offered: Option<Result<(Kept, Arc<Node>), Finding>>,
    requested: Option<(Kept, Arc<Node>)>,
    node_is_ready: bool,
    /// How a trial has ended: well, or with this in the way.
    verdict: Option<Result<(), String>>,
}

pub enum Act {
    Take(Kept),
    Hold(Kept),
    Try(Kept),
    RollBack(Kept),
}

impl fmt::Display for Act {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (verb, kept) = match self {
            Self::Take(kept) => ("take", kept),
            Self::Hold(kept) => ("hold on to", kept),
            Self::Try(kept) => ("try", kept),
            Self::RollBack(kept) => ("go back to the last good", kept),
        };
        write!(f, "{verb} {} of {} ({})", kept.boot.document(), kept.boot, kept.summary())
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
    pub fn request(handle: &Handle, config: Kept) {
        Heading::of(&handle.board).set_config(config.status());
        handle.requested_config.set(Some(config));
        Waker::of::<Self>(&handle.board).wake();
    }

    fn publish(&self, saved: &Kept, node: &Arc<Node>) {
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
    type Act = Act;
    type Out = Arc<Node>;

    async fn observe(&mut self, ports: &Ports, identity: &Identity) -> Result<Seen, Finding> {
        let node_is_ready = self.progress.ready_for().is_some();
        let kept = match Kept::load(ports, &identity.instance.id, &identity.boot)
            .await?
            .map(|kept| (self.reader.node(identity, &kept), kept))
        {
            Some((Ok(node), kept)) => Some((kept, node)),
            // Falling back to the store would let an upgrade of the agent roll out a pending config.
            Some((Err(finding), Kept { converged: true, .. })) => {
                let summary = format!("this agent cannot use the config in {}/config.json", agent_ports::paths::STATE);
                let fix = format!("Install the agent that saved it. Or else: {}", <Kept as state::Record>::IF_DAMAGED);
                return Err(Finding::new(Code::StateUnreadable, summary).with("error", finding).fixed_by(fix));
            }
            Some((Err(_), _)) | None => None,
        };
        let copy = kept.as_ref().map(|(kept, _)| kept);
        let (converged, trial) = (copy.is_some_and(|it| it.converged), copy.and_then(|it| it.trial.as_ref()));
        let requested =
            self.handle.requested_config.get().and_then(|it| Some((it.clone(), self.reader.node(identity, &it).ok()?)));
        // With a copy in hand, neither starting on it, holding on to it nor going back to it waits for S3.
        let is_busy = requested.is_some() || trial.is_some();
        let offered = match copy.is_some() && (self.copy_is_fresh || is_busy || (node_is_ready && !converged)) {
            true => None,
            false => Some(self.reader.offer(ports, identity, copy).await),
        };
        self.copy_is_fresh = kept.is_none() && matches!(offered, Some(Ok(_)));
        self.rest = Duration::from_secs(match &offered {
            Some(Ok(_)) if converged => 300,
            Some(Err(_)) if converged => 60,
            _ if is_busy => 2,
            _ => 10,
        });
        if let Some((kept, node)) = &kept {
            self.publish(kept, node);
        }
        let verdict = trial.and_then(|trial| self.verdict(trial, ports.host.now()));
        Ok(Seen { kept, offered, requested, node_is_ready, verdict })
    }

    fn decide(_: &Identity, seen: &Seen) -> Next<Act, Arc<Node>> {
        let (kept, node) = match (&seen.requested, &seen.kept, &seen.offered) {
            (Some((requested, _)), ..) => return Next::act(Act::Try(requested.clone())),
            (None, Some(kept), _) => kept,
            (None, None, Some(Ok((new, _)))) => return Next::act(Act::Take(new.clone())),
            (None, None, Some(Err(finding))) => return Next::Wait(finding.clone()),
            (None, None, None) => return Next::LookAgain,
        };
        let held = || Kept { converged: true, trial: None, ..kept.clone() };
        match (kept.trial.as_ref().zip(seen.verdict.as_ref()), &seen.offered) {
            (Some((_, Ok(()))), _) => Next::act(Act::Hold(held())),
            (Some((_, Err(why))), _) => {
                let rolled_back = Some(RolledBack { sha256: text::sha256_hex(&kept.text), why: why.clone() });
                Next::act(Act::RollBack(Kept { converged: true, rolled_back, ..kept.last_good() }))
            }
            (None, _) if !kept.converged && seen.node_is_ready => Next::act(Act::Hold(held())),
            (None, Some(Ok((new, _)))) if !kept.converged && new.differs_from(kept) => {
                Next::act(Act::Take(new.clone()))
            }
            (None, _) => Next::Ready(node.clone(), format!("{} ({})", kept.boot, kept.summary())),
        }
    }

    async fn apply(&mut self, ports: &Ports, identity: &Identity, act: &Act) -> Result<(), Finding> {
        let (Act::Take(kept) | Act::Hold(kept) | Act::Try(kept) | Act::RollBack(kept)) = act;
        self.changed = Instant::now();
        state::save(ports, &identity.instance.id, kept).await?;
        if matches!(act, Act::Try(_)) {
            // A request that came in meanwhile stays.
            self.handle.requested_config.lock().take_if(|requested| !requested.differs_from(kept));
        }
        self.copy_is_fresh |= matches!(act, Act::RollBack(_));
        Ok(())
    }

    fn notes(_: &Identity, seen: &Seen) -> Vec<Finding> {
        let Some((kept, node)) = &seen.kept else { return Vec::new() };
        let (document, mut notes) = (kept.boot.document(), Vec::new());
        if !node.omissions.is_empty() {
            let summary = format!("this node runs without a part of {document}, and a new one would be refused");
            let finding = Finding::new(Code::NotCarriedOut, summary);
            notes.push(node.omissions.iter().fold(finding, |finding, what| finding.with("left out", what)));
        }
        notes.extend(match &seen.offered {
            Some(Err(finding)) => Some(finding.clone().with("meanwhile", "the node uses its last good config")),
            Some(Ok((new, _))) if kept.converged && new.differs_from(kept) => {
                let finding = match kept.rolled_back.as_ref().filter(|it| it.sha256 == text::sha256_hex(&new.text)) {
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
                Some(finding.with("in use", kept.summary()).with("in the store", new.summary()))
            }
            Some(Ok(_)) | None => None,
        });
        notes
    }

    fn preview(_: &Identity, seen: &Seen) -> Option<Arc<Node>> {
        let offered = seen.offered.as_ref().and_then(|offered| offered.as_ref().ok());
        Some(seen.requested.as_ref().or(offered).or(seen.kept.as_ref())?.1.clone())
    }

    fn is_bookkeeping(act: &Act) -> bool {
        matches!(act, Act::Hold(_))
    }

    fn rest(&self) -> Duration {
        self.rest
    }
}
