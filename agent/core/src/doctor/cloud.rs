//! Metadata, credentials, the clock, AWS, the store, volumes and DNS.

use super::{Check, Checked, Doctor, Not, needs, unless};
use crate::startup::config::ConfigPhase;
use crate::startup::handle::Handle;
use crate::startup::identity::{self, IdentityPhase};
use agent_clients::metadata;
use agent_clients::store::Store;
use agent_engine::{Next, Phase};
use agent_frontends::boot::Boot;
use agent_model::finding::{Code, Finding};
use agent_model::plan::{Instance, NodePlan};
use agent_model::{marks, pki, status, store_layout, text};
use agent_phases::etcd::founding::{FoundingInput, FoundingPhase};
use agent_phases::etcd::members::{MembersPhase, slots};
use agent_phases::etcd::slot::SlotPhase;
use agent_phases::network::dns::{DnsInput, DnsPhase, OWN_NAMES, diagnosis, zone};
use agent_phases::node::kubelet;
use agent_phases::storage::volumes::{ETCD, Target, VolumesPhase};
use agent_ports::fault::{Fault, Kind};
use agent_ports::{PortResult, Ports};
use std::sync::Arc;

/// Certificates suffer well before AWS's own limit of 15 minutes.
const TOLERATED_SKEW_SECONDS: u64 = 120;
const NOT_OURS: &str = "this node has no boot config";

pub(super) async fn checks(doctor: Doctor<'_>, boot_config: &str) -> Vec<Check> {
    let ports = doctor.ports;
    let handle = Handle::default();
    let instance = doctor
        .in_time(async { Ok(identity::read_instance(ports).await?) })
        .await;
    let identity = doctor.in_time(async {
        needs(&instance, "metadata")?;
        match look(IdentityPhase::new(boot_config, &handle), ports, &()).await {
            // Without a kubelet from some other tool either, nothing is going to make this a node.
            Err(Not::Error(it)) if it.code() == Code::NoBootConfig && super::kubelet::discover(ports).await.is_ok() => {
                Err(Not::Skipped(NOT_OURS))
            }
            other => other,
        }
    });
    let identity = identity.await;
    let is_foreign = matches!(identity, Err(Not::Skipped(_)));

    let configured = async {
        let config = async { look(ConfigPhase::new(&handle), ports, &needs(&identity, "boot config")?.0).await };
        let config = doctor.in_time(config).await;
        let node = || needs(&config, "config").map(|(node, _)| node);
        // Our own nodes call only what they need. Another tool's needs are not known, so there both are tried.
        let region = |is_needed: fn(&NodePlan) -> bool| match is_foreign {
            true => Ok(&needs(&instance, "metadata")?.region),
            false if is_needed(node()?) => Ok(&node()?.instance.region),
            false => Err(Not::Skipped("this node does not need it")),
        };
        let ec2 = async {
            endpoint(
                ports
                    .ec2
                    .volumes(region(|it| it.etcd.slots().is_some())?, &[marks::USED_TAG.into()])
                    .await,
            )
        };
        let route53 = async {
            let name = "invalid".parse().map_err(Not::Unknown)?;
            endpoint(
                ports
                    .route53
                    .zones_named(region(|it| it.network.dns.is_some())?, &name)
                    .await,
            )
        };
        let (store, ec2, route53, delegation, (slot, records)) = tokio::join!(
            doctor.check("store", async {
                match needs(&identity, "boot config")?.0.boot {
                    Boot::Own(_) => store(ports, node()?).await,
                    Boot::Kops { .. } | Boot::Eks { .. } => Err(Not::Skipped("this node has no cluster.toml")),
                }
            }),
            doctor.check("ec2 endpoint", ec2),
            doctor.check("route53 endpoint", route53),
            doctor.check("zone", async { delegation(ports, node()?).await }),
            slot_and_records(doctor, node()),
        );
        let config = Check::of("config", &config, |(_, detail)| detail.clone());
        [vec![config, store, ec2, route53], slot, vec![delegation, records]].concat()
    };
    let (credentials, clock, configured) = tokio::join!(
        doctor.check("credentials", async {
            credentials(ports, needs(&instance, "metadata")?, is_foreign).await
        }),
        doctor.check("clock", clock(ports)),
        configured,
    );
    let metadata = Check::of("metadata", &instance, |it| format!("{} in {}", it.id, it.zone));
    let boot = Check::of("boot config", &identity, |(it, _)| {
        it.boot
            .group()
            .map_or(it.boot.to_string(), |group| format!("group {group} of {}", it.boot))
    });
    [vec![metadata, credentials, clock, boot], configured].concat()
}

/// One pass of a phase, without its last step.
async fn look<P: Phase>(mut phase: P, ports: &Ports, input: &P::In) -> Checked<(P::Out, String)> {
    let seen = phase.observe(ports, input).await?;
    let pending = match P::decide(input, &seen) {
        Next::Ready(output, detail) => return Ok((output, detail)),
        Next::Wait(finding) | Next::Refuse(finding) => return Err(finding.into()),
        Next::Do(changes) => format!("the daemon has yet to {}", text::list(changes.first())),
        Next::DoEach(lists) => format!("the daemon has yet to {}", text::list(lists.iter().flatten().next())),
        Next::LookAgain => "it was changing".into(),
    };
    P::preview(input, &seen)
        .map(|output| (output, pending.clone()))
        .ok_or(Not::Unknown(pending))
}

