//! The phases and their edges. A phase can name only earlier ones, so there is no cycle.

use crate::board::Board;
use crate::edge::{Edge, Edges, Idle};
use crate::phase::{NodePhase, Phase};
use crate::runner::{Planned, Runnable, Runner};
use agent_model::plan::NodePlan;
use agent_ports::Ports;
use futures_util::stream::{FuturesUnordered, StreamExt};
use std::cell::RefCell;
use std::sync::Arc;

pub struct Graph {
    ports: Ports,
    board: Board,
    random: RefCell<fastrand::Rng>,
    /// In the order in which they were added, which is also the order of `agent status`.
    phases: RefCell<Vec<(Link, Box<dyn Runnable>)>>,
}

/// A phase, and those that it reads or waits for.
#[derive(Clone, Debug)]
pub struct Link {
    pub phase: &'static str,
    pub sources: Vec<&'static str>,
}

impl Graph {
    /// `seed` drives the jitter.
    pub fn new(ports: Ports, board: Board, seed: u64) -> Self {
        Self {
            ports,
            board,
            random: fastrand::Rng::with_seed(seed).into(),
            phases: RefCell::default(),
        }
    }

    /// Adds a phase that needs no plan.
    pub fn add<P: Phase + 'static>(&self, phase: P, input: impl Edges<Values = P::In>) -> Edge<P::Out> {
        let input = input.values();
        let link = Link {
            phase: P::INFO.name,
            sources: input.sources().to_vec(),
        };
        let seed = self.random.borrow_mut().u64(..);
        let runner = Runner::new(phase, input, self.ports.clone(), self.board.clone(), seed);
        let output = runner.output();
        self.phases.borrow_mut().push((link, Box::new(runner)));
        output
    }

    pub fn lane(&self, plan: &Edge<Arc<NodePlan>>) -> Lane<'_> {
        Lane {
            graph: self,
            plan: plan.clone(),
            condition: ().values(),
            earlier: ().values(),
        }
    }

    pub fn links(&self) -> Vec<Link> {
        self.phases.borrow().iter().map(|(link, _)| link.clone()).collect()
    }

    /// Never returns. Dropping it at any point is as safe as a crash, which is to say safe.
    pub async fn run(self) {
        let mut phases = self.phases.into_inner();
        // Polls only the phases that were woken, in the order of their waking.
        let running: FuturesUnordered<_> = phases.iter_mut().map(|(_, runner)| runner.run()).collect();
        running.count().await;
    }

    /// Observes and decides, and changes nothing.
    pub async fn plan(self) -> Vec<Planned> {
        let mut plan = Vec::new();
        for (_, mut runner) in self.phases.into_inner() {
            plan.push(runner.plan().await);
        }
        plan
    }
}

/// Adds phases that work from the node's plan, under common conditions.
#[derive(Clone)]
pub struct Lane<'a> {
    graph: &'a Graph,
    plan: Edge<Arc<NodePlan>>,
    condition: Edge<()>,
    earlier: Edge<()>,
}

impl Lane<'_> {
    /// Its phases are blocked while `condition` has no value, whether or not the node needs them.
    pub fn behind<T: 'static>(&self, condition: &Edge<T>) -> Self {
        Self {
            condition: (&self.condition, condition).values().map(drop),
            ..self.clone()
        }
    }

    /// Its phases also wait for these, without reading them. A skipped one is not waited for.
    pub fn after(&self, earlier: impl Edges) -> Self {
        Self {
            earlier: (&self.earlier, &earlier.all_done()).all_done(),
            ..self.clone()
        }
    }

    /// If a phase that it reads is skipped, so is this one, unless that edge is `optional`.
    pub fn add<P: NodePhase + Default + 'static>(&self, reads: impl Edges<Values = P::Reads>) -> Edge<P::Out> {
        self.add_with(P::default(), reads)
    }

    /// For a phase that is given handles.
    pub fn add_with<P: NodePhase + 'static>(&self, phase: P, reads: impl Edges<Values = P::Reads>) -> Edge<P::Out> {
        let Self {
            graph,
            plan,
            condition,
            earlier,
        } = self.clone();
        let reads = reads.values();
        let sources = [reads.sources(), earlier.sources()].concat();
        let input = Edge::new(sources, move || {
            let node = plan.get()?;
            condition.get()?;
            if !P::is_needed(&node) {
                return Err(Idle::Skipped);
            }
            let input = P::input(node, reads.get()?).ok_or(Idle::Skipped)?;
            earlier.get()?;
            Ok(input)
        });
        let output = graph.add(phase, &input);
        let plan = self.plan.clone();
        // "Skipped" comes from the present plan and not from the phase's state, which may be from an earlier plan.
        Edge::new(vec![P::INFO.name], move || {
            if P::is_needed(&*plan.get()?) {
                output.get()
            } else {
                Err(Idle::Skipped)
            }
        })
    }
}
