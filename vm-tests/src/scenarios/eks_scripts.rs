//! An EKS worker whose user data has parts for cloud-init, on an image that would configure every network interface.

use super::eks::{launch, map_role, node_name};
use super::member::ready_node_named;
use super::{Suite, ensure_eq};
use crate::harness::process::eventually;
use crate::lab::Lab;
use crate::lab::guest::{Guest, PATIENCE};
use agent_model::finding::Code;
use anyhow::{Result, ensure};

pub const SUITE: Suite = Suite {
    name: "eks-scripts",
    by_default: false,
    boot,
    scenarios: &[
        ("eks-script-writes-a-taint", script_writes_a_taint),
        ("new-interface-is-left-alone", new_interface_is_left_alone),
        ("eks-script-waits-for-the-agent", script_waits_for_the_agent),
    ],
};

/// The script runs in every boot. In the first it writes a drop-in once the lab lets it, and later it waits for the node.
const PARTS: &str = r#"--B
Content-Type: text/cloud-config

cloud_final_modules: [install_hotplug, [scripts_user, always]]

--B
Content-Type: text/x-shellscript

#!/bin/sh
if [ -e /etc/eks/nodeadm.d/50-late.yaml ]; then
  systemctl is-active containerd kubelet > /run/services-before
  agent wait && touch /run/script-saw-the-node
  exit
fi
until [ -e /run/go-on ]; do sleep 1; done
systemctl is-active containerd kubelet > /run/services-before
mkdir -p /etc/eks/nodeadm.d
cat > /etc/eks/nodeadm.d/50-late.yaml << END
apiVersion: node.eks.aws/v1alpha1
kind: NodeConfig
spec:
  kubelet:
    flags: [--register-with-taints=example.com/dedicated=batch:NoSchedule]
END

"#;

/// As Amazon Linux has one.
const CATCH_ALL: &str = "[Match]\nName=en*\n\n[Network]\nDHCP=ipv4\n";
const SECOND_MAC: &str = "02:00:00:00:01:01";

fn boot(lab: &Lab) -> Result<Guest> {
    let file = lab.place.path("catch-all.network");
    std::fs::write(&file, CATCH_ALL)?;
    launch(
        lab,
        PARTS,
        vec![("/etc/systemd/network/80-catch-all.network".into(), file)],
    )
}

fn joins(lab: &Lab, guest: &Guest) -> Result<()> {
    guest.await_shell()?;
    guest.sh("touch /run/go-on")?;
    map_role(lab, guest)?;
    guest.converges().map(drop)
}

/// A containerd that is stopped while it starts ends as `failed`.
fn nothing_ran_before_the_script(guest: &mut Guest) -> Result<()> {
    ensure_eq!(
        guest.sh("cat /run/services-before")?.replacen("failed", "inactive", 1),
        "inactive\ninactive"
    );
    Ok(())
}

fn script_writes_a_taint(lab: &Lab, guest: &mut Guest) -> Result<()> {
    guest.names(Code::CloudInitAwaited, &["a script in the user data", "agent wait"])?;
    joins(lab, guest)?;
    nothing_ran_before_the_script(guest)?;
    let node = ready_node_named(lab, &node_name(lab, guest)?)?;
    let taints = &node["spec"]["taints"];
    ensure!(
        taints
            .to_string()
            .contains(r#""key":"example.com/dedicated","value":"batch""#),
        "{taints}"
    );
    ensure_eq!(guest.sh("sysctl -n fs.inotify.max_user_instances")?, "8192");
    Ok(())
}

/// DHCP answers on the new interface, so whatever took it over would give it an address.
fn new_interface_is_left_alone(lab: &Lab, guest: &mut Guest) -> Result<()> {
    joins(lab, guest)?;
    let routes = guest.sh("ip route show default")?;
    // cloud-init's hook is only for EC2's drivers, of which QEMU has none.
    guest.sh(
        "sed -i s/ixgbevf/virtio_net/ /etc/udev/rules.d/90-cloud-init-hook-hotplug.rules; udevadm control --reload",
    )?;
    guest.plug_interface(SECOND_MAC)?;
    let name = eventually(PATIENCE, "networkd's verdict", || {
        let name = guest.sh(&format!(
            "basename $(dirname $(grep -l {SECOND_MAC} /sys/class/net/en*/address))"
        ))?;
        guest
            .sh(&format!("networkctl list --no-legend {name} | grep unmanaged"))
            .map(|_| name)
    })?;
    eventually(PATIENCE, "cloud-init's verdict", || {
        guest.sh("grep -i 'hotplug not enabled' /var/log/cloud-init.log")
    })?;
    ensure_eq!(
        guest.sh(&format!(
            "ip -o address show {name}; cat /sys/class/net/{name}/operstate"
        ))?,
        "down"
    );
    ensure_eq!(guest.sh("ip route show default")?, routes);
    // udev gives a new veth a MAC address of its own unless the policy is `none`. 3 would mean that it has.
    let veth = "ip link add eni0 type veth peer name eni1; udevadm settle; cat /sys/class/net/eni0/addr_assign_type";
    ensure_eq!(guest.sh(veth)?, "1");
    guest.converges().map(drop)
}

fn script_waits_for_the_agent(lab: &Lab, guest: &mut Guest) -> Result<()> {
    joins(lab, guest)?;
    guest.reboot()?;
    eventually(PATIENCE, "the script's end", || {
        guest.sh("test -e /run/script-saw-the-node")
    })?;
    nothing_ran_before_the_script(guest)?;
    guest.converges().map(drop)
}
