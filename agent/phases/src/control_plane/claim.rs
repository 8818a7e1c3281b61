//! Work that only one control plane may do at a time. It says so in a ConfigMap of `kube-system`.

use agent_clients::kube::{self, objects::ConfigMap};
use agent_model::finding::Finding;
use agent_model::status;
use agent_ports::{ApiAccess, Ports, Request};
use serde_json::{Value, json};
use std::time::Duration;

pub const CONFIG_MAPS: &str = "/api/v1/namespaces/kube-system/configmaps";
/// After this, another node takes over from one that died halfway.
pub const CLAIM_LASTS: Duration = Duration::from_secs(300);

/// The node whose claim still lasts.
pub fn claimant<'a>(ports: &Ports, record: Option<&'a ConfigMap>) -> Option<&'a str> {
    let record = record?;
    let until = humantime::parse_rfc3339(record.value("claimed-until")).ok()?;
    let left = until.duration_since(ports.host.now()).ok()?;
    // A claim that ends too far ahead was made by a wrong clock.
    (left < 2 * CLAIM_LASTS).then(|| record.value("claimed-by"))
}

/// Also writes `data`. `false` if the record is no longer as `old` has it.
pub async fn claim(
    ports: &Ports,
    admin: &ApiAccess,
    (name, old): (&str, Option<&ConfigMap>),
    node: &str,
    mut data: Value,
) -> Result<bool, Finding> {
    data["format"] = "1".into();
    data["claimed-by"] = node.into();
    data["claimed-until"] = status::timestamp(ports.host.now() + CLAIM_LASTS).into();
    write_if_unchanged(ports, admin, (name, old), data).await
}

/// `false` if the record is no longer as `old` has it.
pub async fn write_if_unchanged(
    ports: &Ports,
    admin: &ApiAccess,
    (name, old): (&str, Option<&ConfigMap>),
    data: Value,
) -> Result<bool, Finding> {
    let read_at = old.and_then(|old| old.metadata.resource_version.as_ref());
    let record = json!({ "metadata": { "name": name, "resourceVersion": read_at }, "data": data });
    match old {
        Some(_) => kube::change(ports, admin, &format!("{CONFIG_MAPS}/{name}"), Request::Patch(&record)).await,
        None => kube::change(ports, admin, CONFIG_MAPS, Request::Post(&record)).await,
    }
}

/// Ends the claim, and writes `data`.
pub async fn finish(ports: &Ports, admin: &ApiAccess, name: &str, mut data: Value) -> Result<(), Finding> {
    data["claimed-by"] = Value::Null;
    data["claimed-until"] = Value::Null;
    let patch = json!({ "data": data });
    kube::change(ports, admin, &format!("{CONFIG_MAPS}/{name}"), Request::Patch(&patch)).await?;
    Ok(())
}
