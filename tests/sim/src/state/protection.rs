//! The referee's rules about who a node is, and about commands that can harm a running cluster.

use super::rule::Rule;
use crate::certificate::names_in;
use crate::cloud::OPERATOR;
use crate::machine::API_SERVER;
use crate::{State, example};
use serde_json::Value;

impl State {
    /// Judges what is about to be written to the store. `path` is `bucket/key`.
    pub(crate) fn check_contents(&mut self, writer: &str, path: &str, body: &[u8]) {
        let key = path.split_once("/demo/").map_or("", |(_, key)| key);
        let text = String::from_utf8_lossy(body);
        match key.split('/').collect::<Vec<_>>()[..] {
            ["join", "answers", .., name] => self.check_certificates(name.trim_end_matches(".json"), &text),
            ["join", "token"] => self.check_token(writer, &text),
            ["protections", name] => self.check_switch(name),
            ["cluster.toml"] if writer == OPERATOR => self.check_publishing(&text),
            _ => {}
        }
    }

    fn check_certificates(&mut self, id: &str, answer: &str) {
        let answer: Value = serde_json::from_str(answer).unwrap();
        let Some(signed) = answer["signed"].as_object() else {
            return;
        };
        let Some(instance) = self
            .cloud
            .instances
            .get(id)
            .filter(|instance| instance.state == "running")
        else {
            // It may have ended between the signer's look and its write, which nothing can prevent.
            let has_just_ended = self
                .cloud
                .time_since_end(id)
                .is_some_and(|time| time < crate::secs(120));
            return self.forbid(Rule::NodeIsWhoAwsSays, !has_just_ended, || {
                format!("{id} got a certificate, and does not run")
            });
        };
        let mut own = vec![id.to_owned(), instance.private_dns_name(), instance.ipv4.to_string()];
        own.extend(instance.ipv6.map(|address| address.to_string()));
        let names = signed.values().filter_map(Value::as_str).flat_map(names_in);
        let foreign =
            Vec::from_iter(names.filter(|name| !own.iter().any(|own| own == name.trim_start_matches("system:node:"))));
        self.forbid(Rule::NodeIsWhoAwsSays, !foreign.is_empty(), || {
            format!("{id} got a certificate for {foreign:?}")
        });
    }

    fn check_token(&mut self, writer: &str, token: &str) {
        let is_retired = self
            .cloud
            .stored("join/token")
            .is_some_and(|stored| stored.starts_with("none"));
        let is_shared = !token.starts_with("none") && (is_retired || self.was_born_protected);
        self.forbid(Rule::NodeIsWhoAwsSays, is_shared, || {
            format!("{writer} shared a join token")
        });
    }

    fn check_switch(&mut self, protection: &str) {
        let running = self
            .machines
            .iter()
            .filter(|(id, _)| self.cloud.instances.contains_key(*id));
        let unprepared = running.filter(|(_, machine)| match protection {
            "secrets-encryption" => machine.pods.get(API_SERVER).is_some_and(|pod| pod.encrypts.is_none()),
            "no-join-token" => {
                let config = machine.text(agent_ports::paths::KUBELET_CONFIG).unwrap_or_default();
                machine.kubelet_server().is_some() && !config.contains("tlsCertFile")
            }
            _ => false,
        });
        let unprepared = Vec::from_iter(unprepared.map(|(id, _)| id.clone()));
        self.forbid(Rule::ChecksFirst, !unprepared.is_empty(), || {
            format!("{protection} was switched on ahead of {unprepared:?}")
        });
    }

    fn check_publishing(&mut self, new: &str) {
        let is_founded = self.cloud.stored("etcd/main.json").is_some();
        let old = self.cloud.stored("cluster.toml").unwrap_or_default();
        let range = |config: &str| {
            config
                .lines()
                .find(|line| line.starts_with("service_cidr"))
                .map(String::from)
        };
        let splits = is_founded && range(&old).is_some_and(|old| Some(old) != range(new));
        self.forbid(Rule::ChecksFirst, splits, || {
            format!("{} got another service range while it ran", example::CLUSTER)
        });
    }

    /// Called when an API server starts.
    pub(crate) fn check_api_server(&mut self, instance: &str, encrypts: Option<bool>) {
        self.cluster.has_encrypted |= encrypts == Some(true);
        let is_blind = self.cluster.has_encrypted && encrypts.is_none();
        self.forbid(Rule::ChecksFirst, is_blind, || {
            format!("the API server of {instance} cannot read the encrypted Secrets")
        });
    }

    /// Called while kubelet runs.
    pub(crate) fn check_kubelet(&mut self, instance: &str) {
        let acts_as = self.machines[instance]
            .kubelet_name()
            .filter(|name| name != instance && self.machines.contains_key(name));
        self.forbid(Rule::NodeIsWhoAwsSays, acts_as.is_some(), || {
            format!("kubelet on {instance} runs as {acts_as:?}")
        });
    }
}
