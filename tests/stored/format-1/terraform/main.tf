terraform {
  required_version = ">= 1.5"
  required_providers {
    aws = {
      source  = "hashicorp/aws"
      version = ">= 5.0"
    }
  }
}

provider "aws" {
  region = var.region

  # The agent's marks on the volumes, which Terraform would otherwise delete.
  ignore_tags {
    key_prefixes = ["bootstrap-agent/"]
  }
}

locals {
  name        = replace(var.cluster_name, ".", "-")
  cluster_tag = { "kubernetes.io/cluster/${var.cluster_name}" = "owned" }
}

output "store" {
  value = "s3://${aws_s3_bucket.store.id}"
}
