//! Holds an EKS node back until cloud-init has run the user data's other parts, as nodeadm does.
//!
//! Those parts write drop-ins and move containerd's and kubelet's directories, and a Node gets its taints only once.
//! The agent's unit cannot simply be ordered after cloud-init's last stage, which itself comes after all such units.

use super::identity::{Identity, Scripts};
use agent_engine::Waker;
use agent_engine::{Info, Next, Pace, Phase};
use agent_model::finding::{Code, Finding};
use agent_model::render::containerd;
use agent_phases::shared::service;
use agent_ports::{Content, Ports, Unit, Verb, paths};
use std::fmt;

/// The unit in which cloud-init runs scripts.
const LAST_STAGE: &str = "cloud-final.service";

pub struct CloudInitPhase {
    identity: Waker,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    NotBegun,
    Running,
    /// It has ended, well or badly, or it is not going to run in this boot.
    Over,
}

pub struct Seen {
    is_released: bool,
    last_stage: Stage,
    /// systemd has started the image's containerd at boot, with none of the agent's settings.
    containerd_runs_unconfigured: bool,
}

#[derive(Debug, PartialEq)]
pub enum Change {
    StopContainerd,
    Release,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::StopContainerd => write!(f, "stop {} until cloud-init has finished", containerd::UNIT),
            Self::Release => write!(f, "let containerd and kubelet start"),
        }
    }
}

impl CloudInitPhase {
    pub fn new(identity: Waker) -> Self {
        Self { identity }
    }
}

/// systemd queues all of a boot's jobs at once, so a unit with no job is not going to start later.
fn stage(unit: &Unit) -> Stage {
    if unit.active_state == "activating" {
        Stage::Running
    } else if unit.has_job {
        Stage::NotBegun
    } else {
        Stage::Over
    }
}

fn waiting(summary: &str) -> Next<Change, ()> {
    Next::Wait(Finding::new(Code::CloudInitAwaited, summary).with("unit", LAST_STAGE))
}

impl Phase for CloudInitPhase {
    const INFO: Info = Info::new("cloud-init", Pace::LOCAL);
    type In = Identity;
    type Seen = Seen;
    type Change = Change;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, identity: &Identity) -> Result<Seen, Finding> {
        let is_released = ports.files.read(paths::SCRIPTS_DONE).await?.is_some();
        if identity.scripts != Scripts::Awaited {
            // The mark is written even with no scripts, since units from an earlier boot's user data may wait for it.
            return Ok(Seen {
                is_released,
                last_stage: Stage::Over,
                containerd_runs_unconfigured: false,
            });
        }
        if is_released {
            // The phase `identity` reads the drop-ins again, and only then lets the boot go on.
            self.identity.wake();
        }
        let runtime = ports.systemd.unit(containerd::UNIT).await?;
        let is_up = runtime.has_job || runtime.active_state == "active";
        let last_stage = stage(&ports.systemd.unit(LAST_STAGE).await?);
        Ok(Seen {
            is_released,
            last_stage,
            containerd_runs_unconfigured: is_up && runtime.loaded_inputs.is_none(),
        })
    }

    fn decide(identity: &Identity, seen: &Seen) -> Next<Change, ()> {
        if seen.is_released {
            let has_scripts = identity.scripts != Scripts::None;
            let detail = if has_scripts {
                "the user data's other parts have run"
            } else {
                "nothing to wait for"
            };
            return Next::Ready((), detail.into());
        }
        match seen.last_stage {
            Stage::Over => Next::change(Change::Release),
            Stage::NotBegun if seen.containerd_runs_unconfigured => Next::change(Change::StopContainerd),
            Stage::NotBegun => waiting("containerd and kubelet wait for cloud-init, which has yet to run its scripts"),
            // A containerd that runs now may be a script's own doing.
            Stage::Running => waiting("containerd and kubelet wait for a script in the user data, which has not ended"),
        }
    }

    async fn apply(&mut self, ports: &Ports, _: &Identity, change: &Change) -> Result<(), Finding> {
        match change {
            Change::StopContainerd => service::run(ports, Verb::Stop, containerd::UNIT).await,
            Change::Release => Ok(ports.files.write(paths::SCRIPTS_DONE, &Content::public("")).await?),
        }
    }
}
