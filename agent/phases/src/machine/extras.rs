//! A group's own files and units, and registry mirrors. What the config no longer has is put back as it was.

use crate::shared::files;
use crate::shared::service::UnitSeen;
use crate::undo::{self, Step};
use agent_clients::state;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::file::File;
use agent_model::finding::{Code, Finding};
use agent_model::plan::{ExtraUnit, NodePlan};
use agent_model::text;
use agent_ports::names::InstanceId;
use agent_ports::{Entry, Ports, Verb, paths};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::{fmt, sync::Arc, time::Duration};
use tokio::time::Instant;

/// A unit that fails sooner than this after its start is reported, and started again only then.
const RESTART_AFTER: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct ExtrasPhase {
    started: BTreeMap<String, Instant>,
}

/// Users' units cannot be made to carry a digest, so it is noted here. A crash before that repeats a reload or a restart.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct InstalledExtras {
    /// Each is noted before it is written.
    files: BTreeSet<String>,
    /// With the digest of each when it was last started.
    units: BTreeMap<String, Option<String>>,
    /// The digest of all units and drop-ins at the last reload.
    loaded: Option<String>,
}

impl state::Record for InstalledExtras {
    const FILE: &str = "extras.json";
    const IF_DAMAGED: &str = "Delete the file. The agent then forgets any file or unit that the config no longer lists: remove those yourself.";
}

pub async fn started_units(ports: &Ports, instance: &InstanceId) -> Result<Vec<String>, Finding> {
    Ok(state::load::<InstalledExtras>(ports, instance)
        .await?
        .unwrap_or_default()
        .units
        .into_keys()
        .collect())
}

pub struct Seen {
    made: InstalledExtras,
    stale_files: Vec<File>,
    /// Each with whether it was started a moment ago.
    units: Vec<(UnitSeen, bool)>,
    unwanted: Vec<Step>,
    boot_id: String,
}

pub enum Change {
    Note(InstalledExtras),
    Undo(Step, InstalledExtras),
    Write(File),
    Reload(InstalledExtras),
    Enable(String),
    Run(Verb, String, InstalledExtras),
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Note(_) => write!(f, "record which extra files and units are the agent's"),
            Self::Undo(step, _) => step.fmt(f),
            Self::Write(file) => write!(f, "write {}", file.path),
            Self::Reload(_) => write!(f, "reload systemd"),
            Self::Enable(unit) => write!(f, "enable {unit}"),
            Self::Run(Verb::Restart, unit, _) => write!(f, "restart {unit}"),
            Self::Run(_, unit, _) => write!(f, "start {unit}"),
        }
    }
}

fn is_at_rest(wanted: &ExtraUnit, seen: &UnitSeen) -> bool {
    let state = seen.state.active_state.as_str();
    !seen.state.has_job && (state == "active" || (state == "inactive" && wanted.is_oneshot))
}

impl Seen {
    /// What a unit must have been started with.
    fn digest(&self, unit: &ExtraUnit) -> String {
        unit.digest.clone() + if unit.runs_each_boot { &self.boot_id } else { "" }
    }

    /// All that must be so before containerd and kubelet start, and the record as that leaves it.
    fn installing(&self, node: &NodePlan) -> (Vec<Change>, InstalledExtras) {
        let (wanted, mut made, mut changes) = (&node.machine.extras, self.made.clone(), Vec::new());
        for (unit, _) in self
            .units
            .iter()
            .filter(|(unit, _)| !wanted.units.contains_key(&unit.name))
        {
            changes.extend(
                undo::stop_and_disable(unit)
                    .into_iter()
                    .map(|step| Change::Undo(step, made.clone())),
            );
            made.units.remove(&unit.name);
        }
        made.files.extend(wanted.files.iter().map(|file| file.path.clone()));
        wanted
            .units
            .keys()
            .for_each(|name| _ = made.units.entry(name.clone()).or_default());
        changes.extend((made != self.made).then(|| Change::Note(made.clone())));
        for path in self
            .made
            .files
            .iter()
            .filter(|path| wanted.files.iter().all(|file| file.path != **path))
        {
            made.files.remove(path);
            changes.push(Change::Undo(Step::PutBack(path.clone(), true), made.clone()));
        }
        changes.extend(
            self.unwanted
                .iter()
                .map(|step| Change::Undo(step.clone(), made.clone())),
        );
        changes.extend(self.stale_files.iter().cloned().map(Change::Write));

        let of_units = wanted.files.iter().filter(|file| file.path.starts_with(paths::UNITS));
        let digests: String = of_units
            .map(|file| text::sha256_hex(&file.content.bytes) + &file.path)
            .collect();
        made.loaded = (!digests.is_empty()).then(|| text::sha256_hex(digests));
        let units = || {
            self.units
                .iter()
                .map(|it| &it.0)
                .filter(|unit| wanted.units.contains_key(&unit.name))
        };
        if made.loaded != self.made.loaded || units().any(|unit| unit.state.load_state == "not-found") {
            changes.push(Change::Reload(made.clone()));
        }
        changes.extend(
            units()
                .filter(|unit| unit.needs_enabling())
                .map(|unit| Change::Enable(unit.name.clone())),
        );
        (changes, made)
    }
}

