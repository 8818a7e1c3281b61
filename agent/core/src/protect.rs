//! `agent cluster protect`: switching on the protections that a running cluster is ready for.
//!
//! It judges by the nodes' reports. Two protections take a second round, since every node must be able to work with them
//! before any depends on that.

use crate::admin::{Refusal, encrypted, init};
use crate::report::fleet::{Fleet, Health, NodeRow};
use agent_clients::protections;
use agent_clients::store::Store;
use agent_frontends::native::{self, ClusterConfig, Role};
use agent_model::finding::Code;
use agent_model::protections::{NODE_COUNT, Protection, Protections};
use agent_model::status::FindingStatus;
use agent_model::store_layout::CLUSTER_CONFIG;
use agent_model::text;
use agent_ports::Ports;
use serde::Serialize;
use std::collections::BTreeMap;

#[derive(Debug, Default, Serialize)]
pub struct Plan {
    pub ready: Protections,
    /// The others that are pending, each with what it waits for.
    pub waiting: BTreeMap<Protection, Vec<String>>,
    #[serde(skip)]
    kms_key: Option<String>,
}

/// `allowed` are those that may refuse what runs today.
pub async fn plan(ports: &Ports, store: &Store, fleet: &Fleet, allowed: &Protections) -> Result<Plan, Refusal> {
    let mut plan = Plan::default();
    if fleet.pending_protections.is_empty() {
        return Ok(plan);
    }
    // A node would let a flag stand that undoes a protection.
    let bytes = store.require(ports, CLUSTER_CONFIG).await?;
    let checked = native::load(&store.address(CLUSTER_CONFIG), &bytes);
    let refused = |problems| format!("correct the config and publish it first: {}", text::list(problems));
    let config = checked.map_err(refused)?.config;
    plan.kms_key = encrypted(store, &config).kms_key;
    let cluster = Cluster { fleet, config: &config };
    cluster.require_every_node()?;
    for &protection in &fleet.pending_protections {
        let mut reasons = cluster.unprepared_for(protection);
        if !allowed.contains(&protection) {
            reasons.extend(cluster.objections_to(protection));
        }
        if reasons.is_empty() {
            plan.ready.insert(protection);
        } else {
            plan.waiting.insert(protection, reasons);
        }
    }
    Ok(plan)
}

impl Plan {
    pub async fn carry_out(&self, ports: &Ports, store: &Store) -> Result<(), Refusal> {
        let store = &Store {
            kms_key: self.kms_key.clone(),
            ..store.clone()
        };
        for &protection in &self.ready {
            if protection == Protection::EncryptionKey {
                init::make_encryption_key(ports, store).await?;
            }
            protections::switch_on(ports, store, protection).await?;
        }
        Ok(())
    }
}

struct Cluster<'a> {
    fleet: &'a Fleet,
    config: &'a ClusterConfig,
}

fn warning(node: &NodeRow, code: Code) -> Option<&FindingStatus> {
    node.warnings.iter().find(|warning| warning.code == code.id())
}

/// Whether the node has the protection, and cannot go back to a config without it.
fn holds(node: &NodeRow, protection: Protection) -> bool {
    let taken = node.protections.as_ref();
    !node.is_on_trial && taken.is_some_and(|taken| taken.contains(protection.name()))
}

fn ids<'a>(nodes: impl Iterator<Item = &'a NodeRow>) -> Option<String> {
    const MOST: usize = 10;
    let ids = text::at_most(MOST, nodes.map(|node| node.instance_id.clone()).collect());
    (!ids.is_empty()).then(|| text::list(ids))
}

