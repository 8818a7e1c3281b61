//! `agent cluster publish`.

use super::init::{self, Imported};
use super::{Refusal, encrypted, gates, raced};
use agent_clients::etcd::Roster;
use agent_clients::store::Store;
use agent_clients::versions::Running;
use agent_frontends::native::changes::{self, Digests, Harm};
use agent_frontends::native::{self, ClusterConfig};
use agent_model::store_layout::{self, CLUSTER_CONFIG};
use agent_model::text;
use agent_ports::names::{Label, Version};
use agent_ports::{Condition, Ports};
use std::collections::BTreeSet;

/// A config that may take the stored one's place.
pub struct Change {
    /// A unified difference, safe to show. It has no lines if the two are the same.
    pub difference: Vec<String>,
    /// The keys whose new values the difference does not show.
    pub changed_secrets: Vec<String>,
    pub is_needed: bool,
    replaces: String,
}

/// What the user brings beside the file.
#[derive(Default)]
pub struct Consent {
    /// The keys, or tables of keys, that may change though that is harmful.
    pub allowed: Vec<String>,
    /// The stored config that the file was made from, if that is known.
    pub origin: Option<Digests>,
}

impl Consent {
    fn require_for(&self, mut harms: Vec<Harm>) -> Result<(), Refusal> {
        harms.retain(|harm| !self.covers(harm));
        if harms.is_empty() {
            return Ok(());
        }
        let reasons = Vec::from_iter(harms.iter().map(|Harm { key, why }| format!("{key}: {why}")));
        let flags = String::from_iter(BTreeSet::from_iter(
            harms.iter().map(|harm| format!(" --allow {}", harm.key)),
        ));
        Err(format!(
            "nothing was uploaded. {}. If you mean it, add{flags}",
            reasons.join(". ")
        )
        .into())
    }

    /// For what is published beside the config, such as add-ons.
    pub fn require_no_undoing(&self, stored: &Digests, ours: &Digests) -> Result<(), Refusal> {
        self.require_for(
            self.origin
                .iter()
                .flat_map(|origin| undone_edits(origin, stored, ours))
                .collect(),
        )
    }

    fn covers(&self, harm: &Harm) -> bool {
        let key = format!("{}.", harm.key);
        self.allowed
            .iter()
            .any(|allowed| key.starts_with(&format!("{allowed}.")))
    }
}

pub async fn examine(
    ports: &Ports,
    store: &Store,
    config: &ClusterConfig,
    file: &[u8],
    consent: &Consent,
) -> Result<Change, Refusal> {
    let address = store.address(CLUSTER_CONFIG);
    let absent = || format!("{address} does not exist; check --store. Only a new cluster needs `agent cluster init`");
    let stored = store.object(ports, CLUSTER_CONFIG).await?.ok_or_else(absent)?;
    let before = text::decode(&stored.bytes).unwrap_or_default();
    let after = text::decode(file).unwrap_or_default();
    // Publishing is also how a broken config is mended.
    let old = native::load_on_node(&address, &stored.bytes)
        .ok()
        .map(|checked| checked.config);
    let mut harms = harms_to_the_cluster(ports, store, old.as_ref(), config).await?;
    if let Some(origin) = consent.origin.as_ref().filter(|_| old.is_some()) {
        harms.extend(undone_edits(
            origin,
            &changes::digests(&before),
            &changes::digests(&after),
        ));
    }
    consent.require_for(harms)?;
    Ok(Change {
        difference: text::difference(&before, &after),
        changed_secrets: changes::changed_secrets(&before, &after),
        is_needed: before != after,
        replaces: stored.version,
    })
}

/// What others have changed since `origin`, where `ours` still has the old value.
fn undone_edits(origin: &Digests, stored: &Digests, ours: &Digests) -> Vec<Harm> {
    let keys = BTreeSet::from_iter(origin.keys().chain(stored.keys()));
    let is_undone = |key: &&String| stored.get(*key) != origin.get(*key) && ours.get(*key) == origin.get(*key);
    let why = "someone has changed it since this file was last published, and this file would undo that";
    keys.into_iter()
        .filter(is_undone)
        .map(|key| Harm::new(key, why))
        .collect()
}

/// `Err` is for what no flag allows.
async fn harms_to_the_cluster(
    ports: &Ports,
    store: &Store,
    old: Option<&ClusterConfig>,
    new: &ClusterConfig,
) -> Result<Vec<Harm>, Refusal> {
    let mut harms = Vec::from_iter(version_harm(ports, store, old, new).await?);
    let mut is_founded = false;
    let old_names = old.iter().flat_map(|old| old.etcd.keys());
    for name in BTreeSet::from_iter(old_names.chain(new.etcd.keys())) {
        if let Some(stored) = Roster::read(ports, store, name).await? {
            is_founded = true;
            harms.extend(etcd_harm(name, &stored.roster, old, new)?);
        }
    }
    let Some(old) = old else { return Ok(harms) };
    if old.cluster.name != new.cluster.name {
        let whose = format!("this store belongs to the cluster {}", old.cluster.name);
        if is_founded {
            return Err(format!("{whose}, and a running cluster's names cannot change; check --store").into());
        }
        harms.push(Harm::new("cluster.name", format!("{whose}; check --store")));
    }
    // By a listing, which CI's policy allows.
    let has_keys = !store.list(ports, store_layout::PRIVATE).await?.is_empty();
    let agent_runs_etcd = has_keys && old.is_managed() != Some(false);
    // The store cannot tell whether a cluster that others run has begun.
    if is_founded || !agent_runs_etcd {
        harms.extend(changes::harms(old, new));
    }
    Ok(harms)
}

