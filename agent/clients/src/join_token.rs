//! Keeping a fresh bootstrap token in the store.
//!
//! A token is replaced when half of its life is over, so whichever one a node reads lasts long enough to join with.

use crate::kube;
use crate::store::Store;
use agent_model::finding::{Code, Finding};
use agent_model::json::text;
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
    /// Absent, malformed, old, or unknown to the cluster, as after a restore. With the object's version.
    Stale(Option<String>),
}

pub async fn read(ports: &Ports, store: &Store, admin: &ApiAccess, life: Duration) -> Result<Stored, Finding> {
    let Some(object) = store.object(ports, JOIN_TOKEN).await? else {
        return Ok(Stored::Stale(None));
    };
    let token = pki::parse_token(&object.bytes).unwrap_or(Secret::new(""));
    let Some((id, secret)) = token.expose().split_once('.') else {
        return Ok(Stored::Stale(Some(object.version)));
    };
    let known = kube::get(ports, admin, &format!("{SECRETS}/bootstrap-token-{id}"))
        .await?
        .unwrap_or_default();
    let field = |name: &str| String::from_utf8(BASE64_STANDARD.decode(text(&known["data"][name])).ok()?).ok();
    let expires = field("expiration").and_then(|time| humantime::parse_rfc3339(&time).ok());
    Ok(match expires.filter(|expires| *expires > ports.host.now() + life / 2) {
        Some(expires) if field("token-secret").as_deref() == Some(secret) => Stored::Fresh { id: id.into(), expires },
        _ => Stored::Stale(Some(object.version)),
    })
}

/// The cluster gets the token before the store does. If another writer is first, ours expires unused.
pub async fn replace(
    ports: &Ports,
    store: &Store,
    admin: &ApiAccess,
    life: Duration,
    old: Option<&str>,
) -> Result<(), Finding> {
    const LETTERS: &[u8; 32] = b"abcdefghijklmnopqrstuvwxyz234567";
    let letters: String = ports
        .host
        .random()
        .await?
        .iter()
        .map(|byte| char::from(LETTERS[usize::from(byte % 32)]))
        .collect();
    let (id, secret) = (&letters[..6], &letters[6..22]);
    let object = json!({
        "metadata": { "name": format!("bootstrap-token-{id}") },
        "type": "bootstrap.kubernetes.io/token",
        "stringData": {
            "description": format!("bootstrap-agent: {}", store.address(JOIN_TOKEN)),
            "token-id": id,
            "token-secret": secret,
            "expiration": timestamp(ports.host.now() + life),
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
    store
        .put_if(ports, JOIN_TOKEN, format!("{id}.{secret}\n").as_bytes(), condition)
        .await
        .map(drop)
}
