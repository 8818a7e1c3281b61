//! What there is to see of a member: its volume, its files, its own word and its peers'.

use super::reach::addresses;
use super::{EtcdInput, EtcdPhase, LocalMember};
use crate::shared::certificates::Issue;
use crate::shared::filesystem;
use crate::shared::pods::PodLogs;
use agent_clients::etcd::client::{Client, Listed, first_with_quorum};
use agent_clients::etcd::{Member, Roster};
use agent_clients::store::Store;
use agent_engine::Waker;
use agent_model::file::File;
use agent_model::finding::{Code, Finding};
use agent_model::pki::{Holder, Subject, Usage, Wanted};
use agent_model::render::etcd::{IfEmpty, MemberSpec, pki_directory, pod_name};
use agent_ports::names::Label;
use agent_ports::{Content, Ports, paths};
use serde_json::{Value, json};
use std::net::{IpAddr, Ipv4Addr};

pub struct MemberState {
    /// The names at the top of the volume, and in etcd's directory on it.
    pub root: Vec<String>,
    pub directory: Vec<String>,
    /// What the identity file says. It is `Null` if the file is not JSON.
    pub identity: Option<Value>,
    pub has_data: bool,
    /// Its entry in the roster. One that has not started is read anew, since a copy could be from before it did.
    pub entry: Result<Member, Finding>,
    /// What the other members say, if it has yet to join them.
    pub peers: Option<Result<(Client, Vec<Listed>), Finding>>,
    pub issue: Option<Issue>,
    pub config: Option<Content>,
    pub manifest: Option<Content>,
    pub trouble: Option<Finding>,
    pub restart: Restart,
}

/// When the member's manifest may be written, which restarts etcd.
pub enum Restart {
    /// There is nobody to wait for: the member is alone or unhealthy, or has no outdated manifest.
    AtOnce,
    /// All members are healthy. The client asks for this member's turn.
    InTurn(Client),
    /// Another member is not known to be healthy.
    Blocked(Finding),
}

/// Says which cluster and member the data beside it belongs to. This is a stored format. Findings call it the stamp.
pub fn identity(spec: &MemberSpec) -> Value {
    json!({ "format": 1, "token": spec.token, "etcd_cluster": spec.etcd.name, "member": spec.member })
}

pub fn identity_file(spec: &MemberSpec) -> File {
    let content = Content::private(format!("{:#}\n", identity(spec)));
    File::new(format!("{}/member.json", spec.directory()), content)
}

pub async fn at_member(
    ports: &Ports,
    input: &EtcdInput,
    local: &LocalMember,
    phase: &mut EtcdPhase,
) -> Result<MemberState, Finding> {
    let spec = &local.spec;
    let mount_point = paths::mount_point(&spec.volume);
    require_working_volume(ports, spec, &phase.volumes).await?;
    let logs = ports
        .files
        .list(&format!("{}/member/wal", spec.data_directory()))
        .await?;
    let entry = if local.entry.started {
        Ok(local.entry.clone())
    } else {
        fresh_entry(ports, input, spec).await
    };
    let root = ports.files.list(&mount_point).await?;
    let directory = ports.files.list(&spec.directory()).await?;
    let identity = ports.files.read(&identity_file(spec).path).await?;
    let is_joining = entry.as_ref().is_ok_and(|entry| entry.joins && !entry.started);
    let peers = if is_joining {
        Some(ask_others(ports, input, &spec.etcd.name, spec.port, Some(&spec.member)).await)
    } else {
        None
    };
    let issue = match wanted_certificate(input, spec) {
        Some(wanted) => phase
            .verified
            .read(ports, &input.node.instance.id, &wanted)
            .await?
            .err(),
        None => None,
    };
    let config = ports.files.read(&spec.config(&IfEmpty::Exit).path).await?;
    let manifest = ports.files.read(&spec.manifest().path).await?;
    let trouble = health(ports, input, spec, &mut phase.pod_logs).await?;
    let is_outdated = manifest.as_ref().is_some_and(|found| *found != spec.manifest().content);
    let restart = if is_outdated && trouble.is_none() {
        when_to_restart(ports, input, spec)
            .await
            .unwrap_or_else(Restart::Blocked)
    } else {
        Restart::AtOnce
    };
    // Asked again last. An empty directory on the root disk says nothing of the volume.
    require_working_volume(ports, spec, &phase.volumes).await?;
    Ok(MemberState {
        root,
        directory,
        identity: identity.map(|file| serde_json::from_slice(&file.bytes).unwrap_or_default()),
        has_data: logs.iter().any(|name| name.ends_with(".wal")),
        entry,
        peers,
        issue,
        config,
        manifest,
        trouble,
        restart,
    })
}

