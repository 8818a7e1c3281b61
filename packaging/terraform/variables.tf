variable "config" {
  description = "The path of cluster.toml. The output of `agent terraform-input` must be at that path with .json added"
  type        = string
}

variable "amis" {
  description = "The AMI for each architecture, amd64 or arm64, of the groups that name none"
  type        = map(string)
  default     = {}
}

variable "groups" {
  description = "The settings of any of cluster.toml's groups. docs/terraform.md has the defaults"
  type = map(object({
    ami                = optional(string)
    architecture       = optional(string, "amd64")
    instance_types     = optional(list(string))
    min                = optional(number)
    max                = optional(number)
    spot               = optional(bool, false)
    on_demand          = optional(number, 0)
    root_volume_gib    = optional(number, 40)
    members            = optional(list(string))
    policy_arns        = optional(map(string), {})
    auto_scaling_group = optional(bool, true)
  }))
  default = {}

  validation {
    condition     = alltrue([for group in var.groups : contains(["amd64", "arm64"], group.architecture)])
    error_message = "A group's architecture is amd64 or arm64."
  }
}

variable "network" {
  description = "The pod network, whose ports are opened on the control plane: cilium, calico, vpc-cni or other"
  type        = string
  default     = "other"

  validation {
    condition     = contains(["cilium", "calico", "vpc-cni", "other"], var.network)
    error_message = "The network is cilium, calico, vpc-cni or other."
  }
}

variable "add_ons" {
  description = "The add-ons that get IAM permissions: ebs-csi and cluster-autoscaler"
  type        = set(string)
  default     = []

  validation {
    condition     = length(setsubtract(var.add_ons, ["ebs-csi", "cluster-autoscaler"])) == 0
    error_message = "The module knows the permissions of ebs-csi and cluster-autoscaler."
  }
}

variable "vpc" {
  description = "A VPC of yours, with a subnet in each zone, by the zone's name. Without it the module makes one"
  type = object({
    id              = string
    private_subnets = map(string)
    public_subnets  = optional(map(string), {})
  })
  default = null
}

variable "vpc_cidr" {
  description = "The range of the VPC that the module makes"
  type        = string
  default     = "172.20.0.0/16"
}

variable "zones" {
  description = "The availability zones, in an order that never changes. Default: the region's first three, or those of `vpc`"
  type        = list(string)
  default     = null
}

variable "member_zones" {
  description = "The zone of each etcd member. Default: the first zone for member a, the second for b, and so on, round and round"
  type        = map(string)
  default     = {}
}

variable "etcd_volume_gib" {
  description = "The size of each etcd volume. It can grow while the cluster runs"
  type        = number
  default     = 20
}

variable "api_cidrs" {
  description = "Who may reach the API, besides the cluster itself"
  type        = list(string)
  default     = []
}

variable "public_api" {
  description = "Whether the load balancer faces the internet. It still admits only api_cidrs and the cluster"
  type        = bool
  default     = false
}

variable "public_addresses" {
  description = "Whether instances get public addresses, for a VPC of yours that has no NAT gateway"
  type        = bool
  default     = false
}

variable "security_group_ids" {
  description = "More security groups for every instance"
  type        = list(string)
  default     = []
}

variable "create_bucket" {
  description = "Whether the module makes the state store's bucket"
  type        = bool
  default     = true
}

variable "deletion_protection" {
  description = "Whether a plan that would delete etcd's volumes or the bucket fails. docs/terraform.md says how to lift it"
  type        = bool
  default     = true
}
