//! What a rollout would do where, from the versions in the history. Each node works it out again for itself.

use super::Options;
use super::targets::Survey;
use crate::admin::effects::Effects;
use crate::admin::{Refusal, history};
use crate::operations::{Operator, some_of};
use crate::report::fleet::NodeRow;
use agent_clients::rollout::progress::Rollout;
use agent_frontends::boot_config::BootConfig;
use agent_frontends::native::{self, ClusterConfig, PlanOptions};
use agent_model::plan::{Instance, NodePlan};
use agent_model::protections::Protections;
use agent_model::store_layout::CLUSTER_CONFIG;
use agent_model::text;
use agent_ports::names::{GroupName, InstanceId};
use agent_ports::{NetworkLimits, Resources};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, Ipv6Addr};

/// A node that runs an older version than these is so rare that its effects may stay unknown.
const VERSIONS_SEARCHED: usize = 50;

#[derive(Serialize)]
pub struct Forecast {
    pub config_sha256: String,
    pub replaces: bool,
    /// In the order of their turns.
    pub batches: Vec<Batch>,
    pub left_out: BTreeMap<InstanceId, String>,
}

/// The nodes of a group that run the same config.
#[derive(Serialize)]
pub struct Batch {
    pub group: GroupName,
    pub is_of_workers: bool,
    pub instances: Vec<InstanceId>,
    /// `None` if the history lacks the config that they run.
    pub effects: Option<Effects>,
    #[serde(skip)]
    sha256: Option<String>,
}

pub async fn forecast(operator: Operator<'_>, options: &Options) -> Result<Forecast, Refusal> {
    let survey = Survey::take(operator).await?;
    let config_sha256 = survey.fleet.config_sha256.clone();
    let goal = options.goal(config_sha256.clone());
    let mut rollout = Rollout::new(String::new(), goal, options.only_group.clone());
    survey.enlist(&mut rollout)?;
    let nodes = BTreeMap::from_iter(survey.fleet.nodes.iter().map(|node| (&*node.instance_id, node)));
    let mut batches: Vec<Batch> = Vec::new();
    for target in rollout.waiting {
        let Some(node) = nodes.get(&*target.instance) else {
            continue;
        };
        let is_its = |batch: &&mut Batch| batch.group == target.group && batch.sha256 == node.config_sha256;
        match batches.iter_mut().find(is_its) {
            Some(batch) => batch.instances.push(target.instance),
            None => batches.push(Batch {
                effects: effects_on(operator, &survey, node, &target.group).await?,
                group: target.group,
                is_of_workers: target.is_worker,
                instances: vec![target.instance],
                sha256: node.config_sha256.clone(),
            }),
        }
    }
    Ok(Forecast {
        config_sha256,
        replaces: options.replace,
        batches,
        left_out: rollout.left_out,
    })
}

async fn config_in_use(
    operator: Operator<'_>,
    survey: &Survey,
    node: &NodeRow,
) -> Result<Option<ClusterConfig>, Refusal> {
    let Operator { ports, store, .. } = operator;
    if node.config_sha256.as_ref() == Some(&survey.fleet.config_sha256) {
        return Ok(Some(survey.config.clone()));
    }
    for number in history::numbers(ports, store)
        .await?
        .into_iter()
        .rev()
        .take(VERSIONS_SEARCHED)
    {
        let file = history::read(ports, store, number)
            .await
            .map(|version| version.config)
            .unwrap_or_default();
        if node.config_sha256 == Some(text::sha256_hex(&file)) {
            return Ok(native::load_on_node(CLUSTER_CONFIG, file.as_bytes())
                .ok()
                .map(|checked| checked.config));
        }
    }
    Ok(None)
}

