//! Choosing and verifying the snapshots of a restore, and its volumes. Nothing here changes anything.

use crate::admin::{Refusal, stored_config};
use crate::operations::Operator;
use crate::operations::volumes::Volumes;
use agent_clients::etcd::backups::{self, Backup};
use agent_clients::etcd::{self, Roster, Rosters};
use agent_clients::reports;
use agent_clients::rollout::progress::{Destination, RestoredCluster};
use agent_clients::store::Store;
use agent_frontends::native;
use agent_model::etcd_names::MAIN_ETCD;
use agent_model::plan::EtcdCluster;
use agent_model::text;
use agent_ports::Ports;
use agent_ports::names::Label;
use std::collections::BTreeMap;

pub struct Plan {
    pub(super) clusters: Vec<RestoredCluster>,
    /// What would happen, a line each.
    pub description: Vec<String>,
}

/// Downloads a snapshot to `scratch`, refuses one that the members could not start from, and describes any other.
async fn verify(
    ports: &Ports,
    store: &Store,
    cluster: &EtcdCluster,
    key: &str,
    scratch: &str,
) -> Result<String, Refusal> {
    let unusable = |why: &str| {
        let address = store.address(key);
        format!("{address} cannot be restored: {why}. Nothing was changed; choose another with --snapshot")
    };
    store.download(ports, key, scratch).await?;
    let examined = ports.files.examine_snapshot(scratch).await;
    ports.files.remove(scratch).await?;
    let facts = examined.map_err(|fault| unusable(&fault.message))?;
    let version = facts.etcd_version.map(|version| (version.major, version.minor));
    if let Some((major, minor)) = version
        && let Some(ours) = agent_model::etcd_names::version_of_image(&cluster.image)
        && (major, minor) > (ours.major, ours.minor)
    {
        let name = &cluster.name;
        return Err(unusable(&format!(
            "it is from etcd {major}.{minor}, and etcd.{name}.image is the older {ours}"
        ))
        .into());
    }
    let taken = Backup::parse(key.into()).and_then(|backup| ports.host.now().duration_since(backup.taken).ok());
    let age = taken.map_or("of unknown age".into(), |age| {
        format!("{} old", text::duration(age.as_secs()))
    });
    let version = version.map_or("of unknown version".into(), |(major, minor)| format!("{major}.{minor}"));
    Ok(format!(
        "{age}, {:.1} MB, from etcd {version}, and its hash is right",
        facts.size as f64 / 1e6
    ))
}

async fn members_health(ports: &Ports, store: &Store) -> Result<String, Refusal> {
    let mut members = reports::read(ports, store, &mut Vec::new()).await?;
    members.retain(|(_, status)| status.node.member.is_some());
    if members.is_empty() {
        return Ok(
            "no member reports to the store, so look at `agent status` on each: a quorum needs no restore".into(),
        );
    }
    let now = ports.host.now();
    let ready = members
        .iter()
        .filter(|(_, status)| status.ready && !reports::is_stale(status, now));
    let ready = Vec::from_iter(ready.map(|(instance, status)| {
        let age = text::duration(status.age(now).unwrap_or_default().as_secs());
        format!(
            "{} on {instance} ({age} ago)",
            status.node.member.as_deref().unwrap_or_default()
        )
    }));
    if ready.is_empty() {
        return Ok("no member reports that it is ready".into());
    }
    Ok(format!(
        "warning: etcd may be healthy, as these members have reported that they are ready: {}",
        text::list(ready)
    ))
}

/// The key of the newest backup. Those taken under the `current` roster come before all others.
async fn newest_backup(
    ports: &Ports,
    store: &Store,
    name: &Label,
    current: Option<&Roster>,
) -> Result<Option<String>, Refusal> {
    let all = backups::list(ports, store, name).await?;
    let past = all.into_iter().filter(|backup| backup.taken <= ports.host.now());
    let is_current = |backup: &Backup| current.is_some_and(|roster| *roster.token == *backup.token);
    let newest = past.max_by_key(|backup| (is_current(backup), backup.taken));
    Ok(newest.map(|backup| backup.key))
}

