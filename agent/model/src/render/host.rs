//! The host settings that must come back at the next boot.

use crate::file::File;
use crate::plan::HostSpec;
use agent_ports::Content;
use std::{collections::BTreeMap, net::IpAddr};

/// nodeup's, so that either of the two finds the other's block.
const BEGIN: &str = "# Begin host entries managed by kops - do not edit";
const END: &str = "# End host entries managed by kops";

/// `present` with our block in place of any earlier one. Every other line stays.
pub fn hosts(present: &str, names: &BTreeMap<String, Vec<IpAddr>>) -> File {
    let lines: Vec<&str> = present.lines().collect();
    let begin = lines.iter().rposition(|line| line.trim() == BEGIN);
    let block = begin.and_then(|begin| {
        Some((
            begin,
            begin + lines[begin..].iter().position(|line| line.trim() == END)?,
        ))
    });
    let (before, after) = block.map_or((&lines[..], &[][..]), |(begin, end)| {
        (&lines[..begin], &lines[end + 1..])
    });
    let entries = names
        .iter()
        .flat_map(|(name, addresses)| addresses.iter().map(move |address| format!("{address}\t{name}\n")));
    let [before, after] = [before, after].map(|lines| lines.iter().flat_map(|line| [line, "\n"]).collect::<String>());
    File::new(
        agent_ports::paths::HOSTS,
        Content::public(format!(
            "{before}{BEGIN}\n{}{END}\n{after}",
            entries.collect::<String>()
        )),
    )
}

pub fn files(spec: &HostSpec) -> Vec<File> {
    let modules: String = spec.modules.iter().map(|module| format!("{module}\n")).collect();
    let sysctls: String = spec
        .sysctls
        .iter()
        .map(|(key, value)| format!("{key} = {value}\n"))
        .collect();
    let floors: String = spec
        .sysctl_floors
        .iter()
        .map(|(key, value)| format!("{key} = {value}\n"))
        .collect();
    let mut files = vec![
        File::commented("/etc/modules-load.d/bootstrap-agent.conf", modules),
        // It sorts after 99-sysctl.conf, where hardened images turn forwarding off.
        spec.sysctl_file
            .clone()
            .unwrap_or_else(|| File::commented("/etc/sysctl.d/99-zz-bootstrap-agent.conf", sysctls)),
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
    ];
    if !floors.is_empty() {
        // It sorts before the distribution's files and the user's, which may set more.
        files.push(File::commented("/etc/sysctl.d/05-bootstrap-agent.conf", floors));
    }
    files
}
