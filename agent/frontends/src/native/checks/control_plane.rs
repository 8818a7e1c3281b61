//! The control plane's flags, and the etcd clusters.

use super::Checker;
use super::ROUTE_QUOTA;
use crate::native::Role;
use agent_model::etcd_names::MAIN_ETCD;
use std::collections::BTreeSet;

/// Settings in etcd's config file that decide which data a member has and which cluster it is in.
const RESERVED_SETTINGS: &[&str] = &[
    "name",
    "data-dir",
    "wal-dir",
    "force-new-cluster",
    "enable-grpc-gateway",
    "strict-reconfig-check",
    "client-transport-security",
    "peer-transport-security",
];

impl Checker<'_> {
    pub(super) fn control_plane(&mut self) {
        let config = self.config;
        let nodes = config
            .groups
            .values()
            .filter(|group| group.role != Role::Etcd)
            .filter_map(|group| group.instances);
        let nodes: u64 = nodes.map(u64::from).sum();
        if config.routes_pods() && nodes > ROUTE_QUOTA {
            let message = format!("{nodes} nodes need a VPC route each, and AWS's default quota is {ROUTE_QUOTA}");
            self.warning(
                &["cni", "mode"],
                message,
                "have the route quota raised, or use a network add-on",
            );
        }
        if config.control_plane.managed == Some(true) && config.etcd.is_empty() {
            self.error(
                &["control_plane", "managed"],
                "there is no etcd cluster to run",
                "add [etcd.main]",
            );
        }
        for flag in config.control_plane.api_server_flags.keys() {
            if [
                "secure-port",
                "advertise-address",
                "etcd-servers",
                "etcd-servers-overrides",
            ]
            .contains(&&**flag)
            {
                let path = ["control_plane", "api_server_flags", flag];
                self.error(
                    &path,
                    "this flag is reserved for the agent",
                    "remove it; `port` under [control_plane] sets the port",
                );
            }
        }
        if config.backups.keep == 0 {
            self.error(
                &["backups", "keep"],
                "it would delete every backup",
                "keep some, or set enabled = false",
            );
        }
        for (name, etcd) in &config.etcd {
            for key in etcd.settings.keys() {
                let is_ours = ["initial-", "listen-", "advertise-", "discovery"]
                    .iter()
                    .any(|prefix| key.starts_with(prefix));
                if is_ours || RESERVED_SETTINGS.contains(&key.as_str()) {
                    self.error(
                        &["etcd", name, "settings", key],
                        "this setting is reserved for the agent",
                        "remove it",
                    );
                } else if !key.starts_with(char::is_alphabetic) || key.contains(|c: char| c == '_' || c.is_uppercase())
                {
                    let advice = "write it like quota-backend-bytes";
                    self.error(
                        &["etcd", name, "settings", key],
                        "etcd would ignore this spelling",
                        advice,
                    );
                }
            }
        }
    }

    pub(super) fn etcd(&mut self) {
        let config = self.config;
        let mut records = BTreeSet::new();
        if !config.etcd.is_empty() && !config.etcd.keys().any(|name| &**name == MAIN_ETCD) {
            return self.error(&["etcd"], "there is no etcd cluster called main", "add [etcd.main]");
        }
        for (name, etcd) in &config.etcd {
            let path = ["etcd", name, "members"];
            match etcd.members.len() {
                0 => self.error(&path, "there are no members", "list one, three or five"),
                count if count % 2 == 0 => {
                    let message = format!("{count} members survive no more failures than {}", count - 1);
                    self.warning(&path, message, "use an odd number");
                }
                _ => {}
            }
            for member in &etcd.members {
                if !config.members().contains(member) {
                    self.error(
                        &path,
                        format!("`{member}` is not a member of main"),
                        "use the same names as main",
                    );
                }
                match agent_model::etcd_names::record_name(&config.cluster.name, name, member) {
                    Ok(record) if records.insert(record.clone()) => {}
                    Ok(record) => self.error(
                        &path,
                        format!("two members would be {record}"),
                        "make the names distinct",
                    ),
                    Err(_) => self.error(&path, format!("`{member}` makes a DNS name too long"), "shorten it"),
                }
            }
        }
        let role = config.etcd_role();
        let hosts = || config.groups.iter().filter(|(_, group)| Some(group.role) == role);
        let instances: u64 = hosts().filter_map(|(_, group)| group.instances).map(u64::from).sum();
        let members = config.members().len();
        let largest = hosts().max_by_key(|(_, group)| group.instances);
        if let Some((name, _)) = largest.filter(|_| instances > members as u64) {
            let noun = if members == 1 { "member" } else { "members" };
            let message = format!("{instances} instances for {members} etcd {noun}: the rest will get no volume");
            self.warning(
                &["groups", name, "instances"],
                message,
                "run one instance for each member",
            );
        }
    }
}
