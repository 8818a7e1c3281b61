//! Giving a rollout's orders, to its end or its halt. Each step is recorded before the order that it leads to.

mod answers;

use super::targets::Survey;
use super::turns::{self, Limits, Share};
use super::{Options, Summary, preconditions};
use crate::admin::{Refusal, gates, stored_config};
use crate::operations::session::Session;
use crate::operations::{Operator, some_of};
use agent_clients::etcd::Roster;
use agent_clients::rollout::progress::{Goal, Rollout, Target};
use agent_clients::rollout::{Gate, GateState, Instruction, Order};
use agent_model::text;
use agent_ports::names::{GroupName, InstanceId};
use answers::Watch;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;
use tokio::time::Instant;

const BETWEEN_LOOKS: Duration = Duration::from_secs(3);
/// For a member that has just restarted to be back in the quorum, or for AWS to answer again.
const PATIENCE: Duration = Duration::from_secs(300);
const USUAL_SHARE: Share = Share::Percent(25);
const SHARE_WITH_DRAINS: Share = Share::Percent(10);

struct Driver<'a, 'b> {
    session: &'a mut Session<'b>,
    options: &'a Options,
    /// The session has a copy, as of the last step.
    rollout: Rollout,
    /// As of the last order.
    ordered: Option<Rollout>,
    drained_groups: BTreeSet<GroupName>,
    watched: BTreeMap<InstanceId, Watch>,
    /// The instances that had reported when the rollout began, and so take nobody's place.
    bystanders: BTreeSet<InstanceId>,
    /// Among those that are recorded as ending, the ones that Auto Scaling is known to be ending.
    terminated: BTreeSet<InstanceId>,
    quorum_at_risk_since: Option<Instant>,
    /// How long a node's turn has taken, at the last.
    turn: Duration,
}

/// Drives a rollout to its end, or until it halts.
pub async fn drive(
    session: &mut Session<'_>,
    rollout: Rollout,
    options: &Options,
    drained_groups: BTreeSet<GroupName>,
) -> Result<Summary, Refusal> {
    let mut driver = Driver {
        turn: Duration::from_secs(if matches!(rollout.goal, Goal::Replace { .. }) {
            240
        } else {
            90
        }),
        session,
        options,
        rollout,
        drained_groups,
        ordered: None,
        watched: BTreeMap::new(),
        bystanders: BTreeSet::new(),
        terminated: BTreeSet::new(),
        quorum_at_risk_since: None,
    };
    let mut failing_since = None;
    loop {
        match driver.step().await {
            Ok(Some(summary)) => return Ok(summary),
            Ok(None) => failing_since = None,
            Err(refusal)
                if refusal.is_passing() && failing_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE => {}
            Err(refusal) => return Err(refusal),
        }
        driver.session.pause(BETWEEN_LOOKS).await?;
    }
}

/// Whatever replaces a failed canary then takes the config that passed last.
pub async fn close_tried_gates(operator: Operator<'_>, rollout: &Rollout) -> Result<(), Refusal> {
    for target in rollout
        .active
        .iter()
        .filter(|target| rollout.ending.contains(&target.instance))
    {
        move_gate_unless_open(operator, &target.group, GateState::Closed).await?;
    }
    Ok(())
}

async fn move_gate_unless_open(
    Operator { ports, store, .. }: Operator<'_>,
    group: &GroupName,
    state: GateState,
) -> Result<(), Refusal> {
    loop {
        let gate = Gate::read(ports, store, group).await?;
        let has_its_canary = state == GateState::CanaryWanted && matches!(gate.record.state, GateState::Canary { .. });
        if gate.record.state == GateState::Open || has_its_canary || gate.move_to(ports, store, state.clone()).await? {
            return Ok(());
        }
    }
}

