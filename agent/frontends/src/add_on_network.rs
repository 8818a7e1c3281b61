//! Keeps the system's own network tools from taking over, or undoing, what a network add-on sets up.
//!
//! kOps, EKS and `cni.mode = "daemonset"` all come here.

use crate::machine_facts::Distribution::{AmazonLinux, Debian, RedHat, Ubuntu};
use crate::machine_facts::MachineFacts;
use agent_model::plan::Extras;

const UNIT: &str = "network-add-on-settings.service";

/// What an add-on does to the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddOn {
    /// It makes routes and rules.
    Routes,
    /// It also attaches network interfaces and gives their addresses to pods, as the VPC CNI and Cilium's ENI mode do.
    Interfaces,
}

/// Files to write, and the commands that make the running system take them up.
#[derive(Default)]
struct Settings {
    files: Vec<(&'static str, String)>,
    commands: Vec<&'static str>,
}

impl Settings {
    fn file(&mut self, path: &'static str, text: &str) {
        self.files.push((path, text.into()));
    }

    fn for_routes(&mut self) {
        self.file(
            "/usr/lib/systemd/networkd.conf.d/40-disable-manage-foreign-routes.conf",
            "[Network]\nManageForeignRoutes=no\nManageForeignRoutingPolicyRules=no\n",
        );
        // From 24.1, cloud-init configures each interface that is attached, with the addresses that are the pods'.
        self.file(
            "/etc/cloud/cloud.cfg.d/99-disable-network-hotplug.cfg",
            "updates:\n  network:\n    when: [boot-new-instance]\n",
        );
    }

    fn for_interfaces(&mut self, primary: &str) {
        // udev would otherwise change the MAC address of a pod's veth after the add-on has noted it.
        self.file(
            "/etc/systemd/network/99-default.link",
            "[Match]\nOriginalName=*\n\n[Link]\nNamePolicy=keep kernel database onboard slot path\n\
             AlternativeNamesPolicy=database onboard slot path\nMACAddressPolicy=none\n",
        );
        // It sorts after the files for the interfaces that the instance was launched with, and before any catch-all.
        self.file(
            "/etc/systemd/network/75-eni-secondary.network",
            &format!("[Match]\nName=en* eth*\nProperty=!INTERFACE={primary}\n\n[Link]\nUnmanaged=yes\n"),
        );
    }

    /// It would make pods' addresses the host's own.
    fn without_ec2_net_utils(&mut self) {
        self.file("/etc/udev/rules.d/99-vpc-policy-routes.rules", "");
        self.commands.extend([
            "-systemctl stop policy-routes@*.service refresh-policy-routes@*.service refresh-policy-routes@*.timer",
            "find /run/systemd/network -name ec2net_alias.conf -delete",
        ]);
    }

    /// nm-cloud-setup's routing rules for pods' addresses would win over the add-on's.
    fn without_nm_cloud_setup(&mut self) {
        self.file(
            "/etc/systemd/system/nm-cloud-setup.service.d/90-network-add-on.conf",
            "[Service]\nExecCondition=false\n",
        );
        self.commands.extend([
            "-systemctl stop nm-cloud-setup.service nm-cloud-setup.timer",
            // Activating a connection again drops the rules that were added to it.
            "-sh -c 'nmcli -g UUID connection show --active | xargs -rn1 nmcli connection up'",
        ]);
    }

    /// The image's rule would run DHCP on the VPC CNI's `eni*` veths, and take them down when that fails.
    fn narrow_ifupdown_helper(&mut self) {
        self.file(
            "/etc/udev/rules.d/75-cloud-ifupdown.rules",
            "SUBSYSTEM==\"net\", ACTION==\"add\", ENV{INTERFACE}==\"eth*|ens*\", RUN+=\"/etc/network/cloud-ifupdown-helper\"\n",
        );
    }
}

fn settings(add_on: AddOn, facts: &MachineFacts) -> Settings {
    let takes_interfaces = add_on == AddOn::Interfaces;
    let mut settings = Settings {
        commands: vec!["udevadm control --reload"],
        ..Settings::default()
    };
    match facts.distribution {
        Ubuntu(22..) | Debian(12..) | AmazonLinux => {
            settings.for_routes();
            if takes_interfaces {
                settings.for_interfaces(&facts.interface);
            }
            if takes_interfaces && facts.distribution == AmazonLinux {
                settings.without_ec2_net_utils();
            }
            settings.commands.push("systemctl try-restart systemd-networkd.service");
        }
        RedHat(_) if takes_interfaces => settings.without_nm_cloud_setup(),
        Debian(11) if takes_interfaces => settings.narrow_ifupdown_helper(),
        _ => {}
    }
    settings
}

/// A file that the user gives for one of these paths stays.
pub fn prepare(extras: &mut Extras, add_on: AddOn, facts: &MachineFacts) {
    let Settings { files, commands } = settings(add_on, facts);
    if files.is_empty() {
        return;
    }
    let commands: String = commands
        .iter()
        .map(|command| format!("ExecStart={command}\n"))
        .collect();
    let unit = format!(
        "[Unit]\nDescription=Take up the network add-on's settings\nBefore=kubelet.service\n\n\
             [Service]\nType=oneshot\n{commands}"
    );
    extras.add_job(UNIT, &unit, &format!("{files:?}")).precedes_kubelet = true;
    for (path, text) in files {
        if extras.files.iter().all(|given| given.path != path) {
            extras.add_file(path, text);
        }
    }
}
