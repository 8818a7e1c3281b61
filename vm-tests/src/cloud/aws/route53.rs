//! Route 53's REST protocol.

use super::{Operation, Request, tag, text, unsupported};
use agent_ports::{RecordChange, RecordSet, Zone};
use agent_sim::cloud::{Api, ApiError, Caller, REGION};
use axum::http::Method;
use axum::response::IntoResponse;
use roxmltree::Node;

pub fn operation(request: &Request) -> Operation<'_> {
    let parts: Vec<&str> = request.path.trim_matches('/').split('/').skip(1).collect();
    let (action, id) = match parts[..] {
        ["hostedzonesbyname"] => ("ListHostedZonesByName", ""),
        ["hostedzone", id] => ("GetHostedZone", id),
        ["hostedzone", id, "rrset"] if request.method == Method::POST => ("ChangeResourceRecordSets", id),
        ["hostedzone", id, "rrset"] => ("ListResourceRecordSets", id),
        ["change", id] => ("GetChange", id),
        _ => ("Unknown", ""),
    };
    let work = move |caller: &mut Caller| {
        Ok(tag(&format!("{action}Response"), act(caller, action, id, request)?).into_response())
    };
    (format!("route53:{action}"), id.into(), Box::new(work))
}

fn act(route53: &mut Caller, action: &str, id: &str, request: &Request) -> Api<String> {
    let query = |name: &str| request.query.get(name).map_or("", String::as_str);
    match action {
        "ListHostedZonesByName" => {
            let zones: String = route53.zones_from(query("dnsname"))?.iter().map(zone).collect();
            Ok(tag("HostedZones", zones) + &text("IsTruncated", false) + &text("MaxItems", 100))
        }
        "GetHostedZone" => {
            let it = &route53.zone(id)?;
            let servers: String = it.name_servers.iter().map(|name| text("NameServer", name)).collect();
            let vpcs: String = it
                .vpcs
                .iter()
                .map(|vpc| tag("VPC", text("VPCRegion", REGION) + &text("VPCId", vpc)))
                .collect();
            Ok(zone(it)
                + &if it.private {
                    tag("VPCs", vpcs)
                } else {
                    tag("DelegationSet", tag("NameServers", servers))
                })
        }
        "ListResourceRecordSets" => {
            let size = query("maxitems").parse().unwrap_or(300);
            let (sets, next) = route53.page(id, ["name", "type", "identifier"].map(query), size)?;
            let cursor = next.as_ref().map(|it| {
                let identifier = it
                    .multivalue
                    .as_ref()
                    .map(|it| text("NextRecordIdentifier", it))
                    .unwrap_or_default();
                text("NextRecordName", format!("{}.", it.name)) + &text("NextRecordType", &it.kind) + &identifier
            });
            let sets = tag("ResourceRecordSets", sets.iter().map(record_set).collect::<String>());
            Ok(sets + &text("IsTruncated", next.is_some()) + &cursor.unwrap_or_default() + &text("MaxItems", size))
        }
        "ChangeResourceRecordSets" => {
            let changes = changes(&String::from_utf8_lossy(&request.body)).ok_or(ApiError::new(
                400,
                "InvalidInput",
                "malformed batch",
            ))?;
            Ok(change_info(&route53.change(id, &changes)?, false))
        }
        "GetChange" => Ok(change_info(id, route53.is_in_sync(id)?)),
        _ => Err(unsupported(&request.path)),
    }
}

fn changes(xml: &str) -> Option<Vec<RecordChange>> {
    let document = roxmltree::Document::parse(xml).ok()?;
    let all = |node: Node, name| {
        node.descendants()
            .filter(|it| it.has_tag_name(name))
            .filter_map(|it| it.text().map(String::from))
            .collect()
    };
    let change = |node: Node| {
        let one = |name| Vec::pop(&mut all(node, name));
        let name = one("Name")?.trim_end_matches('.').to_ascii_lowercase();
        let set = RecordSet {
            name,
            kind: one("Type")?,
            ttl: one("TTL")?.parse().ok()?,
            values: all(node, "Value"),
            multivalue: one("SetIdentifier").filter(|_| one("MultiValueAnswer").as_deref() == Some("true")),
            routing: None,
        };
        match one("Action")?.as_str() {
            "CREATE" => Some(RecordChange::Create(set)),
            "DELETE" => Some(RecordChange::Delete(set)),
            _ => None,
        }
    };
    document
        .descendants()
        .filter(|node| node.has_tag_name("Change"))
        .map(change)
        .collect()
}

fn zone(zone: &Zone) -> String {
    let names = text("Id", format!("/hostedzone/{}", zone.id)) + &text("Name", format!("{}.", zone.name));
    tag(
        "HostedZone",
        names + &text("CallerReference", "lab") + &tag("Config", text("PrivateZone", zone.private)),
    )
}

fn record_set(set: &RecordSet) -> String {
    let values: String = set
        .values
        .iter()
        .map(|value| tag("ResourceRecord", text("Value", value)))
        .collect();
    let head = text("Name", format!("{}.", set.name)) + &text("Type", &set.kind) + &text("TTL", set.ttl);
    let routing = set
        .multivalue
        .as_ref()
        .map(|it| text("SetIdentifier", it) + &text("MultiValueAnswer", true));
    tag(
        "ResourceRecordSet",
        head + &routing.unwrap_or_default() + &tag("ResourceRecords", values),
    )
}

fn change_info(id: &str, in_sync: bool) -> String {
    let status = text("Status", if in_sync { "INSYNC" } else { "PENDING" });
    tag(
        "ChangeInfo",
        text("Id", format!("/change/{id}")) + &status + &text("SubmittedAt", "2026-01-01T00:00:00Z"),
    )
}
