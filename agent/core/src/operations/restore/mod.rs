//! `agent cluster restore`: a new roster, with a new token, whose founders all start from one snapshot on new volumes.
//!
//! The old volumes and the old roster are kept, so undoing it is the same move in the other direction.

mod plan;

pub use plan::{Plan, plan};

use super::Operator;
use super::session::Session;
use super::volumes::Volumes;
use crate::admin::{Done, Refusal, raced, stored_config};
use crate::report::fleet::{Health, SlotRow};
use agent_clients::etcd::Roster;
use agent_clients::rollout::Order;
use agent_clients::rollout::progress::{Destination, Progress, Restore, RestoreStage, RestoredCluster};
use agent_model::etcd_names::MAIN_ETCD;
use agent_model::pki::EncryptionKeys;
use agent_model::store_layout::ENCRYPTION_KEYS;
use agent_model::text;
use agent_ports::Condition;
use agent_ports::names::{Label, VolumeId};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;
use tokio::time::Instant;

const TIME_TO_COME_BACK: Duration = Duration::from_secs(1800);

/// Where one etcd cluster is to be.
struct Switch {
    name: Label,
    roster: Roster,
    /// By member, the volume that it leaves.
    left: BTreeMap<Label, VolumeId>,
}

/// Whether a restore was cut short that is from these snapshots. `only` and `snapshots` are as for [`plan`].
pub async fn is_unfinished(operator: Operator<'_>, only: &[Label], snapshots: &[String]) -> Result<bool, Refusal> {
    let Some(Restore { stage, clusters }) = Progress::read(operator.ports, operator.store).await?.record.restore else {
        return Ok(false);
    };
    let has_snapshot = |named: &String| {
        clusters
            .iter()
            .flat_map(|cluster| &cluster.snapshot)
            .any(|key| named.trim().ends_with(key))
    };
    let has_cluster = |name: &Label| clusters.iter().any(|cluster| cluster.name == *name);
    match stage {
        RestoreStage::Undoing => {
            Err(String::from("an undo is unfinished; run `agent cluster restore --undo` again").into())
        }
        RestoreStage::Restoring => Ok(snapshots.iter().all(has_snapshot) && only.iter().all(has_cluster)),
        RestoreStage::Restored | RestoreStage::Undone => Ok(false),
    }
}

/// Without a plan, it finishes the restore that was cut short.
pub async fn carry_out(operator: Operator<'_>, plan: Option<Plan>) -> Done {
    let mut session = Session::begin(operator, "restore").await?;
    if let Some(Plan { mut clusters, .. }) = plan {
        // In the place of one that never finished, as when its snapshot was bad, an undo still leads to the first data.
        let abandoned = session
            .progress
            .restore
            .take()
            .filter(|earlier| earlier.stage == RestoreStage::Restoring);
        for earlier in abandoned.into_iter().flat_map(|earlier| earlier.clusters) {
            match clusters.iter_mut().find(|cluster| cluster.name == earlier.name) {
                Some(cluster) => cluster.old_roster = earlier.old_roster,
                None => clusters.push(earlier),
            }
        }
        clusters.sort_by_key(|cluster| *cluster.name != *MAIN_ETCD);
        let stage = RestoreStage::Restoring;
        session.progress.restore = Some(Restore { stage, clusters });
    }
    let outcome = restore(&mut session).await;
    session.end(outcome).await
}

fn record<'a>(session: &'a mut Session) -> Result<&'a mut Restore, String> {
    session
        .progress
        .restore
        .as_mut()
        .ok_or("the store has no record of a restore".into())
}

/// A rollout that goes on afterwards would count on nodes that are about to be replaced.
async fn halt_rollout(session: &mut Session<'_>) -> Result<(), Refusal> {
    if let Some(rollout) = &mut session.progress.rollout {
        rollout.halted.get_or_insert("etcd has been restored since".into());
    }
    session.save().await?;
    Ok(Order::withdraw(session.operator.ports, session.operator.store).await?)
}

