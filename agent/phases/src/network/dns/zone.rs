//! Finding the hosted zone.

use agent_model::finding::{Code, Finding};
use agent_model::plan::ZoneChoice;
use agent_model::values::Visibility;
use agent_ports::fault::Fault;
use agent_ports::names::{DnsName, ZoneId};
use agent_ports::{Ports, Zone};

pub async fn find(ports: &Ports, region: &str, choice: &ZoneChoice) -> Result<ZoneId, Finding> {
    let (name, visibility) = match choice {
        ZoneChoice::Id(id) => return Ok(id.clone()),
        ZoneChoice::Named(name, visibility) => (name, visibility),
    };
    let all = ports.route53.zones_named(region, name).await?;
    let suits = |zone: &&Zone| visibility.is_none_or(|wanted| zone.private == (wanted == Visibility::Private));
    let finding = match all.iter().filter(suits).collect::<Vec<_>>()[..] {
        [zone] => return Ok(zone.id.clone()),
        [] => Finding::new(
            Code::ZoneNotFound,
            format!("the account has no suitable hosted zone named {name}"),
        ),
        _ => Finding::new(Code::ZoneAmbiguous, format!("several hosted zones are named {name}")),
    };
    Err(all.iter().fold(finding, |finding, zone| {
        finding.with(&zone.id, if zone.private { "private" } else { "public" })
    }))
}

pub fn outside(name: &DnsName, zone: &str) -> Finding {
    Finding::new(
        Code::NameOutsideZone,
        format!("{name} is not within the hosted zone {zone}"),
    )
}

pub fn explain(fault: Fault, zone: &ZoneId) -> Finding {
    match fault.code.as_str() {
        "NoSuchHostedZone" => {
            Finding::new(Code::ZoneNotFound, format!("the account has no hosted zone {zone}")).with_fault(&fault)
        }
        _ => fault.into(),
    }
}
