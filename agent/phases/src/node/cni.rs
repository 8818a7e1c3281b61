//! The CNI config, and the plugins that it names.

use super::pod_mtu;
use super::register::Registered;
use crate::shared::files;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::file::File;
use agent_model::finding::{Code, Finding};
use agent_model::plan::{CniSpec, NodePlan};
use agent_model::render::cni::BRIDGE;
use agent_model::values::Conflist;
use agent_model::{render, text};
use agent_ports::{PortResult, Ports, paths};
use ipnet::IpNet;
use std::{fmt, sync::Arc, time::Duration};
use tokio::time::Instant;

/// The runtime loads a config within moments of the event, unless it missed that.
const NOTICED_WITHIN: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct CniPhase {
    unloaded_since: Option<Instant>,
    has_rewritten: bool,
    /// No pod has a larger MTU than this, and none can get one while the config has it.
    largest_pod_mtu: Option<u32>,
}

#[derive(Default)]
pub struct Seen {
    unusable_plugin: Option<Finding>,
    stale_files: Vec<File>,
    configs: Vec<String>,
    /// What the runtime says, if it has not loaded a config.
    unloaded: Option<String>,
    links: Option<Links>,
}

/// What was made under an earlier config, beside the MTU of this one. The plugins never change a link that exists.
struct Links {
    wanted_mtu: u32,
    bridge_mtu: Option<u32>,
    pods_above: Vec<String>,
}

pub enum Change {
    Write(File),
    RemoveConfig,
    SetBridgeMtu(u32),
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Write(file) => write!(f, "write {}", file.path),
            Self::RemoveConfig => write!(f, "remove {}", paths::CNI_CONFIG),
            Self::SetBridgeMtu(mtu) => write!(f, "set the MTU of {BRIDGE} to {mtu}"),
        }
    }
}

type Input = (Arc<NodePlan>, Vec<IpNet>);

/// The paths of the configs in `directory`. The runtime uses the first.
pub async fn configs(ports: &Ports, directory: &str) -> PortResult<Vec<String>> {
    let is_config = |name: &String| {
        [".conf", ".conflist", ".json"]
            .iter()
            .any(|ending| name.ends_with(ending))
    };
    let names = ports.files.list(directory).await?;
    Ok(names
        .into_iter()
        .filter(is_config)
        .map(|name| format!("{directory}/{name}"))
        .collect())
}

pub async fn unusable_plugin(ports: &Ports, bin_dir: &str, conflist: &Conflist) -> PortResult<Option<Finding>> {
    let unusable =
        |path: &str, how: &str| Finding::new(Code::CniPluginUnusable, format!("the CNI plugin {path} {how}"));
    for path in conflist.plugins.iter().map(|plugin| format!("{bin_dir}/{plugin}")) {
        match ports.host.cni_versions(&path).await? {
            None => return Ok(Some(unusable(&path, "does not exist"))),
            Some(spoken) if !spoken.contains(&conflist.version) => {
                let finding = unusable(&path, &format!("does not speak version {}", conflist.version));
                return Ok(Some(finding.with("it speaks", text::list(spoken))));
            }
            Some(_) => {}
        }
    }
    // The runtime adds loopback by itself, at a version of its own choosing.
    let loopback = format!("{bin_dir}/loopback");
    if !ports.host.has_program(&loopback).await? {
        return Ok(Some(unusable(&loopback, "does not exist")));
    }
    Ok(None)
}

/// A winning config that came with a runtime's package, and gives pods addresses that the cluster cannot route.
pub fn bundled_winner(configs: &[String]) -> Option<Finding> {
    let winner = configs.first()?;
    let makers = ["podman", "crio", "containerd-net", "nerdctl"];
    if makers.iter().any(|maker| winner.contains(maker)) {
        return Some(shadowed(winner, configs));
    }
    None
}

pub fn shadowed(winner: &str, configs: &[String]) -> Finding {
    Finding::new(
        Code::CniConfigShadowed,
        format!("the runtime uses the stray CNI config {winner}"),
    )
    .with("configs, in order", text::list(configs))
}

impl CniPhase {
    async fn links(&mut self, ports: &Ports, wanted_mtu: u32) -> PortResult<Links> {
        let mut pods_above = Vec::new();
        if self.largest_pod_mtu != Some(wanted_mtu) {
            pods_above = pod_mtu::pods_above(ports, wanted_mtu).await?;
            self.largest_pod_mtu = pods_above.is_empty().then_some(wanted_mtu);
        }
        Ok(Links {
            wanted_mtu,
            bridge_mtu: ports.host.link_mtu(BRIDGE).await?,
            pods_above,
        })
    }

    /// Notes whether the runtime has yet to load the config, and says whether it seems to have missed the file's event.
    fn was_missed(&mut self, is_unloaded: bool) -> bool {
        if !is_unloaded {
            self.unloaded_since = None;
            self.has_rewritten = false;
            return false;
        }
        let since = self.unloaded_since.get_or_insert_with(Instant::now);
        !self.has_rewritten && since.elapsed() > NOTICED_WITHIN
    }
}

