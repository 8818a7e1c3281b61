//! An etcd cluster of one member, in an Auto Scaling group with hooks and a warm pool.

use super::cluster::{SLOW_MACHINES, start};
use super::{Suite, agent_pid, ensure_eq};
use crate::harness::process::eventually;
use crate::lab::Lab;
use crate::lab::etcd::Etcd;
use crate::lab::guest::{Guest, Launch, PATIENCE};
use agent_model::finding::Code;
use agent_ports::paths;
use agent_sim::example;
use anyhow::{Context, Result, ensure};

pub const SUITE: Suite<Vec<Guest>> = Suite {
    name: "handover",
    by_default: false,
    boot: |lab| start(lab, &config(), || Ok(vec![launch(lab, "InService")?])),
    scenarios: &[
        ("launch-hook-waits-for-etcd", launch_hook),
        ("package-is-upgraded", package),
        ("reboot-keeps-the-slot", reboot),
        ("clean-shutdown-hands-over", shutdown),
        ("certificates-run-out", certificates),
        ("termination-hook-waits-for-the-release", termination_hook),
    ],
};

fn config() -> String {
    example::with_hooks(&example::with_dedicated_etcd()).replace(r#"["a", "b", "c"]"#, r#"["a"]"#) + SLOW_MACHINES
}

fn launch(lab: &Lab, target: &'static str) -> Result<Guest> {
    Guest::launch(lab, Launch::from_image("etcd", 'a').without_cloud_init())
        .inspect(|guest| lab.cloud.lock().scale(&guest.id, target, Some("launch")))
}

fn reaches(lab: &Lab, guest: &Guest, state: &str) -> Result<()> {
    guest
        .until(state, |_| lab.cloud.lock().scaling_state(&guest.id) == Some(state))
        .map(drop)
}

fn holder(lab: &Lab) -> Option<String> {
    let mut cloud = lab.cloud.lock();
    let volume = cloud.volume_of("main", 'a');
    cloud
        .ec2
        .volume(&volume)
        .holder()
        .map(|attachment| attachment.instance.clone())
}

fn processes(guest: &Guest) -> Result<String> {
    guest.sh("pgrep -x 'etcd|kubelet|containerd' | sort")
}

/// The volume is withheld from the guest, which is still booting. Otherwise etcd could serve before a heartbeat is due.
fn launch_hook(lab: &Lab, guests: &mut Vec<Guest>) -> Result<()> {
    let guest = &guests[0];
    lab.cloud
        .lock()
        .faults
        .refuse("ec2:AttachVolume", 503, "Unavailable", "Try again later");
    let heartbeats = || {
        let faults = &lab.cloud.lock().faults;
        faults.count("autoscaling:RecordLifecycleActionHeartbeat")
    };
    guest.until("a heartbeat", |_| heartbeats() > 0)?;
    ensure_eq!(lab.cloud.lock().scaling_state(&guest.id), Some("Pending:Wait"));
    lab.cloud.lock().faults.clear();
    reaches(lab, guest, "InService")?;
    Etcd::new(lab)?.put(guest.address, "at-once")?;
    guest.converges().map(drop)
}

fn package(lab: &Lab, guests: &mut Vec<Guest>) -> Result<()> {
    let guest = &guests[0];
    guest.converges()?;
    let (before, agent) = (processes(guest)?, agent_pid(guest)?);
    guest.upload(&lab.place.cache.package(), "/root/agent.deb")?;
    // The lab's shell ignores SIGCHLD, which dpkg cannot work with.
    guest.sh("systemd-run --wait --pipe dpkg --force-confold -i /root/agent.deb")?;
    guest.until("a quiet minute", |status| status.ready && status.uptime_seconds > 45)?;
    ensure!(
        agent_pid(guest)? != agent && before.lines().count() == 3,
        "the agent was not restarted"
    );
    ensure_eq!(processes(guest)?, before);
    Ok(())
}

fn reboot(lab: &Lab, guests: &mut Vec<Guest>) -> Result<()> {
    guests[0].converges()?;
    guests[0].reboot()?;
    guests[0].converges()?;
    ensure_eq!(lab.cloud.lock().faults.count("ec2:DetachVolume"), 0);
    Ok(())
}

/// EC2 says that the first instance is shutting down, and never that it is off. So only its agent can have freed the volume.
fn shutdown(lab: &Lab, guests: &mut Vec<Guest>) -> Result<()> {
    let (mut old, new, etcd) = (guests.remove(0), launch(lab, "Warmed:Running")?, Etcd::new(lab)?);
    old.converges()?;
    let ids = etcd.ids(old.address)?;
    reaches(lab, &new, "Warmed:Running")?;
    new.sh(
        "systemctl is-active containerd; not systemctl is-active kubelet; not agent status | grep 'Not in service'",
    )?;
    lab.cloud.lock().scale(&new.id, "InService", Some("launch"));
    guests.push(new);
    let new = &guests[0];
    let written = etcd.writing_during(lab, "handover", || {
        new.names(Code::SlotHeldUnderHook, &[&old.id])?;
        lab.cloud
            .lock()
            .instances
            .get_mut(&old.id)
            .context("no instance")?
            .state = "shutting-down";
        old.press_power_button()?;
        ensure!(holder(lab) != Some(old.id.clone()), "the volume was not released");
        lab.cloud.lock().instances.remove(&old.id);
        reaches(lab, new, "InService")
    })?;
    ensure_eq!(
        (
            etcd.ids(new.address)?,
            written.difference(&etcd.keys(new.address)?).count()
        ),
        (ids, 0)
    );
    println!("       {} writes were acknowledged meanwhile", written.len());
    // The old address is in the resolver's cache.
    lab.dns.flush_cache()?;
    new.converges().map(drop)
}

/// First they are near their end, and then the machine has been off past it. etcd has to serve with each.
fn certificates(_: &Lab, guests: &mut Vec<Guest>) -> Result<()> {
    let guest = &guests[0];
    guest.converges()?;
    let issued = || {
        guest.sh(&format!(
            "find {} -name '*.crt' -not -name '*ca.crt' -exec sha256sum {{}} +",
            paths::PKI
        ))
    };
    let before = processes(guest)?;
    for days in [300, 800] {
        let old = issued()?;
        guest.sh(&format!(
            "systemctl stop bootstrap-agent; date -s '+{days} days'; systemctl start bootstrap-agent"
        ))?;
        eventually(PATIENCE, "new certificates", || {
            ensure!(
                old.lines().count() > 1 && issued()?.lines().all(|line| !old.contains(line)),
                "some are the same"
            );
            Ok(())
        })?;
        guest.converges()?;
        guest.sh("agent member list | grep healthy")?;
    }
    ensure_eq!(processes(guest)?, before);
    Ok(())
}

fn termination_hook(lab: &Lab, guests: &mut Vec<Guest>) -> Result<()> {
    let guest = &guests[0];
    guest.converges()?;
    lab.cloud.lock().scale(&guest.id, "Terminated", Some("leave"));
    reaches(lab, guest, "Terminated")?;
    ensure_eq!(holder(lab), None);
    guest.sh("not pgrep -x etcd; systemctl restart bootstrap-agent; agent leave --yes")?;
    guest.names(Code::Leaving, &["Auto Scaling is terminating"])
}
