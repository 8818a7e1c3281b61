//! Kernel modules, sysctls, swap and the resolver.

use crate::shared::files;
use agent_clients::originals::Sysctls;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::file::File;
use agent_model::finding::{Code, Finding};
use agent_model::plan::NodePlan;
use agent_model::{render, text};
use agent_ports::{PortResult, Ports, name_servers, paths};
use std::{fmt, net::IpAddr, sync::Arc};

/// RHEL's images have these. The first drops pods' packets, and the second adds routing rules that lead them astray.
const RIVALS: [&str; 2] = ["firewalld.service", "nm-cloud-setup.timer"];

#[derive(Default)]
pub struct HostPhase;

pub struct Seen {
    stale_files: Vec<File>,
    missing_modules: Vec<String>,
    wrong_sysctls: Vec<(String, String)>,
    /// The sysctls that the agent once set, and that the config no longer has.
    dropped_sysctls: Vec<String>,
    /// Why the sysctls from before the agent are not known, if they are not.
    lost_originals: Option<Finding>,
    swaps: Vec<String>,
    cgroup_v2: bool,
    /// A file with name servers that pods can reach.
    resolv_conf: Option<&'static str>,
    /// Those of [`RIVALS`] that are active.
    rivals: Vec<&'static str>,
}

pub enum Change {
    Write(File),
    LoadModule(String),
    SetSysctl(String, String),
    PutBackSysctl(String),
    SwapOff(String),
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Write(file) => write!(f, "write {}", file.path),
            Self::LoadModule(name) => write!(f, "load the module {name}"),
            Self::SetSysctl(key, value) => write!(f, "set {key} to {value}"),
            Self::PutBackSysctl(key) => write!(f, "put back the earlier {key}"),
            Self::SwapOff(path) => write!(f, "stop swapping to {path}"),
        }
    }
}

/// Whether the file lists a name server that is not on loopback.
pub async fn serves_pods(ports: &Ports, resolv_conf: &str) -> PortResult<bool> {
    let file = ports.files.read(resolv_conf).await?;
    let servers = file.map(|file| name_servers(&file.text())).unwrap_or_default();
    Ok(!servers.is_empty() && !servers.iter().any(IpAddr::is_loopback))
}

/// Where resolv.conf is systemd-resolved's stub or a link to its list, that list is chosen even while it is empty.
/// A choice that followed the list would restart kubelet whenever a DHCP lease came late.
pub async fn choose_resolv_conf(ports: &Ports) -> PortResult<Option<&'static str>> {
    let upstreams = ports.files.read(paths::RESOLVED_UPSTREAMS).await?;
    if serves_pods(ports, paths::RESOLV_CONF).await? && ports.files.read(paths::RESOLV_CONF).await? != upstreams {
        return Ok(Some(paths::RESOLV_CONF));
    }
    Ok(upstreams.map(|_| paths::RESOLVED_UPSTREAMS))
}

/// Leaves out those that the plan deals with, by stopping them or with a drop-in.
async fn active_rivals(ports: &Ports, node: &NodePlan) -> PortResult<Vec<&'static str>> {
    let extras = &node.machine.extras;
    let mut active = Vec::new();
    for unit in RIVALS {
        let drop_ins = format!("{}/{}.d/", paths::UNITS, unit.replace(".timer", ".service"));
        let is_dealt_with = extras.unwanted_units.iter().any(|unwanted| unwanted == unit)
            || extras.files.iter().any(|file| file.path.starts_with(&drop_ins));
        // Most images lack them, and a file is cheaper to look for than systemd is to ask.
        if !is_dealt_with
            && ports
                .files
                .read(&format!("/usr/lib/systemd/system/{unit}"))
                .await?
                .is_some()
            && ports.systemd.unit(unit).await?.active_state == "active"
        {
            active.push(unit);
        }
    }
    Ok(active)
}

fn is_below(live: &str, floor: &str) -> bool {
    match (live.parse::<u64>(), floor.parse::<u64>()) {
        (Ok(live), Ok(floor)) => live < floor,
        _ => live.is_empty(),
    }
}

impl NodePhase for HostPhase {
    type Reads = ();

    fn is_needed(_: &NodePlan) -> bool {
        true
    }

    fn input(node: Arc<NodePlan>, (): Self::Reads) -> Option<Self::In> {
        Some(node)
    }
}

impl Phase for HostPhase {
    const INFO: Info = Info::new("host", Pace::LOCAL).backs_off_on_conflict();
    type In = Arc<NodePlan>;
    type Seen = Seen;
    type Change = Change;
    /// The file from which kubelet should give pods their name servers.
    type Out = &'static str;