impl Driver<'_, '_> {
    /// `Some` at the end. After a failure it can be taken again.
    async fn step(&mut self) -> Result<Option<Summary>, Refusal> {
        if self.rollout.waiting.is_empty() && self.rollout.active.is_empty() {
            // Also at the end, for those that have come meanwhile with the earlier config.
            let survey = self.session.during(Survey::take(self.session.operator)).await?;
            survey.enlist(&mut self.rollout)?;
            if self.rollout.waiting.is_empty() {
                return self.finish(&survey).await.map(Some);
            }
        }
        // Before any turn, so that nodes begin to look more often while the first checks are made.
        self.record_and_order().await?;
        let before = self.rollout.finished.len();
        self.read_answers().await?;
        let has_begun_any = self.begin_turns().await?;
        if has_begun_any || self.rollout.finished.len() != before {
            self.record_and_order().await?;
            self.tell_progress();
        }
        Ok(None)
    }

    async fn record(&mut self) -> Result<(), Refusal> {
        self.session.progress.rollout = Some(self.rollout.clone());
        self.session.save().await
    }

    async fn record_and_order(&mut self) -> Result<(), Refusal> {
        let Operator { ports, store, .. } = self.session.operator;
        if self.ordered.as_ref() == Some(&self.rollout) {
            return Ok(());
        }
        self.record().await?;
        let instruction = match &self.rollout.goal {
            Goal::InPlace { config_sha256 } => Instruction::Take {
                config_sha256: config_sha256.clone(),
                timeout_seconds: self.options.timeout.as_secs(),
            },
            Goal::Replace { .. } => Instruction::Drain,
            Goal::Keys(generations) => Instruction::FetchKeys(*generations),
        };
        let edit = |order: &mut Order| {
            order.id = self.rollout.id.clone();
            order.instruction = Some(instruction.clone());
            order.nodes = self
                .rollout
                .active
                .iter()
                .map(|target| target.instance.clone())
                .collect();
        };
        Order::change(ports, store, edit).await?;
        self.ordered = Some(self.rollout.clone());
        Ok(())
    }

    fn limits(&self) -> Limits {
        let limit = |(group, size): (&GroupName, &usize)| {
            let usual = if self.drained_groups.contains(group) {
                SHARE_WITH_DRAINS
            } else {
                USUAL_SHARE
            };
            (group.clone(), self.options.max_unavailable.unwrap_or(usual).of(*size))
        };
        self.rollout.group_sizes.iter().map(limit).collect()
    }

    async fn begin_turns(&mut self) -> Result<bool, Refusal> {
        let chosen = turns::next(&self.rollout, &self.limits());
        for target in &chosen {
            if !self.may_go_down(target).await? {
                return Ok(false);
            }
        }
        let instances = BTreeSet::from_iter(chosen.iter().map(|target| &target.instance));
        self.rollout
            .waiting
            .retain(|target| !instances.contains(&target.instance));
        self.rollout.active.extend(chosen.iter().cloned());
        Ok(!chosen.is_empty())
    }

