//! What the metadata service says of the instance's future.

use agent_ports::{PortResult, Ports};
use serde_json::Value;

pub async fn item(ports: &Ports, path: &str) -> PortResult<Option<String>> {
    let answer = ports.metadata.get(path).await?;
    Ok(answer.map(|bytes| String::from_utf8_lossy(&bytes).trim().into()))
}

pub async fn target_state(ports: &Ports) -> PortResult<Option<String>> {
    item(ports, "meta-data/autoscaling/target-lifecycle-state").await
}

pub fn termination(target_state: &str) -> Option<String> {
    target_state
        .ends_with("Terminated")
        .then(|| "Auto Scaling is terminating this instance".into())
}

pub async fn spot_notice(ports: &Ports) -> PortResult<Option<String>> {
    let notice = item(ports, "meta-data/spot/instance-action").await?.unwrap_or_default();
    let notice: Value = serde_json::from_str(&notice).unwrap_or_default();
    // A hibernated instance wakes in the same boot, and would find itself still leaving.
    Ok(match notice["action"].as_str() {
        Some(action @ ("stop" | "terminate")) => Some(format!("EC2 is about to {action} this spot instance")),
        Some(_) | None => None,
    })
}

/// Why the instance is about to go away, if the metadata service says that it is.
pub async fn notice_to_leave(ports: &Ports) -> PortResult<Option<String>> {
    let target = target_state(ports).await?.unwrap_or_default();
    match termination(&target) {
        Some(why) => Ok(Some(why)),
        None => spot_notice(ports).await,
    }
}
