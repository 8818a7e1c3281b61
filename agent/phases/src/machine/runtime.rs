//! containerd.

use crate::shared::service::{self, Change, UnitSeen};
use agent_clients::programs::version_of;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::finding::{Code, Finding};
use agent_model::plan::{NodePlan, RuntimeSetup};
use agent_model::render::{self, Service};
use agent_ports::names::Version;
use agent_ports::{PortResult, Ports, RuntimeStatus};
use std::sync::Arc;

#[derive(Default)]
pub struct RuntimePhase;

pub struct Seen {
    version: Version,
    /// `None` if something else sets it up.
    wanted: Option<Service>,
    service: service::Seen,
    health: PortResult<RuntimeStatus>,
}

impl Seen {
    fn changes(&self) -> Result<Vec<Change>, Finding> {
        match &self.wanted {
            Some(wanted) => service::changes(wanted, &self.service, false),
            None => Ok(Vec::new()),
        }
    }
}

#[derive(Clone, PartialEq)]
pub struct Input {
    /// containerd keeps its data on the instance store.
    is_on_instance_store: bool,
    node: Arc<NodePlan>,
}

/// What is wrong with a runtime that gave this answer.
pub fn unhealthy(health: &PortResult<RuntimeStatus>) -> Option<String> {
    match health {
        Ok(status) if status.runtime_ready => None,
        Ok(status) => Some(format!("says that it is not ready: {}", status.message)),
        Err(fault) => Some(format!("does not answer over CRI: {}", fault.cause())),
    }
}

/// Whether the runtime's default handler uses systemd's cgroup driver, if it says.
pub fn uses_systemd_cgroups(status: &RuntimeStatus) -> Option<bool> {
    let containerd = &status.config["containerd"];
    let handler = containerd["runtimes"].get(containerd["defaultRuntimeName"].as_str().unwrap_or("runc"))?;
    Some(handler["options"]["SystemdCgroup"] == true)
}

/// From containerd 2 on, kubelet asks the runtime for its driver, so they cannot differ.
pub fn cgroup_mismatch(kubelet_uses_systemd: bool, containerd: Version, status: &RuntimeStatus) -> Option<Finding> {
    let name = |systemd| if systemd { "systemd" } else { "cgroupfs" };
    let runtime = uses_systemd_cgroups(status)?;
    if runtime == kubelet_uses_systemd || containerd.major >= 2 {
        return None;
    }
    let finding = Finding::new(
        Code::CgroupDriverMismatch,
        "kubelet and containerd use different cgroup drivers",
    );
    Some(
        finding
            .with("kubelet", name(kubelet_uses_systemd))
            .with("containerd", name(runtime)),
    )
}

impl NodePhase for RuntimePhase {
    type Reads = Option<bool>;

    fn is_needed(_: &NodePlan) -> bool {
        true
    }

    fn input(node: Arc<NodePlan>, is_on_instance_store: Self::Reads) -> Option<Self::In> {
        Some(Input {
            is_on_instance_store: is_on_instance_store == Some(true),
            node,
        })
    }
}

impl Phase for RuntimePhase {
    const INFO: Info = Info::new("runtime", Pace::LOCAL)
        .backs_off_on_conflict()
        .keeps_output_briefly();
    type In = Input;
    type Seen = Seen;
    type Change = Change;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, input: &Input) -> Result<Seen, Finding> {
        let node = &input.node;
        let version = version_of(ports, "containerd").await?;
        if let RuntimeSetup::Ours {
            nvidia_runtime: Some(program),
            ..
        } = &node.runtime.setup
            && ports.downloads.entry(program).await? == agent_ports::Entry::Absent
        {
            return Err(Finding::new(
                Code::ProgramMissing,
                format!("{program} is not installed"),
            ));
        }
        let wanted = render::containerd::service(node, version, input.is_on_instance_store).map_err(|error| {
            Finding::new(
                Code::ConfigInvalid,
                format!("containerd.config cannot be written: {error}"),
            )
        })?;
        let service = match &wanted {
            Some(wanted) => service::observe(ports, wanted).await?,
            None => service::Seen {
                stale_files: Vec::new(),
                unit: UnitSeen::read(ports, render::containerd::UNIT).await?,
            },
        };
        let health = ports.network.runtime_status(&node.runtime.socket).await;
        Ok(Seen {
            version,
            wanted,
            service,
            health,
        })
    }

    fn decide(_: &Input, seen: &Seen) -> Next<Change, ()> {
        let unit = &seen.service.unit;
        let brings_unit = seen
            .service
            .stale_files
            .iter()
            .any(|file| file.path.ends_with(&unit.name));
        if !brings_unit && !unit.is_on_disk && unit.state.load_state == "not-found" {
            return Next::Wait(Finding::new(
                Code::ProgramMissing,
                "containerd is installed without its systemd unit",
            ));
        }
        match seen.changes() {
            Err(finding) => return Next::Refuse(finding),
            Ok(changes) if !changes.is_empty() => return Next::Do(changes),
            Ok(_) => {}
        }
        if let Some(finding) = unit.trouble() {
            return Next::Wait(finding);
        }
        if let Some(how) = unhealthy(&seen.health) {
            return Next::Wait(unit.failing(how));
        }
        Next::Ready((), format!("containerd {}", seen.version))
    }

    fn notes(Input { node, .. }: &Input, seen: &Seen) -> Vec<Finding> {
        let mut notes = Vec::new();
        // Our config makes the two cgroup drivers agree, unless `containerd.config` overrides it.
        if let Ok(status) = &seen.health
            && seen.changes().is_ok_and(|changes| changes.is_empty())
        {
            notes.extend(cgroup_mismatch(node.runtime.systemd_cgroups, seen.version, status));
        }
        if node.machine.host.needs_containerd_2 && seen.version.major < 2 {
            let summary = format!(
                "containerd {} does not support this version of Kubernetes",
                seen.version
            );
            notes.push(Finding::new(Code::RuntimeTooOld, summary));
        }
        notes
    }

    async fn apply(&mut self, ports: &Ports, _: &Input, change: &Change) -> Result<(), Finding> {
        service::apply(ports, change).await
    }

    fn is_plain(change: &Change) -> bool {
        matches!(change, Change::Write(_))
    }

    fn preview(_: &Input, _: &Seen) -> Option<()> {
        Some(())
    }
}
