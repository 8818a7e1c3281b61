//! Day 2 from a laptop with the operator's policy, while a client writes to etcd. Nothing here runs a command in a guest.

use super::cluster::{self, SLOW_MACHINES, launch, run_pod};
use super::{Suite, ensure_eq};
use crate::harness::place::KUBECONFIG;
use crate::harness::process::{Run, eventually};
use crate::lab::Lab;
use crate::lab::etcd::Etcd;
use crate::lab::guest::{Guest, PATIENCE};
use agent_sim::cloud::PERSON;
use agent_sim::example;
use anyhow::{Context, Result, ensure};
use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

pub const SUITE: Suite<Vec<Guest>> = Suite {
    name: "fleet",
    by_default: false,
    boot,
    scenarios: &[
        ("rollout-in-place", |lab, guests| in_place(lab, guests)),
        ("bad-rollout-halts-and-goes-back", |lab, guests| {
            bad_rollout(lab, guests)
        }),
        ("replacement-waits-for-a-budget", |lab, guests| replacement(lab, guests)),
        ("ca-is-rotated", |lab, guests| rotation(lab, guests)),
        ("restore-is-undone", |lab, guests| restore_and_undo(lab, guests)),
        ("restore-with-the-bucket-gone", |lab, guests| {
            bucket_is_gone(lab, guests)
        }),
    ],
};

/// The guests are in this order.
const GROUPS: [&str; 2] = ["control-plane", "nodes"];
const SECOND_STORE: &str = "s3://example-copy/demo";

fn config() -> String {
    let cluster = example::with_one_volume();
    let backups = format!("[backups]\ncopy_to = {SECOND_STORE:?}\nprove_every = \"5m\"\n");
    cluster + &SLOW_MACHINES.replace("deployment,", "deployment,disruption,") + &backups
}

fn boot(lab: &Lab) -> Result<Vec<Guest>> {
    lab.cloud.lock().destroy_events_volumes();
    let guests = cluster::start(lab, &config(), || {
        GROUPS.iter().map(|group| launch(lab, group)).collect()
    })?;
    is_healthy(lab)?;
    log_in(lab, &guests)?;
    let user = lab.kubectl("auth whoami").text()?;
    ensure!(user.contains("aws:AROAEXAMPLE:person-operator"), "{user}");
    // They would only take time from the emulated CPUs.
    lab.kubectl("-n kube-system scale deployment/coredns --replicas 0")
        .text()?;
    Ok(guests)
}

fn laptop(lab: &Lab, words: &str) -> Command {
    let mut command = lab.agent(&format!("cluster {words}"));
    command.env("AWS_ACCESS_KEY_ID", format!("{PERSON}operator"));
    command
}

fn is_healthy(lab: &Lab) -> Result<()> {
    laptop(lab, "status --wait 20m").text().map(drop)
}

fn log_in(lab: &Lab, guests: &[Guest]) -> Result<()> {
    let kubeconfig = laptop(lab, &format!("login --server https://{}:6443", guests[0].address)).text()?;
    Ok(fs::write(lab.place.path(KUBECONFIG), kubeconfig)?)
}

fn operate(lab: &Lab, guests: &mut [Guest], words: &str, watch: impl FnMut(&str) -> Result<()>) -> Result<String> {
    lab.scaling_during(laptop(lab, words), (guests, &|group| launch(lab, group)), watch)
}

fn run(lab: &Lab, guests: &mut [Guest], words: &str) -> Result<String> {
    operate(lab, guests, words, |_| Ok(()))
}

fn losing_no_write(
    lab: &Lab,
    guests: &mut [Guest],
    name: &str,
    work: impl FnOnce(&mut [Guest]) -> Result<()>,
) -> Result<()> {
    let etcd = Etcd::new(lab)?;
    let written = etcd.writing_during(lab, name, || work(guests))?;
    ensure_eq!(written.difference(&etcd.keys(guests[0].address)?).count(), 0);
    println!("       {} writes were acknowledged meanwhile", written.len());
    Ok(())
}

