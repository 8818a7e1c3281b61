//! The cluster's Nodes: listed once, and then kept current by reading only what has changed.

use super::client::page;
use super::objects::Node;
use super::watch::{self, Changes, Event};
use agent_model::finding::Finding;
use agent_ports::names::{InstanceId, Version};
use agent_ports::{ApiAccess, Ports};
use ipnet::IpNet;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;
use tokio::sync::Mutex;
use tokio::time::Instant;

const NODES: &str = "/api/v1/nodes";
/// Phases that look within this time of each other share one answer.
const FRESH_FOR: Duration = Duration::from_secs(5);
/// After a longer silence etcd may have been put back to an earlier revision, of which a watch would not tell.
const LONGEST_GAP: Duration = Duration::from_secs(60);
/// Should watches keep failing, listings stay at about half a megabyte a second, however large the cluster.
const BETWEEN_LISTINGS_PER_NODE: Duration = Duration::from_millis(20);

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

struct Known {
    /// By name.
    nodes: BTreeMap<String, Rc<Listed>>,
    resource_version: String,
    listed_at: Instant,
    current_at: Instant,
}

impl Known {
    async fn list(ports: &Ports, access: &ApiAccess, region: &str) -> Result<Self, Finding> {
        let mut nodes = BTreeMap::new();
        let mut next_page = String::new();
        loop {
            let page = page::<Node>(ports, access, NODES, &next_page).await?;
            for node in page.items {
                let listed = Listed::of(&node, region);
                nodes.insert(node.metadata.name, Rc::new(listed));
            }
            next_page = page.metadata.next_page;
            if next_page.is_empty() {
                return Ok(Self {
                    nodes,
                    resource_version: page.metadata.resource_version,
                    listed_at: Instant::now(),
                    current_at: Instant::now(),
                });
            }
        }
    }

    /// `false` if the API server no longer knows what has changed since, so that only a listing helps.
    async fn catch_up(&mut self, ports: &Ports, access: &ApiAccess, region: &str) -> Result<bool, Finding> {
        loop {
            let Some(Changes { events, has_more }) = watch::since(ports, access, NODES, &self.resource_version).await?
            else {
                return Ok(false);
            };
            events.into_iter().for_each(|event| self.follow(event, region));
            if !has_more {
                self.current_at = Instant::now();
                return Ok(true);
            }
        }
    }

    fn follow(&mut self, Event { is_deletion, object }: Event<Node>, region: &str) {
        let name = object.metadata.name.clone();
        if is_deletion {
            self.nodes.remove(&name);
        } else {
            self.nodes.insert(name, Rc::new(Listed::of(&object, region)));
        }
        self.resource_version = object.metadata.resource_version.unwrap_or_default();
    }

    /// Catches up, if a watch can do that. Returns whether the Nodes are now current.
    async fn refresh(&mut self, ports: &Ports, access: &ApiAccess, region: &str) -> Result<bool, Finding> {
        let age = self.current_at.elapsed();
        Ok(age < FRESH_FOR || (age < LONGEST_GAP && self.catch_up(ports, access, region).await?))
    }

    /// A listing is costly in a large cluster, so stale Nodes must do until another is allowed.
    fn is_too_soon_to_list(&self) -> bool {
        self.listed_at.elapsed() < BETWEEN_LISTINGS_PER_NODE * self.nodes.len() as u32
    }
}

/// The phases that need the Nodes share this.
#[derive(Clone, Default)]
pub struct NodeList(Rc<Mutex<Option<Known>>>);

impl NodeList {
    pub async fn get(&self, ports: &Ports, access: &ApiAccess, region: &str) -> Result<Vec<Rc<Listed>>, Finding> {
        let mut slot = self.0.lock().await;
        if let Some(known) = slot.as_mut()
            && (known.refresh(ports, access, region).await? || known.is_too_soon_to_list())
        {
            return Ok(known.nodes.values().cloned().collect());
        }
        *slot = None;
        let known = slot.insert(Known::list(ports, access, region).await?);
        Ok(known.nodes.values().cloned().collect())
    }

    /// So that the Node is not labelled again before the API server has told of the change.
    pub async fn note_labels(&self, name: &str, keys: impl Iterator<Item = &String>) {
        let mut known = self.0.lock().await;
        if let Some(node) = known.as_mut().and_then(|known| known.nodes.get_mut(name)) {
            Rc::make_mut(node).label_keys.extend(keys.cloned());
        }
    }

    /// The same for a Node that has been deleted.
    pub async fn forget(&self, uid: &str) {
        if let Some(known) = self.0.lock().await.as_mut() {
            known.nodes.retain(|_, node| node.uid != uid);
        }
    }
}
