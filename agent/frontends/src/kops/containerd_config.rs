//! containerd's `config.toml`, in a format in which it reads every setting.
//!
//! kOps up to 1.35 writes format 2 for any containerd, and later releases write 3 or 4. So the user's own additions
//! decide the format, and containerd migrates an older one by itself.

use crate::fields::Fields;
use agent_model::file::File;
use agent_model::json::merge;
use agent_model::render::containerd::{CRI_1, IMAGES_2, RUNTIME_2, has_inline_hosts, has_moved_settings};
use agent_model::values::Registry;
use agent_ports::names::Version;
use agent_ports::{Content, paths};
use serde_json::{Value, json};
use std::collections::BTreeMap;

/// Format 4 reads these tables' settings in plugins.
const SERVER_TABLES: [&str; 4] = ["debug", "grpc", "metrics", "ttrpc"];

/// What goes into the file.
pub struct Settings {
    pub containerd: Version,
    pub runtimes: Value,
    pub sandbox_image: Option<String>,
    /// Each registry's mirrors.
    pub mirrors: BTreeMap<String, Vec<String>>,
    pub cni_template: Option<&'static str>,
    pub has_selinux: bool,
    pub nri: Option<Value>,
    /// `configAdditions`, as tables.
    pub additions: Value,
}

pub struct Config {
    pub text: String,
    /// The mirrors' `hosts.toml`.
    pub hosts: Vec<File>,
    /// The additions that containerd would not read.
    pub unread: Vec<String>,
}

/// A key is a dotted path, in which a part with dots has quotes.
fn addition(key: &str, value: &Value) -> Value {
    let mut is_quoted = false;
    let is_separator = |c: char| {
        is_quoted ^= c == '"';
        c == '.' && !is_quoted
    };
    let parts: Vec<&str> = key.split(is_separator).map(|part| part.trim_matches('"')).collect();
    let value = value
        .as_str()
        .and_then(|text| text.parse::<bool>().ok())
        .map_or(value.clone(), Value::Bool);
    parts
        .into_iter()
        .rev()
        .fold(value, |inner, name| json!({ name: inner }))
}

pub fn additions(containerd_config: &mut Fields) -> Value {
    let mut tables = json!({});
    for (key, value) in containerd_config.take_map("configAdditions") {
        merge(&mut tables, addition(&key, &value));
    }
    tables
}

pub fn nri(settings: &mut Fields) -> Option<Value> {
    let mut plugin = json!({ "disable": false });
    for (key, name) in [
        ("pluginRequestTimeout", "plugin_request_timeout"),
        ("pluginRegistrationTimeout", "plugin_registration_timeout"),
    ] {
        if let Some(value) = settings.take(key) {
            plugin[name] = value;
        }
    }
    (settings.take_as::<Option<bool>>("enabled") != Some(false)).then_some(plugin)
}

/// Up to kOps 1.35 a mirror's path is used as it is, and from 1.36 containerd adds `/v2`. Where those differ, both are tried.
fn hosts_entries(mirror: &str) -> String {
    let is_local = ["localhost", "127.0.0.1", "[::1]"]
        .iter()
        .any(|host| mirror.starts_with(host));
    let url = if is_local {
        format!("http://{mirror}")
    } else {
        mirror.into()
    };
    let entry = |url: &str| format!("[host.{}]\ncapabilities = [\"pull\", \"resolve\"]\n", json!(url));
    let whole = entry(&url) + "override_path = true\n";
    let after_scheme = url
        .split_once("://")
        .map_or(&*url, |(_, rest)| rest)
        .trim_end_matches('/');
    if !after_scheme.contains('/') || after_scheme.ends_with("/v2") {
        entry(&url)
    } else if after_scheme.contains("/v2/") {
        whole
    } else {
        whole + &entry(&format!("{}/v2", url.trim_end_matches('/')))
    }
}

impl Settings {
    fn format(&self) -> u64 {
        let has_server_settings = SERVER_TABLES.iter().any(|table| self.additions[table].is_object());
        let by_content = if self.containerd.major < 2 || has_moved_settings(&self.additions["plugins"]) {
            2
        } else if self.containerd < Version::new(2, 3, 0) || has_server_settings {
            3
        } else {
            4
        };
        self.additions["version"].as_u64().unwrap_or(by_content)
    }

