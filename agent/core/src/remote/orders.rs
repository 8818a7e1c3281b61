//! Following a rollout's order, and saying in the node's report how far that has come.
//!
//! The saved config names the order that it came by, so a node that restarts knows whether it has obeyed.

use crate::admin::Refusal;
use crate::admin::apply::{self, Pending};
use crate::startup::config::{ConfigPhase, SETTLES};
use crate::startup::handle::Handle;
use crate::startup::identity::Identity;
use crate::startup::saved_config::{Outcome, SavedConfig};
use agent_clients::rollout::{self, Instruction, KeyGenerations, Order};
use agent_clients::store::Store;
use agent_engine::{Heading, Info, Next, NodePhase, Pace, Phase, Progress};
use agent_model::finding::Finding;
use agent_model::plan::NodePlan;
use agent_model::status::{OrderState, OrderStatus};
use agent_phases::lifecycle::drain::{DrainState, Draining};
use agent_ports::Ports;
use std::{fmt, sync::Arc, time::Duration};
use tokio::time::Instant;

/// Seconds between two looks at the order. Each is a request that the user pays for.
const AT_REST: u64 = 60;
const DURING_A_ROLLOUT: u64 = 5;
const WITHOUT_AN_ORDER: u64 = 300;
/// After this long with no change, the rollout's laptop is taken to be closed.
const STALLED: Duration = Duration::from_secs(900);

pub struct OrdersPhase {
    handle: Handle,
    draining: Draining,
    /// The last order, and when it was first seen.
    last: Option<(Order, Instant)>,
    /// By the order's id, the config that waits for a drain.
    fetched: Option<(String, Pending)>,
}

type Input = (Arc<NodePlan>, Identity);

/// Where the node stands with the order.
pub enum Standing {
    /// No order concerns it.
    Free,
    Draining,
    /// It stays drained if it is so.
    Waiting(String),
    ToRequest(Box<SavedConfig>),
    Uncordoning,
    Drained,
    Done,
    Failed(String),
}

pub struct Request(Box<SavedConfig>);

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "follow a rollout's order ({})", self.0.summary())
    }
}

fn generation_for(node: &NodePlan, generations: KeyGenerations) -> u32 {
    generations.of_node(node.etcd.quorum().is_some())
}

impl OrdersPhase {
    pub fn new(handle: &Handle, draining: &Draining) -> Self {
        Self {
            handle: handle.clone(),
            draining: draining.clone(),
            last: None,
            fetched: None,
        }
    }

    fn holdup(&self, ports: &Ports) -> Standing {
        let progress = Progress::of(&self.handle.board);
        Standing::Waiting(match progress.ready_for() {
            Some(_) => "ready, and settling".into(),
            None => progress.holdup(ports.host.now()),
        })
    }

    fn is_drained(&self, node: &NodePlan) -> bool {
        let is_ordered = self.draining.is_ordered.get() == Some(true);
        !node.drains_itself() || (is_ordered && self.draining.state.get() == DrainState::Drained)
    }

    fn done_once_uncordoned(&self, node: &NodePlan) -> Standing {
        let is_released = self.draining.is_ordered.get() == Some(false);
        if !node.drains_itself() || (is_released && self.draining.state.get() == DrainState::NotWanted) {
            Standing::Done
        } else {
            Standing::Uncordoning
        }
    }

    async fn standing(&mut self, ports: &Ports, input: &Input, order: &Order) -> Result<Standing, Finding> {
        let (node, identity) = input;
        let instruction = order.instruction_for(&node.instance.id);
        let settled = generation_for(node, order.settled_keys);
        if instruction.is_none() && node.key_generation >= settled && self.draining.is_ordered.get() == Some(false) {
            return Ok(Standing::Free);
        }
        // The phase `config` saves a request before it lets go of it, so one of the two shows it.
        let is_requested = self.handle.has_a_request();
        let saved = SavedConfig::load(ports, &identity.instance.id, &identity.boot).await?;
        let Some(saved) = saved.filter(|saved| !is_requested && !saved.is_on_trial()) else {
            return Ok(self.holdup(ports));
        };
        Ok(match instruction {
            // As after being off during a rotation.
            _ if saved.key_generation < settled => Standing::ToRequest(saved.with_key_generation(settled).into()),
            None => Standing::Free,
            Some(Instruction::Drain) if self.is_drained(node) => Standing::Drained,
            Some(Instruction::Drain) => Standing::Draining,
            Some(Instruction::FetchKeys(wanted)) => self.fetch_keys(ports, node, &saved, generation_for(node, *wanted)),
            Some(Instruction::Take {
                config_sha256,
                timeout_seconds,
            }) => match saved.outcome_of(&order.id) {
                Some(Outcome::Taken) => self.done_once_uncordoned(node),
                Some(Outcome::RolledBack(why)) => {
                    Standing::Failed(format!("it went back to its last good config: {why}"))
                }
                // It follows the store by itself.
                None if !saved.is_held() => self.holdup(ports),
                None => {
                    let taking = self.take(
                        ports,
                        input,
                        (&order.id, config_sha256),
                        Duration::from_secs(*timeout_seconds),
                    );
                    taking.await.unwrap_or_else(|refusal| match refusal {
                        refusal if refusal.is_passing() => Standing::Waiting(refusal.to_string()),
                        refusal => Standing::Failed(refusal.to_string()),
                    })
                }
            },
        })
    }

