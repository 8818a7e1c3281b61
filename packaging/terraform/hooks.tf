# The lifecycle hooks that cluster.toml names. They are resources of their own, since a change to a group's
# `initial_lifecycle_hook` would replace the group.

locals {
  auto_scaling_groups = merge(
    { for name, member in local.members : "member ${name}" => { name = aws_autoscaling_group.member[name].name, group = member.group } },
    { for name, group in aws_autoscaling_group.group : name => { name = group.name, group = name } },
  )
}

resource "aws_autoscaling_lifecycle_hook" "launch" {
  for_each               = { for key, scaling in local.auto_scaling_groups : key => scaling if local.groups[scaling.group].launch_hook != null }
  name                   = local.groups[each.value.group].launch_hook
  autoscaling_group_name = each.value.name
  lifecycle_transition   = "autoscaling:EC2_INSTANCE_LAUNCHING"
  # Nothing answers until the instance has booted and read its config.
  heartbeat_timeout = 600
  default_result    = "ABANDON"
}

resource "aws_autoscaling_lifecycle_hook" "termination" {
  for_each               = { for key, scaling in local.auto_scaling_groups : key => scaling if local.groups[scaling.group].termination_hook != null }
  name                   = local.groups[each.value.group].termination_hook
  autoscaling_group_name = each.value.name
  lifecycle_transition   = "autoscaling:EC2_INSTANCE_TERMINATING"
  heartbeat_timeout      = 300
  default_result         = "CONTINUE"
}
