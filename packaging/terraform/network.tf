# A VPC with a private and a public subnet in each zone, unless the user brings one.

data "aws_availability_zones" "region" {
  # Not Local Zones. The state is left out, so that an outage of a zone changes no plan.
  filter {
    name   = "opt-in-status"
    values = ["opt-in-not-required"]
  }
}

locals {
  makes_vpc    = var.vpc == null
  region_zones = sort(data.aws_availability_zones.region.names)
  usual_zones  = local.makes_vpc ? slice(local.region_zones, 0, min(3, length(local.region_zones))) : keys(var.vpc.private_subnets)
  zones        = var.zones == null ? local.usual_zones : var.zones
  own_zones    = { for index, zone in local.zones : zone => index if local.makes_vpc }

  # The cloud controller keeps pods' routes in one table only.
  has_one_route_table = local.cluster.routes_pods && local.cluster.has_cloud_controller
  nat_zone_of         = { for zone in keys(local.own_zones) : zone => local.has_one_route_table ? local.zones[0] : zone }
  nat_zones           = toset(values(local.nat_zone_of))

  vpc_id          = local.makes_vpc ? aws_vpc.cluster[0].id : var.vpc.id
  private_subnets = local.makes_vpc ? { for zone, subnet in aws_subnet.private : zone => subnet.id } : var.vpc.private_subnets
  public_subnets  = local.makes_vpc ? { for zone, subnet in aws_subnet.public : zone => subnet.id } : var.vpc.public_subnets
}

resource "aws_vpc" "cluster" {
  count                = local.makes_vpc ? 1 : 0
  cidr_block           = var.vpc_cidr
  enable_dns_support   = true
  enable_dns_hostnames = true
  tags                 = merge(local.cluster_tag, { Name = local.cluster.name })
}

# Each takes an eighth of the range, and the public ones share the last eighth.
resource "aws_subnet" "private" {
  for_each          = local.own_zones
  vpc_id            = local.vpc_id
  availability_zone = each.key
  cidr_block        = cidrsubnet(var.vpc_cidr, 3, each.value)
  tags              = merge(local.cluster_tag, { Name = "private-${each.key}.${local.cluster.name}", "kubernetes.io/role/internal-elb" = "1" })
}

resource "aws_subnet" "public" {
  for_each          = local.own_zones
  vpc_id            = local.vpc_id
  availability_zone = each.key
  cidr_block        = cidrsubnet(cidrsubnet(var.vpc_cidr, 3, 7), 3, each.value)
  tags              = merge(local.cluster_tag, { Name = "public-${each.key}.${local.cluster.name}", "kubernetes.io/role/elb" = "1" })
}

resource "aws_internet_gateway" "cluster" {
  count  = local.makes_vpc ? 1 : 0
  vpc_id = local.vpc_id
}

resource "aws_route_table" "public" {
  count  = local.makes_vpc ? 1 : 0
  vpc_id = local.vpc_id
  tags   = { Name = "public.${local.cluster.name}" }
}

resource "aws_route" "internet" {
  count                  = local.makes_vpc ? 1 : 0
  route_table_id         = aws_route_table.public[0].id
  destination_cidr_block = "0.0.0.0/0"
  gateway_id             = aws_internet_gateway.cluster[0].id
}

resource "aws_route_table_association" "public" {
  for_each       = aws_subnet.public
  subnet_id      = each.value.id
  route_table_id = aws_route_table.public[0].id
}

resource "aws_eip" "nat" {
  for_each = local.nat_zones
  domain   = "vpc"
}

resource "aws_nat_gateway" "zone" {
  for_each      = local.nat_zones
  allocation_id = aws_eip.nat[each.key].allocation_id
  subnet_id     = aws_subnet.public[each.key].id
  depends_on    = [aws_internet_gateway.cluster]
}

# The tag has the pods' routes added here. With `route` blocks, Terraform would delete those.
resource "aws_route_table" "private" {
  for_each = local.nat_zones
  vpc_id   = local.vpc_id
  tags     = merge(local.cluster_tag, { Name = "private-${each.key}.${local.cluster.name}" })
}

resource "aws_route" "nat" {
  for_each               = local.nat_zones
  route_table_id         = aws_route_table.private[each.key].id
  destination_cidr_block = "0.0.0.0/0"
  nat_gateway_id         = aws_nat_gateway.zone[each.key].id
}

resource "aws_route_table_association" "private" {
  for_each       = aws_subnet.private
  subnet_id      = each.value.id
  route_table_id = aws_route_table.private[local.nat_zone_of[each.key]].id
}

# Backups and image layers then pass no NAT gateway, which charges by the byte.
resource "aws_vpc_endpoint" "s3" {
  count           = local.makes_vpc ? 1 : 0
  vpc_id          = local.vpc_id
  service_name    = "com.amazonaws.${data.aws_availability_zones.region.id}.s3"
  route_table_ids = [for table in aws_route_table.private : table.id]
}

resource "aws_route53_zone" "private" {
  count = local.makes_vpc && local.cluster.private_zone != null ? 1 : 0
  name  = local.cluster.private_zone
  # The nodes' records are not Terraform's, and they write them again.
  force_destroy = true

  vpc {
    vpc_id = local.vpc_id
  }

  # So that other VPCs can be associated with it.
  lifecycle {
    ignore_changes = [vpc]
  }
}