impl NodePhase for CniPhase {
    type Reads = Option<Registered>;

    fn is_needed(node: &NodePlan) -> bool {
        node.login.endpoint().is_some()
    }

    fn input(node: Arc<NodePlan>, registered: Self::Reads) -> Option<Self::In> {
        Some((
            node,
            registered.map(|registered| registered.pod_cidrs).unwrap_or_default(),
        ))
    }
}

impl Phase for CniPhase {
    const INFO: Info = Info::new("cni", Pace::LOCAL).backs_off_on_conflict();
    type In = Input;
    type Seen = Seen;
    type Change = Change;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, (node, pod_cidrs): &Input) -> Result<Seen, Finding> {
        let configs = configs(ports, paths::CNI_DIR).await?;
        let mut mtu = None;
        let conflist = match &node.network.cni {
            CniSpec::External | CniSpec::VpcAddOn { .. } | CniSpec::FromTemplate => {
                return Ok(Seen {
                    configs,
                    ..Seen::default()
                });
            }
            CniSpec::Given(conflist) => conflist.clone(),
            CniSpec::FromPodCidr(spec) => {
                let wanted_mtu = match spec.mtu {
                    Some(given) => given,
                    None => ports.host.mtu().await?,
                };
                mtu = Some(wanted_mtu);
                render::cni::generate(spec, pod_cidrs, wanted_mtu)
            }
        };
        let file = render::cni::file(&conflist, node.mode_of_settings());
        let mut stale_files = files::stale(ports, std::slice::from_ref(&file)).await?;
        // A runtime that does not answer is another phase's finding.
        let status = ports.network.runtime_status(paths::CONTAINERD_SOCKET).await.ok();
        let unloaded = status
            .filter(|status| !status.network_ready && stale_files.is_empty())
            .map(|status| status.message);
        if self.was_missed(unloaded.is_some()) {
            stale_files.push(file);
        }
        let unusable_plugin = unusable_plugin(ports, &node.runtime.cni_bin_dir, &conflist).await?;
        let links = match mtu {
            Some(mtu) if stale_files.is_empty() => Some(self.links(ports, mtu).await?),
            Some(_) | None => None,
        };
        Ok(Seen {
            links,
            unusable_plugin,
            stale_files,
            configs,
            unloaded,
        })
    }

    fn decide((node, _): &Input, seen: &Seen) -> Next<Change, ()> {
        if node.network.cni.is_an_add_ons() || node.network.cni == CniSpec::FromTemplate {
            // Ours is there only if the mode has changed, and would shadow the add-on's.
            if seen.configs.iter().any(|path| path == paths::CNI_CONFIG) {
                return Next::change(Change::RemoveConfig);
            }
            if node.network.cni == CniSpec::FromTemplate {
                return Next::Ready((), "left to containerd".into());
            }
            return Next::Ready((), "left to the network add-on".into());
        }
        // The config makes the Node Ready, so it is written only once pods could really start.
        if let Some(finding) = &seen.unusable_plugin {
            return Next::Wait(finding.clone());
        }
        if !seen.stale_files.is_empty() {
            return Next::Do(seen.stale_files.iter().cloned().map(Change::Write).collect());
        }
        if let Some(winner) = seen.configs.first()
            && winner != paths::CNI_CONFIG
        {
            return Next::Refuse(shadowed(winner, &seen.configs));
        }
        if let Some(message) = &seen.unloaded {
            let summary = format!("the runtime has not loaded {}", paths::CNI_CONFIG);
            return Next::Wait(Finding::new(Code::CniConfigNotLoaded, summary).with("it says", message));
        }
        if let Some(Links {
            wanted_mtu,
            bridge_mtu: Some(bridge_mtu),
            ..
        }) = seen.links
            && bridge_mtu != wanted_mtu
        {
            return Next::change(Change::SetBridgeMtu(wanted_mtu));
        }
        Next::Ready((), paths::CNI_CONFIG.into())
    }

    async fn apply(&mut self, ports: &Ports, _: &Input, change: &Change) -> Result<(), Finding> {
        match change {
            Change::Write(file) => files::install(ports, file).await?,
            Change::RemoveConfig => ports.files.remove(paths::CNI_CONFIG).await?,
            Change::SetBridgeMtu(mtu) => ports.host.set_link_mtu(BRIDGE, *mtu).await?,
        }
        self.has_rewritten = self.unloaded_since.is_some();
        Ok(())
    }

    fn notes((node, _): &Input, seen: &Seen) -> Vec<Finding> {
        if node.network.cni.is_an_add_ons() {
            return Vec::from_iter(bundled_winner(&seen.configs));
        }
        match &seen.links {
            Some(Links {
                wanted_mtu, pods_above, ..
            }) if !pods_above.is_empty() => {
                let summary = format!("the MTU is now {wanted_mtu}, and pods that were made before have a larger one");
                vec![Finding::new(Code::PodMtuStale, summary).with("pods", text::list(pods_above))]
            }
            Some(_) | None => Vec::new(),
        }
    }
}
