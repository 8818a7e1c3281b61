//! Objects, in a bucket of any region.

use crate::fault::{AwsError, SdkError};
use crate::{Aws, CALL_DEADLINE, lock};
use agent_ports::fault::{Fault, Kind, Step, chain};
use agent_ports::{Bucket, Condition, Object, PortResult, S3, arn};
use async_trait::async_trait;
use aws_config::timeout::TimeoutConfig;
use aws_sdk_s3::operation::get_object::GetObjectOutput;
use aws_sdk_s3::operation::put_object::builders::PutObjectFluentBuilder;
use aws_sdk_s3::primitives::ByteStream;
use aws_sdk_s3::types::ServerSideEncryption;
use aws_sdk_s3::{Client, Config};
use std::time::Duration;
use tokio::io::AsyncWriteExt;

/// Nothing that the agent reads comes near this.
const LARGEST: usize = 4 << 20;
/// S3 takes 5 GB in one call, and this allows that 3 MB a second.
const UPLOAD_DEADLINE: Duration = Duration::from_secs(1800);

impl Aws {
    /// Makes a call in the bucket's own region. The SDK follows no redirect, so the first call finds it out.
    async fn in_bucket<T, E: AwsError, F: Future<Output = Result<T, SdkError<E>>>>(
        &self,
        bucket: Bucket<'_>,
        call: (&'static str, &str),
        send: impl Fn(&Client) -> F,
    ) -> PortResult<T> {
        let tried = self.region_of(bucket);
        let s3 = &self.clients.s3(&tried).await?;
        let outcome = self.finish(s3, call, send(&s3.client).await);
        const ELSEWHERE: [&str; 4] = [
            "PermanentRedirect",
            "TemporaryRedirect",
            "AuthorizationHeaderMalformed",
            "IllegalLocationConstraintException",
        ];
        if !outcome
            .as_ref()
            .is_err_and(|fault| ELSEWHERE.contains(&fault.code.as_str()))
        {
            return outcome;
        }
        // The reply names the region even when it is a refusal.
        let actual = match s3.client.head_bucket().bucket(bucket.name).send().await {
            Ok(reply) => reply.bucket_region,
            Err(error) => error
                .raw_response()
                .and_then(|reply| reply.headers().get("x-amz-bucket-region"))
                .map(String::from),
        };
        let Some(actual) = actual.filter(|actual| *actual != tried) else {
            return outcome;
        };
        let s3 = &self.clients.s3(&actual).await?;
        lock(&self.bucket_regions).insert(bucket.name.into(), actual);
        self.finish(s3, call, send(&s3.client).await)
    }
}

fn object_arn(bucket: Bucket, key: &str) -> String {
    arn::s3(bucket.region, &format!("{}/{key}", bucket.name))
}

fn put_object(s3: &Client, bucket: Bucket, key: &str) -> PutObjectFluentBuilder {
    let request = s3
        .put_object()
        .bucket(bucket.name)
        .key(key)
        .set_ssekms_key_id(bucket.kms_key.map(String::from));
    request.set_server_side_encryption(bucket.kms_key.map(|_| ServerSideEncryption::AwsKms))
}

impl Aws {
    /// The caller's region, until S3 has named another.
    fn region_of(&self, bucket: Bucket<'_>) -> String {
        let learned = lock(&self.bucket_regions).get(bucket.name).cloned();
        learned.unwrap_or_else(|| bucket.region.into())
    }

    async fn open(&self, bucket: Bucket<'_>, key: &str) -> PortResult<GetObjectOutput> {
        let call = ("s3:GetObject", &*object_arn(bucket, key));
        self.in_bucket(bucket, call, |s3| s3.get_object().bucket(bucket.name).key(key).send())
            .await
    }

    async fn read_whole(
        &self,
        bucket: Bucket<'_>,
        key: &str,
        reply: PortResult<GetObjectOutput>,
    ) -> PortResult<Option<Object>> {
        let mut reply = match reply {
            Err(fault) if ["NoSuchKey", "NoSuchVersion"].contains(&fault.code.as_str()) => return Ok(None),
            other => other?,
        };
        let mut object = Object {
            bytes: Vec::new(),
            version: reply.e_tag.unwrap_or_default(),
        };
        while let Some(chunk) = self.next_chunk(bucket, key, &mut reply.body).await? {
            object.bytes.extend(chunk);
            if object.bytes.len() > LARGEST {
                let why = "the object is larger than the limit of 4 MiB";
                return Err(Fault::new(Kind::Rejected, "s3:GetObject", object_arn(bucket, key), why));
            }
        }
        Ok(Some(object))
    }

