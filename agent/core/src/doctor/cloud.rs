//! Metadata, credentials, the clock, AWS, the store, volumes and DNS.

use super::{Check, Checked, Doctor, NotFine, fail_on, needs};
use crate::startup::config::ConfigPhase;
use crate::startup::handle::Handle;
use crate::startup::identity::{self, IdentityPhase};
use agent_clients::metadata;
use agent_clients::store::Store;
use agent_engine::{Board, Next, Phase, Waker};
use agent_frontends::boot::Boot;
use agent_model::finding::{Code, Finding};
use agent_model::plan::{Instance, NodePlan};
use agent_model::{marks, pki, status, store_layout, text};
use agent_phases::etcd::founding::{FoundingInput, FoundingPhase};
use agent_phases::etcd::members::{MembersPhase, slots};
use agent_phases::etcd::slot::SlotPhase;
use agent_phases::network::dns::private_zone::{self, Reach};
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
            Err(NotFine::Error(finding))
                if finding.code() == Code::NoBootConfig && super::kubelet::discover(ports).await.is_ok() =>
            {
                Err(NotFine::Skipped(NOT_OURS))
            }
            other => other,
        }
    });
    let identity = identity.await;
    let is_foreign = matches!(identity, Err(NotFine::Skipped(_)));

    let configured = async {
        let config = async {
            look(
                ConfigPhase::new(&handle),
                ports,
                &needs(&identity, "boot config")?.output,
            )
            .await
        };
        let config = doctor.in_time(config).await;
        let node = || needs(&config, "config").map(|looked| &looked.output);
        // Our own nodes call only what they need. Another tool's needs are not known, so there both are tried.
        let region = |is_needed: fn(&NodePlan) -> bool| {
            if is_foreign {
                Ok(&needs(&instance, "metadata")?.region)
            } else if is_needed(node()?) {
                Ok(&node()?.instance.region)
            } else {
                Err(NotFine::Skipped("this node does not need it"))
            }
        };
        let ec2 = async {
            let region = region(|node| node.etcd.slots().is_some())?;
            endpoint(ports.ec2.volumes(region, &[marks::USED_TAG.into()]).await)
        };
        let route53 = async {
            let name = "invalid".parse().map_err(NotFine::Unknown)?;
            let region = region(|node| node.network.dns.is_some())?;
            endpoint(ports.route53.zones_named(region, &name).await)
        };
        let (store, ec2, route53, delegation, (slot, records)) = tokio::join!(
            doctor.check("store", async {
                match needs(&identity, "boot config")?.output.boot {
                    Boot::Own(_) => store(ports, node()?).await,
                    Boot::Kops { .. } | Boot::Eks { .. } => Err(NotFine::Skipped("this node has no cluster.toml")),
                }
            }),
            doctor.check("ec2 endpoint", ec2),
            doctor.check("route53 endpoint", route53),
            doctor.check("zone", async { delegation(ports, node()?).await }),
            slot_and_records(doctor, node()),
        );
        let config = Check::of("config", &config, |looked| looked.detail.clone());
        [vec![config, store, ec2, route53], slot, vec![delegation, records]].concat()
    };
    let (credentials, clock, configured) = tokio::join!(
        doctor.check("credentials", async {
            credentials(ports, needs(&instance, "metadata")?, is_foreign).await
        }),
        doctor.check("clock", clock(ports)),
        configured,
    );
    let metadata = Check::of("metadata", &instance, |instance| {
        format!("{} in {}", instance.id, instance.zone)
    });
    let boot = Check::of("boot config", &identity, |looked| {
        let boot = &looked.output.boot;
        match boot.group() {
            Some(group) => format!("group {group} of {boot}"),
            None => boot.to_string(),
        }
    });
    [vec![metadata, credentials, clock, boot], configured].concat()
}

/// What a phase would hand on, and its line of status.
struct Looked<T> {
    output: T,
    detail: String,
}

/// One pass of a phase that observes and decides, but applies nothing.
async fn look<P: Phase>(mut phase: P, ports: &Ports, input: &P::In) -> Checked<Looked<P::Out>> {
    let seen = phase.observe(ports, input).await?;
    let pending = match P::decide(input, &seen) {
        Next::Ready(output, detail) => return Ok(Looked { output, detail }),
        Next::Wait(finding) | Next::Refuse(finding) => return Err(finding.into()),
        Next::Do(changes) => format!("the daemon has yet to {}", text::list(changes.first())),
        Next::DoEach(lists) => format!("the daemon has yet to {}", text::list(lists.iter().flatten().next())),
        Next::LookAgain => "it was changing".into(),
    };
    match P::preview(input, &seen) {
        Some(output) => Ok(Looked {
            output,
            detail: pending,
        }),
        None => Err(NotFine::Unknown(pending)),
    }
}

