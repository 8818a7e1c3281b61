# A network load balancer for the API, if `api_endpoint` is no name that the nodes publish themselves.

locals {
  api                = local.cluster.api
  has_load_balancer  = local.api.needs_load_balancer
  load_balancer_name = "${trimsuffix(substr(replace(local.name, "_", "-"), 0, 20), "-")}-${substr(sha256(local.cluster.name), 0, 6)}"
  is_api_in_own_zone = length(aws_route53_zone.private) > 0 && endswith(local.api.host, ".${coalesce(local.cluster.private_zone, "-")}")
}

resource "aws_lb" "api" {
  count                            = local.has_load_balancer ? 1 : 0
  name                             = local.load_balancer_name
  load_balancer_type               = "network"
  internal                         = !var.public_api
  subnets                          = values(var.public_api ? local.public_subnets : local.private_subnets)
  security_groups                  = [aws_security_group.role["load-balancer"].id]
  enable_cross_zone_load_balancing = true
  # A new one would have another name, which every node's config and certificate would lack.
  enable_deletion_protection = var.deletion_protection
  depends_on                 = [aws_internet_gateway.cluster]
}

resource "aws_lb_target_group" "api" {
  count    = local.has_load_balancer ? 1 : 0
  name     = local.load_balancer_name
  vpc_id   = local.vpc_id
  protocol = "TCP"
  port     = local.api.server_port
  # With it, a control plane that the load balancer sends back to itself gets no answer (hairpinning).
  preserve_client_ip = false
  # Clients' watches then end, and move to another API server.
  deregistration_delay   = 30
  connection_termination = true

  health_check {
    protocol            = local.api.has_open_health ? "HTTPS" : "TCP"
    path                = local.api.has_open_health ? "/readyz" : null
    interval            = 10
    timeout             = 5
    healthy_threshold   = 2
    unhealthy_threshold = 2
  }
}

resource "aws_lb_listener" "api" {
  count             = local.has_load_balancer ? 1 : 0
  load_balancer_arn = aws_lb.api[0].arn
  protocol          = "TCP"
  port              = local.api.port

  default_action {
    type             = "forward"
    target_group_arn = aws_lb_target_group.api[0].arn
  }
}

resource "aws_route53_record" "api" {
  count   = local.has_load_balancer && local.is_api_in_own_zone ? 1 : 0
  zone_id = aws_route53_zone.private[0].zone_id
  name    = local.api.host
  type    = "A"

  alias {
    name                   = aws_lb.api[0].dns_name
    zone_id                = aws_lb.api[0].zone_id
    evaluate_target_health = false
  }
}
