//! What kubelet does: it reads its credentials once, bootstraps, registers once, and reports.

use super::Machine;
use super::systemd::{CONTAINERD, KUBELET};
use crate::certificate::expiry;
use crate::cluster::{Cluster, KubeNode};
use agent_ports::paths;
use base64::prelude::*;
use std::time::{Duration, SystemTime};
use tokio::time::Instant;

#[derive(Default)]
pub(super) struct Progress {
    process: Option<Instant>,
    token: Option<String>,
    has_certificate: bool,
    registered: bool,
    found_empty_file: bool,
}

impl Machine {
    pub(super) fn kubelet_crash(&self) -> Option<String> {
        if !self.swaps.is_empty() {
            return Some("running with swap on is not supported".into());
        }
        let (unit_text, _) = self.services[KUBELET].running.as_ref()?;
        if unit_text.contains("--no-such-flag") {
            return Some("failed to parse kubelet flag: unknown flag: --no-such-flag".into());
        }
        if self.kubelet.found_empty_file {
            return Some("failed to find any PEM data in certificate input".into());
        }
        let has_credentials = self.kubelet.has_certificate || self.kubelet.token.is_some();
        (unit_text.contains("--kubeconfig") && !has_credentials).then(|| "unable to load bootstrap kubeconfig".into())
    }

    pub(crate) fn is_given_a_bad_flag(&self) -> bool {
        let running = self.services[KUBELET].running.as_ref();
        running.is_some_and(|(unit_text, _)| unit_text.contains("--no-such-flag"))
    }

    /// The name under which a running kubelet speaks.
    pub(crate) fn kubelet_name(&self) -> Option<String> {
        let (unit_text, _) = self.services[KUBELET].running.as_ref()?;
        let (_, rest) = unit_text.split_once("--hostname-override=")?;
        rest.split_whitespace().next().map(String::from)
    }

    /// The API server that a running kubelet talks to.
    pub(crate) fn kubelet_server(&self) -> Option<String> {
        self.services[KUBELET].running.as_ref()?;
        let file = self
            .text(paths::KUBECONFIG)
            .filter(|_| self.kubelet.has_certificate)
            .or(self.kubelet.token.clone())?;
        Some(file.split_once("\"server\": \"")?.1.split('"').next()?.into())
    }

