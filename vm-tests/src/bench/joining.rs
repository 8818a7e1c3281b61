//! A worker joins: by the agent in both of its ways, by `kubeadm join`, and from finished files.

use super::copy_of;
use super::cpu::{Reading, Shares};
use super::figures::Seconds;
use super::snapshot::{Snapshot, prepared};
use crate::cloud::signer;
use crate::harness::addresses::GATEWAY;
use crate::harness::process::{Daemon, Run};
use crate::lab::Lab;
use crate::lab::guest::{Guest, Launch, PATIENCE};
use crate::scenarios::kubeadm::{CONFLIST, join_command, join_script, preparation};
use agent_model::protections::Protection;
use agent_model::store_layout::PROTECTIONS;
use agent_sim::example;
use anyhow::{Context, Result};
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Instant;

/// With kubelet's certificates, which no real join has at its start.
const FINISHED_FILES: &str = "etc/{cni,containerd,kubernetes,modules-load.d,sysctl.d} var/lib/kubelet/{config.yaml,pki} \
    etc/systemd/system/{kubelet,containerd}.service* var/lib/bootstrap-agent/disk-owner";
const START_AT_ONCE: &str = "modprobe -a overlay br_netfilter; sysctl -q net.ipv4.ip_forward=1
    systemctl daemon-reload; systemctl restart --no-block containerd kubelet";
pub const START_THE_AGENT: &str = "systemctl start --no-block bootstrap-agent";

#[derive(Clone, Copy)]
enum Cluster {
    /// One that `agent cluster init` has made, with every protection.
    Own,
    /// One that someone else runs, and that takes a join token.
    Foreign,
}

impl Cluster {
    /// kubeadm leaves the network to its user, so every side gets the same fixed CNI config.
    fn fill_the_store(self, lab: &Lab) {
        let network = format!("mode = \"conflist\"\nconflist = '{CONFLIST}'");
        let mut cloud = lab.cloud.lock();
        cloud.iam.only_joins = matches!(self, Self::Foreign);
        cloud.store("cluster.toml", example::CONFIG.replace("mode = \"bridge\"", &network));
        let is_of_an_earlier_run = |key: &str| key.contains(PROTECTIONS) || key.contains(":instance/");
        cloud.objects.retain(|key, _| !is_of_an_earlier_run(key));
        if matches!(self, Self::Own) {
            for protection in Protection::ALL {
                cloud.store(&format!("{PROTECTIONS}{protection}"), "on\n");
            }
        }
    }
}

fn endpoint() -> String {
    format!("{GATEWAY}:6443")
}

fn kubeadm() -> String {
    join_script(example::TOKEN, &endpoint())
}

/// From `begin` until the API server has a Ready Node. There must be none before.
fn time_to_ready<T>(lab: &Lab, begin: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
    let mut watch = lab.kubectl(&format!("get nodes --watch --no-headers --request-timeout {PATIENCE}s"));
    let mut watch = Daemon(watch.stdout(Stdio::piped()).spawn()?);
    let lines = BufReader::new(watch.0.stdout.take().context("no pipe")?).lines();
    let (started, begun) = (Instant::now(), begin()?);
    lines
        .map_while(Result::ok)
        .find(|line| line.contains(" Ready "))
        .context("no Node became Ready")?;
    Ok((started.elapsed().as_secs_f64(), begun))
}

#[derive(Default)]
struct Side {
    seconds: Seconds,
    cpu: Shares,
}

impl Side {
    fn run(&mut self, lab: &Lab, snapshot: &mut Snapshot, script: &str) -> Result<()> {
        snapshot.rewind(script)?;
        self.time(lab, snapshot)
    }

    fn time(&mut self, lab: &Lab, snapshot: &Snapshot) -> Result<()> {
        lab.kubectl("delete nodes --all").text()?;
        let before = Reading::take(&snapshot.guest)?;
        let (seconds, ()) = time_to_ready(lab, || snapshot.begin())?;
        self.seconds.add(seconds);
        self.cpu.add(&before, &Reading::take(&snapshot.guest)?);
        Ok(())
    }

    fn run_agent(&mut self, lab: &Lab, snapshot: &mut Snapshot, cluster: Cluster, profile: &str) -> Result<()> {
        cluster.fill_the_store(lab);
        self.run(lab, snapshot, START_THE_AGENT)?;
        snapshot.guest.converges()?;
        snapshot.save_profile(profile)
    }

    fn print(&self, name: &str) {
        self.seconds.print(name);
        self.cpu.print();
    }
}

pub fn from_bootstrap(lab: &Lab, rounds: u8, cpus: u8) -> Result<()> {
    signer::start(&lab.place, &lab.cloud)?;
    let snapshot = &mut Snapshot::take(lab, "nodes", cpus)?;
    let [mut own, mut by_token, mut by_kubeadm, mut by_baked_kubeadm, mut floor]: [Side; 5] = Default::default();
    for _ in 0..rounds {
        own.run_agent(lab, snapshot, Cluster::Own, "profile.txt")?;
        by_token.run_agent(lab, snapshot, Cluster::Foreign, "profile-by-token.txt")?;
        let files = copy_of(&snapshot.guest, FINISHED_FILES)?;
        floor.run(lab, snapshot, &format!("{files}\n{START_AT_ONCE}"))?;
        by_kubeadm.run(lab, snapshot, &kubeadm())?;
        snapshot.rewind(&join_command(example::TOKEN, &endpoint()))?;
        snapshot.guest.sh(&preparation())?;
        by_baked_kubeadm.time(lab, snapshot)?;
    }
    by_kubeadm.print("kubeadm join");
    by_baked_kubeadm.print("kubeadm join alone, on a host set up");
    floor.print("Finished files");
    for (side, name) in [
        (own, "The agent, in its own cluster"),
        (by_token, "The agent, by a join token"),
    ] {
        side.print(name);
        side.seconds.print_ratio("kubeadm join", &by_kubeadm.seconds, 0.7);
        side.seconds
            .print_beside("kubeadm join alone", &by_baked_kubeadm.seconds);
        side.seconds.print_ratio("finished files", &floor.seconds, 1.25);
    }
    Ok(())
}

pub fn from_power_on(lab: &Lab, rounds: u8, cpus: u8) -> Result<()> {
    signer::start(&lab.place, &lab.cloud)?;
    Cluster::Own.fill_the_store(lab);
    let mut image = prepared(lab, Launch::default())?;
    image.terminate(lab)?;
    let run = |launch: Launch| {
        let launch = Launch {
            disk_of: Some(image.id.clone()),
            cpus,
            ..launch
        };
        lab.kubectl("delete nodes --all").text()?;
        let (seconds, mut guest) = time_to_ready(lab, || Guest::launch(lab, launch))?;
        let journal = guest.sh("journalctl -b -o short-monotonic")?;
        std::fs::write(lab.place.path(&format!("{}.journal", guest.id)), journal)?;
        guest.terminate(lab).map(|()| seconds)
    };
    let [mut agent, mut by_kubeadm]: [Seconds; 2] = Default::default();
    for _ in 0..rounds {
        agent.add(run(Launch::from_image("nodes", 'a'))?);
        by_kubeadm.add(run(Launch {
            user_data: Some(format!("#!/bin/bash -e\n{}\n", kubeadm()).into()),
            ..Launch::default()
        })?);
    }
    by_kubeadm.print("kubeadm join, from user data");
    agent.print("The agent, enabled in the image");
    agent.print_ratio("kubeadm join", &by_kubeadm, 0.85);
    Ok(())
}
