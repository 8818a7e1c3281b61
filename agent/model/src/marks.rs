//! What the agent writes on and about a volume. These are stored formats: add to them, never change them.

use agent_ports::names::VolumeId;
use sha2::{Digest, Sha256};
use uuid::Uuid;

/// kOps' tags: `k8s.io/etcd/<etcd cluster>=<member>/<all members>`, and the cluster's.
pub const ETCD_TAG_PREFIX: &str = "k8s.io/etcd/";

pub fn cluster_tag(cluster: &str) -> String {
    format!("kubernetes.io/cluster/{cluster}")
}

/// Set before formatting, to [`planned_value`].
pub const PLANNED_TAG: &str = "bootstrap-agent/planned-filesystem";
/// Set before the first mount, to [`USED_VALUE`]. Any value counts.
pub const USED_TAG: &str = "bootstrap-agent/used";
pub const USED_VALUE: &str = "v1";

/// On a volume that a member has moved away from: `<etcd cluster>/<member>`.
pub const RETIRED_TAG: &str = "bootstrap-agent/retired";

pub const USED_FOLDER: &str = "volumes/";

/// The same mark in the store, because Terraform and kOps delete tags that they do not know.
pub fn used_key(volume: &VolumeId) -> String {
    format!("{USED_FOLDER}{volume}.json")
}

/// The key in the store that stands in for [`PLANNED_TAG`], where the role may not tag.
pub fn planned_key(volume: &VolumeId) -> String {
    format!("{USED_FOLDER}{volume}.planned")
}

/// Apart from etcd's, since workers write these.
pub const DATA_FOLDER: &str = "data-volumes/";

/// Derived from the volume's id, so that announcing it twice is harmless and no other volume's data has it.
pub fn uuid(volume: &str) -> Uuid {
    let mut bytes = [0; 16];
    bytes.copy_from_slice(&Sha256::digest(format!("bootstrap-agent/v1/{volume}"))[..16]);
    uuid::Builder::from_custom_bytes(bytes).into_uuid()
}

pub fn planned_value(volume: &VolumeId) -> String {
    format!("v1/{}", uuid(volume))
}

pub const LABEL_PREFIX: &str = "ba1-";

pub const DATA_LABEL: &str = "ba-data";
pub const INSTANCE_STORE_LABEL: &str = "ba-local";

/// Says whose data a filesystem holds, in a way that survives a snapshot. XFS allows 12 characters.
pub fn label(cluster: &str, etcd_cluster: &str, member: &str) -> String {
    format!(
        "{LABEL_PREFIX}{:.8}",
        crate::text::sha256_hex(format!("{cluster}/{etcd_cluster}/{member}"))
    )
}

/// The device names of data volumes, after `/dev/sd`. They are apart from etcd's, and from the range that AWS recommends to people.
pub const DATA_DEVICES: [&str; 10] = ["q", "r", "s", "t", "u", "v", "w", "x", "y", "z"];
