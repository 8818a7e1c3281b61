//! Whether a power-off is the end. EC2 also reboots an instance by pressing its power button, so it need not be.

use super::notices::notice_to_leave;
use agent_model::plan::NodePlan;
use agent_ports::{PortResult, Ports};

/// Why the instance is going away, if the machine is powering off and AWS confirms that. With no word from AWS the
/// node stays: its volumes come free when it is terminated in any case, and it needs them to boot without AWS.
pub async fn is_for_good(ports: &Ports, node: &NodePlan) -> PortResult<Option<String>> {
    let jobs = ports.systemd.jobs().await?;
    if !jobs
        .iter()
        .any(|job| matches!(job.unit.as_str(), "poweroff.target" | "halt.target"))
    {
        return Ok(None);
    }
    if let Ok(Some(why)) = notice_to_leave(ports).await {
        return Ok(Some(why));
    }
    // A node that has nothing to release may not ask.
    if node.etcd.slots().is_none() && node.network.dns.is_none() {
        return Ok(None);
    }
    let instance = &node.instance;
    let described = ports
        .ec2
        .instances(&instance.region, std::slice::from_ref(&instance.id))
        .await;
    let state = described.unwrap_or_default().pop().map(|described| described.state);
    Ok(match state.as_deref() {
        Some("stopping") => Some("EC2 is stopping this instance".into()),
        Some("shutting-down") => Some("EC2 is terminating this instance".into()),
        Some(_) | None => None,
    })
}