async fn restore(session: &mut Session<'_>) -> Done {
    let operator = session.operator;
    halt_rollout(session).await?;
    let config = stored_config(operator.ports, operator.store).await?;
    let volumes = Volumes::read(operator, &config).await?;
    let mut clusters = record(session)?.clusters.clone();
    let mut switches = Vec::new();
    for cluster in &mut clusters {
        switches.push(session.during(prepare(operator, &volumes, cluster)).await?);
    }
    record(session)?.clusters = clusters;
    session.save().await?;
    bring_back_retired_keys(session).await?;
    let has_returned = switch(session, &volumes, &switches).await?;
    record(session)?.stage = RestoreStage::Restored;
    if !has_returned {
        return Ok(vec![
            "the members restore as soon as their instances hold the new volumes; old members are fenced off".into(),
        ]);
    }
    let kept = text::list(switches.iter().flat_map(|switch| switch.left.values()));
    Ok(vec![
        "etcd is restored, and every member is ready".into(),
        format!("the old volumes are kept: {kept}; `agent cluster restore --undo` goes back to them"),
    ])
}

/// Makes the volumes and the roster, and leaves the running cluster alone.
async fn prepare(
    operator: Operator<'_>,
    volumes: &Volumes<'_>,
    cluster: &mut RestoredCluster,
) -> Result<Switch, Refusal> {
    let mut new_volumes = BTreeMap::new();
    let mut left = BTreeMap::new();
    for (member, planned) in &mut cluster.members {
        new_volumes.insert(member.clone(), volumes.make(planned).await?);
        left.extend(planned.from.clone().map(|old| (member.clone(), old)));
    }
    let mut fresh = Roster::new(operator.ports, new_volumes, &[]).await?;
    fresh.snapshot = cluster.snapshot.clone();
    fresh.port = cluster.port;
    Ok(Switch {
        name: cluster.name.clone(),
        roster: cluster.new_roster.get_or_insert(fresh).clone(),
        left,
    })
}

/// The Secrets of a snapshot or of an old volume may be under a key that a rotation has dropped since.
async fn bring_back_retired_keys(session: &Session<'_>) -> Result<(), Refusal> {
    let Operator { ports, store, .. } = session.operator;
    let Some(stored) = store.object(ports, ENCRYPTION_KEYS).await? else {
        return Ok(());
    };
    let present = EncryptionKeys::parse(&stored.bytes)?;
    let all = present.clone().with_retired_keys_back();
    let unchanged = Condition::Unchanged(&stored.version);
    if all != present
        && !store
            .put_if(ports, ENCRYPTION_KEYS, all.stored().expose().as_bytes(), unchanged)
            .await?
    {
        return Err(raced(store.address(ENCRYPTION_KEYS)));
    }
    if all.has_several() {
        // For API servers that hold no volume, and so are not replaced.
        let in_rotation = session
            .progress
            .rotations
            .values()
            .filter_map(|rotation| rotation.generations);
        let reached = in_rotation
            .map(|generations| generations.control_planes)
            .max()
            .unwrap_or(0);
        let raise =
            |order: &mut Order| order.settled_keys.control_planes = order.settled_keys.control_planes.max(reached) + 1;
        Order::change(ports, store, raise).await?;
    }
    Ok(())
}

pub async fn undo(operator: Operator<'_>) -> Done {
    let mut session = Session::begin(operator, "restore --undo").await?;
    let outcome = go_back(&mut session).await;
    session.end(outcome).await
}

async fn go_back(session: &mut Session<'_>) -> Done {
    let operator = session.operator;
    let config = stored_config(operator.ports, operator.store).await?;
    let volumes = Volumes::read(operator, &config).await?;
    let Restore { stage, clusters } = record(session)?.clone();
    if stage == RestoreStage::Undone {
        return Ok(vec!["the last restore has been undone already".into()]);
    }
    let mut switches = Vec::new();
    for cluster in clusters {
        switches.push(way_back(operator, &volumes, cluster).await?);
    }
    record(session)?.stage = RestoreStage::Undoing;
    halt_rollout(session).await?;
    bring_back_retired_keys(session).await?;
    switch(session, &volumes, &switches).await?;
    record(session)?.stage = RestoreStage::Undone;
    let kept = text::list(switches.iter().flat_map(|switch| switch.left.values()));
    Ok(vec![
        format!("etcd is as it was before the restore; the restore's volumes are kept: {kept}"),
        "its revision has gone back, so open watches miss changes: now run `agent cluster rollout --replace`".into(),
    ])
}

