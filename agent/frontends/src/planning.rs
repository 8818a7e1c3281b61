//! The one place that picks a front end. The daemon and `agent render` both come here.

use crate::add_on_network::{self, AddOn};
use crate::boot::Boot;
use crate::boot_config::BootConfig;
use crate::kops::gather::Objects;
use crate::machine_facts::MachineFacts;
use crate::native::{ClusterConfig, CniMode, PlanOptions, Role};
use crate::{eks, kops, native};
use agent_model::plan::{Instance, NodePlan};
use agent_model::problem::Problem;
use agent_ports::Resources;
use agent_ports::names::Label;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// What a front end needs to know of the machine and from AWS. It is saved with the config, so that a reboot needs no AWS. It may hold keys.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Gathered {
    pub facts: MachineFacts,
    pub objects: Objects,
    pub members: BTreeSet<Label>,
    /// The user data has parts that cloud-init must run before containerd and kubelet start.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_scripts: bool,
}

/// All that goes into a plan beside the config.
pub struct Inputs<'a> {
    pub instance: &'a Instance,
    pub resources: Resources,
    pub gathered: &'a Gathered,
    pub known: &'a PlanOptions,
}

/// Pure. `text` is the config that `boot` leads to, and `own` is that text parsed, if it is a `cluster.toml`.
pub fn plan(boot: &Boot, text: &str, own: Option<&ClusterConfig>, inputs: &Inputs) -> Result<NodePlan, Problem> {
    let Inputs {
        instance,
        resources,
        gathered,
        known,
    } = *inputs;
    let Gathered {
        facts,
        objects,
        members,
        has_scripts,
    } = gathered;
    let network = known.network;
    let for_eks = eks::Inputs {
        instance,
        resources,
        facts,
        network,
        has_scripts: *has_scripts,
    };
    let damaged = || Problem::new(boot.document(), "the copy of it is damaged");
    match boot {
        Boot::Kops { kops: boot } => kops::describe(
            text,
            &kops::Inputs {
                boot,
                instance,
                facts,
                network,
                objects,
                members,
            },
        ),
        Boot::Eks { .. } => eks::describe(&serde_json::from_str(text).map_err(|_| damaged())?, &for_eks),
        Boot::Own(boot) => {
            let config = own.ok_or_else(damaged)?;
            let mut node = native::describe(config, boot, instance, resources, known)?;
            if has_network_add_on(config, boot) {
                add_on_network::prepare(&mut node.machine.extras, AddOn::Interfaces, facts);
            }
            let Some((eks, group)) = config.eks.as_ref().zip(config.groups.get(&boot.group)) else {
                return Ok(node);
            };
            let node_config = native::eks::node_config(config, eks, group, facts, &node);
            // nodeadm's choice of a runtime goes by what the image has.
            let mut facts = facts.clone();
            facts
                .programs
                .extend(node.machine.needed_programs.iter().map(|path| path.to_string()));
            let facts = &facts;
            let for_eks = eks::Inputs { facts, ..for_eks };
            let mut node = native::eks::combine(node, eks::describe(&node_config, &for_eks)?, config);
            node.machine
                .extras
                .files
                .extend(eks::shutdown_delay_file(&node.kubelet.config, facts));
            Ok(node)
        }
    }
}

/// The config does not say which add-on it is, so it may be one that takes network interfaces.
pub fn has_network_add_on(config: &ClusterConfig, boot: &BootConfig) -> bool {
    config.cni.mode == CniMode::Daemonset
        && config
            .groups
            .get(&boot.group)
            .is_some_and(|group| group.role != Role::Etcd)
}

/// Why a node must not take this config, if it asks for something that the agent does not do.
pub fn refusal(boot: &Boot, node: &NodePlan) -> Option<Problem> {
    if node.unsupported.is_empty() {
        return None;
    }
    let problem = Problem::new(
        boot.document(),
        format!("the agent cannot carry out {}", node.unsupported.join("; ")),
    );
    Some(if matches!(boot, Boot::Kops { .. }) {
        problem.suggest(kops::WHAT_WORKS)
    } else {
        problem
    })
}
