# For a copy of the Terraform example of release 0.1.0. This file takes the place of its instances.tf, store.tf and
# volumes.tf. Its network stays as it is, so no running instance is touched. docs/terraform.md has the steps.

module "cluster" {
  source = "./bootstrap-agent"
  config = "${path.root}/cluster.toml"
  amis   = { amd64 = var.ami }

  groups = {
    control-plane = { instance_types = [var.instance_types["control-plane"]] }
    nodes         = { instance_types = [var.instance_types["nodes"]], min = var.workers, max = var.workers }
  }

  vpc = {
    id              = aws_vpc.cluster.id
    private_subnets = { for letter, subnet in aws_subnet.zone : "${var.region}${letter}" => subnet.id }
  }
  member_zones = { for member, letter in var.members : member => "${var.region}${letter}" }
  api_cidrs    = concat([aws_vpc.cluster.cidr_block], var.admin_cidrs)

  # The example's subnets have no NAT gateway.
  public_addresses = true
  # Old instances admit only this group. Take it out once they are all replaced.
  security_group_ids = [aws_security_group.nodes.id]
}

moved {
  from = aws_ebs_volume.etcd
  to   = module.cluster.aws_ebs_volume.etcd
}

moved {
  from = aws_s3_bucket.store
  to   = module.cluster.aws_s3_bucket.store[0]
}

moved {
  from = aws_s3_bucket_public_access_block.store
  to   = module.cluster.aws_s3_bucket_public_access_block.store[0]
}

moved {
  from = aws_s3_bucket_versioning.store
  to   = module.cluster.aws_s3_bucket_versioning.store[0]
}

moved {
  from = aws_s3_bucket_lifecycle_configuration.store
  to   = module.cluster.aws_s3_bucket_lifecycle_configuration.store[0]
}

moved {
  from = aws_iam_role.group
  to   = module.cluster.aws_iam_role.group
}

moved {
  from = aws_iam_role_policy.group
  to   = module.cluster.aws_iam_role_policy.group
}

moved {
  from = aws_iam_instance_profile.group
  to   = module.cluster.aws_iam_instance_profile.group
}

moved {
  from = aws_launch_template.group
  to   = module.cluster.aws_launch_template.group
}

moved {
  from = aws_autoscaling_group.member
  to   = module.cluster.aws_autoscaling_group.member
}

moved {
  from = aws_autoscaling_group.nodes
  to   = module.cluster.aws_autoscaling_group.group["nodes"]
}
