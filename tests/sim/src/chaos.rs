//! One seeded life of a cluster under random faults, with the agent's rules checked throughout.
//!
//! The ports check rules 1 to 6 at each call. This checks the rest, and that everything converges in the end.

use crate::faults::Effect;
use crate::{Instance, World, example, secs, simulate};
use agent_core::admin::member::Membership;
use agent_core::fault::Step;
use agent_core::paths;
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::{Instant, sleep};

/// Longer than any grace period, with room for several waits in a row.
const LONGEST_SILENCE: Duration = secs(300);
const ZONES: [char; 3] = ['a', 'b', 'c'];

/// What a life came to. The same seed gives the same again.
#[derive(Debug, PartialEq, Eq)]
pub struct Life {
    pub boots: u32,
    pub calls: usize,
    pub faults: usize,
    pub trace_digest: String,
}

struct Chaos {
    world: World,
    random: fastrand::Rng,
    /// The members first, in the order of their zones.
    nodes: Vec<(&'static str, char, Instance)>,
    boots: u32,
    /// Since when each instance has been neither ready nor saying why.
    silent_since: BTreeMap<String, Instant>,
    was_ready: BTreeMap<String, bool>,
    lost_disk: Option<char>,
}

pub fn live(seed: u64) -> Life {
    simulate(seed, async |world| {
        let mut random = fastrand::Rng::with_seed(seed);
        let dedicated = random.bool();
        let config = if dedicated { example::with_dedicated_etcd() } else { example::CONFIG.into() };
        world.manage(&config).await;
        world.cloud(|cloud| {
            (cloud.ec2.lag, cloud.ec2.latency) = (secs(random.u64(..20)), secs(random.u64(1..10)));
            cloud.route53.sync_delay = secs(random.u64(5..60));
            cloud.faults.noise = Some((random.fork(), random.f64() / 25.0));
        });
        let members = ZONES.map(|zone| (if dedicated { "etcd" } else { "control-plane" }, zone));
        let groups = members.into_iter().chain(dedicated.then_some(("control-plane", 'a'))).chain([("nodes", 'b')]);
        let nodes: Vec<_> = groups.map(|(group, zone)| (group, zone, world.launch(group, zone))).collect();
        let (silent_since, was_ready) = Default::default();
        let mut chaos =
            Chaos { boots: nodes.len() as u32, world, random, nodes, silent_since, was_ready, lost_disk: None };
        for _ in 0..25 {
            let pause = chaos.random.u64(..25);
            chaos.watch(pause).await;
            chaos.strike();
        }
        chaos.calm().await;
        chaos.is_left_alone().await;
        chaos.boots_without_aws().await;
        let boots = chaos.boots;
        chaos.world.cloud(|cloud| {
            let trace_digest = agent_core::text::sha256_hex(format!("{:?}", cloud.faults.calls));
            Life { boots, calls: cloud.faults.calls.len(), faults: cloud.faults.hits, trace_digest }
        })
    })
}

impl Chaos {
    fn strike(&mut self) {
        let index = self.random.usize(..self.nodes.len());
        let (world, (group, zone, node)) = (self.world.clone(), &mut self.nodes[index]);
        let (id, has_started) = (
            node.id.clone(),
            world.cloud(|cloud| cloud.stored("etcd/main.json")).is_some_and(|it| !it.contains("\"started\": false")),
        );
        let event = match self.random.u8(..12) {
            0..4 => {
                node.restart_agent();
                "the agent is killed"
            }
            4..6 => {
                node.reboot();
                self.boots += 1;
                "the machine reboots"
            }
            roll @ 6..9 => {
                let loses_disk = roll == 8 && index < ZONES.len() && has_started && self.lost_disk.is_none();
                std::mem::replace(node, world.launch(group, *zone)).terminate();
                self.boots += 1;
                if loses_disk {
                    world.cloud(|cloud| cloud.renew_volume("main", *zone));
                    self.lost_disk = Some(*zone);
                }
                if loses_disk { "the instance is replaced, and its disk is lost" } else { "the instance is replaced" }
            }
            9 => {
                node.machine(|machine| machine.is_cut_off = !machine.is_cut_off);
                "its link to the others goes down or up"
            }
            10 => {
                world.with(|state| state.clock_step += secs(self.random.u64(..7200)));
                "the clock steps"
            }
            _ => {
                let service = ["s3:", "ec2:", "route53:"][self.random.usize(..3)];
                world.cloud(|cloud| {
                    _ = cloud.faults.inject(service, Effect::Drop(Step::Tcp)).times(self.random.usize(1..40))
                });
                "a service of AWS goes dark"
            }
        };
        world.cloud(|cloud| cloud.faults.note(&id, event));
    }

