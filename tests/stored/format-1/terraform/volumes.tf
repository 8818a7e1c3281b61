resource "aws_ebs_volume" "etcd" {
  for_each = {
    for pair in setproduct(var.etcd_clusters, keys(var.members)) :
    "${pair[0]}-${pair[1]}" => { etcd = pair[0], member = pair[1] }
  }

  availability_zone = "${var.region}${var.members[each.value.member]}"
  type              = "gp3"
  size              = 20
  encrypted         = true

  tags = merge(local.cluster_tag, {
    Name                             = "${each.value.member}.etcd-${each.value.etcd}.${var.cluster_name}"
    "k8s.io/etcd/${each.value.etcd}" = "${each.value.member}/${join(",", keys(var.members))}"
  })

  # Remove this to take the cluster down for good.
  lifecycle {
    prevent_destroy = true
  }
}
