//! What can be seen wrong in a whole `cluster.toml`, offline.

mod control_plane;
mod control_plane_flags;
mod etcd_settings;
mod extras;
mod kubelet;
mod kubelet_maps;
mod names;
mod protections;
mod ranges;
#[cfg(test)]
mod tests;
mod without_effect;

use super::describe;
use super::labels::may_be_set_by_kubelet;
use super::schema::*;
use crate::OLDEST_KUBERNETES;
use crate::toml_source::Source;
use agent_model::problem::Problem;
use agent_model::values::Cidrs;
use std::collections::BTreeSet;

/// AWS's default for the routes in one table. It can be raised to 1,000.
pub const ROUTE_QUOTA: u64 = 500;

pub fn version(source: &Source) -> Result<(), Problem> {
    let problem = |message: &str| source.problem(&["version"], message);
    match source
        .parse::<toml::Table>()?
        .get("version")
        .map(toml::Value::as_integer)
    {
        Some(Some(1)) => Ok(()),
        Some(Some(newer @ 2..)) => Err(problem(&format!(
            "this is version {newer}, and this agent reads only version 1"
        ))
        .suggest("the agent is the stale side: put a newer one in the image")),
        Some(_) => Err(problem("this is not a known version").suggest("write `version = 1`")),
        None => Err(problem("missing key `version`").suggest("begin the file with `version = 1`")),
    }
}

pub struct Problems {
    /// No node takes a config with one of these.
    pub errors: Vec<Problem>,
    /// Commands refuse these, but an earlier release did not, so a node takes them. Every new rule belongs here.
    pub refusals: Vec<Problem>,
    pub warnings: Vec<Problem>,
}

pub fn all(source: &Source, config: &ClusterConfig) -> Problems {
    let mut checker = Checker {
        source,
        config,
        errors: Vec::new(),
        refusals: Vec::new(),
        warnings: Vec::new(),
    };
    checker.cluster();
    checker.ranges();
    checker.dns();
    checker.cni();
    checker.eks();
    checker.containerd();
    checker.addons();
    checker.etcd();
    checker.etcd_settings();
    checker.control_plane();
    checker.control_plane_version();
    checker.control_plane_flags();
    checker.keys_without_effect();
    if config.groups.is_empty() {
        checker.error(
            &["groups"],
            "there is no group",
            "add [groups.nodes] with role = \"worker\"",
        );
    }
    for (name, group) in &config.groups {
        checker.group(name, group);
        checker.kubelet(name, group);
        checker.extras(name, group);
    }
    checker.control_plane_files();
    checker.protections();
    Problems {
        errors: checker.errors,
        refusals: checker.refusals,
        warnings: checker.warnings,
    }
}

struct Checker<'a> {
    source: &'a Source,
    config: &'a ClusterConfig,
    errors: Vec<Problem>,
    refusals: Vec<Problem>,
    warnings: Vec<Problem>,
}

