//! `agent cluster status`: every slot and every reporting node, read from outside the cluster.

mod slots;
mod unfinished;
mod view;

use crate::admin::Refusal;
use agent_clients::etcd::{Roster, backups};
use agent_clients::store::Store;
use agent_clients::{protections, reports};
use agent_frontends::native::{self, ClusterConfig};
use agent_model::finding::{Code, Finding, Severity};
use agent_model::marks;
use agent_model::protections::Protections;
use agent_model::status::{FindingStatus, Status};
use agent_model::store_layout::{CLUSTER_CONFIG, STATUS_FOLDER};
use agent_model::text::{self, printable};
use agent_ports::names::Label;
use agent_ports::{OtherInstance, Ports};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

const NO_REGION: &str = "give the cluster's region with --region";
const TIME_FOR_A_BACKUP: Duration = Duration::from_secs(600);

#[derive(Debug, Serialize)]
pub struct Fleet {
    pub cluster: String,
    /// Of the published config.
    pub config_sha256: String,
    pub slots: Vec<SlotRow>,
    pub nodes: Vec<NodeRow>,
    pub backups: Vec<BackupRow>,
    /// Those that the config asks for, and that `agent cluster protect` has yet to switch on.
    pub pending_protections: Protections,
    /// Each rollout, rotation or restore that has begun and has not finished.
    pub unfinished: Vec<String>,
    /// What could not be found out, and why.
    pub unknown: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct SlotRow {
    pub member: String,
    pub state: Health,
    /// The main volume, its zone and the instance that it is attached to.
    pub volume: Option<String>,
    pub zone: Option<String>,
    pub holder: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct NodeRow {
    pub instance_id: String,
    pub state: Health,
    pub group: Option<String>,
    pub member: Option<String>,
    pub age_seconds: Option<u64>,
    pub headline: String,
    pub blocker: Option<FindingStatus>,
    pub warnings: Vec<FindingStatus>,
    pub agent_version: String,
    pub config_sha256: Option<String>,
    pub is_on_trial: bool,
    /// Those that it has taken. An agent from before there were any does not say.
    pub protections: Option<BTreeSet<String>>,
    /// It is gone, but may be started again.
    pub is_stopped: bool,
    /// It reports, and EC2 does not know it in this account and region.
    pub is_elsewhere: bool,
    /// A rollout can reach it.
    pub takes_orders: bool,
    /// Its user data names one version of the config.
    pub is_pinned: bool,
}

/// An etcd cluster's newest backup.
#[derive(Debug, Serialize)]
pub struct BackupRow {
    pub etcd_cluster: String,
    pub age_seconds: Option<u64>,
    pub is_overdue: bool,
    /// Since a snapshot was last restored as a test.
    pub proof_age_seconds: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Ready,
    Starting,
    Blocked,
    /// Its reports have stopped or never began, and EC2 does not say that it is gone.
    Silent,
    Leaving,
    Warm,
    /// It is stopped or terminated. Its last report may still say why.
    Gone,
    /// No instance holds the slot.
    Vacant,
    Unknown,
}

/// Where to look for the cluster's volumes.
#[derive(Clone, Copy)]
pub enum Region<'a> {
    /// Named for this cluster.
    Given(&'a str),
    /// That of the user's variables or profile, which may be meant for other work. The nodes' reports come before it.
    Usual(&'a str),
}

fn choose_region(known: Option<Region>, reports: &[(String, Status)]) -> Option<String> {
    let reported = reports
        .iter()
        .find_map(|(_, status)| status.node.region.as_ref()?.parse::<Label>().ok());
    let reported = reported.map(|region| region.to_string());
    match known {
        Some(Region::Given(given)) => Some(given.into()),
        Some(Region::Usual(usual)) => reported.or(Some(usual.into())),
        None => reported,
    }
}

/// Where the cluster's instances and volumes are.
pub async fn region(ports: &Ports, store: &Store, known: Option<Region<'_>>) -> Result<String, Refusal> {
    let mut keys = store.list(ports, STATUS_FOLDER).await?;
    keys.truncate(3);
    let reports = reports::read_these(ports, store, &keys, &mut Vec::new()).await;
    Ok(choose_region(known, &reports).ok_or(String::from(NO_REGION))?)
}

/// Without a `region`, it is taken from the nodes' reports.
pub async fn survey(ports: &Ports, store: &Store, region: Option<Region<'_>>) -> Result<Fleet, Finding> {
    let bytes = store.require(ports, CLUSTER_CONFIG).await?;
    let checked = native::load_on_node(&store.address(CLUSTER_CONFIG), &bytes);
    let config = checked
        .map_err(|problems| Finding::new(Code::ConfigInvalid, text::list(problems)))?
        .config;
    let mut unknown = Vec::new();
    if !config.status.report_to_store {
        unknown.push("nodes do not report, since the config has `report_to_store = false` under [status]".into());
    }
    let reports = reports::read(ports, store, &mut unknown).await?;
    let mut nodes = Vec::from_iter(
        reports
            .iter()
            .map(|(instance, status)| node_row(ports, instance, status)),
    );
    let region = choose_region(region, &reports);
    let region = region.as_deref();
    if let Err(why) = compare_with_ec2(ports, region, &config, &mut nodes).await
        && (has_agent_on_every_node(&config) || nodes.iter().any(|node| node.state == Health::Silent))
    {
        unknown.push(format!("which instances run: {why}"));
    }
    let backups = backup_rows(ports, store, &config).await.unwrap_or_else(|finding| {
        unknown.push(format!(
            "how old the backups are: {}",
            Refusal::from(finding).for_a_person()
        ));
        Vec::new()
    });
    let spec = slots::planned(ports, store, &config).await?;
    let slots = slots::rows(ports, region, &config, &spec, &nodes, &mut unknown).await;
    Ok(Fleet {
        cluster: config.cluster.name.to_string(),
        config_sha256: text::sha256_hex(text::decode(&bytes).unwrap_or_default()),
        pending_protections: pending_protections(ports, store, &config).await?,
        unfinished: unfinished::describe(ports, store).await?,
        slots,
        backups,
        nodes,
        unknown: unknown.iter().map(|what| printable(what)).collect(),
    })
}

async fn pending_protections(ports: &Ports, store: &Store, config: &ClusterConfig) -> Result<Protections, Finding> {
    // A reader who may list only the reports learns of them from the control planes' warnings.
    let marks = protections::if_allowed(protections::of_whole_store(ports, store).await)?;
    let Some(marks) = marks.filter(|marks| !marks.is_of_a_new_cluster) else {
        return Ok(Protections::new());
    };
    let mut pending = &config.wanted_protections() - &marks.on;
    pending.retain(|protection| marks.has_keys || native::SUIT_ANY_CLUSTER.contains(protection));
    Ok(pending)
}

fn node_row(ports: &Ports, instance: &str, status: &Status) -> NodeRow {
    let now = ports.host.now();
    let state = match (status.out_of_service(), status.blocker()) {
        _ if reports::is_stale(status, now) => Health::Silent,
        _ if status.ready => Health::Ready,
        (Some(why), _) if why.code == Code::Leaving.id() => Health::Leaving,
        (Some(_), _) => Health::Warm,
        (None, Some(_)) => Health::Blocked,
        (None, None) => Health::Starting,
    };
    let warnings = status
        .findings
        .iter()
        .filter(|finding| finding.severity == Severity::Warning);
    NodeRow {
        instance_id: instance.into(),
        state,
        group: status.node.group.clone(),
        member: status.node.member.clone(),
        age_seconds: status.age(now).map(|age| age.as_secs()),
        headline: status.headline(),
        blocker: status.blocker().cloned(),
        warnings: warnings.cloned().collect(),
        agent_version: status.agent_version.clone(),
        config_sha256: status.config.as_ref().map(|config| config.sha256.clone()),
        is_on_trial: status
            .config
            .as_ref()
            .is_some_and(|config| config.on_trial_until.is_some()),
        protections: status.config.as_ref().and_then(|config| config.protections.clone()),
        is_stopped: false,
        is_elsewhere: false,
        takes_orders: status.node.takes_orders,
        is_pinned: status.config.as_ref().is_some_and(|config| config.is_pinned),
    }
}

fn is_stopped(state: &str) -> bool {
    ["stopping", "stopped"].contains(&state)
}

fn never_reported(instance: &OtherInstance) -> NodeRow {
    let is_stopped = is_stopped(&instance.state);
    NodeRow {
        instance_id: instance.id.to_string(),
        state: if is_stopped { Health::Gone } else { Health::Silent },
        group: None,
        member: None,
        age_seconds: None,
        headline: "it has the cluster's tag and has never reported; its EC2 console output says why".into(),
        blocker: None,
        warnings: Vec::new(),
        agent_version: String::new(),
        config_sha256: None,
        is_on_trial: false,
        protections: None,
        is_stopped,
        is_elsewhere: false,
        takes_orders: false,
        is_pinned: false,
    }
}

/// In someone else's cluster, the cluster's tag is also on nodes that have none.
fn has_agent_on_every_node(config: &ClusterConfig) -> bool {
    config.is_managed() != Some(false)
}

/// Marks the nodes whose instances no longer run, and adds the cluster's instances that have never reported.
async fn compare_with_ec2(
    ports: &Ports,
    region: Option<&str>,
    config: &ClusterConfig,
    nodes: &mut Vec<NodeRow>,
) -> Result<(), String> {
    let region = region.ok_or(NO_REGION)?;
    let for_a_person = |fault| Refusal::from(fault).for_a_person();
    let ids = Vec::from_iter(nodes.iter().filter_map(|node| node.instance_id.parse().ok()));
    let instances = ports.ec2.instances(region, &ids).await.map_err(for_a_person)?;
    if instances.is_empty() && nodes.iter().any(|node| node.state != Health::Silent) {
        return Err("EC2 knows none of the instances that report; check the account and --region".into());
    }
    let runs = |state: &str| ["pending", "running"].contains(&state);
    let states = BTreeMap::from_iter(instances.iter().map(|instance| (&*instance.id, &*instance.state)));
    for node in nodes.iter_mut() {
        let state = states.get(&*node.instance_id);
        // EC2 forgets a terminated instance, and may not know a new one yet.
        if state.map_or(node.state == Health::Silent, |state| !runs(state)) {
            node.state = Health::Gone;
        }
        node.is_stopped = state.is_some_and(|state| is_stopped(state));
        node.is_elsewhere = state.is_none() && node.state != Health::Gone;
    }
    if !has_agent_on_every_node(config) || !config.status.report_to_store {
        return Ok(());
    }
    let tag = marks::cluster_tag(&config.cluster.name);
    let tagged = ports.ec2.tagged_instances(region, &tag).await.map_err(for_a_person)?;
    let reporting = BTreeSet::from_iter(ids);
    let unheard = tagged
        .iter()
        .filter(|instance| !instance.is_gone() && !reporting.contains(&instance.id));
    nodes.extend(unheard.map(never_reported));
    Ok(())
}

/// One row for each etcd cluster that the agent has founded and is to back up.
async fn backup_rows(ports: &Ports, store: &Store, config: &ClusterConfig) -> Result<Vec<BackupRow>, Finding> {
    let mut rows = Vec::new();
    for name in config.etcd.keys().filter(|_| config.backups.enabled) {
        if Roster::read(ports, store, name).await?.is_none() {
            continue;
        }
        let all = backups::list(ports, store, name).await?;
        // One from the future would hide that backups have stopped, but this machine's clock may be a little slow.
        let now = ports.host.now();
        let newest = all.iter().rfind(|backup| backup.taken <= now + TIME_FOR_A_BACKUP);
        let age = newest.map(|backup| now.duration_since(backup.taken).unwrap_or_default());
        // A reader's policy from before there were proofs does not reach them.
        let proof = backups::Proof::read(ports, store, name).await.ok().flatten();
        rows.push(BackupRow {
            proof_age_seconds: proof.and_then(|proof| proof.age(now)).map(|age| age.as_secs()),
            etcd_cluster: name.to_string(),
            age_seconds: age.map(|age| age.as_secs()),
            is_overdue: age.is_none_or(|age| age > 2 * config.backups.every.0 + TIME_FOR_A_BACKUP),
        });
    }
    Ok(rows)
}

impl Fleet {
    pub fn is_healthy(&self) -> bool {
        let is_fine = |node: &NodeRow| {
            matches!(
                node.state,
                Health::Ready | Health::Leaving | Health::Warm | Health::Gone
            )
        };
        self.slots.iter().all(|slot| slot.state == Health::Ready)
            && self.nodes.iter().all(is_fine)
            && self.nodes.iter().any(|node| node.state == Health::Ready)
            && self.backups.iter().all(|backup| !backup.is_overdue)
            && self.unknown.is_empty()
    }

    /// Leaves out the other groups' nodes, and what concerns etcd alone.
    pub fn keep_only_group(&mut self, group: &str) {
        // One that has never reported may be of any group.
        self.nodes
            .retain(|node| node.group.as_deref().is_none_or(|own| own == group));
        self.slots.clear();
        self.backups.clear();
    }
}
