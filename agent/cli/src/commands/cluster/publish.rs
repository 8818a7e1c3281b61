//! `agent cluster publish`.

use super::{for_a_person, origin};
use crate::Options;
use crate::commands::check;
use crate::output::{self, Exit};
use crate::streams::println;
use agent_clients::store::Store;
use agent_core::admin::publish;
use agent_core::report::view::{BAD, GOOD};
use agent_model::store_layout::CLUSTER_CONFIG;
use agent_model::text;
use agent_ports::Ports;
use anyhow::Result;
use serde_json::json;
use std::path::Path;

pub async fn run(
    options: &Options,
    ports: &Ports,
    store: &Store,
    file: &Path,
    dry_run: bool,
    allowed: Vec<String>,
) -> Result<Exit> {
    let (config, text) = check::valid(file)?;
    let consent = publish::Consent {
        allowed,
        origin: origin::recall(ports, store, file).await,
    };
    let change = publish::examine(ports, store, &config, text.as_bytes(), &consent)
        .await
        .map_err(for_a_person)?;
    if !options.json {
        print_difference(&change.difference);
        for key in &change.changed_secrets {
            println!("{} has changed; its value is not shown", text::printable(key));
        }
    }
    let uploads = change.is_needed && !dry_run;
    if uploads {
        change
            .upload(ports, store, &config, text.as_bytes())
            .await
            .map_err(for_a_person)?;
    }
    if uploads || !change.is_needed {
        origin::remember(ports, store, file, &text).await;
    }
    let address = text::printable(&store.address(CLUSTER_CONFIG));
    let sha256 = text::sha256_hex(&text);
    if options.json {
        output::json(&json!({
            "uploaded": uploads,
            "differs": change.is_needed,
            "difference": change.difference,
            "changed_secrets": change.changed_secrets,
            "sha256": sha256,
        }))?;
    } else if !change.is_needed {
        println!("{address} is the same already");
    } else if dry_run {
        println!("Nothing was uploaded.");
    } else {
        println!("Uploaded {address}, with sha256 {sha256}.");
        println!("New nodes take it; running ones show it as pending in `agent status`.");
    }
    Ok(Exit::Success)
}

fn print_difference(lines: &[String]) {
    for line in lines {
        let style = match line.chars().next() {
            Some('+') => GOOD,
            Some('-') => BAD,
            _ => Default::default(),
        };
        println!("{style}{line}{style:#}");
    }
}
