variable "region" {
  type = string
}

variable "ami" {
  description = "An image with bootstrap-agent, containerd, kubelet, kubeadm and the CNI plugins"
  type        = string
}

variable "bucket" {
  description = "The name of the bucket to create. The store is its root"
  type        = string
}

variable "admin_cidrs" {
  description = "Who may reach the API from outside the VPC"
  type        = list(string)
  default     = []
}

variable "cluster_name" {
  description = "`cluster.name` in cluster.toml"
  type        = string
  default     = "prod.example.com"
}

variable "pod_cidr" {
  description = "`cluster.pod_cidr` in cluster.toml"
  type        = string
  default     = "100.96.0.0/11"
}

variable "zones" {
  description = "The last letters of the availability zones. Add only at the end: a zone's place decides its subnet"
  type        = list(string)
  default     = ["a", "b", "c"]
}

variable "members" {
  description = "Each etcd member, and the last letter of its zone"
  type        = map(string)
  default     = { a = "a", b = "b", c = "c" }
}

variable "etcd_clusters" {
  type    = set(string)
  default = ["main", "events"]
}

variable "instance_types" {
  description = "By group. Each group needs its policy in GROUP.policy.json"
  type        = object({ control-plane = string, nodes = string })
  default     = { control-plane = "m6i.large", nodes = "m6i.large" }
}

variable "workers" {
  type    = number
  default = 2
}
