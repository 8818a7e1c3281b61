//! Runs the phases side by side, or plans them one after another.

mod backoff;
mod board;
mod phase;
mod repairs;
mod runner;
mod wiring;

pub use board::Board;
pub use phase::PhaseId;
pub(crate) use phase::{Next, Pace, Phase};

use crate::finding::Finding;
use crate::ports::Ports;
use futures_util::future::join;
use futures_util::stream::{FuturesUnordered, StreamExt};
use runner::{Idle, Output, Runnable, Runner};

pub struct Engine {
    runners: Vec<Box<dyn Runnable>>,
    ports: Ports,
    board: Board,
    random: fastrand::Rng,
}

/// What one phase would do now.
#[derive(Clone, Debug, PartialEq)]
pub struct Planned {
    pub phase: PhaseId,
    pub step: Step,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Ready(String),
    Changes(Vec<String>),
    Stopped(Finding),
    Blocked(PhaseId),
    Skipped,
}

impl Engine {
    /// `seed` drives the jitter.
    pub fn new(ports: Ports, boot_config: &str, seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        let mut engine = Self { runners: Vec::new(), ports, board: Board::default(), random };
        wiring::wire(&mut engine, boot_config);
        engine
    }

    fn add<P: Phase + 'static>(
        &mut self,
        phase: P,
        input: impl Fn() -> Result<P::In, Idle> + 'static,
    ) -> Output<P::Out> {
        let runner = Runner::new(phase, Box::new(input), self.ports.clone(), self.board.clone(), self.random.u64(..));
        let output = runner.output.clone();
        self.runners.push(Box::new(runner));
        output
    }

    pub fn board(&self) -> Board {
        self.board.clone()
    }

    /// Never returns. Dropping it at any point is as safe as a crash, which is to say safe.
    pub async fn run(mut self) {
        // Polls only the phases that were woken, in the order of their waking.
        let phases: FuturesUnordered<_> = self.runners.iter_mut().map(|runner| runner.run()).collect();
        join(phases.count(), crate::report::to_store(&self.ports, &self.board)).await;
    }

    /// Observes and decides, and changes nothing.
    pub async fn plan(mut self) -> Vec<Planned> {
        let mut plan = Vec::new();
        for runner in &mut self.runners {
            plan.push(runner.plan().await);
        }
        plan
    }
}
