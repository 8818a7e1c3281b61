//! Ready means that the API server says so, about this boot.

use super::register::Registered;
use super::vpc_cni;
use agent_clients::kube::{self, ready_condition};
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::finding::{Code, Finding};
use agent_model::json::{items, text};
use agent_model::plan::{CniSpec, NodePlan};
use agent_ports::{ApiAccess, Ports};
use serde_json::Value;
use std::{convert::Infallible, sync::Arc};

const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";

pub struct JoinPhase;

pub struct Seen {
    name: String,
    node: Option<Value>,
    boot_id: Option<String>,
    /// Why there is no CNI config, if the Node lacks one and an add-on should have written it.
    add_on: Option<Finding>,
    /// What keeps the VPC CNI from giving more pods addresses.
    complaint: Option<Finding>,
}

type Input = (Arc<NodePlan>, ApiAccess);

fn taints(node: &Value) -> impl Iterator<Item = &str> {
    items(&node["spec"]["taints"]).map(|taint| text(&taint["key"]))
}

impl Seen {
    pub async fn read(ports: &Ports, access: &ApiAccess, name: &str, uses_add_on: bool) -> Result<Self, Finding> {
        let node = kube::node(ports, access, name).await?;
        let lacks_network = |node: &Value| text(&ready_condition(node)["message"]).contains("NetworkPluginNotReady");
        let pods = match uses_add_on && node.as_ref().is_some_and(lacks_network) {
            true => {
                kube::get(
                    ports,
                    access,
                    &format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{name}"),
                )
                .await?
            }
            false => None,
        };
        let add_on = match (&node, &pods) {
            (Some(node), Some(pods)) => Some(add_on_trouble(ports, node, pods).await),
            _ => None,
        };
        Ok(Self {
            name: name.into(),
            node,
            boot_id: ports.host.sysctl("kernel.random.boot_id").await?,
            add_on,
            complaint: None,
        })
    }

    /// Why the Node cannot take pods, if it cannot.
    pub fn trouble(&self) -> Option<Finding> {
        let name = &self.name;
        let Some(node) = &self.node else {
            return Some(Finding::new(
                Code::NodeNotRegistered,
                format!("the cluster has no Node {name}"),
            ));
        };
        let ready = ready_condition(node);
        if self
            .boot_id
            .as_ref()
            .is_some_and(|id| id.trim() != text(&node["status"]["nodeInfo"]["bootID"]))
        {
            return Some(Finding::new(
                Code::NodeNotReady,
                "the Node's status is still from an earlier boot",
            ));
        }
        if self.add_on.is_some() {
            return self.add_on.clone();
        }
        if ready["status"] != "True" {
            let finding = Finding::new(Code::NodeNotReady, format!("the Node {name} is not Ready"));
            return Some(
                finding
                    .with("reason", text(&ready["reason"]))
                    .with("message", text(&ready["message"])),
            );
        }
        taints(node).any(|taint| taint == UNINITIALIZED).then(|| {
            Finding::new(
                Code::CloudControllerAwaited,
                "the Node waits for a cloud controller to initialise it",
            )
            .with("taint", UNINITIALIZED)
            .with("provider id", text(&node["spec"]["providerID"]))
        })
    }
}

