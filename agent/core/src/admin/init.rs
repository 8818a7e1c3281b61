//! `agent cluster init`. Every write is conditional on absence, so nothing is ever replaced.

use super::{Done, Refusal, encrypted, stored_config};
use agent_clients::etcd::Roster;
use agent_clients::protections;
use agent_clients::rollout::Order;
use agent_clients::store::Store;
use agent_frontends::import::{self, Keyset};
use agent_frontends::native::OLDEST_CONTROL_PLANE;
use agent_frontends::native::{self, ClusterConfig, Role};
use agent_model::etcd_names::{MAIN_ETCD, authority_key};
use agent_model::pki::{self, Authority, EncryptionKeys, ServiceAccountKey, Subject, Usage};
use agent_model::protections::Protection;
use agent_model::store_layout::{self, CA, CLUSTER_CONFIG, StoreUrl};
use agent_model::text;
use agent_ports::{Bucket, Condition, Ports, Secret};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// A second apart. S3's wrong answers come and go, so a few tries are enough.
const READ_ATTEMPTS: usize = 10;
const LONGEST_LISTING: Duration = Duration::from_secs(20);

/// Existing keys, in the form in which they are stored, by their keys in the store.
#[derive(Clone, Debug, Default)]
pub struct Imported(BTreeMap<String, Secret>);

impl Imported {
    /// Reads a copy of kubeadm's `/etc/kubernetes/pki`, or of `pki/` in a kOps state store.
    pub async fn from_folder(ports: &Ports, config: &ClusterConfig, directory: &str) -> Result<Self, Refusal> {
        let path = |name: &str| format!("{}/{name}", directory.trim_end_matches('/'));
        let read = async |name: &str| match ports.files.read(&path(name)).await? {
            Some(file) => Ok(text::decode(&file.bytes).map_err(|why| format!("{}: {why}", path(name)))?),
            None => Err(Refusal::from(format!("{} does not exist", path(name)))),
        };
        let is_of_kops = !ports.files.list(&path("private")).await?.is_empty();
        // The file that errors name, the certificates, and the key. kubeadm keeps no certificate for `sa`.
        let pair = async |stem: &str, keyset: &str| -> Result<(String, String, Secret), Refusal> {
            if is_of_kops {
                let file = format!("private/{keyset}/keyset.yaml");
                let Keyset { certificates, key } = import::keyset(&path(&file), &read(&file).await?)?;
                Ok((path(&file), certificates, key))
            } else if stem == "sa" {
                Ok((path("sa.key"), String::new(), Secret::new(read("sa.key").await?)))
            } else {
                let file = format!("{stem}.crt");
                Ok((
                    path(&file),
                    read(&file).await?,
                    Secret::new(read(&format!("{stem}.key")).await?),
                ))
            }
        };
        let mut imported = BTreeMap::new();
        // With an external etcd, kubeadm has no CA for it.
        let etcd_files = ports.files.list(&path("etcd")).await?;
        let api_server = Usage::Peer(native::common_api_names(config).into_iter().collect());
        let etcd_member = Usage::Peer(["localhost", "127.0.0.1", "::1"].map(String::from).into());
        let mut authorities = vec![
            (
                store_layout::CLUSTER_AUTHORITY.into(),
                ("ca", "kubernetes-ca"),
                api_server,
            ),
            (
                store_layout::FRONT_PROXY_AUTHORITY.into(),
                ("front-proxy-ca", "apiserver-aggregator-ca"),
                Usage::Client,
            ),
        ];
        if etcd_files.iter().any(|name| name == "ca.key") {
            authorities.push((authority_key(MAIN_ETCD), ("etcd/ca", "etcd-clients-ca"), etcd_member));
        }
        for (key, (stem, keyset), usage) in authorities {
            let (file, certificates, private) = pair(stem, keyset).await?;
            let both = format!("{certificates}\n{}", private.expose());
            let authority = Authority::parse(both.as_bytes()).map_err(|why| format!("{file} with its key: {why}"))?;
            authority
                .try_out(&Subject::new("trial", None, usage), ports.host.now())
                .map_err(|why| format!("{file} cannot be used: {why}"))?;
            imported.insert(key, authority.pem());
        }
        let (file, _, private) = pair("sa", "service-account").await?;
        let signer = ServiceAccountKey::parse(private.expose().as_bytes()).map_err(|why| format!("{file}: {why}"))?;
        imported.insert(store_layout::SERVICE_ACCOUNT_KEY.into(), signer.private);
        Ok(Self(imported))
    }

