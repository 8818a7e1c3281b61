//! `agent cluster rotate`: trust a new key, use it, then drop the old one. Each step reaches every node before the next.

use super::rollout::{self, Options};
use super::session::Session;
use super::{Operator, some_of};
use crate::admin::{Done, Refusal, copy, raced, stored_config};
use agent_clients::protections;
use agent_clients::rollout::progress::{KeyKind, Progress, Rotation};
use agent_clients::rollout::{KeyGenerations, Order};
use agent_clients::tasks::Task;
use agent_frontends::native::ClusterConfig;
use agent_model::etcd_names::authority_key;
use agent_model::pki::{Authority, EncryptionKeys, Rotatable, RotationStep, ServiceAccountKey, oidc};
use agent_model::protections::Protection;
use agent_model::status::{self, timestamp};
use agent_model::store_layout::{self as layout, PRIVATE};
use agent_ports::{Condition, Secret};
use serde_json::Value;
use std::collections::BTreeSet;
use std::time::Duration;

/// kubelet replaces a pod's token at least this often.
const LIFE_OF_TOKENS: Duration = Duration::from_secs(24 * 3600);
const LOOKS_AT_SECRETS: usize = 60;

/// What the user accepts.
#[derive(Clone, Copy, Default)]
pub struct Consent {
    /// Pods that have not restarted since the new CA was trusted may lose the API.
    pub old_pods: bool,
    /// Tokens that the old key signed stop working at once.
    pub stale_tokens: bool,
}

struct Rotator<'a> {
    operator: Operator<'a>,
    config: ClusterConfig,
    kind: KeyKind,
    consent: Consent,
    scratch: &'a str,
}

/// `scratch` is a path in a private directory.
pub async fn rotate(operator: Operator<'_>, kind: KeyKind, consent: Consent, options: &Options, scratch: &str) -> Done {
    let config = stored_config(operator.ports, operator.store).await?;
    let rotator = Rotator {
        operator,
        config,
        kind,
        consent,
        scratch,
    };
    let mut session = Session::begin(operator, &format!("rotate {kind}")).await?;
    let outcome = rotator.run(&mut session, options).await;
    session.end(outcome).await
}

fn waiting_place(rotation: &Rotation, key: &str) -> String {
    key.replacen(PRIVATE, &format!("{PRIVATE}next/{}/", rotation.id), 1)
}

