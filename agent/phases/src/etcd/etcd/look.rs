//! What there is to see of a member: its volume, its files, its own word and its peers'.

use super::{EtcdInput, EtcdPhase, LocalMember};
use crate::etcd::peers::Addresses;
use crate::shared::certificates::Issue;
use crate::shared::pods::PodLogs;
use agent_clients::etcd::client::{Client, Listed, first_with_quorum};
use agent_clients::etcd::{Member, Roster};
use agent_clients::state;
use agent_clients::store::Store;
use agent_model::etcd_names::host_name;
use agent_model::file::File;
use agent_model::finding::{Code, Finding};
use agent_model::pki::{Holder, Subject, Usage, Wanted};
use agent_model::render::etcd::{IfEmpty, MemberSpec, pki_directory, pod_name};
use agent_ports::names::Label;
use agent_ports::{Content, Ports, paths};
use serde_json::{Value, json};

pub struct MemberState {
    /// The names at the top of the volume, and in etcd's directory on it.
    pub root: Vec<String>,
    pub directory: Vec<String>,
    pub stamp: Option<Value>,
    pub has_data: bool,
    /// Its entry in the roster. One that has not started is read anew, since a copy could be from before it did.
    pub entry: Result<Member, Finding>,
    /// What the other members say, if it has yet to join them.
    pub peers: Option<Result<(Client, Vec<Listed>), Finding>>,
    pub issue: Option<Issue>,
    pub config: Option<Content>,
    pub manifest: Option<Content>,
    pub trouble: Option<Finding>,
    /// If it is healthy and must restart: a way to ask for its turn when all others are healthy too.
    pub restart: Option<Result<Client, Finding>>,
}

/// Says which cluster and member the data beside it belongs to. This is a stored format.
pub fn stamp(seat: &MemberSpec) -> (Value, File) {
    let stamp = json!({ "format": 1, "token": seat.token, "etcd_cluster": seat.etcd.name, "member": seat.member });
    let file = File::new(
        format!("{}/member.json", seat.directory()),
        Content::private(format!("{stamp:#}\n")),
    );
    (stamp, file)
}

pub async fn at_own(
    ports: &Ports,
    input: &EtcdInput,
    own: &LocalMember,
    phase: &mut EtcdPhase,
) -> Result<MemberState, Finding> {
    let (seat, node) = (&own.seat, &input.node);
    let mount_point = paths::mount_point(&seat.volume);
    let logs = ports
        .files
        .list(&format!("{}/member/wal", seat.data_directory()))
        .await?;
    let entry = if own.entry.started {
        Ok(own.entry.clone())
    } else {
        fresh_entry(ports, input, seat).await
    };
    let is_joining = entry.as_ref().is_ok_and(|entry| entry.joins && !entry.started);
    let hosts = [seat.host_name(), "localhost".into(), "127.0.0.1".into(), "::1".into()].into_iter();
    // With its address in its certificate, a member is accepted by peers that still have the old one for its name.
    let hosts = hosts
        .chain(node.instance.addresses().into_iter().map(|address| address.to_string()))
        .collect();
    let wanted = input.keys.etcd.get(&seat.etcd.name).map(|(authority, _)| Wanted {
        authority: authority.clone(),
        subject: Subject::new(&*seat.member, None, Usage::Peer(hosts)),
        holder: Holder::pair(&format!("{}/member", pki_directory(&seat.etcd.name))),
    });
    let mut sight = MemberState {
        restart: None,
        root: ports.files.list(&mount_point).await?,
        directory: ports.files.list(&seat.directory()).await?,
        stamp: ports
            .files
            .read(&stamp(seat).1.path)
            .await?
            .map(|it| serde_json::from_slice(&it.bytes).unwrap_or_default()),
        has_data: logs.iter().any(|name| name.ends_with(".wal")),
        peers: match is_joining {
            true => Some(ask_others(ports, input, &seat.etcd.name, seat.port, Some(&seat.member)).await),
            false => None,
        },
        entry,
        issue: match wanted {
            Some(wanted) => phase.verified.read(ports, &node.instance.id, &wanted).await?.err(),
            None => None,
        },
        config: ports.files.read(&seat.config(&IfEmpty::Exit).path).await?,
        manifest: ports.files.read(&seat.manifest().path).await?,
        trouble: health(ports, input, seat, &mut phase.pod_logs).await?,
    };
    let is_outdated = sight
        .manifest
        .as_ref()
        .is_some_and(|found| *found != seat.manifest().content);
    if is_outdated && sight.trouble.is_none() {
        sight.restart = all_are_healthy(ports, input, seat).await.transpose();
    }
    // Asked last. An empty directory on the root disk says nothing of the volume.
    match ports
        .disks
        .mounts()
        .await?
        .iter()
        .any(|mount| mount.path == mount_point)
    {
        true => Ok(sight),
        false => Err(Finding::new(
            Code::DeviceMissing,
            format!("{mount_point} is no longer mounted"),
        )),
    }
}

async fn fresh_entry(ports: &Ports, input: &EtcdInput, seat: &MemberSpec) -> Result<Member, Finding> {
    let roster = Roster::read(ports, &Store::of(&input.node), &seat.etcd.name)
        .await?
        .map(|stored| stored.roster);
    let entry = roster
        .filter(|roster| roster.token == seat.token)
        .and_then(|it| it.members.get(&seat.member).cloned());
    entry.filter(|entry| entry.volume == seat.volume).ok_or_else(|| {
        Finding::new(
            Code::EtcdRosterUnusable,
            format!("the store no longer has {} in its roster", seat.host_name()),
        )
    })
}

