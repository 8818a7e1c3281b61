# Bakes a Debian 13 AMI that can be any node of a cluster.
#   packer init packaging/packer
#   packer build -var region=us-west-2 -var package=dist/bootstrap-agent_0.2.0_amd64.deb packaging/packer
# In a region with no default VPC, add -var subnet_id=SUBNET.

packer {
  required_plugins {
    amazon = {
      source  = "github.com/hashicorp/amazon"
      version = "~> 1.3"
    }
  }
}

variable "region" {
  type = string
}

variable "package" {
  type        = string
  description = "The agent's .deb, from packaging/release"
}

variable "kubernetes_version" {
  type    = string
  default = "1.34.3"
}

variable "containerd_version" {
  type        = string
  default     = "2.0.11"
  description = "One that containerd's RELEASES.md lists for kubernetes_version"
}

variable "subnet_id" {
  type        = string
  default     = null
  description = "A public subnet for the instance that is baked. Without one, the region needs a default VPC"
}

variable "debian_account" {
  type        = string
  default     = "136693071363"
  description = "The owner of the Debian AMI to start from. The default is Debian's own, and is not valid in China or GovCloud"
}

variable "architecture" {
  type        = string
  default     = "amd64"
  description = "amd64 or arm64, as the package's"
}

variable "tags" {
  type        = map(string)
  default     = {}
  description = "For the AMI, its snapshot and the instance that is baked"
}

source "amazon-ebs" "node" {
  region        = var.region
  instance_type = var.architecture == "arm64" ? "t4g.small" : "t3.small"
  ami_name      = "bootstrap-agent-${var.kubernetes_version}-${var.architecture}-${formatdate("YYYYMMDDhhmm", timestamp())}"
  imds_support  = "v2.0"
  tags          = var.tags
  run_tags      = var.tags

  subnet_id = var.subnet_id
  # Only a default subnet gives one unasked.
  associate_public_ip_address = var.subnet_id == null ? null : true

  ssh_username              = "admin"
  ssh_clear_authorized_keys = true

  source_ami_filter {
    owners      = [var.debian_account]
    filters     = { name = "debian-13-${var.architecture}-*" }
    most_recent = true
  }
}

build {
  sources = ["source.amazon-ebs.node"]

  provisioner "file" {
    source      = var.package
    destination = "/tmp/bootstrap-agent.deb"
  }

  provisioner "shell" {
    script          = "${path.root}/provision"
    execute_command = "sudo bash '{{ .Path }}' '${var.kubernetes_version}' '${var.containerd_version}' /tmp/bootstrap-agent.deb"
  }

  provisioner "shell" {
    inline = ["sudo agent doctor --image"]
  }
}