    /// Lets time pass, and checks what each node says of itself.
    async fn watch(&mut self, seconds: u64) {
        for _ in 0..seconds {
            sleep(secs(1)).await;
            for (group, _, node) in &self.nodes {
                let status = node.status();
                let turned_ready = self.was_ready.insert(node.id.clone(), status.ready) != Some(true) && status.ready;
                if turned_ready && *group != "etcd" {
                    let boot_id = node.machine(|machine| machine.sysctls["kernel.random.boot_id"].clone());
                    let is_verified = self.world.with(|state| {
                        state.cluster.nodes.get(&node.id).is_some_and(|it| it.ready && it.boot_id == boot_id)
                    });
                    assert!(is_verified, "{} calls itself ready, and the API server does not", node.id);
                }
                let since = self.silent_since.entry(node.id.clone()).or_insert_with(Instant::now);
                if status.ready || !status.findings.is_empty() || status.uptime_seconds < 2 {
                    *since = Instant::now();
                }
                assert!(
                    since.elapsed() < LONGEST_SILENCE,
                    "{} waits in silence:\n{}",
                    node.id,
                    agent_core::view::status(&status)
                );
            }
        }
    }

    /// The faults end, and an operator does what status says about a lost disk.
    async fn calm(&mut self) {
        self.world.cloud(|cloud| cloud.faults.clear());
        self.nodes.iter().for_each(|(.., node)| node.machine(|machine| machine.is_cut_off = false));
        for _ in 0..300 {
            self.watch(5).await;
            if let Some(member) = self.lost_disk.filter(|_| {
                self.world
                    .cloud(|cloud| cloud.ec2.all().iter().all(|it| it.holder().is_none_or(|at| at.state == "attached")))
            }) {
                let (ports, name) = (self.nodes[0].2.ports(), member.to_string().parse().unwrap());
                let replaced =
                    async { Membership::read(&ports, paths::BOOT_CONFIG).await?.replace(&ports, &name).await };
                self.lost_disk = replaced.await.err().map(|_| member);
            }
            if self
                .nodes
                .iter()
                .map(|(.., node)| node.status())
                .all(|status| status.ready && status.findings.is_empty())
            {
                return;
            }
        }
        let statuses: String = self.nodes.iter().map(|(.., node)| agent_core::view::status(&node.status())).collect();
        panic!("the faults have ended, and the cluster does not converge:\n{statuses}");
    }

    async fn is_left_alone(&mut self) {
        // Cleaning up after terminated instances takes a while.
        self.watch(330).await;
        let since = self.world.cloud(|cloud| cloud.faults.calls.len());
        self.watch(90).await;
        let is_scheduled = |target: &str| {
            ["/secrets", "join/token", "backups/", "snapshot.db", "127.0.0.1:"].iter().any(|it| target.contains(it))
        };
        self.world.cloud(|cloud| {
            let change =
                cloud.faults.calls[since..].iter().find(|call| call.is_change() && !is_scheduled(&call.target));
            assert_eq!(change, None, "a converged cluster is not left alone");
        });
    }

    async fn boots_without_aws(&mut self) {
        self.world.cloud(|cloud| {
            ["s3:", "ec2:", "route53:"].map(|service| _ = cloud.faults.inject(service, Effect::Drop(Step::Tcp)))
        });
        self.nodes.iter_mut().for_each(|(.., node)| node.reboot());
        self.boots += self.nodes.len() as u32;
        for (.., node) in &self.nodes {
            node.until(secs(120), "readiness without AWS", |status| status.ready).await;
        }
    }
}
