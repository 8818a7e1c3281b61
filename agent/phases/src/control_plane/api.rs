//! The API server, the controller manager and the scheduler: static pods, as kubeadm makes them.

use super::restart_turn::{self, FreeTurn};
use crate::etcd::etcd::Serving;
use crate::shared::files;
use crate::shared::keys::Keys;
use crate::shared::pods::{self, API_SERVER, PodLogs};
use agent_clients::store::Store;
use agent_clients::versions::Running;
use agent_clients::{kubeconfig, state};
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::etcd_names::MAIN_ETCD;
use agent_model::file::File;
use agent_model::finding::{Code, Finding};
use agent_model::plan::{ControlPlaneSpec, NodePlan};
use agent_model::{render, text};
use agent_ports::{ApiAccess, Ports, SCRATCH_PREFIX, paths};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};
use tokio::time::Instant;

pub const COMPONENTS: [&str; 3] = [API_SERVER, "kube-controller-manager", "kube-scheduler"];

/// An API server may pass its health check and refuse every write. The restart that would mend it must not wait for ever.
const PATIENCE_WITH_FAILING_TURNS: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct ApiPhase {
    pod_logs: PodLogs,
    turns_fail_since: Option<Instant>,
}

#[derive(PartialEq)]
pub struct ApiInput {
    pub node: Arc<NodePlan>,
    pub spec: ControlPlaneSpec,
    pub keys: Arc<Keys>,
    pub etcd: Serving,
}

/// What kubeadm made of a config, so that a pass need not run it.
#[derive(Serialize, Deserialize)]
struct KubeadmOutput {
    config_digest: String,
    minor: u32,
    pods: BTreeMap<String, Value>,
}

impl state::Record for KubeadmOutput {
    const FILE: &str = "static-pods.json";
    const IF_DAMAGED: state::IfDamaged = state::IfDamaged::Rebuild;
}

/// The first thing that is not as it should be.
pub enum Seen {
    /// The running cluster cannot take an API server of this version.
    Objection(Finding),
    /// kubeadm has yet to make pods of this config. The file is there if the one on the disk differs.
    NotMade {
        config_digest: String,
        stale_config: Option<File>,
    },
    StaleConfig(File),
    StaleManifests(Vec<File>),
    /// The API server serves, and has a new manifest. `Err` is why it may not restart yet.
    RestartOwed(File, Result<FreeTurn, Finding>),
    Unhealthy(Finding),
    Fine,
}

#[derive(Clone)]
pub enum Change {
    WriteConfig(File),
    WriteManifest(File),
    Restart(File, Box<FreeTurn>),
    Make { config_digest: String },
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::WriteConfig(file) | Self::WriteManifest(file) => write!(f, "write {}", file.path),
            Self::Restart(file, _) => write!(f, "write {} in its turn", file.path),
            Self::Make { .. } => write!(f, "have kubeadm make the control plane's static pods"),
        }
    }
}

fn scratch() -> String {
    format!("{}/{SCRATCH_PREFIX}kubeadm", paths::STATE)
}

/// Runs `kubeadm init phase` with the node's config.
pub async fn kubeadm(ports: &Ports, phase: &[&str], flags: &[&str]) -> Result<String, Finding> {
    let words = [&["init", "phase"], phase, &["--config", paths::KUBEADM_CONFIG], flags].concat();
    run_kubeadm(ports, &words, &format!("phase `{}`", phase.join(" "))).await
}

/// The images of this node's version, a line each.
pub async fn kubeadms_images(ports: &Ports) -> Result<String, Finding> {
    let words = ["config", "images", "list", "--config", paths::KUBEADM_CONFIG];
    run_kubeadm(ports, &words, "listing of images").await
}

async fn run_kubeadm(ports: &Ports, words: &[&str], what: &str) -> Result<String, Finding> {
    let fault = match ports.host.kubeadm(words, &scratch()).await {
        Ok(printed) => return Ok(printed),
        Err(fault) => fault,
    };
    if ports.host.version_of("kubeadm").await == Ok(None) {
        return Err(Finding::new(Code::ProgramMissing, "kubeadm is not installed"));
    }
    Err(Finding::new(Code::KubeadmFails, format!("kubeadm's {what} fails")).with_fault(&fault))
}

