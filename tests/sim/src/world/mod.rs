//! The simulated world, as a scenario drives it.

mod eks;
pub(crate) mod instance;
mod kops;
pub(crate) mod laptop;
mod ports;
pub(crate) mod scaled;

use crate::cloud::{Cloud, OPERATOR, REGION};
use crate::machine::Machine;
use crate::world::ports::SimPorts;
use crate::{Instance, State, example};
use agent_clients::store::Store;
use agent_core::admin::init::{Imported, init};
use agent_model::finding::Code;
use agent_model::pki::ServiceAccountKey;
use agent_model::status::FindingStatus;
use agent_model::store_layout::SERVICE_ACCOUNT_KEY;
use agent_ports::Ports;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use tokio::task::LocalSet;

#[derive(Clone)]
pub struct World(Arc<Mutex<State>>);

/// Runs a scenario on the example cluster, in simulated time. It fails as soon as the agent breaks a rule.
pub fn simulate<T>(seed: u64, scenario: impl AsyncFnOnce(World) -> T) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    LocalSet::new().block_on(&runtime, async {
        let world = World(Arc::new(Mutex::new(State::new(seed))));
        let _trace = TraceOnFailure(seed, world.clone());
        let whistle = world.lock().referee.whistle.clone();
        let result = tokio::select! {
            biased;
            () = whistle.notified() => None,
            result = scenario(world.clone()) => Some(result),
        };
        let breaches = world.lock().referee.breaches.join("\n");
        assert!(breaches.is_empty(), "{breaches}");
        result.unwrap()
    })
}

struct TraceOnFailure(u64, World);

impl Drop for TraceOnFailure {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let lines = std::env::var("TRACE_LINES")
                .ok()
                .and_then(|it| it.parse().ok())
                .unwrap_or(40);
            let state = self.1.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
            eprintln!(
                "seed {} failed. It ended like this:\n{}",
                self.0,
                state.cloud.faults.trace(lines)
            );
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
            SimPorts {
                world: self.clone(),
                instance: OPERATOR.into(),
            }
            .into_ports(),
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
        let ((ports, store), checked) = (
            self.operator(),
            agent_frontends::native::load("cluster.toml", config.as_bytes()),
        );
        let imported = Imported::default().with(SERVICE_ACCOUNT_KEY, SIGNER.private.clone());
        init(&ports, &store, &checked.unwrap().config, config.as_bytes(), &imported).await
    }

    /// From here on, the agents run the control plane.
    pub async fn manage(&self, config: &str) {
        self.empty_store(config);
        self.init(config).await.unwrap();
        self.lock().was_born_protected = true;
    }

    /// The same, with a store as the first release made it.
    pub async fn manage_unprotected(&self, config: &str) {
        self.empty_store(config);
        self.init(config).await.unwrap();
        let is_new = |key: &str| key.contains("/protections/") || key.ends_with("/encryption.json");
        self.cloud(|cloud| cloud.objects.retain(|key, _| !is_new(key)));
    }

    /// Boots an instance. Its agent starts when the scenario next awaits, so the image can still be spoiled.
    pub fn launch(&self, group: &str, zone: char) -> Instance {
        self.launch_with(group, zone, example::user_data(group))
    }

    /// `role` is the group whose policy it gets.
    pub fn launch_with(&self, role: &str, zone: char, user_data: String) -> Instance {
        let id = self.with(|state| {
            let number = state.machines.len() as u16 - 1;
            let instance = state.cloud.launch(number, zone, Some(user_data.into()));
            instance.group = role.into();
            let id = instance.id.clone();
            state.machines.insert(id.clone(), Machine::default());
            state.machine(&id).uuid = format!("ec2-{id}\n");
            id
        });
        Instance::start(self, id)
    }

    /// Boots an instance from an image of another one's root disk.
    pub fn clone_of(&self, original: &Instance, zone: char) -> Instance {
        let group = self.cloud(|cloud| cloud.instances[&original.id].group.clone());
        let (clone, files) = (
            self.launch(&group, zone),
            original.machine(|machine| machine.files.clone()),
        );
        clone.machine(|machine| {
            (machine.files, machine.service("kubelet.service").enabled) = (files, true);
            machine.boot();
        });
        clone
    }

    /// Asserts that a finding has this code, and that each of `evidence` is somewhere in it.
    pub fn expect(&self, finding: &FindingStatus, code: Code, evidence: &[&str]) {
        assert_eq!(finding.code, code.id(), "{finding:#?}");
        let text = words_of(finding);
        evidence
            .iter()
            .for_each(|words| assert!(text.contains(words), "no {words:?} in:\n{text}"));
        self.lock().raised.insert(code);
    }

    pub fn member(&self, zone: char) -> Instance {
        self.launch("control-plane", zone)
    }

    pub fn worker(&self) -> Instance {
        self.launch("nodes", 'a')
    }
}

pub(crate) fn words_of(finding: &FindingStatus) -> String {
    let facts: String = finding
        .evidence
        .iter()
        .map(|it| format!("{}: {}\n", it.name, it.value))
        .collect();
    format!("{}\n{facts}{}", finding.summary, finding.fix)
}
