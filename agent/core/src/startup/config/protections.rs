//! Which protections a node takes with its config.

use agent_clients::protections::{self, Marks};
use agent_clients::store::Store;
use agent_frontends::native::{ClusterConfig, Role, SUIT_ANY_CLUSTER};
use agent_model::finding::{Code, Finding};
use agent_model::protections::Protections;
use agent_model::text;
use agent_ports::Ports;

pub struct Taker<'a> {
    pub config: &'a ClusterConfig,
    pub role: Role,
    /// The node is known to be in a cluster that the agent runs, and may list the whole store.
    pub is_managed: bool,
}

impl Taker<'_> {
    /// `held` are those that a converged node has taken, on trial or for good. It never loses one, whatever becomes of the
    /// store, so with all that its config wants it need not ask.
    pub async fn on_node(&self, ports: &Ports, store: &Store, held: Protections) -> Result<Protections, Finding> {
        if self.heeded(self.config.wanted_protections()).is_subset(&held) {
            return Ok(held);
        }
        let marks = if self.is_managed {
            protections::of_whole_store(ports, store).await?
        } else {
            protections::if_allowed(protections::marks(ports, store).await)?.unwrap_or_default()
        };
        Ok(&self.take(marks)? | &held)
    }

    /// For `agent render`, which sees the whole store whatever the role.
    pub async fn offline(&self, ports: &Ports, store: &Store) -> Result<Protections, Finding> {
        let mut taken = self.take(protections::of_whole_store(ports, store).await?)?;
        taken.retain(|protection| self.is_managed || SUIT_ANY_CLUSTER.contains(protection));
        Ok(taken)
    }

    fn take(&self, marks: Marks) -> Result<Protections, Finding> {
        if self.role == Role::ControlPlane && !marks.unknown.is_empty() {
            let summary = format!(
                "the cluster has protections that this agent lacks: {}",
                text::list(&marks.unknown)
            );
            return Err(Finding::new(Code::ConfigInvalid, summary).fixed_by("Put a newer agent in the image."));
        }
        // `agent cluster init` is about to switch them on.
        Ok(self.heeded(if marks.is_of_a_new_cluster {
            self.config.wanted_protections()
        } else {
            marks.on
        }))
    }

    fn heeded(&self, mut protections: Protections) -> Protections {
        protections.retain(|protection| self.role.heeds(*protection));
        protections
    }
}
