//! The cluster's store: an S3 prefix, or a directory that stands in for one.

use agent_model::finding::{Code, Finding, allow};
use agent_model::plan::NodePlan;
use agent_model::store_layout::{ADDONS, HISTORY, JOIN_TOKEN, PRIVATE, ROLLOUT, SECRETS, StoreUrl};
use agent_model::text::sha256_hex;
use agent_model::values::Backups;
use agent_ports::fault::{Fault, Kind};
use agent_ports::{Bucket, Condition, Content, Object, PortResult, Ports, arn};

/// A store, and the region from which it is reached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Store {
    pub url: StoreUrl,
    pub region: String,
    pub kms_key: Option<String>,
}

enum Place<'a> {
    S3(Bucket<'a>, String),
    File(String),
}

impl Store {
    pub fn new(url: StoreUrl, region: &str) -> Self {
        Self {
            url,
            region: region.into(),
            kms_key: None,
        }
    }

    pub fn of(node: &NodePlan) -> Self {
        Self {
            url: node.store.clone(),
            region: node.instance.region.clone(),
            kms_key: node.store_kms_key.clone(),
        }
    }

    /// The second store that the backups are copied to, if there is one.
    pub fn copy(&self, backups: &Backups) -> Option<Self> {
        Some(Self {
            url: backups.copy_to.clone()?,
            region: self.region.clone(),
            kms_key: backups.copy_kms_key.as_deref().map(String::from),
        })
    }

    pub fn address(&self, key: &str) -> String {
        format!("{}/{key}", self.url)
    }

