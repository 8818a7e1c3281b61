//! The flags of the API server, the controller manager and the scheduler.

use super::Checker;
use crate::native::kubeadm::audit_folder;
use crate::native::programs::{API_SERVER_FLAGS, CONTROLLER_MANAGER_FLAGS, SCHEDULER_FLAGS, Table};
use agent_model::values::{Cidrs, FlagName, FlagValues};
use agent_ports::paths;
use std::collections::BTreeMap;

const RESERVED_FOR_API_SERVER: &[&str] = &[
    "secure-port",
    "advertise-address",
    "etcd-servers",
    "etcd-servers-overrides",
];

/// What kubeadm mounts in the pods of the API server and the controller manager.
const CERTIFICATES: &[&str] = &[
    paths::PKI,
    "/etc/ssl/certs",
    "/etc/ca-certificates",
    "/etc/pki/ca-trust",
    "/etc/pki/tls/certs",
    "/usr/share/ca-certificates",
    "/usr/local/share/ca-certificates",
];

struct Pod<'a> {
    /// Its table under `[control_plane]`.
    key: &'static str,
    table: &'a Table,
    flags: &'a BTreeMap<FlagName, FlagValues>,
    /// The host's files and directories that it sees.
    mounts: Vec<&'static str>,
}

impl Checker<'_> {
    pub(super) fn control_plane_flags(&mut self) {
        let given = &self.config.control_plane;
        let pods = [
            Pod {
                key: "api_server_flags",
                table: &API_SERVER_FLAGS,
                flags: &given.api_server_flags,
                mounts: CERTIFICATES.into(),
            },
            Pod {
                key: "controller_manager_flags",
                table: &CONTROLLER_MANAGER_FLAGS,
                flags: &given.controller_manager_flags,
                mounts: [CERTIFICATES, &["/etc/kubernetes/controller-manager.conf"]].concat(),
            },
            Pod {
                key: "scheduler_flags",
                table: &SCHEDULER_FLAGS,
                flags: &given.scheduler_flags,
                mounts: vec!["/etc/kubernetes/scheduler.conf"],
            },
        ];
        for pod in &pods {
            for (flag, values) in pod.flags {
                for value in &values.0 {
                    self.pod_flag(pod, flag, value);
                }
            }
        }
        if self.config.is_managed() != Some(false) {
            self.oidc_flags();
        }
    }

    /// With any `oidc-*` flag, the API server exits unless it has both of these.
    fn oidc_flags(&mut self) {
        const NEEDED: [&str; 2] = ["oidc-issuer-url", "oidc-client-id"];
        let flags = &self.config.control_plane.api_server_flags;
        let is_given = |needed: &str| flags.get(needed).is_some_and(|values| !values.0.concat().is_empty());
        // A flag that is refused already may be the missing one, misspelt.
        if self.refusals.is_empty()
            && let Some(flag) = flags.keys().find(|flag| flag.starts_with("oidc-"))
            && let Some(missing) = NEEDED.into_iter().find(|needed| !is_given(needed))
        {
            let path = ["control_plane", "api_server_flags", flag];
            self.refusal(
                &path,
                "kube-apiserver cannot use it alone",
                &format!("set `{missing}` too"),
            );
        }
    }

    fn pod_flag(&mut self, pod: &Pod, flag: &str, value: &str) {
        let path = ["control_plane", pod.key, flag];
        if pod.key == "api_server_flags" && RESERVED_FOR_API_SERVER.contains(&flag) {
            let advice = "remove it; `port` under [control_plane] sets the port";
            self.error(&path, "this flag is reserved for the agent", advice);
        } else if self.config.is_managed() != Some(false) && self.flag(&path, pod.table, flag, value) {
            self.range_in_flag(&path, flag, value);
            if flag == "emulated-version" && !value.is_empty() {
                self.emulated_version(&path, value);
            }
            if flag == "audit-log-path" && !value.is_empty() && !is_output(value) && audit_folder(value).is_none() {
                let message = "the pod of kube-apiserver cannot see a folder in which this log would last";
                let advice = "put it in a folder under /var/log, or write \"-\", which logs to the pod's output";
                self.refusal(&path, message, advice);
            }
            let is_given = |file: &str| {
                let given = &self.config.control_plane;
                let is_mounted =
                    |mount: &crate::native::Mount| paths::normalised(file).starts_with(&format!("{}/", mount.path));
                given.files.keys().any(|path| **path == *file) || given.mounts.iter().any(is_mounted)
            };
            let mut named = files_in(flag, value).into_iter();
            if let Some(file) = named.find(|file| !pod.sees(file) && !is_given(file)) {
                let message = format!("the pod of {} cannot see {file}", pod.table.program);
                let advice = format!("add [control_plane.files.\"{file}\"], with the file's `content`");
                self.refusal(&path, message, &advice);
            }
        }
    }

    /// A program emulates up to three versions before its own, and none from before the flag.
    fn emulated_version(&mut self, path: &[&str], value: &str) {
        const FIRST_WITH_FLAG: u32 = 31;
        let own = self.config.cluster.kubernetes_version.minor;
        let oldest = own.saturating_sub(3).max(FIRST_WITH_FLAG);
        let minor = value
            .trim_start_matches("kube=")
            .trim_start_matches('v')
            .strip_prefix("1.");
        let minor = minor.and_then(|minor| minor.parse().ok());
        if !minor.is_some_and(|minor| (oldest..=own).contains(&minor)) {
            let advice = format!("write a version from \"1.{oldest}\" to \"1.{own}\"");
            self.refusal(path, "this version cannot be emulated", &advice);
        }
    }

    /// The agent makes certificates, routes and kubelet's config from the ranges under `[cluster]`.
    fn range_in_flag(&mut self, path: &[&str], flag: &str, value: &str) {
        let cluster = &self.config.cluster;
        let (key, ranges) = match (flag, &cluster.pod_cidr) {
            ("service-cluster-ip-range", _) => ("service_cidr", &cluster.service_cidr),
            ("cluster-cidr", Some(pods)) => ("pod_cidr", pods),
            _ => return,
        };
        if Cidrs::try_from(value.to_owned()).as_ref() != Ok(ranges) {
            let advice = format!("remove it; `{key}` under [cluster] sets the range");
            self.refusal(path, "this flag is reserved for the agent", &advice);
        }
    }
}

impl Pod<'_> {
    fn sees(&self, file: &str) -> bool {
        let path = std::path::PathBuf::from(paths::normalised(file));
        // Every container has its own /dev, with `null` and `stdout`.
        self.mounts.iter().chain(&["/dev"]).any(|mount| path.starts_with(mount))
    }
}

fn is_output(log: &str) -> bool {
    log == "-" || log.starts_with("/dev/")
}

/// The files that a flag names. Their type is that of any string, so only the flag's name tells.
fn files_in<'a>(flag: &str, value: &'a str) -> Vec<&'a str> {
    const ENDINGS: &[&str] = &["-file", "-cafile", "-certfile", "-keyfile", "config", "-manifest"];
    const OTHERS: &[&str] = &[
        "kubelet-certificate-authority",
        "kubelet-client-certificate",
        "kubelet-client-key",
        "pv-recycler-pod-template-filepath-hostpath",
        "pv-recycler-pod-template-filepath-nfs",
    ];
    match (flag, value) {
        (_, "") | ("runtime-config", _) => Vec::new(),
        ("tls-sni-cert-key", _) => value.split([',', ':']).take(2).map(str::trim).collect(),
        _ if OTHERS.contains(&flag) || ENDINGS.iter().any(|ending| flag.ends_with(ending)) => vec![value],
        _ => Vec::new(),
    }
}