impl Cluster<'_> {
    fn running(&self) -> impl Iterator<Item = &NodeRow> {
        self.fleet.nodes.iter().filter(|node| node.state != Health::Gone)
    }

    fn role(&self, node: &NodeRow) -> Option<Role> {
        let group = node.group.as_ref()?.parse().ok()?;
        Some(self.config.groups.get(&group)?.role)
    }

    /// A node whose group is gone from the config may be one too.
    fn may_be_control_plane(&self, node: &NodeRow) -> bool {
        self.role(node).is_none_or(|role| role == Role::ControlPlane)
    }

    /// Every node must be able to follow, or a protection would split the cluster.
    fn require_every_node(&self) -> Result<(), String> {
        let unchanged = "nothing was switched on";
        if let Some(what) = self.fleet.unknown.first() {
            return Err(format!("{unchanged}, since this is unknown: {what}"));
        }
        let is_silent = |node: &&NodeRow| node.state == Health::Silent;
        let has_old_agent = |node: &&NodeRow| node.protections.is_none();
        let has_old_policy = |node: &&NodeRow| warning(node, Code::PolicyOutdated).is_some();
        let policies = "regenerate the IAM policies with `agent iam-policy`, and apply them";
        if let Some(nodes) = ids(self.running().filter(is_silent)) {
            Err(format!(
                "{unchanged}, since there is no report from {nodes}; install this agent there, {policies}"
            ))
        } else if let Some(nodes) = ids(self.running().filter(has_old_agent)) {
            Err(format!(
                "{unchanged}, since an older agent runs on {nodes}; install this one there, and in the AMI"
            ))
        } else if let Some(nodes) = ids(self.running().filter(has_old_policy)) {
            Err(format!(
                "{unchanged}, since the role of {nodes} lacks permissions; {policies}"
            ))
        } else if let Some(slot) = self.fleet.slots.iter().find(|slot| slot.state == Health::Unknown) {
            Err(format!(
                "{unchanged}, since there is no report from the holder of member {}; start it and install this agent there, or terminate it",
                slot.member
            ))
        } else if self.running().next().is_none() {
            Err(format!("{unchanged}, since no node runs"))
        } else {
            Ok(())
        }
    }

    /// What nodes must have taken first. No flag overrides this.
    fn unprepared_for(&self, protection: Protection) -> Vec<String> {
        // One that is stopped comes back with the config that it had.
        let may_return = |node: &&NodeRow| node.state != Health::Gone || node.is_stopped;
        let nodes = self.fleet.nodes.iter().filter(may_return);
        let (first, concerned): (_, Vec<_>) = match protection {
            Protection::SecretsEncryption => (
                Protection::EncryptionKey,
                nodes.filter(|node| self.may_be_control_plane(node)).collect(),
            ),
            Protection::NoJoinToken => (
                Protection::NodeCertificates,
                nodes.filter(|node| self.role(node) != Some(Role::Etcd)).collect(),
            ),
            _ => return Vec::new(),
        };
        let lacks_it =
            |node: &&NodeRow| !holds(node, first) || (self.may_be_control_plane(node) && node.state != Health::Ready);
        let lacking = ids(concerned.into_iter().filter(lacks_it));
        match lacking {
            Some(nodes) => vec![format!(
                "{first} must be in force first on {nodes}: run `agent cluster rollout`"
            )],
            None if self.fleet.pending_protections.contains(&first) => vec![format!("{first} must be on first")],
            None => Vec::new(),
        }
    }

    /// What the protection would or might break.
    fn objections_to(&self, protection: Protection) -> Vec<String> {
        let mut objections = match protection {
            Protection::KubeletHardening => vec![
                "new pods get the default seccomp profile and at most 16,384 processes, and no one can tell which need more".into(),
            ],
            Protection::ShortTokens => vec![
                "a pod that never reads its token again would fail after an hour; the audit log marks such requests `stale-token`".into(),
            ],
            Protection::PodSecurity | Protection::NetworkPolicyGuard | Protection::LimitedAnonymous => self.workloads_in_the_way(protection),
            Protection::NodeCertificates | Protection::NoJoinToken => self.nodes_out_of_reach(),
            _ => Vec::new(),
        };
        if !objections.is_empty() {
            objections.push(format!("to go ahead all the same, add --allow {protection}"));
        }
        objections
    }

    /// What the control planes have found in the cluster.
    fn surveys(&self) -> impl Iterator<Item = &FindingStatus> {
        let control_planes = self.running().filter(|node| self.may_be_control_plane(node));
        control_planes.filter_map(|node| warning(node, Code::ProtectionPending))
    }

    /// The nodes for which no control plane would sign.
    fn nodes_out_of_reach(&self) -> Vec<String> {
        let mut objections = Vec::new();
        if let Some(nodes) = ids(self.running().filter(|node| node.is_elsewhere)) {
            objections.push(format!(
                "it would refuse {nodes}, since EC2 does not know them in this account and region"
            ));
        }
        let evidence = self.surveys().flat_map(|survey| &survey.evidence);
        let counts = evidence.filter(|evidence| evidence.name == NODE_COUNT);
        let registered = counts.filter_map(|count| count.value.parse().ok()).max().unwrap_or(0);
        let reporting = self
            .running()
            .filter(|node| self.role(node) != Some(Role::Etcd))
            .count();
        if registered > reporting {
            objections.push(format!(
                "{registered} Nodes are Ready and only {reporting} report; it would refuse any that lacks this agent, such as one that `kubeadm join` added"
            ));
        }
        objections
    }

    fn workloads_in_the_way(&self, protection: Protection) -> Vec<String> {
        let surveys = Vec::from_iter(
            self.surveys()
                .filter(|finding| finding.summary.contains(protection.name())),
        );
        if surveys.is_empty() {
            return vec![
                "no control plane has reported yet what this would refuse; it must have taken the published config"
                    .into(),
            ];
        }
        let evidence = surveys.iter().flat_map(|survey| &survey.evidence);
        let named = evidence.filter(|evidence| evidence.name == protection.would_refuse());
        let mut workloads = Vec::from_iter(named.map(|evidence| format!("it would refuse: {}", evidence.value)));
        workloads.sort();
        workloads.dedup();
        workloads
    }
}