    async fn observe(&mut self, ports: &Ports, node: &Arc<NodePlan>) -> Result<Seen, Finding> {
        let host = &node.machine.host;
        let (Sysctls(ever_set), lost_originals) = match Sysctls::load_if_whole(ports, &node.instance.id).await? {
            Ok(originals) => (originals, None),
            Err(damage) => (Sysctls::default(), Some(damage)),
        };
        let mut files = render::host::files(host);
        if !host.hosts.is_empty() {
            let file = ports.files.read(paths::HOSTS).await?;
            let present = file.map(|file| file.text()).unwrap_or_default();
            files.push(render::host::hosts(&present, &host.hosts));
        }
        let is_wanted = |key: &str| host.sysctls.contains_key(key) || host.sysctl_floors.contains_key(key);
        let mut seen = Seen {
            dropped_sysctls: ever_set.into_keys().filter(|key| !is_wanted(key)).collect(),
            stale_files: files::stale(ports, &files).await?,
            lost_originals,
            missing_modules: Vec::new(),
            wrong_sysctls: Vec::new(),
            swaps: if host.swap_allowed {
                Vec::new()
            } else {
                ports.host.swaps().await?
            },
            cgroup_v2: ports.host.has_cgroup_v2().await?,
            resolv_conf: choose_resolv_conf(ports).await?,
            rivals: active_rivals(ports, node).await?,
        };
        for module in &host.modules {
            if !ports.host.has_module(module).await? {
                seen.missing_modules.push(module.clone());
            }
        }
        for (key, wanted) in &host.sysctls {
            let is_right = match ports.host.sysctl(key).await? {
                Some(live) => live.split_whitespace().eq(wanted.split_whitespace()),
                None => host.sysctl_file.is_some(),
            };
            if !is_right {
                seen.wrong_sysctls.push((key.clone(), wanted.clone()));
            }
        }
        for (key, floor) in &host.sysctl_floors {
            if host.sysctls.contains_key(key) {
                continue;
            }
            let live = ports.host.sysctl(key).await?;
            if live.is_some_and(|live| is_below(live.trim(), floor)) {
                seen.wrong_sysctls.push((key.clone(), floor.clone()));
            }
        }
        Ok(seen)
    }

    fn decide(node: &Arc<NodePlan>, seen: &Seen) -> Next<Change, &'static str> {
        let mut changes = Vec::new();
        changes.extend(seen.stale_files.iter().cloned().map(Change::Write));
        // Modules come before sysctls, since the bridge settings exist only once br_netfilter is loaded.
        changes.extend(seen.missing_modules.iter().cloned().map(Change::LoadModule));
        for (key, value) in &seen.wrong_sysctls {
            changes.push(Change::SetSysctl(key.clone(), value.clone()));
        }
        changes.extend(seen.dropped_sysctls.iter().cloned().map(Change::PutBackSysctl));
        changes.extend(seen.swaps.iter().cloned().map(Change::SwapOff));
        if !changes.is_empty() {
            return Next::Do(changes);
        }
        if !seen.cgroup_v2 && !node.machine.host.cgroup_v1_allowed {
            return Next::Refuse(Finding::new(
                Code::CgroupV1,
                "the host uses cgroup v1, which this kubelet refuses",
            ));
        }
        let detail = format!(
            "{} loaded, {} sysctls set",
            text::list(&node.machine.host.modules),
            node.machine.host.sysctls.len()
        );
        Next::Ready(seen.resolv_conf.unwrap_or(paths::RESOLV_CONF), detail)
    }

    async fn apply(&mut self, ports: &Ports, node: &Arc<NodePlan>, change: &Change) -> Result<(), Finding> {
        match change {
            Change::Write(file) => files::install(ports, file).await,
            Change::LoadModule(name) => ports.host.load_module(name).await.map_err(|fault| {
                Finding::new(Code::ProgramMissing, format!("the kernel module {name} does not load")).with_fault(&fault)
            }),
            Change::SetSysctl(key, value) => Sysctls::set(ports, &node.instance.id, key, value).await,
            Change::PutBackSysctl(key) => Sysctls::put_back(ports, &node.instance.id, key).await,
            Change::SwapOff(path) => Ok(ports.host.swap_off(path).await?),
        }
    }

    fn notes(node: &Arc<NodePlan>, seen: &Seen) -> Vec<Finding> {
        let mut notes = Vec::from_iter(seen.lost_originals.clone());
        if seen.resolv_conf.is_none() && !node.machine.host.resolver_given {
            notes.push(loopback(paths::RESOLV_CONF));
        }
        for unit in &seen.rivals {
            let finding = Finding::new(
                Code::HostNetworkRival,
                format!("{unit} is active, and breaks pods' networking"),
            );
            notes.push(finding.fixed_by(format!(
                "Run `systemctl disable --now {unit}`, here and in the image, and reboot."
            )));
        }
        notes
    }

    fn is_plain(change: &Change) -> bool {
        matches!(change, Change::Write(_) | Change::SetSysctl(..))
    }

    fn preview(_: &Arc<NodePlan>, seen: &Seen) -> Option<&'static str> {
        Some(seen.resolv_conf.unwrap_or(paths::RESOLV_CONF))
    }
}

pub fn loopback(resolv_conf: &str) -> Finding {
    Finding::new(
        Code::ResolverLoopback,
        format!("{resolv_conf} lists no name server that pods can reach"),
    )
}
