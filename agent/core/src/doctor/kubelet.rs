//! Finding out how kubelet is set up, whichever tool did it.

use super::{Checked, Not};
use crate::pki::Secret;
use crate::ports::{Credential, Ports};
use crate::render::{self, kubelet::UNIT};
use crate::{paths, phases::api::items};
use base64::prelude::*;
use serde_json::{Value, json};

/// The config and kubeconfig of kubeadm, Kubespray, kOps and EKS, for when kubelet is not running.
const LAYOUTS: &[(&str, &str)] = &[
    (paths::KUBELET_CONFIG, paths::KUBECONFIG),
    ("/etc/kubernetes/kubelet-config.yaml", paths::KUBECONFIG),
    ("/var/lib/kubelet/kubelet.conf", "/var/lib/kubelet/kubeconfig"),
    ("/etc/kubernetes/kubelet/config.json", "/var/lib/kubelet/kubeconfig"),
    ("/etc/kubernetes/kubelet/kubelet-config.json", "/var/lib/kubelet/kubeconfig"),
];

/// The flags that the checks care about, and the config fields that they override.
const FLAGS: &[(&str, &str)] = &[
    ("cgroup-driver", "cgroupDriver"),
    ("fail-swap-on", "failSwapOn"),
    ("resolv-conf", "resolvConf"),
    ("container-runtime-endpoint", "containerRuntimeEndpoint"),
];

pub(super) struct Setup {
    pub config_path: String,
    /// With drop-ins and flags laid over it.
    pub config: Value,
    /// `None` for a standalone kubelet.
    pub kubeconfig_path: Option<String>,
    pub node_name: Option<String>,
}

/// No error quotes the file, which may hold a key.
async fn read_yaml(ports: &Ports, path: &str) -> Checked<Option<Value>> {
    let Some(file) = ports.files.read(path).await? else { return Ok(None) };
    let value = serde_saphyr::from_str::<Value>(&file.text()).ok().filter(Value::is_object);
    value.map(Some).ok_or_else(|| Not::Unknown(format!("{path} is not valid YAML")))
}

pub(super) async fn discover(ports: &Ports) -> Checked<Setup> {
    let process = ports.systemd.unit(UNIT).await.ok().and_then(|unit| unit.process);
    let arguments = process.map(|process| process.arguments).unwrap_or_default();
    let flag = |name: &str| {
        let value = |(at, word): (usize, &String)| match word.strip_prefix("--")?.strip_prefix(name)? {
            "" => arguments.get(at + 1).cloned(),
            rest => rest.strip_prefix('=').map(String::from),
        };
        arguments.iter().enumerate().filter_map(value).next_back()
    };
    let running = flag("config").map(|config| (config, flag("kubeconfig")));
    let usual = LAYOUTS.iter().map(|(config, kubeconfig)| (config.to_string(), Some(kubeconfig.to_string())));
    for (config_path, kubeconfig_path) in running.into_iter().chain(usual) {
        let Some(mut config) = read_yaml(ports, &config_path).await? else { continue };
        let drop_ins = flag("config-dir").unwrap_or_else(|| format!("{config_path}.d"));
        for name in ports.files.list(&drop_ins).await?.iter().filter(|name| name.ends_with(".conf")) {
            render::merge(&mut config, read_yaml(ports, &format!("{drop_ins}/{name}")).await?.unwrap_or(json!({})));
        }
        for (field, value) in FLAGS.iter().filter_map(|(name, field)| Some((*field, flag(name)?))) {
            render::merge(&mut config, json!({ field: value.parse::<bool>().map_or(json!(value), Value::Bool) }));
        }
        return Ok(Setup { config_path, config, kubeconfig_path, node_name: flag("hostname-override") });
    }
    Err(Not::Unknown("kubelet is not running, and there is no config where the usual tools put it".into()))
}

/// The current context of a kubeconfig.
pub(super) struct Kubeconfig {
    pub path: String,
    pub server: String,
    pub ca: String,
    /// The client certificate and its key, if it uses those.
    pub certificate: Option<Secret>,
    user: Value,
}

impl Kubeconfig {
    pub async fn read(ports: &Ports, path: &str) -> Checked<Option<Self>> {
        let Some(file) = read_yaml(ports, path).await? else { return Ok(None) };
        let entry = |kind: &str, name: &Value| {
            let list = || items(&file[format!("{kind}s")]);
            list()
                .find(|entry| entry["name"] == *name)
                .or(list().next())
                .map(|entry| entry[kind].clone())
                .unwrap_or_default()
        };
        let context = entry("context", &file["current-context"]);
        let (cluster, user) = (entry("cluster", &context["cluster"]), entry("user", &context["user"]));
        // Each is either inline, in base64, or a path relative to the kubeconfig.
        let material = async |owner: &Value, key: &str| -> Checked<Option<String>> {
            if let Some(data) = owner[format!("{key}-data")].as_str() {
                return Ok(BASE64_STANDARD.decode(data).ok().map(|bytes| String::from_utf8_lossy(&bytes).into()));
            }
            let Some(name) = owner[key].as_str() else { return Ok(None) };
            Ok(ports
                .files
                .read(&std::path::Path::new(path).with_file_name(name).to_string_lossy())
                .await?
                .map(|file| file.text()))
        };
        let key = material(&user, "client-key").await?.unwrap_or_default();
        let pair = |certificate: String| {
            Secret::new(if certificate == key { certificate } else { format!("{certificate}\n{key}") })
        };
        Ok(Some(Self {
            path: path.into(),
            server: cluster["server"].as_str().unwrap_or_default().trim_end_matches('/').into(),
            ca: material(&cluster, "certificate-authority").await?.unwrap_or_default(),
            certificate: material(&user, "client-certificate").await?.map(pair),
            user,
        }))
    }

    pub async fn credential(&self, ports: &Ports) -> Checked<Credential> {
        let (exec, text) = (&self.user["exec"], |value: &Value| value.as_str().unwrap_or_default().to_owned());
        let token = match (&self.certificate, self.user["token"].as_str()) {
            (Some(pair), _) => return Ok(Credential::Certificate(pair.clone())),
            (None, Some(token)) => token.to_owned(),
            (None, None) if exec.is_object() => {
                let words: Vec<_> = [&exec["command"]].into_iter().chain(items(&exec["args"])).map(text).collect();
                let environment: Vec<_> =
                    items(&exec["env"]).map(|it| (text(&it["name"]), text(&it["value"]))).collect();
                let output = ports.host.run_credential_plugin(&words, &environment).await?;
                text(&serde_json::from_str::<Value>(output.expose()).unwrap_or_default()["status"]["token"])
            }
            (None, None) => return Err(Not::Unknown(format!("{} leads to no credentials", self.path))),
        };
        Ok(Credential::Token(Secret::new(token)))
    }
}
