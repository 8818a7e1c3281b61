//! What kubeadm puts into a cluster: its config, the roles for joining, kube-proxy and CoreDNS.
//!
//! That is done once for each version, by whichever node claims it first, and never for an older version.
//! kube-proxy must be no newer than any API server, so a new minor version waits for the last control-plane node.

use super::api::kubeadm;
use super::built_in;
use super::claim::{self, CONFIG_MAPS};
use super::pki::ADMINS;
use super::policies::{BINDINGS, role_binding};
use agent_clients::kube::{self, NodeList, ROLE_LABEL, objects::ConfigMap};
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::finding::{Code, Finding};
use agent_model::plan::{ControlPlaneSpec, NodePlan};
use agent_model::protections::Protection;
use agent_ports::names::Version;
use agent_ports::{ApiAccess, Ports, Request, paths};
use base64::prelude::*;
use serde_json::json;
use std::{fmt, sync::Arc, time::Duration};

/// The record of what is installed. This is a stored format.
const RECORD: &str = "bootstrap-agent";

pub struct AddonsPhase {
    nodes: NodeList,
}

impl AddonsPhase {
    pub fn new(nodes: &NodeList) -> Self {
        Self { nodes: nodes.clone() }
    }
}

pub struct Seen {
    is_labelled: bool,
    record: Option<ConfigMap>,
    /// Newer than the record's, if the cluster was upgraded by kubeadm itself.
    kubeadms_version: Option<Version>,
    is_claimed: bool,
    /// The other control-plane nodes that are of an older minor version, if the add-ons are too.
    laggards: Vec<String>,
}

pub enum Change {
    Label,
    /// Holds the record as it was read. The claim is made only if that has not changed.
    Claim(Version, Option<Box<ConfigMap>>),
    Install {
        version: Version,
        is_first: bool,
    },
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Label => write!(f, "label the Node as {ROLE_LABEL}"),
            Self::Claim(version, _) => write!(f, "claim the installing of {version}'s add-ons"),
            Self::Install { version, .. } => write!(f, "install the config, roles and add-ons of {version}"),
        }
    }
}

type Input = (ControlPlaneSpec, Arc<NodePlan>, ApiAccess);

fn installed(record: Option<&ConfigMap>) -> Option<Version> {
    record?.value("version").parse().ok()
}

fn kubeadms_version(kubeadm_config: &ConfigMap) -> Option<Version> {
    let mut lines = kubeadm_config.value("ClusterConfiguration").lines();
    lines.find_map(|line| line.strip_prefix("kubernetesVersion:")?.parse().ok())
}

/// `is_first` says that the agent has installed no version in this cluster yet.
async fn install(ports: &Ports, (spec, node, admin): &Input, is_first: bool) -> Result<(), Finding> {
    let local = ["--kubeconfig", paths::AGENT_KUBECONFIG];
    // Only once, so that no upgrade gives back rights that have been taken away.
    if is_first {
        let binding = role_binding(ADMINS, "cluster-admin", "Group", ADMINS);
        kube::change(ports, admin, BINDINGS, Request::Post(&binding)).await?;
        if !node.has(Protection::NoJoinToken) {
            kubeadm(ports, &["bootstrap-token", "--skip-token-print"], &local).await?;
        }
    }
    kubeadm(ports, &["upload-config", "all"], &local).await?;
    // Add-ons find the API by this. kubeadm would give the address that it used itself, which is on loopback.
    let cluster =
        json!({ "server": spec.shared_endpoint, "certificate-authority-data": BASE64_STANDARD.encode(&admin.ca) });
    let discovery = json!({ "apiVersion": "v1", "kind": "Config", "clusters": [{ "name": "", "cluster": cluster }] });
    let info = json!({ "metadata": { "name": "cluster-info" }, "data": { "kubeconfig": format!("{discovery:#}\n") } });
    kube::put(ports, admin, "/api/v1/namespaces/kube-public/configmaps", &info).await?;
    // By this node's own config, since it must become ready without the store. `addon-sync` then has the last word.
    for (addon, _) in built_in::all(&spec.built_in_addons)
        .iter()
        .filter(|(_, is_wanted)| *is_wanted)
    {
        match addon.workload(ports, admin).await? {
            Some(workload) => addon.upgrade(ports, admin, &workload).await?,
            None if is_first => addon.install(ports).await?,
            // Whether it is to come back is for the phase `addon-sync` to say.
            None => {}
        }
    }
    claim::finish(ports, admin, RECORD, json!({ "version": spec.version })).await
}