/// kubeadm writes in place, where kubelet could read half a file. A dry run writes elsewhere.
async fn make_pods(ports: &Ports, spec: &ControlPlaneSpec) -> Result<BTreeMap<String, Value>, Finding> {
    ports.files.remove_scratch(&scratch()).await?;
    kubeadm(ports, &["control-plane", "all"], &["--dry-run"]).await?;
    // kubeadm 1.31 makes a folder of a random name in the one that it is given.
    let made = ports.files.walk(&scratch()).await?;
    let mut pods = BTreeMap::new();
    for (name, section) in COMPONENTS
        .into_iter()
        .zip(["apiServer", "controllerManager", "scheduler"])
    {
        let missing = || Finding::new(Code::KubeadmFails, format!("kubeadm has made no pod for {name}"));
        let path = made
            .iter()
            .find(|path| path.ends_with(&format!("/{name}.yaml")))
            .ok_or_else(missing)?;
        let mut pod = kubeconfig::read_yaml(ports, path).await?.ok_or_else(missing)?;
        render::kubeadm::restore_order_of_flags(&mut pod, &spec.kubeadm[section]["extraArgs"]);
        if spec.is_under_selinux {
            render::exempt_from_selinux(&mut pod);
        }
        pods.insert(name.into(), pod);
    }
    ports.files.remove_scratch(&scratch()).await?;
    Ok(pods)
}

/// Asked before a new API server can write anything. A role that may not read the record cannot have kept it either.
async fn objection(ports: &Ports, node: &NodePlan, spec: &ControlPlaneSpec) -> Result<Option<Finding>, Finding> {
    match Running::read(ports, &Store::of(node)).await {
        Err(finding) if finding.code() == Code::StoreDenied => Ok(None),
        running => Ok(running?.and_then(|running| running.objection(spec.version))),
    }
}

/// Where the controller manager or the scheduler answers, which is where kubelet asks too.
fn health_url(pod: &Value) -> Option<String> {
    let container = &pod["spec"]["containers"][0];
    let probe = &container["livenessProbe"]["httpGet"];
    let port = probe["port"]
        .as_u64()
        .or(container["ports"][0]["containerPort"].as_u64())?;
    Some(format!("https://127.0.0.1:{port}{}", probe["path"].as_str()?))
}

/// A member that restarts takes its node's API server with it, so the two kinds of restart share etcd's turn.
async fn take_turns(ports: &Ports, input: &ApiInput, turn: &FreeTurn) -> Result<(), Finding> {
    let mut members = input.etcd.local.iter();
    if let Some((spec, client)) = members.find(|(spec, _)| *spec.etcd.name == *MAIN_ETCD)
        && !client.take_turn(ports, &spec.member).await?
    {
        let holder = client.holder_of_turn(ports).await?.unwrap_or_default();
        if holder != *spec.member {
            return Err(restart_turn::awaited(&format!("member {holder}")));
        }
    }
    match &input.keys.agent {
        Some(agent) => turn.take(ports, agent, &input.node, &input.spec).await,
        None => Ok(()),
    }
}

impl ApiPhase {
    /// Restarting an API server that does not serve takes nothing from the cluster.
    async fn must_wait_for_a_turn(
        &mut self,
        ports: &Ports,
        input: &ApiInput,
        manifest: &File,
        server: &[(&String, &Value)],
    ) -> Result<bool, Finding> {
        let has_given_up = self
            .turns_fail_since
            .is_some_and(|since| since.elapsed() > PATIENCE_WITH_FAILING_TURNS);
        let exists = ports.files.read(&manifest.path).await?.is_some();
        Ok(!has_given_up && exists && self.trouble(ports, input, server).await.is_none())
    }

    fn note_refusal_of_turn(&mut self, finding: &Finding) {
        if finding.code() == Code::ApiRestartAwaited {
            self.turns_fail_since = None;
        } else {
            self.turns_fail_since.get_or_insert_with(Instant::now);
        }
    }

    async fn trouble(&mut self, ports: &Ports, input: &ApiInput, pods: &[(&String, &Value)]) -> Option<Finding> {
        for (name, pod) in pods {
            let node = &input.node.name;
            let trouble = if *name == API_SERVER {
                self.pod_logs
                    .api_server_trouble(ports, node, input.keys.agent.as_ref()?)
                    .await
            } else if let Some(url) = health_url(pod) {
                self.pod_logs
                    .trouble(ports, name, node, ports.network.get(&url).await)
                    .await
            } else {
                None
            };
            if trouble.is_some() {
                return trouble;
            }
        }
        None
    }
}

impl NodePhase for ApiPhase {
    type Reads = (Arc<Keys>, Serving);

    fn is_needed(node: &NodePlan) -> bool {
        node.runs_kubeadm()
    }

    fn input(node: Arc<NodePlan>, (keys, etcd): Self::Reads) -> Option<Self::In> {
        Some(ApiInput {
            spec: node.control_plane.clone()?,
            node,
            keys,
            etcd,
        })
    }
}

impl Phase for ApiPhase {
    const INFO: Info = Info::new("api", Pace::REMOTE)
        .backs_off_on_conflict()
        .keeps_output_briefly()
        .takes_resources(true);
    type In = ApiInput;
    type Seen = Seen;
    type Change = Change;
    /// The way into this node's own API server.
    type Out = ApiAccess;

