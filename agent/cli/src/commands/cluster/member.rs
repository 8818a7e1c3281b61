//! `agent cluster member`.

use super::for_a_person;
use super::laptop::Laptop;
use crate::Options;
use crate::commands::member::list;
use crate::output::{self, Exit};
use agent_core::operations::members::{self, Change};
use agent_ports::names::Label;
use anyhow::Result;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show every member of every etcd cluster, and whether it answers for a quorum
    List,
    /// Have a member whose disk is lost join anew
    Replace {
        member: Label,
        /// Make the volume, keep the old one, and replace the instance that holds that [default: use the one that has its tags]
        #[arg(long)]
        new_volume: bool,
    },
    /// Add a member, on the new volumes that have its tags
    Add { member: Label },
    /// Take a member out. Its volumes are left as they are
    Remove {
        member: Label,
        /// Do not ask
        #[arg(long)]
        yes: bool,
    },
}

pub async fn run(options: &Options, laptop: &Laptop<'_>, command: Command) -> Result<Exit> {
    let (member, change) = match command {
        Command::List => return list(options, &members::list(laptop.operator()).await.map_err(for_a_person)?),
        Command::Replace {
            member,
            new_volume: true,
        } => (member, Change::ReplaceOnNewVolumes),
        Command::Replace { member, .. } => (member, Change::Replace),
        Command::Add { member } => (member, Change::Add),
        Command::Remove { member, yes } => {
            output::confirm(yes, &format!("{member} can come back only on new volumes"))?;
            (member, Change::Remove)
        }
    };
    output::done(
        options,
        &members::change(laptop.operator(), &member, change)
            .await
            .map_err(for_a_person)?,
    )
}
