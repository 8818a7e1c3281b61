//! kubelet: its files, its unit, and the credentials with which it asks for its own.
//!
//! A kubelet that joins by token writes its kubeconfig and its client certificate, and the agent only reads them,
//! unless a power cut has left them blank.

use super::certs::Held;
use super::serving_pair::{self, PairState};
use crate::shared::keys::Keys;
use crate::shared::service::{self, UnitSeen};
use agent_clients::join_token;
use agent_clients::programs::{not_installed, version_of};
use agent_clients::store::Store;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::file::File;
use agent_model::finding::{Code, Finding};
use agent_model::pki::{self, Certificate};
use agent_model::plan::NodePlan;
use agent_model::render::kubelet::UNIT;
use agent_model::render::{self, Service};
use agent_model::store_layout;
use agent_model::values::ApiEndpoint;
use agent_ports::{ApiAccess, Content, Credential, PortResult, Ports, Reply, Secret, Verb, paths};
use std::{fmt, sync::Arc, time::Duration};
use tokio::time::Instant;

/// kubelet itself gives up after five minutes without a certificate, unless it has one in memory.
const BOOTSTRAP_PATIENCE: Duration = Duration::from_secs(330);
const REFETCH: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct KubeletPhase {
    fetched: Option<JoinSecrets>,
    bootstrapping: bool,
}

/// What the store gives a kubelet to join with.
struct JoinSecrets {
    fetched_at: Instant,
    ca: String,
    token: Secret,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Kubelet {
    /// Its credential is the join token, until kubelet has its certificate.
    pub access: Option<ApiAccess>,
}

pub enum Seen {
    /// kubelet has another node's certificate, and must not speak for that node.
    ForeignIdentity {
        finding: Finding,
        is_stopped: bool,
    },
    Ours(Box<Setup>),
}

pub struct Setup {
    kubelet: Kubelet,
    wanted: Service,
    service: service::Seen,
    stale_credentials: Vec<File>,
    /// The file by which systemd knows that this disk is this machine's, if that has yet to be written.
    stale_owner: Option<File>,
    token_on_disk: bool,
    unusable_credentials: Vec<&'static str>,
    lacks_serving_pair: bool,
    health: Option<PortResult<Reply>>,
}

pub enum Change {
    MakeServingPair,
    Service(service::Change),
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MakeServingPair => f.write_str("make kubelet's self-signed serving certificate"),
            Self::Service(change) => change.fmt(f),
        }
    }
}

#[derive(PartialEq)]
pub struct KubeletInput {
    pub node: Arc<NodePlan>,
    pub resolv_conf: &'static str,
    pub on_instance_store: bool,
    /// kubelet's own access to the API server, if it needs no join token.
    pub own: Option<ApiAccess>,
    /// A digest of credentials that it reads only at start.
    pub embedded: String,
}

type Input = KubeletInput;

impl KubeletPhase {
    /// kubelet's own certificate if it has a usable one, and otherwise the store's current token.
    async fn access(&mut self, ports: &Ports, node: &NodePlan, endpoint: &ApiEndpoint) -> Result<ApiAccess, Finding> {
        let access = |ca: String, credential| ApiAccess {
            endpoint: endpoint.to_string(),
            server_name: None,
            ca,
            credential,
        };
        if let Some(certificate) = own_certificate(ports, node).await? {
            self.fetched = None;
            let on_disk = ports.files.read(paths::CLUSTER_CA).await?;
            let ca = match on_disk.and_then(|file| pki::parse_ca(&file.bytes).ok()) {
                Some(ca) => ca,
                None => fetch(ports, node, store_layout::CA, pki::parse_ca).await?,
            };
            return Ok(access(ca, Credential::Certificate(certificate)));
        }
        let secrets = match self.fetched.take() {
            Some(recent) if recent.fetched_at.elapsed() < REFETCH => recent,
            _ => {
                let ca = fetch(ports, node, store_layout::CA, pki::parse_ca).await?;
                let fetched_at = Instant::now();
                let token = fetch(ports, node, store_layout::JOIN_TOKEN, pki::parse_token).await?;
                JoinSecrets { fetched_at, ca, token }
            }
        };
        let secrets = self.fetched.insert(secrets);
        Ok(access(secrets.ca.clone(), Credential::Token(secrets.token.clone())))
    }
}

