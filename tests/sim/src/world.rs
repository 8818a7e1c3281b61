//! The whole simulated world, and the handles with which a scenario drives it.

use crate::cloud::{Cloud, OPERATOR, REGION};
use crate::cluster::Cluster;
use crate::etcd::Etcd;
use crate::machine::{Machine, Platter};
use crate::ports::SimPorts;
use crate::{Resolver, example, secs};
use agent_core::admin::init::{Imported, init};
use agent_core::engine::{Board, Engine};
use agent_core::fault::Step;
use agent_core::finding::Code;
use agent_core::names::VolumeId;
use agent_core::paths;
use agent_core::phases::marks;
use agent_core::pki::ServiceAccountKey;
use agent_core::ports::Ports;
use agent_core::status::{FindingStatus, Status};
use agent_core::store::{SERVICE_ACCOUNT_KEY, Store};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};
use tokio::task::{JoinHandle, LocalSet};
use tokio::time::{Instant, sleep};

pub struct State {
    pub cloud: Cloud,
    pub cluster: Cluster,
    pub resolver: Resolver,
    pub etcd: Etcd,
    /// The API servers are the agents' own, and not simply there.
    is_managed: bool,
    pub(crate) machines: BTreeMap<String, Machine>,
    /// The instances that have had a static pod.
    pod_hosts: BTreeSet<String>,
    platters: BTreeMap<VolumeId, Platter>,
    harm: Vec<String>,
    /// Findings that a scenario saw raised, and those that it then saw go.
    pub raised: BTreeSet<Code>,
    pub cleared: BTreeSet<Code>,
    started: Instant,
    /// How far the wall clock has been stepped forward.
    pub clock_step: Duration,
    pub(crate) random: fastrand::Rng,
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

    pub(crate) fn harm_if(&mut self, harms: bool, what: impl FnOnce() -> String) {
        self.harm.extend(harms.then(what));
    }

    /// Whether the kernel shows a volume that is or was the member's lock.
    pub(crate) fn holds_lock(&mut self, instance: &str, member: char) -> bool {
        let label = marks::label(example::CLUSTER, "main", &member.to_string());
        let (tagged, disks) = (self.cloud.volume_of("main", member), &self.machines[instance].disks);
        let was_lock =
            |id| self.platters.get(id).and_then(|it| it.probe.signature.as_ref()?.label.as_ref()) == Some(&label);
        disks.contains_key(&tagged) || disks.keys().any(was_lock)
    }

    pub(crate) fn instance_at(&self, address: &str) -> Option<&str> {
        let address: std::net::Ipv4Addr = address.parse().ok()?;
        self.pod_hosts.iter().map(String::as_str).find(|id| self.cloud.instances[*id].ipv4 == address)
    }

    /// Whether an instance finds an API server at an endpoint, or else the step that fails.
    pub(crate) fn finds_api(&mut self, instance: &str, endpoint: &str) -> Result<(), Step> {
        let host = endpoint.split(['/', ':']).nth(3).unwrap();
        let servers: Vec<String> = match host {
            _ if !self.is_managed => return Ok(()),
            "127.0.0.1" => vec![instance.into()],
            _ if !host.ends_with(example::CLUSTER) => self.pod_hosts.iter().cloned().collect(),
            _ => {
                let records = self.resolver.query(&mut self.cloud.route53, None, host, "A").records;
                let is_early = records.is_empty() && self.cloud.route53.first_zone().served(host, "A").is_none();
                self.harm_if(is_early, || format!("{instance} looked up {host} before Route 53 served it"));
                records.first().ok_or(Step::Dns)?;
                records.iter().filter_map(|record| self.instance_at(&record.value).map(String::from)).collect()
            }
        };
        servers.iter().any(|server| self.serves_api(server)).then_some(()).ok_or(Step::Tcp)
    }

    /// Lets an instance's kernel catch up with the clock, and now and then kubelets and their pods.
    pub(crate) fn advance(&mut self, instance: &str) {
        let attached = self.cloud.ec2.plugged(instance);
        self.machine(instance).plug(&attached);
        if self.advance_kubelet(instance) {
            self.pod_hosts.clone().iter().for_each(|host| _ = self.advance_kubelet(host));
        }
    }

