//! A running cluster in Auto Scaling groups, whose agents systemd restarts, and which the referee watches every second.

use crate::faults::fate::Death;
use crate::{Instance, World, secs};
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;
use tokio::time::{Instant, sleep};

/// From the call that terminates an instance to its end.
const SHUTDOWN: Duration = secs(20);

#[derive(Clone)]
pub struct ScaledCluster {
    world: World,
    nodes: Rc<RefCell<Vec<Instance>>>,
    /// Whether any moment without etcd's quorum or the API breaks a rule.
    pub must_serve: Rc<Cell<bool>>,
}

impl ScaledCluster {
    /// Three control planes, and this many nodes of each group of workers. They have all reported when it returns.
    pub async fn start(world: &World, config: &str, workers: &[(&str, usize)]) -> Self {
        world.cloud(|cloud| {
            (cloud.route53.sync_delay, cloud.faults.is_terse, cloud.faults.is_long) = (secs(1), true, true)
        });
        world.manage(config).await;
        let cluster = Self {
            world: world.clone(),
            nodes: Rc::default(),
            must_serve: Rc::default(),
        };
        for zone in ['a', 'b', 'c'] {
            cluster.launch("control-plane", zone);
        }
        cluster.converges().await;
        for (group, count) in workers {
            (0..*count).for_each(|_| _ = cluster.launch(group, 'a'));
        }
        cluster.converges().await;
        sleep(secs(15)).await;
        cluster.must_serve.set(true);
        tokio::task::spawn_local(cluster.clone().run());
        cluster
    }

    /// Gives its id.
    pub fn launch(&self, group: &str, zone: char) -> String {
        let node = self.world.launch(group, zone);
        node.scale("InService", None);
        let id = node.id.clone();
        self.nodes.borrow_mut().push(node);
        id
    }

    /// The instances of a group, oldest first.
    pub fn ids(&self, group: &str) -> Vec<String> {
        let instances = self.world.cloud(|cloud| cloud.instances.clone());
        instances
            .into_values()
            .filter(|instance| instance.group == group)
            .map(|instance| instance.id)
            .collect()
    }

    pub fn with<T>(&self, id: &str, work: impl FnOnce(&mut Instance) -> T) -> T {
        work(self.nodes.borrow_mut().iter_mut().find(|node| node.id == id).unwrap())
    }

    pub fn count(&self, test: impl Fn(&Instance) -> bool) -> usize {
        self.nodes.borrow().iter().filter(|node| test(node)).count()
    }

    /// Waits until every node is ready.
    pub async fn converges(&self) {
        let began = Instant::now();
        loop {
            let Some(status) = self
                .nodes
                .borrow()
                .iter()
                .find(|node| !node.is_ready())
                .map(Instance::status)
            else {
                return self.world.with(crate::State::note_cleared);
            };
            assert!(
                began.elapsed() < secs(1200),
                "{}",
                agent_core::report::view::status(&status)
            );
            sleep(secs(1)).await;
        }
    }

    async fn run(self) {
        let mut ending = Vec::<(Instant, Instance)>::new();
        let mut last_cut = None::<Instant>;
        for second in 0.. {
            sleep(secs(1)).await;
            let is_terminated = |node: &mut Instance| node.scaling_state() == "Terminated";
            let terminated = Vec::from_iter(self.nodes.borrow_mut().extract_if(.., is_terminated));
            for node in terminated {
                let old = self.world.cloud(|cloud| cloud.instances[&node.id].clone());
                self.launch(&old.group, old.zone.chars().last().unwrap());
                ending.push((Instant::now(), node));
            }
            ending
                .extract_if(.., |(since, _)| since.elapsed() > SHUTDOWN)
                .for_each(|(_, node)| node.terminate());
            for node in self.nodes.borrow_mut().iter_mut().filter(|node| node.has_crashed()) {
                if self.world.cloud(|cloud| cloud.faults.fate.death()) == Some(Death::PowerCutAfter) {
                    last_cut = Some(Instant::now());
                    node.cut_power()
                } else {
                    node.restart_agent()
                }
            }
            self.world.with(|state| {
                state.check_canaries();
                // A cut may hit one member while another has its turn, which nothing can prevent.
                if self.must_serve.get() && last_cut.is_none_or(|at| at.elapsed() > secs(30)) {
                    state.check_service();
                }
                // It parses every node's certificates.
                if self.must_serve.get() && second % (5 + state.machines.len() / 10) == 0 {
                    state.check_trust();
                }
            });
        }
    }
}
