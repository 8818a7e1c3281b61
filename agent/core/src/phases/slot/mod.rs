//! Claiming one member's slot, and attaching its volumes.
//!
//! EC2 attaches a volume to one instance at a time, so the main volume is the slot's lock. EC2's answers may be
//! out of date: only the kernel proves that we hold a volume, and nothing is released on a single answer.

mod decide;
mod survey;

use super::device;
use crate::engine::{Board, Next, Pace, Phase, PhaseId};
use crate::fault::{Fault, Kind};
use crate::finding::{Code, Finding, allow};
use crate::names::{InstanceId, Label, VolumeId};
use crate::node::{EtcdSpec, Node, VolumeSpec};
use crate::ports::{Disk, Outcome, Ports};
use crate::{state, text};
use serde::{Deserialize, Serialize};
use std::{fmt, sync::Arc};
pub use survey::place;
use survey::{Memory, Request, Survey};

/// A slot whose every volume the kernel shows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slot {
    pub member: Label,
    /// The first is the lock.
    pub volumes: Vec<(VolumeSpec, Claimed)>,
}

/// What is remembered of a slot, so that a reboot needs no EC2.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    member: Label,
    volumes: Vec<Claimed>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claimed {
    pub etcd_cluster: Label,
    pub id: VolumeId,
    /// The attachment's device name, by which alone a Xen disk is known.
    pub device: Option<String>,
}

impl state::Record for Claim {
    const FILE: &str = "slot.json";
    const IF_DAMAGED: &str = state::IS_REBUILT;
}

impl Claim {
    /// The slot, if this claim covers all that the config now asks of the member.
    fn slot(&self, spec: &EtcdSpec) -> Option<Slot> {
        let claimed = |spec: &VolumeSpec| self.volumes.iter().find(|volume| volume.etcd_cluster == spec.etcd_cluster);
        let volumes = spec.slots.get(&self.member)?.iter().map(|spec| Some((spec.clone(), claimed(spec)?.clone())));
        Some(Slot { member: self.member.clone(), volumes: volumes.collect::<Option<_>>()? })
    }
}

