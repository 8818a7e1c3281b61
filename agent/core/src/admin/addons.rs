//! Publishing add-ons, for `agent cluster init`, `publish` and `rollback`.

use super::{Refusal, raced};
use agent_clients::addons::{self, FORMAT, Packed, Selection, WANTED, Wanted};
use agent_clients::store::Store;
use agent_frontends::native::ClusterConfig;
use agent_frontends::native::changes::Digests;
use agent_model::addons::ObjectName;
use agent_model::text::{printable, sha256_hex};
use agent_ports::{Condition, Ports};
use serde_json::{Value, json};
use std::time::UNIX_EPOCH;

/// `--allow` names all of them by this, and one by what follows it.
const KEY: &str = "addons.manifests.";

/// Add-ons that may take the stored ones' place.
pub struct Change {
    selection: Selection,
    packed: Option<Packed>,
    stored: Option<(Wanted, String)>,
    pub before: Digests,
    pub after: Digests,
}

pub fn digests(objects: &[Value]) -> Digests {
    let digest = |object: &Value| {
        (
            format!("{KEY}{}", ObjectName::of(object)),
            sha256_hex(object.to_string()),
        )
    };
    objects.iter().map(digest).collect()
}

/// `None` for a cluster whose control plane is not the agent's.
pub async fn examine(
    ports: &Ports,
    store: &Store,
    config: &ClusterConfig,
    objects: &[Value],
) -> Result<Option<Change>, Refusal> {
    if config.is_managed() == Some(false) {
        return Ok(None);
    }
    let packed = (!objects.is_empty()).then(|| addons::pack(objects)).transpose()?;
    let stored = addons::wanted(ports, store).await?;
    let mut before = Digests::new();
    if let Some((wanted, _)) = &stored {
        // Publishing is also how a lost set is mended.
        before = digests(
            &addons::objects(ports, store, &wanted.selection)
                .await
                .unwrap_or_default(),
        );
    }
    let selection = Selection {
        built_in: config.built_in_addons(),
        manifests: packed.as_ref().map(|packed| packed.sha256.clone()),
    };
    Ok(Some(Change {
        selection,
        packed,
        stored,
        before,
        after: digests(objects),
    }))
}

impl Change {
    pub fn replaces_others(&self) -> bool {
        self.stored.is_some() && self.is_needed()
    }

    pub fn is_needed(&self) -> bool {
        let stored = self.stored.as_ref().map(|(wanted, _)| &wanted.selection);
        stored != Some(&self.selection) || self.before != self.after
    }

    /// Only the objects' names, since they may be Secrets.
    pub fn difference(&self) -> Vec<String> {
        let line = |sign: &str, key: &str| printable(&format!("{sign} the add-on {}", key.trim_start_matches(KEY)));
        let removed = self.before.keys().filter(|key| !self.after.contains_key(*key));
        let others = self
            .after
            .iter()
            .filter_map(|(key, digest)| match self.before.get(key) {
                None => Some(line("+", key)),
                Some(old) => (old != digest).then(|| line("~", key)),
            });
        removed.map(|key| line("-", key)).chain(others).collect()
    }

    pub async fn upload(&self, ports: &Ports, store: &Store) -> Result<(), Refusal> {
        if !self.is_needed() {
            return Ok(());
        }
        if let Some(Packed { sha256, bytes }) = &self.packed {
            store.put(ports, &addons::key_of_set(sha256), bytes).await?;
        }
        // By the clock as well, so that it goes on rising if the object is ever lost.
        let now = ports
            .host
            .now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_secs();
        let (next, condition) = match &self.stored {
            Some((wanted, version)) => (wanted.serial.saturating_add(1), Condition::Unchanged(version)),
            None => (1, Condition::Absent),
        };
        let wanted = Wanted {
            format: FORMAT,
            serial: next.max(now),
            selection: self.selection.clone(),
        };
        if store
            .put_if(ports, WANTED, json!(wanted).to_string().as_bytes(), condition)
            .await?
        {
            return Ok(());
        }
        match addons::wanted(ports, store).await? {
            Some((theirs, _)) if theirs.selection == self.selection => Ok(()),
            _ => Err(raced(store.address(WANTED))),
        }
    }
}
