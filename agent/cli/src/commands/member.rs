//! `agent member`.

use crate::output::{self, Exit};
use crate::streams::println;
use crate::{Options, wiring};
use agent_core::admin::member::{Membership, Row};
use agent_core::report::view::QUIET;
use agent_model::text::printable;
use agent_ports::names::Label;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show every member of every etcd cluster, and whether it answers for a quorum
    List,
    /// Have a member whose disk is lost join anew, on the new volume that has its tags
    Replace { member: Label },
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

pub async fn run(options: &Options, command: Command) -> anyhow::Result<Exit> {
    wiring::require_root("member")?;
    if let Command::Remove { member, yes } = &command {
        output::confirm(*yes, &format!("{member} can come back only on new volumes"))?;
    }
    let ports = &wiring::ports()?.0;
    let membership = Membership::read(ports, &options.config).await?;
    let done = match command {
        Command::List => return list(options, &membership.rows()),
        Command::Replace { member } => membership.replace(ports, &member).await?,
        Command::Add { member } => membership.add(ports, &member).await?,
        Command::Remove { member, .. } => membership.remove(ports, &member).await?,
    };
    output::done(options, &done)
}

pub fn list(options: &Options, rows: &[Row]) -> anyhow::Result<Exit> {
    if options.json {
        output::json(&serde_json::json!({ "members": rows }))?;
    } else {
        println!("{QUIET}ETCD     MEMBER   STATE        ID               VOLUME                 HOLDER{QUIET:#}");
        for Row {
            etcd_cluster,
            member,
            state,
            id,
            volume,
            holder,
            ..
        } in rows
        {
            let [id, holder] = [id, holder].map(|cell| printable(cell.as_deref().unwrap_or("-")));
            println!("{etcd_cluster:<8} {member:<8} {state:<12} {id:<16} {volume:<22} {holder}");
        }
        for (row, error) in rows.iter().filter_map(|row| Some((row, row.error.as_ref()?))) {
            println!("{} of {}: {}", row.member, row.etcd_cluster, printable(error));
        }
    }
    Ok(Exit::unless(rows.iter().any(|row| !row.is_healthy())))
}
