//! Static pods: kubelet runs what the manifests say, once their host paths exist.

use super::Machine;
use super::systemd::{CONTAINERD, KUBELET};
use crate::State;
use crate::etcd::Process;
use agent_ports::paths;
use serde_json::Value;
use std::collections::BTreeSet;
use std::time::Duration;
use tokio::time::Instant;

pub const API_SERVER: &str = "kube-apiserver";

pub struct Pod {
    manifest: Vec<u8>,
    pub(crate) spec: Value,
    since: Instant,
    pub is_running: bool,
    pub etcd: Option<Process>,
    /// For an API server with a key for Secrets, whether it encrypts or only decrypts.
    pub encrypts: Option<bool>,
    pub(crate) keys: KeysAtStart,
    /// The hosts file as it was when another file took its name. A mount stays with the old one.
    pub(crate) old_hosts: Option<String>,
}

/// The keys of a program, by their names. Those that it reads only at start stay as they were then.
#[derive(Clone, Default)]
pub struct KeysAtStart {
    pub(crate) accepted: BTreeSet<String>,
    /// What it signs tokens or encrypts Secrets with.
    pub(crate) used: BTreeSet<String>,
    pub(crate) for_secrets: Option<String>,
}

impl Machine {
    pub(crate) fn etcd_on(&self, port: u16) -> Option<&Process> {
        self.pods
            .values()
            .find_map(|pod| pod.etcd.as_ref().filter(|it| it.port == port))
    }

    pub fn runs(&self, pod: &str) -> bool {
        self.pods.get(pod).is_some_and(|pod| pod.is_running)
    }

    pub(crate) fn hosts_seen_by(&self, etcd: Option<&Process>) -> Option<String> {
        let pod = self
            .pods
            .values()
            .find(|pod| etcd.is_some() && pod.etcd.as_ref() == etcd);
        pod.and_then(|pod| pod.old_hosts.clone())
            .or_else(|| self.text(paths::ETCD_HOSTS))
            .filter(|_| !self.is_cut_off)
    }
}

impl State {
    pub(crate) fn advance_pods(&mut self, instance: &str) {
        let machine = self.machine(instance);
        if machine.is_up(KUBELET) && machine.is_up(CONTAINERD) {
            let names = machine.list(paths::STATIC_PODS);
            let names: Vec<&str> = names.iter().filter_map(|name| name.strip_suffix(".yaml")).collect();
            let manifest = |name: &str| {
                machine
                    .files
                    .get(&format!("{}/{name}.yaml", paths::STATIC_PODS))
                    .map(|it| &it.bytes)
            };
            machine.pods.retain(|name, pod| manifest(name) == Some(&pod.manifest));
            for name in names {
                machine.pods.entry(name.into()).or_insert_with(|| {
                    let manifest = manifest(name).unwrap().clone();
                    let spec = serde_json::from_slice::<Value>(&manifest).unwrap()["spec"].take();
                    Pod {
                        manifest,
                        spec,
                        since: Instant::now(),
                        is_running: false,
                        etcd: None,
                        encrypts: None,
                        keys: KeysAtStart::default(),
                        old_hosts: None,
                    }
                });
            }
            let is_due = |pod: &Pod| !pod.is_running && pod.since.elapsed() > Duration::from_secs(2);
            let due: Vec<String> = machine
                .pods
                .iter()
                .filter(|(_, pod)| is_due(pod))
                .map(|(name, _)| name.clone())
                .collect();
            due.iter().for_each(|name| self.start_pod(instance, name));
        }
        let members: Vec<_> = self
            .machine(instance)
            .pods
            .iter()
            .filter_map(|(name, it)| Some((name.clone(), it.etcd.clone()?)))
            .collect();
        for (name, etcd) in members {
            // A container has a mount of its own, which unmounting on the host does not end (mount_namespaces(7)).
            let machine = self.machine(instance);
            let mut disks = machine.disks.iter();
            let has_disk =
                disks.any(|(volume, disk)| etcd.data.contains(&**volume) && !machine.shut_down.contains(&disk.number));
            if !has_disk || !self.etcd.clusters[&etcd.cluster].members.contains_key(&etcd.member) {
                self.machine(instance).pods.remove(&name);
            }
        }
    }

