# IAM roles for service accounts, if the first issuer of pods' tokens is public.

locals {
  issuer   = local.cluster.public_issuer
  has_irsa = local.issuer != null
  # Where the issuer is the root of a bucket, the module makes that bucket.
  issuer_buckets = try(regex("^https://([a-z0-9-]+)\\.s3\\.[a-z0-9-]+\\.amazonaws\\.com/?$", local.issuer), [])
}

resource "aws_iam_openid_connect_provider" "cluster" {
  count          = local.has_irsa ? 1 : 0
  url            = local.issuer
  client_id_list = ["sts.amazonaws.com"]
  # Amazon's root. IAM trusts the public roots anyway, and with a thumbprint it need not reach the issuer now.
  thumbprint_list = ["9e99a48a9960b14926bb7f3b02e22da2b0ab7280"]
}

# It holds only what `agent cluster oidc` can write again.
resource "aws_s3_bucket" "issuer" {
  count         = length(local.issuer_buckets)
  bucket        = local.issuer_buckets[0]
  force_destroy = true
}

resource "aws_s3_bucket_public_access_block" "issuer" {
  count                   = length(local.issuer_buckets)
  bucket                  = aws_s3_bucket.issuer[0].id
  block_public_acls       = true
  ignore_public_acls      = true
  block_public_policy     = false
  restrict_public_buckets = false
}

resource "aws_s3_bucket_policy" "issuer" {
  count  = length(local.issuer_buckets)
  bucket = aws_s3_bucket_public_access_block.issuer[0].bucket
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect    = "Allow"
      Principal = "*"
      Action    = "s3:GetObject"
      Resource  = [for key in [".well-known/openid-configuration", "openid/v1/jwks"] : "${aws_s3_bucket.issuer[0].arn}/${key}"]
    }]
  })
}
