//! From a running kubelet to a Node in the cluster, with its pod CIDR.

use super::api;
use super::kubelet::Kubelet;
use super::service::{self, Act};
use crate::engine::{Next, Pace, Phase, PhaseId};
use crate::finding::{Code, Finding};
use crate::names::Version;
use crate::node::Node;
use crate::ports::{ApiAccess, Credential, Ports, Verb};
use crate::render::kubelet::UNIT;
use crate::text;
use ipnet::IpNet;
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;

/// kubelet registers once, soon after it starts. One that is older than this will not do so again.
const REGISTERS_WITHIN: Duration = Duration::from_secs(60);
/// Long enough for a kubelet that has been waiting for the API server to try again by itself.
const CONFIRMED_AFTER: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct RegisterPhase {
    /// Asked for only until it suits kubelet.
    server_version: Option<Version>,
    missing_since: Option<Instant>,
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
    Present(Registered),
}

type Input = (Arc<Node>, Kubelet);

impl Phase for RegisterPhase {
    const ID: PhaseId = PhaseId::Register;
    const PACE: Pace = Pace::REMOTE;
    const OUTLASTS_BLIPS: bool = true;
    type In = Input;
    type Seen = Seen;
    type Act = Act;
    type Out = Registered;

    async fn observe(&mut self, ports: &Ports, (node, kubelet): &Input) -> Result<Seen, Finding> {
        let missing_since = self.missing_since.take();
        let Some(access) = &kubelet.access else { return Ok(Seen::AwaitingCertificate) };
        if self.server_version.is_none_or(|server| api::skew(kubelet.version, server).is_some()) {
            self.server_version = api::version(ports, access).await?;
        }
        if let Some(finding) = self.server_version.and_then(|server| api::skew(kubelet.version, server)) {
            return Ok(Seen::Skewed(finding));
        }
        if let Credential::Token(_) = access.credential {
            api::try_token(ports, access).await?;
            return Ok(Seen::AwaitingCertificate);
        }
        let Some(object) = api::node(ports, access, &node.name).await? else {
            let since = self.missing_since.insert(missing_since.unwrap_or_else(Instant::now));
            let kubelet_age = ports.systemd.unit(UNIT).await?.process.map(|process| process.age).unwrap_or_default();
            return Ok(Seen::Missing { lasted: since.elapsed(), kubelet_age });
        };
        Ok(Seen::Present(Registered { access: access.clone(), pod_cidrs: api::pod_cidrs(&object) }))
    }

    fn decide((node, _): &Input, seen: &Seen) -> Next<Act, Registered> {
        let name = &node.name;
        match seen {
            Seen::Skewed(finding) => Next::Refuse(finding.clone()),
            Seen::AwaitingCertificate => Next::Wait(
                Finding::new(Code::CertificateNotIssued, "kubelet has not been given its certificate yet")
                    .with("requested for", format!("system:node:{name}")),
            ),
            Seen::Missing { lasted, kubelet_age } if *lasted > CONFIRMED_AFTER && *kubelet_age > REGISTERS_WITHIN => {
                Next::act(Act::Run(Verb::Restart, UNIT))
            }
            Seen::Missing { .. } => {
                Next::Wait(Finding::new(Code::NodeNotRegistered, format!("the cluster has no Node {name}")))
            }
            Seen::Present(it) if it.pod_cidrs.is_empty() && node.cni.needs_pod_cidr() => {
                Next::Wait(Finding::new(Code::NoPodCidr, format!("the Node {name} has no pod CIDR yet")))
            }
            Seen::Present(it) => {
                Next::Ready(it.clone(), format!("Node {name}, pod CIDR {}", text::list(&it.pod_cidrs)))
            }
        }
    }

    async fn apply(&mut self, ports: &Ports, _: &Input, act: &Act) -> Result<(), Finding> {
        service::apply(ports, act).await
    }
}
