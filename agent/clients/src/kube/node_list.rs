//! Listing the cluster's Nodes.

use super::client::list;
use super::objects::Node;
use agent_model::finding::Finding;
use agent_ports::names::{InstanceId, Version};
use agent_ports::{ApiAccess, Ports};
use ipnet::IpNet;
use std::rc::Rc;
use std::time::Duration;
use tokio::sync::Mutex;
use tokio::time::Instant;

/// A Node, as far as its instance, its routes and its version go.
#[derive(Clone, Debug, PartialEq)]
pub struct Listed {
    pub name: String,
    pub uid: String,
    pub created: String,
    /// If its provider id names an instance in our region.
    pub instance: Option<InstanceId>,
    pub pod_cidrs: Vec<IpNet>,
    pub is_ready: bool,
    pub is_control_plane: bool,
    pub kubelet: Option<Version>,
    pub label_keys: Vec<String>,
}

impl Listed {
    fn of(node: &Node, region: &str) -> Self {
        Self {
            name: node.metadata.name.clone(),
            uid: node.metadata.uid.clone(),
            created: node.metadata.creation_timestamp.clone(),
            instance: instance_in(region, &node.spec.provider_id),
            pod_cidrs: node.pod_cidrs(),
            is_ready: node.is_ready(),
            is_control_plane: node.is_control_plane(),
            kubelet: node.kubelet_version(),
            label_keys: node.metadata.labels.keys().cloned().collect(),
        }
    }
}

fn instance_in(region: &str, provider_id: &str) -> Option<InstanceId> {
    let (zone, id) = provider_id.strip_prefix("aws:///")?.split_once('/')?;
    if zone.starts_with(region) {
        id.parse().ok()
    } else {
        None
    }
}

pub async fn nodes(ports: &Ports, access: &ApiAccess, region: &str) -> Result<Vec<Listed>, Finding> {
    let nodes: Vec<Node> = list(ports, access, "/api/v1/nodes").await?;
    Ok(nodes.iter().map(|node| Listed::of(node, region)).collect())
}

/// The cluster's Nodes, as last listed by any of the phases that share this.
#[derive(Clone, Default)]
pub struct NodeList(Rc<Mutex<Option<Listing>>>);

struct Listing {
    nodes: Vec<Listed>,
    expires: Instant,
}

impl NodeList {
    const LEAST_LIFETIME: Duration = Duration::from_secs(5);
    /// Keeps the traffic to about half a megabyte a second, however large the cluster.
    const LIFETIME_PER_NODE: Duration = Duration::from_millis(20);

    /// So that the Node is not labelled again before the next listing.
    pub async fn note_labels(&self, uid: &str, keys: impl Iterator<Item = &String>) {
        let mut known = self.0.lock().await;
        let mut nodes = known.iter_mut().flat_map(|listing| &mut listing.nodes);
        if let Some(node) = nodes.find(|node| node.uid == uid) {
            node.label_keys.extend(keys.cloned());
        }
    }

    pub async fn get(&self, ports: &Ports, access: &ApiAccess, region: &str) -> Result<Vec<Listed>, Finding> {
        let mut known = self.0.lock().await;
        if let Some(listing) = known.as_ref()
            && Instant::now() < listing.expires
        {
            return Ok(listing.nodes.clone());
        }
        let nodes = nodes(ports, access, region).await?;
        let lifetime = Self::LEAST_LIFETIME.max(Self::LIFETIME_PER_NODE * nodes.len() as u32);
        *known = Some(Listing {
            nodes: nodes.clone(),
            expires: Instant::now() + lifetime,
        });
        Ok(nodes)
    }

    pub async fn forget(&self, uid: &str) {
        if let Some(listing) = self.0.lock().await.as_mut() {
            listing.nodes.retain(|node| node.uid != uid);
        }
    }
}
