//! The commands of `agent cluster`, as someone runs them who has a policy of `agent iam-policy --for`.

use crate::cloud::{PERSON, REGION};
use crate::machine::Agent;
use crate::world::ports::SimPorts;
use crate::{World, example};
use agent_clients::rollout::progress::KeyKind;
use agent_clients::store::Store;
use agent_core::admin::{Done, Refusal, copy, history, publish};
use agent_core::operations::rollout::{self, Options, Summary};
use agent_core::operations::{Operator, restore, rotate};
use agent_ports::Ports;
use std::cell::RefCell;
use std::rc::Rc;

pub struct Laptop {
    pub id: String,
    pub ports: Ports,
    pub store: Store,
    world: World,
    said: Rc<RefCell<String>>,
    listener: Box<dyn Fn(&str)>,
}

impl World {
    pub fn laptop(&self) -> Laptop {
        self.laptop_of("operator")
    }

    pub fn laptop_of(&self, person: &str) -> Laptop {
        let id = format!("{PERSON}{person}");
        self.lock().machines.entry(id.clone()).or_default().agent = Agent::default();
        let said = Rc::new(RefCell::new(String::new()));
        let (screen, world) = (said.clone(), self.clone());
        let listener = move |line: &str| {
            world.cloud(|cloud| cloud.faults.note("laptop", line));
            *screen.borrow_mut() += &format!("{line}\n");
        };
        let (world, instance) = (self.clone(), id.clone());
        Laptop {
            ports: SimPorts { world, instance }.into_ports(),
            store: Store::new(example::STORE.parse().unwrap(), REGION),
            world: self.clone(),
            listener: Box::new(listener),
            said,
            id,
        }
    }
}

impl Laptop {
    /// Like a node, it may write only in the agent's own folders.
    pub const SCRATCH: &str = "/run/bootstrap-agent/snapshot.db";

    pub fn operator(&self) -> Operator<'_> {
        Operator {
            ports: &self.ports,
            store: &self.store,
            name: &self.id,
            listener: &*self.listener,
        }
    }

    /// All that commands have told of their progress.
    pub fn said(&self) -> String {
        self.said.borrow().clone()
    }

    pub fn has_crashed(&self) -> bool {
        self.world.lock().machine(&self.id).agent.has_crashed
    }

    /// Ends once an injected crash has hit it.
    pub async fn crash(&self) {
        while !self.has_crashed() {
            tokio::time::sleep(crate::secs(1)).await;
        }
    }

    pub async fn publish(&self, text: &str) -> Result<(), Refusal> {
        let Self { ports, store, .. } = self;
        let config = agent_frontends::native::load_on_node("cluster.toml", text.as_bytes())
            .unwrap()
            .config;
        let change = publish::examine(ports, store, &config, text.as_bytes(), &Default::default()).await?;
        history::record(ports, store, &self.id, "found in the store").await?;
        change.upload(ports, store, &config, text.as_bytes()).await?;
        copy::refresh(ports, store).await
    }

    pub async fn roll_out(&self, options: &Options) -> Result<Summary, Refusal> {
        rollout::run(self.operator(), options, Self::SCRATCH).await
    }

    pub async fn rotate(&self, kind: KeyKind, consent: rotate::Consent) -> Done {
        rotate::rotate(self.operator(), kind, consent, &Options::default(), Self::SCRATCH).await
    }

    pub async fn plan_restore(&self, snapshots: &[String]) -> Result<restore::Plan, Refusal> {
        restore::plan(self.operator(), &[], snapshots, Self::SCRATCH).await
    }

    /// From the newest snapshots, unless one is unfinished.
    pub async fn restore(&self) -> Done {
        let is_unfinished = restore::is_unfinished(self.operator(), &[], &[]).await?;
        let plan = if is_unfinished {
            None
        } else {
            Some(self.plan_restore(&[]).await?)
        };
        restore::carry_out(self.operator(), plan).await
    }
}
