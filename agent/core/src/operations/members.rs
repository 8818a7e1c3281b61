//! `agent cluster member` and `agent cluster backup`. A member does the work, as it would for `agent member`.

use super::Operator;
use super::session::Session;
use super::volumes::Volumes;
use crate::admin::member::{MemberState, Row};
use crate::admin::{Done, Refusal, copy, stored_config};
use agent_clients::etcd::Roster;
use agent_clients::tasks::Task;
use agent_model::text;
use agent_ports::names::Label;

pub enum Change {
    Add,
    Remove,
    /// On the volume that has its tags.
    Replace,
    ReplaceOnNewVolumes,
}

pub async fn list(operator: Operator<'_>) -> Result<Vec<Row>, Refusal> {
    operator.ask(&operator.members().await?, Task::ListMembers).await
}

/// Gives the snapshots' keys.
pub async fn back_up(operator: Operator<'_>, scratch: &str) -> Result<Vec<String>, Refusal> {
    let Operator { ports, store, .. } = operator;
    let keys: Vec<String> = operator.ask(&operator.members().await?, Task::TakeBackup).await?;
    if let Some(second) = store.copy(&stored_config(ports, store).await?.backups) {
        copy::refresh(ports, store).await?;
        for key in &keys {
            agent_phases::etcd::backups::copy(ports, store, &second, key, scratch).await?;
        }
    }
    Ok(keys)
}

/// Under the lease, so that no rollout takes another member down meanwhile.
pub async fn change(operator: Operator<'_>, member: &Label, change: Change) -> Done {
    let mut session = Session::begin(operator, "member").await?;
    let work = async {
        let task = match change {
            Change::Add => Task::AddMember(member.clone()),
            Change::Remove => Task::RemoveMember(member.clone()),
            Change::Replace => Task::ReplaceMember(member.clone()),
            Change::ReplaceOnNewVolumes => return replace_on_new_volumes(operator, member).await,
        };
        operator.ask(&operator.members().await?, task).await
    };
    let outcome = session.during(work).await;
    session.end(outcome).await
}

/// In each etcd cluster in which the member does not answer, and all others do.
async fn replace_on_new_volumes(operator: Operator<'_>, member: &Label) -> Done {
    let Operator { ports, store, .. } = operator;
    let config = stored_config(ports, store).await?;
    let rows = list(operator).await?;
    let (own, others): (Vec<&Row>, Vec<&Row>) = rows.iter().partition(|row| row.member == **member);
    if let Some(row) = others.iter().find(|row| !row.is_healthy()) {
        let Row {
            member,
            etcd_cluster,
            state,
            ..
        } = row;
        return Err(format!("{member} of etcd cluster {etcd_cluster} is {state} too; bring it back first").into());
    } else if own.is_empty() {
        return Err(format!("there is no member {member}").into());
    } else if own.iter().all(|row| row.is_healthy()) {
        return Err(format!("{member} is healthy, and needs no new volume").into());
    }
    let helpers = Vec::from_iter(others.iter().filter_map(|row| row.holder.as_ref()?.parse().ok()));
    if helpers.is_empty() {
        return Err(
            format!("{member} is the only member, so there is none to copy from; run `agent cluster restore`").into(),
        );
    }
    let volumes = Volumes::read(operator, &config).await?;
    let mut done = Vec::new();
    let mut old_volumes = Vec::new();
    for name in config.etcd.keys() {
        let is_unreachable = own
            .iter()
            .any(|row| row.etcd_cluster == **name && row.state == MemberState::Unreachable);
        let Some(stored) = Roster::read(ports, store, name).await?.filter(|_| is_unreachable) else {
            continue;
        };
        let mut planned = volumes
            .plan_move(name, member, Some(&stored.roster), &stored.roster.token)
            .await?;
        let new = volumes.make(&mut planned).await?;
        volumes.move_tag(name, member, planned.from.as_ref(), &new).await?;
        done.push(format!(
            "made {new} for etcd cluster {name}, and kept {}",
            text::list(&planned.from)
        ));
        old_volumes.extend(stored.roster.members.get(member).map(|entry| entry.volume.clone()));
    }
    // Before the roster changes: a command that is run again finds the old volumes by it.
    volumes.terminate_holders(&old_volumes, &mut Default::default()).await?;
    done.extend(
        operator
            .ask::<Vec<String>>(&helpers, Task::ReplaceMember(member.clone()))
            .await?,
    );
    Ok(done)
}
