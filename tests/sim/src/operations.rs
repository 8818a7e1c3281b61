//! The laptop's command or a node's agent dies in the middle of an operation, which must then finish when it is run again.

use crate::crash_points::Chooser;
use crate::{Laptop, ScaledCluster, World, example, issuer_of, secs, simulate};
use agent_clients::rollout::progress::KeyKind;
use agent_core::admin::Refusal;
use agent_core::operations::restore;
use agent_core::operations::rollout::Options;
use agent_core::operations::rotate::Consent;
use agent_ports::paths;
use serde_json::json;
use std::time::Duration;
use tokio::time::{Instant, sleep};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// In place, with a drain.
    Rollout,
    Replacement,
    Rotation(KeyKind),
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
        Self::Restore,
        Self::Undo,
        Self::Rotation(KeyKind::Ca),
    ];

    /// A rotation is three rollouts, and so takes the longest by far.
    fn workers(self) -> usize {
        if matches!(self, Self::Rotation(_)) { 1 } else { 2 }
    }

    pub(crate) async fn prepare(self, world: &World) -> ScaledCluster {
        let config = example::CONFIG.replace(example::EVENTS, "");
        world.lock().cluster.objects.insert("saved".into(), "".into());
        let cluster = ScaledCluster::start(world, &config, &[("nodes", self.workers())]).await;
        world.lock().cluster.objects.insert("later".into(), "".into());
        put_pod(world, "web", &cluster.ids("nodes")[0]);
        cluster.must_serve.set(!matches!(self, Self::Restore | Self::Undo));
        match self {
            Self::Rollout | Self::Replacement => world.laptop().publish(&with_a_drain(&config)).await.unwrap(),
            Self::Undo => _ = world.laptop().restore().await.unwrap(),
            Self::Rotation(_) | Self::Restore => {}
        }
        cluster
    }

    pub(crate) async fn run(self, laptop: &Laptop) -> Result<(), Refusal> {
        let options = Options {
            replace: self == Self::Replacement,
            ..Options::default()
        };
        match self {
            Self::Rollout | Self::Replacement => match laptop.roll_out(&options).await?.left_out {
                // The command exits with 1 then.
                left_out if !left_out.is_empty() => Err(format!("it went on without {left_out:?}").into()),
                _ => Ok(()),
            },
            Self::Rotation(kind) => {
                // Otherwise it stops for a day, until pods have new tokens.
                let consent = Consent {
                    stale_tokens: true,
                    ..Consent::default()
                };
                laptop.rotate(kind, consent).await.map(drop)
            }
            Self::Restore => laptop.restore().await.map(drop),
            Self::Undo => restore::undo(laptop.operator()).await.map(drop),
        }
    }

    /// What the store has of the key that this rotates, if it rotates one.
    pub(crate) fn key_in(self, world: &World) -> Option<String> {
        let key = match self {
            Self::Rotation(KeyKind::Ca) => "pki/private/ca.pem",
            Self::Rotation(KeyKind::EtcdCa) => "pki/private/etcd/ca.pem",
            Self::Rotation(KeyKind::ServiceAccount) => "pki/private/service-account.key",
            Self::Rotation(KeyKind::Encryption) => "pki/private/encryption.json",
            Self::Rollout | Self::Replacement | Self::Restore | Self::Undo => return None,
        };
        Some(world.cloud(|cloud| cloud.stored(key)).unwrap())
    }

    pub(crate) async fn has_worked(self, world: &World, cluster: &ScaledCluster, key_before: Option<String>) {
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
                    3 + self.workers()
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
            Self::Rotation(KeyKind::Ca) => {
                let stored = world.cloud(|cloud| cloud.stored("pki/ca.crt")).unwrap();
                assert_ne!(issuer_of(&stored).unwrap(), "kubernetes");
                assert_eq!(stored.matches("BEGIN CERTIFICATE").count(), 1);
                assert_eq!(
                    nodes_with(paths::CLUSTER_CA, &|text| text == stored),
                    3 + self.workers()
                );
            }
            Self::Rotation(_) => assert_ne!(self.key_in(world), key_before),
            Self::Restore => assert_eq!((has("saved"), has("later")), (true, false)),
            Self::Undo => assert!(has("later")),
        }
        // The example has six. A restore makes three, and a crash may leave three more unused.
        let most_volumes = if matches!(self, Self::Restore | Self::Undo) {
            12
        } else {
            6
        };
        assert!(world.cloud(|cloud| cloud.ec2.all().len()) <= most_volumes);
    }

    fn id_of(self, victim: Victim, world: &World, cluster: &ScaledCluster) -> String {
        match victim {
            Victim::Laptop => world.laptop().id,
            Victim::ControlPlane if matches!(self, Self::Rollout | Self::Rotation(_)) => {
                cluster.ids("control-plane").remove(0)
            }
            // The id that `World::launch` will give the next instance.
            Victim::ControlPlane => format!("i-0a1b2c3d4e5f6{:04x}", world.lock().machines.len() - 1),
            Victim::Worker => cluster.ids("nodes").remove(0),
        }
    }

    /// Panics unless the operation finishes, with no rule broken.
    pub fn play(self, victim: Victim, chooser: Chooser) {
        simulate(1, async |world| {
            let cluster = self.prepare(&world).await;
            let (laptop, key_before) = (world.laptop(), self.key_in(&world));
            world.threaten(&self.id_of(victim, &world, &cluster), chooser);
            tokio::select! {
                biased;
                outcome = self.run(&laptop) => outcome.unwrap(),
                () = laptop.crash() => self.run(&world.laptop()).await.unwrap(),
            }
            world.end_threat();
            // A node that died in the last second is yet to be started again.
            sleep(secs(2)).await;
            self.has_worked(&world, &cluster, key_before).await;
        });
    }
}

/// From `publish` until the last node has settled with a new setting for every kubelet.
pub fn time_of_a_rollout(workers: usize) -> Duration {
    simulate(1, async |world| {
        let config = example::without_routes(example::CONFIG);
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
