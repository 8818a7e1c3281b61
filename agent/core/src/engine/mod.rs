//! Wires the phases together, and runs them side by side or plans them one after another.

mod backoff;
mod board;
mod phase;
mod runner;

pub use board::Board;
pub use phase::PhaseId;
pub(crate) use phase::{Next, Pace, Phase};

use crate::finding::Finding;
use crate::node::CniSpec;
use crate::phases::*;
use crate::ports::Ports;
use runner::{Idle, Output, Runnable, Runner};

pub struct Engine {
    runners: Vec<Box<dyn Runnable>>,
    ports: Ports,
    board: Board,
    random: fastrand::Rng,
}

/// What one phase would do now.
#[derive(Clone, Debug, PartialEq)]
pub struct Planned {
    pub phase: PhaseId,
    pub step: Step,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Ready(String),
    Changes(Vec<String>),
    Stopped(Finding),
    Blocked(PhaseId),
    Skipped,
}

fn needed<T>(input: Option<T>) -> Result<T, Idle> {
    input.ok_or(Idle::NotNeeded)
}

/// Gives a closure its own handles on earlier phases' outputs.
macro_rules! from {
    ($($output:ident),* => $body:expr) => {{
        $(let $output = $output.clone();)*
        move || Ok($body)
    }};
}

impl Engine {
    /// The whole boot. Each phase starts when its own inputs are ready. `seed` drives the jitter.
    pub fn new(ports: Ports, boot_config: &str, seed: u64) -> Self {
        let board = Board::default();
        let mut it = Self { runners: Vec::new(), ports, board: board.clone(), random: fastrand::Rng::with_seed(seed) };

        let identity = it.add(IdentityPhase::new(boot_config, &board), || Ok(()));
        let node = it.add(ConfigPhase::new(&board), from!(identity => identity.get()?));

        let slot = it.add(
            SlotPhase::new(&board),
            from!(node => {
                let node = node.get()?;
                (needed(node.etcd.clone())?, node)
            }),
        );
        it.add(
            VolumesPhase::default(),
            from!(node, slot => {
                let node = node.get()?;
                needed(node.etcd.as_ref())?;
                (node, slot.get()?)
            }),
        );
        it.add(
            DnsPhase::default(),
            from!(node, slot => {
                let node = node.get()?;
                let spec = needed(node.dns.clone())?;
                DnsInput { slot: node.etcd.as_ref().map(|_| slot.get()).transpose()?, spec, node }
            }),
        );

        let resolv_conf = it.add(HostPhase, from!(node => node.get()?));
        let runtime = it.add(RuntimePhase, from!(node => node.get()?));
        let kubelet = it.add(
            KubeletPhase::default(),
            from!(node, resolv_conf, runtime => {
                let input = (node.get()?, resolv_conf.get()?);
                runtime.get()?;
                input
            }),
        );
        let registered = it.add(
            RegisterPhase::default(),
            from!(node, kubelet => {
                let node = node.get()?;
                needed(node.api.as_ref())?;
                (node, kubelet.get()?)
            }),
        );
        let cni = it.add(
            CniPhase,
            from!(node, registered => {
                let node = node.get()?;
                needed(node.api.as_ref())?;
                let needs_range = matches!(node.cni, CniSpec::FromPodCidr(_));
                (node, if needs_range { registered.get()?.pod_cidrs } else { Vec::new() })
            }),
        );
        it.add(
            JoinPhase,
            from!(node, registered, cni => {
                let node = node.get()?;
                needed(node.api.as_ref())?;
                let input = (node, registered.get()?.access);
                cni.get()?;
                input
            }),
        );
        it
    }

    fn add<P: Phase + 'static>(
        &mut self,
        phase: P,
        input: impl Fn() -> Result<P::In, Idle> + 'static,
    ) -> Output<P::Out> {
        let runner = Runner::new(phase, Box::new(input), self.ports.clone(), self.board.clone(), self.random.u64(..));
        let output = runner.output.clone();
        self.runners.push(Box::new(runner));
        output
    }

    pub fn board(&self) -> Board {
        self.board.clone()
    }

    /// Never returns. Dropping it at any point is as safe as a crash, which is to say safe.
    pub async fn run(mut self) {
        futures_util::future::join_all(self.runners.iter_mut().map(|runner| runner.run())).await;
    }

    /// Observes and decides, and changes nothing.
    pub async fn plan(mut self) -> Vec<Planned> {
        let mut plan = Vec::new();
        for runner in &mut self.runners {
            plan.push(runner.plan().await);
        }
        plan
    }
}
