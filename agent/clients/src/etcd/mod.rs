//! etcd: who its members are, how to ask them, and their backups.

pub mod backups;
pub mod client;
mod keys;
pub mod maintenance;
mod replies;
mod roster;

pub use roster::{Member, Roster, Rosters, Stored};

use agent_model::etcd_names::{MAIN_ETCD, record_name};
use agent_model::plan::{EtcdCluster, EtcdSlots, VolumeSpec};
use agent_ports::names::{DnsName, Label};
use std::collections::BTreeMap;

/// Each member's volumes. A founded cluster's members are those of its roster, whatever the config says.
pub fn slots(cluster: &DnsName, etcd_clusters: &[EtcdCluster], rosters: &Rosters) -> Result<EtcdSlots, String> {
    let mut slots: BTreeMap<Label, Vec<VolumeSpec>> = BTreeMap::new();
    for EtcdCluster {
        name,
        founders,
        filesystem,
        ..
    } in etcd_clusters
    {
        let members = rosters
            .get(name)
            .map_or(founders.clone(), |roster| roster.members.keys().cloned().collect());
        for member in members {
            // Without a lock there is no slot.
            if **name == *MAIN_ETCD || slots.contains_key(&member) {
                let record = record_name(cluster, name, &member)?;
                let volume = VolumeSpec {
                    etcd_cluster: name.clone(),
                    filesystem: *filesystem,
                    record,
                };
                slots.entry(member).or_default().push(volume);
            }
        }
    }
    Ok(EtcdSlots {
        slots,
        ..EtcdSlots::default()
    })
}