    pub(crate) fn advance_kubelet(&mut self, cluster: &mut Cluster, finds_api: bool, now: SystemTime) {
        let Some((unit_text, since)) = &self.services[KUBELET].running else {
            return;
        };
        let (since, joins, external) = (
            *since,
            unit_text.contains("--kubeconfig"),
            unit_text.contains("--cloud-provider=external"),
        );
        if self.kubelet.process != Some(since) || self.crash(KUBELET).is_some() {
            let own = || self.text(&format!("{}.crt", paths::KUBELET_OWN_PAIR));
            let certificate = self
                .text(paths::KUBELET_CERTIFICATE)
                .or_else(own)
                .and_then(|pem| expiry(&pem));
            let has_certificate =
                certificate.is_some_and(|expiry| expiry > now) && self.is_empty(paths::KUBECONFIG) == Some(false);
            let given = self.files.get(crate::kops::KUBECONFIG);
            let embedded = given.and_then(|file| embedded_expiry(&file.bytes));
            let uses_role = given.is_some_and(|file| file.text().contains("\"exec\""));
            let has_certificate = has_certificate || uses_role || embedded.is_some_and(|expiry| expiry > now);
            let token = self.text(paths::BOOTSTRAP_KUBECONFIG);
            let found_empty_file = self.make_serving_pair() || self.is_empty(paths::KUBELET_CERTIFICATE) == Some(true);
            self.kubelet = Progress {
                process: Some(since),
                token,
                has_certificate,
                registered: false,
                found_empty_file,
            };
        }
        if !finds_api || !self.is_up(KUBELET) || since.elapsed() < Duration::from_secs(3) || !joins {
            return;
        }
        let has_good_token = || {
            self.kubelet
                .token
                .iter()
                .filter_map(|file| file.split_once("\"token\": \"")?.1.split('"').next())
                .any(|token| cluster.accepts_token(token, now))
        };
        let unit_text = self.services[KUBELET].running.as_ref().map_or("", |it| &it.0);
        let name = &unit_text
            .split("--hostname-override=")
            .nth(1)
            .and_then(|it| it.split(' ').next())
            .unwrap_or_default()
            .to_owned();
        if !self.kubelet.has_certificate && has_good_token() && cluster.approves_certificates {
            let server = self
                .kubelet
                .token
                .as_ref()
                .and_then(|file| file.lines().find(|line| line.contains("\"server\"")));
            let kubeconfig = format!(
                r#"{{"current-context": "k", "contexts": [{{"name": "k", "context": {{"cluster": "k", "user": "k"}}}}], "clusters": [{{"name": "k", "cluster": {{{}, "certificate-authority": "{}"}}}}], "users": [{{"name": "k", "user": {{"client-certificate": "{certificate}", "client-key": "{certificate}"}}}}]}}"#,
                server.unwrap_or_default(),
                paths::CLUSTER_CA,
                certificate = paths::KUBELET_CERTIFICATE,
            );
            self.write_unsynced(paths::KUBECONFIG, &kubeconfig);
            self.write_unsynced(
                paths::KUBELET_CERTIFICATE,
                &crate::certificate(&format!("system:node:{name}"), now + crate::secs(365 * 86_400)),
            );
            self.kubelet.has_certificate = true;
        }
        if !self.kubelet.has_certificate || !cluster.accepts_certificates || cluster.role != crate::eks::Mapping::Node {
            return;
        }
        if !std::mem::replace(&mut self.kubelet.registered, true) {
            let taints = Vec::from_iter(
                (external && !cluster.has_cloud_controller)
                    .then(|| "node.cloudprovider.kubernetes.io/uninitialized".into()),
            );
            cluster.writes += 1;
            cluster.nodes.entry(name.into()).or_insert(KubeNode {
                taints,
                serial: cluster.writes,
                ..KubeNode::default()
            });
        }
        let Some(node) = cluster.nodes.get_mut(name) else {
            return;
        };
        if node.pod_cidr.is_none() && cluster.allocates_cidrs {
            node.pod_cidr = Some(format!(
                "100.{}.{}.0/24",
                96 + cluster.cidrs_given / 256,
                cluster.cidrs_given % 256
            ));
            cluster.cidrs_given += 1;
        }
        node.message = match () {
            () if !self.is_up(CONTAINERD) => "container runtime is down",
            () if !self.has_cni_config() => "reason:NetworkPluginNotReady message:cni plugin not initialized",
            () if self.pleg_is_stuck => "PLEG is not healthy",
            () => "",
        }
        .into();
        node.kubelet.clone_from(&self.programs["kubelet"]);
        node.ready = node.message.is_empty();
        node.boot_id.clone_from(&self.sysctls["kernel.random.boot_id"]);
        self.was_verified |= node.ready;
    }

    fn is_empty(&self, path: &str) -> Option<bool> {
        Some(self.files.get(path)?.bytes.is_empty())
    }

    /// kubelet signs one for itself if there is none. Returns whether it finds a broken one instead.
    fn make_serving_pair(&mut self) -> bool {
        let pair = paths::KUBELET_SERVING_PAIR;
        if pair.iter().all(|path| self.is_empty(path).is_none()) {
            pair.iter()
                .rev()
                .for_each(|path| self.write_unsynced(path, "self-signed"));
        }
        pair.iter().any(|path| self.is_empty(path) != Some(false))
    }

    pub(crate) fn has_cni_config(&self) -> bool {
        let has_template = self
            .text(paths::CONTAINERD_CONFIG)
            .is_some_and(|it| it.contains("conf_template"));
        !self.has_missed_cni && (has_template || !self.list(paths::CNI_DIR).is_empty())
    }
}

fn embedded_expiry(kubeconfig: &[u8]) -> Option<std::time::SystemTime> {
    let kubeconfig: serde_json::Value = serde_json::from_slice(kubeconfig).ok()?;
    let encoded = kubeconfig["users"][0]["user"]["client-certificate-data"].as_str()?;
    expiry(&String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?)
}
