//! `agent check`.

use crate::Options;
use crate::output::{self, Exit};
use crate::streams::println;
use agent_frontends::native::{self, Checked, ClusterConfig, ROUTE_QUOTA};
use agent_model::problem::Problem;
use agent_model::text::{list, printable};
use serde_json::json;
use std::path::Path;

/// A config that another command is to use, and its text. Its problems go to standard error.
pub fn valid(file: &Path) -> anyhow::Result<(ClusterConfig, String)> {
    let bytes = output::read(file)?;
    let config = load_with(native::load, file, &bytes)?;
    Ok((config, agent_model::text::decode(&bytes).unwrap_or_default()))
}

/// The same for a config that nodes may be running already. What they tolerate is only a warning.
pub fn bootable(file: &Path) -> anyhow::Result<ClusterConfig> {
    bootable_from(file, &output::read(file)?)
}

pub fn bootable_from(file: &Path, bytes: &[u8]) -> anyhow::Result<ClusterConfig> {
    load_with(native::load_on_node, file, bytes)
}

type Load = fn(&str, &[u8]) -> Result<Checked, Vec<Problem>>;

fn load_with(load: Load, file: &Path, bytes: &[u8]) -> anyhow::Result<ClusterConfig> {
    let checked = load(&file.display().to_string(), bytes).map_err(|errors| {
        output::problems(&errors, &[]);
        anyhow::anyhow!("{} is not valid", file.display())
    })?;
    output::problems(&[], &[checked.tolerated, checked.warnings].concat());
    Ok(checked.config)
}

pub fn run(options: &Options, file: &Path, strict: bool) -> anyhow::Result<Exit> {
    let name = file.display().to_string();
    let (config, errors, warnings) = match native::load(&name, &output::read(file)?) {
        Ok(checked) => match super::manifests::read(&checked.config, file) {
            Ok(_) => (Some(checked.config), Vec::new(), checked.warnings),
            Err(problem) => (None, vec![problem], checked.warnings),
        },
        Err(errors) => (None, errors, Vec::new()),
    };
    let failed = config.is_none() || (strict && !warnings.is_empty());
    if options.json {
        output::json(&json!({ "ok": !failed, "errors": errors, "warnings": warnings }))?;
        return Ok(Exit::unless(failed));
    }
    output::problems(&errors, &warnings);
    if let Some(config) = config.filter(|_| !failed) {
        let cluster = &config.cluster.name;
        let groups = list(config.groups.keys());
        let members = list(config.members());
        println!(
            "{} is valid: cluster {cluster}; groups {groups}; etcd members {members}",
            printable(&name)
        );
        if config.routes_pods() {
            println!("Each node takes a VPC route, and AWS's default quota is {ROUTE_QUOTA} routes in a table.");
        }
    }
    Ok(Exit::unless(failed))
}