    /// It halts the rollout if the answer has been no for too long.
    async fn may_go_down(&mut self, target: &Target) -> Result<bool, Refusal> {
        let operator = self.session.operator;
        // Where the user runs etcd, the agent cannot ask it.
        let agent_runs_etcd =
            async || Ok::<_, Refusal>(!operator.store.list(operator.ports, Roster::FOLDER).await?.is_empty());
        if target.is_worker || target.member.is_none() || !agent_runs_etcd().await? {
            return Ok(true);
        }
        let risk = match self
            .session
            .during(preconditions::risk_to_quorum(operator, target))
            .await
        {
            Ok(None) => {
                self.quorum_at_risk_since = None;
                return Ok(true);
            }
            Ok(Some(risk)) => risk,
            Err(unanswered) => unanswered.for_a_person(),
        };
        if self.quorum_at_risk_since.is_none() {
            operator.say(format!("{} waits: {risk}", target.instance));
        }
        if self.quorum_at_risk_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
            return Err(self
                .halt(format!(
                    "etcd's quorum would be at risk without {}: {risk}",
                    target.instance
                ))
                .await);
        }
        Ok(false)
    }

    async fn end_instance(&mut self, target: &Target) -> Result<(), Refusal> {
        let operator = self.session.operator;
        let (ports, region, instance) = (operator.ports, &operator.store.region, &target.instance);
        let Some(scaled) = ports.scaling.instance(region, instance).await? else {
            return Err(self
                .halt(format!(
                    "{instance}, which is in no Auto Scaling group, so nothing would replace it"
                ))
                .await);
        };
        // The drain may have taken long.
        if !self.may_go_down(target).await? {
            return Ok(());
        }
        self.watched.remove(&target.instance);
        self.rollout.ending.insert(target.instance.clone());
        self.record().await?;
        let config = stored_config(operator.ports, operator.store).await?;
        let volunteering = gates::groups_that_volunteer(operator.ports, operator.store, &config).await?;
        let for_one = if volunteering.contains(&target.group) {
            GateState::CanaryWanted
        } else {
            GateState::Ajar
        };
        move_gate_unless_open(operator, &target.group, for_one).await?;
        if !scaled.is_terminating() {
            ports.scaling.terminate(region, instance).await?;
        }
        self.terminated.insert(instance.clone());
        Ok(())
    }

    async fn prove(&mut self, group: &GroupName) -> Result<(), Refusal> {
        if !self.rollout.proven.contains(group) && self.rollout.goal.config_sha256().is_some() {
            // It fails if something else has been published meanwhile.
            self.record().await?;
            move_gate_unless_open(self.session.operator, group, GateState::Open).await?;
        }
        self.rollout.proven.insert(group.clone());
        Ok(())
    }

    fn release(&mut self, instance: &InstanceId) {
        self.rollout.active.retain(|target| target.instance != *instance);
        self.rollout.ending.remove(instance);
        self.watched.remove(instance);
    }

    fn leave_out(&mut self, instance: &InstanceId, why: String) {
        self.rollout.left_out.insert(instance.clone(), why);
        self.release(instance);
    }

    /// Gives the command's error.
    async fn halt(&mut self, why: String) -> Refusal {
        let operator = self.session.operator;
        let halting = async {
            self.record().await?;
            close_tried_gates(operator, &self.rollout).await?;
            Order::withdraw(operator.ports, operator.store).await?;
            self.rollout.halted = Some(why.clone());
            self.record().await
        };
        match halting.await {
            Ok(()) => format!("halted at {why}").into(),
            Err(refusal) => refusal,
        }
    }

    /// A group with no ready node has had no canary, so its next new instance is that.
    async fn finish(&mut self, survey: &Survey) -> Result<Summary, Refusal> {
        let operator @ Operator { ports, store, .. } = self.session.operator;
        self.record().await?;
        if let Goal::Keys(generations) = self.rollout.goal {
            Order::change(ports, store, |order| order.settled_keys.raise_to(generations)).await?;
        } else {
            let volunteering = gates::groups_that_volunteer(ports, store, &survey.config).await?;
            for group in survey.config.groups.keys().filter(|group| self.rollout.covers(group)) {
                if volunteering.contains(group) {
                    move_gate_unless_open(operator, group, GateState::CanaryWanted).await?;
                } else if !survey.has_a_ready_node(group) {
                    move_gate_unless_open(operator, group, GateState::Open).await?;
                }
            }
        }
        Order::withdraw(ports, store).await?;
        self.session.progress.rollout = None;
        Ok(Summary {
            finished: self.rollout.finished.len(),
            left_out: self.rollout.left_out.clone(),
        })
    }

    fn tell_progress(&self) {
        let Rollout {
            waiting,
            active,
            finished,
            ..
        } = &self.rollout;
        let all = waiting.len() + active.len() + finished.len();
        let mut line = format!("{} of {all} nodes are done", finished.len());
        if !active.is_empty() {
            let seconds = self.turn.as_secs() * turns::rounds_left(&self.rollout, &self.limits()) as u64;
            let names = some_of(active.iter().map(|target| &target.instance));
            line += &format!(", about {} left; now: {names}", text::duration(seconds));
        }
        self.session.operator.say(line);
    }
}
