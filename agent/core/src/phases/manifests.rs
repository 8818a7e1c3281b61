//! Static pods whose manifests the description gives, and the health of the API server among them.

use super::credentials::Held;
use super::files;
use super::pods::{self, Witness};
use super::service::{self, Act};
use crate::engine::{Next, Pace, Phase, PhaseId};
use crate::finding::Finding;
use crate::node::Node;
use crate::ports::{Ports, Request};
use crate::{render, text};
use std::sync::Arc;

const API_SERVER: &str = "kube-apiserver";

#[derive(Default)]
pub struct ManifestsPhase {
    witness: Witness,
}

type Input = (Arc<Node>, Held);

fn names(node: &Node) -> impl Iterator<Item = &str> {
    node.static_pods.iter().filter_map(|pod| pod.manifest["metadata"]["name"].as_str())
}

impl Phase for ManifestsPhase {
    const ID: PhaseId = PhaseId::Manifests;
    const PACE: Pace = Pace::REMOTE;
    const YIELDS_IN_A_FIGHT: bool = true;
    const OUTLASTS_BLIPS: bool = true;
    type In = Input;
    type Seen = (Vec<Act>, Option<Finding>);
    type Act = Act;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, (node, held): &Input) -> Result<Self::Seen, Finding> {
        let wanted: Vec<_> = node.static_pods.iter().map(|pod| render::static_pod(pod, Some(&held.digest))).collect();
        let acts: Vec<_> = files::stale(ports, &wanted).await?.into_iter().map(Act::Write).collect();
        let serves = acts.is_empty() && names(node).any(|name| name == API_SERVER);
        let Some(access) = held.kubelet.as_ref().filter(|_| serves) else { return Ok((acts, None)) };
        let Some(mut finding) = pods::unready(API_SERVER, ports.network.api(access, "/readyz", Request::Get).await)
        else {
            self.witness = Witness::default();
            return Ok((acts, None));
        };
        finding = self.witness.explain(ports, API_SERVER, &node.name, finding).await;
        // An API server that cannot reach etcd only says that it timed out.
        if let Some(main) = node.hosted_etcd.as_ref().and_then(|it| it.managers.get(&"main".parse().ok()?)) {
            finding = self.witness.explain(ports, &main.pod, &node.name, finding).await;
        }
        Ok((acts, Some(finding)))
    }

    fn decide((node, _): &Input, seen: &Self::Seen) -> Next<Act, ()> {
        match seen {
            (acts, _) if !acts.is_empty() => Next::Do(acts.clone()),
            (_, Some(finding)) => Next::Wait(finding.clone()),
            (_, None) => Next::Ready((), text::list(names(node))),
        }
    }

    async fn apply(&mut self, ports: &Ports, _: &Input, act: &Act) -> Result<(), Finding> {
        service::apply(ports, act).await
    }

    fn preview(_: &Input, _: &Self::Seen) -> Option<()> {
        Some(())
    }
}