pub async fn fetch<T>(
    ports: &Ports,
    node: &NodePlan,
    key: &str,
    parse: fn(&[u8]) -> Result<T, &'static str>,
) -> Result<T, Finding> {
    let bytes = Store::of(node)
        .require(ports, key)
        .await
        .map_err(|finding| match finding.code() {
            Code::StoreObjectMissing if key == store_layout::JOIN_TOKEN => finding.fixed_by(
                "The control plane writes it once the API is up and its name is served: see `agent status` there. \
             For a cluster that the agent does not run, use `agent cluster token`.",
            ),
            _ => finding,
        })?;
    if bytes == join_token::RETIRED {
        let summary = "the cluster takes no join token, and this node has not learnt that from the store";
        return Err(Finding::new(Code::PolicyOutdated, summary));
    }
    parse(&bytes).map_err(|why| {
        Finding::new(
            Code::JoinSecretInvalid,
            format!("{} cannot be used: {why}", Store::of(node).address(key)),
        )
    })
}

async fn own_certificate(ports: &Ports, node: &NodePlan) -> Result<Option<Secret>, Finding> {
    let Some(file) = ports.files.read(paths::KUBELET_CERTIFICATE).await? else {
        return Ok(None);
    };
    let pem = file.text();
    let Some(certificate) = Certificate::parse(&pem).filter(|certificate| certificate.not_after > ports.host.now())
    else {
        return Ok(None);
    };
    let expected = format!("system:node:{}", node.name);
    if certificate.common_name != expected {
        return Err(
            Finding::new(Code::KubeletIdentityForeign, "kubelet's certificate is another node's")
                .with("certificate", certificate.common_name)
                .with("this node", expected),
        );
    }
    let kubeconfig = ports.files.read(paths::KUBECONFIG).await?;
    if kubeconfig.is_none_or(|file| file.is_blank()) {
        return Ok(None);
    }
    Ok(Some(Secret::new(pem)))
}

/// kubelet does not sync its credentials, and never starts again on those that a power cut has left blank.
async fn certificate_path_if_blank(ports: &Ports) -> PortResult<Option<&'static str>> {
    let certificate = ports.files.read(paths::KUBELET_CERTIFICATE).await?;
    Ok(certificate
        .filter(|file| file.is_blank())
        .map(|_| paths::KUBELET_CERTIFICATE))
}

/// By now, the phase `identity` has removed whatever was another node's.
async fn stale_owner(ports: &Ports) -> PortResult<Option<File>> {
    for path in paths::MACHINE_IDS {
        if let Some(id) = ports.files.read(path).await? {
            let owner = File::new(paths::DISK_OWNER, Content::private(id.bytes));
            return Ok(crate::shared::files::stale(ports, &[owner]).await?.pop());
        }
    }
    Ok(None)
}

/// Where a kubelet with this config answers health checks, unless they are off.
pub fn health_url(config: &serde_json::Value) -> Option<String> {
    let port = u16::try_from(config["healthzPort"].as_u64().unwrap_or(10248))
        .ok()
        .filter(|port| *port != 0)?;
    let bound = config["healthzBindAddress"]
        .as_str()
        .and_then(|address| address.parse::<std::net::IpAddr>().ok());
    let address = bound
        .filter(|address| !address.is_unspecified())
        .unwrap_or([127, 0, 0, 1].into());
    Some(format!("http://{}/healthz", std::net::SocketAddr::new(address, port)))
}

/// What is wrong with a kubelet that gave this answer.
pub fn unhealthy(health: &PortResult<Reply>) -> Option<String> {
    match health {
        Ok(reply) if reply.status == 200 => None,
        Ok(reply) => Some(format!(
            "fails its health check: {}",
            String::from_utf8_lossy(&reply.body)
        )),
        Err(_) => Some("does not answer its health check yet".into()),
    }
}

