//! A worker that goes down and comes back: without AWS, in the middle of a write, past its certificate, or as another instance.

use super::member::{ready_node, run_pod};
use super::{Suite, heals};
use crate::harness::process::{Run, command};
use crate::lab::Lab;
use crate::lab::guest::{Guest, Launch};
use agent_model::finding::Code;
use agent_model::pki::{Authority, Subject, Usage};
use agent_ports::fault::Step;
use agent_ports::paths;
use agent_sim::faults::Effect;
use agent_sim::{example, secs};
use anyhow::{Result, anyhow, ensure};
use std::fs;
use std::time::SystemTime;

pub const SUITE: Suite = Suite {
    name: "returns",
    by_default: false,
    boot: |lab| Guest::launch(lab, Launch::from_image("nodes", 'a')),
    scenarios: &[
        ("power-is-cut-while-cni-is-written", cut_while_writing),
        ("token-is-revoked-and-aws-is-dark", dark),
        ("certificate-expires-while-off", expired),
        ("disk-is-cloned", cloned),
    ],
};

/// The kernel is told to reset at once, when the half-made file appears and when the final name does.
/// The watcher has real-time priority, or the whole write could fall into one of the agent's time slices.
fn cut_while_writing(lab: &Lab, guest: &mut Guest) -> Result<()> {
    let (config, half_made) = (
        paths::CNI_CONFIG,
        paths::CNI_CONFIG.replace("/10-", "/.10-") + ".agent-new",
    );
    guest.converges()?;
    let whole = guest.sh(&format!("sha256sum < {config}"))?;
    for sign in [&half_made, config] {
        guest.reboot_by(&format!(
            "systemctl stop bootstrap-agent; ln -s /dev/null /etc/systemd/system/bootstrap-agent.service; rm {config}; sync
             chrt --fifo 1 bash -c 'exec 9<> <(:); until [ -e {sign} ]; do read -t 0.001 -u 9; done
                                    echo b > /proc/sysrq-trigger' &> /dev/null &
             systemd-run --quiet -p EnvironmentFile={} agent run",
            paths::ENVIRONMENT
        ))?;
        let left = guest.sh(&format!(
            "ls -A {}; [ ! -e {config} ] || sha256sum < {config}",
            paths::CNI_DIR
        ))?;
        ensure!(
            !left.lines().any(|name| config.ends_with(&format!("/{name}"))) || left.ends_with(&whole),
            "{left}"
        );
        println!(
            "       the cut left {:?}",
            Vec::from_iter(left.lines().filter(|line| line.contains("conflist")))
        );
        guest.sh("systemctl unmask bootstrap-agent; systemctl start bootstrap-agent")?;
        guest.converges()?;
        guest.sh(&format!("not test -e {half_made}"))?;
    }
    run_pod(lab, guest).map(drop)
}

fn revoke_token(lab: &Lab) -> Result<()> {
    lab.kubectl("delete secret -n kube-system --field-selector type=bootstrap.kubernetes.io/token")
        .text()
        .map(drop)
}

fn issue_short_token(lab: &Lab) -> Result<()> {
    let mut kubeadm = command(
        lab.place.cache.kubernetes("kubeadm"),
        "token create --ttl 10m --kubeconfig super-admin.conf",
    );
    kubeadm
        .current_dir(&lab.place.directory)
        .text()
        .map(|token| lab.cloud.lock().store("join/token", token))
}

fn dark(lab: &Lab, guest: &mut Guest) -> Result<()> {
    guest.converges()?;
    revoke_token(lab)?;
    lab.cloud.lock().faults.inject("", Effect::Drop(Step::Reply));
    guest.reboot()?;
    guest.until("readiness", |status| status.ready)?;
    lab.cloud.lock().faults.clear();
    ready_node(lab, guest).map(drop)
}

fn expired(lab: &Lab, guest: &mut Guest) -> Result<()> {
    guest.converges()?;
    revoke_token(lab)?;
    let pem = [
        fs::read(lab.place.path("pki/ca.crt"))?,
        fs::read(lab.place.path("pki/ca.key"))?,
    ]
    .concat();
    let subject = Subject::new(format!("system:node:{}", guest.id), Some("system:nodes"), Usage::Client);
    let issued = Authority::parse(&pem)
        .and_then(|it| it.issue(&subject, None, SystemTime::now() - subject.lifetime - secs(86_400)));
    let old = issued.map_err(|why| anyhow!(why))?.identity();
    guest.sh(&format!(
        "systemctl stop bootstrap-agent kubelet; echo '{}' > {}",
        old.expose(),
        paths::KUBELET_CERTIFICATE
    ))?;
    guest.reboot()?;
    heals(guest, Code::TokenRejected, &[&example::TOKEN[..6]], || {
        issue_short_token(lab)
    })?;
    ensure!(
        !old.expose()
            .contains(&guest.sh(&format!("head -n 3 {}", paths::KUBELET_CERTIFICATE))?),
        "it has no new one"
    );
    ready_node(lab, guest).map(drop)
}

fn cloned(lab: &Lab, guest: &mut Guest) -> Result<()> {
    let keys = |guest: &Guest| {
        guest.sh(&format!(
            "sha256sum {} {}; sync",
            paths::KUBELET_CERTIFICATE,
            paths::KUBELET_SERVING_PAIR[0]
        ))
    };
    guest.converges()?;
    guest.sh("touch /root/original")?;
    let (old_keys, old_id) = (keys(guest)?, guest.id.clone());
    issue_short_token(lab)?;
    // As for a snapshot of a live node. This guest's disk ignores flushes, so a bare power cut could damage it.
    guest.sh("fsfreeze --freeze /")?;
    guest.terminate(lab)?;
    *guest = Guest::launch(
        lab,
        Launch {
            disk_of: Some(old_id.clone()),
            ..Launch::from_image("nodes", 'a')
        },
    )?;
    guest.converges()?;
    ensure!(
        keys(guest)?.lines().all(|key| !old_keys.contains(key)),
        "a key is used again"
    );
    guest.sh(&format!(
        "test -e /root/original; not grep -r {old_id} /etc/kubernetes /etc/systemd /var/lib/bootstrap-agent"
    ))?;
    // systemd tried the old node's kubelet before the agent had done anything.
    let journal = "journalctl -b -u kubelet";
    guest.sh(&format!(
        "{journal} | grep -c exec-condition; not sh -c '{journal} | grep {old_id}'"
    ))?;
    ready_node(lab, guest).map(drop)
}