fn publish_with(lab: &Lab, from: &str, to: &str) -> Result<()> {
    let config = laptop(lab, "get").text()?.replace(from, to);
    laptop(lab, "publish -").text_from(&config).map(drop)
}

fn field(lab: &Lab, object: &str, path: &str) -> Result<String> {
    lab.kubectl(&format!("get {object} -o jsonpath={{{path}}}")).text()
}

fn in_place(lab: &Lab, guests: &mut [Guest]) -> Result<()> {
    run_pod(lab, "bystander", &guests[1], "/busybox sleep 1d")?;
    let container = || field(lab, "pod/bystander", ".status.containerStatuses[0].containerID");
    let before = container()?;
    publish_with(lab, "maxPods = 58", "maxPods = 58\npodsPerCore = 40")?;
    let forecast = laptop(lab, "rollout --dry-run").text()?;
    ensure!(forecast.contains("not drained; restarts: kubelet"), "{forecast}");
    losing_no_write(lab, guests, "in-place", |guests| {
        run(lab, guests, "rollout --yes").map(drop)
    })?;
    ensure_eq!(
        field(lab, &format!("node/{}", guests[1].id), ".status.capacity.pods")?,
        "40"
    );
    ensure_eq!(container()?, before);
    lab.kubectl("delete pod/bystander").text().map(drop)
}

fn bad_rollout(lab: &Lab, guests: &mut [Guest]) -> Result<()> {
    let good = laptop(lab, "get").text()?;
    publish_with(
        lab,
        "[groups.nodes]",
        "[groups.nodes]\nkubelet_flags = { cgroup-root = \"/no-such-group\" }",
    )?;
    losing_no_write(lab, guests, "bad", |guests| {
        let halt = run(lab, guests, "rollout --yes --timeout 1m")
            .err()
            .context("it went through")?;
        println!("       {}", halt.to_string().lines().last().unwrap_or_default());
        ensure!(
            ["halted at", "went back", "no-such-group"]
                .iter()
                .all(|words| halt.to_string().contains(words)),
            "{halt}"
        );
        is_healthy(lab)?;
        run(lab, guests, "rollback --yes --rollout").map(drop)
    })?;
    ensure_eq!(laptop(lab, "get").text()?, good);
    Ok(())
}

fn replacement(lab: &Lab, guests: &mut [Guest]) -> Result<()> {
    let old = guests[1].id.clone();
    run_pod(lab, "precious", &guests[1], "/busybox sleep 1d")?;
    lab.kubectl("create pdb keep-one --selector app=precious --min-available 1")
        .text()?;
    let mut seconds_held = 0;
    let lift_the_budget_late = |said: &str| {
        seconds_held += u32::from(said.contains("default/precious cannot be evicted: The disruption budget keep-one"));
        if seconds_held == 30 {
            ensure_eq!(field(lab, "pod/precious", ".status.phase")?, "Running");
            ensure_eq!(field(lab, &format!("node/{old}"), ".spec.unschedulable")?, "true");
            lab.kubectl("delete pdb keep-one").text()?;
        }
        Ok(())
    };
    losing_no_write(lab, guests, "replace", |guests| {
        operate(
            lab,
            guests,
            "rollout --replace --group nodes --yes",
            lift_the_budget_late,
        )
        .map(drop)
    })?;
    ensure!(
        seconds_held >= 30 && guests[1].id != old,
        "it did not wait, or replaced nothing"
    );
    super::member::ready_node(lab, &guests[1]).map(drop)
}

/// Like most programs, it knows only the CA that there was when it started. It prints curl's exit code and the status.
const CLIENT: &str = "cd /var/run/secrets/kubernetes.io/serviceaccount; cp ca.crt /ca.crt; while :; do \
    curl -s -m 20 -o /dev/null -w '%{exitcode} %{http_code}\\n' --cacert /ca.crt -H \"Authorization: Bearer $(cat token)\" \
    https://$KUBERNETES_SERVICE_HOST/api; /busybox sleep 15; done";

