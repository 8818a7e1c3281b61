//! Three members, and what becomes of them. In one suite they run only etcd, and in the other whole control planes.

use super::cluster::{SLOW_MACHINES, start};
use super::{Suite, ensure_eq, heals};
use crate::harness::process::{Run, eventually};
use crate::lab::Lab;
use crate::lab::etcd::Etcd;
use crate::lab::guest::{Guest, Launch, PATIENCE};
use agent_model::finding::Code;
use agent_model::status::State;
use agent_ports::paths;
use agent_sim::example;
use anyhow::{Context, Result, ensure};
use serde_json::json;
use std::collections::BTreeSet;
use std::time::Duration;

pub const ETCD: Suite<Vec<Guest>> = Suite {
    name: "etcd",
    by_default: false,
    boot: |lab| boot(lab, "etcd"),
    scenarios: &[
        ("quorum-in-any-order", quorum),
        ("members-restart-in-turn", in_turn),
        ("each-member-is-replaced", |lab, members| {
            replace_each(lab, members, "etcd")
        }),
        ("no-disk-no-etcd", no_disk),
        ("member-loses-its-disk", lost_disk),
        ("restore-onto-blank-volumes", restore),
        ("member-is-removed", removed),
    ],
};

pub const CONTROL_PLANES: Suite<Vec<Guest>> = Suite {
    name: "control-planes",
    by_default: false,
    boot: |lab| boot(lab, "control-plane"),
    scenarios: &[("each-control-plane-is-replaced", |lab, members| {
        replace_each(lab, members, "control-plane")
    })],
};

const MEMBERS: [char; 3] = ['a', 'b', 'c'];

fn launch(lab: &Lab, group: &str, member: char) -> Result<Guest> {
    // At their own pace, three emulated API servers on two cores miss every deadline.
    let launch = Launch::from_image(group, member).without_cloud_init();
    Guest::launch(
        lab,
        if group == "etcd" {
            launch
        } else {
            launch.slowed(lab, 3.0)?
        },
    )
}

/// They are in the order of their names, and were launched in the opposite one.
fn boot(lab: &Lab, group: &str) -> Result<Vec<Guest>> {
    let more = if group == "etcd" {
        "[groups.etcd]\nrole = \"etcd\"\n[backups]\nevery = \"30s\"\nkeep = 2\nkeep_hourly = 0\nkeep_daily = 0"
    } else {
        ""
    };
    let config = example::CONFIG.replace(example::EVENTS, more) + SLOW_MACHINES;
    // No scenario here needs the add-ons' pods, and three guests share the host's cores.
    let config = config
        .replace("daemonset,deployment,endpointslice,", "")
        .replace("control-plane.kubelet_flags", &format!("{group}.kubelet_flags"));
    lab.cloud.lock().destroy_events_volumes();
    let mut members = start(lab, &config, || {
        MEMBERS.iter().rev().map(|member| launch(lab, group, *member)).collect()
    })?;
    members.reverse();
    all_converge(&members).map(|()| members)
}

fn all_converge(members: &[Guest]) -> Result<()> {
    members.iter().try_for_each(|member| member.converges().map(drop))
}

fn quorum(lab: &Lab, members: &mut Vec<Guest>) -> Result<()> {
    let etcd = Etcd::new(lab)?;
    let ids = etcd.ids(members[0].address)?;
    ensure_eq!(Vec::from_iter(ids.keys()), ["a", "b", "c", "the cluster"]);
    etcd.put(members[0].address, "first")?;
    for member in members.iter() {
        ensure_eq!(etcd.ids(member.address)?, ids);
        ensure!(
            etcd.keys(member.address)?.contains("first"),
            "{} lacks the write",
            member.id
        );
    }
    members[0]
        .sh("agent member list; not curl -sSk https://127.0.0.1:2379/version; not test -e /etc/kubernetes/pki/ca.key")
        .map(drop)
}

/// Two take a new setting at the same moment.
fn in_turn(lab: &Lab, members: &mut Vec<Guest>) -> Result<()> {
    let config = lab.cloud.lock().stored("cluster.toml").context("no config")?;
    lab.agent("cluster publish -")
        .text_from(&config.replace("election-timeout = 5000", "election-timeout = 6000"))?;
    let (pair, mut restarts) = (&members[..2], Vec::new());
    for member in pair {
        member.sh("agent apply --timeout 15m &> /run/applied &")?;
    }
    for member in pair {
        eventually(2 * PATIENCE, "the trial's end", || {
            member.sh("grep 'ready with the new config' /run/applied")
        })?;
        restarts.push(
            member
                .sh(&format!("stat -c %Y {}/etcd-main.yaml", paths::STATIC_PODS))?
                .parse::<u64>()?,
        );
    }
    ensure!(
        restarts[0].abs_diff(restarts[1]) > 100,
        "they restarted at {restarts:?}"
    );
    Ok(())
}

