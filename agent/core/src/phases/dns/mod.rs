//! Publishing this node's own names in Route 53.
//!
//! Route 53's rate limit is shared by the whole account, so a published name is checked through DNS, and
//! Route 53 is asked again only on a mismatch. No name is looked up before it is in sync: a resolver would
//! cache it as missing for up to 15 minutes.

pub mod diagnosis;
mod records;
pub mod zone;

use super::slot::Slot;
use crate::engine::{Next, Pace, Phase, PhaseId};
use crate::finding::{Code, Finding};
use crate::names::ZoneId;
use crate::node::{DnsSpec, Node, ZoneChoice};
use crate::ports::{Change, Ports, RecordSet, Zone};
use crate::{state, text};
use diagnosis::{Delegation, Mismatch};
use records::Wanted;
use serde::{Deserialize, Serialize};
use std::{fmt, sync::Arc, time::Duration};
use tokio::time::Instant;

/// Route 53 is usually in sync within this. It serves where a change's id was lost.
const USUAL_SYNC: Duration = Duration::from_secs(60);
/// How often Route 53 is asked about a name that goes on not resolving.
const RECHECK: Duration = Duration::from_secs(30);

#[derive(PartialEq)]
pub struct DnsInput {
    pub node: Arc<Node>,
    pub spec: DnsSpec,
    pub slot: Option<Slot>,
}

/// Records that Route 53 has said are in sync.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Published {
    zone: ZoneId,
    records: Vec<Wanted>,
}

impl state::Record for Published {
    const FILE: &str = "dns.json";
}

#[derive(Default)]
pub struct DnsPhase {
    zone: Option<(ZoneChoice, ZoneId)>,
    details: Option<Zone>,
    /// The change that we wait for, and what it publishes.
    pending: Option<(String, Published)>,
    /// Since when the zone has had the right records by a change that we know nothing of.
    listed_since: Option<Instant>,
    /// The zone as it was when its records were last found right, and when that was.
    rechecked: Option<(Zone, Instant)>,
    /// When a cache should have let go of the wrong answer.
    cache_ends: Option<Instant>,
}

pub enum Seen {
    Resolving,
    Listed { publishing: Published, sets: Vec<Vec<RecordSet>>, right_for: Duration },
    Changed { publishing: Published, id: String, in_sync: bool, undelegated: Option<Finding> },
    NotResolving { mismatch: Mismatch, zone: Zone, delegation: Option<Delegation>, outlived_cache: bool },
}

pub enum Act {
    Change(Published, Vec<Change>),
    Remember(Published),
}

impl fmt::Display for Act {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = |published: &Published| text::list(published.records.iter().map(|record| &record.name));
        match self {
            Self::Change(published, _) => write!(f, "publish {} in {}", names(published), published.zone),
            Self::Remember(published) => write!(f, "record that Route 53 serves {}", names(published)),
        }
    }
}

impl DnsInput {
    fn wanted(&self) -> Vec<Wanted> {
        let Self { node, spec, slot } = self;
        let of_slot = slot
            .iter()
            .flat_map(|slot| slot.volumes.iter().map(|(it, _)| (&it.record, format!("member/{}", slot.member))));
        let own = spec.node_record.iter().map(|name| (name, format!("instance/{}", node.instance.id)));
        let wanted = |(name, owner): (&_, String)| Wanted {
            name: Clone::clone(name),
            addresses: node.instance.addresses(),
            ttl: spec.ttl,
            mark: records::mark(&node.cluster, &owner),
        };
        of_slot.chain(own).map(wanted).collect()
    }
}

impl Published {
    fn changes(&self, sets: &[Vec<RecordSet>]) -> Result<Vec<Change>, Finding> {
        let changes = self.records.iter().zip(sets).map(|(wanted, existing)| wanted.changes(existing));
        Ok(changes.collect::<Result<Vec<_>, _>>()?.concat())
    }
}

impl DnsPhase {
    async fn list(&mut self, ports: &Ports, input: &DnsInput) -> Result<(Published, Vec<Vec<RecordSet>>), Finding> {
        let (region, choice, records) = (&input.node.instance.region, &input.spec.zone, input.wanted());
        if let ZoneChoice::Named(zone, _) = choice
            && let Some(record) = records.iter().find(|record| !record.name.is_within(zone))
        {
            return Err(zone::outside(&record.name, zone));
        }
        let zone = match self.zone.take().filter(|(known, _)| known == choice) {
            Some((_, id)) => id,
            None => zone::find(ports, region, choice).await?,
        };
        let mut sets = Vec::new();
        for record in &records {
            let listed = ports.route53.records(region, &zone, &record.name).await;
            // A zone that is gone may be back under another id.
            let exists = listed.as_ref().err().is_none_or(|fault| fault.code != "NoSuchHostedZone");
            self.zone = exists.then(|| (choice.clone(), zone.clone()));
            sets.push(listed.map_err(|fault| zone::explain(fault, &zone))?);
        }
        Ok((Published { zone, records }, sets))
    }

    async fn undelegated(&mut self, ports: &Ports, region: &str, id: &ZoneId) -> Option<Finding> {
        let zone = match self.details.take().filter(|zone| zone.id == *id) {
            Some(zone) => self.details.insert(zone),
            None => self.details.insert(ports.route53.zone(region, id).await.ok()?),
        };
        diagnosis::delegation(ports, zone).await?.trouble(zone)
    }