    /// When containerd migrates format 2, its registry and its sandbox image replace those of the newer table.
    fn additions_for(&self, format: u64) -> Value {
        let mut additions = self.additions.clone();
        let Some(images) = additions["plugins"].get_mut(IMAGES_2).and_then(Value::as_object_mut) else {
            return self.additions.clone();
        };
        if format == 2 {
            let registry = images
                .remove("registry")
                .map(|registry| json!({ "registry": registry }));
            let sandbox = images.get("pinned_images").and_then(|pinned| pinned.get("sandbox"));
            let sandbox = sandbox.map(|image| json!({ "sandbox_image": image }));
            for moved in [registry, sandbox].into_iter().flatten() {
                merge(&mut additions, json!({ "plugins": { CRI_1: moved } }));
            }
        }
        additions
    }

    fn unread(&self, format: u64) -> Vec<String> {
        let plugins = &self.additions["plugins"];
        let is_unread = |name: &&String| {
            let is_newer = [IMAGES_2, RUNTIME_2].contains(&name.as_str());
            let is_older = *name == CRI_1 && has_moved_settings(plugins);
            // A short name is from format 1, or lacks its quotes.
            (is_newer && self.containerd.major < 2) || (is_older && format > 2) || name.split('.').count() < 4
        };
        let names = plugins
            .as_object()
            .into_iter()
            .flat_map(|plugins| plugins.keys())
            .filter(is_unread);
        let containerd = self.containerd;
        names
            .map(|name| format!("containerdConfig.configAdditions under plugins.{name:?}, which containerd {containerd} does not read"))
            .collect()
    }

    /// The table `registry`, and the files that it points to.
    fn registry(&self, users: &Value) -> (Option<Value>, Vec<File>) {
        let folders: Result<Vec<Registry>, _> = self.mirrors.keys().map(|registry| registry.parse()).collect();
        match folders {
            Ok(_) if self.mirrors.is_empty() && !has_inline_hosts(users) => (None, Vec::new()),
            Ok(folders) if !has_inline_hosts(users) && users["config_path"].is_null() => {
                let file = |(folder, mirrors): (&Registry, &Vec<String>)| {
                    let text: String = mirrors.iter().map(|mirror| hosts_entries(mirror)).collect();
                    File::new(
                        format!("{}/{folder}/hosts.toml", paths::REGISTRY_HOSTS),
                        Content::public(text),
                    )
                };
                let files = folders.iter().zip(self.mirrors.values()).map(file).collect();
                (Some(json!({ "config_path": paths::REGISTRY_HOSTS })), files)
            }
            _ => {
                // containerd 2.2 has a default path, and refuses any beside this older form.
                let mut table = json!({ "config_path": "" });
                for (registry, mirrors) in &self.mirrors {
                    table["mirrors"][registry] = json!({ "endpoint": mirrors });
                }
                (Some(table), Vec::new())
            }
        }
    }

