//! The versions of what is published: the config, with its add-ons and its secrets. This is a stored format.
//!
//! No node reads them. A version is a copy of what the store held, so commands take one before a change as well as after.

use super::{Refusal, encrypted, raced};
use agent_clients::addons::{self, Selection};
use agent_clients::secrets;
use agent_clients::store::Store;
use agent_frontends::native;
use agent_model::store_layout::{CLUSTER_CONFIG, HISTORY};
use agent_model::values::SecretName;
use agent_model::{status, text};
use agent_ports::{Condition, Ports};
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::collections::BTreeMap;

const FORMAT: u32 = 1;
const ATTEMPTS: usize = 3;

#[derive(Clone, Serialize, Deserialize)]
pub struct Version {
    format: u32,
    pub number: u32,
    pub time: String,
    /// The user's name on the machine that ran the command. Nothing vouches for it.
    pub by: String,
    pub command: String,
    pub config: String,
    pub addons: Option<Selection>,
    /// The id of each one's copy. It is random, since a hash would let a password be guessed.
    secrets: BTreeMap<SecretName, String>,
}

fn key(number: u32) -> String {
    format!("{HISTORY}versions/{number:06}.json")
}

fn copies_of(name: &SecretName) -> String {
    format!("{HISTORY}secrets/{name}/")
}

/// Oldest first.
pub async fn numbers(ports: &Ports, store: &Store) -> Result<Vec<u32>, Refusal> {
    let keys = store.list(ports, &format!("{HISTORY}versions/")).await?;
    let number = |key: &String| key.rsplit('/').next()?.strip_suffix(".json")?.parse().ok();
    Ok(keys.iter().filter_map(number).collect())
}

pub async fn read(ports: &Ports, store: &Store, number: u32) -> Result<Version, Refusal> {
    let absent = || format!("there is no version {number}; `agent cluster history` lists them");
    let bytes = store.get(ports, &key(number)).await?.ok_or_else(absent)?;
    match serde_json::from_slice::<Version>(&bytes) {
        Ok(version) if version.format == FORMAT => Ok(version),
        _ => Err(format!("{} is damaged, or from a newer agent", store.address(&key(number))).into()),
    }
}

impl Version {
    async fn secret(&self, ports: &Ports, store: &Store, name: &SecretName) -> Result<Option<Vec<u8>>, Refusal> {
        match self.secrets.get(name) {
            Some(id) => Ok(store.get(ports, &(copies_of(name) + id)).await?),
            None => Ok(None),
        }
    }

    /// Its secrets that have another value now.
    pub async fn other_secrets(&self, ports: &Ports, store: &Store) -> Result<Vec<(SecretName, Vec<u8>)>, Refusal> {
        let mut others = Vec::new();
        for name in self.secrets.keys() {
            let present = store.get(ports, &secrets::key(name)).await?;
            // One that was removed is gone from every version, and whatever has that name now stays.
            if let Some(value) = self
                .secret(ports, store, name)
                .await?
                .filter(|value| Some(value) != present.as_ref())
            {
                others.push((name.clone(), value));
            }
        }
        Ok(others)
    }
}

/// The version before what the store holds now, which a command that was cut short may not have recorded.
pub async fn previous(ports: &Ports, store: &Store) -> Result<u32, Refusal> {
    let none = || Refusal::from(String::from("the store has no earlier version"));
    let mut numbers = numbers(ports, store).await?;
    let last = read(ports, store, numbers.pop().ok_or_else(none)?).await?;
    let is_current = text::decode(&store.require(ports, CLUSTER_CONFIG).await?)
        .is_ok_and(|config| config == last.config)
        && addons::wanted(ports, store).await?.map(|(wanted, _)| wanted.selection) == last.addons
        && last.other_secrets(ports, store).await?.is_empty();
    if is_current {
        numbers.pop().ok_or_else(none)
    } else {
        Ok(last.number)
    }
}

/// Gives the number of the version that is what the store holds now, and adds it if need be. `None` before `init`.
pub async fn record(ports: &Ports, store: &Store, by: &str, command: &str) -> Result<Option<u32>, Refusal> {
    for _ in 0..ATTEMPTS {
        let Some(bytes) = store.get(ports, CLUSTER_CONFIG).await? else {
            return Ok(None);
        };
        let config = native::load_on_node(CLUSTER_CONFIG, &bytes)
            .ok()
            .map(|checked| checked.config);
        let store = &config.as_ref().map_or(store.clone(), |config| encrypted(store, config));
        let last_number = numbers(ports, store).await?.pop();
        // A damaged version must not stand in the way of publishing.
        let last = match last_number {
            Some(number) => read(ports, store, number).await.ok(),
            None => None,
        };
        let mut version = Version {
            format: FORMAT,
            number: last_number.unwrap_or(0).saturating_add(1),
            time: status::timestamp(ports.host.now()),
            by: by.into(),
            command: command.into(),
            config: text::decode(&bytes).unwrap_or_default(),
            addons: addons::wanted(ports, store).await?.map(|(wanted, _)| wanted.selection),
            secrets: BTreeMap::new(),
        };
        for name in config.iter().flat_map(|config| config.secrets()) {
            let id = copy_secret(ports, store, name, last.as_ref()).await?;
            version.secrets.extend(id.map(|id| (name.clone(), id)));
        }
        let is_same = |last: &Version| {
            (&last.config, &last.addons, &last.secrets) == (&version.config, &version.addons, &version.secrets)
        };
        if last.as_ref().is_some_and(is_same) {
            return Ok(last_number);
        }
        let document = json!(version).to_string();
        if store
            .put_if(ports, &key(version.number), document.as_bytes(), Condition::Absent)
            .await?
        {
            return Ok(Some(version.number));
        }
    }
    Err(raced(store.address(HISTORY)))
}

/// Gives the id of a copy of its present value, which is the last version's if that is the same.
async fn copy_secret(
    ports: &Ports,
    store: &Store,
    name: &SecretName,
    last: Option<&Version>,
) -> Result<Option<String>, Refusal> {
    let Some(value) = store.get(ports, &secrets::key(name)).await? else {
        return Ok(None);
    };
    if let Some(last) = last
        && last.secret(ports, store, name).await?.as_ref() == Some(&value)
    {
        return Ok(last.secrets.get(name).cloned());
    }
    let id = format!("{:.16}", text::sha256_hex(ports.host.random().await?));
    store.put(ports, &(copies_of(name) + &id), &value).await?;
    Ok(Some(id))
}

pub(super) async fn forget_secret(ports: &Ports, store: &Store, name: &SecretName) -> Result<(), Refusal> {
    for key in store.list(ports, &copies_of(name)).await? {
        store.delete(ports, &key).await?;
    }
    Ok(())
}
