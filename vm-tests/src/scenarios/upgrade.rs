//! A cluster goes to the next minor version of Kubernetes, by `agent cluster rollout --replace`.

use super::cluster::{SLOW_MACHINES, slow_machines_before_1_34, start, verify};
use super::member::ready_node;
use super::{Suite, ensure_eq};
use crate::harness::process::{Run, eventually};
use crate::harness::setup::{KUBERNETES, OLDER_KUBERNETES};
use crate::lab::Lab;
use crate::lab::guest::{Guest, Launch, PATIENCE};
use agent_sim::example;
use anyhow::{Context, Result, ensure};
use std::path::PathBuf;

pub const SUITE: Suite<Vec<Guest>> = Suite {
    name: "upgrade",
    by_default: false,
    boot,
    scenarios: &[("next-minor-version", next_minor)],
};

pub const GROUPS: [&str; 2] = ["control-plane", "nodes"];

pub fn tuned_config(version: &str) -> String {
    let tuning = if version.starts_with("1.33.") {
        slow_machines_before_1_34()
    } else {
        SLOW_MACHINES.into()
    };
    example::with_one_member().replace(KUBERNETES, version) + &tuning
}

/// At its own pace, an emulated API server cannot take on a running cluster and answer kubeadm in time.
pub fn launch(lab: &Lab, group: &str, image: Option<PathBuf>) -> Result<Guest> {
    let launch = Launch {
        image,
        ..Launch::from_image(group, 'a')
    }
    .without_cloud_init();
    Guest::launch(lab, launch.slowed(lab, 2.0)?)
}

fn boot(lab: &Lab) -> Result<Vec<Guest>> {
    let image = Some(lab.image_with_kubernetes(OLDER_KUBERNETES)?);
    start(lab, &tuned_config(OLDER_KUBERNETES), || {
        GROUPS.iter().map(|group| launch(lab, group, image.clone())).collect()
    })
}

/// By the API server's account, and the store's.
pub fn runs(lab: &Lab, guests: &[Guest], version: &str) -> Result<()> {
    guests.iter().try_for_each(|guest| guest.converges().map(drop))?;
    lab.use_api_of(&guests[0])?;
    eventually(PATIENCE, version, || {
        let proxy = lab
            .kubectl("get -n kube-system daemonset/kube-proxy -o jsonpath={..image}")
            .text()?;
        let (server, stored) = (
            lab.kubectl("get --raw /version").text()?,
            lab.cloud.lock().stored("versions.json"),
        );
        let stored = stored.unwrap_or_default();
        ensure!(
            [&proxy, &server, &stored]
                .iter()
                .all(|account| account.contains(version)),
            "{proxy}\n{server}\n{stored}"
        );
        Ok(())
    })?;
    for guest in guests {
        let node = eventually(PATIENCE, "a Ready Node", || ready_node(lab, guest))?;
        ensure_eq!(node["status"]["nodeInfo"]["kubeletVersion"], format!("v{version}"));
    }
    Ok(())
}

fn next_minor(lab: &Lab, guests: &mut Vec<Guest>) -> Result<()> {
    runs(lab, guests, OLDER_KUBERNETES)?;
    lab.kubectl("create configmap precious --from-literal=key=value")
        .text()?;
    let precious = || {
        lab.kubectl("get configmap/precious -o jsonpath={.metadata.uid},{.data}")
            .text()
    };
    let before = precious()?;
    let refusal = lab
        .agent("cluster publish -")
        .text_from(&tuned_config("1.35.0"))
        .err()
        .context("it skipped a version")?;
    ensure!(refusal.to_string().contains("one minor version at a time"), "{refusal}");
    lab.agent("cluster publish -").text_from(&tuned_config(KUBERNETES))?;
    let rollout = lab.agent("cluster rollout --replace --yes");
    let said = lab.scaling_during(rollout, (guests, &|group| launch(lab, group, None)), |_| Ok(()))?;
    ensure!(said.contains("saved backups/main/"), "it took no backup first");
    runs(lab, guests, KUBERNETES)?;
    ensure_eq!(precious()?, before);
    verify(lab, guests, |fact| println!("       {fact}"))
}