async fn effects_on(
    operator: Operator<'_>,
    survey: &Survey,
    node: &NodeRow,
    group: &GroupName,
) -> Result<Option<Effects>, Refusal> {
    let Some(in_use) = config_in_use(operator, survey, node).await? else {
        return Ok(None);
    };
    let taken = node
        .protections
        .iter()
        .flatten()
        .filter_map(|name| name.parse().ok())
        .collect();
    let old = plan_of_any_instance(operator, &in_use, group, &taken).await?;
    let new = plan_of_any_instance(operator, &survey.config, group, &survey.protections).await?;
    Ok(old.zip(new).map(|(old, new)| Effects::between(&old, &new)))
}

/// Only its difference from another such plan means anything, so the instance is made up.
async fn plan_of_any_instance(
    Operator { ports, store, .. }: Operator<'_>,
    config: &ClusterConfig,
    name: &GroupName,
    protections: &Protections,
) -> Result<Option<NodePlan>, Refusal> {
    let Some(group) = config.groups.get(name) else {
        return Ok(None);
    };
    let boot = BootConfig {
        store: store.url.clone(),
        group: name.clone(),
        config_version: None,
        config_sha256: None,
    };
    let instance = Instance {
        id: "i-00000000000000000".parse()?,
        instance_type: None,
        region: store.region.clone(),
        zone: format!("{}a", store.region),
        ipv4: Some(Ipv4Addr::new(192, 0, 2, 1)),
        ipv6: Some(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1)),
        public_ipv4: None,
        account: None,
        vpc: None,
        role: None,
    };
    let options = PlanOptions {
        managed: config.is_managed() != Some(false),
        network: Some(NetworkLimits {
            interfaces: 3,
            ipv4_per_interface: 10,
        }),
        has_resource_name: false,
        protections: protections
            .iter()
            .copied()
            .filter(|protection| group.role.heeds(*protection))
            .collect(),
        secrets: agent_clients::secrets::present(ports, store, &config.secrets_of(group)).await?,
        key_generation: 0,
    };
    let resources = Resources {
        cpus: 2,
        memory_mib: 8192,
    };
    Ok(native::describe(config, &boot, &instance, resources, &options).ok())
}

impl Batch {
    fn what_happens(&self) -> String {
        let Some(effects) = &self.effects else {
            return "the history lacks their config, so they alone know what restarts".into();
        };
        let restarts = text::list(&effects.restarts);
        match (effects.obstacle, &effects.disturbance) {
            (Some(obstacle), _) => format!("only --replace can change {obstacle}"),
            (None, Some(why)) => format!("drained, as {why}; restarts: {restarts}"),
            (None, None) if effects.restarts.is_empty() => {
                "nothing restarts, unless it reads a secret that has changed".into()
            }
            (None, None) => format!("not drained; restarts: {restarts}"),
        }
    }
}

impl Forecast {
    pub fn describe(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for batch in &self.batches {
            let what = if self.replaces {
                "drained and replaced".into()
            } else {
                batch.what_happens()
            };
            lines.push(format!("{} ({}): {what}", batch.group, some_of(&batch.instances)));
        }
        if lines.is_empty() {
            lines.push("every node that can be reached has the published config".into());
        }
        lines.extend(
            self.left_out
                .iter()
                .map(|(instance, why)| format!("{instance} is left out: {why}")),
        );
        lines
    }

    pub(super) fn require_no_obstacle(&self) -> Result<(), String> {
        for batch in &self.batches {
            if let Some(obstacle) = batch.effects.as_ref().and_then(|effects| effects.obstacle) {
                return Err(format!(
                    "in group {}, the config changes {obstacle}, which a running node cannot take; add --replace",
                    batch.group
                ));
            }
        }
        Ok(())
    }

    /// What is unknown may disturb pods.
    pub(super) fn drained_groups(&self) -> BTreeSet<GroupName> {
        let drains = |batch: &&Batch| {
            self.replaces
                || batch
                    .effects
                    .as_ref()
                    .is_none_or(|effects| effects.disturbance.is_some())
        };
        self.batches
            .iter()
            .filter(drains)
            .map(|batch| batch.group.clone())
            .collect()
    }
}
