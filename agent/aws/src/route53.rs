//! Hosted zones and their records.

use crate::Aws;
use agent_ports::fault::{Fault, Kind};
use agent_ports::names::{DnsName, ZoneId};
use agent_ports::{PortResult, RecordChange, RecordSet, Route53, Zone, arn};
use async_trait::async_trait;
use aws_sdk_route53::error::BuildError;
use aws_sdk_route53::types::{self, ChangeAction, ChangeBatch, ChangeStatus, ResourceRecord, ResourceRecordSet};

/// More than the sets that one of our names has, so that one call is enough.
const PAGE: i32 = 8;

fn plain(name: &str) -> String {
    name.trim_end_matches('.').to_ascii_lowercase()
}

fn zone_arn(region: &str, zone: &ZoneId) -> String {
    arn::route53(region, &format!("hostedzone/{zone}"))
}

#[async_trait]
impl Route53 for Aws {
    async fn zones_named(&self, region: &str, name: &DnsName) -> PortResult<Vec<Zone>> {
        let route53 = &self.clients.route53(region).await?;
        let mut zones = Vec::new();
        let mut next = None;
        loop {
            let request = route53
                .client
                .list_hosted_zones_by_name()
                .dns_name(&**name)
                .set_hosted_zone_id(next)
                .max_items(PAGE);
            let page = self.finish(route53, ("route53:ListHostedZonesByName", "*"), request.send().await)?;
            // The name is where the listing starts, not a filter.
            zones.extend(
                page.hosted_zones()
                    .iter()
                    .filter_map(zone)
                    .filter(|zone| zone.name == **name),
            );
            if !page.is_truncated() || page.next_dns_name().map(plain).as_deref() != Some(name) {
                return Ok(zones);
            }
            next = page.next_hosted_zone_id;
        }
    }

    async fn zone(&self, region: &str, id: &ZoneId) -> PortResult<Zone> {
        let route53 = &self.clients.route53(region).await?;
        let action = "route53:GetHostedZone";
        let resource = &*zone_arn(region, id);
        let call = (action, resource);
        let reply = self.finish(route53, call, route53.client.get_hosted_zone().id(&**id).send().await)?;
        let empty = || Fault::new(Kind::Server, action, resource, "the reply has no zone");
        Ok(Zone {
            name_servers: reply
                .delegation_set()
                .iter()
                .flat_map(|set| set.name_servers())
                .map(|name| plain(name))
                .collect(),
            vpcs: reply
                .vpcs()
                .iter()
                .filter_map(|vpc| vpc.vpc_id().map(String::from))
                .collect(),
            ..reply.hosted_zone().and_then(zone).ok_or_else(empty)?
        })
    }

    async fn records(&self, region: &str, zone: &ZoneId, name: &DnsName) -> PortResult<Vec<RecordSet>> {
        let route53 = &self.clients.route53(region).await?;
        let first = route53
            .client
            .list_resource_record_sets()
            .hosted_zone_id(&**zone)
            .start_record_name(&**name);
        let mut sets = Vec::new();
        let mut request = first.clone().max_items(PAGE);
        loop {
            let page = self.finish(
                route53,
                ("route53:ListResourceRecordSets", &zone_arn(region, zone)),
                request.send().await,
            )?;
            sets.extend(
                page.resource_record_sets()
                    .iter()
                    .map(record_set)
                    .filter(|set| set.name == **name),
            );
            if !page.is_truncated() || page.next_record_name().map(plain).as_deref() != Some(name) {
                return Ok(sets);
            }
            request = first
                .clone()
                .set_start_record_type(page.next_record_type)
                .set_start_record_identifier(page.next_record_identifier);
        }
    }

    async fn change(&self, region: &str, zone: &ZoneId, changes: &[RecordChange]) -> PortResult<String> {
        let route53 = &self.clients.route53(region).await?;
        let action = "route53:ChangeResourceRecordSets";
        let resource = &*zone_arn(region, zone);
        let call = (action, resource);
        let batch = batch(changes).map_err(|error| Fault::new(Kind::Rejected, action, resource, error))?;
        let result = route53
            .client
            .change_resource_record_sets()
            .hosted_zone_id(&**zone)
            .change_batch(batch)
            .send()
            .await;
        let id = self.finish(route53, call, result)?.change_info.map(|change| change.id);
        let id = id.ok_or_else(|| Fault::new(Kind::Server, action, resource, "the reply has no change id"))?;
        Ok(id.trim_start_matches("/change/").into())
    }

    async fn is_in_sync(&self, region: &str, change: &str) -> PortResult<bool> {
        let route53 = &self.clients.route53(region).await?;
        let result = route53.client.get_change().id(change).send().await;
        let reply = self.finish(
            route53,
            ("route53:GetChange", &arn::route53(region, "change/*")),
            result,
        )?;
        Ok(reply
            .change_info()
            .is_some_and(|change| *change.status() == ChangeStatus::Insync))
    }
}

fn zone(zone: &types::HostedZone) -> Option<Zone> {
    let private = zone.config().is_some_and(|config| config.private_zone());
    Some(Zone {
        id: zone.id().parse().ok()?,
        name: plain(zone.name()),
        private,
        name_servers: Vec::new(),
        vpcs: Vec::new(),
    })
}

fn record_set(set: &ResourceRecordSet) -> RecordSet {
    let alias = set
        .alias_target()
        .map(|target| format!("an alias of {}", target.dns_name()));
    let is_multivalue = set.multi_value_answer() == Some(true) && set.health_check_id().is_none();
    RecordSet {
        name: plain(set.name()),
        kind: set.r#type().as_str().into(),
        ttl: set.ttl().and_then(|ttl| ttl.try_into().ok()).unwrap_or_default(),
        values: set
            .resource_records()
            .iter()
            .map(|record| record.value().into())
            .collect(),
        multivalue: set.set_identifier().filter(|_| is_multivalue).map(String::from),
        routing: alias.or(set
            .set_identifier()
            .filter(|_| !is_multivalue)
            .map(|id| format!("the routed set {id}"))),
    }
}

fn batch(changes: &[RecordChange]) -> Result<ChangeBatch, BuildError> {
    let mut batch = ChangeBatch::builder().comment("bootstrap-agent");
    for change in changes {
        let (action, set) = match change {
            RecordChange::Create(set) => (ChangeAction::Create, set),
            RecordChange::Delete(set) => (ChangeAction::Delete, set),
        };
        let values = set
            .values
            .iter()
            .map(|value| ResourceRecord::builder().value(value).build());
        let routed = ResourceRecordSet::builder().set_multi_value_answer(set.multivalue.as_ref().map(|_| true));
        let routed = routed.set_set_identifier(set.multivalue.clone());
        let set = routed
            .name(&set.name)
            .r#type(set.kind.as_str().into())
            .ttl(set.ttl.into());
        let set = set
            .set_resource_records(Some(values.collect::<Result<_, _>>()?))
            .build()?;
        batch = batch.changes(
            types::Change::builder()
                .action(action)
                .resource_record_set(set)
                .build()?,
        );
    }
    batch.build()
}
