//! What a manifest has and `cluster.toml` has no place for, and whether that matters.

use agent_model::text;

/// Fields that describe AWS resources or kOps' own bookkeeping. The nodes and the cluster work the same without them.
const HARMLESS: &[&str] = &[
    "additionalNetworkCIDRs",
    "additionalSecurityGroups",
    "associatePublicIp",
    "channel",
    "cloudLabels",
    "configBase",
    "configStore",
    "detailedInstanceMonitoring",
    "image",
    "instanceMetadata",
    "instanceProtection",
    "keyStore",
    "kubernetesApiAccess",
    "machineType",
    "maxPrice",
    "mixedInstancesPolicy",
    "networkCIDR",
    "networkID",
    "rollingUpdate",
    "secretStore",
    "sshAccess",
    "sshKeyName",
    "subnets",
    "suspendProcesses",
    "tenancy",
    "topology",
    "zones",
];

#[derive(Default)]
pub struct Omissions {
    /// One line for each manifest. These change how nodes or the cluster work.
    pub serious: Vec<String>,
    pub harmless: Vec<String>,
}

fn is_harmless(field: &str) -> bool {
    let of_etcd = field
        .strip_prefix("etcdClusters.")
        .and_then(|rest| rest.rsplit('.').next());
    let of_a_volume = |name: &str| name.starts_with("volume") || name == "encryptedVolume";
    HARMLESS.contains(&field) || field.starts_with("rootVolume") || of_etcd.is_some_and(of_a_volume)
}

impl Omissions {
    pub fn add(&mut self, manifest: &str, lost: Vec<String>) {
        let (harmless, serious): (Vec<_>, Vec<_>) = lost.into_iter().partition(|field| is_harmless(field));
        for (lines, fields) in [(&mut self.serious, serious), (&mut self.harmless, harmless)] {
            if !fields.is_empty() {
                lines.push(text::printable(&format!("{manifest}: {}", text::list(fields))));
            }
        }
    }
}
