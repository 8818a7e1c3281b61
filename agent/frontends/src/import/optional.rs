//! The settings that are carried over only if `agent check` takes them: flags, files, names, mirrors and the proxy.

use crate::fields::{Fields, scalar};
use crate::kops::flags;
use agent_model::json::{self, items, text};
use agent_model::problem::Problem;
use agent_model::redact;
use base64::prelude::*;
use serde_json::{Value, json};
use std::collections::BTreeMap;

/// Each by its keys in `cluster.toml`.
#[derive(Default)]
pub struct Optional(BTreeMap<Vec<String>, Value>);

impl Optional {
    /// `groups` are those that have been converted. `lost` collects what is not carried over.
    pub fn take(cluster: &mut Fields, groups: &Value, lost: &mut Vec<String>) -> Self {
        let mut optional = Self::default();
        optional.flags(cluster, lost);
        optional.tokens(cluster, lost);
        optional.files(cluster, groups, lost);
        optional.network(cluster);
        optional
    }

    fn set(&mut self, keys: &[&str], value: impl Into<Value>) {
        self.0
            .insert(keys.iter().map(|key| key.to_string()).collect(), value.into());
    }

    pub fn add_to(&self, document: &mut Value) {
        for (keys, value) in &self.0 {
            json::merge(
                document,
                keys.iter()
                    .rev()
                    .fold(value.clone(), |inner, key| json!({ key: inner })),
            );
        }
    }

    /// Drops the settings that these errors are about, and says why.
    pub fn drop_refused(&mut self, errors: &[Problem]) -> Vec<String> {
        let mut dropped = Vec::new();
        self.0.retain(|keys, _| {
            let own = keys.join(".");
            let is_about_it = |key: &str| key == own || key.starts_with(&format!("{own}."));
            let error = errors
                .iter()
                .find(|error| error.key.as_deref().is_some_and(is_about_it));
            dropped.extend(error.map(|error| format!("what would be {own} ({})", error.message)));
            error.is_none()
        });
        dropped
    }

    fn flags(&mut self, cluster: &mut Fields, lost: &mut Vec<String>) {
        for (section, table, key) in [
            ("kubeAPIServer", flags::API_SERVER, "api_server_flags"),
            (
                "kubeControllerManager",
                flags::CONTROLLER_MANAGER,
                "controller_manager_flags",
            ),
            ("kubeScheduler", flags::SCHEDULER, "scheduler_flags"),
        ] {
            let mut settings = Fields::new(format!("{section}."), cluster.take(section).unwrap_or_default());
            let mut words = flags::take(&mut settings, table);
            words.extend(flags::take(&mut settings, flags::OIDC));
            let mut values = BTreeMap::<_, Vec<_>>::new();
            for (flag, value) in words.iter().filter_map(|word| word.strip_prefix("--")?.split_once('=')) {
                values.entry(flag).or_default().push(value);
            }
            for (flag, values) in values {
                let value = if let [only] = values[..] {
                    json!(only)
                } else {
                    json!(values)
                };
                self.set(&["control_plane", key, flag], value);
            }
            lost.extend(settings.unread());
        }
    }

    /// Running pods' tokens stay valid only if the issuer and the audience stay kOps'.
    fn tokens(&mut self, cluster: &Fields, lost: &mut Vec<String>) {
        let key = |flag: &str| Vec::from(["control_plane", "api_server_flags", flag].map(String::from));
        self.0
            .entry(key("api-audiences"))
            .or_insert("kubernetes.svc.default".into());
        if self.0.contains_key(&key("service-account-issuer")) {
            return;
        }
        // With either, kOps may have chosen a public address.
        let is_open = self.0.get(&key("anonymous-auth")).is_some_and(|value| value == "true");
        if is_open || cluster.has("serviceAccountIssuerDiscovery") {
            lost.push(format!("the issuer of pods' tokens ({})", super::ASK_FOR_FULL));
        } else {
            let issuer = format!("https://api.internal.{}", cluster.name);
            self.0.insert(key("service-account-issuer"), issuer.into());
        }
    }

    fn files(&mut self, cluster: &mut Fields, groups: &Value, lost: &mut Vec<String>) {
        for asset in cluster.take_list("fileAssets") {
            let usual_path = format!("/srv/kubernetes/assets/{}", text(&asset["name"]));
            let path = scalar(&asset["path"]).unwrap_or(usual_path);
            let mut content = Some(text(&asset["content"]).to_owned());
            if asset["isBase64"] == true {
                content =
                    content.and_then(|encoded| String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok());
            }
            // Every node reads `cluster.toml`, where kOps showed each node only its own files.
            let Some(content) = content.filter(|content| redact::secrets(content) == *content) else {
                lost.push(format!(
                    "the file {path} (it is not text, or may hold a secret: use `agent cluster secret`)"
                ));
                continue;
            };
            let file = json!({ "content": content, "mode": asset["mode"].as_str().unwrap_or("0440") });
            let roles = Vec::from_iter(items(&asset["roles"]).map(|role| super::role::role(text(role))));
            for (name, group) in groups.as_object().into_iter().flatten() {
                match group["role"].as_str() {
                    role if !roles.is_empty() && !roles.contains(&role) => {}
                    // Its pods see only these.
                    Some("control-plane") => self.set(&["control_plane", "files", &path], file.clone()),
                    _ => self.set(&["groups", name, "files", &path], file.clone()),
                }
            }
        }
    }

    fn network(&mut self, cluster: &mut Fields) {
        let names = [
            "additionalSans",
            "api.additionalSANs",
            "masterPublicName",
            "api.publicName",
        ];
        self.set(
            &["control_plane", "extra_names"],
            names.map(|key| cluster.take_list(key)).concat(),
        );
        for (registry, mirrors) in cluster.take_map("containerd.registryMirrors") {
            self.set(&["containerd", "mirrors", &registry], mirrors);
        }
        if let Some(host) = cluster.take_text("egressProxy.httpProxy.host") {
            let port = cluster
                .take_text("egressProxy.httpProxy.port")
                .map(|port| format!(":{port}"));
            let scheme = if host.contains("://") { "" } else { "http://" };
            let excluded = cluster.take_text("egressProxy.excludes").unwrap_or_default();
            let excluded = Vec::from_iter(excluded.split_terminator(',').map(str::trim));
            self.set(
                &["proxy"],
                json!({ "url": format!("{scheme}{host}{}", port.unwrap_or_default()), "no_proxy": excluded }),
            );
        }
        if cluster.take("kubeProxy.enabled") == Some(false.into()) {
            self.set(&["addons", "kube_proxy"], false);
        } else if let Some(mode) = cluster.take_text("kubeProxy.proxyMode") {
            self.set(&["addons", "kube_proxy_config", "mode"], mode);
        }
    }
}
