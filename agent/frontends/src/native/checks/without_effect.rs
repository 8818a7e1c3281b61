//! Keys that nothing reads, given the rest of the config. None can change how a node works, so each is a warning.

use super::Checker;
use crate::native::{ControlPlane, Role};
use agent_model::values::Backups;

impl Checker<'_> {
    pub(super) fn keys_without_effect(&mut self) {
        let config = self.config;
        if config.is_managed() == Some(false) {
            let only_managed = ControlPlane {
                managed: config.control_plane.managed,
                ..ControlPlane::default()
            };
            if config.control_plane != only_managed {
                let message = "its settings have no effect, since the agent runs no API server of this cluster";
                self.warning(&["control_plane"], message, "remove them");
            }
            if config.backups.enabled && config.backups != Backups::default() {
                let message = "no backup is taken, since the agent does not run this cluster's etcd";
                self.warning(&["backups"], message, "remove it");
            }
            for (name, _) in config
                .etcd
                .iter()
                .filter(|(_, etcd)| etcd.image.is_some() || !etcd.settings.is_empty())
            {
                let message = "`image` and `settings` have no effect, since the agent does not run this cluster's etcd";
                self.warning(&["etcd", name], message, "remove them");
            }
        }
        for (name, group) in config.groups.iter().filter(|(_, group)| group.role == Role::Etcd) {
            for (key, is_given) in [("labels", !group.labels.is_empty()), ("taints", group.taints.is_some())] {
                if is_given && !config.defaults.contains_key(key) {
                    self.warning(
                        &["groups", name, key],
                        "an instance with role `etcd` has no Node",
                        "remove it",
                    );
                }
            }
        }
    }
}
