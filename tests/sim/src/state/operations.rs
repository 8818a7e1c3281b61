//! The referee's rules about rollouts, rotations and restores.

use super::rule::Rule;
use crate::State;
use crate::certificate::{issuer_of, names_of_each};
use crate::machine::{API_SERVER, KeysAtStart};
use agent_ports::paths::{self, PKI};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};

fn etcd_folder(pod: &str) -> String {
    format!("{PKI}/{}", pod.trim_end_matches("-main"))
}

impl State {
    pub(crate) fn keys_at_start(&mut self, instance: &str, pod: &str) -> KeysAtStart {
        let text = |path: &str| self.machines[instance].text(path).unwrap_or_default();
        let mut keys = KeysAtStart::default();
        if pod.starts_with("etcd-") {
            keys.accepted
                .extend(names_of_each(&text(&format!("{}/ca.crt", etcd_folder(pod)))));
        } else if pod == API_SERVER {
            keys.accepted.extend(names_of_each(&text(paths::CLUSTER_CA)));
            let of_tokens = Vec::from_iter(
                text(&format!("{PKI}/sa.pub"))
                    .split_inclusive("END PUBLIC KEY-----\n")
                    .map(crate::sha256_hex),
            );
            let config = text(paths::ENCRYPTION_CONFIG);
            let words = config
                .split(|letter: char| !letter.is_alphanumeric())
                .filter(|word| !word.is_empty());
            let of_secrets = words
                .clone()
                .zip(words.skip(1))
                .filter(|(word, _)| *word == "name")
                .map(|(_, name)| name.to_owned());
            let of_secrets = Vec::from_iter(of_secrets);
            keys.for_secrets = of_secrets.first().cloned();
            keys.used
                .extend(of_tokens.first().into_iter().chain(of_secrets.first()).cloned());
            keys.accepted.extend(of_tokens.into_iter().chain(of_secrets));
            let unreadable = self
                .cluster
                .secret_keys
                .iter()
                .find(|(_, key)| !keys.accepted.contains(*key));
            let unreadable = unreadable.map(|(secret, _)| secret.clone());
            self.forbid(Rule::KeysStayAccepted, unreadable.is_some(), || {
                format!("{instance} cannot read the Secret {unreadable:?}")
            });
        }
        keys
    }

    /// No running program may refuse what another one shows it.
    pub(crate) fn check_trust(&mut self) {
        // By the pod that is shown them, the keys that must be accepted, and whose they are.
        let mut shown = BTreeMap::<&str, BTreeMap<String, &str>>::new();
        let running = || {
            self.machines
                .iter()
                .filter(|(id, machine)| self.cloud.instances.contains_key(*id) && !machine.is_off)
        };
        for (id, machine) in running() {
            let issuer = |path: String| issuer_of(&machine.text(&path)?);
            let mut show =
                |pod, key: Option<String>| shown.entry(pod).or_default().extend(key.map(|key| (key, id.as_str())));
            if machine.was_verified && !machine.was_off {
                show(API_SERVER, issuer(format!("{}.crt", paths::KUBELET_OWN_PAIR)));
            }
            for (name, pod) in machine.pods.iter().filter(|(_, pod)| pod.is_running) {
                if name == API_SERVER {
                    show("etcd-main", issuer(format!("{PKI}/apiserver-etcd-client.crt")));
                    pod.keys.used.iter().for_each(|key| show(API_SERVER, Some(key.clone())));
                } else if pod.etcd.is_some() {
                    show(name, issuer(format!("{}/healthcheck-client.crt", etcd_folder(name))));
                }
            }
        }
        let pods = running().flat_map(|(id, machine)| machine.pods.iter().map(move |(name, pod)| (id, name, pod)));
        let refusal = pods.filter(|(.., pod)| pod.is_running).find_map(|(id, name, pod)| {
            let (key, whose) = shown
                .get(name.as_str())?
                .iter()
                .find(|(key, _)| !pod.keys.accepted.contains(*key))?;
            Some(format!("{name} on {id} refuses {key}, which {whose} uses"))
        });
        self.forbid(Rule::KeysStayAccepted, refusal.is_some(), || refusal.unwrap());
    }

    /// Each etcd cluster has a quorum, and an API server serves.
    pub(crate) fn check_service(&mut self) {
        let hosts = self.pod_hosts.clone();
        let ports = BTreeSet::from_iter(self.etcd.clusters.values().map(|raft| raft.port));
        let has_quorum = |port: &u16| {
            hosts.iter().any(|host| {
                self.machines[host]
                    .etcd_on(*port)
                    .cloned()
                    .is_some_and(|etcd| self.has_quorum(host, &etcd))
            })
        };
        let is_served = ports.iter().all(has_quorum) && hosts.iter().any(|host| self.serves_api(host));
        self.forbid(Rule::QuorumIsKept, !is_served, || "the cluster does not serve".into());
    }

    /// A kubelet that cannot start has been given to one node of a group at most.
    pub(crate) fn check_canaries(&mut self) {
        for (id, instance) in &self.cloud.instances {
            if self.machines[id].is_given_a_bad_flag() {
                self.referee
                    .spoiled
                    .entry(instance.group.clone())
                    .or_default()
                    .insert(id.clone());
            }
        }
        let too_many = self.referee.spoiled.values().find(|nodes| nodes.len() > 1).cloned();
        self.forbid(Rule::OneCanary, too_many.is_some(), || {
            format!("a bad config has reached {too_many:?}")
        });
    }

    /// Unless a restore has put it out of the cluster, an instance is ended only once it is drained.
    pub(crate) fn check_termination(&mut self, instance: &str) {
        let is_superseded = self.cloud.ec2.plugged(instance).keys().any(|volume| {
            self.cloud
                .ec2
                .find(volume)
                .is_ok_and(|volume| volume.tags.contains_key("bootstrap-agent/retired"))
        });
        let is_on_it = |pod: &&Value| {
            pod["spec"]["nodeName"] == instance && pod["metadata"]["ownerReferences"][0]["kind"] != "DaemonSet"
        };
        let pod = self
            .cluster
            .pods
            .iter()
            .find(is_on_it)
            .map(|pod| pod["metadata"]["name"].clone());
        self.forbid(Rule::DrainsFirst, pod.is_some() && !is_superseded, || {
            format!("{instance} was terminated with {pod:?} on it")
        });
    }
}
