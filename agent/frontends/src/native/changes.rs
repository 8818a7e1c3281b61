//! Which edits of `cluster.toml` would split or break a running cluster.
//!
//! Running nodes keep their config and new ones take the published one, so the test for each key is: can nodes with
//! the old value and nodes with the new one work together? Keys that are not named here affect only the node itself.

use super::control_plane::cluster_dns;
use super::control_plane::{api_port, dns_domain};
use super::describe::internal_domain;
use super::schema::*;
use agent_model::text::sha256_hex;
use std::collections::BTreeMap;

/// Why a key must not be changed.
#[derive(Clone, Debug, PartialEq)]
pub struct Harm {
    /// As `--allow` names it, such as `cluster.service_cidr`.
    pub key: String,
    pub why: String,
}

impl Harm {
    pub fn new(key: impl Into<String>, why: impl Into<String>) -> Self {
        Self {
            key: key.into(),
            why: why.into(),
        }
    }
}

const API_SERVER_FLAGS: &[(&str, &str)] = &[
    (
        "api-audiences",
        "API servers would reject each other's service-account tokens",
    ),
    (
        "service-account-issuer",
        "API servers would reject each other's service-account tokens",
    ),
    (
        "service-account-key-file",
        "API servers would reject each other's service-account tokens",
    ),
    (
        "service-account-signing-key-file",
        "API servers would reject each other's service-account tokens",
    ),
    (
        "client-ca-file",
        "an API server may reject the certificates of running nodes",
    ),
    (
        "encryption-provider-config",
        "API servers could not read each other's Secrets",
    ),
    ("etcd-prefix", "a new API server would see an empty cluster"),
];

const CONTROLLER_MANAGER_FLAGS: &[(&str, &str)] = &[
    (
        "allocate-node-cidrs",
        "whether a Node gets a pod CIDR would depend on which control plane leads",
    ),
    ("node-cidr-mask-size", "Nodes' pod CIDRs could overlap"),
    ("node-cidr-mask-size-ipv4", "Nodes' pod CIDRs could overlap"),
    ("node-cidr-mask-size-ipv6", "Nodes' pod CIDRs could overlap"),
];

struct Edit<'a> {
    old: &'a ClusterConfig,
    new: &'a ClusterConfig,
    harms: Vec<Harm>,
}

pub fn harms(old: &ClusterConfig, new: &ClusterConfig) -> Vec<Harm> {
    let mut edit = Edit {
        old,
        new,
        harms: Vec::new(),
    };
    edit.cluster();
    edit.network();
    edit.dns();
    edit.groups();
    if old.is_managed() != Some(false) {
        edit.control_plane();
    }
    edit.harms
}

