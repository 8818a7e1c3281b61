//! Static pods whose manifests the plan gives, and the health of the API server among them.

use super::certs::Held;
use crate::shared::files;
use crate::shared::pods::{self, PodLogs};
use crate::shared::service::{self, Change};
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::finding::Finding;
use agent_model::plan::NodePlan;
use agent_model::{render, text};
use agent_ports::{Ports, Request};
use std::sync::Arc;

const API_SERVER: &str = "kube-apiserver";

#[derive(Default)]
pub struct ManifestsPhase {
    pod_logs: PodLogs,
}

pub enum Seen {
    Stale(Vec<Change>),
    ApiServerUnready(Finding),
    Fine,
}

type Input = (Arc<NodePlan>, Held);

fn names(node: &NodePlan) -> impl Iterator<Item = &str> {
    node.static_pods
        .iter()
        .filter_map(|pod| pod.manifest["metadata"]["name"].as_str())
}

impl NodePhase for ManifestsPhase {
    type Reads = Held;

    fn is_needed(node: &NodePlan) -> bool {
        !node.static_pods.is_empty()
    }

    fn input(node: Arc<NodePlan>, held: Self::Reads) -> Option<Self::In> {
        Some((node, held))
    }
}

impl Phase for ManifestsPhase {
    const INFO: Info = Info::new("manifests", Pace::REMOTE)
        .backs_off_on_conflict()
        .keeps_output_briefly();
    type In = Input;
    type Seen = Seen;
    type Change = Change;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, (node, held): &Input) -> Result<Seen, Finding> {
        let wanted: Vec<_> = node
            .static_pods
            .iter()
            .map(|pod| render::static_pod(pod, Some(&held.digest)))
            .collect();
        let stale = files::stale(ports, &wanted).await?;
        if !stale.is_empty() {
            return Ok(Seen::Stale(stale.into_iter().map(Change::Write).collect()));
        }
        if !names(node).any(|name| name == API_SERVER) {
            return Ok(Seen::Fine);
        }
        let Some(access) = &held.kubelet else {
            return Ok(Seen::Fine);
        };
        let reply = ports.network.api(access, "/readyz", Request::Get).await;
        let Some(mut finding) = pods::unready(API_SERVER, reply) else {
            self.pod_logs = PodLogs::default();
            return Ok(Seen::Fine);
        };
        finding = self.pod_logs.explain(ports, API_SERVER, &node.name, finding).await;
        // An API server that cannot reach etcd only says that it timed out.
        if let Some(main) = node
            .etcd
            .hosted()
            .and_then(|etcd| etcd.managers.get(&"main".parse().ok()?))
        {
            finding = self.pod_logs.explain(ports, &main.pod, &node.name, finding).await;
        }
        Ok(Seen::ApiServerUnready(finding))
    }

    fn decide((node, _): &Input, seen: &Seen) -> Next<Change, ()> {
        match seen {
            Seen::Stale(changes) => Next::Do(changes.clone()),
            Seen::ApiServerUnready(finding) => Next::Wait(finding.clone()),
            Seen::Fine => Next::Ready((), text::list(names(node))),
        }
    }

    async fn apply(&mut self, ports: &Ports, _: &Input, change: &Change) -> Result<(), Finding> {
        service::apply(ports, change).await
    }

    fn preview(_: &Input, _: &Seen) -> Option<()> {
        Some(())
    }
}
