output "store" {
  description = "The state store, for BOOTSTRAP_AGENT_STORE"
  value       = local.store.url
}

output "load_balancer_endpoint" {
  description = "The load balancer's own address, as `api_endpoint` takes it"
  value       = one([for balancer in aws_lb.api : "https://${balancer.dns_name}:${local.api.port}"])
}

output "load_balancer" {
  description = "Its DNS name and hosted zone, for an alias record of yours"
  value       = one([for balancer in aws_lb.api : { dns_name = balancer.dns_name, zone_id = balancer.zone_id }])
}

output "vpc_id" {
  value = local.vpc_id
}

output "private_subnets" {
  description = "By zone"
  value       = local.private_subnets
}

output "security_groups" {
  description = "By role: control-plane, etcd, worker and load-balancer"
  value       = { for role, group in aws_security_group.role : role => group.id }
}

output "instance_profiles" {
  description = "By group. Each group's IAM role has the same name"
  value       = { for name, profile in aws_iam_instance_profile.group : name => profile.name }
}

output "user_data" {
  description = "By group, for instances that Karpenter launches"
  value       = local.user_data
}

output "oidc_provider_arn" {
  description = "For the trust policies of your own service accounts' roles"
  value       = one(aws_iam_openid_connect_provider.cluster[*].arn)
}

output "add_on_roles" {
  description = "The ARN of each add-on's IAM role, with IRSA"
  value       = { for name, role in aws_iam_role.add_on : name => role.arn }
}
