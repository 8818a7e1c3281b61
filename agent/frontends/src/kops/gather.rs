//! Getting `nodeupconfig.yaml`, and the objects that it refers to.

use super::{KubeEnv, Role, Source};
use agent_clients::kops_controller;
use agent_clients::store::Store;
use agent_model::finding::{Code, Finding};
use agent_model::json::{items, text};
use agent_model::marks;
use agent_model::store_layout::StoreUrl;
use agent_ports::names::Label;
use agent_ports::{Ports, Secret};
use base64::prelude::*;
use futures_util::future::try_join_all;
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};

/// The fetched objects, by name. A manifest's name is its address, and the other names come from the functions below.
pub type Objects = BTreeMap<String, Secret>;

/// The users that kOps once made static tokens for. A store that is old enough still has them.
pub const TOKEN_USERS: [&str; 9] = [
    "admin",
    "kube",
    "kube-proxy",
    "kubelet",
    "system:controller_manager",
    "system:dns",
    "system:logging",
    "system:monitoring",
    "system:scheduler",
];

pub fn keyset(name: &str) -> String {
    format!("keyset {name}")
}

pub fn secret(name: &str) -> String {
    format!("secret {name}")
}

pub fn static_manifest(key: &str) -> String {
    format!("manifest {key}")
}

/// One object, at the first of its addresses that exists.
struct Need {
    name: String,
    addresses: Vec<String>,
    is_required: bool,
}

fn manifests(config: &Value, base: &StoreUrl) -> Vec<Need> {
    let need = |name: String, address: String| Need {
        name,
        addresses: vec![address],
        is_required: true,
    };
    let addressed = items(&config["etcdManifests"])
        .chain([&config["channelsManifest"]])
        .filter_map(Value::as_str);
    let keyed = |manifest: &Value| {
        need(
            static_manifest(text(&manifest["key"])),
            format!("{base}/{}", text(&manifest["path"])),
        )
    };
    addressed
        .map(|address| need(address.into(), address.into()))
        .chain(items(&config["staticManifests"]).map(keyed))
        .collect()
}

fn secrets(config: &Value) -> Vec<Need> {
    let [keys, secrets] = ["keypairs", "secrets"].map(|key| text(&config["configStore"][key]).trim_end_matches('/'));
    let of_keyset = |name: &String| {
        let older = [("kubernetes-ca", "ca"), ("service-account", "master")]
            .into_iter()
            .find(|(current, _)| *current == name);
        let names = [&**name].into_iter().chain(older.map(|(_, old)| old));
        let addresses = names.map(|name| format!("{keys}/private/{name}/keyset.yaml")).collect();
        Need {
            name: keyset(name),
            addresses,
            is_required: true,
        }
    };
    let of_secret = |name, is_required| Need {
        name: secret(name),
        addresses: vec![format!("{secrets}/{name}")],
        is_required,
    };
    let mut needs: Vec<_> = config["KeypairIDs"]
        .as_object()
        .into_iter()
        .flat_map(|ids| ids.keys())
        .map(of_keyset)
        .collect();
    needs.extend(
        TOKEN_USERS
            .into_iter()
            .chain(["dockerconfig"])
            .map(|name| of_secret(name, false)),
    );
    let is_encrypted = !text(&config["APIServerConfig"]["EncryptionConfigSecretHash"]).is_empty();
    if is_encrypted {
        needs.push(of_secret("encryptionconfig", true));
    }
    needs
}

fn invalid(why: impl std::fmt::Display) -> Finding {
    Finding::new(Code::ConfigInvalid, why).fixed_by("Correct the cluster's spec, and run `kops update cluster --yes`.")
}

fn missing(address: &str) -> Finding {
    Finding::new(Code::StoreObjectMissing, format!("{address} does not exist"))
        .fixed_by("Run `kops update cluster --yes`.")
}

/// Where objects are read.
pub struct Reader<'a> {
    pub ports: &'a Ports,
    pub region: &'a str,
    /// A directory that stands in for the store. Keys and secrets are then left alone.
    pub copy: Option<&'a StoreUrl>,
}

