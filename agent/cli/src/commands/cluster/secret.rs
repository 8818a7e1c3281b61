//! `agent cluster secret`.

use super::{for_a_person, history};
use crate::Options;
use crate::output::{self, Exit};
use crate::streams::println;
use agent_clients::store::Store;
use agent_core::admin::secrets;
use agent_model::text;
use agent_model::values::SecretName;
use agent_ports::Ports;
use anyhow::Result;
use serde_json::json;
use std::path::PathBuf;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Keep a value in the store, in place of any that has this name
    Set {
        name: SecretName,
        /// The file that holds the value, or - for standard input. For a registry's login, write USER:PASSWORD
        #[arg(default_value = "-")]
        file: PathBuf,
    },
    /// List the names, and the groups that use each. No value is ever shown
    List,
    /// Delete one that the published config does not use, with its earlier values
    Remove { name: SecretName },
}

pub async fn run(options: &Options, ports: &Ports, store: &Store, command: Command) -> Result<Exit> {
    match command {
        Command::Set { name, file } => {
            let value = output::read(&file)?;
            history::record_what_is_there(ports, store).await?;
            let groups = secrets::set(ports, store, &name, &value).await.map_err(for_a_person)?;
            history::record(ports, store, &format!("secret set {name}")).await?;
            let mut done = vec![format!("set {name} in {}", store.url)];
            if !groups.is_empty() {
                done.push(format!(
                    "`agent cluster rollout` brings it to these groups: {}",
                    text::list(groups)
                ));
            }
            output::done(options, &done)
        }
        Command::List => {
            let listed = secrets::list(ports, store).await.map_err(for_a_person)?;
            if options.json {
                output::json(&json!({ "secrets": listed }))?;
                return Ok(Exit::Success);
            }
            for secret in listed {
                let state = if secret.is_set { "set" } else { "NOT SET" };
                println!("{:<24} {state:<8} groups: {}", secret.name, text::list(secret.groups));
            }
            Ok(Exit::Success)
        }
        Command::Remove { name } => {
            secrets::remove(ports, store, &name).await.map_err(for_a_person)?;
            history::refresh_copy(ports, store).await?;
            output::done(options, &[format!("removed {name} from {}", store.url)])
        }
    }
}
