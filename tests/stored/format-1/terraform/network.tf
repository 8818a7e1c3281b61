resource "aws_vpc" "cluster" {
  cidr_block           = "172.20.0.0/16"
  enable_dns_support   = true
  enable_dns_hostnames = true
  tags                 = { Name = var.cluster_name }
}

resource "aws_internet_gateway" "cluster" {
  vpc_id = aws_vpc.cluster.id
}

# Public, to keep the example small. Private subnets behind a NAT gateway work the same way.
resource "aws_subnet" "zone" {
  for_each                = { for index, letter in var.zones : letter => index }
  vpc_id                  = aws_vpc.cluster.id
  availability_zone       = "${var.region}${each.key}"
  cidr_block              = cidrsubnet(aws_vpc.cluster.cidr_block, 3, each.value)
  map_public_ip_on_launch = true
}

# The tag has the agent add the pods' routes. With `route` blocks here, Terraform would delete them.
resource "aws_route_table" "cluster" {
  vpc_id = aws_vpc.cluster.id
  tags   = local.cluster_tag
}

resource "aws_route" "internet" {
  route_table_id         = aws_route_table.cluster.id
  destination_cidr_block = "0.0.0.0/0"
  gateway_id             = aws_internet_gateway.cluster.id
}

resource "aws_route_table_association" "zone" {
  for_each       = aws_subnet.zone
  subnet_id      = each.value.id
  route_table_id = aws_route_table.cluster.id
}

# Private, so that it needs no delegation.
resource "aws_route53_zone" "cluster" {
  name          = var.cluster_name
  force_destroy = true
  vpc {
    vpc_id = aws_vpc.cluster.id
  }
}

resource "aws_security_group" "nodes" {
  name   = "${local.name}-nodes"
  vpc_id = aws_vpc.cluster.id

  ingress {
    description = "Nodes, and pods under their own addresses"
    protocol    = "-1"
    from_port   = 0
    to_port     = 0
    self        = true
    cidr_blocks = [var.pod_cidr]
  }

  egress {
    protocol    = "-1"
    from_port   = 0
    to_port     = 0
    cidr_blocks = ["0.0.0.0/0"]
  }
}

resource "aws_security_group" "api" {
  name   = "${local.name}-api"
  vpc_id = aws_vpc.cluster.id

  ingress {
    protocol    = "tcp"
    from_port   = 6443
    to_port     = 6443
    cidr_blocks = concat([aws_vpc.cluster.cidr_block], var.admin_cidrs)
  }
}