impl Reader<'_> {
    async fn get(&self, base: &StoreUrl, address: &str) -> Result<Option<Vec<u8>>, Finding> {
        let moved = self
            .copy
            .zip(address.strip_prefix(&base.to_string()))
            .map(|(copy, key)| format!("{copy}{key}"));
        if self.copy.is_some() && moved.is_none() {
            return Err(invalid(format!("{address} is outside the store, {base}")));
        }
        let (folder, name) = moved.as_deref().unwrap_or(address).rsplit_once('/').unwrap_or_default();
        Store::new(folder.parse().map_err(invalid)?, self.region)
            .get(self.ports, name)
            .await
    }

    async fn object(&self, base: &StoreUrl, need: Need) -> Result<Option<(String, Secret)>, Finding> {
        for address in &need.addresses {
            let Some(mut bytes) = self.get(base, address).await? else {
                continue;
            };
            if need.name.starts_with(&secret("")) {
                let data = serde_json::from_slice::<Value>(&bytes)
                    .ok()
                    .and_then(|secret| BASE64_STANDARD.decode(secret["Data"].as_str()?).ok());
                bytes = data.ok_or_else(|| invalid(format!("{address} is not a kOps secret")))?;
            }
            return Ok(Some((need.name, Secret::new(String::from_utf8_lossy(&bytes)))));
        }
        if need.is_required {
            Err(missing(&need.addresses.join(" or ")))
        } else {
            Ok(None)
        }
    }

    /// The config's text, once its hash has been checked, and its objects.
    pub async fn read(&self, boot: &KubeEnv) -> Result<(String, Objects), Finding> {
        let base = match (&boot.source, self.copy) {
            (Source::Store(base), _) | (Source::Controller(_), Some(base)) => base,
            (Source::Controller(controller), None) => {
                let reply = kops_controller::ask(
                    self.ports,
                    controller,
                    self.region,
                    json!({ "includeNodeConfig": true }),
                )
                .await?;
                let config = text(&reply["nodeConfig"]["nodeupConfig"]);
                boot.check_hash(config.as_bytes())?;
                let decoded = |(name, data): (&String, &Value)| {
                    Some((
                        secret(name),
                        Secret::new(String::from_utf8(BASE64_STANDARD.decode(text(data)).ok()?).ok()?),
                    ))
                };
                let given = reply["nodeConfig"]["nodeSecrets"].as_object().into_iter().flatten();
                return Ok((config.into(), given.filter_map(decoded).collect()));
            }
        };
        let address = format!("{base}/{}", boot.config_key());
        let bytes = self.get(base, &address).await?.ok_or_else(|| missing(&address))?;
        boot.check_hash(&bytes)?;
        let text = String::from_utf8(bytes).map_err(|_| invalid(format!("{address} is not UTF-8 text")))?;
        let config = agent_model::yaml::object(&address, &text).map_err(invalid)?;
        let mut needs = manifests(&config, base);
        if self.copy.is_none() && boot.role != Role::Node {
            needs.extend(secrets(&config));
        }
        let objects = try_join_all(needs.into_iter().map(|need| self.object(base, need))).await?;
        Ok((text, objects.into_iter().flatten().collect()))
    }
}

/// No config lists etcd's members. Each volume's tag does: `a/a,b,c`.
pub async fn members(ports: &Ports, region: &str, boot: &KubeEnv) -> Result<BTreeSet<Label>, Finding> {
    let lock = format!("{}main", marks::ETCD_TAG_PREFIX);
    let mut members = BTreeSet::new();
    for volume in ports
        .ec2
        .volumes(region, &[marks::cluster_tag(&boot.cluster), lock.clone()])
        .await?
    {
        let names = volume
            .tags
            .get(&lock)
            .into_iter()
            .flat_map(|value| value.split(['/', ',']));
        members.extend(names.filter_map(|name| name.parse().ok()));
    }
    Ok(members)
}
