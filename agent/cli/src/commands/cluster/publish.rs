//! `agent cluster publish` and `rollback`.

use super::laptop::Laptop;
use super::{for_a_person, history, origin, rollout};
use crate::Options;
use crate::commands::{check, manifests};
use crate::output::{self, Exit};
use crate::streams::println;
use agent_clients::store::Store;
use agent_core::admin::publish::{self, Consent};
use agent_core::admin::{self, addons, gates, secrets};
use agent_core::operations::rollout::{Options as RolloutOptions, Summary};
use agent_core::report::fleet::Region;
use agent_core::report::view::{BAD, GOOD};
use agent_frontends::native::{self, ClusterConfig};
use agent_model::store_layout::CLUSTER_CONFIG;
use agent_model::text;
use agent_model::values::SecretName;
use agent_ports::Ports;
use anyhow::{Result, anyhow, bail};
use serde_json::{Value, json};
use std::path::Path;

#[derive(clap::Args)]
pub struct Flags {
    /// Upload nothing
    #[arg(long)]
    dry_run: bool,
    /// Change this key though that may harm the cluster, such as cluster.service_cidr; may be repeated
    #[arg(long, value_name = "KEY")]
    allow: Vec<String>,
    /// Then bring it to the running nodes, as `agent cluster rollout --yes` does
    #[arg(long, conflicts_with = "dry_run")]
    rollout: bool,
    /// With --rollout: replace the instances
    #[arg(long, requires = "rollout")]
    replace: bool,
}

/// The store, and where the cluster's instances are.
type Place<'a> = (&'a Store, Option<Region<'a>>);

/// What is to be published.
struct Candidate {
    config: ClusterConfig,
    text: String,
    objects: Vec<Value>,
    /// Those that are to get another value.
    secrets: Vec<(SecretName, Vec<u8>)>,
}

/// A candidate that has passed every check against the store.
struct Examined {
    candidate: Candidate,
    config: publish::Change,
    addons: Option<addons::Change>,
}

pub async fn publish(options: &Options, ports: &Ports, place: Place<'_>, file: &Path, flags: Flags) -> Result<Exit> {
    let (store, _) = place;
    let (config, text) = check::valid(file)?;
    let objects = manifests::read(&config, file).map_err(|problem| anyhow!("{problem}"))?;
    let consent = Consent {
        allowed: flags.allow.clone(),
        origin: origin::recall(ports, store, file).await,
    };
    let examined = Candidate {
        config,
        text,
        objects,
        secrets: Vec::new(),
    }
    .examine(ports, store, &consent)
    .await?;
    examined.show(options);
    let mut version = None;
    if examined.is_needed() && !flags.dry_run {
        version = examined.upload(ports, store, "publish").await?;
    }
    if version.is_some() || !examined.is_needed() {
        origin::remember(
            ports,
            store,
            file,
            &examined.candidate.text,
            &examined.candidate.objects,
        )
        .await;
    }
    examined.conclude(options, ports, place, &flags, version).await
}

pub async fn rollback(
    options: &Options,
    ports: &Ports,
    place: Place<'_>,
    version: Option<u32>,
    flags: Flags,
    yes: bool,
) -> Result<Exit> {
    let (store, _) = place;
    let number = match version {
        Some(number) => number,
        None => admin::history::previous(ports, store).await.map_err(for_a_person)?,
    };
    let consent = Consent {
        allowed: flags.allow.clone(),
        origin: None,
    };
    let examined = Candidate::of_version(ports, store, number)
        .await?
        .examine(ports, store, &consent)
        .await?;
    examined.show(options);
    let mut version = None;
    if examined.is_needed() && !flags.dry_run {
        output::confirm(
            yes,
            &format!("this publishes version {number} again, with its add-ons and secrets"),
        )?;
        version = examined.upload(ports, store, &format!("rollback {number}")).await?;
    }
    examined.conclude(options, ports, place, &flags, version).await
}

impl Candidate {
    async fn of_version(ports: &Ports, store: &Store, number: u32) -> Result<Self> {
        let version = admin::history::read(ports, store, number).await.map_err(for_a_person)?;
        let checked = native::load_on_node(&format!("version {number}"), version.config.as_bytes());
        let objects = match &version.addons {
            Some(selection) => agent_clients::addons::objects(ports, store, selection)
                .await
                .map_err(for_a_person)?,
            None => Vec::new(),
        };
        let config = checked.map_err(|problems| anyhow!(text::list(problems)))?.config;
        if objects.is_empty() && !config.addons.manifests.is_empty() {
            bail!("version {number} lists add-ons that were never uploaded; go back to another");
        }
        Ok(Self {
            config,
            objects,
            secrets: version.other_secrets(ports, store).await.map_err(for_a_person)?,
            text: version.config,
        })
    }