impl Slot {
    /// Whether the kernel shows every volume at this moment.
    pub async fn is_held(&self, ports: &Ports) -> Outcome<bool> {
        let disks = ports.disks.list().await?;
        for (_, volume) in &self.volumes {
            if device::find(ports, &disks, &volume.id, volume.device.as_deref()).await?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// The volumes of this instance's slot that the kernel shows, the lock first. None without the lock.
pub async fn held(ports: &Ports, instance: &InstanceId) -> Result<Vec<(VolumeId, Disk)>, Finding> {
    let (claim, disks) = (state::load::<Claim>(ports, instance).await?, ports.disks.list().await?);
    let mut held = Vec::new();
    for Claimed { id, device, .. } in claim.into_iter().flat_map(|claim| claim.volumes) {
        match device::find(ports, &disks, &id, device.as_deref()).await? {
            Some(found) => held.push((id, found.disk)),
            None if held.is_empty() => break,
            None => {}
        }
    }
    Ok(held)
}

pub struct SlotPhase {
    board: Board,
    memory: Memory,
}

pub enum Seen {
    Held(Slot),
    /// With the launch hook that is held meanwhile.
    Surveyed(Survey, Option<String>),
}

#[derive(Debug, PartialEq)]
pub enum Act {
    Attach { volume: VolumeId, role: String, device: String, kms_key: Option<String> },
    Unmount(String),
    Detach { volume: VolumeId, disk: Option<Disk>, why: &'static str },
    Remember(Claim),
}

impl fmt::Display for Act {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Attach { volume, role, device, .. } => write!(f, "attach {volume} ({role}) as {device}"),
            Self::Unmount(path) => write!(f, "unmount {path}"),
            Self::Detach { volume, why, .. } => write!(f, "detach {volume}, {why}"),
            Self::Remember(claim) => write!(f, "record that this instance is member {}", claim.member),
        }
    }
}

type Input = (EtcdSpec, Arc<Node>);

impl SlotPhase {
    pub fn new(board: &Board) -> Self {
        Self { board: board.clone(), memory: Memory::default() }
    }

    fn attach_failed(&mut self, fault: Fault, volume: &VolumeId, device: &str, kms_key: Option<&str>) -> Finding {
        if fault.outcome_is_unknown() {
            // A timeout does not mean that EC2 ignored us. Look again before attaching anything else.
            self.memory.requested(volume, Request::Attach { device: device.into(), accepted: false });
        }
        match fault.code.as_str() {
            "VolumeInUse" => Finding::new(Code::VolumeHeldElsewhere, format!("{volume} is in use")).with_fault(&fault),
            "CustomerKeyHasBeenRevoked" => decide::key_unusable(volume, kms_key).with_fault(&fault),
            "InvalidParameterValue" => {
                self.memory.avoid(device);
                fault.into()
            }
            _ if fault.kind == Kind::Denied => {
                let instances = fault.target.split("volume/").next().unwrap_or_default().to_owned() + "instance/*";
                let statements = [&fault.target, &instances].map(|resource| allow(&fault.call, resource));
                Finding::from(fault).fixed_by(format!("Add to the role's policy: {}", text::list(statements)))
            }
            _ => fault.into(),
        }
    }
}

impl Phase for SlotPhase {
    const ID: PhaseId = PhaseId::Slot;
    const PACE: Pace = Pace::REMOTE;
    type In = Input;
    type Seen = Seen;
    type Act = Act;
    type Out = Slot;

    async fn observe(&mut self, ports: &Ports, (spec, node): &Input) -> Result<Seen, Finding> {
        let claim = state::load::<Claim>(ports, &node.instance.id).await?;
        if let Some(slot) = claim.as_ref().and_then(|claim| claim.slot(spec))
            && !self.memory.is_releasing()
            && slot.is_held(ports).await?
        {
            self.memory = Memory::default();
            self.board.describe(|node| node.member = Some(slot.member.to_string()));
            return Ok(Seen::Held(slot));
        }
        self.board.describe(|node| node.member = None);
        Ok(Seen::Surveyed(Survey::take(ports, spec, node, claim, &mut self.memory).await?, self.board.hook()))
    }

    fn decide((spec, node): &Input, seen: &Seen) -> Next<Act, Slot> {
        match seen {
            Seen::Surveyed(survey, hook) => match (decide::next(spec, node, survey), hook) {
                (Next::Wait(finding), Some(hook)) if finding.code() == Code::NoFreeSlot => {
                    let summary = format!("other instances hold every etcd slot, while this one holds the hook {hook}");
                    Next::Wait(finding.restated(Code::SlotHeldUnderHook, summary))
                }
                (next, _) => next,
            },
            Seen::Held(slot) => {
                let volumes = slot.volumes.iter().map(|(_, volume)| format!("{} {}", volume.etcd_cluster, volume.id));
                Next::Ready(slot.clone(), format!("member {}: {}", slot.member, text::list(volumes)))
            }
        }
    }

    async fn apply(&mut self, ports: &Ports, (_, node): &Input, act: &Act) -> Result<(), Finding> {
        let (region, instance) = (&node.instance.region, &node.instance.id);
        match act {
            Act::Attach { volume, device, kms_key, .. } => {
                let attached = ports.ec2.attach(region, volume, instance, device).await;
                attached.map_err(|fault| self.attach_failed(fault, volume, device, kms_key.as_deref()))?;
                self.memory.requested(volume, Request::Attach { device: device.clone(), accepted: true });
                Ok(())
            }
            Act::Unmount(path) => unmount(ports, node, path).await,
            Act::Detach { volume, disk, .. } => {
                if let Some(disk) = disk {
                    require_unused(ports, volume, disk).await?;
                }
                let detached = ports.ec2.detach(region, volume, instance).await;
                if detached.as_ref().err().is_none_or(Fault::outcome_is_unknown) {
                    self.memory.requested(volume, Request::Detach);
                }
                Ok(detached?)
            }
            Act::Remember(claim) => state::save(ports, instance, claim).await,
        }
    }
}

/// Unmounting on the host does not end a container's own mount of the same filesystem.
pub async fn require_unused(ports: &Ports, volume: &VolumeId, disk: &Disk) -> Result<(), Finding> {
    if ports.disks.is_in_use(disk).await? {
        let summary = format!("{volume} ({disk}) must be released, but a container or a program still uses it");
        return Err(Finding::new(Code::MountInTheWay, summary));
    }
    Ok(())
}

/// Also ends the etcd pod that has its data there.
pub async fn unmount(ports: &Ports, node: &Node, path: &str) -> Result<(), Finding> {
    for cluster in node.etcd_clusters() {
        let pod = super::pods::etcd_seat(ports, &cluster.name).await?;
        if let Some((manifest, _)) = pod.filter(|(_, [_, _, volume])| path.ends_with(volume.as_str())) {
            ports.files.remove(&manifest).await?;
        }
    }
    let in_use = |fault| Finding::new(Code::MountInTheWay, format!("{path} cannot be unmounted")).with_fault(&fault);
    ports.disks.unmount(path).await.map_err(in_use)
}

#[test]
fn released_state_opens_whole() {
    state::assert_fixtures_open_whole::<Claim>();
}
