//! The join token in the store.

use agent_clients::join_token::{self, Stored, USUAL_LIFE};
use agent_clients::store::Store;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::finding::Finding;
use agent_model::plan::NodePlan;
use agent_ports::{ApiAccess, Ports};
use std::{fmt, sync::Arc, time::Duration};

#[derive(Default)]
pub struct TokensPhase;

pub struct Replace(Option<String>);

impl fmt::Display for Replace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("put a new join token in the store")
    }
}

type Input = (Arc<NodePlan>, ApiAccess);

impl NodePhase for TokensPhase {
    type Reads = ApiAccess;

    fn is_needed(node: &NodePlan) -> bool {
        node.runs_kubeadm()
    }

    fn input(node: Arc<NodePlan>, admin: Self::Reads) -> Option<Self::In> {
        Some((node, admin))
    }
}

impl Phase for TokensPhase {
    const INFO: Info = Info::new("tokens", Pace::REMOTE).in_background();
    type In = Input;
    type Seen = Stored;
    type Change = Replace;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, (node, admin): &Input) -> Result<Stored, Finding> {
        join_token::read(ports, &Store::of(node), admin, USUAL_LIFE).await
    }

    fn decide(_: &Input, seen: &Stored) -> Next<Replace, ()> {
        match seen {
            Stored::Fresh { id, expires } => Next::Ready(
                (),
                format!("{id} lasts until {}", agent_model::status::timestamp(*expires)),
            ),
            Stored::Stale(version) => Next::change(Replace(version.clone())),
        }
    }

    async fn apply(&mut self, ports: &Ports, (node, admin): &Input, Replace(old): &Replace) -> Result<(), Finding> {
        join_token::replace(ports, &Store::of(node), admin, USUAL_LIFE, old.as_deref()).await
    }

    fn recheck_after(&self) -> Duration {
        Duration::from_secs(60)
    }
}