/// The processes that must not restart.
fn servers(guest: &Guest) -> Result<String> {
    guest.sh("cat /proc/sys/kernel/random/boot_id; pgrep -x 'etcd|kube-apiserver' | sort")
}

/// Route 53 is late and the resolver has the old address, until the new instance has its quorum.
fn replace_each(lab: &Lab, members: &mut [Guest], group: &str) -> Result<()> {
    let etcd = Etcd::new(lab)?;
    let ids = etcd.ids(members[0].address)?;
    let written = etcd.writing_during(lab, "replace", || {
        for (index, member) in MEMBERS.into_iter().enumerate() {
            let survivors = |all: &[Guest]| {
                all.iter()
                    .enumerate()
                    .filter(|it| it.0 != index)
                    .map(|it| servers(it.1))
                    .collect()
            };
            let (before, name): (Result<Vec<_>>, _) = (survivors(members), example::record(&format!("etcd-{member}")));
            let old = [members[index].address.to_string()];
            ensure_eq!(lab.dns.resolve(&name)?, old);
            lab.cloud.lock().route53.sync_delay = Duration::from_secs(3600);
            members[index].terminate(lab)?;
            members[index] = launch(lab, group, member)?;
            let new = &members[index];
            new.until("a quorum", |status| {
                status
                    .phases
                    .iter()
                    .any(|it| it.name == "etcd" && it.state == State::Ready)
            })?;
            eventually(120, "a write through the new member", || {
                etcd.put(new.address, "through")
            })?;
            ensure_eq!(lab.dns.resolve(&name)?, old);
            lab.cloud.lock().route53.catch_up(Duration::from_secs(3));
            lab.dns.flush_cache()?;
            all_converge(members)?;
            ensure_eq!(lab.dns.resolve(&name)?, [new.address.to_string()]);
            ensure_eq!(etcd.ids(new.address)?, ids);
            ensure_eq!(survivors(members)?, before?);
            println!("       {member} moved from {} to {}", old[0], new.address);
        }
        Ok(())
    })?;
    println!("       {} writes were acknowledged meanwhile", written.len());
    has_all(&etcd, members, &written)?;
    if group == "control-plane" {
        serve_as_one(lab, members)
    } else {
        Ok(())
    }
}

fn has_all(etcd: &Etcd, members: &[Guest], written: &BTreeSet<String>) -> Result<()> {
    for member in members {
        ensure_eq!(written.difference(&etcd.keys(member.address)?).count(), 0);
    }
    Ok(())
}

/// The API's name, the Nodes and the routes are all those of the present instances, and no others.
fn serve_as_one(lab: &Lab, members: &[Guest]) -> Result<()> {
    let addresses = BTreeSet::from_iter(members.iter().map(|member| member.address.to_string()));
    ensure_eq!(
        BTreeSet::from_iter(
            lab.cloud
                .lock()
                .route53
                .first_zone()
                .listed(&example::record("api"), "A")
        ),
        addresses
    );
    lab.use_api_of(&members[0])?;
    eventually(PATIENCE, "the clean-up", || {
        let nodes = lab.kubectl("get nodes -o jsonpath={.items[*].metadata.name}").text()?;
        ensure_eq!(
            BTreeSet::from_iter(nodes.split(' ')),
            BTreeSet::from_iter(members.iter().map(|it| it.id.as_str()))
        );
        ensure_eq!(lab.cloud.lock().vpc.routes.values().flatten().count(), 3);
        Ok(())
    })
}

fn no_disk(lab: &Lab, members: &mut Vec<Guest>) -> Result<()> {
    let (guest, volume) = (&members[0], lab.cloud.lock().volume_of("main", 'a'));
    guest.sh("systemctl mask --now bootstrap-agent")?;
    guest.reboot()?;
    lab.cloud.lock().ec2.release(&volume);
    eventually(PATIENCE, "a normal boot", || {
        guest.sh("systemctl is-active multi-user.target kubelet")
    })?;
    eventually(PATIENCE, "kubelet's refusal", || {
        guest.sh("journalctl -b -u kubelet | grep 'hostPath type check failed'")
    })?;
    guest.sh(&format!(
        "not pgrep -x etcd; [ -z \"$(ls -A {})\" ]",
        paths::mount_point(&volume)
    ))?;
    // Even a directory on the root disk is not enough.
    guest.sh(&format!("mkdir {}/etcd", paths::mount_point(&volume)))?;
    eventually(PATIENCE, "etcd's refusal", || {
        guest.sh("grep -r 'config.yaml: no such file' /var/log/pods")
    })?;
    guest.sh(&format!("not test -e {}/etcd/data", paths::mount_point(&volume)))?;
    guest.sh("systemctl unmask bootstrap-agent; systemctl start bootstrap-agent")?;
    all_converge(members)
}

