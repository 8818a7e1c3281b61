//! `agent cluster secret`, and what `init` and `publish` check of secrets.

use super::{Refusal, encrypted, gates, history};
use agent_clients::secrets;
use agent_clients::store::Store;
use agent_frontends::native::{self, ClusterConfig};
use agent_model::finding::Code;
use agent_model::secrets::{LARGEST, login};
use agent_model::store_layout::{CLUSTER_CONFIG, SECRETS};
use agent_model::text;
use agent_model::values::SecretName;
use agent_ports::Ports;
use serde::Serialize;
use std::collections::BTreeSet;

#[derive(Serialize)]
pub struct Listed {
    pub name: SecretName,
    pub is_set: bool,
    pub groups: Vec<String>,
}

/// `None` before `init`, and for one that is broken.
async fn published(ports: &Ports, store: &Store) -> Result<Option<ClusterConfig>, Refusal> {
    let bytes = store.get(ports, CLUSTER_CONFIG).await?;
    Ok(bytes.and_then(|bytes| Some(native::load_on_node(CLUSTER_CONFIG, &bytes).ok()?.config)))
}

fn groups_using(config: Option<&ClusterConfig>, name: &SecretName) -> Vec<String> {
    let Some(config) = config else { return Vec::new() };
    let using = config
        .groups
        .iter()
        .filter(|(_, group)| config.secrets_of(group).contains(&name));
    using.map(|(group, _)| group.to_string()).collect()
}

fn require_usable(config: &ClusterConfig, name: &SecretName, value: &[u8]) -> Result<(), String> {
    if config.containerd.logins.values().any(|given| given.secret == *name) {
        login(name, value)?;
    }
    Ok(())
}

/// Gives the groups that use it.
pub async fn set(ports: &Ports, store: &Store, name: &SecretName, value: &[u8]) -> Result<Vec<String>, Refusal> {
    if value.is_empty() {
        return Err(format!("nothing was given for the secret {name}").into());
    } else if value.len() > LARGEST {
        return Err(format!("the secret {name} is larger than the limit of {} KiB", LARGEST >> 10).into());
    }
    let config = published(ports, store).await?;
    let mut store = store.clone();
    if let Some(config) = &config {
        require_usable(config, name, value)?;
        store = encrypted(&store, config);
        // Nodes wait for a secret that has never been set, so its first value needs no canary.
        if store
            .get(ports, &secrets::key(name))
            .await?
            .is_some_and(|present| present != value)
        {
            close_gates(ports, &store, config, name).await?;
        }
    }
    store.put(ports, &secrets::key(name), value).await?;
    Ok(groups_using(config.as_ref(), name))
}

async fn close_gates(ports: &Ports, store: &Store, config: &ClusterConfig, name: &SecretName) -> Result<(), Refusal> {
    let using = groups_using(Some(config), name);
    let groups = Vec::from_iter(config.groups.keys().filter(|group| using.contains(&group.to_string())));
    if groups.is_empty() {
        return Ok(());
    }
    let file = text::decode(&store.require(ports, CLUSTER_CONFIG).await?).unwrap_or_default();
    gates::close(ports, store, (config, &text::sha256_hex(file)), &groups).await
}

/// Those that are set, and those that the published config uses.
pub async fn list(ports: &Ports, store: &Store) -> Result<Vec<Listed>, Refusal> {
    let config = published(ports, store).await?;
    let keys = store.list(ports, SECRETS).await?;
    let set = BTreeSet::from_iter(
        keys.iter()
            .filter_map(|key| key.strip_prefix(SECRETS)?.parse::<SecretName>().ok()),
    );
    let names = BTreeSet::from_iter(set.iter().chain(config.iter().flat_map(ClusterConfig::secrets)));
    let listed = |name: &SecretName| Listed {
        name: name.clone(),
        is_set: set.contains(name),
        groups: groups_using(config.as_ref(), name),
    };
    Ok(names.into_iter().map(listed).collect())
}

/// Its earlier values go too, since it may have leaked.
pub async fn remove(ports: &Ports, store: &Store, name: &SecretName) -> Result<(), Refusal> {
    let groups = groups_using(published(ports, store).await?.as_ref(), name);
    if !groups.is_empty() {
        let groups = text::list(groups);
        return Err(format!(
            "new nodes of {groups} need the secret {name}; first publish a config that does not use it"
        )
        .into());
    }
    if store.get(ports, &secrets::key(name)).await?.is_none() {
        return Err(format!("there is no secret {name}").into());
    }
    history::forget_secret(ports, store, name).await?;
    Ok(store.delete(ports, &secrets::key(name)).await?)
}

/// The config's secrets that are not set. `Err` if one is set to what the config cannot use.
pub async fn unset<'a>(
    ports: &Ports,
    store: &Store,
    config: &'a ClusterConfig,
) -> Result<Vec<&'a SecretName>, Refusal> {
    let mut unset = Vec::new();
    for name in config.secrets() {
        let key = secrets::key(name);
        match store.get(ports, &key).await {
            Ok(Some(value)) => require_usable(config, name, &value)?,
            Ok(None) => unset.push(name),
            // CI may see that it is there, and not what it is.
            Err(denied) if denied.code() == Code::StoreDenied && store.list(ports, SECRETS).await?.contains(&key) => {}
            Err(finding) => return Err(finding.into()),
        }
    }
    Ok(unset)
}
