//! `agent cluster restore`: a new roster, with a new token, whose founders all start from one snapshot.

use super::{Done, Refusal, encrypted, raced, stored_config};
use agent_clients::etcd::backups::{self, Backup};
use agent_clients::etcd::{self, Roster, Rosters, Stored};
use agent_clients::reports;
use agent_clients::store::Store;
use agent_frontends::native;
use agent_model::etcd_names::MAIN_ETCD;
use agent_model::plan::EtcdCluster;
use agent_model::{marks, text};
use agent_phases::etcd::founding::{tagged, trace_of_use};
use agent_ports::Ports;
use agent_ports::names::Label;
use std::collections::BTreeMap;

/// What a restore would write.
pub struct Plan {
    store: Store,
    rosters: Vec<NewRoster>,
    /// What the members' own reports say of them.
    health: String,
}

struct NewRoster {
    etcd_cluster: Label,
    roster: Roster,
    replaces: Option<Stored>,
    /// The snapshot's age, size and version.
    about_snapshot: String,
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
    ports: &Ports,
    store: &Store,
    only: &[Label],
    snapshots: &[String],
    scratch: &str,
) -> Result<Plan, Refusal> {
    let config = stored_config(ports, store).await?;
    let store = encrypted(store, &config);
    let clusters = native::etcd_clusters(&config);
    if let Some(unknown) = only.iter().find(|name| !config.etcd.contains_key(name)) {
        return Err(format!(
            "there is no etcd cluster {unknown}; the config has {}",
            text::list(config.etcd.keys())
        )
        .into());
    }
    let mut stored = BTreeMap::new();
    for cluster in &clusters {
        if let Some(roster) = Roster::read(ports, &store, &cluster.name).await? {
            stored.insert(cluster.name.clone(), roster);
        }
    }
    let current: Rosters = stored
        .iter()
        .map(|(name, stored)| (name.clone(), stored.roster.clone()))
        .collect();
    let spec = etcd::slots(&config.cluster.name, &clusters, &current)?;
    let all = ports
        .ec2
        .volumes(&store.region, &[marks::cluster_tag(&config.cluster.name)])
        .await?;
    let mut taken_ports: Vec<u16> = current.values().map(|roster| roster.port).collect();
    let mut unused: Vec<&str> = snapshots
        .iter()
        .map(|key| key.trim().trim_start_matches(&store.address("")))
        .collect();
    let mut rosters = Vec::new();
    for cluster in &clusters {
        let name = &cluster.name;
        if !only.is_empty() && !only.contains(name) {
            continue;
        }
        let folder = format!("{}{name}/", backups::FOLDER);
        let named = unused.iter().position(|key| key.starts_with(&folder));
        let snapshot = match named.map(|index| unused.remove(index)) {
            Some(key) if store.list(ports, &folder).await?.iter().any(|known| known == key) => Some(key.to_owned()),
            Some(key) => return Err(format!("{} does not exist", store.address(key)).into()),
            None => newest_backup(ports, &store, name, current.get(name)).await?,
        };
        if snapshot.is_none() && **name == *MAIN_ETCD {
            return Err(format!(
                "there is no backup in {}; upload one there and name it with --snapshot",
                store.address(&folder)
            )
            .into());
        }
        let about_snapshot = match &snapshot {
            Some(key) => verify(ports, &store, cluster, key, scratch).await?,
            None => String::new(),
        };
        let mut volumes = BTreeMap::new();
        for (member, slot_volumes) in &spec.slots {
            if !slot_volumes.iter().any(|volume| volume.etcd_cluster == *name) {
                continue;
            }
            let volume = tagged(&all, &spec, name, member)?;
            if let Some(trace) = trace_of_use(ports, &store, volume).await? {
                return Err(format!(
                    "a restore needs a new volume for every member, and {} (member {member} of etcd cluster {name}) {trace}; \
                     move only its kubernetes.io/cluster/ and k8s.io/etcd/ tags to a new one",
                    volume.id
                )
                .into());
            }
            volumes.insert(member.clone(), volume.id.clone());
        }
        let mut roster = Roster::new(ports, volumes, &taken_ports).await?;
        roster.snapshot = snapshot;
        if let Some(old) = current.get(name) {
            roster.port = old.port;
        }
        taken_ports.push(roster.port);
        rosters.push(NewRoster {
            etcd_cluster: name.clone(),
            roster,
            replaces: stored.remove(name),
            about_snapshot,
        });
    }
    match unused.first() {
        Some(key) => Err(format!(
            "{key} cannot be used; give one snapshot for each etcd cluster that is restored, by the full key that `agent cluster backups` prints"
        )
        .into()),
        None => Ok(Plan { health: members_health(ports, &store).await?, store, rosters }),
    }
}

impl NewRoster {
    fn describe(&self) -> String {
        let members = self.roster.members.iter();
        let volumes = text::list(members.map(|(member, entry)| format!("{member} on {}", entry.volume)));
        let from = match &self.roster.snapshot {
            Some(key) => format!("from {key} ({})", self.about_snapshot),
            None => "empty, as it has no backup".into(),
        };
        format!("etcd cluster {} will start anew {from}: {volumes}", self.etcd_cluster)
    }
}

impl Plan {
    pub fn describe(&self) -> Vec<String> {
        let rosters = self.rosters.iter().map(NewRoster::describe);
        rosters.chain([self.health.clone()]).collect()
    }

    pub async fn carry_out(&self, ports: &Ports) -> Done {
        // `main` last: until then no slot is admitted, so a restore that is cut short can be run again.
        for new in self.rosters.iter().rev() {
            let name = &new.etcd_cluster;
            if !new
                .roster
                .write(ports, &self.store, name, new.replaces.as_ref())
                .await?
            {
                return Err(raced(self.store.address(&Roster::key(name))));
            }
        }
        Ok(vec![
            "the members restore as soon as their instances hold the new volumes; old members are fenced off".into(),
        ])
    }
}
