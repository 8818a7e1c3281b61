//! Lifecycle hooks, and ending an instance.

use crate::Aws;
use agent_ports::names::InstanceId;
use agent_ports::{AutoScaling, Hook, PortResult, Scaled, arn};
use async_trait::async_trait;

/// Auto Scaling has no code of its own for an action that is not pending.
fn was_pending<T>(outcome: PortResult<T>) -> PortResult<bool> {
    match outcome {
        Err(fault) if fault.code == "ValidationError" => Ok(false),
        other => other.map(|_| true),
    }
}

#[async_trait]
impl AutoScaling for Aws {
    async fn instance(&self, region: &str, id: &InstanceId) -> PortResult<Option<Scaled>> {
        let scaling = &self.clients.scaling(region).await?;
        let result = scaling
            .client
            .describe_auto_scaling_instances()
            .instance_ids(&**id)
            .send()
            .await;
        let reply = self.finish(scaling, ("autoscaling:DescribeAutoScalingInstances", "*"), result)?;
        let found = reply.auto_scaling_instances().first();
        Ok(found.and_then(|details| {
            Some(Scaled {
                group: details.auto_scaling_group_name()?.into(),
                state: details.lifecycle_state()?.into(),
            })
        }))
    }

    async fn terminate(&self, region: &str, id: &InstanceId) -> PortResult<()> {
        let scaling = &self.clients.scaling(region).await?;
        let request = scaling
            .client
            .terminate_instance_in_auto_scaling_group()
            .instance_id(&**id)
            .should_decrement_desired_capacity(false);
        let call = (
            "autoscaling:TerminateInstanceInAutoScalingGroup",
            &*arn::scaling_group(region, "*"),
        );
        self.finish(scaling, call, request.send().await).map(drop)
    }

    async fn heartbeat(&self, region: &str, Hook { group, name, instance }: Hook<'_>) -> PortResult<bool> {
        let scaling = &self.clients.scaling(region).await?;
        let request = scaling
            .client
            .record_lifecycle_action_heartbeat()
            .auto_scaling_group_name(group);
        let result = request.lifecycle_hook_name(name).instance_id(&**instance).send().await;
        let call = (
            "autoscaling:RecordLifecycleActionHeartbeat",
            &*arn::scaling_group(region, group),
        );
        was_pending(self.finish(scaling, call, result))
    }

    async fn complete(&self, region: &str, Hook { group, name, instance }: Hook<'_>) -> PortResult<bool> {
        let scaling = &self.clients.scaling(region).await?;
        let request = scaling
            .client
            .complete_lifecycle_action()
            .auto_scaling_group_name(group)
            .lifecycle_hook_name(name);
        let result = request
            .instance_id(&**instance)
            .lifecycle_action_result("CONTINUE")
            .send()
            .await;
        was_pending(self.finish(
            scaling,
            (
                "autoscaling:CompleteLifecycleAction",
                &arn::scaling_group(region, group),
            ),
            result,
        ))
    }
}
