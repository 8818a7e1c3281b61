//! A control-plane node that cannot come up names the cause, and heals once that is repaired.

use super::{Suite, ensure_eq, heals};
use crate::cloud::dns::{PARENT, PARENTS_OWN_SERVER};
use crate::harness::process::eventually;
use crate::harness::setup::{KUBERNETES, OLDER_KUBERNETES};
use crate::lab::Lab;
use crate::lab::guest::{Guest, Launch, PATIENCE};
use agent_model::finding::Code;
use agent_ports::paths;
use agent_sim::cloud::{ACCOUNT, Cloud, REGION, ROLE};
use agent_sim::example;
use anyhow::{Context, Result, anyhow, ensure};

pub const SUITE: Suite = Suite {
    name: "diagnosis",
    by_default: false,
    boot,
    scenarios: &[
        ("more-instances-than-slots", more_instances),
        ("free-slot-in-another-zone", other_zone),
        ("s3-denied", s3_denied),
        ("kms-denied", kms_denied),
        ("parent-has-no-ns-records", no_delegation),
        ("parent-lists-its-own-name-servers", wrong_delegation),
        ("cached-nxdomain", cached_nxdomain),
        ("two-clusters-in-one-zone", two_clusters),
        ("zone-does-not-contain-the-name", wrong_zone),
        ("kubelet-newer-than-api-server", newer_kubelet),
        ("no-secret-gets-out", secrets),
    ],
};

fn config() -> String {
    example::CONFIG.replace(
        "[cni]",
        "[status]\nreport_to_store = true\nmetrics_listen = \"0.0.0.0:9181\"\n\n[cni]",
    )
}

fn boot(lab: &Lab) -> Result<Guest> {
    let user_data = example::user_data("control-plane") + "  - [echo, s3cr3t-in-user-data]\n";
    let guest = Guest::launch(
        lab,
        Launch {
            user_data: Some(user_data.into()),
            ..Launch::by_cloud_config("")
        },
    )?;
    guest.converges()?;
    Ok(guest)
}

/// Takes away the node's slot, records, state and caches, lets `spoil` inject its fault, and starts the agent.
fn start_afresh(lab: &Lab, guest: &Guest, spoil: impl FnOnce(&mut Cloud) -> Result<()>) -> Result<()> {
    guest
        .sh("systemctl stop bootstrap-agent; umount -q /mnt/master-* || true; rm -f /var/lib/bootstrap-agent/*.json")?;
    lab.cloud.lock().ec2.release_all(&guest.id);
    eventually(PATIENCE, "the unplug", || guest.sh("[ $(lsblk -dn | wc -l) = 1 ]"))?;
    let mut cloud = lab.cloud.lock();
    for name in ["etcd-a", "etcd-events-a"] {
        ["A", "TXT"]
            .iter()
            .for_each(|kind| cloud.route53.first_zone().remove(&example::record(name), kind));
    }
    cloud.store("cluster.toml", config());
    cloud.faults.calls.clear();
    drop(cloud);
    lab.dns.flush_cache()?;
    spoil(&mut lab.cloud.lock())?;
    guest
        .sh("resolvectl flush-caches; systemctl start bootstrap-agent")
        .map(drop)
}

/// Gives members' slots to instances that exist only in the cloud's books, and returns their ids.
fn occupy(cloud: &mut Cloud, members: &str) -> Result<Vec<String>> {
    let take = |member: char| {
        let (volume, holder) = (
            cloud.volume_of("main", member),
            cloud.launch(member as u16, member, None).id.clone(),
        );
        cloud
            .attach(&volume, &holder, "/dev/sdf")
            .map_err(|error| anyhow!(error.message))?;
        Ok(holder)
    };
    members.chars().map(take).collect()
}

fn slots_are_taken(lab: &Lab, guest: &Guest, members: &str, code: Code, evidence: &str) -> Result<()> {
    let mut holders = Vec::new();
    start_afresh(lab, guest, |cloud| occupy(cloud, members).map(|ids| holders = ids))?;
    heals(guest, code, &[evidence, &format!("held by {}", holders[0])], || {
        ensure_eq!(lab.cloud.lock().faults.count("route53:"), 0);
        let marker = format!("[{}]", code.id());
        eventually(60, "the console", || {
            guest
                .console()?
                .contains(&marker)
                .then_some(())
                .context("it says nothing")
        })?;
        eventually(60, "the report in the store", || {
            let shown = lab.agent("cluster status").output()?.stdout;
            String::from_utf8_lossy(&shown)
                .find(&format!("error{marker}"))
                .context("it does not show")
        })?;
        guest.sh(&format!(
            "curl -sSf http://{}:9181/metrics | grep '{}'",
            guest.address,
            code.id()
        ))?;
        holders.iter().for_each(|holder| lab.cloud.lock().terminate(holder));
        Ok(())
    })
}

