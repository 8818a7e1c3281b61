//! The handle with which a scenario drives one instance and watches its agent.

use crate::machine::{Agent, Machine};
use crate::world::ports::SimPorts;
use crate::world::words_of;
use crate::{State, World, secs};
use agent_core::Handle;
use agent_core::admin::reset::Reset;
use agent_core::admin::{Refusal, apply};
use agent_engine::pause;
use agent_model::finding::Code;
use agent_model::status::{FindingStatus, Pause, Status};
use agent_ports::{PortResult, Ports, paths};
use std::time::Duration;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

pub struct Instance {
    pub id: String,
    world: World,
    handle: Handle,
    agent: Option<JoinHandle<()>>,
}

impl Instance {
    pub(crate) fn start(world: &World, id: String) -> Self {
        let mut instance = Self {
            id,
            world: world.clone(),
            handle: Handle::default(),
            agent: None,
        };
        instance.restart_agent();
        instance
    }

    pub fn ports(&self) -> Ports {
        SimPorts {
            world: self.world.clone(),
            instance: self.id.clone(),
        }
        .into_ports()
    }

    pub fn machine<T>(&self, change: impl FnOnce(&mut Machine) -> T) -> T {
        change(self.world.lock().machine(&self.id))
    }

    pub fn address(&self) -> String {
        self.world.cloud(|cloud| cloud.instances[&self.id].ipv4.to_string())
    }

    /// As `kill -9` would.
    pub fn kill_agent(&mut self) {
        self.agent.take().iter().for_each(JoinHandle::abort);
    }

    pub fn restart_agent(&mut self) {
        self.kill_agent();
        let agent = agent_core::Agent::new(self.ports(), paths::BOOT_CONFIG, self.world.lock().random.u64(..));
        self.handle = agent.handle();
        self.machine(|machine| {
            machine.agent = Agent {
                handle: agent.handle(),
                ..Agent::default()
            }
        });
        self.agent = Some(tokio::task::spawn_local(agent.run()));
    }

    pub fn reboot(&mut self) {
        self.machine(|machine| machine.is_off = false);
        self.machine(Machine::boot);
        self.restart_agent();
    }

    /// A reboot after which what was not synced may be empty or gone.
    pub fn cut_power(&mut self) {
        self.world.with(|state| {
            state
                .machines
                .get_mut(&self.id)
                .unwrap()
                .lose_unsynced(&mut state.random)
        });
        self.reboot();
    }

    /// Whether an injected crash has ended the agent.
    pub fn has_crashed(&self) -> bool {
        self.machine(|machine| machine.agent.has_crashed)
    }

    /// `agent pause`.
    pub async fn pause(&self, length: Option<Duration>) -> PortResult<Pause> {
        pause::begin(&self.ports(), &self.handle.board, length).await
    }

    /// `agent resume`.
    pub async fn resume(&self) -> PortResult<bool> {
        pause::end(&self.ports(), &self.handle.board).await
    }

    /// The start of `agent apply`. Returns whether a config was pending.
    pub async fn apply(&self) -> Result<bool, Refusal> {
        self.apply_within(apply::USUAL_TIMEOUT).await
    }

    pub async fn apply_within(&self, timeout: Duration) -> Result<bool, Refusal> {
        let Some(pending) = apply::pending(&self.ports(), paths::BOOT_CONFIG).await? else {
            return Ok(false);
        };
        pending.request(&self.ports(), &self.handle, timeout).map(|()| true)
    }

    /// The start of `agent leave`.
    pub async fn leave(&self) -> PortResult<()> {
        self.handle.leave(&self.ports(), "an operator asks").await
    }

    /// What the unit `bootstrap-agent-leave` does when the machine shuts down. Returns whether the node leaves.
    pub async fn shut_down(&self, target: &'static str) -> bool {
        self.machine(|machine| machine.shutdown_job = Some(target));
        self.handle.leave_if_powering_off(&self.ports()).await.unwrap()
    }

