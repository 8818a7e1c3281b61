# Each etcd member's volumes, and an Auto Scaling group of one instance in their zone.

locals {
  member_names = try(local.cluster.etcd.main.members, [])
  letters      = split("", "abcdefghijklmnopqrstuvwxyz")
  etcd_groups  = [for name, group in local.groups : name if group.runs_etcd]

  # By the name and not by the place in the list, so that removing a member moves no other.
  member_zones = {
    for member in local.member_names :
    member => try(var.member_zones[member], element(local.zones, index(local.letters, member)), local.zones[0])
  }

  groups_of_member = {
    for member in local.member_names : member => [
      for name in local.etcd_groups : name
      if local.groups[name].members == null ? length(local.etcd_groups) == 1 : contains(local.groups[name].members, member)
    ]
  }

  members = {
    for member, groups in local.groups_of_member : member => {
      group = try(groups[0], local.etcd_groups[0])
      name  = "${local.name}-${try(groups[0], "")}-${member}"
    }
  }

  volumes = merge([
    for name, etcd in local.cluster.etcd : {
      for member in etcd.members : "${name}-${member}" => { etcd = name, member = member }
    }
  ]...)
}

# The account's default key may be one of its own, which neither the nodes' roles nor Auto Scaling's may use.
data "aws_kms_key" "ebs" {
  key_id = "alias/aws/ebs"
}

resource "aws_ebs_volume" "etcd" {
  for_each          = local.volumes
  availability_zone = local.member_zones[each.value.member]
  type              = "gp3"
  size              = var.etcd_volume_gib
  encrypted         = true
  kms_key_id        = coalesce(local.cluster.etcd[each.value.etcd].kms_key, data.aws_kms_key.ebs.arn)
  # It is kept in the state, so it holds even if the whole module is taken out of the configuration.
  final_snapshot = true

  tags = merge(local.cluster_tag, {
    Name                             = "${each.value.member}.etcd-${each.value.etcd}.${local.cluster.name}"
    "k8s.io/etcd/${each.value.etcd}" = "${each.value.member}/${join(",", local.cluster.etcd[each.value.etcd].members)}"
  })

  lifecycle {
    # From here on the tags are the agent's: it marks a volume as used, and a restore moves the member to another.
    # A volume that was made with another key keeps it. For a change of `final_snapshot`, the provider sends an empty ModifyVolume.
    ignore_changes = [tags, tags_all, kms_key_id, final_snapshot]

    precondition {
      condition     = contains(keys(var.member_zones), each.value.member) || contains(local.letters, each.value.member)
      error_message = "Give the zone of etcd member ${each.value.member} in `member_zones`."
    }
    precondition {
      condition     = length(local.groups_of_member[each.value.member]) == 1
      error_message = "List etcd member ${each.value.member} in `members` of exactly one of these groups: ${join(", ", local.etcd_groups)}."
    }
  }
}

# It has no instance refresh: nothing would order those of several members, and one apply could end them all.
resource "aws_autoscaling_group" "member" {
  for_each            = local.members
  name                = each.value.name
  min_size            = 1
  max_size            = 1
  vpc_zone_identifier = [local.private_subnets[local.member_zones[each.key]]]
  target_group_arns   = local.target_groups[each.value.group]
  suspended_processes = ["AZRebalance"]
  # Instances wait for the state store, which is filled after the apply.
  wait_for_capacity_timeout = "0"

  launch_template {
    id      = aws_launch_template.group[each.value.group].id
    version = aws_launch_template.group[each.value.group].latest_version
  }

  # A new instance needs the old one's volumes, so the old one has to go first.
  instance_maintenance_policy {
    min_healthy_percentage = 0
    max_healthy_percentage = 100
  }

  dynamic "tag" {
    for_each = local.cluster_tag
    content {
      key                 = tag.key
      value               = tag.value
      propagate_at_launch = false
    }
  }

  # So that the volumes are free, and nothing writes to the bucket or the zone, by the time that they are deleted.
  depends_on = [aws_ebs_volume.etcd, aws_iam_role_policy.group, aws_s3_bucket.store, aws_route53_zone.private]

  lifecycle {
    precondition {
      condition     = !local.groups[each.value.group].spot
      error_message = "The group ${each.value.group} runs etcd, and EC2 may take back all of its spot instances at once."
    }
  }
}
