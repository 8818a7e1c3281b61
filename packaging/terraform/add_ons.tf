# The permissions of the cloud controller, the EBS CSI driver and cluster-autoscaler. None of them reaches etcd's volumes.

locals {
  tag_key = one(keys(local.cluster_tag))
  ec2_arn = "${local.arn_prefix}:ec2:*:*"

  if_the_clusters = { Null = { "aws:ResourceTag/${local.tag_key}" = "false" } }
  if_made_for_it  = { Null = { "aws:RequestTag/${local.tag_key}" = "false" } }
  if_the_drivers  = { Null = { "aws:ResourceTag/${local.tag_key}" = "false", "aws:ResourceTag/ebs.csi.aws.com/cluster" = "false" } }

  statements = {
    cloud-controller = [
      {
        Effect = "Allow"
        Action = [
          "autoscaling:DescribeAutoScalingGroups",
          "ec2:DescribeAvailabilityZones",
          "ec2:DescribeInstanceTopology",
          "ec2:DescribeInstances",
          "ec2:DescribeRegions",
          "ec2:DescribeRouteTables",
          "ec2:DescribeSecurityGroups",
          "ec2:DescribeSubnets",
          "ec2:DescribeVpcs",
          "elasticloadbalancing:Describe*",
        ]
        Resource = "*"
      },
      {
        Effect = "Allow"
        Action = [
          "ec2:CreateSecurityGroup",
          "elasticloadbalancing:CreateListener",
          "elasticloadbalancing:CreateLoadBalancer",
          "elasticloadbalancing:CreateTargetGroup",
        ]
        Resource  = "*"
        Condition = local.if_made_for_it
      },
      { Effect = "Allow", Action = "ec2:CreateSecurityGroup", Resource = "${local.ec2_arn}:vpc/${local.vpc_id}" },
      { Effect = "Allow", Action = "ec2:CreateTags", Resource = "${local.ec2_arn}:security-group/*", Condition = { StringEquals = { "ec2:CreateAction" = "CreateSecurityGroup" } } },
      {
        Effect    = "Allow"
        Action    = "elasticloadbalancing:AddTags"
        Resource  = "*"
        Condition = { StringEquals = { "elasticloadbalancing:CreateAction" = ["CreateListener", "CreateLoadBalancer", "CreateTargetGroup"] } }
      },
      # The API's load balancer lacks the cluster's tag, and so is out of reach.
      {
        Effect = "Allow"
        Action = [
          "ec2:AuthorizeSecurityGroupIngress",
          "ec2:CreateRoute",
          "ec2:DeleteRoute",
          "ec2:DeleteSecurityGroup",
          "ec2:RevokeSecurityGroupIngress",
          "elasticloadbalancing:*",
        ]
        Resource  = "*"
        Condition = local.if_the_clusters
      },
      # The same action could otherwise rewrite an instance's user data.
      {
        Effect    = "Allow"
        Action    = "ec2:ModifyInstanceAttribute"
        Resource  = "${local.ec2_arn}:instance/*"
        Condition = merge(local.if_the_clusters, { StringEquals = { "ec2:Attribute/SourceDestCheck" = "false" } })
      },
      { Effect = "Allow", Action = "iam:CreateServiceLinkedRole", Resource = "*", Condition = { StringEquals = { "iam:AWSServiceName" = "elasticloadbalancing.amazonaws.com" } } },
    ]

    # The driver puts its own tag on what it makes, and the cluster's if it is given `k8sTagClusterId`.
    ebs-csi = [
      {
        Effect = "Allow"
        Action = [
          "ec2:DescribeAvailabilityZones",
          "ec2:DescribeInstanceTypes",
          "ec2:DescribeInstances",
          "ec2:DescribeSnapshots",
          "ec2:DescribeTags",
          "ec2:DescribeVolumeStatus",
          "ec2:DescribeVolumes",
          "ec2:DescribeVolumesModifications",
        ]
        Resource = "*"
      },
      { Effect = "Allow", Action = "ec2:CreateVolume", Resource = "${local.ec2_arn}:volume/*", Condition = local.if_made_for_it },
      { Effect = "Allow", Action = "ec2:CreateSnapshot", Resource = "${local.ec2_arn}:snapshot/*", Condition = local.if_made_for_it },
      { Effect = "Allow", Action = "ec2:CreateTags", Resource = "*", Condition = { StringEquals = { "ec2:CreateAction" = ["CreateVolume", "CreateSnapshot"] } } },
      {
        Effect    = "Allow"
        Action    = ["ec2:AttachVolume", "ec2:CreateSnapshot", "ec2:CreateTags", "ec2:CreateVolume", "ec2:DeleteSnapshot", "ec2:DeleteTags", "ec2:DeleteVolume", "ec2:DetachVolume", "ec2:ModifyVolume"]
        Resource  = ["${local.ec2_arn}:volume/*", "${local.ec2_arn}:snapshot/*"]
        Condition = local.if_the_drivers
      },
      { Effect = "Allow", Action = ["ec2:AttachVolume", "ec2:DetachVolume"], Resource = "${local.ec2_arn}:instance/*", Condition = local.if_the_clusters },
      # A StorageClass can ask for any tag, and a volume with this one would pass for an etcd member's.
      { Effect = "Deny", Action = "ec2:CreateTags", Resource = "*", Condition = { "ForAnyValue:StringLike" = { "aws:TagKeys" = "k8s.io/etcd/*" } } },
    ]

    cluster-autoscaler = [
      {
        Effect = "Allow"
        Action = [
          "autoscaling:DescribeAutoScalingGroups",
          "autoscaling:DescribeAutoScalingInstances",
          "autoscaling:DescribeLaunchConfigurations",
          "autoscaling:DescribeScalingActivities",
          "autoscaling:DescribeTags",
          "ec2:DescribeImages",
          "ec2:DescribeInstanceTypes",
          "ec2:DescribeLaunchTemplateVersions",
          "ec2:GetInstanceTypesFromInstanceRequirements",
        ]
        Resource = "*"
      },
      {
        Effect    = "Allow"
        Action    = ["autoscaling:SetDesiredCapacity", "autoscaling:TerminateInstanceInAutoScalingGroup"]
        Resource  = "*"
        Condition = { Null = { "aws:ResourceTag/k8s.io/cluster-autoscaler/${local.cluster.name}" = "false" } }
      },
    ]
  }

  service_accounts = { ebs-csi = "ebs-csi-controller-sa", cluster-autoscaler = "cluster-autoscaler" }

  cloud_controller = local.cluster.has_cloud_controller ? ["cloud-controller"] : []
  with_own_role    = toset([for name in var.add_ons : name if local.has_irsa])
  # The cloud controller starts before any webhook can, so it always has the control plane's role.
  on_control_plane     = setsubtract(setunion(var.add_ons, local.cloud_controller), local.with_own_role)
  control_plane_groups = [for name, group in local.groups : name if group.role == "control-plane"]
}