impl<'a> Edit<'a> {
    fn must_stay<T: PartialEq>(&mut self, key: &str, value: impl Fn(&'a ClusterConfig) -> T, why: &str) {
        if value(self.old) != value(self.new) {
            self.harms.push(Harm::new(key, why));
        }
    }

    fn cluster(&mut self) {
        self.must_stay(
            "cluster.api_endpoint",
            |config| config.cluster.api_endpoint.host_and_port(),
            "new nodes cannot join unless the running API servers answer there, with a certificate for that name",
        );
        self.must_stay(
            "cluster.cloud_provider",
            |config| config.cluster.cloud_provider,
            "new Nodes stay tainted without a cloud controller, and with one the agent would fight it over routes",
        );
        self.must_stay(
            "eks.name",
            |config| config.eks.as_ref().map(|eks| &eks.name),
            "new nodes would join another cluster",
        );
        let is_checked_by_aws = self.new.eks.is_some() || self.new.cluster.cloud_provider == CloudProvider::External;
        if is_checked_by_aws {
            self.must_stay(
                "cluster.node_name",
                |config| match (config.cluster.node_name, &config.eks) {
                    (Some(naming), _) => naming,
                    (None, Some(_)) => NodeNaming::PrivateDnsName,
                    (None, None) => NodeNaming::InstanceId,
                },
                "EKS' access entry or the cloud controller may not accept the names of new Nodes",
            );
        }
    }

    fn network(&mut self) {
        self.must_stay(
            "cluster.service_cidr",
            |config| &config.cluster.service_cidr,
            "Services keep their addresses, so pods on new nodes would get the wrong name server",
        );
        if self.old.cluster.service_cidr == self.new.cluster.service_cidr {
            self.must_stay(
                "cluster.cluster_dns",
                |config| cluster_dns(&config.cluster),
                "pods on new nodes have no DNS unless a server answers at the new address",
            );
        }
        self.must_stay(
            "cluster.pod_cidr",
            |config| &config.cluster.pod_cidr,
            "running Nodes keep pod CIDRs from the old range, and a controller manager exits at those",
        );
        self.must_stay(
            "cluster.dns_domain",
            |config| dns_domain(&config.cluster),
            "pods on new nodes would look for Services in a domain that CoreDNS does not serve",
        );
        // These two differ only inside a node.
        let network = |config: &ClusterConfig| match config.cni.mode {
            CniMode::Ptp => CniMode::Bridge,
            mode => mode,
        };
        let split = "pods on old and new nodes would not reach each other";
        self.must_stay("cni.mode", network, split);
        if network(self.old) == network(self.new) {
            self.must_stay("cni.routes", ClusterConfig::routes_pods, split);
        }
    }

    fn dns(&mut self) {
        let Some(old) = &self.old.dns else { return };
        let stale = "its records would go stale as instances are replaced";
        let Some(new) = &self.new.dns else {
            return self.harms.push(Harm::new("dns", stale));
        };
        // Nothing was ever published in a zone that does not hold the cluster's names.
        let domain = internal_domain(&self.old.cluster.name);
        let zone_was_used = old.zone.as_ref().is_none_or(|zone| domain.is_within(zone));
        for (key, is_harmful) in [
            ("zone", zone_was_used && is_replaced(&old.zone, &new.zone)),
            ("zone_id", is_replaced(&old.zone_id, &new.zone_id)),
            ("visibility", is_replaced(&old.visibility, &new.visibility)),
        ] {
            if is_harmful {
                let why = "old and new nodes would publish in different zones";
                self.harms.push(Harm::new(format!("dns.{key}"), why));
            }
        }
        if old.api_internal != Some(false) && new.api_internal == Some(false) {
            self.harms.push(Harm::new("dns.api_internal", stale));
        }
        if old.api_public && !new.api_public {
            self.harms.push(Harm::new("dns.api_public", stale));
        }
    }

    fn groups(&mut self) {
        for (name, old) in &self.old.groups {
            match self.new.groups.get(name) {
                None => {
                    let why = "an instance whose user data names this group would not boot";
                    self.harms.push(Harm::new(format!("groups.{name}"), why));
                }
                Some(new) if new.role != old.role => {
                    let why = "its new instances would not take the place of its old ones";
                    self.harms.push(Harm::new(format!("groups.{name}.role"), why));
                }
                Some(_) => {}
            }
        }
        if self.old.etcd_role() == Some(Role::ControlPlane) {
            for (name, _) in self.new.groups.iter().filter(|(_, group)| group.role == Role::Etcd) {
                let why = "new control planes would no longer run etcd";
                self.harms.push(Harm::new(format!("groups.{name}.role"), why));
            }
        }
    }

    fn control_plane(&mut self) {
        self.must_stay(
            "addons.kube_proxy",
            |config| config.built_in_addons().kube_proxy,
            "Services work only while exactly one of kube-proxy and its replacement runs",
        );
        if self.old.built_in_addons().coredns && !self.new.built_in_addons().coredns {
            self.harms.push(Harm::new(
                "addons.coredns",
                "this deletes CoreDNS, and pods then resolve no names",
            ));
        }
        if self.old.cluster.api_endpoint == self.new.cluster.api_endpoint {
            self.must_stay(
                "control_plane.port",
                |config| api_port(config).ok(),
                "clients would not find a new API server on the port that they use",
            );
        }
        let [old, new] = [self.old, self.new].map(|config| &config.control_plane);
        if let Some(name) = old.extra_names.iter().find(|name| !new.extra_names.contains(name)) {
            let why = format!("clients that use {name} would reject a new API server's certificate");
            self.harms.push(Harm::new("control_plane.extra_names", why));
        }
        for (flag, why) in API_SERVER_FLAGS {
            let key = format!("control_plane.api_server_flags.{flag}");
            self.must_stay(&key, |config| config.control_plane.api_server_flags.get(*flag), why);
        }
        for (flag, why) in CONTROLLER_MANAGER_FLAGS {
            let key = format!("control_plane.controller_manager_flags.{flag}");
            self.must_stay(
                &key,
                |config| config.control_plane.controller_manager_flags.get(*flag),
                why,
            );
        }
    }
}

fn is_replaced<T: PartialEq>(old: &Option<T>, new: &Option<T>) -> bool {
    old.is_some() && new.is_some() && old != new
}

/// A digest of each value in a config, by its key. It tells which keys two configs differ in.
pub type Digests = BTreeMap<String, String>;

/// A text that is not TOML has none.
pub fn digests(config: &str) -> Digests {
    let values = values(config).into_iter();
    values.map(|(key, value)| (key, sha256_hex(value))).collect()
}

/// The keys whose values differ only in a part that no difference shows.
pub fn changed_secrets(before: &str, after: &str) -> Vec<String> {
    let before = values(before);
    let shown = |key: &str, value: &str| agent_model::redact::secrets(&format!("{key} = {value}"));
    let is_changed_secret = |(key, new): &(String, String)| {
        let old = before.get(key);
        old.is_some_and(|old| old != new && shown(key, old) == shown(key, new))
    };
    let changed = values(after).into_iter().filter(is_changed_secret);
    changed.map(|(key, _)| key).collect()
}

fn values(config: &str) -> BTreeMap<String, String> {
    let mut values = BTreeMap::new();
    let mut tables = vec![(String::new(), config.parse::<toml::Table>().unwrap_or_default())];
    while let Some((prefix, table)) = tables.pop() {
        for (key, value) in table {
            match value {
                toml::Value::Table(inner) => tables.push((format!("{prefix}{key}."), inner)),
                value => _ = values.insert(format!("{prefix}{key}"), value.to_string()),
            }
        }
    }
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLUSTER: &str = r#"
        version = 1
        cni.mode = "bridge"
        dns = { zone = "example.com", api_public = true }
        etcd.main.members = ["a"]
        control_plane.extra_names = ["k8s.example.net"]
        groups.control.role = "control-plane"
        groups.nodes.role = "worker"
        [cluster]
        name = "prod.example.com"
        kubernetes_version = "1.34.3"
        api_endpoint = "https://lb.example.com"
        service_cidr = "100.64.0.0/13"
        pod_cidr = "100.96.0.0/11"
    "#;

    #[test]
    fn each_edit_harms_the_key_that_it_changes_or_nothing() {
        let parsed = |text: &str| toml::from_str::<ClusterConfig>(text).unwrap();
        let added = |line: &str| ("version = 1", format!("version = 1\n{line}"));
        let in_cluster = |line: &str| ("[cluster]", format!("[cluster]\n{line}"));
        let replaced = |from, to: &str| (from, to.to_owned());
        for ((from, to), key) in [
            (replaced("100.64.0.0/13", "10.96.0.0/12"), "cluster.service_cidr"),
            (replaced("100.96.0.0/11", "100.96.0.0/12"), "cluster.pod_cidr"),
            (replaced("lb.example", "lbb.example"), "cluster.api_endpoint"),
            (replaced("lb.example.com", "lb.example.com:443"), ""),
            (in_cluster("dns_domain = 'a.local'"), "cluster.dns_domain"),
            (in_cluster("dns_domain = 'cluster.local'"), ""),
            (in_cluster("cluster_dns = '169.254.25.10'"), "cluster.cluster_dns"),
            (in_cluster("cluster_dns = '100.64.0.10'"), ""),
            (in_cluster("cloud_provider = 'external'"), "cluster.cloud_provider"),
            (in_cluster("node_name = 'private-dns-name'"), ""),
            (replaced("bridge", "daemonset"), "cni.mode"),
            (replaced("bridge", "ptp"), ""),
            (added("cni.routes = false"), "cni.routes"),
            (added("cni.mtu = 1400"), ""),
            (replaced("dns = ", "# "), "dns"),
            (replaced("\"example.com\"", "\"prod.example.com\""), "dns.zone"),
            (
                replaced("api_public = true", "api_public = true, zone_id = 'Z0123456789'"),
                "",
            ),
            (replaced("api_public = true", "api_public = false"), "dns.api_public"),
            (replaced("groups.nodes", "groups.workers"), "groups.nodes"),
            (replaced("\"worker\"", "\"control-plane\""), "groups.nodes.role"),
            (added("groups.db.role = 'etcd'"), "groups.db.role"),
            (added("groups.gpu.role = 'worker'"), ""),
            (added("control_plane.port = 8443"), "control_plane.port"),
            (added("control_plane.port = 6443"), ""),
            (
                replaced("k8s.example.net", "k8s.example.org"),
                "control_plane.extra_names",
            ),
            (replaced("\"k8s.example.net\"", "'a.example', 'k8s.example.net'"), ""),
            (
                added("control_plane.api_server_flags.etcd-prefix = '/a'"),
                "control_plane.api_server_flags.etcd-prefix",
            ),
            (added("control_plane.api_server_flags.v = 2"), ""),
        ] {
            let found = harms(&parsed(CLUSTER), &parsed(&CLUSTER.replace(from, &to)));
            assert_eq!(String::from_iter(found.into_iter().map(|harm| harm.key)), key, "{to}");
        }
    }

    #[test]
    fn a_change_that_redaction_hides_is_named() {
        let config =
            |secret, size| format!("size = {size}\n[a]\npassword = \"{secret}\"\nurl = \"http://me:{secret}@proxy\"");
        assert_eq!(
            changed_secrets(&config("one", 1), &config("two", 2)),
            ["a.password", "a.url"]
        );
        assert_eq!(changed_secrets(&config("one", 1), &config("one", 2)), [""; 0]);
    }
}