impl Setup {
    fn is_bootstrapping(&self) -> bool {
        let access = self.kubelet.access.as_ref();
        access.is_some_and(|access| matches!(access.credential, Credential::Token(_)))
    }

    fn changes(&self) -> Result<Vec<Change>, Finding> {
        let first = self.lacks_serving_pair.then_some(Change::MakeServingPair);
        let rest = self.changes_of_service()?.into_iter().map(Change::Service);
        Ok(first.into_iter().chain(rest).collect())
    }

    fn changes_of_service(&self) -> Result<Vec<service::Change>, Finding> {
        use service::Change;
        let unit = &self.service.unit;
        let bootstrapping = self.is_bootstrapping();
        // kubelet reads its token only at start. Stopping it before the write leaves no restart to remember.
        // And only once it is stopped is a blank file sure not to be one that it is writing.
        let must_stop = (bootstrapping && !self.stale_credentials.is_empty()) || !self.unusable_credentials.is_empty();
        let stopping = must_stop && !unit.is_stopped();

        let mut changes = Vec::new();
        if stopping {
            changes.push(Change::Run(Verb::Stop, UNIT));
        }
        changes.extend(self.unusable_credentials.iter().copied().map(Change::Remove));
        changes.extend(self.stale_credentials.iter().cloned().map(Change::Write));
        let mut of_service = service::changes(&self.wanted, &self.service, stopping)?;
        // This lets systemd start kubelet, so on a cloned disk it follows the files that still name the other node.
        let files = of_service.iter().rposition(|change| matches!(change, Change::Write(_)));
        if let Some(owner) = &self.stale_owner {
            of_service.insert(files.map_or(0, |last| last + 1), Change::Write(owner.clone()));
        }
        changes.extend(of_service);
        if self.token_on_disk && !bootstrapping {
            changes.push(Change::Remove(paths::BOOTSTRAP_KUBECONFIG));
        }

        let process = unit.state.process.as_ref();
        let is_overdue = bootstrapping && process.is_some_and(|process| process.age > BOOTSTRAP_PATIENCE);
        if changes.is_empty() && is_overdue {
            changes.push(Change::Run(Verb::Restart, UNIT));
        }
        Ok(changes)
    }
}

impl NodePhase for KubeletPhase {
    type Reads = (Option<Arc<Keys>>, &'static str, Option<Held>, Option<bool>);

    fn is_needed(_: &NodePlan) -> bool {
        true
    }

    fn input(node: Arc<NodePlan>, (keys, resolv_conf, held, is_on_instance_store): Self::Reads) -> Option<Self::In> {
        let own_ca = keys.as_ref().and_then(|keys| keys.cluster_authority.as_ref());
        let embedded = match (&held, own_ca) {
            (Some(held), _) => held.digest.clone(),
            (None, Some(ca)) => node.digest_of_keys(&ca.certificates),
            (None, None) => String::new(),
        };
        let own = match held {
            Some(held) => held.kubelet,
            None => keys
                .and_then(|keys| keys.kubelet.clone())
                .or(node.login.iam_access().cloned()),
        };
        Some(KubeletInput {
            node,
            resolv_conf,
            on_instance_store: is_on_instance_store == Some(true),
            own,
            embedded,
        })
    }
}

impl Phase for KubeletPhase {
    const INFO: Info = Info::new("kubelet", Pace::LOCAL)
        .backs_off_on_conflict()
        .keeps_output_briefly()
        .takes_resources(true);
    type In = Input;
    type Seen = Seen;
    type Change = Change;
    type Out = Kubelet;

