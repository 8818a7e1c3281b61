//! `agent iam-policy`.

use crate::output::{self, Exit};
use agent_frontends::native::people::{self, Person};
use agent_frontends::native::policy;
use agent_model::store_layout::StoreUrl;
use agent_model::text;
use agent_ports::names::{GroupName, Label};
use anyhow::Context;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Arguments {
    /// The cluster.toml, or - for standard input
    file: PathBuf,
    /// The cluster's store, such as s3://example-state/prod
    #[arg(long, value_name = "URL", env = "BOOTSTRAP_AGENT_STORE")]
    store: StoreUrl,
    /// The group whose instances get the role
    #[arg(
        long,
        value_name = "NAME",
        required_unless_present = "person",
        conflicts_with = "person"
    )]
    group: Option<GroupName>,
    /// For a person or a program: operator, ci, reader, or login:KUBERNETES-GROUP
    #[arg(long = "for", value_name = "WHOM", value_parser = person)]
    person: Option<Person>,
    /// Needed only in China or GovCloud
    #[arg(long, default_value = "us-east-1")]
    region: Label,
}

fn person(text: &str) -> Result<Person, String> {
    match (text, text.strip_prefix("login:")) {
        ("operator", _) => Ok(Person::Operator),
        ("ci", _) => Ok(Person::Ci),
        ("reader", _) => Ok(Person::Reader),
        (_, Some(group)) => super::cluster::subject_name(group).map(Person::Login),
        (_, None) => {
            Err("give operator, ci, reader, or a group to log in as, such as login:kubeadm:cluster-admins".into())
        }
    }
}

pub fn run(asked: &Arguments) -> anyhow::Result<Exit> {
    let Arguments { store, region, .. } = asked;
    let config = super::check::bootable(&asked.file)?;
    let policy = match &asked.person {
        Some(person) => people::policy(&config, person, store, region),
        None => {
            let name = asked.group.as_ref().context("give --group or --for")?;
            let unknown = || {
                format!(
                    "there is no group `{name}`; there are {}",
                    text::list(config.groups.keys())
                )
            };
            policy::for_group(
                &config,
                config.groups.get_key_value(name).with_context(unknown)?,
                store,
                region,
            )
        }
    };
    output::json(&policy)?;
    Ok(Exit::Success)
}
