//! kubelet: its files, its unit, and the credentials with which it asks for its own.
//!
//! A kubelet that joins by token writes its kubeconfig and its certificate, and the agent only reads them,
//! unless a power cut has left them blank.

use super::certs::Held;
use crate::shared::keys::Keys;
use crate::shared::service::{self, Change, UnitSeen};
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
use agent_ports::{ApiAccess, Credential, PortResult, Ports, Reply, Secret, Verb, paths};
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;

/// kubelet itself gives up after five minutes without a certificate, unless it has one in memory.
const BOOTSTRAP_PATIENCE: Duration = Duration::from_secs(330);
const REFETCH: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct KubeletPhase {
    /// The CA and token from the store, and when they were fetched.
    fetched: Option<(Instant, String, Secret)>,
    bootstrapping: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Kubelet {
    /// With the join token, until kubelet has its certificate.
    pub access: Option<ApiAccess>,
}

pub enum Seen {
    /// kubelet has another node's certificate, and must not speak for that node.
    Impostor {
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
    token_on_disk: bool,
    debris: Vec<&'static str>,
    health: Option<PortResult<Reply>>,
}

#[derive(PartialEq)]
pub struct KubeletInput {
    pub node: Arc<NodePlan>,
    pub resolv_conf: &'static str,
    pub on_instance_store: bool,
    /// Where kubelet needs no join token.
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
            ca,
            credential,
        };
        if let Some(certificate) = own_certificate(ports, node).await? {
            self.fetched = None;
            let ca = match ports
                .files
                .read(paths::CLUSTER_CA)
                .await?
                .and_then(|file| pki::parse_ca(&file.bytes).ok())
            {
                Some(ca) => ca,
                None => fetch(ports, node, store_layout::CA, pki::parse_ca).await?,
            };
            return Ok(access(ca, Credential::Certificate(certificate)));
        }
        let (_, ca, token) = match self.fetched.take().filter(|(at, ..)| at.elapsed() < REFETCH) {
            Some(recent) => self.fetched.insert(recent),
            None => {
                let ca = fetch(ports, node, store_layout::CA, pki::parse_ca).await?;
                self.fetched.insert((
                    Instant::now(),
                    ca,
                    fetch(ports, node, store_layout::JOIN_TOKEN, pki::parse_token).await?,
                ))
            }
        };
        Ok(access(ca.clone(), Credential::Token(token.clone())))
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
    parse(&bytes).map_err(|why| {
        Finding::new(
            Code::JoinSecretInvalid,
            format!("{} cannot be used: {why}", Store::of(node).address(key)),
        )
    })
}

async fn own_certificate(ports: &Ports, node: &NodePlan) -> Result<Option<Secret>, Finding> {
    let Some(pem) = ports
        .files
        .read(paths::KUBELET_CERTIFICATE)
        .await?
        .map(|file| file.text())
    else {
        return Ok(None);
    };
    let Some(certificate) = Certificate::parse(&pem).filter(|it| it.not_after > ports.host.now()) else {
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
    Ok(kubeconfig.filter(|file| !file.is_blank()).map(|_| Secret::new(pem)))
}

/// kubelet does not sync its credentials, and never starts again on those that a power cut has left blank, or on half a pair.
async fn debris(ports: &Ports) -> PortResult<Vec<&'static str>> {
    let is_blank = async |path| PortResult::Ok(ports.files.read(path).await?.map(|file| file.is_blank()));
    let [key, certificate] = paths::KUBELET_SERVING_PAIR;
    // The key goes first, so that a crash in between leaves a state that is still recognised.
    let mut debris = match (is_blank(key).await?, is_blank(certificate).await?) {
        (None, Some(_)) => vec![certificate],
        (None, None) | (Some(false), Some(false)) => Vec::new(),
        (Some(_), _) => vec![key],
    };
    debris.extend((is_blank(paths::KUBELET_CERTIFICATE).await? == Some(true)).then_some(paths::KUBELET_CERTIFICATE));
    Ok(debris)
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

impl NodePhase for KubeletPhase {
    type Reads = (Option<Arc<Keys>>, &'static str, Option<Held>, Option<bool>);

    fn is_needed(_: &NodePlan) -> bool {
        true
    }

    fn input(node: Arc<NodePlan>, (keys, resolv_conf, held, is_on_instance_store): Self::Reads) -> Option<Self::In> {
        let embedded = held.as_ref().map(|held| held.digest.clone()).unwrap_or_default();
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

    async fn observe(
        &mut self,
        ports: &Ports,
        KubeletInput {
            node,
            resolv_conf,
            on_instance_store,
            own,
            embedded,
        }: &Input,
    ) -> Result<Seen, Finding> {
        if !ports.host.has_program("kubelet").await? {
            return Err(not_installed("kubelet"));
        }
        let (mut access, mut credentials) = (own.clone(), Vec::new());
        if let Some(endpoint) = node.login.endpoint().filter(|_| own.is_none()) {
            let access = match self.access(ports, node, endpoint).await {
                Err(finding) if finding.code() == Code::KubeletIdentityForeign => {
                    return Ok(Seen::Impostor {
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
        let wanted = render::kubelet::service(node, resolv_conf, *on_instance_store, embedded);
        let service = service::observe(ports, &wanted).await?;
        // Running it costs as much as its start, so that is done only to tell a damaged program from a bad config.
        if service.unit.state.result == "exit-code" {
            version_of(ports, "kubelet").await?;
        }
        Ok(Seen::Ours(Box::new(Setup {
            kubelet: Kubelet { access },
            debris: if service.unit.state.process.is_none() {
                debris(ports).await?
            } else {
                Vec::new()
            },
            service,
            wanted,
            stale_credentials: crate::shared::files::stale(ports, &credentials).await?,
            token_on_disk: ports.files.read(paths::BOOTSTRAP_KUBECONFIG).await?.is_some(),
            health: match health_url(&node.kubelet.config) {
                Some(url) => Some(ports.network.get(&url).await),
                None => None,
            },
        })))
    }

    fn decide(_: &Input, seen: &Seen) -> Next<Change, Kubelet> {
        let seen = match seen {
            Seen::Impostor { is_stopped: false, .. } => return Next::change(Change::Run(Verb::Stop, UNIT)),
            Seen::Impostor { finding, .. } => return Next::Refuse(finding.clone()),
            Seen::Ours(setup) => setup,
        };
        let unit = &seen.service.unit;
        let bootstrapping = seen
            .kubelet
            .access
            .as_ref()
            .is_some_and(|it| matches!(it.credential, Credential::Token(_)));
        // kubelet reads its token only at start. Stopping it before the write leaves no restart to remember.
        // And only once it is stopped is a blank file sure not to be one that it is writing.
        let must_stop = (bootstrapping && !seen.stale_credentials.is_empty()) || !seen.debris.is_empty();
        let stopping = must_stop && !unit.is_stopped();
        let of_service = match service::changes(&seen.wanted, &seen.service, stopping) {
            Ok(changes) => changes,
            Err(finding) => return Next::Refuse(finding),
        };
        let mut changes = Vec::from_iter(stopping.then_some(Change::Run(Verb::Stop, UNIT)));
        changes.extend(seen.debris.iter().copied().map(Change::Remove));
        changes.extend(
            seen.stale_credentials
                .iter()
                .cloned()
                .map(Change::Write)
                .chain(of_service),
        );
        changes.extend((seen.token_on_disk && !bootstrapping).then_some(Change::Remove(paths::BOOTSTRAP_KUBECONFIG)));
        if changes.is_empty()
            && bootstrapping
            && unit
                .state
                .process
                .as_ref()
                .is_some_and(|it| it.age > BOOTSTRAP_PATIENCE)
        {
            changes.push(Change::Run(Verb::Restart, UNIT));
        }
        if !changes.is_empty() {
            return Next::Do(changes);
        }
        match unit
            .trouble()
            .or_else(|| seen.health.as_ref().and_then(unhealthy).map(|how| unit.failing(how)))
        {
            Some(finding) => Next::Wait(finding),
            None => Next::Ready(seen.kubelet.clone(), "kubelet is healthy".into()),
        }
    }

    async fn apply(&mut self, ports: &Ports, _: &Input, change: &Change) -> Result<(), Finding> {
        service::apply(ports, change).await
    }

    fn preview(_: &Input, seen: &Seen) -> Option<Kubelet> {
        // One that has yet to join leads to nothing that can be foreseen.
        let Seen::Ours(setup) = seen else { return None };
        Some(setup.kubelet.clone()).filter(|_| setup.service.unit.trouble().is_none())
    }

    fn recheck_after(&self) -> Duration {
        Duration::from_secs(if self.bootstrapping { 1 } else { 30 })
    }
}