async fn credentials(ports: &Ports, instance: &Instance, is_foreign: bool) -> Checked {
    let Some(role) = &instance.role else {
        let finding = Finding::new(Code::NoCredentials, "the instance has no IAM role");
        return Err(if is_foreign {
            NotFine::Warning(finding)
        } else {
            NotFine::Error(finding)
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
        .map_err(|fault| NotFine::Unknown(fault.to_string()))?;
    let ours = ports.host.now();
    let difference = ours.duration_since(theirs).unwrap_or_else(|behind| behind.duration());
    let skew = difference.as_secs();
    if skew <= TOLERATED_SKEW_SECONDS {
        return Ok(format!("within {}s of the metadata service's", skew + 1));
    }
    let summary = format!("this node's clock is off by {}", text::duration(skew));
    let finding = Finding::new(Code::ClockWrong, summary)
        .with("this node", status::timestamp(ours))
        .with("the metadata service", status::timestamp(theirs));
    Err(finding.into())
}

/// A refusal also proves DNS, TCP, TLS and the credentials. It is the later checks that need permissions,
/// and they raise an error if the node is held up.
fn endpoint<T>(outcome: PortResult<T>) -> Checked {
    match outcome {
        Ok(_) | Err(Fault { kind: Kind::Denied, .. }) => Ok("reachable, and it knows our credentials".into()),
        Err(Fault {
            kind: Kind::NoCredentials,
            ..
        }) => Err(NotFine::Unknown("there are no credentials to try it with".into())),
        Err(fault) => Err(NotFine::Warning(fault.into())),
    }
}

async fn store(ports: &Ports, node: &NodePlan) -> Checked {
    let joins = async {
        if node.joins_by_token() || node.joins_by_proof() {
            kubelet::fetch(ports, node, store_layout::CA, pki::parse_ca).await?;
        }
        if node.joins_by_token() {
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
    let Some(spec) = &node.network.dns else {
        return Err(NotFine::Skipped("this node publishes no names"));
    };
    let region = &node.instance.region;
    let id = zone::find(ports, region, &spec.zone).await?;
    let zone = ports
        .route53
        .zone(region, &id)
        .await
        .map_err(|fault| zone::explain(fault, &id))?;
    if zone.private {
        return match private_zone::reach(ports, &zone, &node.instance).await {
            Reach::Associated => Ok(format!("{} is private, and associated with this VPC", zone.name)),
            Reach::Resolved => Ok(format!(
                "{} is private, and this node's resolver answers for it",
                zone.name
            )),
            Reach::Unknown => Err(NotFine::Unknown(format!(
                "{} is not associated with this VPC directly, and the resolver did not answer",
                zone.name
            ))),
            Reach::Absent(finding) => Err(finding.into()),
        };
    }
    let Some(delegation) = diagnosis::delegation(ports, &zone).await else {
        return Err(NotFine::Unknown("the parent zone's servers did not answer".into()));
    };
    fail_on(delegation.trouble(&zone))?;
    Ok(format!(
        "{} is delegated to {}",
        zone.name,
        text::list(&zone.name_servers)
    ))
}

async fn slot_and_records(doctor: Doctor<'_>, node: Checked<&Arc<NodePlan>>) -> (Vec<Check>, Check) {
    let ports = doctor.ports;
    let node = || node.clone().cloned();
    let slot = doctor.in_time(async {
        let node = node()?;
        let rosters = if node.is_member() {
            Some(look(MembersPhase::default(), ports, &node).await?.output)
        } else {
            None
        };
        let spec = slots(&node, rosters.as_deref()).ok_or(NotFine::Skipped("this node runs no etcd"))?;
        let held = look(SlotPhase::default(), ports, &(spec, node.clone())).await?;
        if let Some(rosters) = rosters {
            let input = FoundingInput::new(node, held.output.clone(), &rosters);
            look(FoundingPhase::default(), ports, &input).await?;
        }
        Ok(held)
    });
    let slot = slot.await;
    let held = || needs(&slot, "slot").map(|looked| looked.output.clone());
    let volumes = async {
        let node = node()?;
        let input = (Target::of_slot(&node, &held()?), node);
        let nobody = Waker::of::<SlotPhase>(&Board::default());
        Ok(look(VolumesPhase::<ETCD>::new(nobody), ports, &input).await?.detail)
    };
    let records = async {
        let node = node()?;
        let spec = match &node.network.dns {
            Some(spec) if node.has_own_names() => spec.clone(),
            _ => return Err(NotFine::Skipped("this node has no names")),
        };
        let slot = if node.etcd.slots().is_some() {
            Some(held()?)
        } else {
            None
        };
        let input = DnsInput { node, spec, slot };
        Ok(look(DnsPhase::<OWN_NAMES>::default(), ports, &input).await?.detail)
    };
    let (volumes, records) = tokio::join!(doctor.check("volumes", volumes), doctor.check("records", records));
    (
        vec![Check::of("slot", &slot, |looked| looked.detail.clone()), volumes],
        records,
    )
}
