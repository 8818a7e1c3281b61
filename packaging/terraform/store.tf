# The bucket of the state store, which holds the cluster's keys and backups.

locals {
  store = local.cluster.store
}

resource "aws_s3_bucket" "store" {
  count         = var.create_bucket ? 1 : 0
  bucket        = local.store.bucket
  force_destroy = !var.deletion_protection
}

resource "aws_s3_bucket_public_access_block" "store" {
  count                   = var.create_bucket ? 1 : 0
  bucket                  = aws_s3_bucket.store[0].id
  block_public_acls       = true
  block_public_policy     = true
  ignore_public_acls      = true
  restrict_public_buckets = true
}

# A deleted key or roster can then be put back.
resource "aws_s3_bucket_versioning" "store" {
  count  = var.create_bucket ? 1 : 0
  bucket = aws_s3_bucket.store[0].id

  versioning_configuration {
    status = "Enabled"
  }
}

resource "aws_s3_bucket_lifecycle_configuration" "store" {
  count      = var.create_bucket ? 1 : 0
  bucket     = aws_s3_bucket.store[0].id
  depends_on = [aws_s3_bucket_versioning.store]

  dynamic "rule" {
    for_each = ["backups/", "join/", "rollout/", "status/", "tasks/"]
    content {
      id     = "old versions in ${rule.value}"
      status = "Enabled"
      filter {
        prefix = "${local.store.prefix}${rule.value}"
      }
      noncurrent_version_expiration {
        noncurrent_days = 7
      }
      abort_incomplete_multipart_upload {
        days_after_initiation = 1
      }
    }
  }

  rule {
    id     = "reports of instances that are gone"
    status = "Enabled"
    filter {
      prefix = "${local.store.prefix}status/"
    }
    expiration {
      days = 7
    }
  }
}