    async fn diagnose(&mut self, ports: &Ports, mismatch: Mismatch, zone: Zone) -> Seen {
        let delegation = diagnosis::delegation(ports, &zone).await;
        if delegation.as_ref().is_some_and(|delegation| delegation.trouble(&zone).is_some()) {
            self.cache_ends = None;
        }
        // Caches can be stacked, each counting from the full time.
        let longest = Duration::from_secs(2 * u64::from(mismatch.cached_for().unwrap_or_default())) + USUAL_SYNC;
        let outlived_cache = Instant::now() > *self.cache_ends.get_or_insert_with(|| Instant::now() + longest);
        Seen::NotResolving { mismatch, zone, delegation, outlived_cache }
    }
}

impl Phase for DnsPhase {
    const ID: PhaseId = PhaseId::Dns;
    const PACE: Pace = Pace::SCARCE;
    type In = DnsInput;
    type Seen = Seen;
    type Act = Act;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, input: &DnsInput) -> Result<Seen, Finding> {
        let (instance, wanted) = (&input.node.instance, input.wanted());
        if let Some((id, publishing)) = self.pending.take().filter(|(_, publishing)| publishing.records == wanted) {
            let in_sync = ports.route53.is_in_sync(&instance.region, &id).await;
            if in_sync.as_ref().err().is_none_or(|fault| fault.code != "NoSuchChange") {
                self.pending = Some((id.clone(), publishing.clone()));
                let in_sync = in_sync?;
                // A member need not wait a minute to learn this. Workers are many, and spare Route 53 the call.
                let undelegated = match input.slot.is_some() && !in_sync {
                    true => self.undelegated(ports, &instance.region, &publishing.zone).await,
                    false => None,
                };
                return Ok(Seen::Changed { publishing, id, in_sync, undelegated });
            }
        }
        let published = state::load::<Published>(ports, &instance.id).await?.filter(|it| it.records == wanted);
        let mut mismatch = None;
        if published.is_some() {
            mismatch = diagnosis::first_mismatch(ports, &wanted).await;
            match (mismatch.clone(), self.rechecked.clone().filter(|(_, at)| at.elapsed() < RECHECK)) {
                (Some(mismatch), Some((zone, _))) => return Ok(self.diagnose(ports, mismatch, zone).await),
                (Some(_), None) => {}
                (None, _) => {
                    (self.rechecked, self.cache_ends) = (None, None);
                    return Ok(Seen::Resolving);
                }
            }
        }
        let (publishing, sets) = self.list(ports, input).await?;
        let is_right = publishing.changes(&sets).is_ok_and(|changes| changes.is_empty());
        if let Some(mismatch) = mismatch.filter(|_| is_right && published.as_ref() == Some(&publishing)) {
            let zone = ports.route53.zone(&instance.region, &publishing.zone).await?;
            self.rechecked = Some((zone.clone(), Instant::now()));
            return Ok(self.diagnose(ports, mismatch, zone).await);
        }
        self.listed_since = is_right.then(|| self.listed_since.unwrap_or_else(Instant::now));
        Ok(Seen::Listed {
            publishing,
            sets,
            right_for: self.listed_since.map(|since| since.elapsed()).unwrap_or_default(),
        })
    }

    fn decide(input: &DnsInput, seen: &Seen) -> Next<Act, ()> {
        let syncing = || Finding::new(Code::RecordNotInSync, "Route 53 has the records, and is not yet in sync");
        match seen {
            Seen::Resolving => Next::Ready((), text::list(input.wanted().iter().map(|record| &record.name))),
            Seen::Changed { publishing, in_sync: true, .. } => Next::act(Act::Remember(publishing.clone())),
            Seen::Changed { id, undelegated, .. } => {
                Next::Wait(undelegated.clone().unwrap_or(syncing().with("change", id)))
            }
            Seen::Listed { publishing, sets, right_for } => match publishing.changes(sets) {
                Err(finding) => Next::Refuse(finding.with("zone", &publishing.zone)),
                Ok(changes) if !changes.is_empty() => Next::act(Act::Change(publishing.clone(), changes)),
                Ok(_) if *right_for < USUAL_SYNC => Next::Wait(syncing()),
                Ok(_) => Next::act(Act::Remember(publishing.clone())),
            },
            Seen::NotResolving { mismatch, zone, delegation, outlived_cache } => {
                Next::Wait(mismatch.explain(zone, &input.node.instance, delegation.as_ref(), *outlived_cache))
            }
        }
    }

    async fn apply(&mut self, ports: &Ports, input: &DnsInput, act: &Act) -> Result<(), Finding> {
        let instance = &input.node.instance;
        match act {
            Act::Change(publishing, changes) => {
                if let Some(slot) = &input.slot
                    && !slot.is_held(ports).await?
                {
                    return Err(Finding::new(
                        Code::DeviceMissing,
                        "the slot's volumes are gone, so its names are not ours",
                    ));
                }
                let changed = ports.route53.change(&instance.region, &publishing.zone, changes).await;
                let id = changed.map_err(|fault| match publishing.records.first() {
                    Some(first) if fault.message.contains("not permitted in zone") => {
                        zone::outside(&first.name, &publishing.zone).with_fault(&fault)
                    }
                    _ => zone::explain(fault, &publishing.zone),
                })?;
                self.pending = Some((id, publishing.clone()));
            }
            Act::Remember(published) => {
                state::save(ports, &instance.id, published).await?;
                (self.pending, self.listed_since, self.rechecked) = (None, None, None);
            }
        }
        Ok(())
    }

    fn rest(&self) -> Duration {
        Duration::from_secs(60)
    }
}
