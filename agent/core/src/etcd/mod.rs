//! etcd: who its members are, how to ask them, and their backups.

pub mod backups;
pub mod client;
mod roster;

pub use roster::{Member, Roster, Rosters, Stored};

use crate::config::{EVENTS_ETCD, MAIN_ETCD};
use crate::names::{DnsName, Label};
use crate::node::{EtcdCluster, EtcdSpec, VolumeSpec};
use crate::store;
use std::collections::BTreeMap;

pub fn serves_kubernetes(etcd_cluster: &str) -> bool {
    [MAIN_ETCD, EVENTS_ETCD].contains(&etcd_cluster)
}

/// The store's key for an etcd cluster's CA. The API server takes one CA for both of its clusters. Any other has
/// its own, so that its clients cannot read Kubernetes' data.
pub fn authority_key(etcd_cluster: &str) -> String {
    let prefix = if serves_kubernetes(etcd_cluster) { String::new() } else { format!("{etcd_cluster}-") };
    format!("{}{prefix}ca.pem", store::ETCD_AUTHORITIES)
}

pub fn record_name(cluster: &DnsName, etcd_cluster: &str, member: &Label) -> Result<DnsName, String> {
    host_name(cluster, etcd_cluster, member).parse()
}

/// The name by which a member's peers know it, in DNS or not.
pub fn host_name(cluster: &str, etcd_cluster: &str, member: &str) -> String {
    let infix = if etcd_cluster == MAIN_ETCD { String::new() } else { format!("{etcd_cluster}-") };
    format!("etcd-{infix}{member}.internal.{cluster}")
}

/// Each member's volumes. A founded cluster's members are those of its roster, whatever the config says.
pub fn slots(cluster: &DnsName, etcd_clusters: &[EtcdCluster], rosters: &Rosters) -> Result<EtcdSpec, String> {
    let mut slots: BTreeMap<Label, Vec<VolumeSpec>> = BTreeMap::new();
    for EtcdCluster { name, founders, filesystem, .. } in etcd_clusters {
        let members = rosters.get(name).map_or(founders.clone(), |roster| roster.members.keys().cloned().collect());
        for member in members {
            // Without a lock there is no slot.
            if **name == *MAIN_ETCD || slots.contains_key(&member) {
                let record = record_name(cluster, name, &member)?;
                let volume = VolumeSpec { etcd_cluster: name.clone(), filesystem: *filesystem, record };
                slots.entry(member).or_default().push(volume);
            }
        }
    }
    Ok(EtcdSpec { slots, ..EtcdSpec::default() })
}