    /// Installs another build of the agent, and restarts it as the package does.
    pub fn upgrade_agent(&mut self) {
        self.machine(|machine| machine.agent_build += "+");
        self.restart_agent();
    }

    /// Has Auto Scaling move it, under a hook if there is one.
    pub fn scale(&self, target: &'static str, hook: Option<&'static str>) {
        self.world.cloud(|cloud| cloud.scale(&self.id, target, hook));
    }

    pub fn scaling_state(&self) -> &'static str {
        self.world
            .cloud(|cloud| cloud.scaling_state(&self.id))
            .unwrap_or_default()
    }

    /// Waits until Auto Scaling has it in this state.
    pub async fn reaches(&self, state: &str, limit: Duration) {
        self.until(limit, state, |_| self.scaling_state() == state).await;
    }

    pub fn give_instance_store(&self, disks: usize) {
        let id = |number| {
            format!("vol-local{number}{}", &self.id[self.id.len() - 4..])
                .parse()
                .unwrap()
        };
        self.machine(|machine| machine.instance_store = (0..disks).map(id).collect());
    }

    /// `agent reset --yes`. Returns its steps.
    pub async fn reset(&mut self) -> Result<Vec<String>, Refusal> {
        self.kill_agent();
        self.machine(|machine| machine.agent = Agent::default());
        let reset = Reset::plan(&self.ports()).await?;
        reset.run(&self.ports()).await.map(|()| reset.steps())
    }

    pub fn is_ready(&self) -> bool {
        self.handle.board.is_ready()
    }

    /// It keeps its volumes and its address. `reboot` starts it again.
    pub fn power_off(&mut self) {
        self.kill_agent();
        self.world.with(|state| {
            state.pod_hosts.remove(&self.id);
            let machine = state.machine(&self.id);
            machine.pods.clear();
            (machine.is_off, machine.was_off) = (true, true);
            state
                .cluster
                .nodes
                .entry(self.id.clone())
                .and_modify(|node| node.ready = false);
        });
    }

    pub fn terminate(mut self) {
        self.power_off();
        self.world.cloud(|cloud| cloud.terminate(&self.id));
    }

    pub fn status(&self) -> Status {
        self.handle.board.status(self.world.lock().now())
    }

    /// Waits until `test` accepts the status, and fails if that takes longer than `limit`.
    pub async fn until(&self, limit: Duration, what: &str, mut test: impl FnMut(&Status) -> bool) -> Status {
        let started = Instant::now();
        loop {
            let status = self.status();
            if test(&status) {
                return status;
            }
            assert!(
                started.elapsed() < limit,
                "{} saw no {what} within {limit:?}:\n{}",
                self.id,
                agent_core::report::view::status(&status)
            );
            sleep(Duration::from_millis(250)).await;
        }
    }

    /// Waits until the node is ready and has no finding.
    pub async fn converges(&self) -> Status {
        let status = self
            .until(secs(1200), "convergence", |status| {
                status.ready && status.findings.is_empty()
            })
            .await;
        self.world.with(State::note_cleared);
        sleep(secs(1)).await;
        status
    }

    /// Asserts that this becomes the first finding within a minute, with no other before it,
    /// and that each of `evidence` is somewhere in it.
    pub async fn names(&self, code: Code, evidence: &[&str]) -> FindingStatus {
        let finding = self
            .until(secs(60), "finding", |status| !status.findings.is_empty())
            .await
            .findings
            .remove(0);
        self.world.expect(&finding, code, evidence);
        finding
    }

    /// The same where other findings may come first, or the cause arises late in a boot.
    pub async fn comes_to_name(&self, code: Code, evidence: &[&str]) {
        let is_it =
            |it: &FindingStatus| it.code == code.id() && evidence.iter().all(|words| words_of(it).contains(words));
        self.until(secs(180), code.id(), |status| status.findings.iter().any(is_it))
            .await;
        self.world.lock().raised.insert(code);
    }
}
