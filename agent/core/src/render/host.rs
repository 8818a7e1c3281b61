//! The host settings that must come back at the next boot.

use super::File;
use crate::node::HostSpec;

pub fn files(spec: &HostSpec) -> Vec<File> {
    let modules: String = spec.modules.iter().map(|module| format!("{module}\n")).collect();
    let sysctls: String = spec.sysctls.iter().map(|(key, value)| format!("{key} = {value}\n")).collect();
    vec![
        File::commented("/etc/modules-load.d/bootstrap-agent.conf", modules),
        // It sorts after 99-sysctl.conf, where hardened images turn forwarding off.
        File::commented("/etc/sysctl.d/99-zz-bootstrap-agent.conf", sysctls),
        // By default networkd, on restart, deletes the routes and rules that CNI plugins made.
        File::commented(
            "/etc/systemd/networkd.conf.d/90-bootstrap-agent.conf",
            "[Network]\nManageForeignRoutes=no\nManageForeignRoutingPolicyRules=no\n",
        ),
        // An image whose own file matches every interface would have networkd take these over.
        File::commented(
            "/etc/systemd/network/05-bootstrap-agent.network",
            "[Match]\nName=cni0 veth*\n\n[Link]\nUnmanaged=yes\n",
        ),
    ]
}
