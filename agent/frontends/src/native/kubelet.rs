//! kubelet's config and flags, for a node of a `cluster.toml`.

use super::control_plane::{cluster_dns, dns_domain};
use super::protections::STRONG_CIPHERS;
use super::schema::*;
use agent_clients::kube::ROLE_LABEL;
use agent_model::plan::{Instance, KubeletSpec, Login};
use agent_model::protections::{Protection, Protections};
use agent_model::{json, render};
use agent_ports::{NetworkLimits, Resources, paths};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::net::IpAddr;

/// kubelet's own on Linux. It drops all of them if it is given any.
const HARD_EVICTIONS: [(&str, &str); 5] = [
    ("memory.available", "100Mi"),
    ("nodefs.available", "10%"),
    ("nodefs.inodesFree", "5%"),
    ("imagefs.available", "15%"),
    ("imagefs.inodesFree", "5%"),
];

/// Threads count too. It stops a fork bomb, and leaves room for a large JVM.
const PROCESSES_PER_POD: u32 = 16_384;

pub struct Kubelet<'a> {
    pub config: &'a ClusterConfig,
    pub group: &'a Group,
    pub instance: &'a Instance,
    pub name: &'a str,
    pub login: &'a Login,
    pub protections: &'a Protections,
}

impl Kubelet<'_> {
    pub fn spec(&self, resources: Resources, network: Option<NetworkLimits>) -> Result<KubeletSpec, String> {
        Ok(KubeletSpec {
            config: self.settings(resources, network)?,
            flags: self.flags(),
            ecr_provider: self.ecr_provider().map(|(_, program)| program.into()),
            given: None,
        })
    }

    fn asks_for_its_certificate(&self) -> bool {
        matches!(self.login, Login::BootstrapToken(_))
    }

    fn settings(&self, resources: Resources, network: Option<NetworkLimits>) -> Result<Value, String> {
        let Self { group, instance, .. } = self;
        let by_network = if group.max_pods_from_network {
            Some(
                network
                    .ok_or("the instance type's network limits are not known")?
                    .most_pods(),
            )
        } else {
            None
        };
        let max_pods = group.kubelet.get("maxPods").and_then(toml::Value::as_integer);
        let max_pods = max_pods.or(by_network).unwrap_or(110);
        let mut settings = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": { "anonymous": { "enabled": false } },
            "cgroupDriver": "systemd",
            "containerRuntimeEndpoint": format!("unix://{}", paths::CONTAINERD_SOCKET),
            "healthzBindAddress": "127.0.0.1",
            "healthzPort": 10248,
            // A small instance must still be able to run pods.
            "kubeReserved": render::kubelet::reserved(resources.cpus, max_pods.unsigned_abs(), resources.memory_mib / 4),
            "providerID": format!("aws:///{}/{}", instance.zone, instance.id),
            "readOnlyPort": 0,
            "staticPodPath": paths::STATIC_PODS,
        });
        json::merge(&mut settings, self.settings_of_role());
        if let Some(pods) = by_network {
            settings["maxPods"] = pods.into();
        }
        // kubelet refuses some mixtures of these. Ubuntu lets nothing delay a shutdown for longer.
        if !group
            .kubelet
            .keys()
            .any(|field| field.starts_with("shutdownGracePeriod"))
        {
            let grace = json!({ "shutdownGracePeriod": "30s", "shutdownGracePeriodCriticalPods": "10s" });
            json::merge(&mut settings, grace);
        }
        if group.kubelet.contains_key("evictionHard") {
            settings["evictionHard"] = json!(BTreeMap::from(HARD_EVICTIONS));
        }
        if self.protections.contains(&Protection::KubeletHardening) {
            let hardening = json!({
                "seccompDefault": true,
                "podPidsLimit": PROCESSES_PER_POD,
                "protectKernelDefaults": true,
                "tlsCipherSuites": STRONG_CIPHERS,
            });
            json::merge(&mut settings, hardening);
        }
        let given = serde_json::to_value(&group.kubelet).map_err(|error| error.to_string())?;
        json::merge(&mut settings, given);
        if self.protections.contains(&Protection::NodeCertificates) && group.role != Role::Etcd {
            let signed_for_it = json!({
                "rotateCertificates": false,
                "serverTLSBootstrap": false,
                "tlsCertFile": format!("{}.crt", paths::KUBELET_OWN_SERVING_PAIR),
                "tlsPrivateKeyFile": format!("{}.key", paths::KUBELET_OWN_SERVING_PAIR),
            });
            json::merge(&mut settings, signed_for_it);
        }
        Ok(settings)
    }

    fn settings_of_role(&self) -> Value {
        let cluster = &self.config.cluster;
        match self.group.role {
            // With no API server to authorise its clients, kubelet serves nobody.
            Role::Etcd => json!({
                "authentication": { "webhook": { "enabled": false } },
                "authorization": { "mode": "AlwaysAllow" },
                "enableServer": false,
            }),
            Role::ControlPlane | Role::Worker => json!({
                "authentication": { "webhook": { "enabled": true }, "x509": { "clientCAFile": paths::CLUSTER_CA } },
                "authorization": { "mode": "Webhook" },
                "clusterDNS": Vec::from_iter(cluster_dns(cluster)),
                "clusterDomain": dns_domain(cluster),
                "registerWithTaints": self.taints(),
                "rotateCertificates": self.asks_for_its_certificate(),
            }),
        }
    }

    fn taints(&self) -> Vec<Value> {
        let given = self.group.taints.as_ref();
        let mut taints = Vec::from_iter(given.into_iter().flatten().map(|taint| json!(taint)));
        // An empty list can only mean that there is to be none.
        let is_declined =
            given.is_some_and(Vec::is_empty) || self.config.protections.control_plane_taint == Some(false);
        let is_there = taints
            .iter()
            .any(|taint| taint["key"] == ROLE_LABEL && taint["effect"] == "NoSchedule");
        if self.group.role == Role::ControlPlane && !is_declined && !is_there {
            taints.insert(0, json!({ "key": ROLE_LABEL, "effect": "NoSchedule" }));
        }
        taints
    }

    /// The directory and the name of ECR's credential provider.
    fn ecr_provider(&self) -> Option<(&str, &str)> {
        self.group.ecr_credential_provider.as_ref()?.rsplit_once('/')
    }

    fn labels(&self) -> String {
        let Self { group, instance, .. } = self;
        let mut labels = BTreeMap::from([
            ("topology.kubernetes.io/region", &*instance.region),
            ("topology.kubernetes.io/zone", &*instance.zone),
        ]);
        if let Some(kind) = &instance.instance_type {
            labels.insert("node.kubernetes.io/instance-type", kind);
        }
        let own = group
            .labels
            .iter()
            .filter(|(key, _)| super::labels::may_be_set_by_kubelet(key));
        labels.extend(own.map(|(key, value)| (&**key, &**value)));
        Vec::from_iter(labels.iter().map(|(key, value)| format!("{key}={value}"))).join(",")
    }

    fn flags(&self) -> BTreeMap<String, String> {
        let cluster = &self.config.cluster;
        let mut flags = BTreeMap::from([
            ("config", paths::KUBELET_CONFIG.to_owned()),
            ("hostname-override", self.name.into()),
        ]);
        let addresses = self.instance.addresses();
        let of_family = |range: ipnet::IpNet| addresses.iter().find(|ip| ip.is_ipv4() == range.addr().is_ipv4());
        let node_ips = Vec::from_iter(cluster.service_cidr.iter().filter_map(of_family).map(IpAddr::to_string));
        if !node_ips.is_empty() {
            flags.insert("node-ip", node_ips.join(","));
        }
        if self.group.role != Role::Etcd {
            flags.insert("node-labels", self.labels());
            flags.insert("kubeconfig", paths::KUBECONFIG.into());
            if self.asks_for_its_certificate() {
                flags.insert("bootstrap-kubeconfig", paths::BOOTSTRAP_KUBECONFIG.into());
            }
            if cluster.cloud_provider == CloudProvider::External {
                flags.insert("cloud-provider", "external".into());
            }
        }
        if let Some((directory, _)) = self.ecr_provider() {
            flags.insert("image-credential-provider-config", paths::CREDENTIAL_PROVIDERS.into());
            flags.insert("image-credential-provider-bin-dir", format!("{directory}/"));
        }
        flags.extend(
            self.group
                .kubelet_flags
                .iter()
                .map(|(flag, value)| (&**flag, value.0.clone())),
        );
        if let Some(given) = flags.get_mut("eviction-hard") {
            *given = with_usual_evictions(given);
        }
        flags.into_iter().map(|(flag, value)| (flag.into(), value)).collect()
    }
}

fn with_usual_evictions(flag: &str) -> String {
    let missing = HARD_EVICTIONS.iter().filter(|(signal, _)| !flag.contains(signal));
    let mut thresholds = Vec::from_iter(missing.map(|(signal, level)| format!("{signal}<{level}")));
    thresholds.extend(flag.split_terminator(',').map(String::from));
    thresholds.join(",")
}