async fn version_harm(
    ports: &Ports,
    store: &Store,
    old: Option<&ClusterConfig>,
    new: &ClusterConfig,
) -> Result<Option<Harm>, Refusal> {
    const KEY: &str = "cluster.kubernetes_version";
    let version = new.cluster.kubernetes_version;
    if old.is_some_and(|old| old.cluster.kubernetes_version == version) {
        return Ok(None);
    }
    let Some(running) = Running::read(ports, store).await? else {
        return Ok(None);
    };
    // No flag helps, since a new control plane would refuse it too.
    if let Some(finding) = running.objection(version) {
        return Err(format!("{finding}. {}", finding.fix()).into());
    }
    let why = format!(
        "the control plane runs {}, and Kubernetes supports no downgrade",
        running.control_plane
    );
    Ok((version.minor < running.control_plane.minor).then(|| Harm::new(KEY, why)))
}

fn etcd_harm(
    name: &Label,
    roster: &Roster,
    old: Option<&ClusterConfig>,
    new: &ClusterConfig,
) -> Result<Option<Harm>, String> {
    let listed = |config: &ClusterConfig| Some(BTreeSet::from_iter(config.etcd.get(name)?.members.clone()));
    let Some(members) = listed(new).filter(|_| new.is_managed() != Some(false)) else {
        let why = format!("etcd cluster {name} is running, and this config would abandon it");
        return Ok(Some(Harm::new(format!("etcd.{name}"), why)));
    };
    if !members.iter().eq(roster.members.keys()) && Some(&members) != old.and_then(listed).as_ref() {
        return Err(format!(
            "etcd.{name}.members is {}, and the running cluster has {}; editing it changes nothing, so use \
             `agent cluster member add` or `agent cluster member remove` first",
            text::list(members),
            text::list(roster.members.keys()),
        ));
    }
    let versions = old.and_then(|old| etcd_version(old, name)).zip(etcd_version(new, name));
    let objection = versions.and_then(|(before, after)| require_possible_upgrade(name, before, after).err());
    Ok(objection.map(|why| Harm::new(format!("etcd.{name}.image"), why)))
}

/// By its image's tag, if that is a version.
pub(crate) fn etcd_version(config: &ClusterConfig, name: &Label) -> Option<Version> {
    let cluster = native::etcd_clusters(config)
        .into_iter()
        .find(|cluster| cluster.name == *name)?;
    agent_model::etcd_names::version_of_image(&cluster.image)
}

/// A member does not start beside members of a newer minor version, or of one that is more than one older.
fn require_possible_upgrade(name: &Label, before: Version, after: Version) -> Result<(), String> {
    let change = format!("this config takes etcd cluster {name} from {before} to {after}");
    if (after.major, after.minor) < (before.major, before.minor) {
        return Err(format!(
            "{change}, and etcd cannot go back a minor version; keep etcd.{name}.image at {}.{}",
            before.major, before.minor
        ));
    }
    if after.major != before.major || after.minor - before.minor > 1 {
        return Err(format!(
            "{change}, and etcd cannot skip a minor version; bring every member to {}.{} first",
            before.major,
            before.minor.saturating_add(1)
        ));
    }
    Ok(())
}

impl Change {
    pub async fn upload(
        &self,
        ports: &Ports,
        store: &Store,
        config: &ClusterConfig,
        file: &[u8],
    ) -> Result<(), Refusal> {
        let store = &encrypted(store, config);
        // A new etcd cluster needs a CA.
        if config.is_managed() != Some(false) && store.get(ports, store_layout::CLUSTER_AUTHORITY).await?.is_some() {
            init::keys(ports, store, config, &Imported::default()).await?;
        }
        let decoded = text::decode(file).unwrap_or_default();
        let sha256 = text::sha256_hex(&decoded);
        gates::close(ports, store, (config, &sha256), &Vec::from_iter(config.groups.keys())).await?;
        let condition = Condition::Unchanged(&self.replaces);
        if !store.put_if(ports, CLUSTER_CONFIG, file, condition).await? {
            return Err(raced(store.address(CLUSTER_CONFIG)));
        }
        gates::open_if_it_has_passed(ports, store, config, &decoded).await
    }
}