    pub fn with(mut self, key: &str, pem: Secret) -> Self {
        self.0.insert(key.into(), pem);
        self
    }
}

/// `file` is the text of `config`.
pub async fn init(ports: &Ports, store: &Store, config: &ClusterConfig, file: &[u8], imported: &Imported) -> Done {
    let store = &encrypted(store, config);
    let other_config = || {
        format!(
            "{} differs from this file; to replace it, use `agent cluster publish`",
            store.address(CLUSTER_CONFIG)
        )
    };
    let is_same = |stored: &[u8]| text::decode(stored) == text::decode(file);
    let stored = store.get(ports, CLUSTER_CONFIG).await?;
    if stored.is_some_and(|stored| !is_same(&stored)) {
        return Err(other_config().into());
    }
    let mut done = match config.is_managed() {
        Some(false) if !imported.0.is_empty() => {
            return Err(String::from(
                "this config runs no control plane, so it has no use for the keys; add [etcd.main]",
            )
            .into());
        }
        Some(false) => {
            let mut done = protect_if_new(ports, store, config).await?;
            done.push("made no keys, as this config runs no control plane; next, run `agent cluster token`".into());
            done
        }
        Some(true) | None => {
            require_supported_version(config)?;
            require_matching_ca(ports, store, imported).await?;
            // An imported CA is that of a cluster that runs, whose nodes and workloads a protection could refuse.
            let mut done = Vec::new();
            if !imported.0.contains_key(store_layout::CLUSTER_AUTHORITY) {
                done = protect_if_new(ports, store, config).await?;
            }
            done.extend(keys(ports, store, config, imported).await?);
            done
        }
    };
    Order::create_if_absent(ports, store).await?;
    // Last, so that a node which finds the config finds the rest.
    let created = store.put_if(ports, CLUSTER_CONFIG, file, Condition::Absent).await?;
    if !created && !is_same(&read_existing(ports, store, CLUSTER_CONFIG).await?) {
        return Err(other_config().into());
    }
    done.push(line(store, CLUSTER_CONFIG, created));
    Ok(done)
}

/// This comes before the keys, which end the store's being new.
async fn protect_if_new(ports: &Ports, store: &Store, config: &ClusterConfig) -> Done {
    let marks = protections::of_whole_store(ports, store).await?;
    let missing = &config.wanted_protections() - &marks.on;
    if !marks.is_of_a_new_cluster || missing.is_empty() {
        return Ok(Vec::new());
    }
    for protection in missing {
        protections::switch_on(ports, store, protection).await?;
    }
    Ok(vec![line(store, store_layout::PROTECTIONS, true)])
}

/// It replaces none.
pub async fn make_encryption_key(ports: &Ports, store: &Store) -> Result<(), Refusal> {
    let keys = generate(ports, store_layout::ENCRYPTION_KEYS).await?;
    store
        .put_if(
            ports,
            store_layout::ENCRYPTION_KEYS,
            keys.expose().as_bytes(),
            Condition::Absent,
        )
        .await?;
    Ok(())
}

