//! Which protections a config asks for, and which of them are in force.

use super::schema::{ClusterConfig, CniMode, ProtectionSwitches, Role};
use agent_model::etcd_names::version_of_image;
use agent_model::json;
use agent_model::plan::EtcdCluster;
use agent_model::protections::{Protection, Protections};
use serde_json::json;

/// The others need a control plane that the agent runs.
pub const SUIT_ANY_CLUSTER: [Protection; 1] = [Protection::KubeletHardening];

/// With `protectKernelDefaults`, kubelet exits unless it finds these. Without it, kubelet sets them.
pub(super) const SYSCTLS_OF_KUBELET: [(&str, &str); 6] = [
    ("vm.overcommit_memory", "1"),
    ("vm.panic_on_oom", "0"),
    ("kernel.panic", "10"),
    ("kernel.panic_on_oops", "1"),
    ("kernel.keys.root_maxkeys", "1000000"),
    ("kernel.keys.root_maxbytes", "25000000"),
];

impl ProtectionSwitches {
    /// The key that turns a protection off, and its value. A node's identity has none.
    pub fn key_of(&self, protection: Protection) -> Option<(&'static str, Option<bool>)> {
        Some(match protection {
            Protection::NodeCertificates | Protection::NoJoinToken => return None,
            Protection::EncryptionKey | Protection::SecretsEncryption => {
                ("secrets_encryption", self.secrets_encryption)
            }
            Protection::PodSecurity => ("pod_security", self.pod_security),
            Protection::AuditLog => ("audit_log", self.audit_log),
            Protection::NetworkPolicyGuard => ("network_policy_guard", self.network_policy_guard),
            Protection::LimitedAnonymous => ("limited_anonymous", self.limited_anonymous),
            Protection::ShortTokens => ("short_tokens", self.short_tokens),
            Protection::ControlPlaneHardening => ("control_plane_hardening", self.control_plane_hardening),
            Protection::KubeletHardening => ("kubelet_hardening", self.kubelet_hardening),
            Protection::EtcdCorruptionCheck => ("etcd_corruption_check", self.etcd_corruption_check),
        })
    }
}

impl Role {
    /// Whether a protection changes anything on a node with this role.
    pub fn heeds(self, protection: Protection) -> bool {
        match self {
            Self::ControlPlane => true,
            Self::Etcd => matches!(
                protection,
                Protection::KubeletHardening | Protection::EtcdCorruptionCheck
            ),
            Self::Worker => matches!(protection, Protection::KubeletHardening | Protection::NodeCertificates),
        }
    }
}

impl ClusterConfig {
    /// Those that suit this cluster, and that the config does not turn off.
    pub fn wanted_protections(&self) -> Protections {
        let suits = |protection: &Protection| match protection {
            // There, kubelet's settings are nodeadm's.
            _ if self.eks.is_some() => false,
            _ if self.is_managed() == Some(false) => SUIT_ANY_CLUSTER.contains(protection),
            Protection::NetworkPolicyGuard => matches!(self.cni.mode, CniMode::Bridge | CniMode::Ptp),
            _ => true,
        };
        let is_turned_off = |protection| matches!(self.protections.key_of(protection), Some((_, Some(false))));
        let suitable = Protection::ALL.into_iter().filter(suits);
        suitable.filter(|protection| !is_turned_off(*protection)).collect()
    }
}

/// What a node does, given what its cluster has switched on.
pub(super) fn in_force(config: &ClusterConfig, switched_on: &Protections) -> Protections {
    let mut in_force = switched_on & &config.wanted_protections();
    // No edit takes away a key that Secrets may be under.
    in_force.extend(switched_on.get(&Protection::EncryptionKey));
    in_force
}

/// Also has etcd tell watchers of its progress, without which the API server's caches lag.
pub(super) fn add_corruption_checks(cluster: &mut EtcdCluster) {
    const PROGRESS_NANOSECONDS: u64 = 5_000_000_000;
    let given = cluster.settings.take();
    let has = |key: &str| given.get(key).is_some();
    // etcd 3.6 still takes the older names, but not beside the newer ones.
    let has_older_names = ETCD_CHECKS.iter().any(|(setting, _)| has(setting));
    let is_newer = version_of_image(&cluster.image).is_some_and(|version| version.minor >= 6);
    let mut settings = given.clone();
    if (is_newer || has("feature-gates")) && !has_older_names {
        let gates = json::text(&given["feature-gates"]);
        let missing = ETCD_CHECKS.iter().filter(|(_, gate)| !gates.contains(gate));
        let mut all = Vec::from_iter(missing.map(|(_, gate)| format!("{gate}=true")));
        all.extend(Some(gates.to_owned()).filter(|gates| !gates.is_empty()));
        settings["feature-gates"] = all.join(",").into();
    } else {
        for (setting, _) in ETCD_CHECKS.iter().filter(|(setting, _)| !has(setting)) {
            settings[setting] = json!(true);
        }
    }
    let [older, newer] = ["experimental-", ""].map(|prefix| format!("{prefix}watch-progress-notify-interval"));
    if !has(&older) && !has(&newer) {
        settings[if is_newer { newer } else { older }] = json!(PROGRESS_NANOSECONDS);
    }
    cluster.settings = settings;
}

/// Each check's setting in etcd 3.5, and its feature gate from 3.6 on.
pub(super) const ETCD_CHECKS: [(&str, &str); 2] = [
    ("experimental-initial-corrupt-check", "InitialCorruptCheck"),
    ("experimental-compact-hash-check-enabled", "CompactHashCheck"),
];

/// For TLS 1.2: those with forward secrecy and authenticated encryption.
pub(super) const STRONG_CIPHERS: [&str; 6] = [
    "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305",
    "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256",
    "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305",
];
