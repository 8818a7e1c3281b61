//! The image and the settings of each etcd cluster.

use super::Checker;
use super::names::Program;
use crate::native::programs::{self, ETCD_CONFIG};
use crate::native::{Etcd, etcd_clusters};
use agent_model::etcd_names::version_of_image;
use agent_ports::names::Version;
use toml::Value;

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
const RESERVED_PREFIXES: &[&str] = &["initial-", "listen-", "advertise-", "discovery"];

/// Strings for which etcd exits unless they are one of these.
const CHOICES: &[(&str, &[&str])] = &[
    ("auto-compaction-mode", &["periodic", "revision"]),
    ("log-level", &["debug", "info", "warn", "error", "panic", "fatal"]),
];

const OLDEST_ETCD: Version = Version::new(3, 5, 10);

/// Before these, the tags like `3.5.21-0` on registry.k8s.io were Kubernetes' own builds, which have only `etcd` and
/// `etcdctl`. The tags like `v3.5.21` have always been etcd's: https://github.com/etcd-io/etcd/issues/19798
const FIRST_WITH_ETCDUTL: [Version; 2] = [Version::new(3, 5, 23), Version::new(3, 6, 5)];

impl Checker<'_> {
    pub(super) fn etcd_settings(&mut self) {
        let is_ours = self.config.is_managed() != Some(false);
        for cluster in etcd_clusters(self.config) {
            let Some(etcd) = self.config.etcd.get(&cluster.name) else {
                continue;
            };
            let program = Program {
                table: &ETCD_CONFIG,
                version: version_of_image(&cluster.image),
            };
            for (key, value) in &etcd.settings {
                let path = ["etcd", &cluster.name, "settings", key];
                if RESERVED_SETTINGS.contains(&&**key) || RESERVED_PREFIXES.iter().any(|start| key.starts_with(start)) {
                    self.error(&path, "this setting is reserved for the agent", "remove it");
                } else if !key.starts_with(char::is_alphabetic) || key.contains(|c: char| c == '_' || c.is_uppercase())
                {
                    self.error(
                        &path,
                        "etcd would ignore this spelling",
                        "write it like quota-backend-bytes",
                    );
                } else if is_ours {
                    self.setting(&path, program, "", key, value);
                    self.etcd_text(&path, key, value);
                }
            }
            if is_ours {
                self.etcd_image(&cluster.name, &cluster.image);
                self.elections(&cluster.name, etcd);
                self.compaction(&cluster.name, etcd, program.version);
            }
        }
    }

    fn etcd_image(&mut self, name: &str, image: &str) {
        let Some(version) = version_of_image(image) else { return };
        let path = ["etcd", name, "image"];
        let is_kubernetes_tag = ["registry.k8s.io/etcd:3", "k8s.gcr.io/etcd:3"]
            .iter()
            .any(|start| image.starts_with(start));
        let lacks_etcdutl = |first: &Version| first.minor == version.minor && version < *first;
        if version < OLDEST_ETCD {
            let message = format!("etcd {version} is older than {OLDEST_ETCD}, the oldest that the agent runs");
            self.refusal(&path, message, "use a later one, or remove it to get the default");
        } else if is_kubernetes_tag && FIRST_WITH_ETCDUTL.iter().any(lacks_etcdutl) {
            let advice = format!("use etcd's own build, registry.k8s.io/etcd:v{version}");
            self.refusal(
                &path,
                "this image lacks etcdutl, so no backup could be restored",
                &advice,
            );
        }
    }

    fn etcd_text(&mut self, path: &[&str], key: &str, value: &Value) {
        let Some(text) = value.as_str().filter(|text| !text.is_empty()) else {
            return;
        };
        let choices = CHOICES.iter().find(|(setting, _)| *setting == key);
        if let Some((_, choices)) = choices.filter(|(_, choices)| !choices.contains(&text)) {
            let advice = format!("write one of: {}", choices.join(", "));
            self.refusal(path, "etcd cannot use this value", &advice);
        }
        if key == "auto-compaction-retention" && text.parse::<u32>().is_err() && !programs::is_duration(text) {
            let advice = "write a number or a duration, like \"1\" or \"30m\"";
            self.refusal(path, "etcd cannot use this value", advice);
        }
    }

    /// etcd 3.5 has a default mode only on its command line. Without one it ignores a number, and exits at a duration.
    fn compaction(&mut self, name: &str, etcd: &Etcd, version: Option<Version>) {
        let text = |key| etcd.settings.get(key).and_then(Value::as_str).unwrap_or_default();
        let is_wanted = !["", "0"].contains(&text("auto-compaction-retention"));
        if is_wanted && text("auto-compaction-mode").is_empty() && version.is_some_and(|version| version.minor == 5) {
            let path = ["etcd", name, "settings", "auto-compaction-retention"];
            let advice = "add auto-compaction-mode = \"periodic\"";
            self.refusal(&path, "etcd 3.5 cannot use it without a mode", advice);
        }
    }

    fn elections(&mut self, name: &str, etcd: &Etcd) {
        const LONGEST_TIMEOUT: i64 = 50_000;
        let milliseconds = |key, usual| match etcd.settings.get(key) {
            None => Some(usual),
            Some(Value::Float(number)) => Some(*number as i64),
            Some(value) => value.as_integer(),
        };
        if let Some(heartbeat) = milliseconds("heartbeat-interval", 100)
            && let Some(timeout) = milliseconds("election-timeout", 1000)
            && (heartbeat == 0 || timeout < heartbeat.saturating_mul(5) || timeout > LONGEST_TIMEOUT)
        {
            let message =
                format!("etcd refuses a heartbeat of {heartbeat} ms with an election timeout of {timeout} ms");
            let advice =
                format!("make `election-timeout` at least 5 times `heartbeat-interval`, up to {LONGEST_TIMEOUT}");
            self.refusal(&["etcd", name, "settings"], message, &advice);
        }
    }
}
