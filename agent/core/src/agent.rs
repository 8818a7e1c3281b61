//! The daemon's work, behind the ports.

use crate::graph;
use crate::report::outlets;
use crate::startup::handle::Handle;
use agent_engine::{Graph, Link, Planned};
use agent_ports::Ports;
use futures_util::future::join;

pub struct Agent {
    graph: Graph,
    handle: Handle,
    ports: Ports,
}

impl Agent {
    /// `seed` drives the jitter.
    pub fn new(ports: Ports, boot_config: &str, seed: u64) -> Self {
        let handle = Handle::default();
        let graph = Graph::new(ports.clone(), handle.board.clone(), seed);
        graph::build(&graph, &handle, boot_config);
        Self { graph, handle, ports }
    }

    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    pub fn links(&self) -> Vec<Link> {
        self.graph.links()
    }

    /// Never returns. Dropping it at any point is as safe as a crash, which is to say safe.
    pub async fn run(self) {
        join(self.graph.run(), outlets::to_store(&self.ports, &self.handle)).await;
    }

    /// Observes and decides, and changes nothing.
    pub async fn plan(self) -> Vec<Planned> {
        self.graph.plan().await
    }
}
