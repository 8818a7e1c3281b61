//! The Nodes, and what a watch of them is told.

use agent_ports::WATCH_PORTION;
use serde_json::{Value, json};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct KubeNode {
    pub pod_cidr: Option<String>,
    pub ready: bool,
    pub message: String,
    pub boot_id: String,
    /// What it prints for `--version`.
    pub kubelet: String,
    pub taints: Vec<String>,
    pub labels: Value,
    pub is_cordoned: bool,
    /// Later Nodes have greater ones.
    pub serial: u32,
}

impl KubeNode {
    pub(super) fn json(&self, name: &str) -> Value {
        let ready =
            json!({ "type": "Ready", "status": if self.ready { "True" } else { "False" }, "message": self.message });
        let (taints, serial) = (
            Vec::from_iter(self.taints.iter().map(|key| json!({ "key": key }))),
            format!("{:08}", self.serial),
        );
        json!({
            "metadata": { "name": name, "uid": serial, "creationTimestamp": serial, "labels": self.labels },
            "spec": { "podCIDRs": Vec::from_iter(&self.pod_cidr), "taints": taints, "unschedulable": self.is_cordoned, "providerID": format!("aws:///us-west-2a/{name}") },
            "status": { "conditions": [ready], "nodeInfo": { "bootID": self.boot_id, "kubeletVersion": self.kubelet.rsplit(' ').next() } },
        })
    }
}

/// Scenarios and kubelets change Nodes in place, so changes are found by comparing, whenever someone asks.
#[derive(Clone, Default)]
pub struct NodeChanges {
    latest: u64,
    /// Like an API server's cache, it answers no watch from before this.
    oldest: u64,
    by_name: BTreeMap<String, LastChange>,
}

#[derive(Clone)]
struct LastChange {
    version: u64,
    node: KubeNode,
    is_deletion: bool,
}

impl NodeChanges {
    /// Gives the resource version that `nodes` are at.
    pub fn catch_up(&mut self, nodes: &BTreeMap<String, KubeNode>) -> u64 {
        for (name, last) in &mut self.by_name {
            if !last.is_deletion && !nodes.contains_key(name) {
                self.latest += 1;
                last.version = self.latest;
                last.is_deletion = true;
            }
        }
        for (name, node) in nodes {
            let last = self.by_name.get(name);
            if last.is_none_or(|last| last.is_deletion || last.node != *node) {
                self.latest += 1;
                let change = LastChange {
                    version: self.latest,
                    node: node.clone(),
                    is_deletion: false,
                };
                self.by_name.insert(name.clone(), change);
            }
        }
        self.latest
    }

    /// As when the API server restarts.
    pub fn forget(&mut self) {
        self.latest += 1;
        self.oldest = self.latest;
    }

    /// The body of a watch, cut as the port cuts it.
    pub fn since(&self, version: u64) -> Vec<u8> {
        if version < self.oldest {
            return format!("{}\n", json!({ "type": "ERROR", "object": { "code": 410 } })).into();
        }
        let mut changes = Vec::from_iter(self.by_name.iter().filter(|(_, last)| last.version > version));
        changes.sort_by_key(|(_, last)| last.version);
        let mut body = Vec::new();
        for (name, last) in changes {
            let mut object = last.node.json(name);
            object["metadata"]["resourceVersion"] = last.version.to_string().into();
            let kind = if last.is_deletion { "DELETED" } else { "MODIFIED" };
            body.extend(format!("{}\n", json!({ "type": kind, "object": object })).bytes());
        }
        body.truncate(WATCH_PORTION);
        body
    }
}