fn rotation(lab: &Lab, guests: &mut [Guest]) -> Result<()> {
    const UNTRUSTED: &str = "60 ";
    run_pod(lab, "client", &guests[1], CLIENT)?;
    let answers_from_now_on = || {
        let before = lab.kubectl("logs client").text()?.len();
        eventually(PATIENCE, "the client's next answer", || {
            let log = lab.kubectl("logs client").text()?;
            ensure!(log.len() > before && log.ends_with("0 200"), "{log}");
            Ok(log)
        })
    };
    answers_from_now_on()?;
    losing_no_write(lab, guests, "rotate", |guests| {
        let said = run(lab, guests, "rotate ca --yes")?;
        ensure!(said.contains("default/client"), "the old pod was not named");
        Ok(())
    })?;
    let refusal = lab
        .kubectl("get nodes")
        .text()
        .err()
        .context("the old admin's certificate still works")?;
    ensure!(
        ["must be logged in", "Unauthorized", "provide credentials"]
            .iter()
            .any(|words| refusal.to_string().contains(words)),
        "{refusal}"
    );
    log_in(lab, guests)?;
    let log = answers_from_now_on()?;
    // The one API server is away while it restarts.
    ensure!(
        !log.lines()
            .any(|line| line.starts_with(UNTRUSTED) || line.ends_with(" 401")),
        "{log}"
    );
    ensure_eq!(
        field(lab, "pod/client", ".status.containerStatuses[0].restartCount")?,
        "0"
    );
    let trusted = field(
        lab,
        "-n kube-system configmap/extension-apiserver-authentication",
        ".data.client-ca-file",
    )?;
    ensure_eq!(trusted.matches("BEGIN CERTIFICATE").count(), 1);
    lab.kubectl("delete pod/client").text().map(drop)
}

/// Takes a backup, writes once more, and runs `restore`. Gives every key that the old cluster had.
fn restore(
    lab: &Lab,
    guests: &mut [Guest],
    name: &str,
    restore: impl FnOnce(&mut [Guest]) -> Result<String>,
) -> Result<BTreeSet<String>> {
    let (etcd, later) = (Etcd::new(lab)?, format!("{name}-later"));
    etcd.put(guests[0].address, name)?;
    laptop(lab, "backup").text()?;
    let saved = etcd.keys(guests[0].address)?;
    etcd.put(guests[0].address, &later)?;
    let all = etcd.keys(guests[0].address)?;
    etcd.acknowledged_during(lab, &format!("{name}-during"), || restore(guests).map(drop))?;
    let restored = etcd.keys(guests[0].address)?;
    ensure!(saved.is_subset(&restored) && !restored.contains(&later), "{restored:?}");
    is_healthy(lab).map(|()| all)
}

fn restore_and_undo(lab: &Lab, guests: &mut [Guest]) -> Result<()> {
    eventually(PATIENCE, "the proof of a backup", || {
        let status = laptop(lab, "status").text()?;
        status.find("a restore was tested").context(status)
    })?;
    let all = restore(lab, guests, "undone", |guests| run(lab, guests, "restore --yes"))?;
    let etcd = Etcd::new(lab)?;
    etcd.acknowledged_during(lab, "undo", || run(lab, guests, "restore --undo --yes").map(drop))?;
    ensure_eq!(all.difference(&etcd.keys(guests[0].address)?).count(), 0);
    ensure!(laptop(lab, "member list").text()?.contains("healthy"));
    is_healthy(lab)
}

fn bucket_is_gone(lab: &Lab, guests: &mut [Guest]) -> Result<()> {
    lab.use_api_of(&guests[0])?;
    lab.kubectl("create secret generic kept --from-literal=key=from-the-second-bucket")
        .text()?;
    restore(lab, guests, "gone", |guests| {
        lab.cloud
            .lock()
            .objects
            .retain(|key, _| key.starts_with("example-copy/"));
        run(lab, guests, &format!("restore --yes --from {SECOND_STORE}"))
    })?;
    log_in(lab, guests)?;
    ensure_eq!(super::protections::secret(lab, "kept")?, "from-the-second-bucket");
    Ok(())
}
