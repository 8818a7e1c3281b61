resource "aws_iam_role" "group" {
  for_each = var.instance_types
  name     = "${local.name}-${each.key}"
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = "sts:AssumeRole", Principal = { Service = "ec2.amazonaws.com" } }]
  })
}

# What `agent iam-policy` prints.
resource "aws_iam_role_policy" "group" {
  for_each = aws_iam_role.group
  role     = each.value.id
  policy   = file("${path.module}/${each.key}.policy.json")
}

resource "aws_iam_instance_profile" "group" {
  for_each = aws_iam_role.group
  name     = each.value.name
  role     = each.value.name
}

data "aws_ami" "node" {
  filter {
    name   = "image-id"
    values = [var.ami]
  }
}

resource "aws_launch_template" "group" {
  for_each               = var.instance_types
  name                   = "${local.name}-${each.key}"
  image_id               = var.ami
  instance_type          = each.value
  vpc_security_group_ids = concat([aws_security_group.nodes.id], each.key == "control-plane" ? [aws_security_group.api.id] : [])

  iam_instance_profile {
    arn = aws_iam_instance_profile.group[each.key].arn
  }

  # With one hop, a pod that has its own network cannot get the node's role.
  metadata_options {
    http_endpoint               = "enabled"
    http_tokens                 = "required"
    http_put_response_hop_limit = 1
  }

  block_device_mappings {
    device_name = data.aws_ami.node.root_device_name
    ebs {
      volume_type = "gp3"
      volume_size = 40
      encrypted   = true
    }
  }

  tag_specifications {
    resource_type = "instance"
    tags          = merge(local.cluster_tag, { Name = "${each.key}.${var.cluster_name}" })
  }

  user_data = base64encode(<<-END
    #cloud-config
    write_files:
      - path: /etc/bootstrap-agent/agent.toml
        content: |
          store = "s3://${aws_s3_bucket.store.id}"
          group = "${each.key}"
    runcmd:
      - [systemctl, enable, --now, --no-block, bootstrap-agent]
  END
  )
}

# One instance for each slot, in the zone of the slot's volumes.
resource "aws_autoscaling_group" "member" {
  for_each            = var.members
  name                = "${local.name}-control-plane-${each.key}"
  min_size            = 1
  max_size            = 1
  vpc_zone_identifier = [aws_subnet.zone[each.value].id]

  launch_template {
    id      = aws_launch_template.group["control-plane"].id
    version = aws_launch_template.group["control-plane"].latest_version
  }
}

resource "aws_autoscaling_group" "nodes" {
  name                = "${local.name}-nodes"
  min_size            = var.workers
  max_size            = var.workers
  vpc_zone_identifier = [for subnet in aws_subnet.zone : subnet.id]

  launch_template {
    id      = aws_launch_template.group["nodes"].id
    version = aws_launch_template.group["nodes"].latest_version
  }
}
