//! A worker that is held up by systemd's ordering, and one that is taken apart and must join again.

use super::member::{ready_node, run_pod};
use super::{Suite, agent_pid, ensure_eq, heals, policies};
use crate::harness::process::{Run, eventually};
use crate::lab::Lab;
use crate::lab::guest::{Guest, Launch, PATIENCE};
use agent_model::finding::Code;
use agent_ports::paths;
use agent_sim::example;
use anyhow::{Result, ensure};
use std::time::Instant;

pub const SUITE: Suite = Suite {
    name: "worker",
    by_default: true,
    boot,
    scenarios: &[
        ("blocking-start-from-user-data", blocking_start),
        ("unit-on-disk-but-not-loaded", unit_not_loaded),
        ("killed-between-write-and-reload", killed_before_reload),
        ("credentials-deleted", credentials_deleted),
        ("node-deleted", node_deleted),
        ("running-unit-disabled", unit_disabled),
        ("flag-stays-text", flag_stays_text),
        ("credentials-left-blank", credentials_blank),
        ("socket-is-open-and-read-only", socket),
        ("root-is-answered-past-stalled-clients", stalled_clients),
        ("open-files-are-limited", open_files),
        ("command-before-kubelet-fails", start_pre_fails),
        ("worker-policy-is-judged", |lab, guest| {
            joins(lab, guest)?;
            policies::of_a_worker(lab, guest)
        }),
        ("ports-keep-their-contracts", |lab, guest| {
            joins(lab, guest).and_then(|()| crate::lab::contracts::check(lab, guest))
        }),
    ],
};

const HOSTILE: &str = r#"/tmp/%n $HOME ${HOME} 'a' "b" ; \n é\"#;

/// containerd is ordered after cloud-final, which starts the agent with a blocking call and then lingers.
fn boot(lab: &Lab) -> Result<Guest> {
    lab.cloud
        .lock()
        .edit_config("mode = \"bridge\"", "mode = \"ptp\"\nroutes = false");
    let flags = format!("[groups.nodes.kubelet_flags]\nvolume-plugin-dir = {HOSTILE:?}\n[groups.nodes.kubelet]");
    lab.cloud.lock().edit_config("[groups.nodes.kubelet]", &flags);
    let script = "#!/bin/sh\nmkdir -p /etc/systemd/system/containerd.service.d\n\
        printf '[Unit]\\nAfter=cloud-final.service\\n' > /etc/systemd/system/containerd.service.d/late.conf\n\
        systemctl disable --now containerd\nsystemctl daemon-reload\n\
        systemctl start bootstrap-agent\ntouch /run/start-returned\n\
        until [ -e /run/let-cloud-final-end ]; do sleep 2; done\n";
    let user_data = format!(
        "Content-Type: multipart/mixed; boundary=\"part\"\nMIME-Version: 1.0\n\n\
         --part\nContent-Type: {}\n\n{}\n--part\nContent-Type: text/x-shellscript\n\n{script}\n--part--\n",
        agent_frontends::boot::MIME_TYPE,
        example::boot_config("nodes"),
    );
    let guest = Guest::launch(
        lab,
        Launch {
            user_data: Some(user_data.into()),
            ..Launch::default()
        },
    )?;
    guest.await_shell()?;
    Ok(guest)
}

/// Asks the API server as well as the agent, and checks that the token has left the disk.
fn joins(lab: &Lab, guest: &Guest) -> Result<()> {
    guest.sh("touch /run/let-cloud-final-end")?;
    eventually(PATIENCE, "the join", || {
        guest.converges()?;
        guest.sh(&format!(
            "systemctl is-enabled kubelet; test -s {}; not test -e {}",
            paths::KUBECONFIG,
            paths::BOOTSTRAP_KUBECONFIG
        ))?;
        ready_node(lab, guest).map(drop)
    })
}

fn blocking_start(lab: &Lab, guest: &mut Guest) -> Result<()> {
    guest.names(
        Code::UnitJobWaiting,
        &["containerd.service cannot start until cloud-final.service has finished"],
    )?;
    guest.sh("test -e /run/start-returned")?;
    eventually(60, "the status line", || {
        guest.sh("systemctl show -p StatusText bootstrap-agent | grep unit-job-waiting")
    })?;
    let pid = agent_pid(guest)?;
    joins(lab, guest)?;
    ensure_eq!(agent_pid(guest)?, pid);
    let node = ready_node(lab, guest)?;
    ensure_eq!(node["metadata"]["labels"]["team"], "payments");
    ensure_eq!(node["status"]["capacity"]["pods"], "58");
    ensure_eq!(
        ["route53:", "ec2:"].map(|service| lab.cloud.lock().faults.count(service)),
        [0, 0]
    );
    run_pod(lab, guest).map(drop)
}