/// Refuses to make a second set of CAs for a cluster that has a store elsewhere in the bucket, as after a slip in `--store`.
pub async fn require_no_other_store(ports: &Ports, store: &Store, config: &ClusterConfig) -> Result<(), Refusal> {
    if config.is_managed() == Some(false) || store.get(ports, store_layout::CLUSTER_AUTHORITY).await?.is_some() {
        return Ok(());
    }
    for url in neighbours(ports, store).await {
        let other = Store { url, ..store.clone() };
        // Another team's store may be closed to this user.
        let theirs = stored_config(ports, &other).await;
        let has_same_name = theirs.is_ok_and(|theirs| theirs.cluster.name == config.cluster.name);
        // Without a CA beside it, it is only a copy of the file.
        if has_same_name && other.get(ports, CA).await?.is_some() {
            return Err(format!(
                "the cluster {} has a store already, {}; check --store. For a second cluster of that name, add --allow cluster.name",
                config.cluster.name, other.url
            )
            .into());
        }
    }
    Ok(())
}

/// The folders above the store, and the bucket's other stores if it can be listed in good time.
async fn neighbours(ports: &Ports, store: &Store) -> Vec<StoreUrl> {
    let address = store.url.to_string();
    let mut addresses = Vec::from_iter(address.match_indices('/').map(|(end, _)| address[..end].to_owned()));
    if let StoreUrl::S3 { bucket, .. } = &store.url {
        let whole = Bucket {
            region: &store.region,
            name: bucket,
            kms_key: None,
        };
        if let Ok(Ok(keys)) = tokio::time::timeout(LONGEST_LISTING, ports.s3.list(whole, "")).await {
            let folders = keys.iter().filter_map(|key| key.strip_suffix(CLUSTER_CONFIG));
            addresses.extend(folders.map(|folder| format!("s3://{bucket}/{folder}")));
        }
    }
    let urls = addresses.iter().filter_map(|address| address.parse().ok());
    urls.filter(|url| *url != store.url).collect()
}

fn require_supported_version(config: &ClusterConfig) -> Result<(), String> {
    let version = config.cluster.kubernetes_version;
    let has_control_plane = config.groups.values().any(|group| group.role == Role::ControlPlane);
    if has_control_plane && version < OLDEST_CONTROL_PLANE {
        return Err(format!(
            "the agent runs control planes of Kubernetes {OLDEST_CONTROL_PLANE} and later, and this config has {version}; \
             upgrade the cluster first, or keep only the workers' groups and leave out [etcd.*]"
        ));
    }
    Ok(())
}