fn lost_disk(lab: &Lab, members: &mut Vec<Guest>) -> Result<()> {
    let etcd = Etcd::new(lab)?;
    let before = etcd.ids(members[0].address)?;
    let written = etcd.writing_during(lab, "lost", || {
        members[2].terminate(lab)?;
        let lost = lab.cloud.lock().renew_volume("main", 'c');
        lab.cloud.lock().ec2.delete(&lost);
        members[2] = launch(lab, "etcd", 'c')?;
        heals(
            &members[2],
            Code::EtcdDiskLost,
            &[&lost, "agent cluster member replace c"],
            || {
                members[2].sh("not pgrep -x etcd; not grep /mnt/master /proc/mounts")?;
                ensure_eq!(etcd.ids(members[0].address)?, before);
                members[2].sh("agent member replace c").map(drop)
            },
        )
    })?;
    let after = etcd.ids(members[2].address)?;
    ensure_eq!(
        Vec::from_iter(after.keys().filter(|name| after.get(*name) != before.get(*name))),
        ["c"]
    );
    has_all(&etcd, members, &written)
}

/// Two members are gone for good. The third lives on, and has to be fenced off.
fn restore(lab: &Lab, members: &mut Vec<Guest>) -> Result<()> {
    let etcd = Etcd::new(lab)?;
    let number = |value: &serde_json::Value| {
        value
            .as_str()
            .and_then(|it| it.parse::<u64>().ok())
            .context("no number")
    };
    let revision = number(&etcd.put(members[0].address, "saved")?["header"]["revision"])?;
    let (saved, before) = (etcd.keys(members[0].address)?, etcd.ids(members[0].address)?);
    let backups = || lab.agent("cluster backups").text();
    // One may be under way. Of two newer ones, the second began after the write.
    let old = backups()?;
    eventually(PATIENCE, "two new backups, and no old one", || {
        let now = backups()?;
        ensure!(
            now.lines().count() == 2 && now.lines().all(|line| !old.contains(line)),
            "{now}"
        );
        Ok(())
    })?;
    let mut survivor = members.remove(0);
    members.drain(..).try_for_each(|mut member| member.terminate(lab))?;
    survivor.names(Code::EtcdNoQuorum, &["member b"])?;
    MEMBERS
        .iter()
        .for_each(|member| _ = lab.cloud.lock().renew_volume("main", *member));
    lab.agent("cluster restore --yes").text()?;
    survivor.names(Code::EtcdVolumeSuperseded, &["no longer member a"])?;
    eventually(PATIENCE, "the fence", || {
        survivor.sh("not pgrep -x etcd; ls /mnt/master-*/etcd/data/member/wal/*.wal")
    })?;
    survivor.terminate(lab)?;
    *members = MEMBERS
        .iter()
        .map(|member| launch(lab, "etcd", *member))
        .collect::<Result<_>>()?;
    all_converge(members)?;
    has_all(&etcd, members, &saved)?;
    ensure!(
        etcd.ids(members[0].address)?["the cluster"] != before["the cluster"],
        "the cluster has its old id"
    );
    let now = number(&etcd.put(members[1].address, "after")?["header"]["revision"])?;
    ensure!(
        now > revision + 1_000_000_000,
        "the revision went from {revision} to {now}"
    );
    let history = etcd.call(
        members[1].address,
        "kv/range",
        json!({ "key": "AA==", "revision": revision }),
    );
    ensure!(history.is_err(), "an old revision is not compacted");
    Ok(())
}

fn removed(lab: &Lab, members: &mut Vec<Guest>) -> Result<()> {
    members[0].sh("agent member remove c --yes")?;
    let ids = Etcd::new(lab)?.ids(members[0].address)?;
    ensure_eq!(Vec::from_iter(ids.keys()), ["a", "b", "the cluster"]);
    eventually(PATIENCE, "the pod's removal", || {
        members[2].sh("not test -e /etc/kubernetes/manifests/etcd-main.yaml")
    })?;
    let refused = members[0].sh("not agent member add c")?;
    ensure!(refused.contains("joins on a new volume"), "{refused}");
    all_converge(&members[..2])
}