/// The last known addresses of an etcd cluster's members, by their names.
async fn addresses(
    ports: &Ports,
    input: &EtcdInput,
    etcd_cluster: &Label,
) -> Result<Vec<(Label, Option<std::net::IpAddr>)>, Finding> {
    let node = &input.node;
    let known = state::load::<Addresses>(ports, &node.instance.id)
        .await?
        .unwrap_or_default()
        .addresses;
    let members = crate::etcd::members::kept(ports, node)
        .await?
        .remove(etcd_cluster)
        .map(|roster| roster.members);
    let with_address = |member: Label| {
        let address = known.get(&host_name(&node.cluster, etcd_cluster, &member)).copied();
        (member, address)
    };
    Ok(members.unwrap_or_default().into_keys().map(with_address).collect())
}

fn no_quorum(etcd_cluster: &Label, members: &[(Label, Option<std::net::IpAddr>)]) -> Finding {
    let finding = Finding::new(Code::EtcdNoQuorum, format!("etcd cluster {etcd_cluster} has no quorum"));
    members.iter().fold(finding, |finding, (member, address)| {
        let place = address.map_or("no instance holds its volume".into(), |address| {
            format!("last seen at {address}")
        });
        finding.with(format!("member {member}"), place)
    })
}

async fn ask_others(
    ports: &Ports,
    input: &EtcdInput,
    etcd_cluster: &Label,
    port: u16,
    but: Option<&Label>,
) -> Result<(Client, Vec<Listed>), Finding> {
    let members = addresses(ports, input, etcd_cluster).await?;
    let client = input.keys.etcd.get(etcd_cluster).map(|(_, client)| client);
    let others = members.iter().filter(|(member, _)| Some(member) != but);
    let clients: Vec<_> = others
        .filter_map(|(_, address)| Some(client?.at((*address)?, port)))
        .collect();
    first_with_quorum(ports, &clients).await.map_err(|faults| {
        faults.iter().fold(no_quorum(etcd_cluster, &members), |finding, fault| {
            finding.with(&fault.target, fault.cause())
        })
    })
}

/// `None` for a lone member, which has nobody to wait for.
async fn all_are_healthy(ports: &Ports, input: &EtcdInput, seat: &MemberSpec) -> Result<Option<Client>, Finding> {
    let (members, name) = (addresses(ports, input, &seat.etcd.name).await?, &seat.etcd.name);
    let Some((_, client)) = input.keys.etcd.get(name).filter(|_| members.len() > 1) else {
        return Ok(None);
    };
    for (member, address) in members.iter().filter(|(member, _)| *member != seat.member) {
        let answer = match address {
            Some(address) => client
                .at(*address, seat.port)
                .members(ports)
                .await
                .map_err(|fault| fault.cause()),
            None => Err("no instance holds its volume".into()),
        };
        let summary = format!("etcd cluster {name} must restart here, and member {member} is not healthy");
        answer.map_err(|why| Finding::new(Code::EtcdRestartAwaited, summary).with("error", why))?;
    }
    Ok(Some(client.at(std::net::Ipv4Addr::LOCALHOST.into(), seat.port)))
}

pub async fn remote_trouble(ports: &Ports, input: &EtcdInput) -> Result<Option<Finding>, Finding> {
    for (name, remote) in &input.remote {
        let Some(remote) = remote else {
            return Ok(Some(Finding::new(
                Code::EtcdNoQuorum,
                format!("no member has founded etcd cluster {name} yet"),
            )));
        };
        if let Err(finding) = ask_others(ports, input, name, remote.port, None).await {
            return Ok(Some(finding));
        }
    }
    Ok(None)
}

async fn health(
    ports: &Ports,
    input: &EtcdInput,
    seat: &MemberSpec,
    pod_logs: &mut PodLogs,
) -> Result<Option<Finding>, Finding> {
    let (name, pod) = (&seat.etcd.name, pod_name(&seat.etcd.name));
    let reply = match ports.network.get(&seat.health_url()).await {
        Ok(reply) => reply,
        // Without a quorum, the check can take longer than we wait.
        Err(_)
            if ports
                .network
                .get(&format!("{}?serializable=true", seat.health_url()))
                .await
                .is_ok() =>
        {
            let finding = no_quorum(name, &addresses(ports, input, name).await?);
            return Ok(Some(finding.with(
                "sign",
                "it runs, and a read does not end; a slow disk can do that too",
            )));
        }
        Err(_) => {
            let finding = Finding::new(Code::StaticPodFailing, format!("{pod} is not running"));
            return Ok(Some(pod_logs.explain(ports, &pod, &input.node.name, finding).await));
        }
    };
    pod_logs.forget(&pod);
    let body: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
    Ok(match body["reason"].as_str().unwrap_or_default() {
        _ if reply.status == 200 => None,
        alarm if alarm.starts_with("ALARM") => {
            Some(Finding::new(Code::EtcdAlarm, format!("etcd cluster {name}: {alarm}")))
        }
        reason => Some(no_quorum(name, &addresses(ports, input, name).await?).with("etcd says", reason)),
    })
}
