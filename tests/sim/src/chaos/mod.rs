//! One seeded life of a cluster: faults strike at random, then end, and everything has to come right by itself.
//!
//! The referee judges each call. The rules that are about time are checked here.

mod operating;
mod scaling;
mod shape;
mod strikes;
mod truth;

use crate::faults::{Call, Effect};
use crate::state::rule::Rule;
use crate::{Instance, World, example, secs, simulate};
use agent_core::report::view;
use agent_model::status::Status;
use agent_ports::fault::Step;
use shape::Shape;
use std::collections::BTreeMap;
use std::time::Duration;
use strikes::Damage;
use tokio::time::{Instant, sleep};

/// Longer than any grace period, with room for several waits in a row.
const LONGEST_SILENCE: Duration = secs(300);
/// A name can be cached as missing for a quarter of an hour.
const LONGEST_RECOVERY: Duration = secs(1800);
/// systemd's delay before it starts the agent again.
const TICK: Duration = secs(2);
const ZONES: [char; 3] = ['a', 'b', 'c'];
const AWS: [&str; 4] = ["s3:", "ec2:", "route53:", "autoscaling:"];

/// What lives came to. The same seed gives the same again.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Launches and reboots while faults were being injected, by the kind of node.
    pub boots: BTreeMap<&'static str, usize>,
    pub calls: usize,
    pub faults: usize,
    /// The faults that are not a single call's.
    pub strikes: BTreeMap<&'static str, usize>,
    /// Of every change and fault, with its time.
    pub digest: u64,
}

impl Tally {
    pub fn add(&mut self, other: Self) {
        other
            .boots
            .into_iter()
            .for_each(|(kind, boots)| *self.boots.entry(kind).or_default() += boots);
        (self.calls, self.faults) = (self.calls + other.calls, self.faults + other.faults);
        other
            .strikes
            .into_iter()
            .for_each(|(kind, strikes)| *self.strikes.entry(kind).or_default() += strikes);
        self.digest ^= other.digest;
    }

    fn with_calls_of(self, world: &World) -> Self {
        world.cloud(|cloud| Self {
            calls: cloud.faults.total,
            faults: cloud.faults.hits,
            digest: cloud.faults.digest(),
            ..self
        })
    }
}

struct Node {
    group: &'static str,
    zone: char,
    instance: Instance,
    /// When it last was ready, said why not, or started.
    spoke: Instant,
}

struct Life {
    world: World,
    shape: Shape,
    /// With a `cluster.toml`, its instances have lifecycle hooks, and its workers all that a group can add.
    is_elaborate: bool,
    has_node_records: bool,
    random: fastrand::Rng,
    /// The members first, in the order of their zones.
    nodes: Vec<Node>,
    damage: Vec<Damage>,
    tally: Tally,
}

pub fn live(seed: u64) -> Tally {
    simulate(seed, async |world| {
        let shape = match seed % 16 {
            0 => Shape::Stacked,
            1 => Shape::DedicatedEtcd,
            13 => Shape::Kops,
            14 => Shape::Eks,
            15 => return operating::live(world, seed).await,
            _ => Shape::Joined,
        };
        let mut life = Life::begin(world, shape, seed).await;
        // Otherwise few clusters would have anything to lose yet.
        if life.random.bool() {
            life.watch(secs(120)).await;
        }
        // Rapid strikes cut boots short, and slow ones hit nodes that are at rest.
        let longest_pause = [300, 1200, 5000][life.random.usize(..3)];
        for _ in 0..life.random.usize(100..300) {
            let pause = Duration::from_millis(life.random.u64(..longest_pause));
            life.watch(pause).await;
            life.strike().await;
        }
        life.converges().await;
        life.is_left_alone().await;
        life.boots_without_aws().await;
        life.tally.with_calls_of(&life.world)
    })
}

fn is_settled(status: &Status) -> bool {
    status.ready && status.findings.is_empty() && status.config.as_ref().is_some_and(|it| it.on_trial_until.is_none())
}

impl Life {
    async fn begin(world: World, shape: Shape, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let config = shape.config();
        let has_node_records = random.bool() && shape.has_cluster_toml();
        let config = if has_node_records {
            example::with_node_records(&config)
        } else {
            config
        };
        let (is_elaborate, workers) = (random.u8(..3) == 0, random.usize(2..7));
        let config = if is_elaborate {
            example::with_hooks(&example::with_extras(&config))
        } else {
            config
        };
        shape.set_up(&world, &config, is_elaborate).await;
        world.with(|state| {
            let cloud = &mut state.cloud;
            (cloud.ec2.lag, cloud.ec2.latency) = (secs(random.u64(..20)), secs(random.u64(1..10)));
            cloud.route53.sync_delay = secs(random.u64(5..60));
            (cloud.faults.noise, cloud.faults.is_terse) = (Some((random.fork(), random.f64() / 8.0)), true);
            cloud.faults.is_long = true;
            if shape.has_cluster_toml() {
                cloud.provide_extras(if is_elaborate { workers } else { 0 }, 'b');
            }
            state.events_arrive = random.f64();
        });
        let mut life = Self {
            world,
            shape,
            is_elaborate,
            has_node_records,
            random,
            nodes: Vec::new(),
            damage: Vec::new(),
            tally: Tally::default(),
        };
        life.set_traps();
        let workers = std::iter::repeat_n(("nodes", 'b'), workers);
        for (group, zone) in shape.servers().into_iter().chain(workers) {
            let instance = life.launch(group, zone);
            life.nodes.push(Node {
                group,
                zone,
                instance,
                spoke: Instant::now(),
            });
        }
        life
    }