/// "cni plugin not initialized" is a symptom. The cause is with the pod that should write the config.
async fn add_on_trouble(ports: &Ports, node: &Value, pods: &Value) -> Finding {
    let writes_cni =
        |pod: &&Value| items(&pod["spec"]["volumes"]).any(|it| text(&it["hostPath"]["path"]).contains("/cni"));
    let Some(pod) = items(&pods["items"]).find(writes_cni) else {
        return Finding::new(Code::CniPodMissing, "no network add-on has a pod on this node")
            .with(
                "pods here",
                agent_model::text::list(items(&pods["items"]).map(|pod| text(&pod["metadata"]["name"]))),
            )
            .with("taints", agent_model::text::list(taints(node)));
    };
    let (namespace, name) = (text(&pod["metadata"]["namespace"]), text(&pod["metadata"]["name"]));
    let containers =
        || items(&pod["status"]["initContainerStatuses"]).chain(items(&pod["status"]["containerStatuses"]));
    let cannot_pull = |container: &&Value| text(&container["state"]["waiting"]["reason"]).contains("Image");
    if let Some(container) = containers().find(cannot_pull) {
        return Finding::new(
            Code::CniPodImage,
            format!("the network pod {namespace}/{name} cannot pull its image"),
        )
        .with("image", text(&container["image"]))
        .with("error", text(&container["state"]["waiting"]["message"]));
    }
    let Some(container) = containers().find(|it| it["ready"] != true && it["restartCount"].as_u64() > Some(0)) else {
        return Finding::new(
            Code::CniPodFailing,
            format!("the network pod {namespace}/{name} has written no CNI config"),
        )
        .with("phase", text(&pod["status"]["phase"]))
        .fixed_by(format!("kubectl -n {namespace} describe pod {name}"));
    };
    let last = &container["lastState"]["terminated"];
    Finding::new(
        Code::CniPodFailing,
        format!("the network pod {namespace}/{name} keeps crashing"),
    )
    .with("restarts", &container["restartCount"])
    .with(
        "last exit",
        format!("code {}, {}", last["exitCode"], text(&last["reason"])),
    )
    .with_some(
        "last error",
        last["message"]
            .as_str()
            .map(String::from)
            .or(last_log_line(ports, pod, container).await),
    )
    .fixed_by(format!(
        "kubectl -n {namespace} logs --previous {name} -c {}",
        text(&container["name"])
    ))
}

/// Few pods set a termination message, so the cause is usually only in kubelet's copy of the log.
async fn last_log_line(ports: &Ports, pod: &Value, container: &Value) -> Option<String> {
    let [namespace, name, uid] = ["namespace", "name", "uid"].map(|key| text(&pod["metadata"][key]));
    let folders = [format!("{namespace}_{name}_{uid}"), text(&container["name"]).into()];
    let path = format!(
        "{}/{}/{}.log",
        agent_ports::paths::POD_LOGS,
        folders.join("/"),
        container["restartCount"].as_u64()?
    );
    // These names come from the API, and must not lead root anywhere else.
    let is_plain = folders
        .iter()
        .all(|folder| agent_ports::names::is_word(folder, "-_.", 512));
    crate::shared::pods::last_message(ports, is_plain.then_some(&path)?).await
}

impl NodePhase for JoinPhase {
    type Reads = Registered;

    fn is_needed(node: &NodePlan) -> bool {
        node.login.endpoint().is_some()
    }

    fn input(node: Arc<NodePlan>, registered: Self::Reads) -> Option<Self::In> {
        Some((node, registered.access))
    }
}

impl Phase for JoinPhase {
    const INFO: Info = Info::new("join", Pace::REMOTE);
    type In = Input;
    type Seen = Seen;
    type Change = Infallible;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, (node, access): &Input) -> Result<Seen, Finding> {
        let mut seen = Seen::read(ports, access, &node.name, node.network.cni.is_an_add_ons()).await?;
        if let CniSpec::VpcAddOn { ipv6 } = node.network.cni {
            seen.complaint = vpc_cni::complaint(ports, ipv6).await;
            seen.add_on = seen
                .add_on
                .map(|finding| vpc_cni::cause(finding, seen.complaint.clone(), ipv6));
        }
        Ok(seen)
    }

    fn decide(_: &Input, seen: &Seen) -> Next<Infallible, ()> {
        seen.trouble().map_or_else(
            || Next::Ready((), format!("the API server says that {} is Ready", seen.name)),
            Next::Wait,
        )
    }

    async fn apply(&mut self, _: &Ports, _: &Input, change: &Infallible) -> Result<(), Finding> {
        match *change {}
    }

    fn notes(_: &Input, seen: &Seen) -> Vec<Finding> {
        Vec::from_iter(seen.complaint.clone().filter(|_| seen.add_on.is_none()))
    }
}
