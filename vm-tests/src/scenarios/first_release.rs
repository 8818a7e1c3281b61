//! A cluster that the first release made takes every protection, by the steps in the changelog, while a client writes.

use super::cluster::SLOW_MACHINES;
use super::protections::{self, holds_secret};
use super::{Suite, ensure_eq};
use crate::harness::process::{Run, eventually};
use crate::harness::setup::containers::etcd_image;
use crate::harness::setup::project;
use crate::lab::Lab;
use crate::lab::etcd::Etcd;
use crate::lab::guest::{Guest, Launch, PATIENCE};
use agent_sim::example;
use anyhow::{Context, Result, ensure};
use std::fs;

pub const SUITE: Suite<Vec<Guest>> = Suite {
    name: "first-release",
    by_default: false,
    boot,
    scenarios: &[("first-release-takes-every-protection", |lab, guests| {
        upgrade(lab, guests)
    })],
};

const GROUPS: [&str; 2] = ["control-plane", "nodes"];
const OLD_SECRET: &str = "stored-before-encryption";

/// The lab's registry has only the present default of etcd.
fn config() -> Result<String> {
    let image = format!("[etcd.main]\nimage = {:?}", etcd_image()?);
    let config = example::with_one_volume().replace("[etcd.main]", &image);
    Ok(config + SLOW_MACHINES)
}

fn boot(lab: &Lab) -> Result<Vec<Guest>> {
    let released = lab.place.cache.released_agent();
    let mut cloud = lab.cloud.lock();
    cloud.empty_store(&config()?);
    cloud.destroy_events_volumes();
    for group in GROUPS {
        let policy = fs::read(project(&format!("tests/stored/format-1/policies/{group}.json")))?;
        cloud.iam.given.insert(group.into(), serde_json::from_slice(&policy)?);
    }
    drop(cloud);
    lab.agent_at(&released, "cluster init -").text_from(&config()?)?;
    let image = lab.image_with(&[("/usr/bin/agent".into(), released)])?;
    let launch = |group| {
        let launch = Launch {
            image: Some(image.clone()),
            ..Launch::from_image(group, 'a')
        };
        Guest::launch(lab, launch.without_cloud_init().slowed(lab, 2.0)?)
    };
    GROUPS.into_iter().map(launch).collect()
}

fn is_ready(guest: &Guest) -> Result<()> {
    guest.until("readiness", |status| status.ready).map(drop)
}

/// Waits until the nodes' reports let `agent cluster protect` switch on this protection.
fn protect(lab: &Lab, allowed: &str, expected: &str) -> Result<String> {
    eventually(PATIENCE, expected, || {
        let foreseen = lab.agent(&format!("cluster protect --dry-run {allowed}")).text()?;
        ensure!(
            foreseen.lines().next().is_some_and(|line| line.contains(expected)),
            "{foreseen}"
        );
        Ok(())
    })?;
    lab.agent(&format!("cluster protect {allowed}")).text()
}

fn apply(guest: &Guest) -> Result<()> {
    guest.ask_agent("POST /v1/apply?seconds=600")?;
    let status = guest.until("the end of the trial", |status| {
        status
            .config
            .as_ref()
            .is_some_and(|config| config.on_trial_until.is_none())
    })?;
    ensure_eq!(status.config.context("no config")?.rolled_back, None);
    Ok(())
}

fn install_this_agent(lab: &Lab, guest: &Guest) -> Result<()> {
    let processes = || guest.sh("pgrep -x 'kubelet|containerd|etcd|kube-apiserver'");
    let before = processes()?;
    super::package::install(guest, &lab.place.cache.package())?;
    guest.until("word of the old policy", |status| {
        status.ready && status.findings.iter().any(|finding| finding.code == "policy-outdated")
    })?;
    ensure_eq!(processes()?, before);
    Ok(())
}

fn upgrade(lab: &Lab, guests: &[Guest]) -> Result<()> {
    let [control_plane, worker] = guests else {
        anyhow::bail!("this needs both guests")
    };
    guests.iter().try_for_each(is_ready)?;
    lab.use_api_of(control_plane)?;
    for words in [
        "-n kube-system scale deployment/coredns --replicas 0",
        &format!("create secret generic old --from-literal=key={OLD_SECRET}"),
        "create namespace monitoring",
    ] {
        lab.kubectl(words).text()?;
    }
    eventually(PATIENCE, "a privileged pod", || {
        protections::create_privileged_pod(lab, "monitoring", "")
    })?;
    let etcd = Etcd::new(lab)?;
    ensure!(
        holds_secret(&etcd, control_plane, "old", OLD_SECRET)?,
        "it is encrypted already"
    );

    let written = etcd.writing_during(lab, "upgrade", || {
        guests.iter().try_for_each(|guest| install_this_agent(lab, guest))?;
        let refusal = lab
            .agent("cluster protect")
            .text()
            .err()
            .context("it went ahead of the policies")?;
        ensure!(refusal.to_string().contains("agent iam-policy"), "{refusal}");
        lab.cloud.lock().iam.given.clear();

        let said = protect(
            lab,
            "--allow kubelet-hardening --allow short-tokens",
            "network-policy-guard",
        )?;
        println!("{said}");
        ensure!(
            said.contains("in namespace monitoring, privileged: privileged"),
            "{said}"
        );
        lab.kubectl("label namespace monitoring pod-security.kubernetes.io/enforce=privileged")
            .text()?;
        protect(lab, "", "pod-security")?;
        guests.iter().try_for_each(apply)?;
        protect(lab, "", "no-join-token, secrets-encryption")?;
        apply(control_plane)?;
        guests.iter().try_for_each(|guest| guest.converges().map(drop))
    })?;
    ensure_eq!(written.difference(&etcd.keys(control_plane.address)?).count(), 0);
    println!("       {} writes were acknowledged meanwhile", written.len());

    eventually(PATIENCE, "the old Secret's encryption", || {
        ensure!(
            !holds_secret(&etcd, control_plane, "old", OLD_SECRET)?,
            "it is in plain text"
        );
        Ok(())
    })?;
    ensure_eq!(protections::secret(lab, "old")?, OLD_SECRET);
    ensure_eq!(lab.agent("cluster protect").text()?, "No protection is pending.");
    control_plane.sh("not test -e /etc/kubernetes/super-admin.conf")?;
    protections::api_refuses(lab, control_plane)?;
    protections::worker_is_only_itself(lab, control_plane, worker)
}
