//! `agent cluster oidc`.

use super::for_a_person;
use crate::Options;
use crate::output::{self, Exit};
use agent_clients::store::Store;
use agent_core::admin;
use agent_model::pki::{ServiceAccountKey, oidc};
use agent_model::store_layout::SERVICE_ACCOUNT_KEY;
use agent_ports::{Content, Ports};
use anyhow::{Context, Error, Result};

pub async fn run(options: &Options, ports: &Ports, store: &Store, out: &str) -> Result<Exit> {
    let config = admin::stored_config(ports, store).await.map_err(for_a_person)?;
    let issuer = config.public_issuer().context(
        "AWS must be able to reach the tokens' issuer; put a public https:// URL first in `service-account-issuer` \
         under [control_plane.api_server_flags], and publish that",
    )?;
    let key = store.require(ports, SERVICE_ACCOUNT_KEY).await.map_err(for_a_person)?;
    let key = ServiceAccountKey::parse(&key).map_err(Error::msg)?;
    let mut done = Vec::new();
    for (name, document) in oidc::documents(issuer, &key).map_err(Error::msg)? {
        let path = format!("{}/{name}", out.trim_end_matches('/'));
        ports
            .files
            .write(&path, &Content::public(format!("{document:#}\n")))
            .await?;
        done.push(format!(
            "wrote {path}; serve it at {}/{name}",
            issuer.trim_end_matches('/')
        ));
    }
    output::done(options, &done)
}
