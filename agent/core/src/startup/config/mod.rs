//! The node's config, and its last good copy.
//!
//! Until the node has been ready once, it follows the store, so that a corrected config heals it. From then on
//! it keeps its copy, so that an edit never restarts a fleet and a reboot needs no AWS. A config that `agent apply`
//! asks for is on trial, with the old one beside it in the same file, so no crash can lose the way back.

mod gate;
mod offer;
mod protections;

pub use offer::{Reader, describe, is_managed};
pub use protections::Taker;

use super::handle::Handle;
use super::identity::Identity;
use super::saved_config::{RolledBack, START_AFRESH, SavedConfig, Trial};
use super::upgrade;
use agent_clients::state;
use agent_clients::store::Store;
use agent_engine::{Heading, Progress, Waker};
use agent_engine::{Info, Next, Pace, Phase};
use agent_frontends::boot::Boot;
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
    recheck_after: Duration,
    reader: Reader,
    /// When the saved config last changed. Readiness from before then may be the old config's.
    changed: Instant,
}

/// A config, and the plan that is made from it.
type PlannedConfig = (SavedConfig, Arc<NodePlan>);

pub struct Seen {
    saved: Option<PlannedConfig>,
    /// This agent has just compared the node with what it would write, and has yet to save what it found.
    is_newly_upgraded: bool,
    /// This agent's build.
    agent: String,
    /// What `agent check` would say against the saved config.
    tolerated: Option<Finding>,
    /// What the store holds, if it was asked.
    offered: Option<Result<PlannedConfig, Finding>>,
    requested: Option<PlannedConfig>,
    node_is_ready: bool,
    /// Its group wants a canary.
    is_to_volunteer: bool,
    /// Why it follows an earlier config than the published one.
    withheld: Option<Finding>,
    /// How the trial has ended, if there is one and it has.
    verdict: Option<Verdict>,
}

enum Verdict {
    Passed,
    /// Holds what kept the node from being ready.
    Failed(String),
}

/// Where the node stands with its copy of the config. This decides whether a pass asks the store.
#[derive(Clone, Copy)]
enum Standing {
    NoCopy,
    /// The node is about to start on its copy.
    FreshCopy,
    /// `agent apply` has asked for a config, or one is on trial.
    Applying,
    /// The node is ready for the first time, and is about to hold on to its copy.
    FirstReady,
    /// The node has never been ready, so it takes whatever the store has.
    Following,
    /// The node keeps its copy, and only reports a newer config.
    Holding,
}

impl Standing {
    /// With a copy in hand, neither starting on it, holding on to it nor going back to it waits for S3.
    fn asks_the_store(self) -> bool {
        match self {
            Self::NoCopy | Self::Following | Self::Holding => true,
            Self::FreshCopy | Self::Applying | Self::FirstReady => false,
        }
    }
}

