//! Which instance holds each etcd member's volumes.

use super::{Health, NO_REGION, NodeRow, SlotRow};
use crate::admin::Refusal;
use agent_clients::etcd::{self, Roster, Rosters};
use agent_clients::store::Store;
use agent_frontends::native::{self, ClusterConfig};
use agent_model::etcd_names::MAIN_ETCD;
use agent_model::finding::{Code, Finding};
use agent_model::marks;
use agent_model::plan::EtcdSlots;
use agent_phases::etcd::slot::place;
use agent_ports::{Ports, Volume};

/// Where the roster cannot be read, the slots in the config are the best guess.
pub async fn planned(ports: &Ports, store: &Store, config: &ClusterConfig) -> Result<EtcdSlots, Finding> {
    let stored = Roster::read(ports, store, MAIN_ETCD).await.ok().flatten();
    let main = config.etcd.keys().find(|name| ***name == *MAIN_ETCD).cloned();
    let rosters = Rosters::from_iter(main.zip(stored.map(|stored| stored.roster)));
    let slots = etcd::slots(&config.cluster.name, &native::etcd_clusters(config), &rosters);
    slots.map_err(|why| Finding::new(Code::ConfigInvalid, why))
}

async fn volumes(ports: &Ports, region: Option<&str>, config: &ClusterConfig) -> Result<Vec<Volume>, String> {
    let tags = [marks::cluster_tag(&config.cluster.name)];
    let found = ports.ec2.volumes(region.ok_or(NO_REGION)?, &tags).await;
    found.map_err(|fault| Refusal::from(fault).for_a_person())
}

/// What cannot be found out is noted in `unknown`.
pub async fn rows(
    ports: &Ports,
    region: Option<&str>,
    config: &ClusterConfig,
    spec: &EtcdSlots,
    nodes: &[NodeRow],
    unknown: &mut Vec<String>,
) -> Vec<SlotRow> {
    if spec.slots.is_empty() {
        return Vec::new();
    }
    let volumes = volumes(ports, region, config).await;
    match (&volumes, region) {
        (Err(why), _) => unknown.push(format!("which instances hold etcd's volumes: {why}")),
        (Ok(volumes), Some(region)) if volumes.is_empty() => unknown.push(format!(
            "where etcd's volumes are: {region} has none; if the cluster is elsewhere, give --region"
        )),
        (Ok(_), _) => {}
    }
    let rows = spec.slots.keys().map(|member| {
        let is_its_lock =
            |volume: &&Volume| place(spec, volume).is_some_and(|(_, of, is_lock)| is_lock && of == *member);
        let lock = volumes
            .iter()
            .flatten()
            .filter(is_its_lock)
            .max_by_key(|volume| volume.holder().is_some());
        let holder = lock
            .and_then(Volume::holder)
            .map(|attachment| attachment.instance.clone());
        let node = nodes.iter().find(|node| Some(&node.instance_id) == holder.as_ref());
        let state = match node {
            Some(node) => node.state,
            None if holder.is_none() && volumes.is_ok() => Health::Vacant,
            None => Health::Unknown,
        };
        SlotRow {
            member: member.to_string(),
            state,
            volume: lock.map(|volume| volume.id.to_string()),
            zone: lock.map(|volume| volume.zone.clone()),
            holder,
        }
    });
    rows.collect()
}
