//! The few ways in which a phase reaches outside its edges. Each is handed to it where the graph is built.

use crate::board::Board;
use crate::phase::Phase;
use agent_model::status::{ConfigStatus, NodeStatus, State};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

/// Asks an earlier phase to look again, after a change to something that it reads. The default wakes none.
#[derive(Clone, Default)]
pub struct Waker {
    board: Board,
    phase: &'static str,
}

impl Waker {
    pub fn of<P: Phase>(board: &Board) -> Self {
        Self {
            board: board.clone(),
            phase: P::INFO.name,
        }
    }

    pub fn wake(&self) {
        self.board.hint(|info| info.name == self.phase);
    }
}

/// How far the other phases have come.
#[derive(Clone, Default)]
pub struct Progress(Board);

impl Progress {
    pub fn of(board: &Board) -> Self {
        Self(board.clone())
    }

    pub fn state(&self, phase: &str) -> State {
        self.0.state(phase)
    }

    /// Whether a change is under way that takes something which a leaving node must let go of.
    pub fn is_taking_resources(&self) -> bool {
        self.0.is_changing(|info| info.takes_resources)
    }

    /// How long the node has been ready without a break.
    pub fn ready_for(&self) -> Option<Duration> {
        self.0.ready_for()
    }

    /// What keeps the node from being ready, on one line.
    pub fn holdup(&self, time: SystemTime) -> String {
        self.0.holdup(time)
    }
}

/// What a status says of the node itself, above its findings and phases.
#[derive(Clone, Default)]
pub struct Heading(Board);

impl Heading {
    pub fn of(board: &Board) -> Self {
        Self(board.clone())
    }

    pub fn describe(&self, change: impl FnOnce(&mut NodeStatus)) {
        self.0.describe(change);
    }

    pub fn set_config(&self, config: ConfigStatus) {
        self.0.set_config(config);
    }
}

/// A value that one side sets and another reads, where no edge can carry it.
#[derive(Clone, Default)]
pub struct Shared<T>(Arc<Mutex<T>>);

impl<T: Clone> Shared<T> {
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(&self) -> T {
        self.lock().clone()
    }

    pub fn set(&self, value: T) {
        *self.lock() = value;
    }
}