    /// The SDK's deadline ends with the headers.
    async fn next_chunk(&self, bucket: Bucket<'_>, key: &str, body: &mut ByteStream) -> PortResult<Option<Vec<u8>>> {
        let cause = match tokio::time::timeout(CALL_DEADLINE, body.try_next()).await {
            Ok(Ok(chunk)) => return Ok(chunk.map(Vec::from)),
            Ok(Err(error)) => chain(&error),
            Err(_) => "the body stalled".into(),
        };
        let host = self.clients.s3(&self.region_of(bucket)).await?.host.get();
        Err(Fault::new(
            Kind::Unreachable {
                host,
                step: Step::Reply,
            },
            "s3:GetObject",
            object_arn(bucket, key),
            cause,
        ))
    }
}

#[async_trait]
impl S3 for Aws {
    async fn get(&self, bucket: Bucket<'_>, key: &str) -> PortResult<Option<Object>> {
        self.read_whole(bucket, key, self.open(bucket, key).await).await
    }

    async fn get_version(&self, bucket: Bucket<'_>, key: &str, id: &str) -> PortResult<Option<Object>> {
        let send = |s3: &Client| s3.get_object().bucket(bucket.name).key(key).version_id(id).send();
        self.read_whole(
            bucket,
            key,
            self.in_bucket(bucket, ("s3:GetObjectVersion", &object_arn(bucket, key)), send)
                .await,
        )
        .await
    }

    async fn put(&self, bucket: Bucket<'_>, key: &str, body: &[u8], condition: Condition<'_>) -> PortResult<bool> {
        let send = |s3: &Client| {
            let request = put_object(s3, bucket, key).body(body.to_vec().into());
            match condition {
                Condition::Always => request.send(),
                Condition::Absent => request.if_none_match("*").send(),
                Condition::Unchanged(version) => request.if_match(version).send(),
            }
        };
        const LOST: [&str; 3] = ["PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"];
        match self
            .in_bucket(bucket, ("s3:PutObject", &object_arn(bucket, key)), send)
            .await
        {
            Err(fault) if condition != Condition::Always && LOST.contains(&fault.code.as_str()) => Ok(false),
            other => other.map(|_| true),
        }
    }

    async fn list(&self, bucket: Bucket<'_>, prefix: &str) -> PortResult<Vec<String>> {
        let call = ("s3:ListBucket", &*arn::s3(bucket.region, bucket.name));
        let mut keys = Vec::new();
        let mut token = None;
        loop {
            let send = |s3: &Client| {
                s3.list_objects_v2()
                    .bucket(bucket.name)
                    .prefix(prefix)
                    .set_continuation_token(token.clone())
                    .send()
            };
            let page = self.in_bucket(bucket, call, send).await?;
            keys.extend(
                page.contents()
                    .iter()
                    .filter_map(|object| object.key().map(String::from)),
            );
            token = page.next_continuation_token;
            if token.is_none() {
                return Ok(keys);
            }
        }
    }

    async fn delete(&self, bucket: Bucket<'_>, key: &str) -> PortResult<()> {
        let send = |s3: &Client| s3.delete_object().bucket(bucket.name).key(key).send();
        self.in_bucket(bucket, ("s3:DeleteObject", &object_arn(bucket, key)), send)
            .await
            .map(drop)
    }

    async fn upload(&self, bucket: Bucket<'_>, key: &str, path: &str) -> PortResult<()> {
        let body = ByteStream::from_path(path)
            .await
            .map_err(|error| Fault::local("read", path, chain(&error)))?;
        let body = body.into_inner();
        let send = |s3: &Client| {
            let timeouts = s3
                .config()
                .timeout_config()
                .map(TimeoutConfig::to_builder)
                .unwrap_or_default();
            let patient = Config::builder().timeout_config(timeouts.operation_timeout(UPLOAD_DEADLINE).build());
            let request = put_object(s3, bucket, key).set_body(body.try_clone().map(ByteStream::new));
            request.customize().config_override(patient).send()
        };
        self.in_bucket(bucket, ("s3:PutObject", &object_arn(bucket, key)), send)
            .await
            .map(drop)
    }

    async fn download(&self, bucket: Bucket<'_>, key: &str, path: &str) -> PortResult<()> {
        let partial = format!("{path}.partial");
        let failed = |error| Fault::local("write", path, error);
        let mut body = self.open(bucket, key).await?.body;
        let mut options = tokio::fs::OpenOptions::new();
        let mut file = options
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(&partial)
            .await
            .map_err(failed)?;
        let save = async {
            while let Some(chunk) = self.next_chunk(bucket, key, &mut body).await? {
                file.write_all(&chunk).await.map_err(failed)?;
            }
            file.flush().await.and(file.sync_all().await).map_err(failed)?;
            tokio::fs::rename(&partial, path).await.map_err(failed)
        };
        let saved = save.await;
        if saved.is_err() {
            // It may be what filled the disk.
            tokio::fs::remove_file(&partial).await.ok();
        }
        saved
    }
}
