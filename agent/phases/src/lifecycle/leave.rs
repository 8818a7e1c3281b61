//! Letting go of all that a successor needs: the API's name, the static pods and the slot's volumes.
//!
//! Other pods are left to the phase `drain` and to kubelet's graceful shutdown. In a warm pool they end too.

use super::drain::Draining;
use crate::control_plane::api::COMPONENTS;
use crate::etcd::slot;
use crate::network::dns::{self, Withdrawal};
use crate::shared::service::UnitSeen;
use crate::stage::Stage;
use crate::storage::{claim, device};
use crate::undo::{self, Step};
use agent_engine::Progress;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::finding::{Code, Finding};
use agent_model::plan::NodePlan;
use agent_model::render::kubelet::UNIT as KUBELET;
use agent_model::{marks, render, text};
use agent_ports::names::VolumeId;
use agent_ports::{Disk, Ports, paths};
use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};
use tokio::time::Instant;

/// The successor replaces a member's record anyway, and cannot begin until it has the volumes.
const WITHDRAWAL_PATIENCE: Duration = Duration::from_secs(15);
/// A control plane drains through its own API server. A spot notice gives two minutes, and the volumes need their share.
const DRAIN_PATIENCE: Duration = Duration::from_secs(45);
const DETACH_PATIENCE: Duration = Duration::from_secs(60);

pub struct LeavePhase {
    progress: Progress,
    draining: Draining,
    leaving_since: Option<Instant>,
    withdrawing_since: Option<Instant>,
    detached: BTreeMap<VolumeId, Instant>,
    /// Since a lost reply, the lock may be gone at any moment, and with it the right to the API's name.
    in_doubt_since: Option<Instant>,
}

pub enum Seen {
    OthersAreBusy,
    Owed(Vec<Change>),
    Detaching(Vec<VolumeId>),
}

#[derive(Clone)]
pub enum Change {
    Withdraw(Vec<Withdrawal>),
    Undo(Step),
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Withdraw(all) => f.write_str(&text::list(all)),
            Self::Undo(step) => step.fmt(f),
        }
    }
}

type Input = (Arc<NodePlan>, Stage);

struct StaticPod {
    name: String,
    manifest: String,
}

/// The node's static pods, with clients before their servers.
fn static_pods_in_order(node: &NodePlan) -> Vec<StaticPod> {
    let named = |name: String| StaticPod {
        manifest: format!("{}/{name}.yaml", paths::STATIC_PODS),
        name,
    };
    let mut pods = Vec::new();
    if node.runs_kubeadm() {
        pods.extend(COMPONENTS.iter().rev().map(|name| named(name.to_string())));
    }
    for cluster in node.etcd_clusters() {
        pods.push(named(render::etcd::pod_name(&cluster.name)));
    }
    if let Some(hosted) = node.etcd.hosted() {
        for manager in hosted.managers.values() {
            pods.push(StaticPod {
                name: manager.pod.clone(),
                manifest: manager.manifest.path.clone(),
            });
        }
    }
    pods
}

/// The steps that end the static pods. Each manifest goes before its pod, or kubelet would start that again.
async fn static_pods(ports: &Ports, node: &NodePlan) -> Result<Vec<Step>, Finding> {
    let ours = static_pods_in_order(node);
    if ours.is_empty() {
        return Ok(Vec::new());
    }
    // With the runtime down nothing can be ended. A volume that is still in use is not detached.
    let running = ports.network.pods(paths::CONTAINERD_SOCKET).await.unwrap_or_default();
    let files = ports.files.list(paths::STATIC_PODS).await?;
    let mut steps = Vec::new();
    for StaticPod { name, manifest } in ours {
        if files.iter().any(|file| manifest.ends_with(&format!("/{file}"))) {
            steps.push(Step::Remove(manifest));
        }
        let pod_name = format!("{name}-{}", node.name);
        steps.extend(
            running
                .iter()
                .filter(|pod| pod.name == pod_name)
                .cloned()
                .map(Step::EndPod),
        );
    }
    Ok(steps)
}

/// Volumes that arrived too late to be claimed, the lock first.
async fn unclaimed(ports: &Ports, node: &NodePlan) -> Result<Vec<(VolumeId, Disk)>, Finding> {
    let Some(spec) = node.etcd.slots() else {
        return Ok(Vec::new());
    };
    let volumes = ports
        .ec2
        .volumes(&node.instance.region, &[marks::cluster_tag(&node.cluster)])
        .await?;
    let disks = ports.disks.list().await?;
    let mut here = Vec::new();
    for volume in volumes {
        let Some((_, _, is_lock)) = slot::place(spec, &volume) else {
            continue;
        };
        let device = volume
            .attachment_to(&node.instance.id)
            .map(|attachment| attachment.device.as_str());
        if let Some(found) = device::find(ports, &disks, &volume.id, device).await? {
            here.insert(if is_lock { 0 } else { here.len() }, (volume.id, found.disk));
        }
    }
    Ok(here)
}