async fn way_back(operator: Operator<'_>, volumes: &Volumes<'_>, cluster: RestoredCluster) -> Result<Switch, Refusal> {
    let RestoredCluster {
        name,
        old_roster,
        members,
        ..
    } = cluster;
    let cannot = |why: String| Refusal::from(format!("the restore of etcd cluster {name} cannot be undone: {why}"));
    let roster = old_roster.ok_or_else(|| cannot("the store had no roster before it".into()))?;
    if let Some(lost) = roster.members.values().find(|member| !volumes.has(&member.volume)) {
        return Err(cannot(format!(
            "{} is gone, or has lost the cluster's tag",
            lost.volume
        )));
    }
    let left = BTreeMap::from_iter(members.into_iter().filter_map(|(member, planned)| match planned.to {
        Destination::Made(volume) => Some((member, volume)),
        Destination::ToBeMade { .. } => None,
    }));
    let present = Roster::read(operator.ports, operator.store, &name)
        .await?
        .map(|stored| stored.roster);
    if let Some(present) = present.filter(|present| present.token != roster.token)
        && !present.members.values().map(|member| &member.volume).eq(left.values())
    {
        return Err(cannot("its members have changed since".into()));
    }
    Ok(Switch { name, roster, left })
}

/// Gives whether it has waited for the members. It does not if no instance had to be replaced.
async fn switch(session: &mut Session<'_>, volumes: &Volumes<'_>, switches: &[Switch]) -> Result<bool, Refusal> {
    let Operator { ports, store, .. } = session.operator;
    // `main` last: until then no slot is admitted.
    for Switch { name, roster, .. } in switches.iter().rev() {
        session.save().await?;
        let stored = Roster::read(ports, store, name).await?;
        let is_written = stored
            .as_ref()
            .is_some_and(|stored| stored.roster.token == roster.token);
        if !is_written && !roster.write(ports, store, name, stored.as_ref()).await? {
            return Err(raced(store.address(&Roster::key(name))));
        }
    }
    for Switch { name, roster, left } in switches.iter().rev() {
        for (member, entry) in &roster.members {
            session
                .during(volumes.move_tag(name, member, left.get(member), &entry.volume))
                .await?;
        }
    }
    let mut left = Vec::from_iter(switches.iter().flat_map(|switch| switch.left.values().cloned()));
    if !left.is_empty() {
        // A restore that was abandoned may have left instances on the volumes from before it.
        let restore = record(session)?;
        let before = restore
            .clusters
            .iter()
            .flat_map(|cluster| &cluster.old_roster)
            .flat_map(|roster| roster.members.values());
        left.extend(
            before
                .filter(|_| restore.stage == RestoreStage::Restoring)
                .map(|member| member.volume.clone()),
        );
        let operator = session.operator;
        session.during(replace_instances(operator, volumes, &left)).await?;
    }
    Ok(!left.is_empty())
}

async fn replace_instances(operator: Operator<'_>, volumes: &Volumes<'_>, left: &[VolumeId]) -> Result<(), Refusal> {
    let began = Instant::now();
    let mut terminated = BTreeSet::new();
    let mut last_said = String::new();
    while began.elapsed() < TIME_TO_COME_BACK {
        // Again each time, since a new instance may have taken an old volume before it saw the tags move.
        let is_any_held = volumes.terminate_holders(left, &mut terminated).await?;
        let fleet = operator.fleet().await?;
        let is_new = |holder: &String| terminated.iter().all(|old| **old != **holder);
        let is_back = |slot: &&SlotRow| slot.state == Health::Ready && slot.holder.as_ref().is_some_and(is_new);
        let ready = fleet.slots.iter().filter(is_back).count();
        if !is_any_held && ready == fleet.slots.len() {
            return Ok(());
        }
        let line = format!("{ready} of {} members are ready", fleet.slots.len());
        if line != last_said {
            operator.say(&line);
            last_said = line;
        }
        tokio::time::sleep(Duration::from_secs(10)).await;
    }
    Err(String::from(
        "the members are not all ready yet; `agent cluster status` says why. Run this again to go on waiting",
    )
    .into())
}