    async fn observe(&mut self, ports: &Ports, input: &Input) -> Result<Seen, Finding> {
        let node = &input.node;
        if !ports.host.has_program("kubelet").await? {
            return Err(not_installed("kubelet"));
        }
        let mut access = input.own.clone();
        let mut credentials = Vec::new();
        if let Some(endpoint) = node.login.endpoint()
            && input.own.is_none()
        {
            let access = match self.access(ports, node, endpoint).await {
                Err(finding) if finding.code() == Code::KubeletIdentityForeign => {
                    return Ok(Seen::ForeignIdentity {
                        finding,
                        is_stopped: UnitSeen::read(ports, UNIT).await?.is_stopped(),
                    });
                }
                found => access.insert(found?),
            };
            credentials.push(render::kubelet::ca_file(&access.ca));
            if let Credential::Token(token) = &access.credential {
                credentials.push(render::kubelet::bootstrap_kubeconfig(endpoint, token));
            }
        }
        self.bootstrapping = self.fetched.is_some();
        let wanted = render::kubelet::service(node, input.resolv_conf, input.on_instance_store, &input.embedded);
        let service = service::observe(ports, &wanted).await?;
        // Running it costs as much as its start, so that is done only to tell a damaged program from a bad config.
        if service.unit.state.result == "exit-code" {
            version_of(ports, "kubelet").await?;
        }
        let mut unusable_credentials = Vec::new();
        let mut lacks_serving_pair = false;
        if service.unit.state.process.is_none() {
            match serving_pair::state(ports).await? {
                PairState::Absent => lacks_serving_pair = self.bootstrapping && service.unit.is_stopped(),
                PairState::Broken(half) => unusable_credentials.push(half),
                PairState::Whole => {}
            }
            unusable_credentials.extend(certificate_path_if_blank(ports).await?);
        }
        let stale_credentials = crate::shared::files::stale(ports, &credentials).await?;
        let token_on_disk = ports.files.read(paths::BOOTSTRAP_KUBECONFIG).await?.is_some();
        let health = match health_url(&node.kubelet.config) {
            Some(url) => Some(ports.network.get(&url).await),
            None => None,
        };
        Ok(Seen::Ours(Box::new(Setup {
            kubelet: Kubelet { access },
            wanted,
            service,
            stale_credentials,
            stale_owner: stale_owner(ports).await?,
            token_on_disk,
            unusable_credentials,
            lacks_serving_pair,
            health,
        })))
    }

    fn decide(_: &Input, seen: &Seen) -> Next<Change, Kubelet> {
        let seen = match seen {
            Seen::ForeignIdentity { is_stopped: false, .. } => {
                return Next::change(Change::Service(service::Change::Run(Verb::Stop, UNIT)));
            }
            Seen::ForeignIdentity { finding, .. } => return Next::Refuse(finding.clone()),
            Seen::Ours(setup) => setup,
        };
        let changes = match seen.changes() {
            Ok(changes) => changes,
            Err(finding) => return Next::Refuse(finding),
        };
        if !changes.is_empty() {
            return Next::Do(changes);
        }
        let unit = &seen.service.unit;
        if let Some(finding) = unit.trouble() {
            return Next::Wait(finding);
        }
        if let Some(how) = seen.health.as_ref().and_then(unhealthy) {
            return Next::Wait(unit.failing(how));
        }
        Next::Ready(seen.kubelet.clone(), "kubelet is healthy".into())
    }

    async fn apply(&mut self, ports: &Ports, input: &Input, change: &Change) -> Result<(), Finding> {
        match change {
            Change::MakeServingPair => serving_pair::make(ports, &input.node).await,
            Change::Service(change) => service::apply(ports, change).await,
        }
    }

    /// A look between two writes would have systemd load a new unit without its drop-in, and cost a reload. systemd 246 and
    /// later need no reload for a unit that they have yet to find.
    fn is_plain(change: &Change) -> bool {
        matches!(
            change,
            Change::MakeServingPair | Change::Service(service::Change::Write(_))
        )
    }

    fn preview(_: &Input, seen: &Seen) -> Option<Kubelet> {
        // One that has yet to join leads to nothing that can be foreseen.
        let Seen::Ours(setup) = seen else { return None };
        if setup.service.unit.trouble().is_some() {
            return None;
        }
        Some(setup.kubelet.clone())
    }

    fn recheck_after(&self) -> Duration {
        Duration::from_secs(if self.bootstrapping { 1 } else { 30 })
    }
}
