//! Everything that is true in the simulated world, and how it moves with the clock.

pub mod cluster;
mod database;
pub mod eks;
pub mod etcd;
pub mod kops;
mod kubeadm;
pub mod machine;
mod nodes;
mod operations;
mod protection;
mod referee;
pub(crate) mod rule;

use crate::cloud::{Cloud, OPERATOR};
use crate::cluster::Cluster;
use crate::etcd::Etcd;
use crate::machine::{Machine, Platter};
use crate::{Resolver, example, secs};
use agent_model::finding::Code;
use agent_ports::fault::Step;
use agent_ports::names::VolumeId;
use agent_ports::{Credential, Reply, Request};
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};
use tokio::time::Instant;
use {referee::Referee, rule::Rule};

pub struct State {
    pub cloud: Cloud,
    pub cluster: Cluster,
    pub resolver: Resolver,
    pub etcd: Etcd,
    pub kops: Option<crate::kops::Controller>,
    /// The API's name leads to these, at which nothing answers.
    pub api_blocked_at: Option<Vec<std::net::IpAddr>>,
    /// What mirrors serve, by address.
    pub web: BTreeMap<String, Vec<u8>>,
    /// The version of etcd that any snapshot is from.
    pub snapshot_version: &'static str,
    /// What etcd's members say that they are.
    pub etcd_version: &'static str,
    /// The API servers are the agents' own, and not simply there.
    pub(crate) is_managed: bool,
    /// The cluster has had every protection from its start.
    pub(crate) was_born_protected: bool,
    pub(crate) machines: BTreeMap<String, Machine>,
    /// The instances that have had a static pod.
    pub(crate) pod_hosts: BTreeSet<String>,
    pub(crate) platters: BTreeMap<VolumeId, Platter>,
    pub(crate) referee: Referee,
    /// Findings that a scenario saw raised, and those that it then saw go.
    pub raised: BTreeSet<Code>,
    pub cleared: BTreeSet<Code>,
    started: Instant,
    /// How far the wall clock has been stepped forward.
    pub clock_step: Duration,
    /// The chance that the kernel's word of a new or lost disk reaches the agent.
    pub events_arrive: f64,
    pub(crate) random: fastrand::Rng,
}

