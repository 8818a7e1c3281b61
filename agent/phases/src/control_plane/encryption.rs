//! Encrypting the Secrets that were stored before encryption was on, or that a restore has brought back.
//!
//! The API server encrypts only what it writes. etcd itself says whether any Secret is left.

use crate::etcd::etcd::reach;
use crate::etcd::upkeep::SCRUB;
use crate::shared::keys::Keys;
use agent_clients::etcd::client::Client;
use agent_clients::kube;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::etcd_names::MAIN_ETCD;
use agent_model::finding::Finding;
use agent_model::plan::NodePlan;
use agent_model::protections::Protection;
use agent_model::status;
use agent_ports::{ApiAccess, Ports, Request};
use serde_json::json;
use std::{fmt, sync::Arc, time::Duration};

#[derive(Default)]
pub struct EncryptionPhase {
    /// The Secrets that the last try could not write, as when a webhook refuses them.
    refused: Vec<String>,
}

#[derive(PartialEq)]
pub struct EncryptionInput {
    node: Arc<NodePlan>,
    admin: ApiAccess,
    keys: Arc<Keys>,
    folder: String,
    encrypted: String,
}

/// Every Secret, as `namespace/name`. One that is encrypted already is not written.
#[derive(Clone)]
pub struct Rewrite(Client, Vec<String>);

impl fmt::Display for Rewrite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("encrypt the Secrets that are stored in plain text")
    }
}

/// What each Secret's key in etcd begins with, and what its value must.
fn prefixes(node: &NodePlan, keys: &Keys) -> Option<(String, String)> {
    let prefix = node.control_plane.as_ref()?.etcd_prefix.trim_matches('/');
    Some((
        format!("/{prefix}/secrets/"),
        keys.encryption.as_ref()?.prefix_in_etcd(),
    ))
}

/// Whether every Secret in etcd is under the key that this node encrypts with.
pub async fn is_complete(ports: &Ports, node: &NodePlan, keys: &Keys) -> Result<bool, Finding> {
    let Some((folder, encrypted)) = prefixes(node, keys) else {
        return Ok(false);
    };
    let etcd = reach::any_member(ports, node, keys, MAIN_ETCD).await?;
    Ok(etcd.all_values_begin_with(ports, &folder, &encrypted).await?)
}

impl NodePhase for EncryptionPhase {
    type Reads = (ApiAccess, Arc<Keys>);

    fn is_needed(node: &NodePlan) -> bool {
        node.runs_kubeadm() && node.has(Protection::SecretsEncryption)
    }

    fn input(node: Arc<NodePlan>, (admin, keys): Self::Reads) -> Option<Self::In> {
        let (folder, encrypted) = prefixes(&node, &keys)?;
        Some(EncryptionInput {
            folder,
            encrypted,
            node,
            admin,
            keys,
        })
    }
}

impl Phase for EncryptionPhase {
    /// A retry asks about every Secret.
    const INFO: Info = Info::new(
        "encryption",
        Pace {
            first: Duration::from_secs(15),
            eager: Duration::from_secs(15),
        },
    )
    .in_background()
    .can_be_paused(true);
    type In = EncryptionInput;
    type Seen = Option<Rewrite>;
    type Change = Rewrite;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, input: &EncryptionInput) -> Result<Self::Seen, Finding> {
        let etcd = reach::any_member(ports, &input.node, &input.keys, MAIN_ETCD).await?;
        if etcd
            .all_values_begin_with(ports, &input.folder, &input.encrypted)
            .await?
        {
            return Ok(None);
        }
        let secrets = etcd.keys_under(ports, &input.folder).await?;
        Ok((!secrets.is_empty()).then_some(Rewrite(etcd, secrets)))
    }

    fn decide(_: &EncryptionInput, owed: &Self::Seen) -> Next<Rewrite, ()> {
        match owed {
            Some(rewrite) => Next::change(rewrite.clone()),
            None => Next::Ready((), "every Secret in etcd is encrypted".into()),
        }
    }

    async fn apply(&mut self, ports: &Ports, input: &EncryptionInput, rewrite: &Rewrite) -> Result<(), Finding> {
        let Rewrite(etcd, secrets) = rewrite;
        // The scrub waits for the latest time, so a try that encrypts nothing must not put it off.
        let ask_for_scrub = async || etcd.put(ports, SCRUB, &status::timestamp(ports.host.now())).await;
        let owed = if self.refused.is_empty() {
            // Before, in case of a crash, and after, since the plain text becomes history only then.
            ask_for_scrub().await?;
            secrets.clone()
        } else {
            std::mem::take(&mut self.refused)
        };
        let mut outcome = Ok(());
        for secret in &owed {
            let path = format!("/api/v1/namespaces/{}", secret.replacen('/', "/secrets/", 1));
            if let Err(finding) = kube::change(ports, &input.admin, &path, Request::Patch(&json!({}))).await {
                self.refused.push(secret.clone());
                outcome = Err(finding);
            }
        }
        if self.refused.len() < owed.len() {
            ask_for_scrub().await?;
        }
        outcome
    }

    /// etcd reads every Secret for the answer.
    fn recheck_after(&self) -> Duration {
        Duration::from_secs(1800)
    }
}
