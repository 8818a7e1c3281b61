//! kOps' keysets, and the certificates that a node gets from them or from kops-controller.

use super::gather::{self, Objects};
use super::{Done, Draft, Inputs, Source};
use crate::fields::Fields;
use agent_model::json::items;
use agent_model::pki::{self, Authority, Holder, Subject, Usage, Wanted};
use agent_model::plan::{Controller, Credentials, Enrolment};
use agent_model::yaml;
use agent_ports::{Content, Secret};
use base64::prelude::*;
use serde_json::Value;
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;
use std::time::Duration;

pub const CLUSTER_CA: &str = "kubernetes-ca";

pub struct Keys {
    /// What is trusted for each CA, which during a rotation is more than one certificate.
    trusted: BTreeMap<String, String>,
    pub ids: BTreeMap<String, String>,
    controller: Option<Controller>,
    authorities: BTreeMap<String, Authority>,
    signed_here: Vec<Wanted>,
    asked_for: BTreeMap<String, (String, Holder)>,
}

fn keyset(objects: &Objects, name: &str) -> Result<Option<Value>, String> {
    let parsed = objects
        .get(&gather::keyset(name))
        .map(|keyset| yaml::object(name, keyset.expose()));
    parsed
        .transpose()
        .map_err(|_| format!("the keyset {name} is not valid YAML"))
}

/// A keyset's keys, without those that are distrusted.
pub fn trusted_items(keyset: &Value) -> impl Iterator<Item = &Value> {
    items(&keyset["spec"]["keys"]).filter(|item| item["distrustTimestamp"].is_null())
}

pub fn pem(item: &Value, field: &str) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(item[field].as_str()?).ok()?).ok()
}

/// A keyset's certificates that are not distrusted, by id. None offline, where no keyset is read.
pub fn trusted_certificates(objects: &Objects, name: &str) -> Result<BTreeMap<String, String>, String> {
    let keyset = keyset(objects, name)?.unwrap_or_default();
    Ok(trusted_items(&keyset)
        .filter_map(|item| Some((super::flags::word(&item["id"]), pem(item, "publicMaterial")?)))
        .collect())
}

impl Keys {
    pub fn read(config: &mut Fields, inputs: &Inputs) -> Self {
        let mut trusted: BTreeMap<String, String> = config.take_as("CAs");
        let controller = match &inputs.boot.source {
            Source::Controller(controller) => Some(controller.clone()),
            Source::Store(_) => None,
        };
        if let Some(controller) = &controller {
            trusted.insert(CLUSTER_CA.into(), controller.ca.clone());
        }
        Self {
            trusted,
            ids: config.take_as("KeypairIDs"),
            controller,
            authorities: BTreeMap::new(),
            signed_here: Vec::new(),
            asked_for: BTreeMap::new(),
        }
    }

    pub fn trusted(&self, name: &str) -> Result<String, String> {
        self.trusted.get(name).cloned().ok_or(format!("CAs has no {name}"))
    }

    fn id(&self, name: &str) -> Result<&String, String> {
        self.ids
            .get(name)
            .ok_or(format!("KeypairIDs has no {name}; run `kops update cluster --yes`"))
    }

    /// The certificate and key that the config names. `None` offline, where no keyset is read.
    pub fn pair(&self, objects: &Objects, name: &str) -> Result<Option<(String, Secret)>, String> {
        let id = self.id(name)?;
        let Some(keyset) = keyset(objects, name)? else {
            return Ok(None);
        };
        let item = items(&keyset["spec"]["keys"]).find(|item| super::flags::word(&item["id"]) == *id);
        let item = item.ok_or(format!("the keyset {name} has no key {id}"))?;
        let key =
            pem(item, "privateMaterial").ok_or(format!("the keyset {name} lacks the private half of key {id}"))?;
        Ok(Some((
            pem(item, "publicMaterial").unwrap_or_default(),
            Secret::new(key),
        )))
    }