impl Rotator<'_> {
    async fn run(&self, session: &mut Session<'_>, options: &Options) -> Done {
        let operator @ Operator { ports, store, .. } = self.operator;
        let kind = self.kind;
        self.require_possible(&session.progress).await?;
        let mut rotation = match session.progress.rotations.get(&kind) {
            Some(unfinished) => unfinished.clone(),
            None => Rotation {
                id: operator.new_id().await?,
                step: RotationStep::Trust,
                since: timestamp(ports.host.now()),
                generations: None,
            },
        };
        loop {
            operator.say(format!("step {}", rotation.step));
            session.progress.rotations.insert(kind, rotation.clone());
            let generations = match rotation.generations {
                Some(generations) => generations,
                None => {
                    session
                        .during(rollout::require_all_take_orders(
                            operator,
                            self.next_generations().await?,
                        ))
                        .await?;
                    session.save().await?;
                    session.during(self.require_ready_for(&rotation)).await?;
                    session.save().await?;
                    session.during(self.advance_keys(&rotation)).await?;
                    self.next_generations().await?
                }
            };
            rotation.generations = Some(generations);
            session.progress.rotations.insert(kind, rotation.clone());
            session.save().await?;
            for (instance, why) in rollout::fetch_keys(session, generations, options).await?.left_out {
                operator.say(format!("{instance} catches up by itself when it is back: {why}"));
            }
            let Some(next) = rotation.step.next() else { break };
            (rotation.step, rotation.since, rotation.generations) = (next, timestamp(ports.host.now()), None);
        }
        if kind == KeyKind::Ca {
            session
                .during(async {
                    operator
                        .ask::<()>(&operator.api_servers().await?, Task::ForgetOldCas)
                        .await
                })
                .await?;
        }
        for key in self.keys() {
            store.delete(ports, &waiting_place(&rotation, &key)).await?;
        }
        session.progress.rotations.remove(&kind);
        Ok(vec![format!("rotated {kind}. {}", self.what_is_left())])
    }

    fn what_is_left(&self) -> &'static str {
        match self.kind {
            KeyKind::Ca => {
                "Every earlier kubeconfig is refused now; get a new one with `agent cluster login` or `kubeconfig`"
            }
            KeyKind::EtcdCa => "etcd refuses every earlier certificate now",
            KeyKind::ServiceAccount => {
                "Tokens kept in Secrets must be made anew. If you use IRSA, serve what `agent cluster oidc` writes now"
            }
            KeyKind::Encryption => "The store keeps the old key for older backups, and no API server has it",
        }
    }

    fn keys(&self) -> BTreeSet<String> {
        match self.kind {
            KeyKind::Ca => [layout::CLUSTER_AUTHORITY, layout::FRONT_PROXY_AUTHORITY]
                .map(String::from)
                .into(),
            KeyKind::EtcdCa => self.config.etcd.keys().map(|name| authority_key(name)).collect(),
            KeyKind::ServiceAccount => [layout::SERVICE_ACCOUNT_KEY.into()].into(),
            KeyKind::Encryption => [layout::ENCRYPTION_KEYS.into()].into(),
        }
    }

    async fn require_possible(&self, progress: &Progress) -> Result<(), Refusal> {
        let Operator { ports, store, .. } = self.operator;
        rollout::require_nothing_unfinished(progress)?;
        let mut others = progress.rotations.iter().filter(|(kind, _)| **kind != self.kind);
        if let Some((other, _)) = others.find(|(_, rotation)| rotation.generations.is_some()) {
            return Err(
                format!("`agent cluster rotate {other}` is in the middle of a step; run it again first").into(),
            );
        }
        let marks = protections::of_whole_store(ports, store).await?;
        if !marks.has_keys {
            return Err(String::from(
                "the store has no keys, since the agent does not run this cluster's control plane",
            )
            .into());
        }
        let needed = match self.kind {
            // With a token, a worker that was off could not come back.
            KeyKind::Ca => Some(Protection::NodeCertificates),
            KeyKind::Encryption => Some(Protection::SecretsEncryption),
            KeyKind::EtcdCa | KeyKind::ServiceAccount => None,
        };
        let Some(needed) = needed else { return Ok(()) };
        if !marks.on.contains(&needed) {
            return Err(format!(
                "this needs the protection {needed}; run `agent cluster protect`, then `agent cluster rollout`"
            )
            .into());
        }
        rollout::require_all_have(self.operator, needed).await
    }

    async fn next_generations(&self) -> Result<KeyGenerations, Refusal> {
        let settled = Order::read(self.operator.ports, self.operator.store)
            .await?
            .record
            .settled_keys;
        Ok(KeyGenerations {
            control_planes: settled.control_planes + 1,
            workers: settled.workers + u32::from(self.kind == KeyKind::Ca),
        })
    }

    async fn require_ready_for(&self, rotation: &Rotation) -> Result<(), Refusal> {
        match (self.kind, rotation.step) {
            (KeyKind::Ca, RotationStep::Use) => self.name_old_pods(&rotation.since).await,
            (KeyKind::ServiceAccount, RotationStep::Use) => self.require_issuer_serves_both().await,
            (KeyKind::ServiceAccount, RotationStep::Drop) => self.require_tokens_refreshed(&rotation.since),
            (KeyKind::Encryption, RotationStep::Drop) => self.wait_for_secrets().await,
            _ => Ok(()),
        }
    }

    /// A program usually reads the CA only when it starts.
    async fn name_old_pods(&self, since: &str) -> Result<(), Refusal> {
        let operator @ Operator { ports, store, .. } = self.operator;
        let pods: Vec<String> = operator
            .ask(&operator.api_servers().await?, Task::ListPodsOlderThan(since.into()))
            .await?;
        if pods.is_empty() {
            return Ok(());
        }
        let old = format!("some pods are older than the new CA ({})", some_of(&pods));
        if Authority::parse(&store.require(ports, layout::CLUSTER_AUTHORITY).await?)?.may_bridge() {
            operator.say(format!(
                "{old}. They keep working, and may trust the old CA until they restart: if it has leaked, restart them"
            ));
        } else if !self.consent.old_pods {
            return Err(format!(
                "{old}, and the old CA may not vouch for another, so they could lose the API. Restart every pod from before \
                 {since} and run this again, or add --allow old-pods"
            )
            .into());
        }
        Ok(())
    }

    async fn require_issuer_serves_both(&self) -> Result<(), Refusal> {
        let Operator { ports, store, .. } = self.operator;
        let Some(issuer) = self.config.public_issuer() else {
            return Ok(());
        };
        let fetch = async |url: &str| -> Result<Value, Refusal> {
            ports.downloads.fetch(url, self.scratch).await?;
            let file = ports.files.read(self.scratch).await?;
            Ok(file
                .and_then(|file| serde_json::from_slice(&file.bytes).ok())
                .unwrap_or_default())
        };
        let discovery = fetch(&format!("{}/{}", issuer.trim_end_matches('/'), oidc::DISCOVERY)).await?;
        let served = match discovery["jwks_uri"].as_str() {
            Some(url) => fetch(url).await?,
            None => Value::Null,
        };
        let signer = ServiceAccountKey::parse(&store.require(ports, layout::SERVICE_ACCOUNT_KEY).await?)?;
        if !oidc::has_keys_of(&served, &signer)? {
            return Err(format!(
                "{issuer} does not serve the new key yet, so AWS would refuse its tokens. Upload what \
                 `agent cluster oidc --out DIR` writes now, and run this again"
            )
            .into());
        }
        Ok(())
    }

    fn require_tokens_refreshed(&self, since: &str) -> Result<(), Refusal> {
        let now = self.operator.ports.host.now();
        let refreshed = status::parse_timestamp(since).unwrap_or(now) + LIFE_OF_TOKENS;
        if now < refreshed && !self.consent.stale_tokens {
            return Err(format!(
                "the new key signs now, and pods may hold the old one's tokens until {}. Run this again then. \
                 After a leak, add --allow stale-tokens and restart every pod",
                timestamp(refreshed)
            )
            .into());
        }
        Ok(())
    }

    async fn wait_for_secrets(&self) -> Result<(), Refusal> {
        let servers = self.operator.api_servers().await?;
        for _ in 0..LOOKS_AT_SECRETS {
            if self.operator.ask(&servers, Task::EncryptSecrets).await? {
                return Ok(());
            }
        }
        Err(String::from(
            "some Secrets are still under the old key; `agent cluster status` says why. Then run this again",
        )
        .into())
    }

    /// Leaves the store as the step wants it, however often it is run.
    async fn advance_keys(&self, rotation: &Rotation) -> Result<(), Refusal> {
        let Operator { ports, store, .. } = self.operator;
        let now = ports.host.now();
        for key in &self.keys() {
            match self.kind {
                KeyKind::Ca | KeyKind::EtcdCa => {
                    // Programs pick a CA by its name, so each has its own.
                    let name = format!(
                        "{}-{:.8}",
                        key.trim_end_matches(".pem").rsplit('/').next().unwrap_or("ca"),
                        rotation.id
                    );
                    let new = Authority::generate(&name, now)?.pem();
                    let ca = self
                        .advance(rotation, key, new, Authority::parse, Authority::pem)
                        .await?;
                    if key == layout::CLUSTER_AUTHORITY {
                        store.put(ports, layout::CA, ca.certificates.as_bytes()).await?;
                    }
                }
                KeyKind::ServiceAccount => {
                    let new = ServiceAccountKey::generate()?.pem();
                    self.advance(rotation, key, new, ServiceAccountKey::parse, ServiceAccountKey::pem)
                        .await?;
                }
                KeyKind::Encryption => {
                    let new = EncryptionKeys::new(ports.host.random().await?).stored();
                    self.advance(rotation, key, new, EncryptionKeys::parse, EncryptionKeys::stored)
                        .await?;
                }
            }
        }
        // Before any backup can need the new key.
        copy::refresh(ports, store).await
    }

    /// `new` becomes the next key, unless one waits already.
    async fn advance<Key: Rotatable>(
        &self,
        rotation: &Rotation,
        key: &str,
        new: Secret,
        parse: fn(&[u8]) -> Result<Key, String>,
        write: fn(&Key) -> Secret,
    ) -> Result<Key, Refusal> {
        let Operator { ports, store, .. } = self.operator;
        let place = &waiting_place(rotation, key);
        if rotation.step == RotationStep::Trust {
            store
                .put_if(ports, place, new.expose().as_bytes(), Condition::Absent)
                .await?;
        }
        let next = parse(&store.require(ports, place).await?)?;
        let missing = || format!("{} does not exist", store.address(key));
        let stored = store.object(ports, key).await?.ok_or_else(missing)?;
        let advanced = parse(&stored.bytes)?.after(rotation.step, &next, ports.host.now())?;
        if !store
            .put_if(
                ports,
                key,
                write(&advanced).expose().as_bytes(),
                Condition::Unchanged(&stored.version),
            )
            .await?
        {
            return Err(raced(store.address(key)));
        }
        Ok(advanced)
    }
}
