//! A worker joins: by the agent, by `kubeadm join`, and from finished files.

use super::cpu::{Reading, Shares};
use super::figures::Seconds;
use super::{booted, copy_of};
use crate::harness::addresses::GATEWAY;
use crate::harness::process::{Daemon, Run};
use crate::lab::Lab;
use crate::lab::guest::{Guest, Launch, PATIENCE};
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
    example::CONFIG.replace(
        "mode = \"bridge\"",
        &format!("mode = \"conflist\"\nconflist = '{CONFLIST}'"),
    )
}

fn kubeadm() -> String {
    join_script(example::TOKEN, &format!("{GATEWAY}:6443"))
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

/// Every run starts from one snapshot of a booted guest.
pub fn from_bootstrap(lab: &Lab, rounds: u8) -> Result<()> {
    let mut guest = booted(
        lab,
        Launch {
            can_be_saved: true,
            ..Launch::from_image("nodes", 'a')
        },
    )?;
    guest.save(lab)?;
    let run = |guest: &mut Guest, side: &mut Side, script: &str| {
        guest.cut_power()?;
        guest.restore(lab)?;
        guest.sh(&format!("cat > /run/begin <<'SCRIPT'\n{script}\nSCRIPT"))?;
        lab.kubectl("delete nodes --all").text()?;
        let before = Reading::take(guest)?;
        side.seconds
            .add(time_to_ready(lab, || guest.sh("bash -e /run/begin &> /dev/console &"))?.0);
        Reading::take(guest).map(|after| side.cpu.add(&before, &after))
    };
    let run_agent = |guest: &mut Guest, side: &mut Side, config: String, name: &str| {
        lab.cloud.lock().store("cluster.toml", config);
        run(guest, side, "systemctl start --no-block bootstrap-agent")?;
        guest.converges()?;
        let profile = guest.sh("agent status --timings
            journalctl -o short-monotonic -u bootstrap-agent -u containerd -u kubelet")?;
        anyhow::Ok(std::fs::write(lab.place.path(name), profile)?)
    };
    let [mut agent, mut by_kubeadm, mut floor, mut bridge]: [Side; 4] = Default::default();
    for _ in 0..rounds {
        run_agent(&mut guest, &mut agent, with_fixed_network(), "profile.txt")?;
        let files = copy_of(&guest, FINISHED_FILES)?;
        run(&mut guest, &mut floor, &format!("{files}\n{START_AT_ONCE}"))?;
        run(&mut guest, &mut by_kubeadm, &kubeadm())?;
        run_agent(&mut guest, &mut bridge, example::CONFIG.into(), "profile-bridge.txt")?;
    }
    agent.seconds.print("The agent");
    agent.cpu.print();
    by_kubeadm.seconds.print_beside("kubeadm join", &agent.seconds, 0.8);
    by_kubeadm.cpu.print();
    floor.seconds.print_beside("Finished files", &agent.seconds, 1.1);
    floor.cpu.print();
    bridge.seconds.print("The agent, awaiting its pod CIDR");
    Ok(())
}

pub fn from_power_on(lab: &Lab, rounds: u8) -> Result<()> {
    lab.cloud.lock().store("cluster.toml", with_fixed_network());
    let run = |launch: Launch| {
        lab.kubectl("delete nodes --all").text()?;
        let (seconds, mut guest) = time_to_ready(lab, || Guest::launch(lab, launch))?;
        guest.terminate(lab).map(|()| seconds)
    };
    let [mut agent, mut by_kubeadm]: [Seconds; 2] = Default::default();
    for _ in 0..rounds {
        agent.add(run(Launch::from_image("nodes", 'a'))?);
        let user_data = Some(format!("#!/bin/bash -e\n{}\n", kubeadm()).into());
        by_kubeadm.add(run(Launch {
            user_data,
            ..Launch::default()
        })?);
    }
    agent.print("The agent, enabled in the image");
    by_kubeadm.print_beside("kubeadm join, from user data", &agent, 0.8);
    Ok(())
}
