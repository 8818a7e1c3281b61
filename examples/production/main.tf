variable "ami" {
  type = string
}

variable "admin_cidrs" {
  type = list(string)
}

variable "deletion_protection" {
  default = true
}

module "cluster" {
  source = "../../packaging/terraform"
  config = "${path.root}/cluster.toml"
  amis   = { amd64 = var.ami }

  groups = {
    nodes = { min = 2, max = 10, spot = true, instance_types = ["m6i.large", "m6a.large", "m5.large"] }
    gpu   = { min = 0, max = 2 } # Give it `ami`, with NVIDIA's driver, before it grows.
  }

  network    = "cilium"
  add_ons    = ["ebs-csi", "cluster-autoscaler"]
  public_api = true
  api_cidrs  = var.admin_cidrs

  deletion_protection = var.deletion_protection
}

output "cluster" {
  value = module.cluster
}

output "api_endpoint" {
  value = module.cluster.load_balancer_endpoint
}