    fn has_hooks_and_extras(&self) -> bool {
        self.is_elaborate && self.shape.has_cluster_toml()
    }

    /// Whether its agent holds etcd's volumes.
    fn is_member(&self, index: usize) -> bool {
        index < ZONES.len() && self.shape.has_cluster_toml()
    }

    fn count_boot(&mut self, group: &str) {
        let kind = self.shape.kind_of_node(group);
        *self.tally.boots.entry(kind).or_default() += 1;
    }

    fn forbid(&self, rule: Rule, is_broken: bool, what: impl FnOnce() -> String) {
        let what = is_broken.then(what);
        self.world
            .with(|state| state.forbid(rule, is_broken, || what.unwrap_or_default()));
    }

    fn statuses(&self, which: impl Fn(&Status) -> bool) -> String {
        self.nodes
            .iter()
            .map(|node| node.instance.status())
            .filter(which)
            .map(|it| view::status(&it))
            .collect()
    }

    /// Lets time pass, starts the agents that crashed, and checks that none waits in silence.
    async fn watch(&mut self, time: Duration) {
        let end = Instant::now() + time;
        while Instant::now() < end {
            sleep(TICK.min(end - Instant::now())).await;
            for node in &mut self.nodes {
                if node.instance.has_crashed() {
                    node.restart_agent();
                }
                let is_due = node.spoke.elapsed() > secs(20);
                if node.instance.is_ready() || (is_due && !node.instance.status().findings.is_empty()) {
                    node.spoke = Instant::now();
                }
            }
            for Node { instance, .. } in self.nodes.iter().filter(|node| node.spoke.elapsed() > LONGEST_SILENCE) {
                self.forbid(Rule::NoSilentWait, true, || view::status(&instance.status()));
            }
        }
    }

    /// The faults end, and an operator mends what no agent may.
    async fn converges(&mut self) {
        self.end_faults();
        let (started, is_troubled) = (Instant::now(), |status: &Status| !is_settled(status));
        loop {
            self.watch(secs(10)).await;
            self.mend().await;
            self.bring_back();
            let falsehood = match self.nodes.iter().all(|node| node.instance.is_ready()) && self.damage.is_empty() {
                true => self
                    .falsehood()
                    .or(Some(self.statuses(is_troubled)).filter(|it| !it.is_empty())),
                false => Some(String::new()),
            };
            let Some(falsehood) = falsehood else { return };
            let is_late = started.elapsed() > LONGEST_RECOVERY;
            self.forbid(Rule::Converges, is_late, || {
                format!("{falsehood}\n{}", self.statuses(is_troubled))
            });
        }
    }

    /// Not even a new config disturbs it.
    async fn is_left_alone(&mut self) {
        // Each phase has to have looked once since the last fault.
        self.watch(secs(if self.shape == Shape::Joined { 40 } else { 160 }))
            .await;
        self.converges().await;
        let since = self.world.cloud(|cloud| {
            if self.shape.has_cluster_toml() {
                cloud.edit_config("maxPods = 58", "maxPods = 29");
            }
            cloud.faults.calls.len()
        });
        self.nodes.iter_mut().for_each(Node::restart_agent);
        self.watch(secs(45)).await;
        let is_scheduled = |target: &str| {
            [
                "/secrets",
                "join/token",
                "status/",
                "backups/",
                "snapshot.db",
                "127.0.0.1:",
            ]
            .iter()
            .any(|fragment| target.contains(fragment))
        };
        // kOps' roles may not ask whether a hook is pending, so an agent that has just started can only try it.
        // Their channels are applied on a schedule.
        let is_usual_for_kops = |call: &Call| {
            self.shape == Shape::Kops
                && ["autoscaling:CompleteLifecycleAction", "channels:Apply"].contains(&&*call.action)
        };
        let change = self.world.cloud(|cloud| {
            cloud.faults.calls[since..]
                .iter()
                .find(|call| call.is_change() && !is_scheduled(&call.target) && !is_usual_for_kops(call))
                .cloned()
        });
        self.forbid(Rule::LeftAlone, change.is_some(), || format!("{change:?}"));
    }

    async fn boots_without_aws(&mut self) {
        self.world
            .cloud(|cloud| AWS.map(|service| _ = cloud.faults.inject(service, Effect::Drop(Step::Tcp))));
        for index in 0..self.nodes.len() {
            self.nodes[index].instance.reboot();
            self.count_boot(self.nodes[index].group);
        }
        let started = Instant::now();
        while !self.nodes.iter().all(|node| node.instance.is_ready()) {
            self.forbid(Rule::BootsWithoutAws, started.elapsed() > secs(120), || {
                self.statuses(|it| !it.ready)
            });
            sleep(TICK).await;
        }
    }
}

impl Node {
    fn restart_agent(&mut self) {
        self.instance.restart_agent();
        self.spoke = Instant::now();
    }
}