/// `only` names etcd clusters, and `snapshots` keys in the store. Without them it is every one, from its newest.
/// `scratch` is a path in a private directory, with room for a snapshot.
pub async fn plan(
    operator: Operator<'_>,
    only: &[Label],
    snapshots: &[String],
    scratch: &str,
) -> Result<Plan, Refusal> {
    let Operator { ports, store, .. } = operator;
    let config = stored_config(ports, store).await?;
    let clusters = native::etcd_clusters(&config);
    if let Some(unknown) = only.iter().find(|name| !config.etcd.contains_key(name)) {
        return Err(format!(
            "there is no etcd cluster {unknown}; the config has {}",
            text::list(config.etcd.keys())
        )
        .into());
    }
    let mut current = Rosters::new();
    for cluster in &clusters {
        let stored = Roster::read(ports, store, &cluster.name).await?;
        current.extend(stored.map(|stored| (cluster.name.clone(), stored.roster)));
    }
    let slots = etcd::slots(&config.cluster.name, &clusters, &current)?.slots;
    let volumes = Volumes::read(operator, &config).await?;
    let occasion = operator.new_id().await?;
    let mut free_ports = Roster::ports().filter(|port| current.values().all(|roster| roster.port != *port));
    let mut unused = Vec::from_iter(
        snapshots
            .iter()
            .map(|key| key.trim().trim_start_matches(&store.address(""))),
    );
    let mut plan = Plan {
        clusters: Vec::new(),
        description: Vec::new(),
    };
    for cluster in clusters
        .iter()
        .filter(|cluster| only.is_empty() || only.contains(&cluster.name))
    {
        let name = &cluster.name;
        let old_roster = current.get(name);
        let snapshot = choose_snapshot(operator, name, old_roster, &mut unused).await?;
        let source = match &snapshot {
            Some(key) => format!("from {key} ({})", verify(ports, store, cluster, key, scratch).await?),
            None => "empty, as it has no backup".into(),
        };
        let mut members = BTreeMap::new();
        for (member, specs) in &slots {
            if specs.iter().any(|spec| spec.etcd_cluster == *name) {
                members.insert(
                    member.clone(),
                    volumes.plan_move(name, member, old_roster, &occasion).await?,
                );
            }
        }
        let places = members.iter().map(|(member, planned)| match &planned.to {
            Destination::Made(volume) => format!("{member} on {volume}"),
            Destination::ToBeMade { volume, .. } => format!("{member} on a new volume in {}", volume.zone),
        });
        plan.description.push(format!(
            "etcd cluster {name} will start anew {source}: {}",
            text::list(places)
        ));
        plan.clusters.push(RestoredCluster {
            name: name.clone(),
            port: old_roster
                .map(|old| old.port)
                .or_else(|| free_ports.next())
                .unwrap_or_default(),
            old_roster: old_roster.cloned(),
            new_roster: None,
            snapshot,
            members,
        });
    }
    if let Some(key) = unused.first() {
        return Err(format!(
            "{key} cannot be used; give one snapshot for each etcd cluster that is restored, by the full key that `agent cluster backups` prints"
        )
        .into());
    }
    let moves = plan.clusters.iter().flat_map(|cluster| cluster.members.values());
    let old_volumes = Vec::from_iter(moves.filter_map(|planned| planned.from.as_ref()));
    if !old_volumes.is_empty() {
        let kept = text::list(old_volumes);
        plan.description.push(format!(
            "the old volumes are kept ({kept}), and the instances that hold them are replaced, all at once"
        ));
    }
    plan.description.push(members_health(ports, store).await?);
    Ok(plan)
}

/// Takes the etcd cluster's out of those that are `named`.
async fn choose_snapshot(
    Operator { ports, store, .. }: Operator<'_>,
    name: &Label,
    current: Option<&Roster>,
    named: &mut Vec<&str>,
) -> Result<Option<String>, Refusal> {
    let folder = format!("{}{name}/", backups::FOLDER);
    let index = named.iter().position(|key| key.starts_with(&folder));
    let snapshot = match index.map(|index| named.remove(index)) {
        Some(key) if store.list(ports, &folder).await?.iter().any(|known| known == key) => Some(key.to_owned()),
        Some(key) => return Err(format!("{} does not exist", store.address(key)).into()),
        None => newest_backup(ports, store, name, current).await?,
    };
    if snapshot.is_none() && **name == *MAIN_ETCD {
        return Err(format!(
            "there is no backup in {}; upload one there and name it with --snapshot",
            store.address(&folder)
        )
        .into());
    }
    Ok(snapshot)
}
