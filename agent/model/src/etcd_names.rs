//! The names that go with an etcd cluster and its members.

use crate::store_layout;
use agent_ports::names::Version;
use agent_ports::names::{DnsName, Label};

/// The etcd cluster whose volume is a slot's lock.
pub const MAIN_ETCD: &str = "main";

/// The etcd cluster in which the API server keeps Events, if there is one.
pub const EVENTS_ETCD: &str = "events";

pub fn serves_kubernetes(etcd_cluster: &str) -> bool {
    [MAIN_ETCD, EVENTS_ETCD].contains(&etcd_cluster)
}

/// The store's key for an etcd cluster's CA. The API server takes one CA for both of its clusters. Any other has
/// its own, so that its clients cannot read Kubernetes' data.
pub fn authority_key(etcd_cluster: &str) -> String {
    let prefix = if serves_kubernetes(etcd_cluster) {
        String::new()
    } else {
        format!("{etcd_cluster}-")
    };
    format!("{}{prefix}ca.pem", store_layout::ETCD_AUTHORITIES)
}

pub fn record_name(cluster: &DnsName, etcd_cluster: &str, member: &Label) -> Result<DnsName, String> {
    host_name(cluster, etcd_cluster, member).parse()
}

/// The name by which a member's peers know it, in DNS or not.
pub fn host_name(cluster: &str, etcd_cluster: &str, member: &str) -> String {
    let infix = if etcd_cluster == MAIN_ETCD {
        String::new()
    } else {
        format!("{etcd_cluster}-")
    };
    format!("etcd-{infix}{member}.internal.{cluster}")
}

/// etcd's version, from a tag like `3.5.24-0` or `v3.6.5`. A tag such as `1.0.0` numbers someone's own builds.
pub fn version_of_image(image: &str) -> Option<Version> {
    let (_, tag) = image.split('@').next()?.rsplit('/').next()?.split_once(':')?;
    tag.parse().ok().filter(|version: &Version| version.major == 3)
}
