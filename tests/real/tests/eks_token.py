"""Prints the URL that botocore signs for an EKS token. It sends nothing."""

import sys
from datetime import datetime, timezone

import botocore.auth
import botocore.session

seconds, region, cluster, *keys = sys.argv[1:]
moment = datetime.fromtimestamp(int(seconds), timezone.utc)
botocore.auth.get_current_datetime = lambda: moment


def name_the_cluster(request, **_):
    request.headers["x-k8s-aws-id"] = cluster


session = botocore.session.Session()
session.set_credentials(*keys)
sts = session.create_client("sts", region)
sts.meta.events.register("before-sign.sts.GetCallerIdentity", name_the_cluster)
print(sts.generate_presigned_url("get_caller_identity", ExpiresIn=60, HttpMethod="GET"))
