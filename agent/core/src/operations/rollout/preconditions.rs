//! What has to hold before a rollout begins, and before it takes a member down.

use super::Forecast;
use super::targets::Survey;
use crate::admin::member::Row;
use crate::admin::{Refusal, publish, stored_config};
use crate::operations::{Operator, members, some_of};
use agent_clients::kube::DeprecatedApi;
use agent_clients::rollout::KeyGenerations;
use agent_clients::rollout::progress::{Goal, Progress, RestoreStage, Rollout, Target};
use agent_clients::tasks::Task;
use agent_clients::versions::Running;
use agent_frontends::native::ClusterConfig;
use agent_model::protections::Protection;
use agent_model::text;
use std::collections::BTreeSet;

/// Earlier patches of 3.5 leave removed members in the data, which 3.6 brings back to life:
/// <https://etcd.io/docs/v3.6/upgrades/upgrade_3_6/>.
const OLDEST_PATCH_BEFORE_3_6: u32 = 26;

pub fn require_no_restore(progress: &Progress) -> Result<(), String> {
    match progress.restore.as_ref().map(|restore| restore.stage) {
        Some(RestoreStage::Restoring) => Err("a restore is unfinished; run `agent cluster restore` again".into()),
        Some(RestoreStage::Undoing) => Err("an undo is unfinished; run `agent cluster restore --undo` again".into()),
        Some(RestoreStage::Restored | RestoreStage::Undone) | None => Ok(()),
    }
}

pub fn unfinished(rollout: &Rollout) -> String {
    format!(
        "`{}` is unfinished; run it again, or end it with `agent cluster rollout --cancel`",
        rollout.command()
    )
}

pub fn require_nothing_unfinished(progress: &Progress) -> Result<(), String> {
    match &progress.rollout {
        Some(rollout) if rollout.is_bringing_a_config() => Err(unfinished(rollout)),
        Some(_) | None => require_no_restore(progress),
    }
}

/// Before the store's keys change.
pub async fn require_all_take_orders(operator: Operator<'_>, coming: KeyGenerations) -> Result<(), Refusal> {
    Survey::take(operator)
        .await?
        .enlist(&mut Rollout::new(String::new(), Goal::Keys(coming), None))
}

pub async fn require_all_have(operator: Operator<'_>, protection: Protection) -> Result<(), Refusal> {
    let lacking = Survey::take(operator).await?.nodes_without(protection);
    if lacking.is_empty() {
        return Ok(());
    }
    Err(format!(
        "{} have yet to take the protection {protection}; run `agent cluster rollout`",
        some_of(lacking)
    )
    .into())
}

/// Why the target must not go down now, if it must not. By etcd's own word, since a report may be minutes old.
pub async fn risk_to_quorum(operator: Operator<'_>, target: &Target) -> Result<Option<String>, Refusal> {
    let rows = members::list(operator).await?;
    let (own, others): (Vec<_>, Vec<_>) = rows.iter().partition(|row| target.member.as_ref() == Some(&row.member));
    // One that is down already takes nothing from the quorum.
    if !own.iter().any(|row| row.is_healthy()) {
        return Ok(None);
    }
    let describe = |row: &&Row| {
        format!(
            "member {} of etcd cluster {} is {}",
            row.member, row.etcd_cluster, row.state
        )
    };
    Ok(others.iter().find(|row| !row.is_healthy()).map(describe))
}

/// Checks the versions, and takes a backup.
pub async fn prepare_replacing(operator: Operator<'_>, forecast: &Forecast, scratch: &str) -> Result<(), Refusal> {
    let Operator { ports, store, .. } = operator;
    let config = stored_config(ports, store).await?;
    let Some(running) = Running::read(ports, store).await? else {
        // Someone else runs the control plane.
        return Ok(());
    };
    let version = config.cluster.kubernetes_version;
    if let Some(finding) = running.objection(version) {
        return Err(finding.into());
    }
    let replaces_control_plane = forecast.batches.iter().any(|batch| !batch.is_of_workers);
    let is_an_upgrade = version.minor > running.control_plane.minor;
    if is_an_upgrade && !replaces_control_plane {
        let old = running.control_plane;
        return Err(format!(
            "workers of Kubernetes {version} would be ahead of the control plane's {old}; replace that first"
        )
        .into());
    }
    if is_an_upgrade {
        for api in removed_apis(operator, version.minor).await? {
            operator.say(format!(
                "warning: something still uses {}, which Kubernetes 1.{} removes",
                api.name, api.removed_in
            ));
        }
    }
    if replaces_control_plane {
        require_etcd_can_upgrade(&config, &members::list(operator).await?)?;
    }
    if config.backups.enabled {
        operator.say(format!(
            "saved {}",
            text::list(members::back_up(operator, scratch).await?)
        ));
    }
    Ok(())
}

/// Each API server knows only its own clients.
async fn removed_apis(operator: Operator<'_>, minor: u32) -> Result<BTreeSet<DeprecatedApi>, Refusal> {
    let mut removed = BTreeSet::new();
    for server in operator.api_servers().await? {
        let in_use: Vec<DeprecatedApi> = operator.ask(&[server], Task::ListDeprecatedApis).await?;
        removed.extend(in_use.into_iter().filter(|api| api.removed_in <= minor));
    }
    Ok(removed)
}

fn require_etcd_can_upgrade(config: &ClusterConfig, rows: &[Row]) -> Result<(), String> {
    for (name, etcd) in &config.etcd {
        let Some(wanted) = publish::etcd_version(config, name) else {
            continue;
        };
        let members = || rows.iter().filter(|row| row.etcd_cluster == **name);
        let versions = members().filter_map(|row| row.version);
        let Some(oldest) = versions.min().filter(|oldest| oldest.minor < wanted.minor) else {
            continue;
        };
        let cannot = |why: String| {
            Err(format!(
                "etcd cluster {name} cannot go from {oldest} to {wanted}: {why}"
            ))
        };
        if let Some(row) = members().find(|row| !row.is_healthy()) {
            return cannot(format!("member {} is {}", row.member, row.state));
        } else if wanted.minor - oldest.minor > 1 {
            return cannot("etcd cannot skip a minor version".into());
        } else if oldest.minor == 5 && oldest.patch < OLDEST_PATCH_BEFORE_3_6 {
            return cannot(format!("first roll out 3.5.{OLDEST_PATCH_BEFORE_3_6} or later"));
        } else if oldest.minor == 5 && etcd.settings.contains_key("enable-v2") {
            return cannot("3.6 has no v2 store; take `enable-v2` out of its settings".into());
        }
    }
    Ok(())
}