    fn advance_kubelet(&mut self, instance: &str) -> bool {
        let (now, is_managed, machine) = (self.now(), self.is_managed, self.machine(instance));
        if is_managed && machine.advanced.is_some_and(|at| at.elapsed() < Duration::from_millis(400)) {
            return false;
        }
        machine.advanced = Some(Instant::now());
        let finds_api = !is_managed || machine.kubelet_server().is_some_and(|it| self.finds_api(instance, &it).is_ok());
        self.machines.get_mut(instance).unwrap().advance_kubelet(instance, &mut self.cluster, finds_api, now);
        if is_managed {
            self.advance_pods(instance);
            if !self.machine(instance).pods.is_empty() {
                self.pod_hosts.insert(instance.into());
            }
        }
        true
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
            etcd: Etcd::default(),
            is_managed: false,
            machines: [(OPERATOR.into(), Machine::default())].into(),
            pod_hosts: BTreeSet::new(),
            platters: BTreeMap::new(),
            harm: Vec::new(),
            raised: BTreeSet::new(),
            cleared: BTreeSet::new(),
            started: Instant::now(),
            clock_step: Duration::ZERO,
            random: fastrand::Rng::with_seed(seed),
        })));
        let _trace = TraceOnFailure(seed, world.clone());
        let harm = async {
            while world.lock().harm.is_empty() {
                sleep(Duration::from_millis(100)).await;
            }
        };
        let result = tokio::select! {
            biased;
            () = harm => None,
            result = scenario(world.clone()) => Some(result),
        };
        let harm = world.lock().harm.join("\n");
        assert!(harm.is_empty(), "{harm}");
        result.unwrap()
    })
}

struct TraceOnFailure(u64, World);

impl Drop for TraceOnFailure {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let state = self.1.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
            eprintln!("seed {} failed. It ended like this:\n{}", self.0, state.cloud.faults.trace(40));
        }
    }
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

    /// Someone with a laptop and every permission.
    pub fn operator(&self) -> (Ports, Store) {
        (
            SimPorts { world: self.clone(), instance: OPERATOR.into() }.into_ports(),
            Store::new(example::STORE.parse().unwrap(), REGION),
        )
    }

    /// There is no cluster, and nothing in the bucket.
    pub fn empty_store(&self, config: &str) {
        self.with(|state| (state.is_managed, state.cluster.token) = (true, "none".into()));
        self.cloud(|cloud| cloud.empty_store(config));
    }

    /// `agent cluster init`.
    pub async fn init(&self, config: &str) -> agent_core::admin::Done {
        // Making an RSA key takes longer than most scenarios do.
        static SIGNER: LazyLock<ServiceAccountKey> = LazyLock::new(|| ServiceAccountKey::generate().unwrap());
        let ((ports, store), checked) = (self.operator(), agent_core::config::load("cluster.toml", config.as_bytes()));
        let imported = Imported::default().with(SERVICE_ACCOUNT_KEY, SIGNER.private.clone());
        init(&ports, &store, &checked.unwrap().config, config.as_bytes(), &imported).await
    }

    /// From here on, the agents run the control plane.
    pub async fn manage(&self, config: &str) {
        self.empty_store(config);
        self.init(config).await.unwrap();
    }

    /// Boots an instance. Its agent starts when the scenario next awaits, so the image can still be spoiled.
    pub fn launch(&self, group: &str, zone: char) -> Instance {
        let id = self.with(|state| {
            let number = state.machines.len() as u16 - 1;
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
        let text = words_of(finding);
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

fn words_of(finding: &FindingStatus) -> String {
    let facts: String = finding.evidence.iter().map(|it| format!("{}: {}\n", it.name, it.value)).collect();
    format!("{}\n{facts}{}", finding.summary, finding.fix)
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

    /// It keeps its volumes and its address. `reboot` starts it again.
    pub fn power_off(&mut self) {
        self.kill_agent();
        self.world.with(|state| {
            state.pod_hosts.remove(&self.id);
            state.machine(&self.id).pods.clear();
            state.cluster.nodes.entry(self.id.clone()).and_modify(|node| node.ready = false);
        });
    }

    pub fn terminate(mut self) {
        self.power_off();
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
            assert!(
                started.elapsed() < limit,
                "{} saw no {what} within {limit:?}:\n{}",
                self.id,
                agent_core::view::status(&status)
            );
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

    /// The same where other findings may come first, or the cause arises late in a boot.
    pub async fn comes_to_name(&self, code: Code, evidence: &[&str]) {
        let is_it =
            |it: &FindingStatus| it.code == code.id() && evidence.iter().all(|words| words_of(it).contains(words));
        self.until(secs(180), code.id(), |status| status.findings.iter().any(is_it)).await;
        self.world.lock().raised.insert(code);
    }
}
