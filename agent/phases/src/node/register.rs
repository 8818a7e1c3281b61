//! From a running kubelet to a Node in the cluster, with its pod CIDR.

use super::kubelet::Kubelet;
use crate::shared::service::{self, Change};
use agent_clients::kube;
use agent_clients::programs::version_of;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::finding::{Code, Finding};
use agent_model::plan::NodePlan;
use agent_model::render::kubelet::UNIT;
use agent_model::text;
use agent_ports::names::Version;
use agent_ports::{ApiAccess, Credential, Ports, Verb};
use ipnet::IpNet;
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;

/// kubelet registers once, soon after it starts. One that is older than this will not do so again.
const REGISTERS_WITHIN: Duration = Duration::from_secs(60);
/// Long enough for a kubelet that has been waiting for the API server to try again by itself.
const CONFIRMED_AFTER: Duration = Duration::from_secs(20);
/// A Node tells kubelet's version. Running kubelet to learn it would slow every boot, so that waits for one that is late.
const PROBED_AFTER: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct RegisterPhase {
    /// Asked for only until it suits kubelet.
    server_version: Option<Version>,
    missing_since: Option<Instant>,
    unregistered_since: Option<Instant>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Registered {
    pub access: ApiAccess,
    pub pod_cidrs: Vec<IpNet>,
}

pub enum Seen {
    Skewed(Finding),
    AwaitingCertificate,
    Missing { lasted: Duration, kubelet_age: Duration },
    Present(Registered, Option<Version>),
}

type Input = (Arc<NodePlan>, Kubelet);

impl RegisterPhase {
    async fn look(
        &mut self,
        ports: &Ports,
        node: &NodePlan,
        access: &ApiAccess,
        missing_since: Option<Instant>,
    ) -> Result<Seen, Finding> {
        if let Credential::Token(_) = access.credential {
            kube::try_token(ports, access).await?;
            return Ok(Seen::AwaitingCertificate);
        }
        let Some(object) = kube::node(ports, access, &node.name).await? else {
            let since = self.missing_since.insert(missing_since.unwrap_or_else(Instant::now));
            let unit = ports.systemd.unit(UNIT).await?;
            let kubelet_age = unit.process.map(|process| process.age).unwrap_or_default();
            return Ok(Seen::Missing {
                lasted: since.elapsed(),
                kubelet_age,
            });
        };
        let registered = Registered {
            access: access.clone(),
            pod_cidrs: object.pod_cidrs(),
        };
        Ok(Seen::Present(registered, object.kubelet_version()))
    }
}

impl NodePhase for RegisterPhase {
    type Reads = Kubelet;

    fn is_needed(node: &NodePlan) -> bool {
        node.login.endpoint().is_some()
    }

    fn input(node: Arc<NodePlan>, kubelet: Self::Reads) -> Option<Self::In> {
        Some((node, kubelet))
    }
}

impl Phase for RegisterPhase {
    const INFO: Info = Info::new("register", Pace::REMOTE)
        .keeps_output_briefly()
        .takes_resources(true);
    type In = Input;
    type Seen = Seen;
    type Change = Change;
    type Out = Registered;

    async fn observe(&mut self, ports: &Ports, (node, kubelet): &Input) -> Result<Seen, Finding> {
        let missing_since = self.missing_since.take();
        let Some(access) = &kubelet.access else {
            return Ok(Seen::AwaitingCertificate);
        };
        if self.server_version.is_none() {
            self.server_version = kube::version(ports, access).await?;
        }
        let seen = self.look(ports, node, access, missing_since).await;
        let version = match &seen {
            Ok(Seen::Present(_, Some(version))) => {
                self.unregistered_since = None;
                *version
            }
            _ if self.unregistered_since.get_or_insert_with(Instant::now).elapsed() < PROBED_AFTER => return seen,
            _ => version_of(ports, "kubelet").await?,
        };
        match self.server_version.and_then(|server| kube::skew(version, server)) {
            Some(finding) => {
                self.server_version = None;
                Ok(Seen::Skewed(finding))
            }
            None => seen,
        }
    }

    fn decide((node, _): &Input, seen: &Seen) -> Next<Change, Registered> {
        let name = &node.name;
        match seen {
            Seen::Skewed(finding) => Next::Refuse(finding.clone()),
            Seen::AwaitingCertificate => Next::Wait(
                Finding::new(
                    Code::CertificateNotIssued,
                    "kubelet has not been given its certificate yet",
                )
                .with("requested for", format!("system:node:{name}")),
            ),
            Seen::Missing { lasted, kubelet_age } if *lasted > CONFIRMED_AFTER && *kubelet_age > REGISTERS_WITHIN => {
                Next::change(Change::Run(Verb::Restart, UNIT))
            }
            Seen::Missing { .. } => Next::Wait(Finding::new(
                Code::NodeNotRegistered,
                format!("the cluster has no Node {name}"),
            )),
            Seen::Present(registered, _) if registered.pod_cidrs.is_empty() && node.network.cni.needs_pod_cidr() => {
                Next::Wait(Finding::new(
                    Code::NoPodCidr,
                    format!("the Node {name} has no pod CIDR yet"),
                ))
            }
            Seen::Present(registered, version) => {
                let version = text::list(version);
                let ranges = text::list(&registered.pod_cidrs);
                Next::Ready(
                    registered.clone(),
                    format!("Node {name}, kubelet {version}, pod CIDR {ranges}"),
                )
            }
        }
    }

    async fn apply(&mut self, ports: &Ports, _: &Input, change: &Change) -> Result<(), Finding> {
        service::apply(ports, change).await
    }
}
