//! `agent check`.

use crate::Options;
use crate::output::{self, Exit};
use agent_core::config;
use agent_core::text::{list, printable};
use anstream::println;
use serde_json::json;
use std::path::Path;

pub fn run(options: &Options, file: &Path, strict: bool) -> anyhow::Result<Exit> {
    let name = file.display().to_string();
    let (config, errors, warnings) = match config::load(&name, &output::read(file)?) {
        Ok(checked) => (Some(checked.config), Vec::new(), checked.warnings),
        Err(errors) => (None, errors, Vec::new()),
    };
    let failed = config.is_none() || (strict && !warnings.is_empty());
    if options.json {
        output::json(&json!({ "ok": !failed, "errors": errors, "warnings": warnings }))?;
        return Ok(Exit::unless(failed));
    }
    output::problems(&errors, &warnings);
    if let Some(config) = config.filter(|_| !failed) {
        let (cluster, groups, members) = (&config.cluster.name, list(config.groups.keys()), list(config.members()));
        println!("{} is valid: cluster {cluster}; groups {groups}; etcd members {members}", printable(&name));
    }
    Ok(Exit::unless(failed))
}
