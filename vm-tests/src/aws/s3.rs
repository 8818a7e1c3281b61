//! S3, with the bucket in another region than the instances, so that every boot has to follow a redirect.

use super::{Operation, Request, tag, text, unsupported};
use agent_sim::cloud::{ApiError, Cloud};
use axum::http::Method;

pub const BUCKET_REGION: &str = "eu-west-1";

pub fn operation(request: &Request) -> Operation<'_> {
    let path = request.path.trim_matches('/');
    let action = match (&request.method, path.contains('/')) {
        (&Method::GET, true) => "GetObject",
        (&Method::PUT, true) => "PutObject",
        (&Method::GET, false) => "ListBucket",
        _ => "HeadBucket",
    };
    let work = move |cloud: &mut Cloud| match action {
        _ if request.region != BUCKET_REGION => {
            Err(ApiError::new(301, "PermanentRedirect", "Use the bucket's own endpoint."))
        }
        "GetObject" => cloud.object(path),
        "PutObject" => {
            cloud.objects.insert(path.into(), request.body.to_vec());
            Ok(Vec::new())
        }
        "ListBucket" => {
            let prefix = request.query.get("prefix").cloned().unwrap_or_default();
            let keys = cloud
                .objects
                .keys()
                .filter_map(|it| it.strip_prefix(path)?.strip_prefix('/'))
                .filter(|key| key.starts_with(&prefix));
            Ok(tag("ListBucketResult", keys.map(|key| tag("Contents", text("Key", key))).collect::<String>()).into())
        }
        _ => Err(unsupported(&request.path)),
    };
    (format!("s3:{action}"), path.into(), Box::new(work))
}
