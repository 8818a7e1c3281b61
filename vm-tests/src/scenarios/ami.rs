//! A worker from an image that `packaging/packer/provision` has baked, on a Debian with what its real AMI has.

use super::member::{ready_node, run_pod};
use super::{Suite, ensure_eq};
use crate::cloud::downloads::{self, CONTAINERD};
use crate::harness::process::{Run, eventually};
use crate::harness::setup::{Debian, KUBERNETES, project};
use crate::lab::Lab;
use crate::lab::guest::{Guest, Launch, PATIENCE};
use agent_ports::paths;
use anyhow::{Result, ensure};

pub const SUITE: Suite = Suite {
    name: "ami",
    by_default: false,
    boot,
    scenarios: &[
        ("baked-image-joins", joins),
        ("baked-image-is-like-an-ami", is_like_an_ami),
        ("baked-image-does-not-upgrade-itself", does_not_upgrade),
    ],
};

/// As apt's daily jobs may on a first boot. Each lock lasts until apt has been running for a while.
const HOLD_APTS_LOCKS: &str = r#"
import fcntl, subprocess, time
locks = [open(path, "w") for path in ("/var/lib/apt/lists/lock", "/var/lib/dpkg/lock-frontend")]
for lock in locks:
    fcntl.lockf(lock, fcntl.LOCK_EX)
for lock, command in zip(locks, ("update", "purge")):
    while subprocess.run(["grep", "-q", "^+ apt-get .* " + command, "/root/provision.log"]).returncode:
        time.sleep(1)
    time.sleep(8)
    lock.close()
"#;

/// As Packer does: one instance is provisioned, and its disk becomes the image of the next.
fn boot(lab: &Lab) -> Result<Guest> {
    let stock = |launch| Launch {
        debian: Debian::Stock,
        ..launch
    };
    lab.servers.block_on(downloads::serve(&lab.place))?;
    let mut builder = Guest::launch(lab, stock(Launch::default()))?;
    provision(lab, &builder)?;
    builder.terminate(lab)?;
    let launch = Launch {
        disk_of: Some(builder.id),
        // The image itself must have the unit enabled.
        unit_enabled: false,
        ..Launch::from_image("nodes", 'a')
    };
    Guest::launch(lab, stock(launch))
}

fn provision(lab: &Lab, builder: &Guest) -> Result<()> {
    // Packer comes in over SSH.
    eventually(PATIENCE, "sshd", || builder.sh("systemctl is-active ssh"))?;
    builder.upload(&project("packaging/packer/provision"), "/tmp/provision")?;
    builder.upload(&lab.place.cache.package(), "/tmp/bootstrap-agent.deb")?;
    // The lab's shell ignores SIGCHLD, which dpkg cannot work with.
    let log = builder.sh(&format!(
        "touch /root/provision.log
         systemd-run --quiet python3 -c '{HOLD_APTS_LOCKS}'
         systemd-run --wait --pipe bash -x /tmp/provision {KUBERNETES} {CONTAINERD} /tmp/bootstrap-agent.deb 2>&1 | tee /root/provision.log
         agent doctor --image"
    ))?;
    std::fs::write(lab.place.path("provision.log"), &log)?;
    for lock in ["lists/lock", "lock-frontend"] {
        ensure!(log.contains(&format!("{lock}. It is held")), "apt never met {lock}");
    }
    let endpoint = project("vm-tests/image/overlay/etc/default/bootstrap-agent");
    builder.upload(&endpoint, paths::ENVIRONMENT)?;
    builder.sh("sync").map(drop)
}

fn joins(lab: &Lab, guest: &mut Guest) -> Result<()> {
    guest.converges()?;
    let runtime = &ready_node(lab, guest)?["status"]["nodeInfo"]["containerRuntimeVersion"];
    ensure!(runtime.to_string().contains("containerd://2."), "it runs {runtime}");
    run_pod(lab, guest)?;
    let pulls = lab.registry.requests_from(&lab.place, guest.address)?;
    ensure!(pulls.is_empty(), "the image lacks the pause image: {pulls:?}");
    // The saved versions count only if the files are still the same to the kernel.
    let stamp = guest.sh("stat -c '\"inode\":%i,\"changed_seconds\":%Z,' /usr/local/bin/containerd")?;
    let saved = guest.sh(&format!("tr -d ' \n' < {}", paths::PROGRAM_ANSWERS))?;
    ensure!(saved.contains(&stamp), "{stamp} is not in {saved}");
    Ok(())
}

fn is_like_an_ami(lab: &Lab, guest: &mut Guest) -> Result<()> {
    guest.converges()?;
    run_pod(lab, guest)?;
    ensure_eq!(
        guest.sh("cat /proc/$(pgrep -nf 'sleep 365d')/attr/current")?,
        "cri-containerd.apparmor.d (enforce)"
    );
    // A profile that refused runc's signals would keep a pod from ending.
    lab.kubectl("delete pods --all").text()?;
    eventually(120, "the end of the pods", || guest.sh("not pgrep -f 'sleep 365d'"))?;
    guest.sh(
        "systemctl is-active amazon-ssm-agent; test -x /usr/local/bin/ecr-credential-provider
         networkctl status 'en*' | grep 'Network File: /run/systemd/network/10-netplan-'
         cloud-init status --wait || [ $? = 2 ]
         test -e /etc/udev/rules.d/90-cloud-init-hook-hotplug.rules; systemctl is-active cloud-init-hotplugd.socket",
    )?;
    guest.converges().map(drop)
}

fn does_not_upgrade(_: &Lab, guest: &mut Guest) -> Result<()> {
    guest.converges()?;
    guest
        .sh(
            "not test -e /usr/bin/unattended-upgrade; not systemctl is-enabled apt-daily.timer apt-daily-upgrade.timer
             not grep -r ^InhibitDelayMaxSec=30 /usr/lib/systemd/logind.conf.d",
        )
        .map(drop)
}
