//! The node's config, and its last good copy.
//!
//! Until the node has been ready once, it follows the store, so that a corrected config heals it. From then on
//! it keeps its copy, so that an edit never restarts a fleet and a reboot needs no AWS. A config that `agent apply`
//! asks for is on trial, with the old one beside it in the same file, so no crash can lose the way back.

mod gathered;
mod offer;

pub use gathered::Gathered;
pub use offer::{Reader, describe, is_managed, refusal};

use super::identity::Identity;
use crate::boot::Boot;
use crate::config::{EDITION, Known};
use crate::engine::{Board, Next, Pace, Phase, PhaseId};
use crate::finding::{Code, Finding};
use crate::node::Node;
use crate::ports::Ports;
use crate::status::{ConfigStatus, timestamp};
use crate::{deadline, state, text};
use serde::{Deserialize, Serialize};
use std::time::{Duration, SystemTime};
use std::{fmt, sync::Arc};
use tokio::time::Instant;

/// The API server goes on calling a Node Ready for most of this after its kubelet has fallen silent.
pub const SETTLES: Duration = Duration::from_secs(60);

#[derive(Clone, Serialize, Deserialize)]
pub struct Kept {
    pub boot: Boot,
    pub text: String,
    converged: bool,
    /// The agent runs the control plane. A copy from before it could has no such field.
    #[serde(default)]
    managed: bool,
    #[serde(default)]
    edition: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    network: gathered::Limits,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    gathered: Option<Gathered>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    trial: Option<Trial>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    rolled_back: Option<RolledBack>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Trial {
    last_good: String,
    /// The first release did not save these.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    last_good_inputs: Option<Inputs>,
    began: SystemTime,
    ends: SystemTime,
}

/// What a node is rendered from beside the config's text.
#[derive(Clone, Serialize, Deserialize)]
struct Inputs {
    network: gathered::Limits,
    gathered: Option<Gathered>,
}

#[derive(Clone, Serialize, Deserialize)]
struct RolledBack {
    sha256: String,
    why: String,
}

impl state::Record for Kept {
    const FILE: &str = "config.json";
    const IF_DAMAGED: &str = "Delete the file. The node then takes the present config, with any change that was pending. A kOps worker gets that only while its Node is not Ready: drain it, and run `systemctl stop kubelet`.";
}

impl Kept {
    pub fn new(
        boot: &Boot,
        text: String,
        managed: bool,
        network: gathered::Limits,
        gathered: Option<Gathered>,
    ) -> Self {
        let (boot, edition) = (boot.clone(), EDITION);
        Self { boot, text, converged: false, managed, edition, network, gathered, trial: None, rolled_back: None }
    }

    fn known(&self) -> Known {
        Known { managed: self.managed, edition: self.edition, network: self.network.as_ref().map(|it| it.1) }
    }

    pub async fn load(ports: &Ports, Identity { instance, boot, .. }: &Identity) -> Result<Option<Self>, Finding> {
        let kept = state::load::<Self>(ports, &instance.id).await?;
        Ok(kept.filter(|kept| kept.boot.is_for_the_same_place(boot)))
    }

    pub fn differs_from(&self, other: &Self) -> bool {
        (&self.text, self.managed, &self.network, &self.gathered)
            != (&other.text, other.managed, &other.network, &other.gathered)
    }

    /// `boot` is as it was when the node first took a config, and an EKS node's is the config itself.
    pub fn boot_in_force(&self) -> Boot {
        match (&self.boot, serde_json::from_str(&self.text)) {
            (Boot::Eks { .. }, Ok(eks)) => Boot::Eks { eks },
            _ => self.boot.clone(),
        }
    }

    pub fn is_held(&self) -> bool {
        self.converged
    }

    pub fn status(&self) -> ConfigStatus {
        ConfigStatus {
            sha256: text::sha256_hex(&self.text),
            on_trial_until: self.trial.as_ref().map(|trial| timestamp(trial.ends)),
            rolled_back: self.rolled_back.as_ref().map(|it| it.why.clone()),
        }
    }

    /// With `new` on trial. A trial that is under way is abandoned, and its config is never the one to go back to.
    pub fn trying(&self, new: &Self, began: SystemTime, ends: SystemTime) -> Self {
        let last_good = self.last_good();
        let inputs = Inputs { network: last_good.network, gathered: last_good.gathered };
        Self {
            text: new.text.clone(),
            network: new.network.clone(),
            gathered: new.gathered.clone(),
            trial: Some(Trial { last_good: last_good.text, last_good_inputs: Some(inputs), began, ends }),
            rolled_back: None,
            ..self.clone()
        }
    }

    /// As it was before any trial.
    fn last_good(&self) -> Self {
        let mut kept = self.clone();
        if let Some(trial) = kept.trial.take() {
            kept.text = trial.last_good;
            if let Some(inputs) = trial.last_good_inputs {
                kept.network = inputs.network;
                kept.gathered = inputs.gathered;
            }
        }
        kept
    }

    fn summary(&self) -> String {
        let [managed, trial] = [(self.managed, ", managed"), (self.trial.is_some(), ", on trial")];
        let notes: String = [managed, trial].iter().filter_map(|(holds, note)| holds.then_some(*note)).collect();
        format!("sha256 {:.12}{notes}", text::sha256_hex(&self.text))
    }
}

pub struct ConfigPhase {
    board: Board,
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
    pub fn new(board: &Board) -> Self {
        let (board, reader) = (board.clone(), Reader::default());
        Self { board, copy_is_fresh: true, rest: Duration::ZERO, reader, changed: Instant::now() }
    }

    /// A node that is ready when time is up gets to finish settling.
    fn verdict(&self, trial: &Trial, now: SystemTime) -> Option<Result<(), String>> {
        match self.board.ready_for() {
            Some(ready) => (ready.min(self.changed.elapsed()) >= SETTLES).then_some(Ok(())),
            None => deadline::has_passed(trial.began, trial.ends, now).then(|| Err(self.board.holdup(now))),
        }
    }
}

impl Phase for ConfigPhase {
    const ID: PhaseId = PhaseId::Config;
    const PACE: Pace = Pace::REMOTE;
    type In = Identity;
    type Seen = Seen;
    type Act = Act;
    type Out = Arc<Node>;

    async fn observe(&mut self, ports: &Ports, identity: &Identity) -> Result<Seen, Finding> {
        let node_is_ready = self.board.is_ready();
        let kept = match Kept::load(ports, identity).await?.map(|kept| (self.reader.node(identity, &kept), kept)) {
            Some((Ok(node), kept)) => Some((kept, node)),
            // Falling back to the store would let an upgrade of the agent roll out a pending config.
            Some((Err(finding), Kept { converged: true, .. })) => {
                let summary = format!("this agent cannot use the config in {}/config.json", crate::paths::STATE);
                let fix = format!("Install the agent that saved it. Or else: {}", <Kept as state::Record>::IF_DAMAGED);
                return Err(Finding::new(Code::StateUnreadable, summary).with("error", finding).fixed_by(fix));
            }
            Some((Err(_), _)) | None => None,
        };
        let copy = kept.as_ref().map(|(kept, _)| kept);
        let (converged, trial) = (copy.is_some_and(|it| it.converged), copy.and_then(|it| it.trial.as_ref()));
        let requested = self.board.requested().and_then(|it| Some((it.clone(), self.reader.node(identity, &it).ok()?)));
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
            self.board.set_node(node.clone(), kept.status());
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
            self.board.fulfil(kept);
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

#[test]
fn released_state_opens_whole() {
    state::assert_fixtures_open_whole::<Kept>();
}
