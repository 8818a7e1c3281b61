//! The protections that a cluster can have. Each is switched on for the whole cluster, by a mark in the store.
//!
//! A new cluster starts with all of them. One that exists takes them by `agent cluster protect`.

use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::{fmt, str::FromStr};

/// The names are a stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "&str", try_from = "String")]
pub enum Protection {
    /// kubelet's certificates are signed on proof of the instance's identity.
    NodeCertificates,
    /// Nothing else gets a node a certificate, and the API server verifies those of kubelets.
    NoJoinToken,
    /// API servers can decrypt Secrets.
    EncryptionKey,
    /// They also encrypt them.
    SecretsEncryption,
    PodSecurity,
    AuditLog,
    /// A NetworkPolicy is refused where nothing would enforce it.
    NetworkPolicyGuard,
    LimitedAnonymous,
    ShortTokens,
    ControlPlaneHardening,
    KubeletHardening,
    EtcdCorruptionCheck,
}

/// The name of the evidence with which a control plane tells `agent cluster protect` how many Nodes there are.
pub const NODE_COUNT: &str = "Nodes";

/// Sets of them go by these names. *Wanted*: the config does not turn it off. *Switched on*: the store has its mark. *Taken*:
/// a node has saved that mark with its config. *In force*: taken and wanted. *Pending*: wanted and not in force.
pub type Protections = BTreeSet<Protection>;

impl Protection {
    pub const ALL: [Self; 12] = [
        Self::NodeCertificates,
        Self::NoJoinToken,
        Self::EncryptionKey,
        Self::SecretsEncryption,
        Self::PodSecurity,
        Self::AuditLog,
        Self::NetworkPolicyGuard,
        Self::LimitedAnonymous,
        Self::ShortTokens,
        Self::ControlPlaneHardening,
        Self::KubeletHardening,
        Self::EtcdCorruptionCheck,
    ];

    /// The name of the evidence with which a finding lists what is in this protection's way.
    pub fn would_refuse(self) -> String {
        format!("{self} would refuse")
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::NodeCertificates => "node-certificates",
            Self::NoJoinToken => "no-join-token",
            Self::EncryptionKey => "encryption-key",
            Self::SecretsEncryption => "secrets-encryption",
            Self::PodSecurity => "pod-security",
            Self::AuditLog => "audit-log",
            Self::NetworkPolicyGuard => "network-policy-guard",
            Self::LimitedAnonymous => "limited-anonymous",
            Self::ShortTokens => "short-tokens",
            Self::ControlPlaneHardening => "control-plane-hardening",
            Self::KubeletHardening => "kubelet-hardening",
            Self::EtcdCorruptionCheck => "etcd-corruption-check",
        }
    }
}

impl fmt::Display for Protection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Protection {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let known = Self::ALL.into_iter().find(|protection| protection.name() == name);
        known.ok_or_else(|| format!("the protections are {}", crate::text::list(Self::ALL)))
    }
}

impl TryFrom<String> for Protection {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        name.parse()
    }
}

impl From<Protection> for &'static str {
    fn from(protection: Protection) -> Self {
        protection.name()
    }
}