    pub fn render(&self) -> Result<Config, String> {
        let format = self.format();
        let (images, runtime) = if format == 2 {
            (CRI_1, CRI_1)
        } else {
            (IMAGES_2, RUNTIME_2)
        };
        let additions = self.additions_for(format);
        let (registry, hosts) = self.registry(&additions["plugins"][images]["registry"]);
        let sandbox = |image: &String| {
            if format == 2 {
                json!({ "sandbox_image": image })
            } else {
                json!({ "pinned_images": { "sandbox": image } })
            }
        };
        let tables = [
            (
                runtime,
                Some(json!({ "containerd": { "default_runtime_name": "runc", "runtimes": self.runtimes } })),
            ),
            (
                runtime,
                self.cni_template
                    .map(|path| json!({ "cni": { "conf_template": path } })),
            ),
            (runtime, self.has_selinux.then(|| json!({ "enable_selinux": true }))),
            (images, self.sandbox_image.as_ref().map(sandbox)),
            (images, registry.map(|registry| json!({ "registry": registry }))),
            ("io.containerd.nri.v1.nri", self.nri.clone()),
        ];
        let mut config = json!({ "version": format });
        for (plugin, table) in tables {
            if let Some(table) = table {
                merge(&mut config, json!({ "plugins": { plugin: table } }));
            }
        }
        merge(&mut config, additions);
        let text = toml::to_string(&config).map_err(|error| format!("containerdConfig.configAdditions: {error}"))?;
        Ok(Config {
            text,
            hosts,
            unread: self.unread(format),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(containerd: &str, given: Value, mirror: Option<&str>) -> (Value, Config) {
        let settings = Settings {
            containerd: containerd.parse().unwrap(),
            runtimes: json!({}),
            sandbox_image: Some("pause".into()),
            mirrors: mirror
                .map(|mirror| ("docker.io".into(), vec![mirror.into()]))
                .into_iter()
                .collect(),
            cni_template: None,
            has_selinux: false,
            nri: None,
            additions: additions(&mut Fields::new(String::new(), json!({ "configAdditions": given }))),
        };
        let config = settings.render().unwrap();
        (json!(config.text.parse::<toml::Table>().unwrap()), config)
    }

    const OLD_KEY: &str = r#"plugins."io.containerd.grpc.v1.cri".enable_cdi"#;
    const NEW_KEY: &str = r#"plugins."io.containerd.cri.v1.images".registry.headers.a"#;

    #[test]
    fn the_format_is_one_in_which_the_additions_are_read() {
        for (containerd, key, format) in [
            ("1.7.28", OLD_KEY, 2),
            ("2.1.5", OLD_KEY, 2),
            ("2.3.1", OLD_KEY, 2),
            ("2.1.5", NEW_KEY, 3),
            ("2.1.5", r#"plugins."io.containerd.grpc.v1.cri".stream_idle_timeout"#, 3),
            ("2.3.1", "metrics.address", 3),
            ("2.3.1", NEW_KEY, 4),
        ] {
            let (config, rendered) = render(containerd, json!({ key: "true" }), None);
            assert_eq!(
                (&config["version"], rendered.unread),
                (&json!(format), Vec::new()),
                "{containerd} {key}"
            );
        }
        let (config, _) = render("2.1.5", json!({ OLD_KEY: "true", NEW_KEY: "b" }), None);
        let table = &config["plugins"][CRI_1];
        assert_eq!(
            [&table["enable_cdi"], &table["sandbox_image"]],
            [&json!(true), &json!("pause")]
        );
        assert_eq!(table["registry"]["headers"]["a"], "b");
    }

    #[test]
    fn an_addition_that_containerd_would_not_read_is_named() {
        for (containerd, given, name) in [
            ("1.7.28", json!({ NEW_KEY: "b" }), IMAGES_2),
            ("2.1.5", json!({ OLD_KEY: "true", "version": 3 }), CRI_1),
            ("2.1.5", json!({ "plugins.cri.enable_cdi": "true" }), "\"cri\""),
        ] {
            assert!(render(containerd, given, None).1.unread[0].contains(name));
        }
    }

    #[test]
    fn a_mirrors_path_is_kept() {
        let hosts = |mirror| render("2.1.5", json!({}), Some(mirror)).1.hosts[0].content.text();
        assert!(!hosts("https://mirror.example.com/").contains("override_path"));
        assert!(hosts("https://1.dkr.ecr.example.com/v2/docker-hub").ends_with("override_path = true\n"));
        assert!(hosts("localhost:5000").starts_with("[host.\"http://localhost:5000\"]"));
        assert_eq!(hosts("https://mirror.example.com/hub").matches("[host.").count(), 2);
    }

    #[test]
    fn mirrors_go_inline_beside_the_users_own() {
        let tls = r#"plugins."io.containerd.grpc.v1.cri".registry.configs."a.example.com".tls.ca_file"#;
        let (config, rendered) = render("1.7.28", json!({ tls: "/ca" }), Some("https://mirror.example.com"));
        let registry = &config["plugins"][CRI_1]["registry"];
        assert_eq!(registry["config_path"], "");
        assert_eq!(
            registry["mirrors"]["docker.io"]["endpoint"],
            json!(["https://mirror.example.com"])
        );
        assert_eq!(rendered.hosts, []);
    }
}
