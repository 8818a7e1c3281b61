//! Bringing the cluster's add-ons to what is published in the store.
//!
//! They are the cluster's and no node's, so they follow the store and not this node's config. One control plane at a time
//! applies them. It records each object before applying it, so that whoever goes on after a crash knows what to prune.

mod objects;

use super::built_in;
use super::claim::{self, CLAIM_LASTS, CONFIG_MAPS};
use agent_clients::addons::{self, Wanted};
use agent_clients::kube::{self, objects::ConfigMap};
use agent_clients::store::Store;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::addons::{BuiltIn, ObjectName};
use agent_model::finding::{Code, Finding};
use agent_model::plan::{ControlPlaneSpec, NodePlan};
use agent_ports::names::Version;
use agent_ports::{ApiAccess, Ports};
use objects::Cluster;
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet, btree_map::Entry};
use std::{fmt, sync::Arc, time::Duration};
use tokio::time::Instant;

/// It has the `serial` that was last begun, the one that was `applied` to its end, and the `objects`. This is a stored format.
const RECORD: &str = "bootstrap-agent-addons";
/// That takes a call for each object.
const LOOK_FOR_DELETIONS_EVERY: Duration = Duration::from_secs(180);
/// Nothing is written once another node could have taken over, perhaps with a newer set.
const WORKS_FOR: Duration = CLAIM_LASTS.saturating_sub(Duration::from_secs(90));

#[derive(Default)]
pub struct AddonSyncPhase {
    found_whole_at: Option<Instant>,
    progress: Option<Progress>,
}

/// What this node has applied of a set. A retry leaves those objects out.
struct Progress {
    serial: u64,
    began: Instant,
    uids: BTreeMap<ObjectName, String>,
}

#[derive(PartialEq)]
pub struct AddonSyncInput {
    node: Arc<NodePlan>,
    spec: ControlPlaneSpec,
    admin: ApiAccess,
    /// The version of Kubernetes that kube-proxy and CoreDNS are at.
    installed: Version,
}

pub enum Seen {
    NothingToDo(String),
    Owed(Box<Sync>),
}

#[derive(Clone)]
pub struct Sync {
    wanted: Wanted,
    record: Option<ConfigMap>,
    /// What has been deleted, if the set was applied already.
    missing: Option<String>,
}

impl fmt::Display for Sync {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.missing {
            Some(name) => write!(f, "apply the add-ons again, since {name} is gone"),
            None => write!(f, "apply the published add-ons"),
        }
    }
}

fn serial(record: Option<&ConfigMap>, key: &str) -> u64 {
    record.and_then(|record| record.value(key).parse().ok()).unwrap_or(0)
}

fn recorded_objects(record: Option<&ConfigMap>) -> BTreeSet<ObjectName> {
    let listed = record.and_then(|record| serde_json::from_str(record.value("objects")).ok());
    listed.unwrap_or_default()
}

impl AddonSyncInput {
    async fn wanted(&self, ports: &Ports) -> Result<Option<Wanted>, Finding> {
        match addons::wanted(ports, &Store::of(&self.node)).await {
            // A role from before there were add-ons. The phase `protections` reports that.
            Err(finding) if finding.code() == Code::StoreDenied && !self.spec.has_manifests => Ok(None),
            read => Ok(read?.map(|(wanted, _)| wanted)),
        }
    }

    /// In the middle of an upgrade, this node's kubeadm would install another version than the cluster's.
    fn may_run_kubeadm(&self) -> bool {
        self.installed == self.spec.version
    }

    async fn first_missing(
        &self,
        ports: &Ports,
        built_in: &BuiltIn,
        record: Option<&ConfigMap>,
    ) -> Result<Option<String>, Finding> {
        for (addon, is_wanted) in built_in::all(built_in) {
            if is_wanted && self.may_run_kubeadm() && addon.workload(ports, &self.admin).await?.is_none() {
                return Ok(Some(addon.name.into()));
            }
        }
        let mut cluster = Cluster::new(ports, &self.admin);
        // A Job or a Pod is meant to end, and may be cleared away then.
        for name in recorded_objects(record)
            .iter()
            .filter(|name| !["Job", "Pod"].contains(&&*name.kind))
        {
            if !cluster.has(name).await? {
                return Ok(Some(name.to_string()));
            }
        }
        Ok(None)
    }

    async fn sync_built_in(
        &self,
        ports: &Ports,
        wanted: &BuiltIn,
        listed: &BTreeSet<ObjectName>,
    ) -> Result<(), Finding> {
        for (addon, is_wanted) in built_in::all(wanted) {
            let is_listed = listed
                .iter()
                .any(|name| (&*name.kind, &*name.namespace, &*name.name) == (addon.kind, "kube-system", addon.name));
            match addon.workload(ports, &self.admin).await? {
                None if is_wanted && self.may_run_kubeadm() => addon.install(ports).await?,
                Some(workload) if !is_wanted && !is_listed => addon.remove(ports, &self.admin, &workload).await?,
                Some(_) | None => {}
            }
        }
        if wanted.kube_proxy {
            built_in::configure_kube_proxy(ports, &self.admin, &wanted.kube_proxy_config).await?;
        }
        Ok(())
    }
}

impl NodePhase for AddonSyncPhase {
    type Reads = (ApiAccess, Version);

