# For each group of cluster.toml: a role, a launch template and, unless it runs etcd, an Auto Scaling group.

locals {
  unset_group = {
    ami                = null
    architecture       = "amd64"
    instance_types     = null
    min                = null
    max                = null
    spot               = false
    on_demand          = 0
    root_volume_gib    = 40
    members            = null
    policy_arns        = {}
    auto_scaling_group = true
  }
  # The keys of `var.groups`, with those of the agent's input.
  groups = { for name, group in local.cluster.groups : name => merge(group, try(var.groups[name], local.unset_group)) }

  launched_groups = { for name, group in local.groups : name => group if group.auto_scaling_group }
  scaled_groups   = { for name, group in local.launched_groups : name => group if !group.runs_etcd }

  usual_types = { amd64 = "m6i.large", arm64 = "m7g.large", amd64-gpu = "g4dn.xlarge", arm64-gpu = "g5g.xlarge" }
  instance_types = {
    for name, group in local.groups :
    name => coalesce(group.instance_types, [local.usual_types[group.has_gpu ? "${group.architecture}-gpu" : group.architecture]])
  }
  min_sizes = { for name, group in local.groups : name => coalesce(group.min, min(coalesce(group.max, 2), group.has_gpu ? 0 : 2)) }
  max_sizes = { for name, group in local.groups : name => coalesce(group.max, max(coalesce(group.instances, 0), local.min_sizes[name])) }

  target_groups = { for name, group in local.groups : name => group.role == "control-plane" ? aws_lb_target_group.api[*].arn : [] }

  user_data = {
    for name in keys(local.groups) : name => <<-END
      #cloud-config
      write_files:
        - path: /etc/bootstrap-agent/agent.toml
          content: |
            store = ${jsonencode(local.store.url)}
            group = "${name}"
      runcmd:
        - [systemctl, enable, --now, --no-block, bootstrap-agent]
    END
  }

  # From these it learns what a node would be like while the group has none.
  autoscaler_tags = {
    for name, group in local.scaled_groups : name => merge(
      { "k8s.io/cluster-autoscaler/enabled" = "true", "k8s.io/cluster-autoscaler/${local.cluster.name}" = "owned" },
      { for key, value in group.labels : "k8s.io/cluster-autoscaler/node-template/label/${key}" => value },
      { for taint in group.taints : "k8s.io/cluster-autoscaler/node-template/taint/${taint.key}" => "${try(taint.value, "")}:${taint.effect}" },
    ) if group.role == "worker" && local.max_sizes[name] > local.min_sizes[name]
  }
}

resource "aws_iam_role" "group" {
  for_each = local.groups
  name     = "${local.name}-${each.key}"
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = "sts:AssumeRole", Principal = { Service = "ec2.amazonaws.com" } }]
  })
}

resource "aws_iam_role_policy" "group" {
  for_each = local.groups
  role     = aws_iam_role.group[each.key].id
  policy   = jsonencode(each.value.policy)
}

# Only what a session needs. AWS's managed policy would also let every node read every SSM parameter.
resource "aws_iam_role_policy" "session_manager" {
  for_each = local.groups
  name     = "session-manager"
  role     = aws_iam_role.group[each.key].id
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect = "Allow"
      Action = [
        "ssm:UpdateInstanceInformation",
        "ssmmessages:CreateControlChannel",
        "ssmmessages:CreateDataChannel",
        "ssmmessages:OpenControlChannel",
        "ssmmessages:OpenDataChannel",
      ]
      Resource = "*"
    }]
  })
}

resource "aws_iam_role_policy_attachment" "group" {
  for_each = merge([
    for name, group in local.groups : { for key, arn in group.policy_arns : "${name} ${key}" => { group = name, arn = arn } }
  ]...)
  role       = aws_iam_role.group[each.value.group].id
  policy_arn = each.value.arn
}

resource "aws_iam_instance_profile" "group" {
  for_each = aws_iam_role.group
  name     = each.value.name
  role     = each.value.name
}

data "aws_ami" "group" {
  for_each           = local.launched_groups
  include_deprecated = true

  filter {
    name   = "image-id"
    values = [each.value.ami == null ? lookup(var.amis, each.value.architecture, "") : each.value.ami]
  }

  lifecycle {
    precondition {
      condition     = each.value.ami != null || contains(keys(var.amis), each.value.architecture)
      error_message = "The group ${each.key} has no AMI. Give it `ami`, or put one for ${each.value.architecture} in `amis`."
    }
    postcondition {
      condition     = self.architecture == { amd64 = "x86_64", arm64 = "arm64" }[each.value.architecture]
      error_message = "The AMI of the group ${each.key} is for ${self.architecture}, and its `architecture` is ${each.value.architecture}."
    }
  }
}

resource "aws_launch_template" "group" {
  for_each      = local.launched_groups
  name          = "${local.name}-${each.key}"
  image_id      = data.aws_ami.group[each.key].id
  instance_type = local.instance_types[each.key][0]
  user_data     = base64encode(local.user_data[each.key])

  iam_instance_profile {
    arn = aws_iam_instance_profile.group[each.key].arn
  }

  network_interfaces {
    associate_public_ip_address = var.public_addresses
    delete_on_termination       = true
    security_groups             = concat([aws_security_group.role[each.value.role].id], var.security_group_ids)
  }

  # With one hop, a pod that has its own network cannot get the node's role.
  metadata_options {
    http_endpoint               = "enabled"
    http_tokens                 = "required"
    http_put_response_hop_limit = 1
  }

  block_device_mappings {
    device_name = data.aws_ami.group[each.key].root_device_name
    ebs {
      volume_type = "gp3"
      volume_size = each.value.root_volume_gib
      encrypted   = true
      kms_key_id  = data.aws_kms_key.ebs.arn
    }
  }

  tag_specifications {
    resource_type = "instance"
    tags          = merge(local.cluster_tag, { Name = "${each.key}.${local.cluster.name}" })
  }
}

# The size between its bounds is left to cluster-autoscaler, or to you.
resource "aws_autoscaling_group" "group" {
  for_each            = local.scaled_groups
  name                = "${local.name}-${each.key}"
  min_size            = local.min_sizes[each.key]
  max_size            = local.max_sizes[each.key]
  vpc_zone_identifier = values(local.private_subnets)
  target_group_arns   = local.target_groups[each.key]
  # It would end instances for no other reason than an even spread.
  suspended_processes       = ["AZRebalance"]
  wait_for_capacity_timeout = "0"

  mixed_instances_policy {
    instances_distribution {
      on_demand_base_capacity                  = each.value.on_demand
      on_demand_percentage_above_base_capacity = each.value.spot ? 0 : 100
      spot_allocation_strategy                 = "price-capacity-optimized"
    }

    launch_template {
      launch_template_specification {
        launch_template_id = aws_launch_template.group[each.key].id
        version            = aws_launch_template.group[each.key].latest_version
      }

      dynamic "override" {
        for_each = local.instance_types[each.key]
        content {
          instance_type = override.value
        }
      }
    }
  }

  dynamic "tag" {
    for_each = merge(local.cluster_tag, lookup(local.autoscaler_tags, each.key, {}))
    content {
      key                 = tag.key
      value               = tag.value
      propagate_at_launch = false
    }
  }

  # Nodes write to the bucket and the zone, which could not be emptied while they run.
  depends_on = [aws_iam_role_policy.group, aws_s3_bucket.store, aws_route53_zone.private]
}
