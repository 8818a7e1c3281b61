//! Reading the reports of the nodes whose turn it is, and acting on them.

use super::Driver;
use crate::admin::Refusal;
use crate::operations::Operator;
use crate::operations::rollout::verdicts::{self, Verdict, Wait};
use agent_clients::join_requests::instance_in;
use agent_clients::reports;
use agent_clients::rollout::progress::{Goal, Target};
use agent_model::status::Status;
use agent_model::store_layout::STATUS_FOLDER;
use agent_model::text;
use agent_ports::names::InstanceId;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;
use tokio::time::Instant;

/// Beyond a trial's own time: for the node to see the order, to settle or go back, and to report.
const SLACK: Duration = Duration::from_secs(420);
const DRAIN_OF_A_BROKEN_NODE: Duration = Duration::from_secs(180);
const TIME_FOR_A_NEW_INSTANCE: Duration = Duration::from_secs(1200);

/// What is known of an active node.
pub struct Watch {
    began: Instant,
    is_draining: bool,
    /// Since it began or stopped draining, or was terminated.
    since: Instant,
    detail: String,
}

impl Driver<'_, '_> {
    /// Those of the active nodes, and of any instance that may have taken one's place.
    async fn read_reports(&mut self) -> Result<BTreeMap<String, Status>, Refusal> {
        let Operator { ports, store, .. } = self.session.operator;
        let mut keys = store.list(ports, STATUS_FOLDER).await?;
        let known = self.rollout.known_instances();
        if self.rollout.ending.is_empty() {
            self.bystanders = keys.iter().filter_map(|key| instance_in(key)).collect();
        }
        let active = BTreeSet::from_iter(self.rollout.active.iter().map(|target| &target.instance));
        let is_wanted = |instance: InstanceId| {
            active.contains(&instance) || !(known.contains(&instance) || self.bystanders.contains(&instance))
        };
        keys.retain(|key| instance_in(key).is_some_and(is_wanted));
        let reading = async { Ok(reports::read_these(ports, store, &keys, &mut Vec::new()).await) };
        let mut reports = self.session.during(reading).await?;
        reports.retain(|(_, status)| !reports::is_stale(status, ports.host.now()));
        Ok(reports.into_iter().collect())
    }

    /// The active ones that no longer run. If EC2 does not say, their time runs out.
    async fn gone(&self) -> BTreeSet<InstanceId> {
        let Operator { ports, store, .. } = self.session.operator;
        let is_slow = |target: &&Target| {
            self.watched
                .get(&target.instance)
                .is_some_and(|watch| watch.began.elapsed() > self.turn)
        };
        let slow = Vec::from_iter(
            self.rollout
                .active
                .iter()
                .filter(is_slow)
                .map(|target| target.instance.clone()),
        );
        if slow.is_empty() {
            return BTreeSet::new();
        }
        let described = ports.ec2.instances(&store.region, &slow).await.unwrap_or_default();
        let stopped = described.into_iter().filter(|instance| instance.state != "running");
        stopped.map(|instance| instance.id).collect()
    }

    pub(super) async fn read_answers(&mut self) -> Result<(), Refusal> {
        self.confirm_terminations().await?;
        let reports = self.read_reports().await?;
        let gone = self.gone().await;
        for target in self.rollout.active.clone() {
            let verdict = if self.rollout.ending.contains(&target.instance) {
                verdicts::of_successor(&self.rollout, &target, &reports)
            } else if gone.contains(&target.instance) {
                Verdict::Gone
            } else {
                verdicts::of_answer(&self.rollout, reports.get(&*target.instance))
            };
            self.act_on(&target, verdict).await?;
        }
        Ok(())
    }

    /// A termination is recorded before it is made. One that was never made goes through every check again.
    async fn confirm_terminations(&mut self) -> Result<(), Refusal> {
        let Operator { ports, store, .. } = self.session.operator;
        for instance in &self.rollout.ending - &self.terminated {
            let scaled = ports.scaling.instance(&store.region, &instance).await?;
            if scaled.is_none_or(|scaled| scaled.is_terminating()) {
                self.terminated.insert(instance);
            } else {
                self.rollout.ending.remove(&instance);
            }
        }
        Ok(())
    }

    async fn act_on(&mut self, target: &Target, verdict: Verdict) -> Result<(), Refusal> {
        let Target { instance, group, .. } = target;
        let failure = match verdict {
            Verdict::Pending(wait) if self.cannot_drain(target, &wait) => {
                return self.end_instance(target).await;
            }
            Verdict::Pending(wait) => match self.keep_watching(target, wait) {
                Some(why) => why,
                None => return Ok(()),
            },
            Verdict::Drained => return self.end_instance(target).await,
            Verdict::Finished { successor, is_a_canary } => {
                if is_a_canary {
                    self.prove(group).await?;
                }
                self.turn = self
                    .watched
                    .get(instance)
                    .map_or(self.turn, |watch| watch.began.elapsed());
                self.rollout.successors.extend(successor);
                self.rollout.finished.insert(instance.clone());
                self.release(instance);
                return Ok(());
            }
            Verdict::Gone => {
                self.leave_out(instance, "it has been stopped or terminated".into());
                return Ok(());
            }
            Verdict::Failed(why) => why,
        };
        // A worker that was broken before says nothing of a config that has passed elsewhere.
        if target.is_worker
            && !target.was_ready
            && self.rollout.proven.contains(group)
            && !self.rollout.ending.contains(instance)
        {
            self.leave_out(instance, failure);
            return Ok(());
        }
        Err(self.halt(format!("{instance} of group {group}: {failure}")).await)
    }

    /// A broken node may never reach the API, and replacing it is the repair. A budget is still waited for.
    fn cannot_drain(&self, target: &Target, wait: &Wait) -> bool {
        let is_to_end =
            matches!(self.rollout.goal, Goal::Replace { .. }) && !self.rollout.ending.contains(&target.instance);
        let has_tried = self
            .watched
            .get(&target.instance)
            .is_some_and(|watch| watch.began.elapsed() > DRAIN_OF_A_BROKEN_NODE);
        is_to_end && !target.was_ready && has_tried && !wait.is_blocked
    }

    /// Gives why it has failed, once its time is up.
    fn keep_watching(&mut self, target: &Target, wait: Wait) -> Option<String> {
        let Wait {
            is_draining,
            is_blocked,
            detail,
        } = wait;
        let operator = self.session.operator;
        let is_ending = self.rollout.ending.contains(&target.instance);
        let now = Instant::now();
        let watch = self.watched.entry(target.instance.clone()).or_insert(Watch {
            began: now,
            is_draining,
            since: now,
            detail: String::new(),
        });
        if watch.is_draining != is_draining {
            (watch.is_draining, watch.since) = (is_draining, now);
        }
        if is_blocked && watch.detail != detail {
            operator.say(format!("{} waits: {detail}", target.instance));
        }
        watch.detail = detail;
        let limit = match (is_ending, is_draining) {
            (true, _) => TIME_FOR_A_NEW_INSTANCE,
            (false, true) => self.options.drain_timeout,
            (false, false) => self.options.timeout + SLACK,
        };
        let waited = text::duration(limit.as_secs());
        (watch.since.elapsed() > limit).then(|| format!("after {waited}, {}", watch.detail))
    }
}
