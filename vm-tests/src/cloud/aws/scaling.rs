//! Auto Scaling's query protocol.

use super::{Operation, Request, tag, text, unsupported};
use agent_sim::cloud::{ApiError, Caller};
use axum::response::IntoResponse;

pub fn operation(request: &Request) -> Operation<'_> {
    let form = request.form();
    let field = move |name: &str| form.get(name).cloned().unwrap_or_default();
    let (name, action) = (field("Action"), format!("autoscaling:{}", field("Action")));
    let (asked, target) = (action.clone(), field("LifecycleHookName"));
    let work = move |cloud: &mut Caller| {
        let result = match name.as_str() {
            "DescribeAutoScalingInstances" => {
                let found = cloud.scaled(&field("InstanceIds.member.1"))?;
                let member = found.map(|it| {
                    tag(
                        "member",
                        text("AutoScalingGroupName", it.group) + &text("LifecycleState", it.state),
                    )
                });
                tag("AutoScalingInstances", member.unwrap_or_default())
            }
            "TerminateInstanceInAutoScalingGroup" if field("ShouldDecrementDesiredCapacity") == "false" => {
                cloud.terminate_in_group(&field("InstanceId")).map(|()| String::new())?
            }
            "CompleteLifecycleAction" if field("LifecycleActionResult") != "CONTINUE" => {
                return Err(unsupported("that result"));
            }
            "CompleteLifecycleAction" | "RecordLifecycleActionHeartbeat" => {
                let [group, hook, instance] = ["AutoScalingGroupName", "LifecycleHookName", "InstanceId"].map(field);
                let absent = ApiError::new(400, "ValidationError", "No active Lifecycle Action found");
                cloud
                    .answer_hook(&action, &group, &hook, &instance)?
                    .then(String::new)
                    .ok_or(absent)?
            }
            other => return Err(unsupported(other)),
        };
        Ok(tag(&format!("{name}Response"), tag(&format!("{name}Result"), result)).into_response())
    };
    (asked, target, Box::new(work))
}
