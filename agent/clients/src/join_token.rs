//! Keeping a fresh bootstrap token in the store.
//!
//! A token is replaced when half of its life is over, so whichever one a node reads lasts long enough to join with.

use crate::kube;
use crate::store::Store;
use agent_model::finding::{Code, Finding};
use agent_model::pki;
use agent_model::status::timestamp;
use agent_model::store_layout::JOIN_TOKEN;
use agent_ports::{ApiAccess, Condition, Ports, Request, Secret};
use base64::prelude::*;
use serde_json::json;
use std::time::{Duration, SystemTime};

pub const USUAL_LIFE: Duration = Duration::from_secs(2 * 3600);
const SECRETS: &str = "/api/v1/namespaces/kube-system/secrets";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stored {
    Fresh {
        id: String,
        expires: SystemTime,
    },
    /// Absent, malformed, old, or unknown to the cluster, as after a restore. Holds the version of the store's object.
    Stale(Option<String>),
    /// The cluster takes no token any more.
    Retired,
}

/// What the store has in place of a token once the cluster takes none. A worker that knows no better reads this.
pub const RETIRED: &[u8] = b"none: this cluster admits a node only on proof of its instance\n";

pub async fn read(ports: &Ports, store: &Store, admin: &ApiAccess, life: Duration) -> Result<Stored, Finding> {
    let Some(object) = store.object(ports, JOIN_TOKEN).await? else {
        return Ok(Stored::Stale(None));
    };
    if object.bytes == RETIRED {
        return Ok(Stored::Retired);
    }
    let token = pki::parse_token(&object.bytes).unwrap_or(Secret::new(""));
    let Some((id, secret)) = token.expose().split_once('.') else {
        return Ok(Stored::Stale(Some(object.version)));
    };
    let path = format!("{SECRETS}/bootstrap-token-{id}");
    let known: kube::objects::Secret = kube::get(ports, admin, &path).await?.unwrap_or_default();
    let field = |name: &str| String::from_utf8(BASE64_STANDARD.decode(known.data.get(name)?).ok()?).ok();
    if let Some(expiration) = field("expiration")
        && let Ok(expires) = humantime::parse_rfc3339(&expiration)
        && expires > ports.host.now() + life / 2
        && field("token-secret").as_deref() == Some(secret)
    {
        return Ok(Stored::Fresh { id: id.into(), expires });
    }
    Ok(Stored::Stale(Some(object.version)))
}

/// Like [`read`], without asking the cluster about the token.
pub async fn take_as_stale(ports: &Ports, store: &Store) -> Result<Stored, Finding> {
    Ok(match store.object(ports, JOIN_TOKEN).await? {
        Some(object) if object.bytes == RETIRED => Stored::Retired,
        object => Stored::Stale(object.map(|object| object.version)),
    })
}

/// Like [`write`], for a caller that reads the store again anyway.
pub async fn replace(
    ports: &Ports,
    store: &Store,
    admin: &ApiAccess,
    life: Duration,
    old: Option<&str>,
) -> Result<(), Finding> {
    write(ports, store, admin, life, old).await.map(drop)
}

/// The cluster gets the token before the store does. `None` if another writer was first, and ours then expires unused.
pub async fn write(
    ports: &Ports,
    store: &Store,
    admin: &ApiAccess,
    life: Duration,
    old: Option<&str>,
) -> Result<Option<Stored>, Finding> {
    const LETTERS: &[u8; 32] = b"abcdefghijklmnopqrstuvwxyz234567";
    let random = ports.host.random().await?;
    let letters: String = random
        .iter()
        .map(|byte| char::from(LETTERS[usize::from(byte % 32)]))
        .collect();
    let id = &letters[..6];
    let secret = &letters[6..22];
    let expires = ports.host.now() + life;
    let object = json!({
        "metadata": { "name": format!("bootstrap-token-{id}") },
        "type": "bootstrap.kubernetes.io/token",
        "stringData": {
            "description": format!("bootstrap-agent: {}", store.address(JOIN_TOKEN)),
            "token-id": id,
            "token-secret": secret,
            "expiration": timestamp(expires),
            "usage-bootstrap-authentication": "true",
            "usage-bootstrap-signing": "true",
            "auth-extra-groups": "system:bootstrappers:kubeadm:default-node-token",
        },
    });
    if !kube::change(ports, admin, SECRETS, Request::Post(&object)).await? {
        return Err(Finding::new(
            Code::ApiUnreachable,
            "the API server does not take a new token",
        ));
    }
    let condition = old.map_or(Condition::Absent, Condition::Unchanged);
    let token = format!("{id}.{secret}\n");
    let is_written = store.put_if(ports, JOIN_TOKEN, token.as_bytes(), condition).await?;
    Ok(is_written.then(|| Stored::Fresh { id: id.into(), expires }))
}