impl State {
    pub(crate) fn new(seed: u64) -> Self {
        let ca = crate::certificate("kubernetes", SystemTime::UNIX_EPOCH + secs(4_000_000_000));
        Self {
            cloud: Cloud::with_example(seed, &ca),
            cluster: Cluster::default(),
            resolver: Resolver::default(),
            etcd: Etcd::default(),
            kops: None,
            api_blocked_at: None,
            web: BTreeMap::new(),
            snapshot_version: "3.5.0",
            etcd_version: "3.5.33",
            is_managed: false,
            was_born_protected: false,
            machines: [(OPERATOR.into(), Machine::default())].into(),
            pod_hosts: BTreeSet::new(),
            platters: BTreeMap::new(),
            referee: Referee::default(),
            raised: BTreeSet::new(),
            cleared: BTreeSet::new(),
            started: Instant::now(),
            clock_step: Duration::ZERO,
            events_arrive: 0.0,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn machine(&mut self, instance: &str) -> &mut Machine {
        self.machines.get_mut(instance).unwrap()
    }

    pub fn platter(&mut self, volume: &VolumeId) -> &mut Platter {
        self.platters.entry(volume.clone()).or_default()
    }

    pub fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + secs(1_800_000_000) + self.started.elapsed() + self.clock_step
    }

    /// The time by an instance's own clock.
    pub(crate) fn now_at(&self, instance: &str) -> SystemTime {
        match self.machines[instance].clock_error {
            ahead @ 0.. => self.now() + secs(ahead.unsigned_abs()),
            behind => self.now() - secs(behind.unsigned_abs()),
        }
    }

    pub fn note_cleared(&mut self) {
        self.cleared.append(&mut self.raised);
    }

    pub(crate) fn instance_at(&self, address: &str) -> Option<&str> {
        let address: std::net::Ipv4Addr = address.parse().ok()?;
        self.pod_hosts
            .iter()
            .map(String::as_str)
            .find(|id| self.cloud.instances[*id].ipv4 == address)
    }

    /// Whether an instance finds an API server at an endpoint, or else the step that fails.
    pub(crate) fn finds_api(&mut self, instance: &str, endpoint: &str) -> Result<(), Step> {
        let host = endpoint.split(['/', ':']).nth(3).unwrap();
        let servers: Vec<String> = match host {
            "127.0.0.1" if self.kops.is_some() => {
                return self.machine(instance).runs_kops_api().then_some(()).ok_or(Step::Tcp);
            }
            _ if self.api_blocked_at.is_some() => {
                return Err(if self.api_blocked_at == Some(Vec::new()) {
                    Step::Dns
                } else {
                    Step::Tcp
                });
            }
            _ if !self.is_managed => return Ok(()),
            "127.0.0.1" => vec![instance.into()],
            _ if !host.ends_with(example::CLUSTER) => self.pod_hosts.iter().cloned().collect(),
            _ => {
                let records = self.resolver.query(&mut self.cloud.route53, None, host, "A").records;
                let is_early = records.is_empty() && self.cloud.route53.first_zone().served(host, "A").is_none();
                self.forbid(Rule::NoEarlyLookup, is_early, || {
                    format!("{instance} looked up {host} before Route 53 served it")
                });
                records.first().ok_or(Step::Dns)?;
                records
                    .iter()
                    .filter_map(|record| self.instance_at(&record.value).map(String::from))
                    .collect()
            }
        };
        servers
            .iter()
            .any(|server| self.serves_api(server))
            .then_some(())
            .ok_or(Step::Tcp)
    }

    /// A request to the API server at an endpoint that `instance` has found.
    pub(crate) fn ask_api(&mut self, instance: &str, credential: &Credential, path: &str, request: Request) -> Reply {
        if path.ends_with("/endpointslices/kubernetes") {
            let serving = Vec::from_iter(self.pod_hosts.clone().into_iter().filter(|host| self.serves_api(host)));
            let endpoints = serving
                .iter()
                .map(|host| json!({ "addresses": [self.cloud.instances[host].ipv4] }));
            self.cluster
                .objects
                .insert(path.into(), json!({ "endpoints": Vec::from_iter(endpoints) }));
        }
        // Only a control plane writes Secrets, and through its own API server.
        let encrypts = self.machines[instance]
            .pods
            .get(machine::API_SERVER)
            .and_then(|pod| pod.encrypts);
        if let (Request::Patch(_), Some(secret), Some(true)) =
            (request, path.strip_prefix("/api/v1/namespaces/"), encrypts)
        {
            self.cluster.plain_secrets.remove(&secret.replace("/secrets/", "/"));
        }
        if let (Request::Patch(_), Some(secret)) = (request, path.strip_prefix("/api/v1/namespaces/"))
            && let Some(key) = self.cluster.secret_keys.get_mut(&secret.replace("/secrets/", "/"))
            && let Some(in_use) = &self.machines[instance].pods[machine::API_SERVER].keys.for_secrets
        {
            key.clone_from(in_use);
        }
        let now = self.now();
        self.cluster.answer(credential, path, request, now)
    }

    /// Lets an instance's kernel catch up with the clock, and now and then kubelets and their pods.
    pub(crate) fn advance(&mut self, instance: &str) {
        self.advance_disks(instance);
        if self.advance_kubelet(instance) {
            self.pod_hosts
                .clone()
                .iter()
                .for_each(|host| _ = self.advance_kubelet(host));
        }
    }

    fn advance_disks(&mut self, instance: &str) {
        let attached = self.cloud.ec2.plugged(instance);
        let machine = self.machines.get_mut(instance).unwrap();
        if machine.plug(attached) && self.events_arrive > 0.0 && self.random.f64() < self.events_arrive {
            machine.agent.handle.board.disks_changed();
        }
    }

    fn advance_kubelet(&mut self, instance: &str) -> bool {
        let is_large = self.is_managed || self.cloud.faults.is_terse;
        let (now, is_managed, machine) = (self.now(), self.is_managed, self.machine(instance));
        if is_large
            && machine
                .advanced
                .is_some_and(|at| at.elapsed() < Duration::from_millis(400))
        {
            return false;
        }
        machine.advanced = Some(Instant::now());
        self.check_kubelet(instance);
        let machine = self.machine(instance);
        let finds_api = !is_managed
            || machine
                .kubelet_server()
                .is_some_and(|it| self.finds_api(instance, &it).is_ok());
        self.machines
            .get_mut(instance)
            .unwrap()
            .advance_kubelet(&mut self.cluster, finds_api, now);
        if is_managed {
            self.advance_pods(instance);
            if !self.machine(instance).pods.is_empty() {
                self.pod_hosts.insert(instance.into());
            }
        }
        true
    }
}