    fn authority(&mut self, objects: &Objects, name: &str) -> Result<Option<Authority>, String> {
        if !self.authorities.contains_key(name) {
            let Some((certificate, key)) = self.pair(objects, name)? else {
                return Ok(None);
            };
            let authority = Authority::parse(format!("{certificate}\n{}", key.expose()).as_bytes());
            self.authorities.insert(
                name.into(),
                authority.map_err(|why| format!("the keyset {name}: {why}"))?,
            );
        }
        Ok(self.authorities.get(name).cloned())
    }

    pub fn credentials(self, kubelet: &str) -> Result<Credentials, String> {
        let signers = self
            .asked_for
            .values()
            .map(|(signer, _)| Ok((signer.clone(), self.id(signer)?.clone())));
        let signers = signers.collect::<Result<_, String>>()?;
        let holders = self
            .asked_for
            .into_iter()
            .map(|(name, (_, holder))| (name, holder))
            .collect();
        let enrolment = self.controller.map(|controller| Enrolment {
            controller,
            signers,
            holders,
        });
        Ok(Credentials {
            signed_here: self.signed_here,
            enrolment,
            kubelet: kubelet.into(),
        })
    }
}

pub fn client(name: &str, group: Option<&'static str>) -> Subject {
    Subject::new(name, group, Usage::Client)
}

/// The names are put as a certificate gives them back, so that it is seen to be the one that is wanted.
pub fn server(name: &str, hosts: impl IntoIterator<Item = String>) -> Subject {
    let usual = |host: String| {
        host.trim()
            .parse::<std::net::IpAddr>()
            .map_or(host.trim().into(), |address| address.to_string())
    };
    Subject::new(
        name,
        None,
        Usage::Server(hosts.into_iter().map(usual).filter(|host| !host.is_empty()).collect()),
    )
}

impl Draft<'_> {
    /// `name` is kops-controller's for it, on a node that has no CA keys.
    pub(super) fn certificate(&mut self, name: &str, signer: &str, subject: Subject, holder: Holder) -> Done {
        if self.keys.controller.is_some() {
            self.keys.asked_for.insert(name.into(), (signer.into(), holder));
        } else if let Some(authority) = self.keys.authority(self.inputs.objects, signer)? {
            // 455 days and up to 30 more, as with nodeup, so that no two API servers restart for a renewal at once.
            let digest = Sha256::digest(&self.node_name);
            let hours = 455 * 24 + u64::from(u16::from_be_bytes([digest[0], digest[1]])) % (30 * 24);
            let subject = Subject {
                lifetime: Duration::from_secs(hours * 3600),
                ..subject
            };
            self.keys.signed_here.push(Wanted {
                authority,
                subject,
                holder,
            });
        }
        Ok(())
    }

    pub(super) fn kubeconfig(&mut self, name: &str, subject: Subject, path: &str, owner: Option<u32>) -> Done {
        let ca = pki::parse_ca(self.keys.trusted(CLUSTER_CA)?.as_bytes())
            .map_err(|why| format!("CAs.{CLUSTER_CA}: {why}"))?;
        let holder = Holder::Kubeconfig {
            path: path.into(),
            cluster: "local".into(),
            user: name.into(),
            server: self.api_url(),
            ca,
            owner,
        };
        self.certificate(name, CLUSTER_CA, subject, holder)
    }

    /// Writes a keyset's key at `<stem>.key`, and with `has_certificate` its certificate beside it.
    pub(super) fn copy_key(&mut self, keyset: &str, stem: &str, has_certificate: bool, owner: Option<u32>) -> Done {
        if let Some((certificate, key)) = self.keys.pair(self.inputs.objects, keyset)? {
            self.file(format!("{stem}.key"), Content::private(key.expose()).owned_by(owner));
            if has_certificate {
                self.file(format!("{stem}.crt"), Content::private(certificate).owned_by(owner));
            }
        }
        Ok(())
    }
}
