//! Kubernetes' objects, with only the fields that the agent reads. A field that is absent or `null` reads as empty.

use agent_ports::names::Version;
use ipnet::IpNet;
use serde::Deserialize;
use std::collections::BTreeMap;

pub const ROLE_LABEL: &str = "node-role.kubernetes.io/control-plane";

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub creation_timestamp: String,
    pub deletion_timestamp: Option<String>,
    pub resource_version: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub owner_references: Vec<Owner>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Owner {
    pub kind: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct List<T> {
    pub items: Vec<T>,
    pub metadata: ListMetadata,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ListMetadata {
    /// Empty on the last page.
    #[serde(rename = "continue")]
    pub next_page: String,
    pub resource_version: String,
}

/// An object of any kind.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Object {
    pub metadata: Metadata,
}

/// A RoleBinding or a ClusterRoleBinding.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Binding {
    pub metadata: Metadata,
    pub subjects: Vec<Subject>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Subject {
    pub name: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EndpointSlice {
    pub endpoints: Vec<Endpoint>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Endpoint {
    pub addresses: Vec<String>,
}

/// The answer to `/version`.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServerVersion {
    pub git_version: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ConfigMap {
    pub metadata: Metadata,
    pub data: BTreeMap<String, String>,
}

impl ConfigMap {
    /// Empty if there is no such key.
    pub fn value(&self, key: &str) -> &str {
        self.data.get(key).map_or("", String::as_str)
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Secret {
    /// The values are in base64.
    pub data: BTreeMap<String, String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Node {
    pub metadata: Metadata,
    pub spec: NodeSpec,
    pub status: NodeStatus,
}

impl Node {
    pub fn is_control_plane(&self) -> bool {
        self.metadata.labels.contains_key(ROLE_LABEL)
    }

    pub fn pod_cidrs(&self) -> Vec<IpNet> {
        self.spec
            .pod_cidrs
            .iter()
            .filter_map(|cidr| cidr.parse().ok())
            .collect()
    }

    pub fn taint_keys(&self) -> impl Iterator<Item = &str> {
        self.spec.taints.iter().map(|taint| taint.key.as_str())
    }

    /// Empty if kubelet has not reported one yet.
    pub fn ready_condition(&self) -> Condition {
        let ready = self
            .status
            .conditions
            .iter()
            .find(|condition| condition.kind == "Ready");
        ready.cloned().unwrap_or_default()
    }

    pub fn is_ready(&self) -> bool {
        self.ready_condition().status == "True"
    }

    pub fn kubelet_version(&self) -> Option<Version> {
        self.status.node_info.kubelet_version.parse().ok()
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeSpec {
    #[serde(rename = "podCIDRs")]
    pub pod_cidrs: Vec<String>,
    #[serde(rename = "providerID")]
    pub provider_id: String,
    pub taints: Vec<Taint>,
    pub unschedulable: bool,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Taint {
    pub key: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatus {
    pub conditions: Vec<Condition>,
    pub node_info: NodeInfo,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeInfo {
    #[serde(rename = "bootID")]
    pub boot_id: String,
    pub kubelet_version: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Pod {
    pub metadata: Metadata,
    pub spec: PodSpec,
    pub status: PodStatus,
}

impl Pod {
    pub fn is_serving(&self) -> bool {
        let containers = &self.status.container_statuses;
        self.metadata.deletion_timestamp.is_none()
            && !containers.is_empty()
            && containers.iter().all(|container| container.ready)
    }

    /// As `namespace/name`.
    pub fn full_name(&self) -> String {
        format!("{}/{}", self.metadata.namespace, self.metadata.name)
    }

    pub fn has_ended(&self) -> bool {
        ["Succeeded", "Failed"].contains(&self.status.phase.as_str())
    }

    /// A static pod's mirror belongs to its Node.
    pub fn is_owned_by(&self, kind: &str) -> bool {
        self.metadata.owner_references.iter().any(|owner| owner.kind == kind)
    }

    /// Init containers come first.
    pub fn containers(&self) -> impl Iterator<Item = &ContainerStatus> {
        self.status
            .init_container_statuses
            .iter()
            .chain(&self.status.container_statuses)
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: String,
    pub volumes: Vec<Volume>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Volume {
    pub host_path: HostPath,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct HostPath {
    pub path: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    pub phase: String,
    pub init_container_statuses: Vec<ContainerStatus>,
    pub container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerStatus {
    pub name: String,
    pub image: String,
    pub ready: bool,
    pub restart_count: u64,
    pub state: ContainerState,
    pub last_state: ContainerState,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerState {
    pub waiting: Waiting,
    pub terminated: Terminated,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Waiting {
    pub reason: String,
    pub message: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Terminated {
    pub exit_code: Option<i64>,
    pub reason: String,
    pub message: Option<String>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::go_json::decode;
    use serde_json::json;

    #[test]
    fn absent_and_null_fields_read_as_empty() {
        let node = json!({ "metadata": { "name": "a", "labels": null }, "spec": { "taints": null } });
        let page: List<Node> = decode(json!({ "items": [node], "metadata": { "continue": null } })).unwrap();
        assert_eq!(page.metadata.next_page, "");
        assert_eq!(page.items[0].metadata.name, "a");
        assert!(!page.items[0].is_ready());
    }

    #[test]
    fn a_field_of_another_type_is_an_error() {
        assert!(decode::<Node>(json!({ "spec": { "taints": 1 } })).is_err());
    }
}