/// Reads an object that a conditional write has found in its way.
///
/// For 15 minutes after versioning is first turned on, S3 may say that a new object does not exist:
/// <https://docs.aws.amazon.com/AmazonS3/latest/API/API_PutBucketVersioning.html>.
async fn read_existing(ports: &Ports, store: &Store, key: &str) -> Result<Vec<u8>, Refusal> {
    for _ in 0..READ_ATTEMPTS {
        if let Some(bytes) = store.get(ports, key).await? {
            return Ok(bytes);
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    Err(format!(
        "{} exists and cannot be read yet, as happens for 15 minutes after a bucket's versioning is turned on; \
         run the command again",
        store.address(key)
    )
    .into())
}

fn line(store: &Store, key: &str, created: bool) -> String {
    format!("{} {}", if created { "created" } else { "kept" }, store.address(key))
}

/// Refuses a store whose public CA is not that of the signing key, whether that key is stored or imported.
async fn require_matching_ca(ports: &Ports, store: &Store, imported: &Imported) -> Result<(), Refusal> {
    let public = store.get(ports, CA).await?;
    let private = store.get(ports, store_layout::CLUSTER_AUTHORITY).await?;
    let given = imported.0.get(store_layout::CLUSTER_AUTHORITY);
    let signer = private.as_deref().or(given.map(|pem| pem.expose().as_bytes()));
    let signer = signer.and_then(|pem| Authority::parse(pem).ok());
    let is_trusted = |bundle: &[u8], signer: &Authority| {
        pki::parse_ca(bundle).is_ok_and(|bundle| bundle.contains(signer.signing_certificate()))
    };
    if public.is_some_and(|bundle| signer.is_none_or(|signer| !is_trusted(&bundle, &signer))) {
        return Err(format!(
            "{} is the CA of an existing cluster; give its keys with --import-pki",
            store.address(CA)
        )
        .into());
    }
    Ok(())
}

/// Makes whichever keys the store lacks.
pub(super) async fn keys(ports: &Ports, store: &Store, config: &ClusterConfig, imported: &Imported) -> Done {
    require_matching_ca(ports, store, imported).await?;
    // For each key, the etcd clusters whose roster shows that the key has been in use.
    let mut wanted: BTreeMap<String, BTreeSet<&str>> = BTreeMap::new();
    for key in [
        store_layout::CLUSTER_AUTHORITY,
        store_layout::FRONT_PROXY_AUTHORITY,
        store_layout::SERVICE_ACCOUNT_KEY,
    ] {
        wanted.entry(key.into()).or_default().insert(MAIN_ETCD);
    }
    if protections::marks(ports, store)
        .await?
        .on
        .contains(&Protection::EncryptionKey)
    {
        wanted
            .entry(store_layout::ENCRYPTION_KEYS.into())
            .or_default()
            .insert(MAIN_ETCD);
    }
    for name in config.etcd.keys() {
        wanted.entry(authority_key(name)).or_default().insert(name);
    }
    let mut done = Vec::new();
    let mut cluster_authority = Vec::new();
    for (key, etcd_clusters) in wanted {
        let address = store.address(&key);
        let given = imported.0.get(&key);
        let mut created = false;
        let stored = match store.get(ports, &key).await? {
            Some(stored) => stored,
            None => {
                let pem = match given {
                    Some(pem) => pem.clone(),
                    None => {
                        require_never_used(ports, store, &key, &etcd_clusters).await?;
                        generate(ports, &key).await?
                    }
                };
                let ours = pem.expose().as_bytes();
                created = store.put_if(ports, &key, ours, Condition::Absent).await?;
                if created {
                    ours.to_vec()
                } else {
                    read_existing(ports, store, &key).await?
                }
            }
        };
        if given.is_some_and(|pem| stored != pem.expose().as_bytes()) {
            return Err(format!("{address} exists, and is not the key to import; use an empty store").into());
        }
        done.push(line(store, &key, created));
        if key == store_layout::CLUSTER_AUTHORITY {
            cluster_authority = stored;
        }
    }
    // From whichever CA won, which need not be ours.
    let authority = Authority::parse(&cluster_authority).map_err(|why| {
        format!(
            "{} cannot be used: {why}",
            store.address(store_layout::CLUSTER_AUTHORITY)
        )
    })?;
    let created = store
        .put_if(ports, CA, authority.certificates.as_bytes(), Condition::Absent)
        .await?;
    done.push(line(store, CA, created));
    Ok(done)
}

/// Refuses to make a missing key anew if one of the etcd clusters that depend on it has been founded.
async fn require_never_used(
    ports: &Ports,
    store: &Store,
    key: &str,
    etcd_clusters: &BTreeSet<&str>,
) -> Result<(), Refusal> {
    for name in etcd_clusters {
        // The roster is read first: had it been founded since, the key would be there by now.
        if Roster::read(ports, store, name).await?.is_some() && store.get(ports, key).await?.is_none() {
            let address = store.address(key);
            let why = format!(
                "{address} is gone from a cluster that has run; put it back, as a new one would split the cluster"
            );
            return Err(why.into());
        }
    }
    Ok(())
}

async fn generate(ports: &Ports, key: &str) -> Result<Secret, Refusal> {
    let name = match key {
        store_layout::ENCRYPTION_KEYS => return Ok(EncryptionKeys::new(ports.host.random().await?).stored()),
        store_layout::SERVICE_ACCOUNT_KEY => return Ok(ServiceAccountKey::generate()?.private),
        store_layout::CLUSTER_AUTHORITY => "kubernetes",
        store_layout::FRONT_PROXY_AUTHORITY => "front-proxy-ca",
        _ => "etcd-ca",
    };
    Ok(Authority::generate(name, ports.host.now())?.pem())
}