resource "aws_iam_policy" "add_on" {
  for_each = setunion(var.add_ons, local.cloud_controller)
  name     = "${local.name}-${each.key}"
  policy   = jsonencode({ Version = "2012-10-17", Statement = local.statements[each.key] })
}

resource "aws_iam_role_policy_attachment" "add_on_of_control_plane" {
  for_each   = { for pair in setproduct(local.control_plane_groups, tolist(local.on_control_plane)) : join(" ", pair) => pair }
  role       = aws_iam_role.group[each.value[0]].id
  policy_arn = aws_iam_policy.add_on[each.value[1]].arn
}

resource "aws_iam_role" "add_on" {
  for_each = local.with_own_role
  name     = "${local.name}-${each.key}"
  assume_role_policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect    = "Allow"
      Action    = "sts:AssumeRoleWithWebIdentity"
      Principal = { Federated = aws_iam_openid_connect_provider.cluster[0].arn }
      Condition = {
        StringEquals = {
          "${trimprefix(local.issuer, "https://")}:aud" = "sts.amazonaws.com"
          "${trimprefix(local.issuer, "https://")}:sub" = "system:serviceaccount:kube-system:${local.service_accounts[each.key]}"
        }
      }
    }]
  })
}

resource "aws_iam_role_policy_attachment" "add_on" {
  for_each   = aws_iam_role.add_on
  role       = each.value.id
  policy_arn = aws_iam_policy.add_on[each.key].arn
}