    fn fetch_keys(&self, ports: &Ports, node: &NodePlan, saved: &SavedConfig, wanted: u32) -> Standing {
        let ready_for = Progress::of(&self.handle.board).ready_for();
        if saved.kept_on(&node.instance).is_some() {
            Standing::Failed("it keeps an earlier agent's files; run `agent cluster rollout` first".into())
        } else if saved.key_generation < wanted {
            Standing::ToRequest(saved.with_key_generation(wanted).into())
        } else if node.key_generation >= wanted && ready_for.is_some_and(|time| time >= SETTLES) {
            Standing::Done
        } else {
            self.holdup(ports)
        }
    }

    async fn take(
        &mut self,
        ports: &Ports,
        (node, identity): &Input,
        (id, config_sha256): (&str, &str),
        timeout: Duration,
    ) -> Result<Standing, Refusal> {
        let known = self.fetched.take().filter(|(fetched_for, _)| fetched_for == id);
        let pending = match known {
            // Not once the drain is over, since the node's copy may have changed meanwhile.
            Some((_, pending)) if !self.is_drained(node) => Some(pending),
            Some(_) | None => apply::pending_on(ports, identity).await?,
        };
        let Some(pending) = pending else {
            return Ok(self.done_once_uncordoned(node));
        };
        if pending.sha256 != config_sha256 {
            return Err(String::from("another config has been published since this rollout began").into());
        }
        let config = pending.to_request(ports, &self.handle, timeout)?;
        if pending.effects.disturbance.is_some() && !self.is_drained(node) {
            self.fetched = Some((id.into(), pending));
            return Ok(Standing::Draining);
        }
        let config = if pending.changes_nothing {
            pending.without_a_trial()
        } else {
            config
        };
        Ok(Standing::ToRequest(config.by_order(id).into()))
    }

    /// Tells the phase `drain` what is wanted, and the report what is happening.
    fn announce(&self, node: &NodePlan, order: &Order, standing: &Standing) {
        match standing {
            Standing::Draining | Standing::Drained => self.draining.order(true),
            Standing::Waiting(_) | Standing::ToRequest(_) => {}
            Standing::Free | Standing::Uncordoning | Standing::Done | Standing::Failed(_) => self.draining.order(false),
        }
        let (drain_state, drain_detail) = match self.draining.state.get() {
            DrainState::UnderWay(detail) => (OrderState::Draining, detail),
            DrainState::Blocked(why) => (OrderState::Blocked, why),
            _ => (OrderState::Draining, String::new()),
        };
        let (state, detail) = match standing {
            Standing::Draining => (drain_state, drain_detail),
            Standing::Uncordoning => (OrderState::Applying, drain_detail),
            Standing::Waiting(detail) => (OrderState::Applying, detail.clone()),
            Standing::ToRequest(_) => (OrderState::Applying, String::new()),
            Standing::Free | Standing::Drained | Standing::Done => (OrderState::Done, String::new()),
            Standing::Failed(why) => (OrderState::Failed, why.clone()),
        };
        let id = order.id.clone();
        let status = order
            .instruction_for(&node.instance.id)
            .map(|_| OrderStatus { id, state, detail });
        Heading::of(&self.handle.board).describe(|heading| heading.order = status);
    }
}

impl NodePhase for OrdersPhase {
    type Reads = Identity;

    /// A node answers in its report.
    fn is_needed(node: &NodePlan) -> bool {
        node.group.is_some() && node.reporting.report_to_store
    }

    fn input(node: Arc<NodePlan>, identity: Identity) -> Option<Input> {
        Some((node, identity))
    }
}

impl Phase for OrdersPhase {
    const INFO: Info = Info::new("orders", Pace::SCARCE).in_background();
    type In = Input;
    type Seen = Standing;
    type Change = Request;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, input: &Input) -> Result<Standing, Finding> {
        let (node, _) = input;
        let stored = rollout::if_allowed(Order::read(ports, &Store::of(node)).await)?;
        Heading::of(&self.handle.board).describe(|heading| heading.takes_orders = stored.is_some());
        let order = stored.filter(|stored| stored.exists()).map(|stored| stored.record);
        if order.as_ref() != self.last.as_ref().map(|(last, _)| last) {
            self.last = order.clone().map(|order| (order, Instant::now()));
        }
        let order = order.unwrap_or_default();
        let standing = self.standing(ports, input, &order).await?;
        self.announce(node, &order, &standing);
        Ok(standing)
    }

    fn decide(_: &Input, standing: &Standing) -> Next<Request, ()> {
        match standing {
            Standing::ToRequest(config) => Next::change(Request(config.clone())),
            Standing::Free => Next::Ready((), "no rollout concerns this node".into()),
            _ => Next::Ready((), "following a rollout".into()),
        }
    }

    async fn apply(&mut self, _: &Ports, _: &Input, Request(config): &Request) -> Result<(), Finding> {
        ConfigPhase::request(&self.handle, SavedConfig::clone(config));
        Ok(())
    }

    fn recheck_after(&self) -> Duration {
        Duration::from_secs(match &self.last {
            Some((order, since)) if order.instruction.is_some() && since.elapsed() < STALLED => DURING_A_ROLLOUT,
            Some(_) => AT_REST,
            None => WITHOUT_AN_ORDER,
        })
    }
}
