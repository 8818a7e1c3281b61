//! The laptop's command or a node's agent dies in the middle of an operation, which must then finish when it is run again.
//!
//! A crash between two reads leaves the same state as one before the next change, so each run stops at one change.

use crate::faults::Effect;
use crate::{Laptop, ScaledCluster, World, example, issuer_of, secs, simulate};
use agent_clients::rollout::progress::KeyKind;
use agent_core::admin::Refusal;
use agent_core::operations::restore;
use agent_core::operations::rollout::Options;
use agent_ports::paths;
use serde_json::json;
use std::collections::BTreeSet;
use std::time::Duration;
use tokio::time::{Instant, sleep};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// In place, with a drain.
    Rollout,
    Replacement,
    /// Of the cluster's CA.
    Rotation,
    Restore,
    Undo,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Victim {
    Laptop,
    /// In a replacement, a restore and an undo, the first new one.
    ControlPlane,
    Worker,
}

impl Victim {
    pub const ALL: [Self; 3] = [Self::Laptop, Self::ControlPlane, Self::Worker];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Crash {
    operation: Operation,
    victim: Victim,
    /// How many of the victim's calls come before it.
    call: usize,
    after_effect: bool,
}

pub fn with_a_drain(config: &str) -> String {
    config.replace("maxPods = 58", "maxPods = 50") + "\n[groups.control-plane.kubelet]\nmaxPods = 50\n"
}

pub fn put_pod(world: &World, name: &str, node: &str) {
    let metadata = json!({ "name": name, "namespace": "shop", "uid": name, "labels": { "budget": name }, "creationTimestamp": "2020-01-01T00:00:00Z" });
    world
        .lock()
        .cluster
        .pods
        .push(json!({ "metadata": metadata, "spec": { "nodeName": node } }));
}

impl Operation {
    pub const ALL: [Self; 5] = [
        Self::Rollout,
        Self::Replacement,
        Self::Rotation,
        Self::Restore,
        Self::Undo,
    ];

    async fn prepare(self, world: &World) -> ScaledCluster {
        let config = example::CONFIG.replace("[etcd.events]\nmembers = [\"a\", \"b\", \"c\"]", "");
        world.lock().cluster.objects.insert("saved".into(), "".into());
        let cluster = ScaledCluster::start(world, &config, &[("nodes", 2)]).await;
        world.lock().cluster.objects.insert("later".into(), "".into());
        put_pod(world, "web", &cluster.ids("nodes")[0]);
        cluster.must_serve.set(!matches!(self, Self::Restore | Self::Undo));
        match self {
            Self::Rollout | Self::Replacement => world.laptop().publish(&with_a_drain(&config)).await.unwrap(),
            Self::Undo => _ = world.laptop().restore().await.unwrap(),
            Self::Rotation | Self::Restore => {}
        }
        cluster
    }

    async fn run(self, laptop: &Laptop) -> Result<(), Refusal> {
        let options = Options {
            replace: self == Self::Replacement,
            ..Options::default()
        };
        match self {
            Self::Rollout | Self::Replacement => laptop
                .roll_out(&options)
                .await
                .map(|summary| assert!(summary.left_out.is_empty())),
            Self::Rotation => laptop.rotate(KeyKind::Ca, Default::default()).await.map(drop),
            Self::Restore => laptop.restore().await.map(drop),
            Self::Undo => restore::undo(laptop.operator()).await.map(drop),
        }
    }

    async fn has_worked(self, world: &World, cluster: &ScaledCluster) {
        cluster.converges().await;
        let has = |name: &str| world.lock().cluster.objects.contains_key(name);
        let nodes_with = |path: &str, test: &dyn Fn(&str) -> bool| {
            cluster.count(|node| test(&node.machine(|machine| machine.text(path).unwrap())))
        };
        match self {
            Self::Rollout | Self::Replacement => {
                assert_eq!(
                    nodes_with(paths::KUBELET_CONFIG, &|text| text.contains("\"maxPods\": 50")
                        || text.contains("maxPods: 50")),
                    5
                );
                let state = world.lock();
                let is_cordoned = |id: &String| state.cluster.nodes.get(id).is_some_and(|node| node.is_cordoned);
                let mut in_service = state
                    .cloud
                    .instances
                    .keys()
                    .filter(|id| state.cloud.scaling_state(id) == Some("InService"));
                assert!(state.cluster.pods.is_empty() && !in_service.any(is_cordoned));
            }
            Self::Rotation => {
                let stored = world.cloud(|cloud| cloud.stored("pki/ca.crt")).unwrap();
                assert_ne!(issuer_of(&stored).unwrap(), "kubernetes");
                assert_eq!(stored.matches("BEGIN CERTIFICATE").count(), 1);
                assert_eq!(nodes_with(paths::CLUSTER_CA, &|text| text == stored), 5);
            }
            Self::Restore => assert_eq!((has("saved"), has("later")), (true, false)),
            Self::Undo => assert!(has("later")),
        }
        // Three for each etcd cluster of the example, and three more from a restore.
        let made = if matches!(self, Self::Restore | Self::Undo) {
            3
        } else {
            0
        };
        assert!(world.cloud(|cloud| cloud.ec2.all().len()) <= 6 + 2 * made);
    }

