//! What follows from several keys of `cluster.toml` taken together.

use super::schema::*;
use agent_model::etcd_names::MAIN_ETCD;
use agent_model::values::*;
use agent_ports::names::Label;
use std::collections::BTreeSet;

impl ClusterConfig {
    /// etcd runs on the groups made for it, or else on the control plane.
    pub fn runs_etcd(&self, group: &Group) -> bool {
        Some(group.role) == self.etcd_role()
    }

    pub(super) fn etcd_role(&self) -> Option<Role> {
        let dedicated = self.groups.values().any(|group| group.role == Role::Etcd);
        (!self.etcd.is_empty()).then_some(if dedicated { Role::Etcd } else { Role::ControlPlane })
    }

    /// Whether pods reach each other through VPC routes.
    pub fn routes_pods(&self) -> bool {
        let by_default = self.is_managed() != Some(false);
        matches!(self.cni.mode, CniMode::Bridge | CniMode::Ptp) && self.cni.routes.unwrap_or(by_default)
    }

    /// Whether the agent runs the control plane, unless only the store can tell.
    pub fn is_managed(&self) -> Option<bool> {
        if self.etcd.is_empty() {
            Some(false)
        } else {
            self.control_plane.managed
        }
    }

    /// The issuer that new tokens name, which is the first, if it is one that AWS could reach.
    pub fn public_issuer(&self) -> Option<&str> {
        let issuers = self.control_plane.api_server_flags.get("service-account-issuer")?;
        let issuer = issuers.0.first()?;
        let is_internal = issuer.contains("kubernetes.default") || issuer.starts_with("https://api.internal.");
        (issuer.starts_with("https://") && !is_internal).then_some(issuer)
    }

    pub fn built_in_addons(&self) -> agent_model::addons::BuiltIn {
        agent_model::addons::BuiltIn {
            kube_proxy: self.addons.kube_proxy != Some(false),
            coredns: self.addons.coredns != Some(false),
            kube_proxy_config: serde_json::json!(self.addons.kube_proxy_config),
        }
    }

    /// The settings for containerd on a group's nodes.
    pub(super) fn containerd_config(&self, group: &Group) -> serde_json::Value {
        let mut settings = serde_json::json!(self.containerd.config);
        agent_model::json::merge(&mut settings, serde_json::json!(group.containerd.config));
        settings
    }

    /// All the files that the config puts on a group's nodes.
    pub fn files_of<'a>(&'a self, group: &'a Group) -> impl Iterator<Item = (&'a PlainPath, &'a ExtraFile)> {
        let serves_api = group.role == Role::ControlPlane && self.is_managed() != Some(false);
        group
            .files
            .iter()
            .chain(self.control_plane.files.iter().filter(move |_| serves_api))
    }

    /// The secrets that a group's nodes need, which are the only ones that its role may read.
    pub fn secrets_of<'a>(&'a self, group: &'a Group) -> Vec<&'a SecretName> {
        let of_files = self.files_of(group).filter_map(|(_, file)| file.secret.as_ref());
        let of_logins = self.containerd.logins.values().map(|login| &login.secret);
        Vec::from_iter(BTreeSet::from_iter(of_files.chain(of_logins)))
    }

    pub fn secrets(&self) -> BTreeSet<&SecretName> {
        self.groups.values().flat_map(|group| self.secrets_of(group)).collect()
    }

    /// Every slot's name, until the cluster is founded.
    pub fn members(&self) -> &[Label] {
        self.etcd
            .iter()
            .find(|(name, _)| &***name == MAIN_ETCD)
            .map_or(&[], |(_, main)| &main.members)
    }
}
