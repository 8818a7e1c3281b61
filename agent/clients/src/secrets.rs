//! The secrets in the store, one object each.

use crate::store::Store;
use agent_model::finding::{Code, Finding};
use agent_model::secrets::{LARGEST, Secrets};
use agent_model::store_layout::SECRETS;
use agent_model::values::SecretName;
use agent_ports::Ports;

pub fn key(name: &SecretName) -> String {
    format!("{SECRETS}{name}")
}

/// Those of the names that are set.
pub async fn present(ports: &Ports, store: &Store, names: &[&SecretName]) -> Result<Secrets, Finding> {
    let mut secrets = Secrets::default();
    for &name in names {
        match store.get(ports, &key(name)).await? {
            Some(value) if value.len() > LARGEST => {
                let summary = format!("the secret {name} is larger than the limit of {} KiB", LARGEST >> 10);
                return Err(Finding::new(Code::ConfigInvalid, summary));
            }
            Some(value) => secrets.insert(name.clone(), &value),
            None => {}
        }
    }
    Ok(secrets)
}

pub async fn require(ports: &Ports, store: &Store, names: &[&SecretName]) -> Result<Secrets, Finding> {
    let secrets = present(ports, store, names).await?;
    match names.iter().find(|name| secrets.get(name).is_none()) {
        Some(name) => {
            let summary = format!("the config uses the secret {name}, which is not set");
            Err(Finding::new(Code::StoreObjectMissing, summary)
                .fixed_by(format!("Run `agent cluster secret set {name}`.")))
        }
        None => Ok(secrets),
    }
}
