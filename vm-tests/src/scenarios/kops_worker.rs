//! A worker with the user data of kOps 1.34.

use super::cloud_node::{adopt, allow_logs};
use super::member::{ready_node, run_pod};
use super::{Suite, ensure_eq, heals};
use crate::harness::addresses::{GATEWAY, KOPS_CLUSTER};
use crate::harness::process::{Run, eventually};
use crate::lab::Lab;
use crate::lab::guest::{Guest, Launch, PATIENCE};
use crate::lab::kops::controller::{self, KNOWN_ROLE, LOG};
use crate::lab::kops::{NODES, Sample};
use agent_model::finding::Code;
use agent_model::pki::Authority;
use anyhow::{Context, Result};
use std::fs;

pub const SUITE: Suite = Suite {
    name: "kops-worker",
    by_default: false,
    boot,
    scenarios: &[
        ("kops-obstacles", obstacles),
        ("kops-worker-joins", joins),
        ("kops-worker-reboot", reboot),
    ],
};

/// What kOps gives its names until dns-controller runs.
const PLACEHOLDER: &str = "203.0.113.123";

fn point_names(lab: &Lab, address: &str) -> Result<()> {
    lab.dns.set_in_parent(
        &["api", "kops-controller"].map(|prefix| format!("{prefix}.internal.{KOPS_CLUSTER}")),
        address,
    )
}

fn boot(lab: &Lab) -> Result<Guest> {
    let pem = [
        fs::read(lab.place.path("pki/ca.crt"))?,
        fs::read(lab.place.path("pki/ca.key"))?,
    ]
    .concat();
    let ca = Authority::parse(&pem).map_err(anyhow::Error::msg)?;
    let mut sample = Sample::read(NODES)?;
    sample.trust(&ca.certificates)?;
    controller::start(lab, ca)?;
    lab.servers
        .block_on(crate::harness::tls::forward((GATEWAY, 443), (GATEWAY, 6443)))?;
    point_names(lab, PLACEHOLDER)?;
    // As the package leaves it. The agent must then wait for kOps' unit.
    let launch = Launch {
        unit_enabled: true,
        ..Launch::default()
    };
    sample.launch(lab, launch)
}

fn let_in(lab: &Lab, guest: &Guest) -> Result<()> {
    point_names(lab, GATEWAY)?;
    fs::write(lab.place.path(KNOWN_ROLE), "")?;
    adopt(lab, guest, &guest.id)
}

fn obstacles(lab: &Lab, guest: &mut Guest) -> Result<()> {
    let config = lab
        .cloud
        .lock()
        .objects
        .get(&NODES.config_path())
        .cloned()
        .context("no config")?;
    lab.cloud
        .lock()
        .put(&NODES.config_path(), [&config[..], b"\n"].concat());
    guest.names(Code::PlaceholderAddress, &[PLACEHOLDER, "kops-controller.internal"])?;
    point_names(lab, GATEWAY)?;
    guest.names(Code::KopsTokenRefused, &["failed to verify token"])?;
    fs::write(lab.place.path(KNOWN_ROLE), "")?;
    heals(guest, Code::KopsConfigMismatch, &[], || {
        lab.cloud.lock().put(&NODES.config_path(), config);
        let_in(lab, guest)
    })
}

fn joins(lab: &Lab, guest: &mut Guest) -> Result<()> {
    let_in(lab, guest)?;
    guest.converges()?;
    ensure_eq!(
        ready_node(lab, guest)?["metadata"]["labels"]["kubernetes.io/hostname"],
        guest.id
    );
    guest.sh("not test -e /var/log/nodeup-ran; test -x /opt/cni/bin/lab-plugin
              systemctl is-active chrony.service logrotate.timer; dpkg --status unattended-upgrades")?;
    // kube-proxy has its own certificate, and makes this rule only once it can list Services.
    eventually(PATIENCE, "kube-proxy's rules", || {
        guest.sh("iptables -t nat -S KUBE-SERVICES | grep 100.64.0.1/32")
    })?;
    run_pod(lab, guest)?;
    allow_logs(lab, "kube-apiserver-kubelet-client")?;
    eventually(120, "a log", || {
        lab.kubectl(&format!("-n kube-system logs kube-proxy-{}", guest.id))
            .text()
            .map(drop)
    })
}

/// kops-controller would answer 409, since the Node is still Ready.
fn reboot(lab: &Lab, guest: &mut Guest) -> Result<()> {
    let_in(lab, guest)?;
    guest.converges()?;
    let answers = fs::read_to_string(lab.place.path(LOG))?;
    guest.reboot()?;
    guest.converges()?;
    let boot = guest.sh("not test -e /var/log/nodeup-ran; cat /proc/sys/kernel/random/boot_id")?;
    ensure_eq!(ready_node(lab, guest)?["status"]["nodeInfo"]["bootID"], boot);
    ensure_eq!(fs::read_to_string(lab.place.path(LOG))?, answers);
    Ok(())
}
