//! Keeping the store's account of the cluster's versions current.

use super::api;
use crate::engine::{Next, Pace, Phase, PhaseId};
use crate::finding::Finding;
use crate::names::Version;
use crate::node::Node;
use crate::ports::{ApiAccess, Ports};
use crate::versions::{KEY, Running};
use std::{fmt, sync::Arc, time::Duration};

pub struct VersionsPhase;

pub struct Record(Running);

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "record {}", summary(&self.0))
    }
}

fn summary(running: &Running) -> String {
    format!("control plane {}, oldest kubelet {}", running.control_plane, running.oldest_kubelet)
}

/// With the version whose add-ons are installed.
type Input = (Arc<Node>, ApiAccess, Version);

impl Phase for VersionsPhase {
    const ID: PhaseId = PhaseId::Versions;
    const PACE: Pace = Pace::SCARCE;
    const IS_CHORE: bool = true;
    type In = Input;
    /// What is so, and what the store says.
    type Seen = (Running, Option<Running>);
    type Act = Record;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, (node, admin, installed): &Input) -> Result<Self::Seen, Finding> {
        let oldest = api::nodes(ports, admin, &node.instance.region).await?.iter().filter_map(|it| it.kubelet).min();
        Ok((Running::new(*installed, oldest.unwrap_or(*installed)), Running::read(ports, &node.store).await?))
    }

    fn decide(_: &Input, (running, stored): &Self::Seen) -> Next<Record, ()> {
        if Some(running) == stored.as_ref() { Next::Ready((), summary(running)) } else { Next::act(Record(*running)) }
    }

    async fn apply(&mut self, ports: &Ports, (node, ..): &Input, Record(running): &Record) -> Result<(), Finding> {
        node.store.put(ports, KEY, format!("{}\n", serde_json::json!(running)).as_bytes()).await
    }

    fn rest(&self) -> Duration {
        Duration::from_secs(300)
    }
}