    fn place(&self, key: &str) -> Place<'_> {
        match &self.url {
            StoreUrl::S3 { bucket, prefix } => {
                let bucket = Bucket {
                    region: &self.region,
                    name: bucket,
                    kms_key: self.kms_key.as_deref(),
                };
                Place::S3(bucket, format!("{prefix}{key}"))
            }
            StoreUrl::Directory(path) => Place::File(format!("{path}/{key}")),
        }
    }

    /// `None` only if the store says that there is no such object, by its answer or by a listing. A refusal alone is never absence.
    pub async fn object(&self, ports: &Ports, key: &str) -> Result<Option<Object>, Finding> {
        self.read(ports, key).await.map_err(|fault| self.explain(key, fault))
    }

    /// For a caller that must tell one kind of fault from another.
    pub(crate) async fn read(&self, ports: &Ports, key: &str) -> PortResult<Option<Object>> {
        let object = |file: Content| Object {
            version: sha256_hex(&file.bytes),
            bytes: file.bytes,
        };
        match self.place(key) {
            Place::S3(bucket, key) => get_or_prove_absent(ports, bucket, &key).await,
            Place::File(path) => ports.files.read(&path).await.map(|file| file.map(object)),
        }
    }

    pub async fn get(&self, ports: &Ports, key: &str) -> Result<Option<Vec<u8>>, Finding> {
        Ok(self.object(ports, key).await?.map(|object| object.bytes))
    }

    pub async fn require(&self, ports: &Ports, key: &str) -> Result<Vec<u8>, Finding> {
        let missing = || {
            Finding::new(
                Code::StoreObjectMissing,
                format!("{} does not exist", self.address(key)),
            )
        };
        self.get(ports, key).await?.ok_or_else(missing)
    }

    /// One version of an object in a bucket that keeps them.
    pub async fn version(&self, ports: &Ports, key: &str, version: &str) -> Result<Vec<u8>, Finding> {
        let missing = || {
            Finding::new(
                Code::StoreObjectMissing,
                format!("{} has no version {version}", self.address(key)),
            )
            .fixed_by("The user data is stale, or the bucket does not keep versions. Correct `config_version`.")
        };
        let Place::S3(bucket, full) = self.place(key) else {
            return Err(missing());
        };
        let object = ports
            .s3
            .get_version(bucket, &full, version)
            .await
            .map_err(|fault| self.explain(key, fault))?;
        object.map(|object| object.bytes).ok_or_else(missing)
    }

    pub async fn put(&self, ports: &Ports, key: &str, body: &[u8]) -> Result<(), Finding> {
        self.put_if(ports, key, body, Condition::Always).await.map(drop)
    }

    /// `false` if another writer came first.
    pub async fn put_if(&self, ports: &Ports, key: &str, body: &[u8], only: Condition<'_>) -> Result<bool, Finding> {
        let path = match self.place(key) {
            Place::File(path) => path,
            Place::S3(bucket, full) => {
                return ports
                    .s3
                    .put(bucket, &full, body, only)
                    .await
                    .map_err(|fault| self.explain(key, fault));
            }
        };
        let is_secret = [PRIVATE, SECRETS, ADDONS, HISTORY, ROLLOUT, JOIN_TOKEN]
            .iter()
            .any(|start| key.starts_with(start));
        let content = if is_secret {
            Content::private(body)
        } else {
            Content::public(body)
        };
        Ok(match only {
            Condition::Always => ports.files.write(&path, &content).await.map(|()| true)?,
            Condition::Absent => ports.files.write_if(&path, &content, None).await?,
            Condition::Unchanged(version) => {
                match self.object(ports, key).await?.filter(|old| old.version == version) {
                    Some(old) => ports.files.write_if(&path, &content, Some(&old.bytes)).await?,
                    None => false,
                }
            }
        })
    }

    /// The keys at any depth in `folder`, which ends with a slash.
    pub async fn list(&self, ports: &Ports, folder: &str) -> Result<Vec<String>, Finding> {
        let (prefix, places) = match self.place(folder) {
            Place::S3(bucket, prefix) => (prefix.clone(), ports.s3.list(bucket, &prefix).await?),
            Place::File(path) => (path.clone(), ports.files.walk(path.trim_end_matches('/')).await?),
        };
        let names = places.iter().filter_map(|place| place.strip_prefix(&prefix));
        let whole = names.filter(|name| !name.ends_with(".agent-new"));
        Ok(whole.map(|name| format!("{folder}{name}")).collect())
    }

    pub async fn delete(&self, ports: &Ports, key: &str) -> Result<(), Finding> {
        match self.place(key) {
            Place::S3(bucket, key) => ports.s3.delete(bucket, &key).await,
            Place::File(path) => ports.files.remove(&path).await,
        }
        .map_err(|fault| self.explain(key, fault))
    }

    pub async fn upload(&self, ports: &Ports, key: &str, from: &str) -> Result<(), Finding> {
        match self.place(key) {
            Place::S3(bucket, key) => ports.s3.upload(bucket, &key, from).await,
            Place::File(path) => ports.files.copy(from, &path).await,
        }
        .map_err(|fault| self.explain(key, fault))
    }

    pub async fn download(&self, ports: &Ports, key: &str, to: &str) -> Result<(), Finding> {
        match self.place(key) {
            Place::S3(bucket, key) => ports.s3.download(bucket, &key, to).await,
            Place::File(path) => ports.files.copy(&path, to).await,
        }
        .map_err(|fault| self.explain(key, fault))
    }

    /// S3's 403 has three meanings: the policy, the KMS key, or no such object.
    pub(crate) fn explain(&self, key: &str, fault: Fault) -> Finding {
        let StoreUrl::S3 { bucket, .. } = &self.url else {
            return fault.into();
        };
        let address = self.address(key);
        let says = |words: &str| fault.message.contains(words);
        let may_list = allow("s3:ListBucket", &arn::s3(&self.region, bucket));
        let finding = match fault.kind {
            Kind::Denied | Kind::Rejected if says("kms:") || says("master key") || fault.code.starts_with("KMS.") => {
                let action = if fault.call == "s3:PutObject" { "kms:GenerateDataKey" } else { "kms:Decrypt" };
                Finding::new(Code::StoreKeyDenied, format!("the instance's role may not use the KMS key of {address}"))
                    .with("action", action)
            }
            Kind::Denied if says("s3:ListBucket") => {
                let summary = format!("{address} seems not to exist, but S3 confirms that only to a role that may list");
                Finding::new(Code::StoreObjectMissing, summary)
                    .fixed_by(format!("Upload it if it should exist. Otherwise add to the role's policy: {may_list}"))
            }
            Kind::Denied => Finding::new(Code::StoreDenied, format!("S3 refuses {} on {address}", fault.call))
                .with("action", &fault.call)
                .with("resource", &fault.target)
                .fixed_by(format!(
                    "Add to the role's policy: {}. If that is there, the object may not exist, which S3 admits only with: {may_list}",
                    allow(&fault.call, &fault.target)
                )),
            Kind::Rejected if fault.code == "NoSuchKey" => {
                Finding::new(Code::StoreObjectMissing, format!("{address} does not exist"))
            }
            Kind::Rejected if fault.code == "NoSuchBucket" => {
                Finding::new(Code::StoreObjectMissing, format!("the bucket {bucket} does not exist"))
            }
            _ => return fault.into(),
        };
        finding.with("address", address).with_fault(&fault)
    }
}

/// S3 answers 403 for a missing object unless the role may list the whole bucket. A role that may list only the store
/// can still ask about the key. If that is refused too, the first refusal stands.
async fn get_or_prove_absent(ports: &Ports, bucket: Bucket<'_>, key: &str) -> PortResult<Option<Object>> {
    match ports.s3.get(bucket, key).await {
        Err(refusal) if refusal.kind == Kind::Denied => match ports.s3.list(bucket, key).await {
            Ok(keys) if keys.iter().all(|listed| listed != key) => Ok(None),
            // It may have been written between the two calls.
            Ok(_) => ports.s3.get(bucket, key).await,
            Err(fault) if fault.kind == Kind::Denied => Err(refusal),
            Err(fault) => Err(fault),
        },
        answer => answer,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slashes_and_case_make_no_difference() {
        for text in ["s3://state/prod", "s3://state/prod/", " S3://state/prod// "] {
            assert_eq!(text.parse::<StoreUrl>().unwrap().to_string(), "s3://state/prod");
        }
        assert_eq!(
            "s3://state/".parse(),
            Ok(StoreUrl::S3 {
                bucket: "state".into(),
                prefix: String::new()
            })
        );
        for bad in [
            "state/prod",
            "s3://",
            "file://relative",
            "https://state",
            "s3://state/cluster.toml",
        ] {
            assert!(bad.parse::<StoreUrl>().is_err(), "{bad}");
        }
    }
}