/// What removing a node with Kubespray leaves: no unit, no CA, no kubeconfigs and no Node.
fn remove(lab: &Lab, guest: &Guest) -> Result<()> {
    joins(lab, guest)?;
    guest.sh("systemctl stop bootstrap-agent; systemctl disable --now kubelet
              rm -rf /tmp/units; mkdir /tmp/units; mv /etc/systemd/system/kubelet.service* /tmp/units
              rm -r /etc/kubernetes /var/lib/kubelet/pki /etc/cni/net.d/*; systemctl daemon-reload")?;
    lab.kubectl(&format!("delete node {}", guest.id)).text().map(drop)
}

fn unit_not_loaded(lab: &Lab, guest: &mut Guest) -> Result<()> {
    remove(lab, guest)?;
    guest.sh("systemctl show --value -p LoadState kubelet | grep not-found
              cp -r /tmp/units/* /etc/systemd/system; systemctl start bootstrap-agent")?;
    joins(lab, guest)
}

/// The bus is told to refuse `Reload`, which holds the agent at exactly that point.
fn killed_before_reload(lab: &Lab, guest: &mut Guest) -> Result<()> {
    remove(lab, guest)?;
    // As kubelet's own package leaves it. A unit that systemd has never loaded would need no reload.
    guest.sh("cp /tmp/units/kubelet.service /etc/systemd/system; systemctl daemon-reload")?;
    let policy = r#"<busconfig><policy context="mandatory"><deny send_destination="org.freedesktop.systemd1"
        send_interface="org.freedesktop.systemd1.Manager" send_member="Reload"/></policy></busconfig>"#;
    guest.sh(&format!("mkdir -p /etc/dbus-1/system.d; echo '{policy}' > /etc/dbus-1/system.d/lab.conf; systemctl reload dbus; systemctl start bootstrap-agent"))?;
    guest.names(Code::HostError, &["cannot reload systemd"])?;
    let pid = agent_pid(guest)?;
    guest.sh(&format!(
        "kill -STOP {pid}; test -d /etc/systemd/system/kubelet.service.d; not systemctl is-active kubelet
                       rm /etc/dbus-1/system.d/lab.conf; systemctl reload dbus; kill -9 {pid}"
    ))?;
    joins(lab, guest)?;
    ensure!(agent_pid(guest)? != pid, "the agent was not killed");
    Ok(())
}

fn credentials_deleted(lab: &Lab, guest: &mut Guest) -> Result<()> {
    joins(lab, guest)?;
    let pid = agent_pid(guest)?;
    guest.sh(&format!(
        "rm -r {} {} /var/lib/kubelet/pki",
        paths::KUBECONFIG,
        paths::CLUSTER_CA
    ))?;
    joins(lab, guest)?;
    guest.sh(&format!(
        "test -s {}; test -s {}",
        paths::CLUSTER_CA,
        paths::KUBELET_CERTIFICATE
    ))?;
    ensure_eq!(agent_pid(guest)?, pid);
    Ok(())
}

fn unit_disabled(lab: &Lab, guest: &mut Guest) -> Result<()> {
    joins(lab, guest)?;
    let invocation = || guest.sh("systemctl show -p InvocationID kubelet");
    let before = invocation()?;
    guest.sh("systemctl disable kubelet")?;
    joins(lab, guest)?;
    ensure_eq!(invocation()?, before);
    Ok(())
}

fn flag_stays_text(lab: &Lab, guest: &mut Guest) -> Result<()> {
    joins(lab, guest)?;
    let words = guest.sh("cat /proc/$(systemctl show --value -p MainPID kubelet)/cmdline")?;
    ensure!(
        words
            .split('\0')
            .any(|word| word == format!("--volume-plugin-dir={HOSTILE}")),
        "{words}"
    );
    Ok(())
}

/// As a power cut leaves them. kubelet is first shown not to cope by itself.
fn credentials_blank(lab: &Lab, guest: &mut Guest) -> Result<()> {
    joins(lab, guest)?;
    guest.sh("systemctl stop bootstrap-agent; truncate -s 0 /var/lib/kubelet/pki/*; systemctl restart kubelet")?;
    eventually(PATIENCE, "kubelet's exit", || {
        guest.sh("[ $(systemctl show --value -p NRestarts kubelet) -gt 0 ]")
    })?;
    guest.sh("systemctl start bootstrap-agent")?;
    joins(lab, guest)?;
    guest
        .sh(&format!(
            "test -s {}; test -s {}",
            paths::KUBELET_CERTIFICATE,
            paths::KUBELET_SERVING_PAIR[1]
        ))
        .map(drop)
}

fn socket(lab: &Lab, guest: &mut Guest) -> Result<()> {
    joins(lab, guest)?;
    let ask = |user: &str, request: &str| {
        let curl = format!("curl -so /dev/null -w '%{{http_code}}' --unix-socket {}", paths::SOCKET);
        guest.sh(&format!("setpriv --reuid {user} {curl} {request}"))
    };
    ensure_eq!(ask("nobody", "localhost/v1/status")?, "200");
    ensure_eq!(ask("nobody", "-X POST localhost/v1/pause")?, "403");
    ensure_eq!(guest.status()?.paused, None);
    ensure_eq!(ask("root", "-X POST localhost/v1/resume")?, "200");
    Ok(())
}

fn stalled_clients(lab: &Lab, guest: &mut Guest) -> Result<()> {
    const STALL: &str = r#"
import socket, sys, time
clients = [socket.socket(socket.AF_UNIX) for _ in range(400)]
for client in clients:
    client.connect(sys.argv[1])
print(len(clients), flush=True)
time.sleep(120)
"#;
    joins(lab, guest)?;
    guest
        .sh(&format!(
            "exec 3< <(exec setpriv --reuid nobody python3 -c '{STALL}' {}); trap \"kill $!\" EXIT
             read -u 3 held; [ $held = 400 ]; agent status",
            paths::SOCKET
        ))
        .map(drop)
}

/// containerd's own unit would give a billion, and some programs set memory aside for each.
fn open_files(lab: &Lab, guest: &mut Guest) -> Result<()> {
    joins(lab, guest)?;
    run_pod(lab, guest)?;
    let limits = guest.sh("prlimit --pid $(pgrep -nf 'sleep 365d') --nofile --raw --noheadings -o SOFT,HARD")?;
    ensure_eq!(limits, "1048576 1048576");
    Ok(())
}

fn start_pre_fails(lab: &Lab, guest: &mut Guest) -> Result<()> {
    const FOLDER: &str = "/run/systemd/system/kubelet.service.d";
    const COMMAND: &str = "/usr/bin/test -e /run/license";
    joins(lab, guest)?;
    guest.sh(&format!(
        "mkdir -p {FOLDER}; printf '[Service]\\nExecStartPre={COMMAND}\\n' > {FOLDER}/license.conf
         systemctl daemon-reload; systemctl restart --no-block kubelet"
    ))?;
    let broken = Instant::now();
    heals(guest, Code::UnitCommandFails, &["kubelet.service", COMMAND], || {
        let seconds = broken.elapsed().as_secs();
        ensure!(seconds <= 60, "the command was named after {seconds}s");
        println!("       the command was named after {seconds}s");
        guest.sh("touch /run/license").map(drop)
    })?;
    guest.sh(&format!("rm -r {FOLDER}; systemctl daemon-reload")).map(drop)
}

fn node_deleted(lab: &Lab, guest: &mut Guest) -> Result<()> {
    joins(lab, guest)?;
    let (pid, uid) = (agent_pid(guest)?, ready_node(lab, guest)?["metadata"]["uid"].clone());
    lab.kubectl(&format!("delete node {}", guest.id)).text()?;
    joins(lab, guest)?;
    let node = ready_node(lab, guest)?;
    ensure!(node["metadata"]["uid"] != uid, "the Node was not deleted");
    eventually(120, "the new pod CIDR", || {
        guest.sh(&format!("grep '{}' {}", node["spec"]["podCIDR"], paths::CNI_CONFIG))
    })?;
    ensure_eq!(agent_pid(guest)?, pid);
    Ok(())
}
