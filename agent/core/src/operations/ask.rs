//! Having a control plane carry out a task.

use super::Operator;
use crate::admin::{Refusal, stored_config};
use crate::report::fleet::{Health, NodeRow};
use agent_clients::tasks::{self, Assignment, Outcome, Task};
use agent_frontends::native::Role;
use agent_model::text;
use agent_ports::names::InstanceId;
use serde::de::DeserializeOwned;
use std::time::{Duration, SystemTime};
use tokio::time::{Instant, sleep};

/// A node looks for tasks every 10 seconds.
const TIME_TO_BEGIN: Duration = Duration::from_secs(30);
/// A snapshot may be of gigabytes.
const TIME_TO_FINISH: Duration = Duration::from_secs(900);

impl Operator<'_> {
    /// The instances that hold etcd's volumes, by EC2's word, with the ready ones first.
    pub(super) async fn members(&self) -> Result<Vec<InstanceId>, Refusal> {
        let mut fleet = self.fleet().await?;
        if fleet.slots.iter().any(|slot| slot.volume.is_none()) && fleet.slots.iter().all(|slot| slot.holder.is_none())
        {
            return Err(format!("etcd's members cannot be found: {}", text::list(&fleet.unknown)).into());
        }
        fleet.slots.sort_by_key(|slot| slot.state);
        Ok(fleet
            .slots
            .iter()
            .filter_map(|slot| slot.holder.as_ref()?.parse().ok())
            .collect())
    }

    pub(super) async fn api_servers(&self) -> Result<Vec<InstanceId>, Refusal> {
        let groups = stored_config(self.ports, self.store).await?.groups;
        let serves = |node: &&NodeRow| {
            let group = groups.iter().find(|(name, _)| node.group.as_deref() == Some(&***name));
            node.state == Health::Ready && group.is_some_and(|(_, group)| group.role == Role::ControlPlane)
        };
        let nodes = self.fleet().await?.nodes;
        Ok(nodes
            .iter()
            .filter(serves)
            .filter_map(|node| node.instance_id.parse().ok())
            .collect())
    }

    /// Turns to the next of `nodes` whenever one does not begin, or is unable.
    pub(super) async fn ask<Answer: DeserializeOwned>(
        &self,
        nodes: &[InstanceId],
        task: Task,
    ) -> Result<Answer, Refusal> {
        let mut trouble = None;
        for node in nodes {
            let key = tasks::folder_of(node) + &self.new_id().await?;
            let outcome = self.assign(&key, &task).await;
            // A node that comes back later must not do it.
            self.store.delete(self.ports, &key).await?;
            self.store.delete(self.ports, &tasks::outcome_key(&key)).await?;
            return match outcome? {
                None => continue,
                Some(Outcome::Unable(why)) => {
                    trouble = Some(format!("{node} says: {why}"));
                    continue;
                }
                Some(Outcome::Done(answer)) => serde_json::from_value(answer)
                    .map_err(|_| format!("the answer of {node} cannot be read; use the agent that it runs").into()),
                Some(Outcome::Refused(why)) => Err(format!("{node} says: {why}").into()),
                Some(Outcome::UnderWay) => {
                    Err(format!("{node} has begun, and has not finished; run the command again").into())
                }
            };
        }
        if let Some(trouble) = trouble {
            return Err(trouble.into());
        }
        Err(format!(
            "no control plane answers (asked: {}). `agent cluster status` says whether one runs; it needs this agent, and \
             the policy that this agent's `iam-policy` prints",
            text::list(nodes)
        )
        .into())
    }

    /// The last word on the task, if there is any.
    async fn assign(&self, key: &str, task: &Task) -> Result<Option<Outcome>, Refusal> {
        let now = self
            .ports
            .host
            .now()
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default();
        let assignment = Assignment {
            task: task.clone(),
            expires: (now + TIME_TO_FINISH).as_secs(),
        };
        tasks::write(self.ports, self.store, key, &assignment).await?;
        let asked = Instant::now();
        loop {
            sleep(Duration::from_secs(2)).await;
            match tasks::read(self.ports, self.store, &tasks::outcome_key(key)).await? {
                None if asked.elapsed() < TIME_TO_BEGIN => {}
                Some(Outcome::UnderWay) if asked.elapsed() < TIME_TO_FINISH => {}
                outcome => return Ok(outcome),
            }
        }
    }
}
