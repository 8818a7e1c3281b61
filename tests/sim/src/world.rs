//! The whole simulated world, and the handles with which a scenario drives it.

use crate::cloud::Cloud;
use crate::cluster::{Cluster, Resolver};
use crate::machine::{Machine, Platter};
use crate::ports::SimPorts;
use crate::{example, secs};
use agent_core::engine::{Board, Engine};
use agent_core::finding::Code;
use agent_core::names::VolumeId;
use agent_core::paths;
use agent_core::ports::Ports;
use agent_core::status::{FindingStatus, Status};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};
use tokio::task::{JoinHandle, LocalSet};
use tokio::time::{Instant, sleep};

pub struct State {
    pub cloud: Cloud,
    pub cluster: Cluster,
    pub resolver: Resolver,
    machines: BTreeMap<String, Machine>,
    platters: BTreeMap<VolumeId, Platter>,
    harm: Vec<String>,
    /// Findings that a scenario saw raised, and those that it then saw go.
    pub raised: BTreeSet<Code>,
    pub cleared: BTreeSet<Code>,
    started: Instant,
    /// How far the wall clock has been stepped forward.
    pub clock_step: Duration,
    random: fastrand::Rng,
}

impl State {
    pub fn machine(&mut self, instance: &str) -> &mut Machine {
        self.machines.get_mut(instance).unwrap()
    }

    pub fn platter(&mut self, volume: &VolumeId) -> &mut Platter {
        self.platters.entry(volume.clone()).or_default()
    }

    pub fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + secs(1_800_000_000) + self.started.elapsed() + self.clock_step
    }

    pub fn note_cleared(&mut self) {
        self.cleared.append(&mut self.raised);
    }

    pub(crate) fn harm_if(&mut self, harms: bool, what: String) {
        self.harm.extend(harms.then_some(what));
    }

    /// Lets an instance's kernel and kubelet catch up with the clock.
    pub(crate) fn advance(&mut self, instance: &str) {
        let (attached, now) = (self.cloud.ec2.plugged(instance), self.now());
        if let Some(machine) = self.machines.get_mut(instance) {
            machine.plug(&attached);
            machine.advance_kubelet(instance, &mut self.cluster, now);
        }
    }
}

#[derive(Clone)]
pub struct World(Arc<Mutex<State>>);

/// Runs a scenario on the example cluster, in simulated time. It fails if the agent did harm at any point.
pub fn simulate<T>(seed: u64, scenario: impl AsyncFnOnce(World) -> T) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    LocalSet::new().block_on(&runtime, async {
        let ca = crate::certificate("kubernetes", SystemTime::UNIX_EPOCH + secs(4_000_000_000));
        let world = World(Arc::new(Mutex::new(State {
            cloud: Cloud::with_example(seed, &ca),
            cluster: Cluster::default(),
            resolver: Resolver::default(),
            machines: BTreeMap::new(),
            platters: BTreeMap::new(),
            harm: Vec::new(),
            raised: BTreeSet::new(),
            cleared: BTreeSet::new(),
            started: Instant::now(),
            clock_step: Duration::ZERO,
            random: fastrand::Rng::with_seed(seed),
        })));
        let result = scenario(world.clone()).await;
        assert_eq!(world.lock().harm, Vec::<String>::new(), "seed {seed}");
        result
    })
}

impl World {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn with<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        change(&mut self.lock())
    }

    pub fn cloud<T>(&self, change: impl FnOnce(&mut Cloud) -> T) -> T {
        change(&mut self.lock().cloud)
    }

    /// Boots an instance. Its agent starts when the scenario next awaits, so the image can still be spoiled.
    pub fn launch(&self, group: &str, zone: char) -> Instance {
        let id = self.with(|state| {
            let number = state.machines.len() as u16;
            let id = state.cloud.launch(number, zone, Some(example::user_data(group).into())).id.clone();
            state.machines.insert(id.clone(), Machine::default());
            id
        });
        let mut instance = Instance { id, world: self.clone(), board: Board::default(), agent: None };
        instance.restart_agent();
        instance
    }

    /// Asserts that a finding has this code, and that each of `evidence` is somewhere in it.
    pub fn expect(&self, finding: &FindingStatus, code: Code, evidence: &[&str]) {
        assert_eq!(finding.code, code.id(), "{finding:#?}");
        let facts: String = finding.evidence.iter().map(|it| format!("{}: {}\n", it.name, it.value)).collect();
        let text = format!("{}\n{facts}{}", finding.summary, finding.fix);
        evidence.iter().for_each(|words| assert!(text.contains(words), "no {words:?} in:\n{text}"));
        self.lock().raised.insert(code);
    }

    pub fn member(&self, zone: char) -> Instance {
        self.launch("control-plane", zone)
    }

    pub fn worker(&self) -> Instance {
        self.launch("nodes", 'a')
    }
}

pub struct Instance {
    pub id: String,
    world: World,
    board: Board,
    agent: Option<JoinHandle<()>>,
}

impl Instance {
    pub fn ports(&self) -> Ports {
        SimPorts { world: self.world.clone(), instance: self.id.clone() }.into_ports()
    }

    pub fn machine<T>(&self, change: impl FnOnce(&mut Machine) -> T) -> T {
        change(self.world.lock().machine(&self.id))
    }

    pub fn address(&self) -> String {
        self.world.cloud(|cloud| cloud.instances[&self.id].ipv4.to_string())
    }

    pub fn board(&self) -> Board {
        self.board.clone()
    }

    /// As `kill -9` would.
    pub fn kill_agent(&mut self) {
        self.agent.take().iter().for_each(JoinHandle::abort);
    }

    pub fn restart_agent(&mut self) {
        self.kill_agent();
        let engine = Engine::new(self.ports(), paths::BOOT_CONFIG, self.world.lock().random.u64(..));
        self.board = engine.board();
        self.agent = Some(tokio::task::spawn_local(engine.run()));
    }

    pub fn reboot(&mut self) {
        self.machine(Machine::boot);
        self.restart_agent();
    }

    pub fn terminate(mut self) {
        self.kill_agent();
        self.world.cloud(|cloud| cloud.terminate(&self.id));
    }

    pub fn status(&self) -> Status {
        self.board.status(self.world.lock().now())
    }

    /// Waits until `test` accepts the status, and fails if that takes longer than `limit`.
    pub async fn until(&self, limit: Duration, what: &str, mut test: impl FnMut(&Status) -> bool) -> Status {
        let started = Instant::now();
        loop {
            let status = self.status();
            if test(&status) {
                return status;
            }
            assert!(started.elapsed() < limit, "{} saw no {what} within {limit:?}: {status:#?}", self.id);
            sleep(Duration::from_millis(250)).await;
        }
    }

    /// Waits until the node is ready and has no finding.
    pub async fn converges(&self) -> Status {
        let status = self.until(secs(1200), "convergence", |status| status.ready && status.findings.is_empty()).await;
        self.world.with(State::note_cleared);
        sleep(secs(1)).await;
        status
    }

    /// Asserts that this becomes the first finding within a minute, with no other before it,
    /// and that each of `evidence` is somewhere in it.
    pub async fn names(&self, code: Code, evidence: &[&str]) -> FindingStatus {
        let finding = self.until(secs(60), "finding", |status| !status.findings.is_empty()).await.findings.remove(0);
        self.world.expect(&finding, code, evidence);
        finding
    }
}
