//! Taking this instance's address out of the names that it published. A member's own names stay with its slot.

use super::records::Wanted;
use super::{API_NAMES, OWN_NAMES, Published, SavedRecords};
use agent_clients::state;
use agent_model::finding::Finding;
use agent_model::plan::Instance;
use agent_ports::names::{InstanceId, ZoneId};
use agent_ports::{PortResult, Ports, RecordChange, RecordSet};
use std::fmt;

#[derive(Clone)]
pub struct Withdrawal(ZoneId, Wanted);

impl fmt::Display for Withdrawal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "take this node's address out of {}", self.1.name)
    }
}

pub async fn withdrawals(ports: &Ports, instance: &InstanceId) -> Result<Vec<Withdrawal>, Finding> {
    let api = state::load::<SavedRecords<API_NAMES>>(ports, instance)
        .await?
        .map(|kept| kept.published);
    let own = state::load::<SavedRecords<OWN_NAMES>>(ports, instance)
        .await?
        .map(|kept| kept.published);
    let each = |Published { zone, records }| records.into_iter().map(move |record| Withdrawal(zone.clone(), record));
    Ok(api
        .into_iter()
        .chain(own)
        .flat_map(each)
        .filter(|it| it.1.shared || !it.needs_slot())
        .collect())
}

/// Then forgets that anything was published, so that it is neither withdrawn twice nor taken to be there still.
pub async fn withdraw(ports: &Ports, instance: &Instance, all: &[Withdrawal]) -> PortResult<()> {
    for withdrawal in all {
        withdrawal.apply(ports, instance).await?;
    }
    state::forget::<SavedRecords<API_NAMES>>(ports).await?;
    state::forget::<SavedRecords<OWN_NAMES>>(ports).await
}

/// Should the withdrawal be cut short and the node stay, it then asks Route 53 and not a cache.
async fn doubt<const API: bool>(ports: &Ports, instance: &InstanceId) -> Result<(), Finding> {
    match state::load::<SavedRecords<API>>(ports, instance).await? {
        Some(kept) if !kept.in_doubt => {
            state::save(ports, instance, &SavedRecords::<API> { in_doubt: true, ..kept }).await
        }
        _ => Ok(()),
    }
}

impl Withdrawal {
    pub fn needs_slot(&self) -> bool {
        self.1.mark.contains("member/")
    }

    /// Only sets that are still exactly ours are deleted. The API's last address stays, since resolvers would cache
    /// the name as missing for far longer than a successor needs.
    pub async fn apply(&self, ports: &Ports, Instance { id, region, .. }: &Instance) -> PortResult<()> {
        let Self(zone, wanted) = self;
        let is_ours = |set: &RecordSet| {
            let addresses = wanted
                .addresses_of(&set.kind)
                .into_iter()
                .map(|address| address.to_string());
            let values = if set.kind == "TXT" {
                vec![wanted.mark.clone()]
            } else {
                addresses.collect()
            };
            set.values == values
                && set.routing.is_none()
                && set.multivalue == wanted.shared.then(|| wanted.mark.clone())
        };
        let sets = ports.route53.records(region, zone, &wanted.name).await?;
        let is_last = wanted.shared && sets.iter().all(|set| is_ours(set) || set.multivalue.is_none());
        let ours = Vec::from_iter(sets.into_iter().filter(is_ours));
        if ours.is_empty() || is_last {
            return Ok(());
        }
        // A full disk must not keep a dead address in a name. DNS then shows the loss, only later.
        if wanted.shared {
            doubt::<API_NAMES>(ports, id).await
        } else {
            doubt::<OWN_NAMES>(ports, id).await
        }
        .ok();
        ports
            .route53
            .change(
                region,
                zone,
                &Vec::from_iter(ours.iter().cloned().map(RecordChange::Delete)),
            )
            .await?;
        // Servers that leave together each count on another's address.
        if wanted.shared
            && ports
                .route53
                .records(region, zone, &wanted.name)
                .await?
                .iter()
                .all(|it| it.multivalue.is_none())
        {
            ports
                .route53
                .change(
                    region,
                    zone,
                    &Vec::from_iter(ours.into_iter().map(RecordChange::Create)),
                )
                .await?;
        }
        Ok(())
    }
}
