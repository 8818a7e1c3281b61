//! Finding an etcd cluster's members from what this node has saved, with no call to AWS.

use crate::etcd::members;
use crate::etcd::peers::Addresses;
use crate::shared::keys::Keys;
use agent_clients::etcd::client::{Client, first_with_quorum};
use agent_clients::state;
use agent_model::etcd_names::host_name;
use agent_model::finding::{Code, Finding};
use agent_model::plan::NodePlan;
use agent_ports::Ports;
use agent_ports::names::Label;
use std::net::IpAddr;

/// The last known addresses of an etcd cluster's members, by their names.
pub async fn addresses(
    ports: &Ports,
    node: &NodePlan,
    etcd_cluster: &str,
) -> Result<Vec<(Label, Option<IpAddr>)>, Finding> {
    let known = state::load::<Addresses>(ports, &node.instance.id).await?;
    let known = known.unwrap_or_default().addresses;
    let rosters = members::last_read(ports, node).await?;
    let roster = rosters.into_iter().find(|(name, _)| **name == *etcd_cluster);
    let with_address = |member: Label| {
        let address = known.get(&host_name(&node.cluster, etcd_cluster, &member)).copied();
        (member, address)
    };
    let members = roster.into_iter().flat_map(|(_, roster)| roster.members.into_keys());
    Ok(members.map(with_address).collect())
}

/// A client of the first member that answers for a quorum.
pub async fn any_member(ports: &Ports, node: &NodePlan, keys: &Keys, etcd_cluster: &str) -> Result<Client, Finding> {
    let addresses = addresses(ports, node, etcd_cluster).await?;
    let mut clients = Vec::new();
    for (name, roster) in members::last_read(ports, node).await? {
        if let Some((_, client)) = keys.etcd.get(&name).filter(|_| *name == *etcd_cluster) {
            clients.extend(
                addresses
                    .iter()
                    .filter_map(|(_, address)| Some(client.at((*address)?, roster.port))),
            );
        }
    }
    match first_with_quorum(ports, &clients).await {
        Ok((client, _)) => Ok(client),
        Err(_) => Err(Finding::new(
            Code::EtcdNoQuorum,
            format!("etcd cluster {etcd_cluster} has no quorum"),
        )),
    }
}