fn more_instances(lab: &Lab, guest: &mut Guest) -> Result<()> {
    slots_are_taken(lab, guest, "abc", Code::NoFreeSlot, "more instances than members")
}

fn other_zone(lab: &Lab, guest: &mut Guest) -> Result<()> {
    slots_are_taken(lab, guest, "ab", Code::SlotInOtherZone, "c in us-west-2c")
}

fn s3_refuses(lab: &Lab, guest: &Guest, message: &str, code: Code, action: &str) -> Result<()> {
    start_afresh(lab, guest, |cloud| {
        Ok(_ = cloud.faults.refuse("s3:GetObject", 403, "AccessDenied", message))
    })?;
    heals(
        guest,
        code,
        &[
            action,
            "s3://example-state/demo/cluster.toml",
            ROLE,
            crate::cloud::aws::REQUEST_ID,
        ],
        || {
            lab.cloud.lock().faults.clear();
            Ok(())
        },
    )
}

fn s3_denied(lab: &Lab, guest: &mut Guest) -> Result<()> {
    s3_refuses(lab, guest, "Access Denied", Code::StoreDenied, "s3:GetObject")
}

fn kms_denied(lab: &Lab, guest: &mut Guest) -> Result<()> {
    s3_refuses(
        lab,
        guest,
        "User is not authorized to perform: kms:Decrypt on the resource",
        Code::StoreKeyDenied,
        "kms:Decrypt",
    )
}

fn parent_lists(lab: &Lab, guest: &Guest, servers: &[String], shown: &str) -> Result<()> {
    lab.dns.delegate(servers)?;
    start_afresh(lab, guest, |_| Ok(()))?;
    let own = lab.cloud.lock().route53.first_zone().zone.name_servers.clone();
    heals(
        guest,
        Code::ZoneNotDelegated,
        &[&format!("NS in {PARENT}: {shown}"), &own.join(", ")],
        || {
            ensure_eq!(
                lab.cloud
                    .lock()
                    .route53
                    .first_zone()
                    .listed(&example::record("etcd-a"), "A"),
                [guest.address.to_string()]
            );
            ensure_eq!(lab.dns.resolve(&example::record("etcd-a"))?.len(), 0);
            lab.dns.delegate(&own)
        },
    )
}

fn no_delegation(lab: &Lab, guest: &mut Guest) -> Result<()> {
    parent_lists(lab, guest, &[], "none")
}

fn wrong_delegation(lab: &Lab, guest: &mut Guest) -> Result<()> {
    parent_lists(lab, guest, &[PARENTS_OWN_SERVER.into()], PARENTS_OWN_SERVER)
}

/// Something looks the name up just before Route 53 serves it.
fn cached_nxdomain(lab: &Lab, guest: &mut Guest) -> Result<()> {
    start_afresh(lab, guest, |_| Ok(()))?;
    ensure_eq!(lab.dns.resolve(&example::record("etcd-a"))?.len(), 0);
    heals(
        guest,
        Code::RecordCached,
        &["is cached as missing for", "more seconds"],
        || Ok(()),
    )
}

fn two_clusters(lab: &Lab, guest: &mut Guest) -> Result<()> {
    let (name, mark) = (
        example::record("etcd-a"),
        "\"heritage=bootstrap-agent,format=1,cluster=other.example.com,owner=member/a\"",
    );
    start_afresh(lab, guest, |cloud| {
        [("A", "172.20.9.9"), ("TXT", mark)]
            .iter()
            .for_each(|(kind, value)| cloud.route53.first_zone().set(&name, kind, &[value]));
        Ok(())
    })?;
    heals(
        guest,
        Code::RecordForeign,
        &["172.20.9.9", "cluster=other.example.com"],
        || {
            ensure_eq!(lab.cloud.lock().faults.count("route53:Change"), 0);
            ["A", "TXT"]
                .iter()
                .for_each(|kind| lab.cloud.lock().route53.first_zone().remove(&name, kind));
            Ok(())
        },
    )
}