/// The phase `volumes` does the repairs. This one often notices first.
async fn require_working_volume(ports: &Ports, spec: &MemberSpec, volumes: &Waker) -> Result<(), Finding> {
    let path = paths::mount_point(&spec.volume);
    let mounts = ports.disks.mounts().await?;
    let trouble = match mounts.iter().rfind(|mount| mount.path == path) {
        None => Finding::new(Code::DeviceMissing, format!("{path} is no longer mounted")),
        Some(mount) if filesystem::has_failed(ports, mount).await? => Finding::new(
            Code::DiskUnreadable,
            format!("the filesystem on {} has failed", spec.volume),
        ),
        Some(_) => return Ok(()),
    };
    volumes.wake();
    Err(trouble)
}

fn wanted_certificate(input: &EtcdInput, spec: &MemberSpec) -> Option<Wanted> {
    let (authority, _) = input.keys.etcd.get(&spec.etcd.name)?;
    let mut hosts = vec![spec.host_name(), "localhost".into(), "127.0.0.1".into(), "::1".into()];
    // With its address in its certificate, a member is accepted by peers that still have the old one for its name.
    hosts.extend(input.node.instance.addresses().iter().map(IpAddr::to_string));
    Some(Wanted {
        authority: authority.clone(),
        subject: Subject::new(&*spec.member, None, Usage::Peer(hosts)),
        holder: Holder::pair(&format!("{}/member", pki_directory(&spec.etcd.name))),
    })
}

async fn fresh_entry(ports: &Ports, input: &EtcdInput, spec: &MemberSpec) -> Result<Member, Finding> {
    let roster = Roster::read(ports, &Store::of(&input.node), &spec.etcd.name)
        .await?
        .map(|stored| stored.roster);
    let entry = roster
        .filter(|roster| roster.token == spec.token)
        .and_then(|roster| roster.members.get(&spec.member).cloned());
    entry.filter(|entry| entry.volume == spec.volume).ok_or_else(|| {
        Finding::new(
            Code::EtcdRosterUnusable,
            format!("the store no longer has {} in its roster", spec.host_name()),
        )
    })
}

fn no_quorum(etcd_cluster: &Label, members: &[(Label, Option<IpAddr>)]) -> Finding {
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
    except: Option<&Label>,
) -> Result<(Client, Vec<Listed>), Finding> {
    let members = addresses(ports, &input.node, etcd_cluster).await?;
    let client = input.keys.etcd.get(etcd_cluster).map(|(_, client)| client);
    let others = members.iter().filter(|(member, _)| Some(member) != except);
    let clients: Vec<_> = others
        .filter_map(|(_, address)| Some(client?.at((*address)?, port)))
        .collect();
    first_with_quorum(ports, &clients).await.map_err(|faults| {
        faults.iter().fold(no_quorum(etcd_cluster, &members), |finding, fault| {
            finding.with(&fault.target, fault.cause())
        })
    })
}

/// Fails unless every other member is healthy.
async fn when_to_restart(ports: &Ports, input: &EtcdInput, spec: &MemberSpec) -> Result<Restart, Finding> {
    let name = &spec.etcd.name;
    let members = addresses(ports, &input.node, name).await?;
    // A lone member has nobody to wait for.
    if members.len() <= 1 {
        return Ok(Restart::AtOnce);
    }
    let Some((_, client)) = input.keys.etcd.get(name) else {
        return Ok(Restart::AtOnce);
    };
    for (member, address) in members.iter().filter(|(member, _)| *member != spec.member) {
        let answer = match address {
            Some(address) => client
                .at(*address, spec.port)
                .members(ports)
                .await
                .map_err(|fault| fault.cause()),
            None => Err("no instance holds its volume".into()),
        };
        let summary = format!("etcd cluster {name} must restart here, and member {member} is not healthy");
        answer.map_err(|why| Finding::new(Code::EtcdRestartAwaited, summary).with("error", why))?;
    }
    Ok(Restart::InTurn(client.at(Ipv4Addr::LOCALHOST.into(), spec.port)))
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
    spec: &MemberSpec,
    pod_logs: &mut PodLogs,
) -> Result<Option<Finding>, Finding> {
    let name = &spec.etcd.name;
    let pod = pod_name(name);
    let Ok(reply) = ports.network.get(&spec.health_url()).await else {
        // Without a quorum, the check can take longer than we wait. A serializable check needs no quorum.
        let serializable = format!("{}?serializable=true", spec.health_url());
        if ports.network.get(&serializable).await.is_ok() {
            let finding = no_quorum(name, &addresses(ports, &input.node, name).await?);
            let sign = "it runs, and a read does not end; a slow disk can do that too";
            return Ok(Some(finding.with("sign", sign)));
        }
        let finding = Finding::new(Code::StaticPodFailing, format!("{pod} is not running"));
        return Ok(Some(pod_logs.explain(ports, &pod, &input.node.name, finding).await));
    };
    pod_logs.forget(&pod);
    if reply.status == 200 {
        return Ok(None);
    }
    let body: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
    let reason = body["reason"].as_str().unwrap_or_default();
    let finding = if reason.starts_with("ALARM") {
        Finding::new(Code::EtcdAlarm, format!("etcd cluster {name}: {reason}"))
    } else {
        no_quorum(name, &addresses(ports, &input.node, name).await?).with("etcd says", reason)
    };
    Ok(Some(finding))
}
