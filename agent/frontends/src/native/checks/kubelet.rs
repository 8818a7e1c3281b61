//! A group's settings and flags for kubelet.

use super::Checker;
use crate::native::Group;
use crate::native::kubelet_fields;
use agent_model::text;

const RESERVED_FIELDS: &[&str] = &[
    "apiVersion",
    "kind",
    "providerID",
    "containerRuntimeEndpoint",
    "registerWithTaints",
    "registerNode",
];

const RESERVED_FLAGS: &[&str] = &[
    "config",
    "kubeconfig",
    "bootstrap-kubeconfig",
    "hostname-override",
    "node-labels",
    "cloud-provider",
    "cert-dir",
    "root-dir",
    "provider-id",
];

/// Still common in guides, and gone by Kubernetes 1.27.
const REMOVED_FLAGS: &[&str] = &[
    "container-runtime",
    "network-plugin",
    "cni-bin-dir",
    "cni-conf-dir",
    "allow-privileged",
];

impl Checker<'_> {
    pub(super) fn kubelet(&mut self, name: &str, group: &Group) {
        let own = "remove it: the agent sets this itself, from `labels`, `taints` and [cluster]";
        for flag in group
            .kubelet_flags
            .keys()
            .filter(|flag| RESERVED_FLAGS.contains(&&***flag))
        {
            self.error(
                &["groups", name, "kubelet_flags", flag],
                "this flag is reserved for the agent",
                own,
            );
        }
        for flag in group
            .kubelet_flags
            .keys()
            .filter(|flag| REMOVED_FLAGS.contains(&&***flag))
        {
            self.error(
                &["groups", name, "kubelet_flags", flag],
                "kubelet no longer has this flag",
                "remove it",
            );
        }
        for (field, value) in &group.kubelet {
            let path = ["groups", name, "kubelet", field];
            match kubelet_fields::kind_of(field) {
                _ if RESERVED_FIELDS.contains(&field.as_str()) => {
                    self.error(&path, "this field is reserved for the agent", own)
                }
                Some(kind) if !(kind.accepts)(value) => {
                    self.error(&path, "kubelet cannot use this value", &format!("write {}", kind.name))
                }
                Some(_) => {}
                None if ["labels", "taints", "sysctls", "instances", "publish_dns"].contains(&field.as_str()) => {
                    self.error(
                        &path,
                        format!("unknown key `{field}`"),
                        &format!("move it up, under [groups.{name}]"),
                    );
                }
                None => {
                    let message = format!("unknown key `{field}`");
                    let near = text::closest(field, kubelet_fields::all());
                    let advice = near.map_or("use a KubeletConfiguration field".into(), |n| {
                        format!("did you mean `{n}`?")
                    });
                    if self.config.cluster.kubernetes_version.minor > kubelet_fields::COMPLETE_UNTIL_MINOR {
                        self.warning(&path, message + ", unless it is newer than this agent", &advice);
                    } else {
                        self.error(&path, message, &advice);
                    }
                }
            }
        }
    }
}
