# The AWS resources of one cluster, as its cluster.toml describes it. docs/terraform.md is the manual.

terraform {
  required_version = ">= 1.5"
  required_providers {
    aws = {
      source  = "hashicorp/aws"
      version = ">= 5.81"
    }
  }
}

locals {
  # What `agent terraform-input` printed.
  cluster = jsondecode(file("${var.config}.json"))

  name        = replace(local.cluster.name, ".", "-")
  cluster_tag = { "kubernetes.io/cluster/${local.cluster.name}" = "owned" }
  arn_prefix  = "arn:${data.aws_partition.current.partition}"
}

data "aws_partition" "current" {
  lifecycle {
    precondition {
      condition     = local.cluster.format == 1
      error_message = "${var.config}.json is from another release of the agent than this module. Use the same release for both."
    }
    precondition {
      condition     = local.cluster.config_sha256 == filesha256(var.config)
      error_message = "${var.config} has changed. Run: agent terraform-input ${var.config} --store ${local.cluster.store.url} > ${var.config}.json"
    }
    precondition {
      condition     = length(setsubtract(keys(var.groups), keys(local.cluster.groups))) == 0
      error_message = "`groups` may name only the groups of ${var.config}: ${join(", ", keys(local.cluster.groups))}."
    }
    postcondition {
      condition     = self.partition == local.cluster.partition
      error_message = "The policies are for another partition than ${self.partition}. Give --region to `agent terraform-input`."
    }
  }
}

# A plan that would destroy or replace one of these fails, and so does one that would destroy what it stands for.
# `prevent_destroy` cannot be a variable, so it is here, where `terraform state rm` can lift it and lose nothing.
resource "terraform_data" "deletion_protection" {
  for_each = { for name, identity in local.protected : name => identity if var.deletion_protection }

  triggers_replace = each.value

  lifecycle {
    prevent_destroy = true
  }
}

locals {
  # For each thing, the values whose change would make Terraform replace it, or its member's instance.
  protected = merge(
    { for bucket in aws_s3_bucket.store[*].bucket : "store" => [bucket] },
    { for name in [local.load_balancer_name] : "load-balancer" => [name, var.public_api, local.api.port] if local.has_load_balancer },
    {
      for name, volume in local.volumes : name => [
        local.member_zones[volume.member],
        local.private_subnets[local.member_zones[volume.member]],
        local.members[volume.member].name,
      ]
    },
  )
}