impl Checker<'_> {
    /// Nobody reads past this many.
    const MOST: usize = 50;

    /// Nobody takes the config, not even a node.
    fn error(&mut self, path: &[&str], message: impl std::fmt::Display, suggestion: &str) {
        if self.errors.len() < Self::MOST {
            self.errors.push(self.source.problem(path, message).suggest(suggestion));
        }
    }

    /// Commands refuse the config, but a node still boots from it.
    fn refusal(&mut self, path: &[&str], message: impl std::fmt::Display, suggestion: &str) {
        if self.refusals.len() < Self::MOST {
            self.refusals
                .push(self.source.problem(path, message).suggest(suggestion));
        }
    }

    fn warning(&mut self, path: &[&str], message: impl std::fmt::Display, suggestion: &str) {
        if self.warnings.len() < Self::MOST {
            self.warnings
                .push(self.source.problem(path, message).suggest(suggestion));
        }
    }

    fn cluster(&mut self) {
        let cluster = &self.config.cluster;
        if cluster.kubernetes_version < OLDEST_KUBERNETES {
            let message = format!(
                "Kubernetes {} is too old for the agent to run",
                cluster.kubernetes_version
            );
            self.warning(
                &["cluster", "kubernetes_version"],
                message,
                &format!("use {OLDEST_KUBERNETES} or later"),
            );
        }
        for pods in cluster.pod_cidr.iter().flat_map(|cidrs| cidrs.iter()) {
            for services in cluster
                .service_cidr
                .iter()
                .filter(|net| net.contains(&pods) || pods.contains(net))
            {
                let message = format!("{pods} overlaps the service CIDR {services}");
                self.error(
                    &["cluster", "pod_cidr"],
                    message,
                    "give pods and services separate ranges",
                );
            }
        }
        let families = |cidrs: &Cidrs| cidrs.iter().map(|net| net.addr().is_ipv4()).collect::<BTreeSet<_>>();
        if cluster
            .pod_cidr
            .as_ref()
            .is_some_and(|pods| !families(pods).is_superset(&families(&cluster.service_cidr)))
        {
            let message = "pods lack an IP family that services have";
            self.error(
                &["cluster", "pod_cidr"],
                message,
                "give a range for each family in `service_cidr`",
            );
        }
        if super::control_plane::cluster_dns(cluster).is_none() {
            let message = "it is too small to hold the cluster DNS address, its tenth";
            self.error(
                &["cluster", "service_cidr"],
                message,
                "use a larger range, or set `cluster_dns`",
            );
        }
    }

    fn eks(&mut self) {
        let config = self.config;
        let Some(eks) = &config.eks else {
            return;
        };
        if let Err(why) = crate::eks::check_name(&eks.name) {
            self.error(&["eks", "name"], why, "take it from `aws eks list-clusters`");
        }
        let ca = crate::eks::decode_ca(&eks.certificate_authority);
        if let Err(why) = ca.and_then(|pem| Ok(agent_model::pki::parse_ca(pem.as_bytes())?)) {
            self.error(
                &["eks", "certificate_authority"],
                why,
                "take it from `aws eks describe-cluster`",
            );
        }
        if config.cni.mode != CniMode::Daemonset {
            self.error(
                &["cni", "mode"],
                "on EKS an add-on writes the CNI config",
                "use \"daemonset\"",
            );
        }
        if !config.etcd.is_empty() || config.groups.values().any(|group| group.role != Role::Worker) {
            self.error(
                &["eks"],
                "EKS runs the control plane and etcd",
                "keep only groups with role = \"worker\"",
            );
        }
    }

    fn dns(&mut self) {
        let Some(dns) = &self.config.dns else { return };
        let name = &self.config.cluster.name;
        if dns.zone.is_none() && dns.zone_id.is_none() {
            self.error(
                &["dns"],
                "it names no zone",
                "set `zone` or `zone_id`, or leave [dns] out",
            );
        }
        if let Some(zone) = dns
            .zone
            .as_ref()
            .filter(|zone| !describe::internal_domain(name).is_within(zone))
        {
            let message =
                format!("the cluster's name, {name}, is outside the zone {zone}, so nothing can be published");
            let advice = if zone.starts_with('z') && !zone.contains('.') {
                "if that is the zone's id, give it as `zone_id`"
            } else {
                "use a zone whose name is the cluster's name or a parent of it"
            };
            self.warning(&["dns", "zone"], message, advice);
        }
        if dns.ttl.is_some_and(|ttl| !(1..=86_400).contains(&ttl)) {
            self.error(&["dns", "ttl"], "it is out of range", "use 1 to 86400 seconds");
        }
    }

    fn cni(&mut self) {
        let cni = &self.config.cni;
        let generated = matches!(cni.mode, CniMode::Bridge | CniMode::Ptp);
        match (cni.mode == CniMode::Conflist, cni.conflist.is_some()) {
            (true, false) => self.error(
                &["cni", "mode"],
                "this mode needs a conflist",
                "add conflist = '''{ JSON }'''",
            ),
            (false, true) => self.error(&["cni", "conflist"], "this mode ignores it", "set mode = \"conflist\""),
            _ => {}
        }
        for (key, given) in [
            ("mtu", cni.mtu.is_some()),
            ("masquerade", cni.masquerade.is_some()),
            ("routes", cni.routes.is_some()),
        ] {
            if given && !generated {
                self.error(&["cni", key], "only the modes bridge and ptp use it", "remove it");
            }
        }
        if cni.mtu.is_some_and(|mtu| !(1280..=65_535).contains(&mtu)) {
            self.error(
                &["cni", "mtu"],
                "it is out of range",
                "use 1280 to 65535, or leave it to the interface",
            );
        }
        if generated && self.config.cluster.pod_cidr.is_none() {
            self.error(
                &["cluster", "pod_cidr"],
                "the modes bridge and ptp need it",
                "add it, like \"100.96.0.0/11\"",
            );
        }
    }

    fn containerd(&mut self) {
        let containerd = &self.config.containerd;
        self.containerd_config(&["containerd", "config"], &containerd.config);
        if containerd.logins.keys().any(|host| &**host == "_default") {
            self.error(
                &["containerd", "logins"],
                "a login is for one host",
                "name the registry or the mirror",
            );
        }
    }

    fn containerd_config(&mut self, path: &[&str], overrides: &toml::Table) {
        if overrides.contains_key("version") {
            self.error(
                &[path, &["version"]].concat(),
                "the agent chooses the format",
                "remove it",
            );
        }
        if toml::to_string(&serde_json::json!(overrides)).is_err() {
            self.error(path, "it holds nan or inf", "write a number");
        }
        let plugins = overrides
            .get("plugins")
            .and_then(toml::Value::as_table)
            .into_iter()
            .flat_map(toml::Table::keys);
        for plugin in plugins.filter(|plugin| plugin.split('.').count() < 4) {
            let advice = "write the whole name in quotes, like plugins.\"io.containerd.grpc.v1.cri\"";
            self.error(
                &[path, &["plugins", plugin]].concat(),
                "containerd refuses this plugin name",
                advice,
            );
        }
    }

    fn addons(&mut self) {
        let addons = &self.config.addons;
        if self.config.is_managed() == Some(false) && *addons != Addons::default() {
            let message = "only a control plane that the agent runs applies add-ons";
            self.error(&["addons"], message, "remove it, and install them with kubectl");
        } else if addons.kube_proxy == Some(false) && !addons.kube_proxy_config.is_empty() {
            self.warning(
                &["addons", "kube_proxy_config"],
                "kube-proxy is turned off",
                "remove it",
            );
        }
    }

    fn group(&mut self, name: &str, group: &Group) {
        self.containerd_config(&["groups", name, "containerd", "config"], &group.containerd.config);
        for label in group.labels.keys().filter(|label| !may_be_set_by_kubelet(label)) {
            let path = ["groups", name, "labels", label];
            if self.config.is_managed() == Some(false) {
                let advice = "use your own domain or node.kubernetes.io/, or set it with kubectl";
                self.error(&path, "kubelet refuses to start with this label", advice);
            } else if &**label == agent_clients::kube::ROLE_LABEL {
                self.error(&path, "the agent knows its control planes by this label", "remove it");
            }
        }
        if group
            .sysctls
            .iter()
            .any(|(key, value)| &**key == "net.ipv4.ip_forward" && value.0 != "1")
        {
            self.warning(
                &["groups", name, "sysctls", "net.ipv4.ip_forward"],
                "pods need forwarding",
                "remove it",
            );
        }
        let mut taints = BTreeSet::new();
        for taint in group
            .taints
            .iter()
            .flatten()
            .filter(|taint| !taints.insert((&taint.key, &taint.effect)))
        {
            let message = format!("{}:{} is there twice", taint.key, taint.effect);
            self.error(&["groups", name, "taints"], message, "keep one");
        }
        if group.role == Role::Etcd && self.config.etcd.is_empty() {
            self.error(
                &["groups", name, "role"],
                "there is no etcd cluster to run",
                "add [etcd.main]",
            );
        }
        if group.publish_dns && self.config.dns.is_none() {
            self.error(
                &["groups", name, "publish_dns"],
                "there is no zone to publish in",
                "add [dns]",
            );
        }
    }
}
