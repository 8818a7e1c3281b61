//! A running node: drift, a pause, new configs, leaving and coming back. It holds a slot, so that volumes are part of each.

use super::member::{ready_node, run_pod};
use super::{Suite, ensure_eq};
use crate::harness::process::{Run, eventually};
use crate::lab::Lab;
use crate::lab::guest::{Guest, Launch, PATIENCE};
use agent_model::finding::Code;
use agent_ports::paths;
use agent_sim::example;
use anyhow::{Result, ensure};

pub const SUITE: Suite = Suite {
    name: "life",
    by_default: false,
    boot,
    scenarios: &[
        ("drift-waits-for-a-pause", drift),
        ("bad-config-is-rolled-back", bad_config),
        ("good-config-is-applied", good_config),
        ("reset-and-rejoin-three-times", reset),
        ("package-is-purged-and-installed", package),
    ],
};

/// Every file that the agent could have touched, and the settings that it changes. kubelet writes a file for logind itself.
const MACHINE: &str = "(find /etc /var/lib/kubelet/config.yaml /var/lib/kubelet/pki /var/lib/bootstrap-agent -xdev \\( -type f -o -type l \\) \
    -not -name 99-kubelet.conf \
    -printf '%p %m %s\\n' 2> /dev/null || true) | sort; cat /proc/sys/net/ipv4/ip_forward; iptables -t nat -S POSTROUTING | grep -c bootstrap-agent || true";

fn boot(lab: &Lab) -> Result<Guest> {
    let user_data = example::user_data("control-plane")
        .split("runcmd:")
        .next()
        .map(Vec::from);
    let guest = Guest::launch(
        lab,
        Launch {
            user_data,
            ..Launch::default()
        },
    )?;
    eventually(PATIENCE, "the end of cloud-init", || {
        guest.sh("test -e /run/cloud-init/result.json")
    })?;
    guest.sh(&format!(
        "({MACHINE}) > /root/untouched; systemctl start bootstrap-agent"
    ))?;
    guest.converges().map(|_| guest)
}

fn marker(lab: &Lab) -> String {
    format!(
        "{}/marker",
        paths::mount_point(&lab.cloud.lock().volume_of("main", 'a'))
    )
}

fn drift(lab: &Lab, guest: &mut Guest) -> Result<()> {
    let (name, events) = (
        example::record("etcd-a"),
        paths::mount_point(&lab.cloud.lock().volume_of("events", 'a')),
    );
    let bystanders =
        || guest.sh("systemctl show -p InvocationID containerd; stat -c '%i %z' /etc/containerd/config.toml");
    let (before, machine) = (bystanders()?, guest.sh(MACHINE)?);
    guest.sh(&format!(
        "agent pause --for 1h; rm {}; echo '# theirs' >> {}; systemctl disable --now kubelet
         echo 0 > /proc/sys/net/ipv4/ip_forward; umount {events}; systemctl restart bootstrap-agent",
        paths::CNI_CONFIG,
        paths::KUBELET_CONFIG,
    ))?;
    lab.cloud.lock().route53.first_zone().remove(&name, "A");
    lab.dns.flush_cache()?;
    guest.names(Code::Paused, &["repairs are paused until 20", "mount it at"])?;
    guest.sh(&format!(
        "not systemctl is-active kubelet; not mountpoint {events}; grep 0 /proc/sys/net/ipv4/ip_forward"
    ))?;
    let since = guest.sh("date +%s; agent resume > /dev/null")?;
    eventually(PATIENCE, "the repairs", || {
        // An earlier look-up may have cached "no such name".
        lab.dns.flush_cache()?;
        // Route 53 lists a record before it serves it. Wait for that, or the agent that the next
        // scenario restarts gets a cached "no such name".
        ensure_eq!(lab.dns.resolve(&name)?, [guest.address.to_string()]);
        guest.sh(&format!(
            "resolvectl flush-caches; agent wait --timeout 20s; mountpoint {events}"
        ))?;
        ensure_eq!(guest.sh(MACHINE)?, machine);
        Ok(())
    })?;
    ensure_eq!(bystanders()?, before);
    let log = guest.sh(&format!("journalctl -u bootstrap-agent --since @{since} -o cat"))?;
    for repair in [
        "write /etc/cni",
        "write /var/lib/kubelet",
        "enable kubelet",
        "start kubelet",
        "set net.ipv4",
        "mount it",
        "publish",
    ] {
        ensure!(log.contains(repair), "the journal has no {repair:?}:\n{log}");
    }
    ready_node(lab, guest).map(drop)
}