    fn is_needed(node: &NodePlan) -> bool {
        node.runs_kubeadm()
    }

    fn input(node: Arc<NodePlan>, (admin, installed): Self::Reads) -> Option<Self::In> {
        let spec = node.control_plane.clone()?;
        Some(AddonSyncInput {
            node,
            spec,
            admin,
            installed,
        })
    }
}

impl Phase for AddonSyncPhase {
    const INFO: Info = Info::new("addon-sync", Pace::SCARCE)
        .in_background()
        .can_be_paused(true);
    type In = AddonSyncInput;
    type Seen = Seen;
    type Change = Sync;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, input: &AddonSyncInput) -> Result<Seen, Finding> {
        let Some(wanted) = input.wanted(ports).await? else {
            if input.spec.has_manifests {
                let summary = "the config lists add-ons, and the store has none";
                return Err(Finding::new(Code::AddonFailing, summary).fixed_by("Run `agent cluster publish`."));
            }
            return Ok(Seen::NothingToDo(
                "none are published, or this node's role may not read them".into(),
            ));
        };
        let record = kube::get::<ConfigMap>(ports, &input.admin, &format!("{CONFIG_MAPS}/{RECORD}")).await?;
        if serial(record.as_ref(), "serial") > wanted.serial {
            return Ok(Seen::NothingToDo("the cluster has newer ones than the store".into()));
        }
        if let Some(other) = claim::claimant(ports, record.as_ref()).filter(|claimant| *claimant != input.node.name) {
            return Ok(Seen::NothingToDo(format!("{other} is applying them")));
        }
        let mut missing = None;
        if serial(record.as_ref(), "applied") == wanted.serial {
            if self
                .found_whole_at
                .is_none_or(|at| at.elapsed() > LOOK_FOR_DELETIONS_EVERY)
            {
                missing = input
                    .first_missing(ports, &wanted.selection.built_in, record.as_ref())
                    .await?;
                self.found_whole_at = missing.is_none().then(Instant::now);
            }
            if missing.is_none() {
                return Ok(Seen::NothingToDo(format!(
                    "objects applied: {}",
                    recorded_objects(record.as_ref()).len()
                )));
            }
        }
        Ok(Seen::Owed(Box::new(Sync {
            wanted,
            record,
            missing,
        })))
    }

    fn decide(_: &AddonSyncInput, seen: &Seen) -> Next<Sync, ()> {
        match seen {
            Seen::NothingToDo(detail) => Next::Ready((), detail.clone()),
            Seen::Owed(sync) => Next::change(Sync::clone(sync)),
        }
    }

    async fn apply(&mut self, ports: &Ports, input: &AddonSyncInput, sync: &Sync) -> Result<(), Finding> {
        let AddonSyncInput { node, admin, .. } = input;
        let Wanted { serial, selection, .. } = &sync.wanted;
        let mut manifests = addons::objects(ports, &Store::of(node), selection).await?;
        manifests.sort_by_key(|manifest| !ObjectName::of(manifest).comes_first());
        let listed = BTreeSet::from_iter(manifests.iter().map(ObjectName::of));
        let earlier = recorded_objects(sync.record.as_ref());

        let claimed_at = Instant::now();
        let begun =
            json!({ "serial": serial.to_string(), "applied": "", "objects": json!(&earlier | &listed).to_string() });
        if !claim::claim(ports, admin, (RECORD, sync.record.as_ref()), &node.name, begun).await? {
            return Ok(());
        }
        self.progress
            .take_if(|progress| progress.serial != *serial || sync.missing.is_some());
        let progress = self.progress.get_or_insert_with(|| Progress {
            serial: *serial,
            began: claimed_at,
            uids: BTreeMap::new(),
        });
        // To stop is no failure: the next pass finds the set unfinished, and whoever has the claim then goes on.
        let is_out_of_time = || claimed_at.elapsed() > WORKS_FOR;

        // One that fails holds up no other: it may be waiting for a webhook that a later one runs.
        let mut outcome = input.sync_built_in(ports, &selection.built_in, &listed).await;
        let mut cluster = Cluster::new(ports, admin);
        for manifest in &manifests {
            let name = ObjectName::of(manifest);
            if is_out_of_time() {
                return outcome;
            } else if let Entry::Vacant(uid) = progress.uids.entry(name) {
                match cluster.apply(manifest).await {
                    Ok(applied) => _ = uid.insert(applied),
                    Err(finding) => outcome = outcome.and(Err(finding)),
                }
            }
        }
        if outcome.is_err() {
            // However long one fails, the others must come back if they are deleted.
            self.progress
                .take_if(|progress| progress.began.elapsed() > LOOK_FOR_DELETIONS_EVERY);
            return outcome;
        }
        for name in earlier.difference(&listed) {
            if is_out_of_time() {
                return Ok(());
            }
            cluster
                .prune(name, |uid| progress.uids.values().any(|listed| listed == uid))
                .await?;
        }
        if is_out_of_time() {
            return Ok(());
        }
        let finished = json!({ "applied": serial.to_string(), "objects": json!(listed).to_string() });
        claim::finish(ports, admin, RECORD, finished).await?;
        self.progress = None;
        Ok(())
    }

    fn recheck_after(&self) -> Duration {
        Duration::from_secs(20)
    }
}