impl NodePhase for AddonsPhase {
    type Reads = ApiAccess;

    fn is_needed(node: &NodePlan) -> bool {
        node.runs_kubeadm()
    }

    fn input(node: Arc<NodePlan>, admin: Self::Reads) -> Option<Self::In> {
        Some((node.control_plane.clone()?, node, admin))
    }
}

impl Phase for AddonsPhase {
    const INFO: Info = Info::new("addons", Pace::REMOTE);
    type In = Input;
    type Seen = Seen;
    type Change = Change;
    /// The version that is installed.
    type Out = Version;

    async fn observe(&mut self, ports: &Ports, (spec, node, admin): &Input) -> Result<Seen, Finding> {
        let object = kube::node(ports, admin, &node.name).await?;
        let record = kube::get::<ConfigMap>(ports, admin, &format!("{CONFIG_MAPS}/{RECORD}")).await?;
        let kubeadm_config = kube::get::<ConfigMap>(ports, admin, &format!("{CONFIG_MAPS}/kubeadm-config")).await?;
        let is_claimed = claim::claimant(ports, record.as_ref()).is_some();
        let is_older = |version: Option<Version>| version.is_some_and(|version| version.minor < spec.version.minor);
        let mut laggards = Vec::new();
        if is_older(installed(record.as_ref())) {
            for other in self.nodes.get(ports, admin, &node.instance.region).await? {
                if other.is_control_plane && other.name != node.name && is_older(other.kubelet) {
                    laggards.push(other.name.clone());
                }
            }
        }
        Ok(Seen {
            laggards,
            is_labelled: object.is_none_or(|node| node.is_control_plane()),
            kubeadms_version: kubeadm_config.as_ref().and_then(kubeadms_version),
            is_claimed,
            record,
        })
    }

    fn decide((spec, node, _): &Input, seen: &Seen) -> Next<Change, Version> {
        if !seen.is_labelled {
            return Next::change(Change::Label);
        }
        let installed = installed(seen.record.as_ref());
        if let Some(old) = installed
            && !seen.laggards.is_empty()
        {
            let laggards = agent_model::text::list(&seen.laggards);
            return Next::Ready(
                old,
                format!("those of {old} stay until these nodes are replaced: {laggards}"),
            );
        }
        let by_agent = installed.filter(|version| *version >= spec.version);
        let by_kubeadm = seen.kubeadms_version.filter(|version| *version > spec.version);
        if let Some(version) = by_agent.max(by_kubeadm) {
            return Next::Ready(version, format!("those of {version} are installed"));
        }
        let install = Change::Install {
            version: spec.version,
            is_first: installed.is_none(),
        };
        if !seen.is_claimed {
            return Next::Do(vec![
                Change::Claim(spec.version, seen.record.clone().map(Box::new)),
                install,
            ]);
        }
        let claimant = seen.record.as_ref().map_or("", |record| record.value("claimed-by"));
        if claimant == node.name {
            return Next::change(install);
        }
        let summary = format!("{claimant} is installing the cluster's add-ons");
        Next::Wait(Finding::new(Code::AddonsAwaited, summary))
    }

    async fn apply(&mut self, ports: &Ports, input @ (_, node, admin): &Input, change: &Change) -> Result<(), Finding> {
        match change {
            Change::Label => {
                let labels = json!({ ROLE_LABEL: "", "node.kubernetes.io/exclude-from-external-load-balancers": "" });
                let patch = json!({ "metadata": { "labels": labels } });
                let path = format!("/api/v1/nodes/{}", node.name);
                kube::change(ports, admin, &path, Request::Patch(&patch))
                    .await
                    .map(drop)
            }
            Change::Claim(_, old) => claim::claim(ports, admin, (RECORD, old.as_deref()), &node.name, json!({}))
                .await
                .map(drop),
            Change::Install { is_first, .. } => install(ports, input, *is_first).await,
        }
    }

    fn recheck_after(&self) -> Duration {
        Duration::from_secs(120)
    }
}
