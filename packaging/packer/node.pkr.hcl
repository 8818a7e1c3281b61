# Bakes a Debian 13 AMI that can be any node of a cluster.
#   packer init packaging/packer
#   packer build -var region=us-west-2 -var package=dist/bootstrap-agent_0.1.0_amd64.deb packaging/packer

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

variable "architecture" {
  type        = string
  default     = "amd64"
  description = "amd64 or arm64, as the package's"
}

source "amazon-ebs" "node" {
  region        = var.region
  instance_type = var.architecture == "arm64" ? "t4g.small" : "t3.small"
  ami_name      = "bootstrap-agent-${var.kubernetes_version}-${var.architecture}-${formatdate("YYYYMMDDhhmm", timestamp())}"
  imds_support  = "v2.0"

  ssh_username              = "admin"
  ssh_clear_authorized_keys = true

  source_ami_filter {
    owners      = ["136693071363"] # Debian's own account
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
    execute_command = "sudo bash '{{ .Path }}' '${var.kubernetes_version}' /tmp/bootstrap-agent.deb"
  }

  provisioner "shell" {
    inline = ["sudo agent doctor --image"]
  }
}
