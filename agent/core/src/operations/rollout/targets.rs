//! Which running nodes a rollout has yet to reach, and in what order.

use crate::admin::{Refusal, stored_config};
use crate::operations::Operator;
use crate::report::fleet::{Fleet, Health, NodeRow};
use agent_clients::protections;
use agent_clients::rollout::progress::{Goal, Rollout, Target};
use agent_clients::rollout::{Gate, GateState, Order};
use agent_frontends::native::{ClusterConfig, Role};
use agent_model::finding::Code;
use agent_model::protections::{Protection, Protections};
use agent_model::text;
use agent_ports::names::{GroupName, InstanceId};
use std::collections::{BTreeMap, BTreeSet};

/// The cluster, as a rollout needs to know it.
pub struct Survey {
    pub config: ClusterConfig,
    pub fleet: Fleet,
    /// The groups in which the published config has passed.
    open: BTreeSet<GroupName>,
    pub protections: Protections,
    order: Order,
}

fn has_warning(node: &NodeRow, code: Code) -> bool {
    node.warnings.iter().any(|warning| warning.code == code.id())
}

fn lacks(node: &NodeRow, role: Role, protection: Protection) -> bool {
    role.heeds(protection)
        && node
            .protections
            .as_ref()
            .is_none_or(|taken| !taken.contains(&protection.to_string()))
}

impl Survey {
    pub async fn take(operator: Operator<'_>) -> Result<Self, Refusal> {
        let Operator { ports, store, .. } = operator;
        let config = stored_config(ports, store).await?;
        if !config.status.report_to_store {
            return Err(String::from(
                "nodes answer in their reports, so this needs `report_to_store = true` under [status]",
            )
            .into());
        }
        let mut open = BTreeSet::new();
        for group in config.groups.keys() {
            let is_open = Gate::read(ports, store, group).await?.record.state == GateState::Open;
            open.extend(is_open.then(|| group.clone()));
        }
        Ok(Self {
            fleet: operator.fleet().await?,
            protections: protections::marks(ports, store).await?.on,
            order: Order::read(ports, store).await?.record,
            config,
            open,
        })
    }

    /// The nodes in service, with their groups.
    fn nodes(&self) -> impl Iterator<Item = (&NodeRow, InstanceId, &GroupName, Role)> {
        let in_service = self
            .fleet
            .nodes
            .iter()
            .filter(|node| !matches!(node.state, Health::Gone | Health::Leaving | Health::Warm));
        in_service.filter_map(|node| {
            let (name, group) = self
                .config
                .groups
                .get_key_value(&node.group.as_ref()?.parse::<GroupName>().ok()?)?;
            Some((node, node.instance_id.parse().ok()?, name, group.role))
        })
    }

    pub fn has_a_ready_node(&self, group: &GroupName) -> bool {
        self.nodes()
            .any(|(node, _, own, _)| own == group && node.state == Health::Ready)
    }

    pub fn nodes_without(&self, protection: Protection) -> Vec<InstanceId> {
        let lacking = self.nodes().filter(|(node, _, _, role)| lacks(node, *role, protection));
        lacking.map(|(_, instance, ..)| instance).collect()
    }

    fn is_behind(&self, goal: &Goal, (node, group, role): (&NodeRow, &GroupName, Role), is_first_survey: bool) -> bool {
        let has_other_text = node.config_sha256.as_deref() != goal.config_sha256();
        match goal {
            Goal::Keys(wanted) => role != Role::Worker || wanted.workers > self.order.settled_keys.workers,
            Goal::Replace { .. } => is_first_survey || (has_other_text && !node.is_pinned),
            Goal::InPlace { .. } => {
                // A node learns of a new secret or protection only at its next look.
                has_other_text
                    || node.is_on_trial
                    || !self.open.contains(group)
                    || self.protections.iter().any(|protection| lacks(node, role, *protection))
                    || has_warning(node, Code::ConfigPending)
                    || has_warning(node, Code::ConfigRolledBack)
            }
        }
    }

    /// Adds the nodes that are behind and that it does not know yet.
    pub fn enlist(&self, rollout: &mut Rollout) -> Result<(), Refusal> {
        if let Some(group) = rollout
            .only_group
            .as_ref()
            .filter(|group| !self.config.groups.contains_key(group))
        {
            return Err(format!(
                "there is no group `{group}`; there are {}",
                text::list(self.config.groups.keys())
            )
            .into());
        }
        let is_first_survey = rollout.group_sizes.is_empty();
        let known = rollout.known_instances();
        let mut sizes = BTreeMap::new();
        let mut found = Vec::new();
        for (node, instance, group, role) in self.nodes() {
            *sizes.entry(group.clone()).or_default() += 1;
            if !rollout.covers(group)
                || known.contains(&instance)
                || !self.is_behind(&rollout.goal, (node, group, role), is_first_survey)
            {
                continue;
            }
            if let Some(why) = out_of_reach(&rollout.goal, node, role)? {
                rollout.left_out.insert(instance, why.into());
                continue;
            }
            let is_worker = role == Role::Worker;
            let was_ready = node.state == Health::Ready;
            // A member that is down goes first, at no cost to the quorum. A canary had better be a node that works.
            let is_later = if is_worker {
                !was_ready
            } else {
                was_ready && !node.is_on_trial
            };
            // One that has tried this config is the canary again, so that no second node gets a bad one.
            let rank = (
                is_worker,
                role != Role::Etcd,
                is_later,
                !has_warning(node, Code::ConfigRolledBack),
            );
            let target = Target {
                instance,
                group: group.clone(),
                is_worker,
                member: node.member.clone(),
                was_ready,
            };
            found.push((rank, target));
        }
        found.sort_by_key(|(rank, _)| *rank);
        rollout.waiting.extend(found.into_iter().map(|(_, target)| target));
        rollout.group_sizes = sizes;
        Ok(())
    }
}

/// Why the rollout goes on without the node, if it does. `Err` is for a node that a rotation would cut off.
fn out_of_reach(goal: &Goal, node: &NodeRow, role: Role) -> Result<Option<&'static str>, String> {
    const NO_ORDERS: &str = "it takes no orders: it needs this agent, and the policy that `agent iam-policy` prints";
    const SILENT: &str = "it does not report";
    let is_silent = node.state == Health::Silent;
    match goal {
        Goal::Keys(_) if !node.takes_orders && !is_silent => {
            Err(format!("{} would be cut off, as {NO_ORDERS}", node.instance_id))
        }
        Goal::Keys(_) if is_silent && role != Role::Worker => Err(format!(
            "{} does not report; bring it back, or terminate it",
            node.instance_id
        )),
        Goal::InPlace { .. } if node.is_pinned => Ok(Some("its user data pins a version of the config")),
        Goal::Replace { .. } if is_silent => Ok(None),
        _ if is_silent => Ok(Some(SILENT)),
        _ if !node.takes_orders => Ok(Some(NO_ORDERS)),
        _ => Ok(None),
    }
}
