//! Finding where the API server keeps an object of any kind.

use super::client::get;
use agent_model::addons::ObjectName;
use agent_model::finding::Finding;
use agent_ports::{ApiAccess, Ports};
use serde::Deserialize;
use std::collections::BTreeMap;

#[derive(Default, Deserialize)]
#[serde(default)]
struct ResourceList {
    resources: Vec<Resource>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Resource {
    name: String,
    kind: String,
    namespaced: bool,
}

/// Remembers each API group's kinds.
#[derive(Default)]
pub struct Discovery(BTreeMap<String, Vec<Resource>>);

impl Discovery {
    /// `None` if the API server has no such kind. As for kubectl, an object with no namespace is in `default`.
    pub async fn path(
        &mut self,
        ports: &Ports,
        access: &ApiAccess,
        object: &ObjectName,
    ) -> Result<Option<String>, Finding> {
        let root = if object.api_version.contains('/') {
            "apis"
        } else {
            "api"
        };
        let group = format!("/{root}/{}", object.api_version);
        // A subresource has a slash in its name, and often its parent's kind.
        let is_its_kind = |resource: &&Resource| resource.kind == object.kind && !resource.name.contains('/');
        let known = self.0.entry(group.clone()).or_default();
        if !known.iter().any(|resource| is_its_kind(&resource)) {
            *known = get::<ResourceList>(ports, access, &group)
                .await?
                .unwrap_or_default()
                .resources;
        }
        Ok(known.iter().find(is_its_kind).map(|resource| {
            let namespace = match (resource.namespaced, object.namespace.as_str()) {
                (false, _) => String::new(),
                (true, "") => "/namespaces/default".into(),
                (true, namespace) => format!("/namespaces/{namespace}"),
            };
            format!("{group}{namespace}/{}/{}", resource.name, object.name)
        }))
    }
}
