//! What a laptop does to a running cluster: through the store, with no login and no path to the nodes.
//!
//! Each long operation records its steps in the store under a [`session::Session`], so that running it again, from any
//! machine, goes on where it stopped. `remote` is the nodes' side.

mod ask;
pub mod login;
pub mod members;
pub mod restore;
pub mod rollout;
pub mod rotate;
mod session;
mod volumes;

use crate::admin::Refusal;
use crate::report::fleet::{self, Fleet, Region};
use agent_clients::store::Store;
use agent_model::text;
use agent_ports::Ports;

/// Whoever runs a command.
#[derive(Clone, Copy)]
pub struct Operator<'a> {
    pub ports: &'a Ports,
    /// With the cluster's region, and the key to write with.
    pub store: &'a Store,
    /// For others who find the store in use.
    pub name: &'a str,
    /// Is told of each step.
    pub listener: &'a dyn Fn(&str),
}

impl Operator<'_> {
    fn say(&self, line: impl AsRef<str>) {
        (self.listener)(&text::printable(line.as_ref()));
    }

    async fn fleet(&self) -> Result<Fleet, Refusal> {
        Ok(fleet::survey(self.ports, self.store, Some(Region::Given(&self.store.region))).await?)
    }

    async fn new_id(&self) -> Result<String, Refusal> {
        Ok(format!("{:.16}", text::sha256_hex(self.ports.host.random().await?)))
    }
}

/// The first few, and how many more.
fn some_of<Item: ToString>(items: impl IntoIterator<Item = Item>) -> String {
    text::list(text::at_most(
        5,
        items.into_iter().map(|item| item.to_string()).collect(),
    ))
}