async fn credentials(ports: &Ports, instance: &Instance, is_foreign: bool) -> Checked {
    let Some(role) = &instance.role else {
        let finding = Finding::new(Code::NoCredentials, "the instance has no IAM role");
        return Err(if is_foreign {
            Not::Warning(finding)
        } else {
            Not::Error(finding)
        });
    };
    let document = ports
        .metadata
        .get(&format!("meta-data/iam/security-credentials/{role}"))
        .await;
    let document = document.map_err(metadata::unreachable)?.unwrap_or_default();
    match serde_json::from_slice::<serde_json::Value>(&document).unwrap_or_default()["Code"].as_str() {
        Some("Success") => Ok(format!("role {role}")),
        code => Err(Finding::new(
            Code::NoCredentials,
            format!("EC2 has no credentials for the role {role}"),
        )
        .with_some("code", code)
        .into()),
    }
}

async fn clock(ports: &Ports) -> Checked {
    let theirs = ports
        .metadata
        .time()
        .await
        .map_err(|fault| Not::Unknown(fault.to_string()))?;
    let ours = ports.host.now();
    match ours
        .duration_since(theirs)
        .unwrap_or_else(|behind| behind.duration())
        .as_secs()
    {
        skew @ ..=TOLERATED_SKEW_SECONDS => Ok(format!("within {}s of the metadata service's", skew + 1)),
        skew => Err(Finding::new(
            Code::ClockWrong,
            format!("this node's clock is off by {}", text::duration(skew)),
        )
        .with("this node", status::timestamp(ours))
        .with("the metadata service", status::timestamp(theirs))
        .into()),
    }
}

/// A refusal also proves DNS, TCP, TLS and the credentials. It is the later checks that need permissions,
/// and they raise an error if the node is held up.
fn endpoint<T>(outcome: PortResult<T>) -> Checked {
    match outcome {
        Ok(_) | Err(Fault { kind: Kind::Denied, .. }) => Ok("reachable, and it knows our credentials".into()),
        Err(Fault {
            kind: Kind::NoCredentials,
            ..
        }) => Err(Not::Unknown("there are no credentials to try it with".into())),
        Err(fault) => Err(Not::Warning(fault.into())),
    }
}

async fn store(ports: &Ports, node: &NodePlan) -> Checked {
    let joins = async {
        if node.joins_by_token() {
            kubelet::fetch(ports, node, store_layout::CA, pki::parse_ca).await?;
            kubelet::fetch(ports, node, store_layout::JOIN_TOKEN, pki::parse_token).await?;
        }
        Ok(())
    };
    let store = Store::of(node);
    tokio::try_join!(store.require(ports, store_layout::CLUSTER_CONFIG), joins)?;
    Ok(format!("{} can be read", node.store))
}

/// Looks up none of the node's own names, which a resolver might then cache as missing.
async fn delegation(ports: &Ports, node: &NodePlan) -> Checked {
    let (spec, region) = (
        node.network
            .dns
            .as_ref()
            .ok_or(Not::Skipped("this node publishes no names"))?,
        &node.instance.region,
    );
    let id = zone::find(ports, region, &spec.zone).await?;
    let zone = ports
        .route53
        .zone(region, &id)
        .await
        .map_err(|fault| zone::explain(fault, &id))?;
    if zone.private {
        unless(diagnosis::not_in_vpc(&zone, region, node.instance.vpc.as_deref()))?;
        return Ok(format!("{} is private, and associated with this VPC", zone.name));
    }
    let delegation = diagnosis::delegation(ports, &zone).await;
    unless(
        delegation
            .ok_or(Not::Unknown("the parent zone's servers did not answer".into()))?
            .trouble(&zone),
    )?;
    Ok(format!(
        "{} is delegated to {}",
        zone.name,
        text::list(&zone.name_servers)
    ))
}

async fn slot_and_records(doctor: Doctor<'_>, node: Checked<&Arc<NodePlan>>) -> (Vec<Check>, Check) {
    let (ports, node) = (doctor.ports, || node.clone().cloned());
    let slot = doctor.in_time(async {
        let node = node()?;
        let rosters = match node.is_member() {
            true => Some(look(MembersPhase::default(), ports, &node).await?.0),
            false => None,
        };
        let spec = slots(&node, rosters.as_deref()).ok_or(Not::Skipped("this node runs no etcd"))?;
        let held = look(SlotPhase::default(), ports, &(spec, node.clone())).await?;
        if let Some(rosters) = rosters {
            look(
                FoundingPhase::default(),
                ports,
                &FoundingInput::new(node, held.0.clone(), &rosters),
            )
            .await?;
        }
        Ok(held)
    });
    let slot = slot.await;
    let held = || needs(&slot, "slot").map(|(slot, _)| slot.clone());
    let volumes = async {
        let node = node()?;
        Ok(look(
            VolumesPhase::<ETCD>::default(),
            ports,
            &(Target::of_slot(&node, &held()?), node),
        )
        .await?
        .1)
    };
    let records = async {
        let node = node()?;
        let spec = node
            .network
            .dns
            .clone()
            .filter(|_| node.has_own_names())
            .ok_or(Not::Skipped("this node has no names"))?;
        let slot = node.etcd.slots().map(|_| held()).transpose()?;
        Ok(
            look(DnsPhase::<OWN_NAMES>::default(), ports, &DnsInput { node, spec, slot })
                .await?
                .1,
        )
    };
    let (volumes, records) = tokio::join!(doctor.check("volumes", volumes), doctor.check("records", records));
    (
        vec![Check::of("slot", &slot, |(_, detail)| detail.clone()), volumes],
        records,
    )
}
