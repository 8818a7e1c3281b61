//! Format 1 of the tags, keys and labels that go with a volume. They are spelt out here a second time, so that the
//! referee does not follow the agent if that changes one.

use crate::sha256_hex;

pub const ETCD_TAG_PREFIX: &str = "k8s.io/etcd/";
pub const PLANNED_TAG: &str = "bootstrap-agent/planned-filesystem";
pub const USED_TAG: &str = "bootstrap-agent/used";
pub const DATA_FOLDER: &str = "data-volumes/";

pub fn cluster_tag(cluster: &str) -> String {
    format!("kubernetes.io/cluster/{cluster}")
}

pub fn used_key(volume: &str) -> String {
    format!("volumes/{volume}.json")
}

pub fn planned_key(volume: &str) -> String {
    format!("volumes/{volume}.planned")
}

pub fn label(cluster: &str, etcd_cluster: &str, member: &str) -> String {
    format!("ba1-{:.8}", sha256_hex(format!("{cluster}/{etcd_cluster}/{member}")))
}