    async fn examine(self, ports: &Ports, store: &Store, consent: &Consent) -> Result<Examined> {
        let config = publish::examine(ports, store, &self.config, self.text.as_bytes(), consent);
        let config = config.await.map_err(for_a_person)?;
        let addons = addons::examine(ports, store, &self.config, &self.objects)
            .await
            .map_err(for_a_person)?;
        if let Some(addons) = &addons {
            consent
                .require_no_undoing(&addons.before, &addons.after)
                .map_err(for_a_person)?;
        }
        let mut unset = secrets::unset(ports, store, &self.config).await.map_err(for_a_person)?;
        unset.retain(|name| self.secrets.iter().all(|(coming, _)| coming != *name));
        if !unset.is_empty() {
            bail!(
                "nothing was uploaded, since new nodes would wait for secrets; first run `agent cluster secret set` for {}",
                text::list(unset)
            );
        }
        Ok(Examined {
            candidate: self,
            config,
            addons,
        })
    }
}

impl Examined {
    /// An older store says nothing of add-ons, and that alone is no reason to publish.
    fn is_needed(&self) -> bool {
        let changes_addons = |addons: &addons::Change| addons.replaces_others() || addons.before != addons.after;
        self.config.is_needed || !self.candidate.secrets.is_empty() || self.addons.as_ref().is_some_and(changes_addons)
    }

    fn difference(&self) -> Vec<String> {
        let of_addons = self.addons.iter().flat_map(addons::Change::difference);
        self.config.difference.iter().cloned().chain(of_addons).collect()
    }

    fn changed_secrets(&self) -> Vec<String> {
        let stored = self
            .candidate
            .secrets
            .iter()
            .map(|(name, _)| format!("the secret {name}"));
        self.config.changed_secrets.iter().cloned().chain(stored).collect()
    }

    fn show(&self, options: &Options) {
        if options.json {
            return;
        }
        for line in self.difference() {
            let style = match line.chars().next() {
                Some('+') => GOOD,
                Some('-') => BAD,
                _ => Default::default(),
            };
            println!("{style}{line}{style:#}");
        }
        for key in self.changed_secrets() {
            println!("{} has changed; its value is not shown", text::printable(&key));
        }
    }

    /// Secrets go first, so that a node which finds the config finds them. Gives the new version's number.
    async fn upload(&self, ports: &Ports, store: &Store, command: &str) -> Result<Option<u32>> {
        let Candidate {
            config, text, secrets, ..
        } = &self.candidate;
        let store = &admin::encrypted(store, config);
        history::record_what_is_there(ports, store).await?;
        if !secrets.is_empty() {
            let groups = Vec::from_iter(config.groups.keys());
            gates::close(ports, store, (config, &text::sha256_hex(text)), &groups)
                .await
                .map_err(for_a_person)?;
        }
        for (name, value) in secrets {
            store
                .put(ports, &agent_clients::secrets::key(name), value)
                .await
                .map_err(for_a_person)?;
        }
        if self.config.is_needed {
            self.config
                .upload(ports, store, config, text.as_bytes())
                .await
                .map_err(for_a_person)?;
        }
        if let Some(addons) = &self.addons {
            addons.upload(ports, store).await.map_err(for_a_person)?;
        }
        history::record(ports, store, command).await
    }

    /// `version` is the new one, if anything was uploaded.
    async fn conclude(
        &self,
        options: &Options,
        ports: &Ports,
        (store, region): Place<'_>,
        flags: &Flags,
        version: Option<u32>,
    ) -> Result<Exit> {
        if !options.json {
            self.tell(store, flags, version);
        }
        let mut summary: Option<Summary> = None;
        if flags.rollout {
            let wanted = RolloutOptions {
                replace: flags.replace,
                ..RolloutOptions::default()
            };
            summary = Some(rollout::carry_out(&Laptop::at(ports, store, region).await?, &wanted).await?);
        }
        if options.json {
            output::json(&json!({
                "uploaded": version.is_some(),
                "differs": self.is_needed(),
                "difference": self.difference(),
                "changed_secrets": self.changed_secrets(),
                "sha256": text::sha256_hex(&self.candidate.text),
                "version": version,
                "rollout": summary,
            }))?;
        }
        Ok(Exit::unless(
            summary.is_some_and(|summary| !summary.left_out.is_empty()),
        ))
    }

    fn tell(&self, store: &Store, flags: &Flags, version: Option<u32>) {
        let address = text::printable(&store.address(CLUSTER_CONFIG));
        let sha256 = text::sha256_hex(&self.candidate.text);
        if let Some(version) = version {
            println!("Uploaded {address}, with sha256 {sha256}. This is version {version}.");
            if !flags.rollout && (self.config.is_needed || !self.candidate.secrets.is_empty()) {
                println!("Run `agent cluster rollout` to bring it to the nodes, and to those that start from now on.");
            }
            if self.addons.as_ref().is_some_and(|addons| addons.before != addons.after) {
                println!("The control plane applies the add-ons within a minute.");
            }
        } else if self.is_needed() {
            println!("Nothing was uploaded.");
        } else {
            println!("{address} is the same already");
        }
    }
}
