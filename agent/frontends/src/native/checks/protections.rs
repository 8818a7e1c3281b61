//! Flags and settings that would undo a protection which the config does not turn off by its own key.

use super::Checker;
use crate::native::pod_flags::is_true;
use crate::native::protections::{ETCD_CHECKS, SYSCTLS_OF_KUBELET};
use crate::native::{Group, Role, extras, kubeadm};
use agent_model::protections::Protection::{self, KubeletHardening, NodeCertificates};
use agent_model::protections::Protections;
use std::collections::BTreeSet;
use toml::Value;

/// One of kubelet's settings, by its field and by its flag, and the values with which it undoes a protection.
struct Undoing {
    protection: Protection,
    field: &'static str,
    flag: &'static str,
    by: fn(&str) -> bool,
}

const fn undoing(protection: Protection, field: &'static str, flag: &'static str, by: fn(&str) -> bool) -> Undoing {
    Undoing {
        protection,
        field,
        flag,
        by,
    }
}

const OF_KUBELET: &[Undoing] = &[
    undoing(NodeCertificates, "rotateCertificates", "rotate-certificates", is_true),
    undoing(
        NodeCertificates,
        "serverTLSBootstrap",
        "rotate-server-certificates",
        is_true,
    ),
    undoing(NodeCertificates, "tlsCertFile", "tls-cert-file", |_| true),
    undoing(NodeCertificates, "tlsPrivateKeyFile", "tls-private-key-file", |_| true),
    undoing(KubeletHardening, "seccompDefault", "seccomp-default", |value| {
        !is_true(value)
    }),
    undoing(
        KubeletHardening,
        "protectKernelDefaults",
        "protect-kernel-defaults",
        |value| !is_true(value),
    ),
    undoing(KubeletHardening, "podPidsLimit", "pod-max-pids", |limit| {
        limit == "0" || limit.starts_with('-')
    }),
    undoing(KubeletHardening, "readOnlyPort", "read-only-port", |port| port != "0"),
    undoing(
        KubeletHardening,
        "authentication.anonymous.enabled",
        "anonymous-auth",
        is_true,
    ),
    undoing(KubeletHardening, "authorization.mode", "authorization-mode", |mode| {
        mode == "AlwaysAllow"
    }),
];

/// The value at a dotted path, as a flag would have it.
fn text_at(table: &toml::Table, path: &[&str]) -> Option<String> {
    let (first, rest) = path.split_first()?;
    let value = rest.iter().try_fold(table.get(*first)?, |value, key| value.get(key))?;
    Some(value.as_str().map_or(value.to_string(), String::from))
}

impl Checker<'_> {
    pub(super) fn protections(&mut self) {
        let wanted = self.config.wanted_protections();
        self.protections_of_pods(&wanted);
        for (name, group) in &self.config.groups {
            self.protections_of_kubelet(name, group, &wanted);
        }
        if wanted.contains(&Protection::EtcdCorruptionCheck) {
            self.protections_of_etcd();
        }
    }

    fn undone(&mut self, path: &[&str], protection: Protection, why: &str) {
        let advice = match self.config.protections.key_of(protection) {
            Some((key, _)) => format!("change that, or set `{key} = false` under [protections]"),
            None => "remove it: the agent gets kubelet's certificates, and a node is only who AWS says it is".into(),
        };
        self.refusal(
            path,
            format!("it conflicts with the protection {protection}: {why}"),
            &advice,
        );
    }

    fn protections_of_pods(&mut self, wanted: &Protections) {
        let config = self.config;
        let groups = config.groups.values().filter(|group| group.role == Role::ControlPlane);
        let unknown = &agent_model::secrets::Secrets::default();
        let mut reported = BTreeSet::new();
        for group in groups {
            for (table, conflict) in
                kubeadm::setup(config, extras::extras(config, group, unknown).files, wanted, unknown).conflicts
            {
                if reported.insert((table, conflict.flag)) {
                    self.undone(
                        &["control_plane", table, conflict.flag],
                        conflict.protection,
                        &conflict.why,
                    );
                }
            }
        }
    }

    fn protections_of_kubelet(&mut self, name: &str, group: &Group, wanted: &Protections) {
        const WHY: &str = "this value would undo it";
        for setting in OF_KUBELET.iter().filter(|setting| wanted.contains(&setting.protection)) {
            let field = Vec::from_iter(setting.field.split('.'));
            if text_at(&group.kubelet, &field).is_some_and(|value| (setting.by)(&value)) {
                self.undone(
                    &[&["groups", name, "kubelet"], &*field].concat(),
                    setting.protection,
                    WHY,
                );
            }
            if group.kubelet_flag(setting.flag).is_some_and(setting.by) {
                self.undone(
                    &["groups", name, "kubelet_flags", setting.flag],
                    setting.protection,
                    WHY,
                );
            }
        }
        for (key, value) in group.sysctls.iter().filter(|_| wanted.contains(&KubeletHardening)) {
            let demanded = SYSCTLS_OF_KUBELET.iter().find(|(demanded, _)| **demanded == **key);
            if let Some((_, demanded)) = demanded.filter(|(_, demanded)| *demanded != value.0) {
                let why = format!("kubelet starts only if this is {demanded}");
                self.undone(&["groups", name, "sysctls", key], KubeletHardening, &why);
            }
        }
    }

    fn protections_of_etcd(&mut self) {
        for (name, etcd) in &self.config.etcd {
            let gates = etcd.settings.get("feature-gates").and_then(Value::as_str);
            for (setting, gate) in ETCD_CHECKS {
                let key = if etcd.settings.get(setting) == Some(&false.into()) {
                    setting
                } else if gates.is_some_and(|gates| gates.contains(&format!("{gate}=false"))) {
                    "feature-gates"
                } else {
                    continue;
                };
                let path = ["etcd", name, "settings", key];
                self.undone(&path, Protection::EtcdCorruptionCheck, "this value would undo it");
            }
        }
    }
}
