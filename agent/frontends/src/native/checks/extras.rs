//! A group's files, units, binaries and disks must not get in the agent's way, nor in each other's.

use super::Checker;
use crate::native::{Group, Role};
use agent_model::marks::DATA_DEVICES;
use agent_model::secrets::MOST_IN_A_GROUP;
use agent_ports::paths;

/// The beginnings of the paths that the agent or the kernel keeps.
const RESERVED: &[&str] = &[
    "/dev/",
    "/proc/",
    "/sys/",
    "/etc/bootstrap-agent/",
    "/run/bootstrap-agent/",
    "/etc/kubernetes/pki/",
    "/etc/kubernetes/manifests/etcd-",
    "/etc/kubernetes/manifests/kube-apiserver.",
    "/etc/kubernetes/manifests/kube-controller-manager.",
    "/etc/kubernetes/manifests/kube-scheduler.",
    "/mnt/master-",
    paths::BINARIES,
    paths::CONTAINERD_CONFIG,
    paths::CREDENTIAL_PROVIDERS,
    paths::ETCD_HOSTS,
    paths::INSTANCE_STORE,
    paths::KUBEADM_CONFIG,
    paths::KUBELET_CONFIG,
    paths::KUBELET_PKI,
    paths::STATE,
];
/// A volume that is mounted over one of these, or above it, would hide what the machine runs on.
const SYSTEM: &[&str] = &[
    "/boot", "/dev", "/etc", "/proc", "/run", "/sys", "/usr", "/bin", "/sbin", "/lib", "/lib64",
];
const DATA: &[&str] = &[
    paths::CONTAINERD_DATA,
    paths::KUBELET_DATA,
    paths::STATE,
    paths::BINARIES,
    paths::INSTANCE_STORE,
];

fn is_within(path: &str, directory: &str) -> bool {
    path.strip_prefix(directory)
        .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

fn overlap(one: &str, other: &str) -> bool {
    is_within(one, other) || is_within(other, one)
}

fn is_reserved(path: &str) -> bool {
    let (folder, name) = path.rsplit_once('/').unwrap_or_default();
    RESERVED.iter().any(|start| path.starts_with(start))
        || name.contains("bootstrap-agent")
        || name.ends_with(".absent")
        || name.ends_with(".agent-new")
        || (folder == "/etc/kubernetes" && name.ends_with(".conf"))
}

impl Checker<'_> {
    pub(super) fn extras(&mut self, name: &str, group: &Group) {
        let mirrored = |path: &str| {
            self.config
                .containerd
                .mirrors
                .keys()
                .any(|registry| path == format!("{}/{registry}/hosts.toml", paths::REGISTRY_HOSTS))
        };
        if self.config.secrets_of(group).len() > MOST_IN_A_GROUP {
            self.error(
                &["groups", name],
                "it uses too many secrets",
                &format!("use at most {MOST_IN_A_GROUP}"),
            );
        }
        for (path, file) in &group.files {
            let key = ["groups", name, "files", path];
            self.source_of_file(&key, file);
            if is_reserved(path) || mirrored(path) {
                self.error(&key, "this path is reserved for the agent", "choose another");
            } else if path.rsplit_once('/').is_some_and(|(folder, _)| folder == paths::UNITS) {
                self.error(&key, "this is a unit", &format!("put it under [groups.{name}.units]"));
            } else if group.volumes.iter().any(|volume| overlap(path, &volume.mount)) {
                self.error(&key, "a volume would hide it", "choose a path outside the volume");
            }
        }
        for (unit, text) in &group.units {
            let key = ["groups", name, "units", unit];
            if &**unit == "kubelet.service" || unit.contains("bootstrap-agent") {
                self.error(
                    &key,
                    "this unit is reserved for the agent",
                    "add a drop-in under `files` instead",
                );
            } else if !text.contains('[') {
                self.error(&key, "this is not a unit's text", "begin it with [Unit] or [Service]");
            }
        }
        for (program, _) in group.binaries.iter().filter(|(_, binary)| binary.urls.is_empty()) {
            self.error(
                &["groups", name, "binaries", program, "urls"],
                "there is no address",
                "list at least one",
            );
        }
        if group.max_pods_from_network && group.kubelet.contains_key("maxPods") {
            self.error(
                &["groups", name, "max_pods_from_network"],
                "`maxPods` is set too",
                "keep one of the two",
            );
        }
        self.data_volumes(name, group);
    }

    pub(super) fn control_plane_files(&mut self) {
        let groups = self.config.groups.iter();
        let groups = Vec::from_iter(groups.filter(|(_, group)| group.role == Role::ControlPlane));
        for mount in &self.config.control_plane.mounts {
            if [
                paths::PKI,
                "/etc/ssl/certs",
                "/etc/hosts",
                "/usr/local/bin",
                "/proc",
                "/sys",
                "/dev",
            ]
            .iter()
            .any(|own| overlap(&mount.path, own))
            {
                let message = format!("{} would hide what the pods need, or is mounted already", mount.path);
                self.error(&["control_plane", "mounts"], message, "mount a folder of its own");
            }
        }
        for (path, file) in &self.config.control_plane.files {
            let key = ["control_plane", "files", path];
            self.source_of_file(&key, file);
            if is_reserved(path) || is_within(path, paths::UNITS) || is_within(path, paths::STATIC_PODS) {
                self.error(&key, "this path is reserved for the agent", "choose another");
            }
            for (name, group) in &groups {
                if group.files.contains_key(path) {
                    self.error(&key, format!("the group {name} has this file too"), "keep one");
                } else if group.volumes.iter().any(|volume| overlap(path, &volume.mount)) {
                    self.error(&key, "a volume would hide it", "choose a path outside the volume");
                }
            }
        }
    }

    fn source_of_file(&mut self, key: &[&str], file: &crate::native::ExtraFile) {
        match (&file.content, &file.secret) {
            (None, None) => self.error(
                key,
                "missing key `content`",
                "add `content`, or `secret` with a secret's name",
            ),
            (Some(_), Some(_)) => self.error(key, "it has both `content` and `secret`", "keep one"),
            _ => {}
        }
    }

    fn data_volumes(&mut self, name: &str, group: &Group) {
        let key = ["groups", name, "volumes"];
        if group.volumes.len() > DATA_DEVICES.len() {
            return self.error(
                &key,
                "there are too many",
                &format!("list at most {}", DATA_DEVICES.len()),
            );
        }
        for (index, mount) in group.volumes.iter().map(|volume| &*volume.mount).enumerate() {
            let earlier = group.volumes[..index].iter().map(|volume| &*volume.mount);
            if let Some(other) = SYSTEM
                .iter()
                .chain(DATA)
                .copied()
                .chain(earlier)
                .find(|other| overlap(mount, other))
            {
                self.error(
                    &key,
                    format!("{mount} overlaps {other}"),
                    "mount it elsewhere, such as under /srv",
                );
            } else if is_reserved(mount) {
                self.error(
                    &key,
                    format!("{mount} is reserved for the agent"),
                    "mount it elsewhere, such as under /srv",
                );
            }
        }
    }
}
