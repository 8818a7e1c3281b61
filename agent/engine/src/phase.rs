//! What a phase is.

use agent_model::finding::Finding;
use agent_model::plan::NodePlan;
use agent_ports::Ports;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

/// A phase's name, and how the engine is to treat it.
#[derive(Clone, Copy)]
pub struct Info {
    pub name: &'static str,
    pub(crate) pace: Pace,
    pub(crate) is_background: bool,
    pub(crate) can_be_paused: bool,
    pub(crate) backs_off_on_conflict: bool,
    pub(crate) keeps_output_briefly: bool,
    pub(crate) watches_disks: bool,
    pub(crate) watches_readiness: bool,
    pub(crate) takes_resources: bool,
}

impl Info {
    pub const fn new(name: &'static str, pace: Pace) -> Self {
        Self {
            name,
            pace,
            is_background: false,
            can_be_paused: true,
            backs_off_on_conflict: false,
            keeps_output_briefly: false,
            watches_disks: false,
            watches_readiness: false,
            takes_resources: false,
        }
    }

    /// The node is ready without this work, and what stops it is a warning. It goes on during `agent pause`.
    pub const fn in_background(self) -> Self {
        Self {
            is_background: true,
            can_be_paused: false,
            ..self
        }
    }

    pub const fn can_be_paused(self, can_be_paused: bool) -> Self {
        Self { can_be_paused, ..self }
    }

    /// It repairs things that another tool may also manage, and slows down if its repairs keep being undone.
    /// What etcd's data depends on must not have this.
    pub const fn backs_off_on_conflict(self) -> Self {
        Self {
            backs_off_on_conflict: true,
            ..self
        }
    }

    /// Its output only says where a service is. One late health check then does not make later phases start over,
    /// which would add to the load that made it late.
    pub const fn keeps_output_briefly(self) -> Self {
        Self {
            keeps_output_briefly: true,
            ..self
        }
    }

    /// It looks again at once when a disk comes or goes.
    pub const fn watches_disks(self) -> Self {
        Self {
            watches_disks: true,
            ..self
        }
    }

    /// It looks again at once when the node becomes ready.
    pub const fn watches_readiness(self) -> Self {
        Self {
            watches_readiness: true,
            ..self
        }
    }

    /// Its changes take something that a leaving node must let go of, so leaving waits for one that is under way.
    pub const fn takes_resources(self, takes_resources: bool) -> Self {
        Self {
            takes_resources,
            ..self
        }
    }
}

/// A phase observes, decides, and makes one change, or a row of plain ones. The engine then starts it over, so first boot, retry,
/// crash recovery and repair are one path. What a phase keeps in `self` is lost in a crash, and so may
/// only save calls or time a wait.
#[allow(async_fn_in_trait, reason = "all phases run on one thread")]
pub trait Phase {
    const INFO: Info;
    type In: PartialEq;
    type Seen;
    type Change: Display;
    type Out: Clone + PartialEq;

    /// Reads only.
    async fn observe(&mut self, ports: &Ports, input: &Self::In) -> Result<Self::Seen, Finding>;

    fn decide(input: &Self::In, seen: &Self::Seen) -> Next<Self::Change, Self::Out>;

    /// One attempt, no loop.
    async fn apply(&mut self, ports: &Ports, input: &Self::In, change: &Self::Change) -> Result<(), Finding>;

    /// Findings that do not stop the phase.
    fn notes(_input: &Self::In, _seen: &Self::Seen) -> Vec<Finding> {
        Vec::new()
    }

    /// The output that the pending changes will lead to, so that `agent plan` can look past them.
    fn preview(_input: &Self::In, _seen: &Self::Seen) -> Option<Self::Out> {
        None
    }

    /// An output that later phases can use although this one is not ready.
    fn partial_output(_input: &Self::In, _seen: &Self::Seen) -> Option<Self::Out> {
        None
    }

    /// Whether a change is only a note to self, during which a ready phase stays ready.
    fn keeps_ready(_change: &Self::Change) -> bool {
        false
    }

    /// Whether a change is too plain to alter what else is to be done, as writing a rendered file is. Where several of
    /// these come in a row, the engine makes them all before it looks again.
    fn is_plain(_change: &Self::Change) -> bool {
        false
    }

    /// How soon to look again when ready.
    fn recheck_after(&self) -> Duration {
        Duration::from_secs(30)
    }
}

/// A phase that works from the node's plan.
pub trait NodePhase: Phase {
    /// The outputs of earlier phases that it reads.
    type Reads;

    /// Otherwise it is skipped, and no later phase waits for it.
    fn is_needed(node: &NodePlan) -> bool;

    /// The phase starts over whenever this changes. `None` shows it as skipped, but a later phase would wait for it,
    /// so only a phase that none depends on may skip itself in this way.
    fn input(node: Arc<NodePlan>, reads: Self::Reads) -> Option<Self::In>;
}

#[derive(Debug, PartialEq)]
pub enum Next<Change, Out> {
    /// With a few words for the status.
    Ready(Out, String),
    /// The changes foreseen, in order. The engine makes the first and looks again; a plan lists them all.
    Do(Vec<Change>),
    /// Several such lists that do not depend on each other. When a change fails, the engine turns to the next list.
    DoEach(Vec<Vec<Change>>),
    /// What was seen is not to be acted on, since it was changing.
    LookAgain,
    /// Likely to pass by itself.
    Wait(Finding),
    /// Needs a person, so the engine looks less often.
    Refuse(Finding),
}

impl<Change, Out> Next<Change, Out> {
    pub fn change(change: Change) -> Self {
        Self::Do(vec![change])
    }

    /// Changes of which none depends on another.
    pub fn in_any_order(changes: impl IntoIterator<Item = Change>) -> Self {
        Self::DoEach(changes.into_iter().map(|change| vec![change]).collect())
    }
}

/// The delays between passes while a phase is not ready. Jitter adds up to as much again.
#[derive(Clone, Copy)]
pub struct Pace {
    pub first: Duration,
    /// The longest delay in the first minutes, while somebody is probably waiting.
    pub eager: Duration,
}

impl Pace {
    /// For looks that cost only this machine.
    pub const LOCAL: Self = Self {
        first: Duration::from_millis(100),
        eager: Duration::from_secs(1),
    };
    /// For calls to a regional service or the API server.
    pub const REMOTE: Self = Self {
        first: Duration::from_millis(250),
        eager: Duration::from_secs(2),
    };
    /// For Route 53, which allows a whole account ten calls a second.
    pub const SCARCE: Self = Self {
        first: Duration::from_secs(2),
        eager: Duration::from_secs(6),
    };
}
