//! What the reports say of a node whose turn it is. Nothing here calls anything.

use agent_clients::rollout::progress::{Goal, Rollout, Target};
use agent_model::status::{OrderState, Status};
use agent_ports::names::InstanceId;
use std::collections::BTreeMap;

pub enum Verdict {
    Pending(Wait),
    Drained,
    Finished {
        successor: Option<InstanceId>,
        /// It runs the published config. One that is pinned to another does not.
        is_a_canary: bool,
    },
    Gone,
    Failed(String),
}

pub struct Wait {
    pub is_draining: bool,
    /// An eviction has been refused.
    pub is_blocked: bool,
    pub detail: String,
}

impl Wait {
    fn with_no_drain(detail: String) -> Self {
        Self {
            is_draining: false,
            is_blocked: false,
            detail,
        }
    }
}

pub fn of_answer(rollout: &Rollout, report: Option<&Status>) -> Verdict {
    let answer = report.and_then(|report| report.node.order.as_ref());
    let Some(answer) = answer.filter(|answer| answer.id == rollout.id) else {
        let last_word = report.map_or("nothing".into(), Status::headline);
        let detail = format!("it has not answered; its last report says: {last_word}");
        return Verdict::Pending(Wait::with_no_drain(detail));
    };
    let detail = answer.detail.clone();
    match answer.state {
        OrderState::Draining | OrderState::Blocked => Verdict::Pending(Wait {
            is_draining: true,
            is_blocked: answer.state == OrderState::Blocked,
            detail,
        }),
        OrderState::Applying => Verdict::Pending(Wait::with_no_drain(detail)),
        OrderState::Done if matches!(rollout.goal, Goal::Replace { .. }) => Verdict::Drained,
        OrderState::Done => Verdict::Finished {
            successor: None,
            is_a_canary: true,
        },
        OrderState::Failed => Verdict::Failed(detail),
    }
}

/// Whether a new instance is in the place of `target`, ready or not.
fn is_in_the_place_of(target: &Target, newcomer: &Status) -> bool {
    let is_its_member = newcomer.node.member.is_none() || newcomer.node.member == target.member;
    newcomer.node.group.as_deref() == Some(&*target.group) && is_its_member && newcomer.out_of_service().is_none()
}

/// For a target whose instance has been terminated.
pub fn of_successor(rollout: &Rollout, target: &Target, reports: &BTreeMap<String, Status>) -> Verdict {
    let known = rollout.known_instances();
    let mut detail =
        "no new instance has reported; see its Auto Scaling group's activity, and the EC2 console output".to_owned();
    for (name, report) in reports.iter().filter(|(_, report)| is_in_the_place_of(target, report)) {
        let Some(instance) = name.parse().ok().filter(|instance| !known.contains(instance)) else {
            continue;
        };
        if let Some(config) = report.config.as_ref().filter(|_| report.ready) {
            let is_a_canary = rollout
                .goal
                .config_sha256()
                .is_some_and(|sha256| config.is_published(sha256));
            if is_a_canary || config.is_pinned {
                let successor = Some(instance);
                return Verdict::Finished { successor, is_a_canary };
            }
        }
        let evidence = report.blocker().into_iter().flat_map(|blocker| &blocker.evidence);
        let evidence = String::from_iter(evidence.map(|evidence| format!("; {}: {}", evidence.name, evidence.value)));
        detail = format!("the new instance {instance} is {}{evidence}", report.headline());
    }
    Verdict::Pending(Wait::with_no_drain(detail))
}
