//! Today's .deb is installed over the first release's, on a node that holds etcd's volumes and runs a pod.

use super::member::{ready_node, run_pod};
use super::{Suite, agent_pid, ensure_eq};
use crate::harness::process::Run;
use crate::lab::Lab;
use crate::lab::guest::{Guest, Launch};
use agent_model::finding::Code;
use agent_ports::paths;
use agent_sim::example;
use anyhow::{Result, ensure};
use std::path::Path;

pub const SUITE: Suite = Suite {
    name: "package",
    by_default: false,
    boot,
    scenarios: &[("package-replaces-the-first-releases", upgrade)],
};

const GROUP: &str = "control-plane";

/// The lab's shell ignores SIGCHLD, which dpkg cannot work with.
pub fn install(guest: &Guest, package: &Path) -> Result<()> {
    guest.upload(package, "/root/agent.deb")?;
    guest.sh("systemd-run --wait --pipe dpkg --force-confold -i /root/agent.deb")?;
    Ok(())
}

fn boot(lab: &Lab) -> Result<Guest> {
    let config = format!("{}\n[control_plane]\nmanaged = false\n", example::CONFIG);
    let mut printing = lab.agent_at(
        &lab.place.cache.released_agent(),
        &format!("iam-policy - --group {GROUP}"),
    );
    let policy = serde_json::from_str(&printing.text_from(&config)?)?;
    lab.cloud.lock().store("cluster.toml", config);
    lab.cloud.lock().iam.given.insert(GROUP.into(), policy);
    let launch = Launch {
        unit_enabled: false,
        ..Launch::from_image(GROUP, 'a')
    };
    let guest = Guest::launch(lab, launch.without_cloud_init())?;
    guest.await_shell()?;
    let environment = paths::ENVIRONMENT;
    guest.sh(&format!(
        "systemctl is-system-running --wait || true
         cp {environment} /root/environment; systemd-run --wait --pipe dpkg --purge bootstrap-agent"
    ))?;
    install(&guest, &lab.place.cache.released_package())?;
    guest.sh(&format!(
        "cp /root/environment {environment}; systemctl enable --now bootstrap-agent"
    ))?;
    Ok(guest)
}

fn upgrade(lab: &Lab, guest: &mut Guest) -> Result<()> {
    guest.converges()?;
    run_pod(lab, guest)?;
    guest.sh(&format!(
        "not agent prepare-image --help; until grep '\"converged\": true' {}/config.json; do sleep 1; done",
        paths::STATE
    ))?;
    let the_node = || {
        guest.sh(
            "pgrep -f '^(/usr/bin/)?(kubelet|containerd)|sleep 365d'; findmnt -rn | grep /mnt/master-
            stat -c '%n %y' /etc/containerd/config.toml /var/lib/kubelet/config.yaml /etc/cni/net.d/*",
        )
    };
    let (before, old_agent) = (the_node()?, agent_pid(guest)?);
    let installed_version = || guest.sh("dpkg-query -W -f '${Version}' bootstrap-agent");
    let old_version = installed_version()?;
    lab.cloud.lock().faults.calls.clear();

    install(guest, &lab.place.cache.package())?;
    // Otherwise apt would see no upgrade.
    let new_version = installed_version()?;
    guest.sh(&format!("dpkg --compare-versions {new_version} gt {old_version}"))?;
    ensure!(agent_pid(guest)? != old_agent, "the agent has not restarted");
    let status = guest.until("readiness", |status| status.ready)?;
    guest.sh("agent prepare-image --help; systemctl is-enabled bootstrap-agent")?;
    ensure_eq!(the_node()?, before);
    ready_node(lab, guest)?;
    let expected = [Code::ConfigPending, Code::PolicyOutdated].map(Code::id);
    let mut findings = status.findings.iter();
    ensure!(
        findings.all(|finding| expected.contains(&&*finding.code)),
        "{:?}",
        status.findings
    );
    let cloud = lab.cloud.lock();
    ensure!(cloud.faults.changes().is_empty(), "{:?}", cloud.faults.changes());
    Ok(())
}
