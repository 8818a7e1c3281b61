# A security group for each role. Every way in is a row of `local.openings`.

locals {
  node_roles = toset([for group in local.cluster.groups : group.role])
  roles      = setunion(local.node_roles, local.has_load_balancer ? ["load-balancer"] : [])
  etcd_roles = distinct([for group in local.cluster.groups : group.role if group.runs_etcd])

  # Where pods are routed, their packets come from `pod_cidr` and belong to no security group.
  nodes_and_pods = concat(["control-plane", "worker"], local.cluster.routes_pods ? local.cluster.pod_cidrs : [])

  network_ports = {
    cilium  = { vxlan = ["udp", 8472], wireguard = ["udp", 51871], health = ["tcp", 4240], hubble = ["tcp", 4244], ping = ["icmp", -1] }
    calico  = { vxlan = ["udp", 4789], wireguard = ["udp", 51820], typha = ["tcp", 5473] }
    vpc-cni = {}
    other   = {}
  }
  # Without a tunnel, CoreDNS on a control plane is reached at its own port.
  dns_ports = local.cluster.routes_pods || var.network == "vpc-cni" ? { dns-udp = ["udp", 53], dns-tcp = ["tcp", 53] } : {}

  # A port of -1 is every port. A source is a role or a CIDR range.
  openings = concat(
    [
      { what = "pods", to = ["worker"], protocol = "-1", port = -1, from = local.nodes_and_pods },
      { what = "api", to = ["control-plane"], protocol = "tcp", port = local.api.server_port, from = concat(local.nodes_and_pods, local.has_load_balancer ? ["load-balancer"] : var.api_cidrs) },
      { what = "api", to = ["load-balancer"], protocol = "tcp", port = local.api.port, from = concat(local.nodes_and_pods, var.api_cidrs) },
      { what = "kubelet", to = ["control-plane"], protocol = "tcp", port = 10250, from = local.nodes_and_pods },
    ],
    [
      for name, port in merge(local.network_ports[var.network], local.dns_ports) :
      { what = name, to = ["control-plane"], protocol = port[0], port = tonumber(port[1]), from = local.nodes_and_pods }
    ],
    [
      for ports in local.cluster.etcd_ports :
      { what = "etcd-client", to = local.etcd_roles, protocol = "tcp", port = ports.client, from = distinct(concat(local.etcd_roles, ["control-plane"])) }
    ],
    [
      for ports in local.cluster.etcd_ports :
      { what = "etcd-peer", to = local.etcd_roles, protocol = "tcp", port = ports.peer, from = local.etcd_roles }
    ],
    [
      for ports in local.cluster.etcd_ports :
      { what = "etcd-metrics", to = local.etcd_roles, protocol = "tcp", port = ports.metrics, from = local.nodes_and_pods } if ports.metrics != null
    ],
    [
      for port in local.cluster.agent_metrics_port[*] :
      { what = "agent-metrics", to = ["control-plane", "etcd"], protocol = "tcp", port = port, from = local.nodes_and_pods }
    ],
  )

  rules = merge([
    for opening in local.openings : {
      for pair in setproduct(opening.to, distinct(opening.from)) :
      "${opening.what} ${opening.port} to ${pair[0]} from ${pair[1]}" => merge(opening, { to = pair[0], from = pair[1] })
      if contains(local.roles, pair[0]) && (contains(local.roles, pair[1]) || strcontains(pair[1], "/"))
    }
  ]...)
}

# The cloud controller adds its load balancers' rules to the one group of an instance that has the cluster's tag.
resource "aws_security_group" "role" {
  for_each    = local.roles
  name        = "${each.key}.${local.cluster.name}"
  description = "Kubernetes ${each.key}"
  vpc_id      = local.vpc_id
  tags        = merge(each.key == "load-balancer" ? {} : local.cluster_tag, { Name = "${each.key}.${local.cluster.name}" })
}

resource "aws_vpc_security_group_ingress_rule" "opening" {
  for_each          = local.rules
  description       = each.value.what
  security_group_id = aws_security_group.role[each.value.to].id
  ip_protocol       = each.value.protocol
  from_port         = each.value.protocol == "-1" ? null : each.value.port
  to_port           = each.value.protocol == "-1" ? null : each.value.port

  referenced_security_group_id = contains(local.roles, each.value.from) ? aws_security_group.role[each.value.from].id : null
  cidr_ipv4                    = strcontains(each.value.from, ".") ? each.value.from : null
  cidr_ipv6                    = strcontains(each.value.from, ":") ? each.value.from : null
}

# Nodes come to a public load balancer from their NAT gateways' addresses.
resource "aws_vpc_security_group_ingress_rule" "api_from_nat" {
  for_each          = { for zone, address in aws_eip.nat : zone => address if local.has_load_balancer && var.public_api }
  description       = "api"
  security_group_id = aws_security_group.role["load-balancer"].id
  ip_protocol       = "tcp"
  from_port         = local.api.port
  to_port           = local.api.port
  cidr_ipv4         = "${each.value.public_ip}/32"
}

resource "aws_vpc_security_group_egress_rule" "anywhere" {
  for_each          = local.roles
  security_group_id = aws_security_group.role[each.key].id
  ip_protocol       = "-1"
  cidr_ipv4         = "0.0.0.0/0"
}