impl NodePhase for ExtrasPhase {
    type Reads = ();

    fn is_needed(_: &NodePlan) -> bool {
        true
    }

    fn input(node: Arc<NodePlan>, (): Self::Reads) -> Option<Self::In> {
        Some(node)
    }
}

impl Phase for ExtrasPhase {
    const INFO: Info = Info::new("extras", Pace::LOCAL).backs_off_on_conflict();
    type In = Arc<NodePlan>;
    type Seen = Seen;
    type Change = Change;
    /// Whether the units that must come before kubelet have been started.
    type Out = bool;

    async fn observe(&mut self, ports: &Ports, node: &Arc<NodePlan>) -> Result<Seen, Finding> {
        let (made, mut units) = (
            state::load::<InstalledExtras>(ports, &node.instance.id)
                .await?
                .unwrap_or_default(),
            Vec::new(),
        );
        self.started.retain(|_, at| at.elapsed() < RESTART_AFTER);
        for name in BTreeSet::from_iter(made.units.keys().chain(node.machine.extras.units.keys())) {
            units.push((UnitSeen::read(ports, name).await?, self.started.contains_key(name)));
        }
        let stale_files = files::stale(ports, &node.machine.extras.files).await?;
        // A link, such as a unit's mask, could not be put back as it was.
        for File { path, .. } in &stale_files {
            if let Entry::Link(target) = ports.downloads.entry(path).await? {
                return Err(Finding::new(Code::FileInTheWay, format!("{path} is a link")).with("to", target));
            }
        }
        let (mut unwanted, mut boot_id) = (Vec::new(), String::new());
        for name in &node.machine.extras.unwanted_units {
            unwanted.extend(undo::stop_and_disable(&UnitSeen::read(ports, name).await?));
        }
        if node.machine.extras.units.values().any(|unit| unit.runs_each_boot) {
            boot_id = ports.host.sysctl("kernel.random.boot_id").await?.unwrap_or_default();
        }
        Ok(Seen {
            stale_files,
            made,
            units,
            unwanted,
            boot_id,
        })
    }

    fn decide(node: &Arc<NodePlan>, seen: &Seen) -> Next<Change, bool> {
        let ((mut changes, mut made), mut trouble) = (seen.installing(node), None);
        for (unit, is_fresh) in &seen.units {
            let Some(wanted) = node.machine.extras.units.get(&unit.name) else {
                continue;
            };
            let started_with = made
                .units
                .insert(unit.name.clone(), Some(seen.digest(wanted)))
                .flatten();
            let is_outdated = started_with != Some(seen.digest(wanted));
            if let Some(finding) = unit.masked() {
                return Next::Refuse(finding);
            } else if is_outdated || (unit.is_stopped() && !is_at_rest(wanted, unit) && !is_fresh) {
                let verb = if unit.is_stopped() { Verb::Start } else { Verb::Restart };
                changes.push(Change::Run(verb, unit.name.clone(), made.clone()));
            } else if !is_at_rest(wanted, unit) {
                trouble = trouble.or_else(|| unit.trouble());
            }
        }
        match (trouble, node.machine.extras.files.len()) {
            _ if !changes.is_empty() => Next::Do(changes),
            (Some(finding), _) => Next::Wait(finding),
            (None, 0) => Next::Ready(true, "none".into()),
            (None, files) => Next::Ready(
                true,
                format!("files: {files}, units started: {}", node.machine.extras.units.len()),
            ),
        }
    }

    async fn apply(&mut self, ports: &Ports, node: &Arc<NodePlan>, change: &Change) -> Result<(), Finding> {
        let (done, made) = match change {
            Change::Write(file) => return files::install(ports, file).await,
            Change::Enable(unit) => return Ok(ports.systemd.enable(unit).await?),
            Change::Note(made) => (Ok(()), made),
            Change::Undo(step, made) => (step.apply(ports, &node.instance).await, made),
            Change::Reload(made) => (ports.systemd.reload().await.map_err(Finding::from), made),
            Change::Run(verb, unit, made) => {
                // How its job ended shows in the next pass, so that one unit's failure does not hold up another.
                ports.systemd.run(*verb, unit).await?;
                self.started.insert(unit.clone(), Instant::now());
                (Ok(()), made)
            }
        };
        done?;
        state::save(ports, &node.instance.id, made).await
    }

    fn preview(_: &Arc<NodePlan>, _: &Seen) -> Option<bool> {
        Some(true)
    }

    /// A unit that fails, or that waits for kubelet, must not keep kubelet from running.
    fn partial_output(node: &Arc<NodePlan>, seen: &Seen) -> Option<bool> {
        let was_started =
            |(name, unit): (&String, &ExtraUnit)| seen.made.units.get(name) == Some(&Some(seen.digest(unit)));
        let mut first = node
            .machine
            .extras
            .units
            .iter()
            .filter(|(_, unit)| unit.precedes_kubelet);
        seen.installing(node).0.is_empty().then(|| first.all(was_started))
    }
}

#[test]
fn released_state_opens_whole() {
    crate::stored_fixtures::assert_open_whole::<InstalledExtras>();
}
