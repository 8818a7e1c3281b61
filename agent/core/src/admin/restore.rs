//! `agent cluster restore`: a new roster, with a new token, whose founders all start from one snapshot.

use super::{Done, Refusal, encrypted, raced, stored_config};
use agent_clients::etcd::backups::{self, Backup};
use agent_clients::etcd::{self, Roster, Rosters, Stored};
use agent_clients::store::Store;
use agent_frontends::native;
use agent_model::etcd_names::MAIN_ETCD;
use agent_model::{marks, text};
use agent_phases::etcd::founding::{tagged, trace_of_use};
use agent_ports::Ports;
use agent_ports::names::Label;
use std::collections::BTreeMap;

/// What a restore would write.
pub struct Plan {
    store: Store,
    rosters: Vec<(Label, Roster, Option<Stored>)>,
}

/// `only` names etcd clusters, and `snapshots` keys in the store. Without them it is every one, from its newest.
pub async fn plan(ports: &Ports, store: &Store, only: &[Label], snapshots: &[String]) -> Result<Plan, Refusal> {
    let config = stored_config(ports, store).await?;
    let (store, clusters) = (encrypted(store, &config), native::etcd_clusters(&config));
    if let Some(unknown) = only.iter().find(|name| !config.etcd.contains_key(name)) {
        return Err(format!(
            "there is no etcd cluster {unknown}; the config has {}",
            text::list(config.etcd.keys())
        )
        .into());
    }
    let mut stored = BTreeMap::new();
    for cluster in &clusters {
        stored.extend(
            Roster::read(ports, &store, &cluster.name)
                .await?
                .map(|it| (cluster.name.clone(), it)),
        );
    }
    let current: Rosters = stored
        .iter()
        .map(|(name, it)| (name.clone(), it.roster.clone()))
        .collect();
    let spec = etcd::slots(&config.cluster.name, &clusters, &current)?;
    let all = ports
        .ec2
        .volumes(&store.region, &[marks::cluster_tag(&config.cluster.name)])
        .await?;
    let mut taken: Vec<u16> = current.values().map(|roster| roster.port).collect();
    let mut unused: Vec<&str> = snapshots
        .iter()
        .map(|key| key.trim().trim_start_matches(&store.address("")))
        .collect();
    let mut rosters = Vec::new();
    for name in clusters
        .iter()
        .map(|cluster| &cluster.name)
        .filter(|name| only.is_empty() || only.contains(name))
    {
        let folder = format!("{}{name}/", backups::FOLDER);
        let snapshot = match unused
            .iter()
            .position(|key| key.starts_with(&folder))
            .map(|at| unused.remove(at))
        {
            Some(key) if store.list(ports, &folder).await?.iter().any(|known| known == key) => Some(key.to_owned()),
            Some(key) => return Err(format!("{} does not exist", store.address(key)).into()),
            None => {
                let all = backups::list(ports, &store, name)
                    .await?
                    .into_iter()
                    .filter(|it| it.taken <= ports.host.now());
                let is_current =
                    |backup: &Backup| current.get(name).is_some_and(|roster| *roster.token == *backup.token);
                all.max_by_key(|backup| (is_current(backup), backup.taken))
                    .map(|backup| backup.key)
            }
        };
        if snapshot.is_none() && **name == *MAIN_ETCD {
            return Err(format!(
                "there is no backup in {}; upload one there and name it with --snapshot",
                store.address(&folder)
            )
            .into());
        }
        let mut volumes = BTreeMap::new();
        for (member, _) in spec
            .slots
            .iter()
            .filter(|(_, specs)| specs.iter().any(|it| it.etcd_cluster == *name))
        {
            let volume = tagged(&all, &spec, name, member)?;
            if let Some(trace) = trace_of_use(ports, &store, volume).await? {
                return Err(format!(
                    "a restore needs a new volume for every member, and {} ({name} of {member}) {trace}; \
                     move its tags to a new one",
                    volume.id
                )
                .into());
            }
            volumes.insert(member.clone(), volume.id.clone());
        }
        let mut roster = Roster::new(ports, volumes, &taken).await?;
        (roster.snapshot, roster.port) = (snapshot, current.get(name).map_or(roster.port, |old| old.port));
        taken.push(roster.port);
        rosters.push((name.clone(), roster, stored.remove(name)));
    }
    match unused.first() {
        Some(key) => Err(format!(
            "{key} is not in the backups/ folder of an etcd cluster that is restored, or is its second"
        )
        .into()),
        None => Ok(Plan { store, rosters }),
    }
}

impl Plan {
    pub fn describe(&self) -> Vec<String> {
        let one = |(name, roster, _): &(Label, Roster, _)| {
            let volumes = text::list(
                roster
                    .members
                    .iter()
                    .map(|(member, it)| format!("{member} on {}", it.volume)),
            );
            let from = roster
                .snapshot
                .as_ref()
                .map_or("empty, as it has no backup".into(), |key| format!("from {key}"));
            format!("etcd cluster {name} starts anew {from}: {volumes}")
        };
        self.rosters.iter().map(one).collect()
    }

    pub async fn carry_out(&self, ports: &Ports) -> Done {
        // `main` last: until then no slot is admitted, so a restore that is cut short can be run again.
        for (name, roster, old) in self.rosters.iter().rev() {
            if !roster.write(ports, &self.store, name, old.as_ref()).await? {
                return Err(raced(self.store.address(&Roster::key(name))));
            }
        }
        Ok(vec![
            "the members restore as soon as their instances hold the new volumes; old members are fenced off".into(),
        ])
    }
}
