//! Claiming one member's slot, and attaching its volumes.
//!
//! EC2 attaches a volume to one instance at a time, so the main volume is the slot's lock. EC2's answers may be
//! out of date: only the kernel proves that we hold a volume, and nothing is released on a single answer.

mod decide;
mod survey;
#[cfg(test)]
mod tests;

use crate::storage::claim::{self, Claim, DetachError, Slot};
use agent_clients::etcd::Rosters;
use agent_clients::state;
use agent_engine::{Heading, Shared};
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::finding::{Code, Finding, allow};
use agent_model::plan::{EtcdSlots, NodePlan};
use agent_model::text;
use agent_ports::fault::{Fault, Kind};
use agent_ports::names::VolumeId;
use agent_ports::{Disk, Ports};
use std::{fmt, sync::Arc};
pub use survey::place;
use survey::{Memory, Request, Survey};

#[derive(Default)]
pub struct SlotPhase {
    heading: Heading,
    /// The launch hook that is held until this node works.
    held_hook: Shared<Option<String>>,
    memory: Memory,
}

pub enum Seen {
    Held(Slot),
    Surveyed {
        survey: Survey,
        /// The launch hook that is held until this node works.
        held_hook: Option<String>,
    },
}

#[derive(Debug, PartialEq)]
pub enum Change {
    Attach {
        volume: VolumeId,
        role: String,
        device: String,
        kms_key: Option<String>,
    },
    Unmount(String),
    Detach {
        volume: VolumeId,
        disk: Option<Disk>,
        why: &'static str,
    },
    Remember(Claim),
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Attach {
                volume, role, device, ..
            } => write!(f, "attach {volume} ({role}) as {device}"),
            Self::Unmount(path) => write!(f, "unmount {path}"),
            Self::Detach { volume, why, .. } => write!(f, "detach {volume}, {why}"),
            Self::Remember(claim) => write!(f, "record that this instance is member {}", claim.member),
        }
    }
}

type Input = (EtcdSlots, Arc<NodePlan>);

impl SlotPhase {
    pub fn new(heading: Heading, held_hook: &Shared<Option<String>>) -> Self {
        Self {
            heading,
            held_hook: held_hook.clone(),
            memory: Memory::default(),
        }
    }

    fn attach_failed(&mut self, fault: Fault, volume: &VolumeId, device: &str, kms_key: Option<&str>) -> Finding {
        if fault.outcome_is_unknown() {
            // A timeout does not mean that EC2 ignored us. Look again before attaching anything else.
            self.memory.requested(
                volume,
                Request::Attach {
                    device: device.into(),
                    accepted: false,
                },
            );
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

impl NodePhase for SlotPhase {
    type Reads = Option<Arc<Rosters>>;

    fn is_needed(node: &NodePlan) -> bool {
        node.etcd.slots().is_some()
    }

    fn input(node: Arc<NodePlan>, rosters: Self::Reads) -> Option<Self::In> {
        Some((super::members::slots(&node, rosters.as_deref())?, node))
    }
}

impl Phase for SlotPhase {
    const INFO: Info = Info::new("slot", Pace::REMOTE).watches_disks().takes_resources(true);
    type In = Input;
    type Seen = Seen;
    type Change = Change;
    type Out = Slot;

    async fn observe(&mut self, ports: &Ports, (spec, node): &Input) -> Result<Seen, Finding> {
        let claim = state::load::<Claim>(ports, &node.instance.id).await?;
        if let Some(slot) = claim.as_ref().and_then(|claim| claim.slot(spec))
            && !self.memory.is_releasing()
            && slot.is_held(ports).await?
        {
            self.memory = Memory::default();
            self.heading
                .describe(|node| node.member = Some(slot.member.to_string()));
            return Ok(Seen::Held(slot));
        }
        self.heading.describe(|node| node.member = None);
        let survey = Survey::take(ports, spec, node, claim, &mut self.memory).await?;
        let held_hook = self.held_hook.get();
        Ok(Seen::Surveyed { survey, held_hook })
    }

    fn decide((spec, node): &Input, seen: &Seen) -> Next<Change, Slot> {
        match seen {
            Seen::Surveyed { survey, held_hook } => {
                match (decide::next(spec, &node.cluster, &node.instance, survey), held_hook) {
                    (Next::Wait(finding), Some(hook)) if finding.code() == Code::NoFreeSlot => {
                        let summary =
                            format!("other instances hold every etcd slot, while this one holds the hook {hook}");
                        Next::Wait(finding.restated(Code::SlotHeldUnderHook, summary))
                    }
                    (next, _) => next,
                }
            }
            Seen::Held(slot) => {
                let volumes = slot
                    .volumes
                    .iter()
                    .map(|(_, volume)| format!("{} {}", volume.etcd_cluster, volume.id));
                Next::Ready(slot.clone(), format!("member {}: {}", slot.member, text::list(volumes)))
            }
        }
    }

    async fn apply(&mut self, ports: &Ports, (_, node): &Input, change: &Change) -> Result<(), Finding> {
        let instance = &node.instance;
        match change {
            Change::Attach {
                volume,
                device,
                kms_key,
                ..
            } => {
                let attached = ports.ec2.attach(&instance.region, volume, &instance.id, device).await;
                attached.map_err(|fault| self.attach_failed(fault, volume, device, kms_key.as_deref()))?;
                self.memory.requested(
                    volume,
                    Request::Attach {
                        device: device.clone(),
                        accepted: true,
                    },
                );
                Ok(())
            }
            Change::Unmount(path) => claim::unmount(ports, node, path).await,
            Change::Detach { volume, disk, .. } => {
                let detached = claim::detach(ports, instance, volume, disk.as_ref()).await;
                let may_be_detaching = match &detached {
                    Ok(()) => true,
                    Err(DetachError::Ec2(fault)) => fault.outcome_is_unknown(),
                    Err(DetachError::NotAsked(_)) => false,
                };
                if may_be_detaching {
                    self.memory.requested(volume, Request::Detach);
                }
                Ok(detached?)
            }
            Change::Remember(claim) => state::save(ports, &instance.id, claim).await,
        }
    }
}
