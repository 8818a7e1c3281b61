//! The second store, `backups.copy_to`. Members copy snapshots there, and commands copy all else that a restore needs.

use super::{Done, Refusal, encrypted, stored_config};
use agent_clients::etcd::backups;
use agent_clients::store::Store;
use agent_model::pki;
use agent_model::store_layout::{ADDONS, CA, CLUSTER_CONFIG, PROTECTIONS, SECRETS};
use agent_ports::{Condition, Ports};

/// The config comes last, so that a node which finds it finds the rest.
async fn keys_that_make_a_cluster(ports: &Ports, store: &Store) -> Result<Vec<String>, Refusal> {
    let mut keys = Vec::new();
    for folder in [PROTECTIONS, "pki/", SECRETS, ADDONS] {
        keys.extend(store.list(ports, folder).await?);
    }
    keys.push(CLUSTER_CONFIG.into());
    Ok(keys)
}

/// After a lost store, `init` makes new keys, which must not replace the only ones that open the backups.
/// Each step of a rotation is copied before the next, and so keeps a certificate of the last.
async fn shares_a_ca(ports: &Ports, store: &Store, copy: &Store) -> Result<bool, Refusal> {
    let Some(theirs) = copy.get(ports, CA).await? else {
        return Ok(true);
    };
    Ok(pki::share_a_certificate(
        &theirs,
        &store.get(ports, CA).await?.unwrap_or_default(),
    ))
}

/// Brings the second store up to date, if the config names one.
pub async fn refresh(ports: &Ports, store: &Store) -> Result<(), Refusal> {
    // Before `init` there is no config, and a broken one names nothing.
    let config = match stored_config(ports, store).await {
        Err(refusal) if !refusal.is_passing() => return Ok(()),
        config => config?,
    };
    let Some(copy) = store.copy(&config.backups) else {
        return Ok(());
    };
    if !shares_a_ca(ports, store, &copy).await? {
        return Err(format!(
            "{} holds another cluster, and was left as it is. If this store was lost and made anew, empty it and run \
             `agent cluster restore --from`; otherwise correct `backups.copy_to`",
            copy.url
        )
        .into());
    }
    let keys = keys_that_make_a_cluster(ports, store).await?;
    for key in &keys {
        let bytes = store.require(ports, key).await?;
        if copy.get(ports, key).await?.as_ref() != Some(&bytes) {
            copy.put(ports, key, &bytes).await?;
        }
    }
    // A secret that was removed may have leaked. Keys stay, whatever becomes of the first store.
    for key in copy.list(ports, SECRETS).await? {
        if !keys.contains(&key) {
            copy.delete(ports, &key).await?;
        }
    }
    Ok(())
}

/// Fills an empty store from the second one, with the newest snapshots and those that are `named`. It replaces nothing.
pub async fn fill_from(ports: &Ports, store: &Store, copy: &Store, named: &[String], scratch: &str) -> Done {
    let config = stored_config(ports, copy).await?;
    let store = &encrypted(store, &config);
    let mut objects = Vec::new();
    for key in keys_that_make_a_cluster(ports, copy).await? {
        let bytes = copy.require(ports, &key).await?;
        if store.get(ports, &key).await?.is_some_and(|present| present != bytes) {
            return Err(format!(
                "{} exists, and differs from the copy; use an empty store",
                store.address(&key)
            )
            .into());
        }
        objects.push((key, bytes));
    }
    // First, since with a snapshot in the store no node founds an empty cluster.
    let mut snapshots = named.to_vec();
    for name in config.etcd.keys() {
        snapshots.extend(backups::list(ports, copy, name).await?.pop().map(|newest| newest.key));
    }
    if snapshots.is_empty() {
        return Err(format!("{} has no backup", copy.url).into());
    }
    for key in &snapshots {
        agent_phases::etcd::backups::copy(ports, copy, store, key, scratch).await?;
    }
    for (key, bytes) in objects {
        store.put_if(ports, &key, &bytes, Condition::Absent).await?;
    }
    Ok(vec![format!("filled {} from {}", store.url, copy.url)])
}