    async fn observe(&mut self, ports: &Ports, input: &ApiInput) -> Result<Seen, Finding> {
        let ApiInput { node, spec, keys, etcd } = input;
        let config = render::kubeadm::config(node, spec, &etcd.urls);
        let config_digest = text::sha256_hex(&config.content.bytes);
        let made = state::load::<KubeadmOutput>(ports, &node.instance.id).await?;
        if made.as_ref().is_none_or(|made| made.minor != spec.version.minor)
            && let Some(finding) = objection(ports, node, spec).await?
        {
            return Ok(Seen::Objection(finding));
        }
        let stale_config = files::stale(ports, &[config]).await?.pop();
        let Some(made) = made.filter(|made| made.config_digest == config_digest) else {
            return Ok(Seen::NotMade {
                config_digest,
                stale_config,
            });
        };
        if let Some(config) = stale_config {
            return Ok(Seen::StaleConfig(config));
        }
        let manifest = |(name, pod): (&String, &Value)| {
            let mut inputs = keys.read_at_start.get(name.as_str()).cloned().unwrap_or_default();
            if name == API_SERVER {
                inputs += &etcd.tokens;
            }
            render::kubeadm::manifest(name, pod, &inputs)
        };
        // The API server first. Started without it, the other two would exit, and kubelet would hold them back.
        let (server, clients): (Vec<_>, Vec<_>) = made.pods.iter().partition(|(name, _)| *name == API_SERVER);
        for pods in [server, clients] {
            let manifests: Vec<_> = pods.iter().copied().map(manifest).collect();
            let stale = files::stale(ports, &manifests).await?;
            let is_server = pods.iter().any(|(name, _)| *name == API_SERVER);
            if let ([manifest], Some(agent)) = (&stale[..], &keys.agent)
                && is_server
                && self.must_wait_for_a_turn(ports, input, manifest, &pods).await?
            {
                let turn = restart_turn::look(ports, agent, node).await;
                if let Err(finding) = &turn {
                    self.note_refusal_of_turn(finding);
                }
                return Ok(Seen::RestartOwed(manifest.clone(), turn));
            }
            if !stale.is_empty() {
                return Ok(Seen::StaleManifests(stale));
            }
            self.turns_fail_since = None;
            if let Some(finding) = self.trouble(ports, input, &pods).await {
                return Ok(Seen::Unhealthy(finding));
            }
        }
        Ok(Seen::Fine)
    }

    fn decide(ApiInput { spec, keys, .. }: &ApiInput, seen: &Seen) -> Next<Change, ApiAccess> {
        match seen {
            Seen::Objection(finding) | Seen::Unhealthy(finding) | Seen::RestartOwed(_, Err(finding)) => {
                Next::Wait(finding.clone())
            }
            Seen::RestartOwed(manifest, Ok(turn)) => {
                Next::change(Change::Restart(manifest.clone(), turn.clone().into()))
            }
            Seen::NotMade {
                config_digest,
                stale_config,
            } => {
                let mut changes = Vec::from_iter(stale_config.clone().map(Change::WriteConfig));
                changes.push(Change::Make {
                    config_digest: config_digest.clone(),
                });
                Next::Do(changes)
            }
            Seen::StaleConfig(config) => Next::change(Change::WriteConfig(config.clone())),
            Seen::StaleManifests(stale) => Next::Do(stale.iter().cloned().map(Change::WriteManifest).collect()),
            Seen::Fine => match &keys.agent {
                Some(admin) => Next::Ready(
                    admin.clone(),
                    format!("Kubernetes {} serves on port {}", spec.version, spec.port),
                ),
                None => Next::LookAgain,
            },
        }
    }

    async fn apply(&mut self, ports: &Ports, input: &ApiInput, change: &Change) -> Result<(), Finding> {
        match change {
            Change::WriteConfig(config) => files::install(ports, config).await,
            Change::WriteManifest(manifest) => pods::install(ports, &input.node, manifest).await,
            Change::Restart(manifest, turn) => {
                pods::prepare_replacement(ports, &input.node, manifest).await?;
                let taken = take_turns(ports, input, turn).await;
                taken.inspect_err(|finding| self.note_refusal_of_turn(finding))?;
                files::install(ports, manifest).await
            }
            Change::Make { config_digest } => {
                let output = KubeadmOutput {
                    config_digest: config_digest.clone(),
                    minor: input.spec.version.minor,
                    pods: make_pods(ports, &input.spec).await?,
                };
                state::save(ports, &input.node.instance.id, &output).await
            }
        }
    }

    /// An API server that waits for its turn still serves.
    fn partial_output(input: &ApiInput, seen: &Seen) -> Option<ApiAccess> {
        input
            .keys
            .agent
            .clone()
            .filter(|_| matches!(seen, Seen::RestartOwed(..)))
    }

    fn recheck_after(&self) -> Duration {
        Duration::from_secs(15)
    }
}

#[test]
fn released_state_opens_whole() {
    crate::stored_fixtures::assert_open_whole::<KubeadmOutput>();
}