    fn start_pod(&mut self, instance: &str, name: &str) {
        let spec = self.machine(instance).pods[name].spec.clone();
        let exists = |state: &mut Self, path: &Value| match (path["path"].as_str().unwrap(), path["type"].as_str()) {
            (path, Some("File")) => matches!(state.read_file(instance, path), Ok(Some(_))),
            (path, Some("Directory")) => state.list_files(instance, path).is_ok_and(|names| !names.is_empty()),
            _ => true,
        };
        let can_mount = spec["volumes"]
            .as_array()
            .into_iter()
            .flatten()
            .all(|it| exists(self, &it["hostPath"]));
        let config = spec["containers"][0]["command"][1]
            .as_str()
            .and_then(|it| it.strip_prefix("--config-file="));
        // kubernetes/kubeadm, issue 1350.
        let signers = spec["signingFile"]
            .as_str()
            .and_then(|path| self.machine(instance).text(path));
        let has_bundle = signers.is_some_and(|pem| pem.matches("BEGIN CERTIFICATE").count() != 1);
        let complaint = has_bundle.then(|| "error reading CA cert file: expected 1 certificate".to_owned());
        let started = match (
            self.machine(instance).broken_pods.get(name).cloned().or(complaint),
            config,
        ) {
            _ if !can_mount => Err(None),
            (Some(why), _) => Err(Some(why)),
            (None, Some(config)) => self.start_etcd(instance, config).map(Some).map_err(Some),
            (None, None) => Ok(None),
        };
        let has_key = spec["given"].to_string().contains("encryption-provider-config");
        let config = self
            .machine(instance)
            .text(paths::ENCRYPTION_CONFIG)
            .filter(|_| has_key);
        let encrypts = config.map(|config| config.find("secretbox") < config.find("identity"));
        if name == API_SERVER && started.is_ok() {
            self.check_api_server(instance, encrypts);
        }
        let keys = self.keys_at_start(instance, name);
        let machine = self.machine(instance);
        if let Err(Some(why)) = &started {
            let log = format!("{}/kube-system_{name}-{instance}_1/main/0.log", paths::POD_LOGS);
            machine.write(&log, &format!("2027-01-15T08:00:00Z stderr F {why}\n"));
        }
        *machine.pod_starts.entry(name.into()).or_default() += u32::from(started.is_ok());
        let pod = machine.pods.get_mut(name).unwrap();
        (pod.encrypts, pod.keys) = (encrypts, keys);
        (pod.since, pod.is_running, pod.etcd, pod.old_hosts) =
            (Instant::now(), started.is_ok(), started.ok().flatten(), None);
    }

    /// Whether an instance's API server runs, and finds a quorum at one of its etcd servers.
    pub(crate) fn serves_api(&mut self, instance: &str) -> bool {
        let machine = self.machine(instance);
        let Some(pod) = machine.pods.get(API_SERVER).filter(|pod| pod.is_running) else {
            return false;
        };
        let (servers, hosts) = (
            pod.spec["etcd"].clone(),
            pod.old_hosts.clone().or(machine.text(paths::ETCD_HOSTS)),
        );
        servers.as_array().unwrap().iter().any(|url| {
            let (host, port) = url
                .as_str()
                .unwrap()
                .trim_start_matches("https://")
                .split_once(':')
                .unwrap();
            let address = hosts
                .iter()
                .flat_map(|it| it.lines())
                .find_map(|it| it.strip_suffix(host)?.strip_suffix(' '));
            let found = self.etcd_for(instance, address.unwrap_or(host), port.parse().unwrap());
            found.is_some_and(|(host, etcd)| self.has_quorum(&host, &etcd))
        })
    }

    /// The member that an instance finds at an address.
    pub(crate) fn etcd_for(&self, instance: &str, address: &str, port: u16) -> Option<(String, Process)> {
        match address {
            "127.0.0.1" => Some((instance.into(), self.machines[instance].etcd_on(port)?.clone())),
            _ => self
                .etcd_at(address, port)
                .filter(|_| !self.machines[instance].is_cut_off),
        }
    }
}