async fn kubelet_and_pods(ports: &Ports) -> Result<Vec<Step>, Finding> {
    let mut steps = undo::stop_and_disable(&UnitSeen::read(ports, KUBELET).await?);
    match ports.network.pods(paths::CONTAINERD_SOCKET).await {
        Ok(pods) if pods.is_empty() => {}
        Ok(_) => steps.push(Step::RemovePods),
        // kubelet is stopped first whatever the runtime does. Pods outlive containerd, so silence is no proof of none.
        Err(_) if !steps.is_empty() => {}
        Err(fault) => {
            let summary = "containerd does not say whether pods are still running";
            return Err(Finding::new(Code::UnitFailing, summary).with_fault(&fault));
        }
    }
    Ok(steps)
}

impl LeavePhase {
    pub fn new(progress: Progress, draining: &Draining) -> Self {
        Self {
            draining: draining.clone(),
            leaving_since: None,
            progress,
            withdrawing_since: None,
            detached: BTreeMap::new(),
            in_doubt_since: None,
        }
    }
}

impl NodePhase for LeavePhase {
    type Reads = Stage;

    fn is_needed(_: &NodePlan) -> bool {
        true
    }

    fn input(node: Arc<NodePlan>, stage: Self::Reads) -> Option<Self::In> {
        (stage != Stage::InService).then_some((node, stage))
    }
}

impl Phase for LeavePhase {
    const INFO: Info = Info::new("leave", Pace::REMOTE).can_be_paused(false).watches_disks();
    type In = Input;
    type Seen = Seen;
    type Change = Change;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, (node, stage): &Input) -> Result<Seen, Finding> {
        // A change that began before the stage turned could take back what is being let go.
        if self.progress.is_taking_resources() {
            return Ok(Seen::OthersAreBusy);
        }
        self.detached.retain(|_, at| at.elapsed() < DETACH_PATIENCE);
        self.in_doubt_since.take_if(|at| at.elapsed() > DETACH_PATIENCE);
        let mut held = claim::known_to_be_held(ports, &node.instance.id).await?;
        let mut withdrawals = dns::withdrawals(ports, &node.instance.id).await?;
        let has_slot = !held.is_empty() && self.detached.is_empty() && self.in_doubt_since.is_none();
        withdrawals.retain(|withdrawal| !withdrawal.needs_slot() || has_slot);
        if withdrawals.is_empty() {
            self.withdrawing_since = None;
        }
        let is_late = self
            .withdrawing_since
            .is_some_and(|since| since.elapsed() > WITHDRAWAL_PATIENCE);
        if !withdrawals.is_empty() && (held.is_empty() || !is_late) {
            return Ok(Seen::Owed(vec![Change::Withdraw(withdrawals)]));
        }
        let drains_first = node.runs_kubeadm() && !stage.is_staying() && !self.draining.is_over();
        if drains_first && self.leaving_since.get_or_insert_with(Instant::now).elapsed() < DRAIN_PATIENCE {
            return Ok(Seen::OthersAreBusy);
        }
        let mut steps = static_pods(ports, node).await?;
        if *stage == Stage::Warm {
            steps.extend(kubelet_and_pods(ports).await?);
        }
        if held.is_empty() && steps.is_empty() {
            held = unclaimed(ports, node).await?;
        }
        let (going, staying): (Vec<_>, _) = held.into_iter().partition(|(id, _)| self.detached.contains_key(id));
        steps.extend(undo::release(ports, staying, node.etcd.hosted().is_none()).await?);
        if steps.is_empty() && !going.is_empty() {
            return Ok(Seen::Detaching(going.into_iter().map(|(id, _)| id).collect()));
        }
        Ok(Seen::Owed(steps.into_iter().map(Change::Undo).collect()))
    }

    fn decide(_: &Input, seen: &Seen) -> Next<Change, ()> {
        match seen {
            // A phase that takes long says so itself.
            Seen::OthersAreBusy => Next::LookAgain,
            Seen::Owed(changes) if changes.is_empty() => Next::Ready((), "holds nothing that another needs".into()),
            Seen::Owed(changes) => Next::Do(changes.clone()),
            Seen::Detaching(ids) => Next::Wait(Finding::new(
                Code::VolumeStuck,
                format!("detaching {}", text::list(ids)),
            )),
        }
    }

    async fn apply(&mut self, ports: &Ports, (node, _): &Input, change: &Change) -> Result<(), Finding> {
        match change {
            Change::Withdraw(all) => {
                self.withdrawing_since.get_or_insert_with(Instant::now);
                Ok(dns::withdraw(ports, &node.instance, all).await?)
            }
            Change::Undo(Step::Detach(volume, disk)) => {
                claim::require_unused(ports, volume, disk).await?;
                let detached = ports.ec2.detach(&node.instance.region, volume, &node.instance.id).await;
                match &detached {
                    Ok(()) => {
                        self.detached.insert(volume.clone(), Instant::now());
                    }
                    Err(fault) if fault.outcome_is_unknown() => self.in_doubt_since = Some(Instant::now()),
                    Err(_) => {}
                }
                Ok(detached?)
            }
            Change::Undo(step) => step.apply(ports, &node.instance).await,
        }
    }

    fn recheck_after(&self) -> Duration {
        Duration::from_secs(15)
    }
}