fn publish(lab: &Lab, lines: &str) {
    let table = "[groups.control-plane]";
    lab.cloud.lock().store(
        "cluster.toml",
        example::CONFIG.replace(table, &format!("{table}\n{lines}")),
    );
}

fn bad_config(lab: &Lab, guest: &mut Guest) -> Result<()> {
    let state = || {
        guest.sh("systemctl show -p InvocationID kubelet; cat /proc/sys/vm/swappiness /etc/systemd/system/kubelet.service.d/*")
    };
    let before = state()?;
    publish(
        lab,
        &format!("{}\nsysctls = {{ \"vm.swappiness\" = 1 }}", example::BAD_FLAG),
    );
    guest.sh("systemctl restart bootstrap-agent")?;
    guest.names(Code::ConfigPending, &["agent apply"])?;
    let plan = guest.sh("agent plan")?;
    for words in [
        "Changes foreseen: 0.",
        "+kubelet_flags",
        "would set vm.swappiness to 1",
        "would restart kubelet.service",
    ] {
        ensure!(plan.contains(words), "no {words:?} in:\n{plan}");
    }
    ensure_eq!(state()?, before);
    let said = guest.sh("not agent apply --timeout 45s")?;
    ensure!(
        said.contains("going back to its last good config") && said.contains("no-such-flag"),
        "{said}"
    );
    guest.converges()?;
    guest.names(Code::ConfigRolledBack, &["no-such-flag"])?;
    ensure!(
        state()?.lines().skip(1).eq(before.lines().skip(1)),
        "the old settings are not back"
    );
    ready_node(lab, guest).map(drop)
}

fn good_config(lab: &Lab, guest: &mut Guest) -> Result<()> {
    publish(lab, "kubelet = { maxPods = 33 }");
    guest.sh("agent apply; agent apply | grep 'No config is pending'")?;
    ensure_eq!(ready_node(lab, guest)?["status"]["capacity"]["pods"], "33");
    Ok(())
}

fn reset(lab: &Lab, guest: &mut Guest) -> Result<()> {
    run_pod(lab, guest)?;
    guest.sh(&format!(
        "echo precious > {}; not agent reset; systemctl is-active kubelet bootstrap-agent",
        marker(lab)
    ))?;
    for _ in 0..3 {
        guest.sh(&format!(
            "agent reset --yes; diff /root/untouched <({MACHINE}); not pgrep 'kubelet|containerd-shim'"
        ))?;
        eventually(PATIENCE, "the unplug", || guest.sh("[ $(lsblk -dn | wc -l) = 1 ]"))?;
        lab.kubectl(&format!("delete node {}", guest.id)).text()?;
        guest.sh("systemctl start bootstrap-agent")?;
        guest.converges()?;
        ready_node(lab, guest)?;
        ensure_eq!(guest.sh(&format!("cat {}", marker(lab)))?, "precious");
    }
    Ok(())
}

/// It ends as a bake would. The lab's shell ignores SIGCHLD, which dpkg cannot work with.
fn package(lab: &Lab, guest: &mut Guest) -> Result<()> {
    guest.converges()?;
    let timings = guest.sh("agent status --timings")?;
    ensure!(timings.contains("Critical path (#): identity > "), "{timings}");
    std::fs::write(lab.place.path("timings.txt"), timings)?;
    let report = guest.sh("not agent doctor --image")?;
    ensure!(
        report.starts_with("error[image-not-clean]") && report.contains(paths::KUBECONFIG),
        "{report}"
    );
    // systemd and the CNI plugins keep files of their own under our name, until the reboot.
    let left = guest.sh("agent reset --yes &> /dev/null; rm -r /etc/bootstrap-agent
        systemd-run --quiet --wait --pipe dpkg --purge bootstrap-agent > /dev/null
        find /etc /usr /var /opt /run -xdev -path /run/systemd -prune -o -path /run/cni -prune -o -name '*bootstrap-agent*' -print")?;
    ensure_eq!(left, "");
    guest.upload(&lab.place.cache.package(), "/root/agent.deb")?;
    let report = guest.sh("systemd-run --quiet --wait --pipe dpkg -i /root/agent.deb > /dev/null
        systemctl is-enabled --quiet bootstrap-agent; not systemctl is-active bootstrap-agent
        truncate -s 0 /etc/machine-id; agent doctor --image")?;
    ensure!(
        report.ends_with("Findings: 0. Checks that could not run: 0."),
        "{report}"
    );
    Ok(())
}
