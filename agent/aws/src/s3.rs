//! Objects, in a bucket of any region.

use crate::fault::{AwsError, SdkError};
use crate::{Aws, CALL_DEADLINE, lock};
use agent_core::fault::{Fault, Kind, Step, chain};
use agent_core::ports::{Outcome, S3, arn};
use async_trait::async_trait;
use aws_sdk_s3::Client;

/// Nothing that the agent reads comes near this.
const LARGEST: i64 = 4 << 20;

impl Aws {
    /// Makes a call in the bucket's own region. The SDK follows no redirect, so the first call finds it out.
    async fn in_bucket<T, E: AwsError, F: Future<Output = Result<T, SdkError<E>>>>(
        &self,
        (region, bucket): (&str, &str),
        call: (&'static str, &str),
        send: impl Fn(&Client) -> F,
    ) -> Outcome<T> {
        let tried = lock(&self.bucket_regions).get(bucket).cloned().unwrap_or_else(|| region.into());
        let s3 = &self.clients(&tried).await?.s3;
        let outcome = self.finish(s3, call, send(&s3.client).await);
        const ELSEWHERE: [&str; 4] = [
            "PermanentRedirect",
            "TemporaryRedirect",
            "AuthorizationHeaderMalformed",
            "IllegalLocationConstraintException",
        ];
        if !outcome.as_ref().is_err_and(|fault| ELSEWHERE.contains(&fault.code.as_str())) {
            return outcome;
        }
        // The reply names the region even when it is a refusal.
        let actual = match s3.client.head_bucket().bucket(bucket).send().await {
            Ok(reply) => reply.bucket_region,
            Err(error) => {
                error.raw_response().and_then(|reply| reply.headers().get("x-amz-bucket-region")).map(String::from)
            }
        };
        let Some(actual) = actual.filter(|actual| *actual != tried) else { return outcome };
        let s3 = &self.clients(&actual).await?.s3;
        lock(&self.bucket_regions).insert(bucket.into(), actual);
        self.finish(s3, call, send(&s3.client).await)
    }
}

#[async_trait]
impl S3 for Aws {
    async fn get(&self, region: &str, bucket: &str, key: &str) -> Outcome<Option<Vec<u8>>> {
        let call @ (action, resource) = ("s3:GetObject", &*arn::s3(region, &format!("{bucket}/{key}")));
        let object =
            match self.in_bucket((region, bucket), call, |s3| s3.get_object().bucket(bucket).key(key).send()).await {
                Err(fault) if fault.code == "NoSuchKey" => return Ok(None),
                other => other?,
            };
        if object.content_length().is_some_and(|length| length > LARGEST) {
            return Err(Fault::new(Kind::Rejected, action, resource, "the object is larger than the limit of 4 MiB"));
        }
        // The SDK's deadline ends with the headers.
        let cause = match tokio::time::timeout(CALL_DEADLINE, object.body.collect()).await {
            Ok(Ok(body)) => return Ok(Some(body.to_vec())),
            Ok(Err(error)) => chain(&error),
            Err(_) => "the body stalled".into(),
        };
        let host = self.clients(region).await?.s3.host.get();
        Err(Fault::new(Kind::Unreachable { host, step: Step::Reply }, action, resource, cause))
    }

    async fn put(&self, region: &str, bucket: &str, key: &str, body: &[u8]) -> Outcome<()> {
        let call = ("s3:PutObject", &*arn::s3(region, &format!("{bucket}/{key}")));
        let send = |s3: &Client| s3.put_object().bucket(bucket).key(key).body(body.to_vec().into()).send();
        self.in_bucket((region, bucket), call, send).await.map(drop)
    }

    async fn list(&self, region: &str, bucket: &str, prefix: &str) -> Outcome<Vec<String>> {
        let call = ("s3:ListBucket", &*arn::s3(region, bucket));
        let (mut keys, mut token) = (Vec::new(), None);
        loop {
            let send = |s3: &Client| {
                s3.list_objects_v2().bucket(bucket).prefix(prefix).set_continuation_token(token.clone()).send()
            };
            let page = self.in_bucket((region, bucket), call, send).await?;
            keys.extend(page.contents().iter().filter_map(|object| object.key().map(String::from)));
            token = page.next_continuation_token;
            if token.is_none() {
                return Ok(keys);
            }
        }
    }
}
