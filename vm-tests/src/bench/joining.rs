//! A worker joins: by the agent, by `kubeadm join`, and from finished files.

use super::figures::Seconds;
use super::{booted, copy_of};
use crate::guest::{Guest, Launch, PATIENCE};
use crate::lab::{GATEWAY, Lab};
use crate::process::{Daemon, Run};
use crate::scenarios::kubeadm::{CONFLIST, join_script};
use agent_sim::example;
use anyhow::{Context, Result};
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Instant;

/// With kubelet's certificates, which no real join has at its start.
const FINISHED_FILES: &str = "etc/{cni,containerd,kubernetes,modules-load.d,sysctl.d} var/lib/kubelet/{config.yaml,pki} \
    etc/systemd/system/{kubelet,containerd}.service*";
const START_AT_ONCE: &str = "modprobe -a overlay br_netfilter; sysctl -q net.ipv4.ip_forward=1
    systemctl daemon-reload; systemctl restart --no-block containerd kubelet";

/// kubeadm leaves the network to its user, so every side gets the same fixed CNI config.
fn with_fixed_network() -> String {
    example::CONFIG.replace("mode = \"bridge\"", &format!("mode = \"conflist\"\nconflist = '{CONFLIST}'"))
}

fn kubeadm() -> String {
    join_script(example::TOKEN, &format!("{GATEWAY}:6443"))
}

/// From `begin` until the API server has a Ready Node, of which there was none.
fn time_to_ready<T>(lab: &Lab, begin: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
    lab.kubectl("delete nodes --all").text()?;
    let mut watch = lab.kubectl(&format!("get nodes --watch --no-headers --request-timeout {PATIENCE}s"));
    let mut watch = Daemon(watch.stdout(Stdio::piped()).spawn()?);
    let lines = BufReader::new(watch.0.stdout.take().context("no pipe")?).lines();
    let (started, begun) = (Instant::now(), begin()?);
    lines.map_while(Result::ok).find(|line| line.contains(" Ready ")).context("no Node became Ready")?;
    Ok((started.elapsed().as_secs_f64(), begun))
}

/// Every run starts from one snapshot of a booted guest.
pub fn from_bootstrap(lab: &Lab, rounds: u8) -> Result<()> {
    let mut guest = booted(lab, Launch { can_be_saved: true, ..Launch::from_image("nodes", 'a') })?;
    guest.save(lab)?;
    let run = |guest: &mut Guest, script: &str| {
        guest.cut_power()?;
        guest.restore(lab)?;
        guest.sh(&format!("cat > /run/begin <<'SCRIPT'\n{script}\nSCRIPT"))?;
        time_to_ready(lab, || guest.sh("bash -e /run/begin &> /dev/console &")).map(|(seconds, _)| seconds)
    };
    let run_agent = |guest: &mut Guest, config: String, name: &str| {
        lab.cloud.lock().store("cluster.toml", config);
        let seconds = run(guest, "systemctl start --no-block bootstrap-agent")?;
        guest.converges()?;
        let profile = guest.sh("agent status --timings; ps -eo cputime,comm --sort -cputime | sed 9q
            journalctl -o short-monotonic -u bootstrap-agent -u containerd -u kubelet")?;
        std::fs::write(lab.place.path(name), profile)?;
        anyhow::Ok(seconds)
    };
    let [mut agent, mut by_kubeadm, mut floor, mut bridge]: [Seconds; 4] = Default::default();
    for _ in 0..rounds {
        agent.add(run_agent(&mut guest, with_fixed_network(), "profile.txt")?);
        let files = copy_of(&guest, FINISHED_FILES)?;
        floor.add(run(&mut guest, &format!("{files}\n{START_AT_ONCE}"))?);
        by_kubeadm.add(run(&mut guest, &kubeadm())?);
        bridge.add(run_agent(&mut guest, example::CONFIG.into(), "profile-bridge.txt")?);
    }
    agent.print("The agent");
    by_kubeadm.print_beside("kubeadm join", &agent, 0.8);
    floor.print_beside("Finished files", &agent, 1.1);
    bridge.print("The agent, awaiting its pod CIDR");
    Ok(())
}

pub fn from_power_on(lab: &Lab, rounds: u8) -> Result<()> {
    lab.cloud.lock().store("cluster.toml", with_fixed_network());
    let run = |launch: Launch| {
        let (seconds, mut guest) = time_to_ready(lab, || Guest::launch(lab, launch))?;
        guest.terminate(lab).map(|()| seconds)
    };
    let [mut agent, mut by_kubeadm]: [Seconds; 2] = Default::default();
    for _ in 0..rounds {
        agent.add(run(Launch::from_image("nodes", 'a'))?);
        let user_data = Some(format!("#!/bin/bash -e\n{}\n", kubeadm()).into());
        by_kubeadm.add(run(Launch { user_data, ..Launch::default() })?);
    }
    agent.print("The agent, enabled in the image");
    by_kubeadm.print_beside("kubeadm join, from user data", &agent, 0.8);
    Ok(())
}
