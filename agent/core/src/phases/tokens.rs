//! The join token in the store.

use crate::engine::{Next, Pace, Phase, PhaseId};
use crate::finding::Finding;
use crate::join_token::{self, Stored, USUAL_LIFE};
use crate::node::Node;
use crate::ports::{ApiAccess, Ports};
use std::{fmt, sync::Arc, time::Duration};

pub struct TokensPhase;

pub struct Replace(Option<String>);

impl fmt::Display for Replace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("put a new join token in the store")
    }
}

type Input = (Arc<Node>, ApiAccess);

impl Phase for TokensPhase {
    const ID: PhaseId = PhaseId::Tokens;
    const PACE: Pace = Pace::REMOTE;
    const IS_CHORE: bool = true;
    type In = Input;
    type Seen = Stored;
    type Act = Replace;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, (node, admin): &Input) -> Result<Stored, Finding> {
        join_token::read(ports, &node.store, admin, USUAL_LIFE).await
    }

    fn decide(_: &Input, seen: &Stored) -> Next<Replace, ()> {
        match seen {
            Stored::Fresh { id, expires } => {
                Next::Ready((), format!("{id} lasts until {}", crate::status::timestamp(*expires)))
            }
            Stored::Stale(version) => Next::act(Replace(version.clone())),
        }
    }

    async fn apply(&mut self, ports: &Ports, (node, admin): &Input, Replace(old): &Replace) -> Result<(), Finding> {
        join_token::replace(ports, &node.store, admin, USUAL_LIFE, old.as_deref()).await
    }

    fn rest(&self) -> Duration {
        Duration::from_secs(60)
    }
}