    fn id_of(self, victim: Victim, world: &World, cluster: &ScaledCluster) -> String {
        match victim {
            Victim::Laptop => world.laptop().id,
            Victim::ControlPlane if matches!(self, Self::Rollout | Self::Rotation) => {
                cluster.ids("control-plane").remove(0)
            }
            Victim::ControlPlane => format!("i-0a1b2c3d4e5f6{:04x}", world.lock().machines.len() - 1),
            Victim::Worker => cluster.ids("nodes").remove(0),
        }
    }

    /// One after each call that changes something, where a node loses its power too. A node is also killed before each.
    pub fn crashes(self, victim: Victim) -> Vec<Crash> {
        let calls = simulate(1, async |world| {
            let cluster = self.prepare(&world).await;
            let laptop = world.laptop();
            let id = self.id_of(victim, &world, &cluster);
            world.cloud(|cloud| {
                cloud.faults.calls.clear();
                cloud.faults.is_terse = false;
            });
            self.run(&laptop).await.unwrap();
            let calls = world.cloud(|cloud| std::mem::take(&mut cloud.faults.calls));
            self.has_worked(&world, &cluster).await;
            Vec::from_iter(calls.into_iter().filter(|call| call.caller == id))
        });
        let changes = Vec::from_iter(
            calls
                .iter()
                .enumerate()
                .filter(|(_, call)| call.is_change() || call.is_report()),
        );
        // Of the same write again and again, as the lease's heartbeat, the first and the last.
        let repeats = changes.chunk_by(|(_, a), (_, b)| (&a.action, &a.target) == (&b.action, &b.target));
        let chosen = BTreeSet::from_iter(repeats.flat_map(|same| [same[0].0, same[same.len() - 1].0]));
        let ways: &[bool] = if victim == Victim::Laptop {
            &[true]
        } else {
            &[false, true]
        };
        let at = |call| {
            ways.iter().map(move |&after_effect| Crash {
                operation: self,
                victim,
                call,
                after_effect,
            })
        };
        chosen.into_iter().flat_map(at).collect()
    }
}

impl Crash {
    /// Panics unless the operation finishes, with no rule broken.
    pub fn survive(self) {
        let Self {
            operation,
            victim,
            call,
            after_effect,
        } = self;
        simulate(1, async |world| {
            let cluster = operation.prepare(&world).await;
            cluster.cuts_power.set(after_effect);
            let laptop = world.laptop();
            let id = operation.id_of(victim, &world, &cluster);
            world.cloud(|cloud| {
                _ = cloud
                    .faults
                    .inject("", Effect::Crash { after_effect })
                    .by(&id)
                    .after(call)
                    .once()
            });
            let crash = async {
                while !laptop.has_crashed() {
                    sleep(secs(1)).await;
                }
            };
            tokio::select! {
                biased;
                outcome = operation.run(&laptop) => outcome.unwrap(),
                () = crash => operation.run(&world.laptop()).await.unwrap(),
            }
            assert_eq!(world.cloud(|cloud| cloud.faults.hits), 1, "{self:?} was never reached");
            operation.has_worked(&world, &cluster).await;
        });
    }
}

/// From `publish` until the last node has settled with a new setting for every kubelet.
pub fn time_of_a_rollout(workers: usize) -> Duration {
    simulate(1, async |world| {
        // A route table does not hold so many routes.
        let config = example::CONFIG.replace("mode = \"bridge\"", "mode = \"bridge\"\nroutes = false");
        let cluster = ScaledCluster::start(&world, &config, &[("nodes", workers)]).await;
        let (laptop, began) = (world.laptop(), Instant::now());
        laptop
            .publish(&format!("{config}\n[defaults.kubelet]\ncontainerLogMaxFiles = 7\n"))
            .await
            .unwrap();
        assert_eq!(
            laptop.roll_out(&Options::default()).await.unwrap().finished,
            workers + 3
        );
        let has_it = |node: &crate::Instance| {
            node.machine(|machine| machine.text(paths::KUBELET_CONFIG))
                .unwrap()
                .contains("containerLogMaxFiles")
        };
        assert_eq!(cluster.count(has_it), workers + 3);
        began.elapsed()
    })
}