fn wrong_zone(lab: &Lab, guest: &mut Guest) -> Result<()> {
    start_afresh(lab, guest, |cloud| {
        let id = cloud.route53.create_zone("example.net", false).zone.id.clone();
        cloud.edit_config(
            "zone = \"demo.example.com\"",
            &format!("zone_id = \"/hostedzone/{id}\""),
        );
        Ok(())
    })?;
    heals(
        guest,
        Code::NameOutsideZone,
        &["etcd-a.internal.demo.example.com", "example.net"],
        || {
            lab.cloud.lock().store("cluster.toml", config());
            Ok(())
        },
    )
}

fn newer_kubelet(lab: &Lab, guest: &mut Guest) -> Result<()> {
    let control_plane = lab.control_plane.as_ref().context("the lab has no control plane")?;
    let switch_api_server = |version| control_plane.restart_api_server(&lab.place, version, "");
    switch_api_server(OLDER_KUBERNETES)?;
    start_afresh(lab, guest, |_| Ok(()))?;
    let evidence = format!("kubelet {KUBERNETES} is newer than the API server, {OLDER_KUBERNETES}");
    heals(guest, Code::VersionSkew, &[&evidence], || switch_api_server(KUBERNETES))
}

/// Plants every kind of secret, has a failing kubelet print some, and looks wherever the agent speaks.
fn secrets(lab: &Lab, guest: &mut Guest) -> Result<()> {
    let key = guest.sh(&format!(
        "sed -n '/BEGIN.*PRIVATE KEY/,/END/p' {} | grep -v ^-",
        paths::KUBELET_CERTIFICATE
    ))?;
    guest.sh(&format!(
        "echo HTTPS_PROXY=http://me:s3cr3t-proxy@127.0.0.1:1 >> {}
         printf '#!/bin/sh\\n[ $1 = --version ] && exec /usr/bin/kubelet $1\\ngrep -A4 BEGIN.*PRIVATE {}; echo using {}; sleep 1; exit 1\\n' > /usr/local/bin/kubelet
         chmod +x /usr/local/bin/kubelet; rm {}",
        paths::ENVIRONMENT,
        paths::KUBELET_CERTIFICATE,
        example::TOKEN,
        paths::KUBECONFIG,
    ))?;
    start_afresh(lab, guest, |cloud| {
        let table = "[containerd.config.plugins.\"io.containerd.grpc.v1.cri\".registry.configs.mirror.auth]";
        cloud.edit_config("[cni]", &format!("{table}\npassword = \"s3cr3t-registry\"\n[cni]"));
        Ok(())
    })?;
    heals(
        guest,
        Code::UnitFailing,
        &["kubelet.service", "log: using lab001."],
        || {
            eventually(60, "the console", || {
                guest
                    .console()?
                    .contains("using lab001.")
                    .then_some(())
                    .context("it says nothing")
            })?;
            let bundle = guest.sh("cd $(mktemp -d); agent bundle --out b.tgz; tar tf b.tgz; tar xOf b.tgz")?;
            for expected in [
                "/status.json",
                "/doctor.json",
                "/cluster.toml",
                "/journal/kubelet.service.log",
                "password = [removed]",
            ] {
                ensure!(bundle.contains(expected), "the bundle lacks {expected}");
            }
            let path = format!("status/arn:aws:ec2:{REGION}:{ACCOUNT}:instance/{}.json", guest.id);
            let report = lab.cloud.lock().stored(&path).context("there is no report")?;
            let outputs = [
            ("bundle", bundle),
            ("journal", guest.sh("journalctl -u bootstrap-agent -o json --all")?),
            ("status", guest.sh("agent status || agent status --json || agent doctor || agent plan || systemctl status bootstrap-agent")?),
            ("metrics", guest.sh(&format!("curl -sSf --unix-socket {} http://localhost/v1/metrics", paths::SOCKET))?),
            ("console", guest.console()?.lines().filter(|line| line.contains("bootstrap-agent")).collect()),
            ("report", report),
        ];
            for (name, text) in outputs {
                for secret in [
                    "s3cr3t",
                    "lab-secret-access-key",
                    "lab-session-token",
                    "lab-metadata-token",
                ]
                .into_iter()
                .chain(key.lines())
                {
                    ensure!(!text.contains(secret), "the {name} holds {secret}");
                }
            }
            guest.sh("rm /usr/local/bin/kubelet").map(drop)
        },
    )
}
