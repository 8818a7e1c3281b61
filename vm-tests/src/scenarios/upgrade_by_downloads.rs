//! Kubernetes is upgraded with no new image: kubelet and kubeadm are `binaries`, and each upgrade is one command.

use super::cluster::{run_pod, start};
use super::upgrade::{GROUPS, launch, runs, tuned_config};
use super::{Suite, ensure_eq};
use crate::cloud::downloads;
use crate::harness::process::Run;
use crate::harness::setup::containers::programs_of_tag;
use crate::harness::setup::{EARLIER_PATCH, KUBERNETES, OLDER_KUBERNETES};
use crate::lab::Lab;
use crate::lab::guest::Guest;
use agent_model::text::sha256_hex;
use agent_sim::example;
use anyhow::{Result, ensure};
use std::fs;
use std::path::PathBuf;

pub const SUITE: Suite<Vec<Guest>> = Suite {
    name: "upgrade-by-downloads",
    by_default: false,
    boot,
    scenarios: &[("minor-and-patch-are-one-command-each", |lab, guests| {
        minor(lab, guests)?;
        patch(lab, guests)
    })],
};

/// By group.
const DOWNLOADS: [(&str, &str); 3] = [
    ("control-plane", "kubeadm"),
    ("control-plane", "kubelet"),
    ("nodes", "kubelet"),
];

fn config(lab: &Lab, version: &str) -> Result<String> {
    let mut config = example::without_events(&tuned_config(version));
    for (group, program) in DOWNLOADS {
        let hash = sha256_hex(fs::read(lab.place.cache.kubernetes_of(version, program))?);
        let url = downloads::kubernetes_url(version, program);
        config += &format!(
            "\n[groups.{group}.binaries.{program}]\nsha256 = {hash:?}\nurls = [{url:?}]\ndirectory = \"/usr/bin\"\n"
        );
    }
    Ok(config)
}

/// It has no kubelet and no kubeadm, and its pods run the programs that their images' tags name.
fn image(lab: &Lab) -> Result<PathBuf> {
    let mut files = Vec::new();
    for version in [EARLIER_PATCH, OLDER_KUBERNETES] {
        for program in ["kube-apiserver", "kube-controller-manager", "kube-scheduler"] {
            let path = format!("{}/{program}", programs_of_tag(&format!("v{version}")));
            files.push((path, lab.place.cache.kubernetes_of(version, program)));
        }
    }
    lab.image_with(&files)?;
    lab.take_out_of_image(&["/usr/bin/kubeadm", "/usr/bin/kubelet"])
}

fn boot(lab: &Lab) -> Result<Vec<Guest>> {
    lab.cloud.lock().destroy_events_volumes();
    let versions = [OLDER_KUBERNETES, EARLIER_PATCH, KUBERNETES];
    lab.servers
        .block_on(downloads::serve_kubernetes(&lab.place, &versions))?;
    let image = Some(image(lab)?);
    let guests = start(lab, &config(lab, OLDER_KUBERNETES)?, || {
        GROUPS.iter().map(|group| launch(lab, group, image.clone())).collect()
    })?;
    runs(lab, &guests, OLDER_KUBERNETES)?;
    // They would only take time from the emulated CPUs.
    lab.kubectl("-n kube-system scale deployment/coredns --replicas 0")
        .text()?;
    Ok(guests)
}

fn upgrade(lab: &Lab, guests: &mut [Guest], version: &str, options: &str) -> Result<String> {
    let file = lab.place.path("cluster.toml");
    fs::write(&file, config(lab, version)?)?;
    let command = lab.agent(&format!("cluster publish {} {options}", file.display()));
    let template = |group: &str| launch(lab, group, Some(lab.altered_image()));
    let said = lab.scaling_during(command, (guests, &template), |_| Ok(()))?;
    // `publish` keeps a record of what it published under HOME. If that is not the lab's own
    // directory, the record would make this scenario fail only on its next run.
    let records = lab.place.path(".local/state/bootstrap-agent/published");
    ensure!(records.is_dir(), "publish left no record in {}", records.display());
    runs(lab, guests, version).map(|()| said)
}

fn patch(lab: &Lab, guests: &mut [Guest]) -> Result<()> {
    run_pod(lab, "bystander", &guests[1], "/busybox sleep 1d")?;
    let container = || {
        lab.kubectl("get pod/bystander -o jsonpath={.status.containerStatuses[0].containerID}")
            .text()
    };
    let before = container()?;
    upgrade(lab, guests, KUBERNETES, "--rollout")?;
    ensure_eq!(container()?, before);
    lab.kubectl("delete pod/bystander").text().map(drop)
}

fn minor(lab: &Lab, guests: &mut [Guest]) -> Result<()> {
    lab.kubectl("create configmap precious").text()?;
    let said = upgrade(lab, guests, EARLIER_PATCH, "--rollout --replace")?;
    ensure!(said.contains("saved backups/main/"), "it took no backup first");
    lab.kubectl("get configmap/precious").text().map(drop)
}
