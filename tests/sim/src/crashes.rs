//! The kinds of boot in which the agent is made to die, and what each must come to all the same.

use crate::crash_points::{Chooser, Death};
use crate::{Instance, World, example, secs, simulate};
use agent_core::admin::member::Membership;
use agent_ports::{Volume, paths};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Boot {
    Worker,
    /// It holds the volumes and names of a control plane that someone else runs.
    VolumeHolder,
    /// It founds the cluster, from an empty bucket.
    ControlPlane,
    /// It takes over from a terminated member of three, on the same disk.
    Replacement,
    /// The same on a blank disk, as a learner.
    ReplacementOfLostDisk,
    /// A worker starts on another one's disk.
    Clone,
    /// A worker has a bad config on trial, and goes back.
    Rollback,
    /// A worker with a hook, a download, a unit, a data volume that has been enlarged, and an array.
    Extras,
    /// A control plane prepares itself in a warm pool.
    Warm,
    /// One control plane of two leaves under a termination hook.
    Leaving,
    /// With packages, assets, a disk, a prefix and a hook.
    KopsWorker,
    /// With protokube's job to do.
    KopsControlPlane,
    /// With an array.
    Eks,
}

impl Boot {
    pub const ALL: [Self; 13] = [
        Self::Worker,
        Self::VolumeHolder,
        Self::ControlPlane,
        Self::Replacement,
        Self::ReplacementOfLostDisk,
        Self::Clone,
        Self::Rollback,
        Self::Extras,
        Self::Warm,
        Self::Leaving,
        Self::KopsWorker,
        Self::KopsControlPlane,
        Self::Eks,
    ];

    /// The node that boots is the last.
    async fn start(self, world: &World) -> Vec<Instance> {
        world.cloud(|cloud| cloud.route53.sync_delay = secs(1));
        match self {
            Self::Worker => {
                world.cloud(|cloud| cloud.store("cluster.toml", example::with_node_records(example::CONFIG)));
                vec![world.worker()]
            }
            Self::Clone => {
                let original = world.worker();
                original.converges().await;
                let clone = world.clone_of(&original, 'a');
                vec![original, clone]
            }
            Self::Rollback => {
                let node = world.worker();
                node.converges().await;
                world.cloud(|cloud| {
                    cloud.edit_config("[groups.nodes]", &format!("[groups.nodes]\n{}", example::BAD_FLAG))
                });
                node.apply_within(secs(5)).await.unwrap();
                world.cloud(|cloud| cloud.store("cluster.toml", example::CONFIG));
                node.until(secs(10), "the trial", |status| !status.ready).await;
                vec![node]
            }
            Self::Extras => {
                world.with(|state| {
                    state.cloud.store(
                        "cluster.toml",
                        example::with_hooks(&example::with_extras(example::CONFIG)),
                    );
                    state
                        .cloud
                        .provide_extras(2, 'a')
                        .iter()
                        .for_each(|it| state.platter(it).enlarged_by = 1 << 30);
                });
                let node = world.worker();
                node.give_instance_store(2);
                node.scale("InService", Some("launch"));
                vec![node]
            }
            Self::Warm => {
                world.manage(&example::with_hooks(example::CONFIG)).await;
                let node = world.member('a');
                node.scale("Warmed:Stopped", Some("launch"));
                vec![node]
            }
            Self::Leaving => {
                world.manage(&example::with_hooks(example::CONFIG)).await;
                let nodes = vec![world.member('a'), world.member('b')];
                for node in &nodes {
                    node.scale("InService", None);
                    node.converges().await;
                }
                nodes[1].scale("Terminated", Some("leave"));
                nodes
            }
            Self::KopsWorker => {
                world.kops();
                let node = world.elaborate_kops_worker();
                node.scale("InService", Some("kops-warmpool"));
                vec![node]
            }
            Self::KopsControlPlane => {
                world.kops_with_protokube();
                vec![world.kops_control_plane('a')]
            }
            Self::Eks => {
                let node = world.eks_worker(crate::eks::node_config("instance: {localStorage: {strategy: RAID0}}"));
                node.give_instance_store(2);
                vec![node]
            }
            Self::VolumeHolder => vec![world.member('a')],
            Self::ControlPlane => {
                world.manage(&example::with_one_member()).await;
                vec![world.member('a')]
            }
            Self::Replacement | Self::ReplacementOfLostDisk => {
                world.manage(&example::with_dedicated_etcd()).await;
                let [a, b, c] = ['a', 'b', 'c'].map(|zone| world.launch("etcd", zone));
                for member in [&a, &b, &c] {
                    member.converges().await;
                }
                c.terminate();
                if self == Self::ReplacementOfLostDisk {
                    world.cloud(|cloud| cloud.renew_volume("main", 'c'));
                    let (ports, lost) = (a.ports(), "c".parse().unwrap());
                    Membership::read(&ports, paths::BOOT_CONFIG)
                        .await
                        .unwrap()
                        .replace(&ports, &lost)
                        .await
                        .unwrap();
                }
                vec![a, b, world.launch("etcd", 'c')]
            }
        }
    }

    /// Waits for what the boot is to come to.
    async fn ends(self, world: &World, nodes: &[Instance]) {
        let node = nodes.last().unwrap();
        match self {
            Self::Warm => node.reaches("Warmed:Stopped", secs(60)).await,
            Self::Leaving => node.reaches("Terminated", secs(100)).await,
            _ => {
                for node in nodes.iter().rev() {
                    node.converges().await;
                }
                assert!(world.cloud(|cloud| cloud.instances[&node.id].ipv6_prefixes) <= 1);
                let is_scaled = matches!(self, Self::Extras | Self::KopsWorker | Self::KopsControlPlane);
                return node.reaches(if is_scaled { "InService" } else { "" }, secs(30)).await;
            }
        }
        let is_its = |volume: &Volume| volume.holder().is_some_and(|it| it.instance == node.id);
        assert!(!world.cloud(|cloud| cloud.ec2.all().iter().any(is_its)) && node.machine(|it| it.pods.is_empty()));
    }

    /// Panics unless every node converges with no rule broken, no disk formatted needlessly and one cluster founded.
    pub fn play(self, chooser: Chooser) {
        simulate(1, async |world| {
            world.cloud(|cloud| cloud.faults.is_terse = true);
            let mut nodes = self.start(&world).await;
            world.threaten(&nodes.last().unwrap().id, chooser);
            let death = tokio::select! {
                biased;
                death = world.death_of_victim() => Some(death),
                () = self.ends(&world, &nodes) => world.cloud(|cloud| cloud.faults.fate.death()),
            };
            match (death, nodes.last_mut().unwrap()) {
                (None, _) => return,
                (Some(Death::PowerCutAfter), node) => node.cut_power(),
                (Some(Death::KilledBefore | Death::KilledAfter), node) => node.restart_agent(),
            }
            self.ends(&world, &nodes).await;
            let state = world.lock();
            let formats = state.platters.values().map(|platter| platter.formats);
            assert!(formats.clone().filter(|formats| *formats > 1).count() <= 1 && formats.max() < Some(3));
            let has_events_too = matches!(self, Self::ControlPlane | Self::Leaving);
            assert!(state.etcd.clusters.len() <= 1 + usize::from(has_events_too));
        });
    }
}
