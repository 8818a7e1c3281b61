//! Keeping new instances from a config that has not passed a canary. This comes before any change of what is published.

use super::{Refusal, raced};
use agent_clients::rollout::progress::Progress;
use agent_clients::rollout::{Gate, GateState, Order, PassedConfig};
use agent_clients::store::Store;
use agent_clients::{protections, reports, secrets};
use agent_frontends::native::{self, ClusterConfig, Role};
use agent_model::protections::Protection;
use agent_model::status::Status;
use agent_model::store_layout::CLUSTER_CONFIG;
use agent_model::text;
use agent_ports::Ports;
use agent_ports::names::GroupName;
use std::collections::BTreeSet;

const ATTEMPTS: usize = 5;

/// The groups whose canary a control plane can name, since their instances prove who they are.
pub async fn groups_that_volunteer(
    ports: &Ports,
    store: &Store,
    config: &ClusterConfig,
) -> Result<BTreeSet<GroupName>, Refusal> {
    let marks = protections::marks(ports, store).await?;
    let nodes_prove_themselves = marks.on.contains(&Protection::NodeCertificates);
    let workers = config
        .groups
        .iter()
        .filter(|(_, group)| nodes_prove_themselves && group.role == Role::Worker);
    Ok(workers.map(|(name, _)| name.clone()).collect())
}

/// `coming` is the config that the store is about to have, and `coming_sha256` that of its text.
pub async fn close(
    ports: &Ports,
    store: &Store,
    (coming, coming_sha256): (&ClusterConfig, &str),
    groups: &[&GroupName],
) -> Result<(), Refusal> {
    let reports = reports::read(ports, store, &mut Vec::new()).await?;
    // With no reports there can be no rollout, and a closed gate would never open.
    let can_roll_out = coming.status.report_to_store && reports.iter().any(|(_, status)| status.node.takes_orders);
    if !can_roll_out && Gate::groups(ports, store).await?.is_empty() {
        return Ok(());
    }
    halt_rollout(ports, store).await?;
    let volunteering = groups_that_volunteer(ports, store, coming).await?;
    for group in groups {
        let has_a_ready_node = ready_nodes(ports, &reports, group).next().is_some();
        let state = match (can_roll_out, has_a_ready_node, volunteering.contains(*group)) {
            (true, true, _) => GateState::Closed,
            (true, false, true) => GateState::CanaryWanted,
            // Nothing would ever open it, and a broken group must be able to take its repair.
            (true, false, false) | (false, ..) => GateState::Open,
        };
        let awaited_sha256 = coming_sha256.into();
        set(ports, store, group, &Gate { state, awaited_sha256 }).await?;
    }
    Ok(())
}

fn ready_nodes<'a>(
    ports: &Ports,
    reports: &'a [(String, Status)],
    group: &'a GroupName,
) -> impl Iterator<Item = &'a Status> {
    let now = ports.host.now();
    let of_group = reports
        .iter()
        .map(|(_, status)| status)
        .filter(|status| status.node.group.as_deref() == Some(&**group));
    of_group.filter(move |status| status.ready && !reports::is_stale(status, now))
}

/// After `file` has been published. Going back to what has passed, and still runs, needs no canary.
pub async fn open_if_it_has_passed(
    ports: &Ports,
    store: &Store,
    config: &ClusterConfig,
    file: &str,
) -> Result<(), Refusal> {
    let mut reports = None;
    for (name, group) in &config.groups {
        let gate = Gate::read(ports, store, name).await?;
        let passed = PassedConfig::read(ports, store, name).await?.record;
        if gate.record.state != GateState::Closed || passed.text != file {
            continue;
        }
        if reports.is_none() {
            reports = Some(reports::read(ports, store, &mut Vec::new()).await?);
        }
        let runs_it = |status: &Status| {
            status
                .config
                .as_ref()
                .is_some_and(|in_use| in_use.sha256 == text::sha256_hex(file))
        };
        let still_runs = ready_nodes(ports, reports.as_deref().unwrap_or_default(), name).any(runs_it);
        if still_runs && passed.secrets == secrets::present(ports, store, &config.secrets_of(group)).await? {
            gate.move_to(ports, store, GateState::Open).await?;
        }
    }
    Ok(())
}

async fn set(ports: &Ports, store: &Store, group: &GroupName, wanted: &Gate) -> Result<(), Refusal> {
    for _ in 0..ATTEMPTS {
        let gate = Gate::read(ports, store, group).await?;
        if gate.record.state == GateState::Open && wanted.state != GateState::Open {
            keep_as_passed(ports, store, group).await?;
        }
        // A control plane may name a canary or open the gate at any moment.
        if gate.replace(ports, store, wanted).await? {
            return Ok(());
        }
    }
    Err(raced(store.address(&Gate::key(group))))
}

/// Copies what is published, unless that is broken or lacks the group.
async fn keep_as_passed(ports: &Ports, store: &Store, group: &GroupName) -> Result<(), Refusal> {
    let bytes = store.require(ports, CLUSTER_CONFIG).await?;
    let config = native::load_on_node(CLUSTER_CONFIG, &bytes)
        .ok()
        .map(|checked| checked.config);
    let Some(names) = config
        .as_ref()
        .and_then(|config| Some(config.secrets_of(config.groups.get(group)?)))
    else {
        return Ok(store.delete(ports, &PassedConfig::key(group)).await?);
    };
    let passed = PassedConfig {
        text: text::decode(&bytes).unwrap_or_default(),
        secrets: secrets::present(ports, store, &names).await?,
    };
    if !PassedConfig::read(ports, store, group)
        .await?
        .replace(ports, store, &passed)
        .await?
    {
        return Err(raced(store.address(&PassedConfig::key(group))));
    }
    Ok(())
}

/// What its canaries have proved is no longer what is published.
async fn halt_rollout(ports: &Ports, store: &Store) -> Result<(), Refusal> {
    for _ in 0..ATTEMPTS {
        let stored = Progress::read(ports, store).await?;
        let mut progress = stored.record.clone();
        let Some(rollout) = progress
            .rollout
            .as_mut()
            .filter(|rollout| rollout.is_bringing_a_config())
        else {
            return Ok(());
        };
        rollout.halted = Some("something else has been published since it began".into());
        progress.lease = None;
        if stored.replace(ports, store, &progress).await? {
            return Ok(Order::withdraw(ports, store).await?);
        }
    }
    Err(raced(store.address(Progress::KEY)))
}
