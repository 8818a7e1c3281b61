//! The join token in the store, for as long as the cluster takes one. It is retired for good.

use agent_clients::join_token::{self, Stored, USUAL_LIFE};
use agent_clients::store::Store;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::finding::Finding;
use agent_model::plan::NodePlan;
use agent_model::protections::Protection;
use agent_model::store_layout::JOIN_TOKEN;
use agent_ports::{ApiAccess, Ports};
use std::{fmt, sync::Arc, time::Duration};

#[derive(Default)]
pub struct TokensPhase;

pub enum Change {
    /// Holds the version of the store's object.
    Replace(Option<String>),
    Retire,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Replace(_) => "put a new join token in the store",
            Self::Retire => "say in the store that the cluster takes no join token",
        })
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
    type Change = Change;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, (node, admin): &Input) -> Result<Stored, Finding> {
        join_token::read(ports, &Store::of(node), admin, USUAL_LIFE).await
    }

    fn decide((node, _): &Input, seen: &Stored) -> Next<Change, ()> {
        match seen {
            Stored::Retired => Next::Ready((), "the cluster takes none".into()),
            _ if node.has(Protection::NoJoinToken) => Next::change(Change::Retire),
            Stored::Fresh { id, expires } => Next::Ready(
                (),
                format!("{id} lasts until {}", agent_model::status::timestamp(*expires)),
            ),
            Stored::Stale(version) => Next::change(Change::Replace(version.clone())),
        }
    }

    async fn apply(&mut self, ports: &Ports, (node, admin): &Input, change: &Change) -> Result<(), Finding> {
        let store = Store::of(node);
        match change {
            Change::Replace(old) => join_token::replace(ports, &store, admin, USUAL_LIFE, old.as_deref()).await,
            Change::Retire => store.put(ports, JOIN_TOKEN, join_token::RETIRED).await,
        }
    }

    fn recheck_after(&self) -> Duration {
        Duration::from_secs(60)
    }
}