pub enum Change {
    Take(SavedConfig),
    Hold(SavedConfig),
    Try(SavedConfig),
    RollBack(SavedConfig),
    NoteUpgrade(SavedConfig),
    Volunteer,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (verb, saved) = match self {
            Self::Take(saved) => ("take", saved),
            Self::Hold(saved) => ("hold on to", saved),
            Self::Try(saved) => ("try", saved),
            Self::RollBack(saved) => ("go back to the last good", saved),
            Self::NoteUpgrade(saved) => ("record that this agent now runs with", saved),
            Self::Volunteer => return f.write_str("offer to be the canary of the published config"),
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
            recheck_after: Duration::ZERO,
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
    fn verdict(&self, trial: &Trial, now: SystemTime) -> Option<Verdict> {
        match self.progress.ready_for() {
            Some(ready) if ready.min(self.changed.elapsed()) >= SETTLES => Some(Verdict::Passed),
            None if deadline::has_passed(trial.began, trial.ends, now) => {
                Some(Verdict::Failed(self.progress.holdup(now)))
            }
            Some(_) | None => None,
        }
    }

    fn standing(&self, copy: Option<&SavedConfig>, is_applying: bool, node_is_ready: bool) -> Standing {
        match copy {
            None => Standing::NoCopy,
            Some(_) if self.copy_is_fresh => Standing::FreshCopy,
            Some(_) if is_applying => Standing::Applying,
            Some(copy) if copy.converged => Standing::Holding,
            Some(_) if node_is_ready => Standing::FirstReady,
            Some(_) => Standing::Following,
        }
    }

    /// The node's copy. One that this agent cannot use counts as none, unless the node has been ready with it.
    async fn load_copy(&mut self, ports: &Ports, identity: &Identity) -> Result<Option<PlannedConfig>, Finding> {
        let Some(saved) = SavedConfig::load(ports, &identity.instance.id, &identity.boot).await? else {
            return Ok(None);
        };
        match self.reader.node(identity, &saved) {
            Ok(node) => Ok(Some((saved, node))),
            // Falling back to the store would let an upgrade of the agent roll out a pending config.
            Err(finding) if saved.converged => Err(unusable_copy(finding)),
            Err(_) => Ok(None),
        }
    }

    async fn volunteer(&mut self, ports: &Ports, identity: &Identity) -> Result<(), Finding> {
        let Boot::Own(boot) = &identity.boot else { return Ok(()) };
        let store = Store {
            kms_key: self.reader.store_key(),
            ..Store::new(boot.store.clone(), &identity.instance.region)
        };
        self.reader
            .candidacy
            .offer(ports, &store, &identity.instance, &boot.group)
            .await
    }

    /// The config that `agent apply` has asked for, if a plan can be made from it.
    fn requested(&mut self, identity: &Identity) -> Option<PlannedConfig> {
        let config = self.handle.requested_config.get()?;
        let node = self.reader.node(identity, &config).ok()?;
        Some((config, node))
    }
}

fn unusable_copy(error: Finding) -> Finding {
    let summary = format!(
        "this agent cannot use the config in {}/config.json",
        agent_ports::paths::STATE
    );
    let fix = format!("Install the agent that saved it. Or else: {START_AFRESH}");
    Finding::new(Code::StateUnreadable, summary)
        .with("error", error)
        .fixed_by(fix)
}

/// Says why the node runs with `saved` while the store has `new`.
fn not_taken(saved: &SavedConfig, new: &SavedConfig) -> Finding {
    let document = saved.boot.document();
    let finding = match &saved.rolled_back {
        Some(rolled_back) if rolled_back.sha256 == text::sha256_hex(&new.text) => {
            let summary = format!("this node tried the new {document}, and went back");
            Finding::new(Code::ConfigRolledBack, summary).with("because", &rolled_back.why)
        }
        Some(_) | None if saved.text == new.text && saved.protections != new.protections => {
            let names = text::list(&new.protections - &saved.protections);
            Finding::new(
                Code::ConfigPending,
                format!("the cluster has switched on {names}, which this node has not taken"),
            )
        }
        Some(_) | None if saved.text == new.text && saved.secrets != new.secrets => {
            let names = text::list(new.secrets.changed_since(&saved.secrets));
            Finding::new(
                Code::ConfigPending,
                format!("this node has not taken the new value of {names}"),
            )
        }
        Some(_) | None => {
            let summary = format!("there is a new {document}, which this node has not taken");
            Finding::new(Code::ConfigPending, summary)
        }
    };
    finding
        .with("in use", saved.summary())
        .with("in the store", new.summary())
}

fn keeps_earlier_files(saved: &SavedConfig) -> Finding {
    match &saved.rolled_back {
        Some(rolled_back) if rolled_back.sha256 == text::sha256_hex(&saved.text) => {
            let summary = "this node tried the files of this agent, and went back to those of an earlier one";
            Finding::new(Code::ConfigRolledBack, summary).with("because", &rolled_back.why)
        }
        Some(_) | None => Finding::new(
            Code::ConfigPending,
            "this agent would write other files than the one that set the node up, and has left them as they are",
        ),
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
        let agent = ports.host.agent_build().await?;
        let mut saved = self.load_copy(ports, identity).await?;
        let is_newly_upgraded = saved
            .as_ref()
            .is_some_and(|(saved, _)| saved.awaits_comparison_by(&agent));
        if let Some((saved, node)) = &mut saved {
            if is_newly_upgraded {
                saved.kept = upgrade::find_differences(ports, node, saved.kept_on(&node.instance)).await?;
            }
            if let Some(kept) = saved.kept_on(&node.instance) {
                *node = Arc::new(kept.applied_to(NodePlan::clone(node)));
            }
        }
        let copy = saved.as_ref().map(|(saved, _)| saved);
        let tolerated = copy.and_then(|copy| self.reader.tolerated(&identity.boot, copy));
        let converged = copy.is_some_and(|copy| copy.converged);
        let trial = copy.and_then(|copy| copy.trial.as_ref());
        let requested = self.requested(identity);
        let is_applying = requested.is_some() || trial.is_some();
        let offered = if self.standing(copy, is_applying, node_is_ready).asks_the_store() {
            Some(self.reader.offer(ports, identity, copy).await)
        } else {
            None
        };
        self.copy_is_fresh = saved.is_none() && matches!(offered, Some(Ok(_)));
        self.recheck_after = Duration::from_secs(match &offered {
            Some(Ok(_)) if converged => 300,
            Some(Err(_)) if converged => 60,
            _ if is_applying => 2,
            _ => 10,
        });
        if let Some((saved, node)) = &saved {
            self.publish(saved, node);
        }
        let verdict = trial.and_then(|trial| self.verdict(trial, ports.host.now()));
        Ok(Seen {
            saved,
            is_newly_upgraded,
            withheld: self.reader.candidacy.withheld.clone().filter(|_| !converged),
            is_to_volunteer: !converged && offered.is_some() && self.reader.candidacy.is_offer_due(),
            agent,
            tolerated,
            offered,
            requested,
            node_is_ready,
            verdict,
        })
    }

    fn decide(_: &Identity, seen: &Seen) -> Next<Change, Arc<NodePlan>> {
        let (saved, node) = match (&seen.requested, &seen.saved, &seen.offered) {
            (Some((requested, _)), ..) => return Next::change(Change::Try(requested.clone())),
            _ if seen.is_to_volunteer => return Next::change(Change::Volunteer),
            (None, Some(saved), _) => saved,
            (None, None, Some(Ok((new, _)))) => return Next::change(Change::Take(new.clone())),
            (None, None, Some(Err(finding))) => return Next::Wait(finding.clone()),
            (None, None, None) => return Next::LookAgain,
        };
        let held = || SavedConfig {
            converged: true,
            trial: None,
            agent: Some(seen.agent.clone()),
            rolled_back: saved.rolled_back.clone().map(|rolled_back| RolledBack {
                is_under_way: false,
                ..rolled_back
            }),
            ..saved.clone()
        };
        match (&seen.verdict, &seen.offered) {
            _ if seen.is_newly_upgraded => Next::change(Change::NoteUpgrade(held())),
            (Some(Verdict::Passed), _) => Next::change(Change::Hold(held())),
            (Some(Verdict::Failed(why)), _) => {
                let rolled_back = Some(RolledBack {
                    sha256: text::sha256_hex(&saved.text),
                    why: why.clone(),
                    is_under_way: true,
                });
                Next::change(Change::RollBack(SavedConfig {
                    converged: true,
                    rolled_back,
                    agent: Some(seen.agent.clone()),
                    ..saved.last_good()
                }))
            }
            (None, _) if (!saved.converged || saved.is_rolling_back()) && seen.node_is_ready => {
                Next::change(Change::Hold(held()))
            }
            (None, Some(Ok((new, _)))) if !saved.converged && new.differs_from(saved) => {
                Next::change(Change::Take(new.clone()))
            }
            (None, _) => Next::Ready(node.clone(), format!("{} ({})", saved.boot, saved.summary())),
        }
    }

    async fn apply(&mut self, ports: &Ports, identity: &Identity, change: &Change) -> Result<(), Finding> {
        let saved = match change {
            Change::Volunteer => return self.volunteer(ports, identity).await,
            Change::Take(saved)
            | Change::Hold(saved)
            | Change::Try(saved)
            | Change::RollBack(saved)
            | Change::NoteUpgrade(saved) => saved,
        };
        self.changed = Instant::now();
        state::save(ports, &identity.instance.id, saved).await?;
        if matches!(change, Change::Try(_)) {
            // A request that came in meanwhile stays.
            self.handle
                .requested_config
                .lock()
                .take_if(|requested| !requested.differs_from(saved));
        }
        self.copy_is_fresh |= matches!(change, Change::RollBack(_) | Change::NoteUpgrade(_));
        Ok(())
    }

    fn notes(_: &Identity, seen: &Seen) -> Vec<Finding> {
        let Some((saved, node)) = &seen.saved else {
            return Vec::new();
        };
        let document = saved.boot.document();
        let mut notes = Vec::from_iter(seen.tolerated.iter().chain(&seen.withheld).cloned());
        if !node.unsupported.is_empty() {
            let summary = format!("this node runs without a part of {document}, and a new one would be refused");
            let mut finding = Finding::new(Code::NotCarriedOut, summary);
            for part in &node.unsupported {
                finding = finding.with("left out", part);
            }
            notes.push(finding);
        }
        match &seen.offered {
            Some(Err(finding)) => notes.push(finding.clone().with("meanwhile", "the node uses its last good config")),
            Some(Ok((new, _))) if saved.converged && new.differs_from(saved) => notes.push(not_taken(saved, new)),
            Some(Ok(_)) | None => {}
        }
        if saved.kept_on(&node.instance).is_some() {
            notes.push(keeps_earlier_files(saved));
        }
        notes
    }

    fn preview(_: &Identity, seen: &Seen) -> Option<Arc<NodePlan>> {
        let offered = seen.offered.as_ref().and_then(|offered| offered.as_ref().ok());
        let (_, node) = seen.requested.as_ref().or(offered).or(seen.saved.as_ref())?;
        Some(node.clone())
    }

    /// A full or read-only disk must not leave a node that has just been upgraded without its phases.
    fn partial_output(_: &Identity, seen: &Seen) -> Option<Arc<NodePlan>> {
        let (_, node) = seen.saved.as_ref()?;
        (seen.is_newly_upgraded && seen.requested.is_none()).then(|| node.clone())
    }

    fn keeps_ready(change: &Change) -> bool {
        matches!(change, Change::Hold(_) | Change::NoteUpgrade(_) | Change::Volunteer)
    }

    fn recheck_after(&self) -> Duration {
        self.recheck_after
    }
}
