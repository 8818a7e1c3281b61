//! Reading kubeconfigs. No error quotes one, since it may hold a key.

use agent_model::json::items;
use agent_ports::fault::Fault;
use agent_ports::{ApiAccess, Credential, PortResult, Ports, Secret};
use base64::prelude::*;
use serde_json::Value;

/// A YAML or JSON file that holds one object.
pub async fn read_yaml(ports: &Ports, path: &str) -> PortResult<Option<Value>> {
    let Some(file) = ports.files.read(path).await? else {
        return Ok(None);
    };
    let text = agent_model::text::decode(&file.bytes).map_err(|why| Fault::local("read", path, why))?;
    let value = agent_model::yaml::documents::<Value>(path, &text)
        .ok()
        .and_then(|all| all.into_iter().find(Value::is_object));
    value
        .map(Some)
        .ok_or_else(|| Fault::local("read", path, "it is not valid YAML"))
}

/// The current context of a kubeconfig.
pub struct Kubeconfig {
    pub path: String,
    pub server: String,
    pub ca: String,
    /// The client certificate and its key, if it uses those.
    pub certificate: Option<Secret>,
    user: Value,
}

impl Kubeconfig {
    pub async fn read(ports: &Ports, path: &str) -> PortResult<Option<Self>> {
        let Some(file) = read_yaml(ports, path).await? else {
            return Ok(None);
        };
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
        let material = async |owner: &Value, key: &str| -> PortResult<Option<String>> {
            if let Some(data) = owner[format!("{key}-data")].as_str() {
                return Ok(BASE64_STANDARD
                    .decode(data.split_whitespace().collect::<String>())
                    .ok()
                    .map(|bytes| String::from_utf8_lossy(&bytes).into()));
            }
            let Some(name) = owner[key].as_str() else {
                return Ok(None);
            };
            Ok(ports
                .files
                .read(&std::path::Path::new(path).with_file_name(name).to_string_lossy())
                .await?
                .map(|file| file.text()))
        };
        let key = material(&user, "client-key").await?.unwrap_or_default();
        let pair = |certificate: String| {
            Secret::new(if certificate == key {
                certificate
            } else {
                format!("{certificate}\n{key}")
            })
        };
        Ok(Some(Self {
            path: path.into(),
            server: cluster["server"]
                .as_str()
                .unwrap_or_default()
                .trim_end_matches('/')
                .into(),
            ca: material(&cluster, "certificate-authority").await?.unwrap_or_default(),
            certificate: material(&user, "client-certificate").await?.map(pair),
            user,
        }))
    }

    pub fn access(&self, credential: Credential) -> ApiAccess {
        ApiAccess {
            endpoint: self.server.clone(),
            ca: self.ca.clone(),
            credential,
        }
    }

    pub async fn credential(&self, ports: &Ports) -> PortResult<Credential> {
        let (exec, text) = (&self.user["exec"], |value: &Value| {
            value.as_str().unwrap_or_default().to_owned()
        });
        let token = match (&self.certificate, self.user["token"].as_str()) {
            (Some(pair), _) => return Ok(Credential::Certificate(pair.clone())),
            (None, Some(token)) => token.to_owned(),
            (None, None) if exec.is_object() => {
                let words: Vec<_> = [&exec["command"]]
                    .into_iter()
                    .chain(items(&exec["args"]))
                    .map(text)
                    .collect();
                let environment: Vec<_> = items(&exec["env"])
                    .map(|it| (text(&it["name"]), text(&it["value"])))
                    .collect();
                let output = ports.host.run_credential_plugin(&words, &environment).await?;
                text(&serde_json::from_str::<Value>(output.expose()).unwrap_or_default()["status"]["token"])
            }
            (None, None) => return Err(Fault::local("use", &self.path, "it leads to no credentials")),
        };
        Ok(Credential::Token(Secret::new(token)))
    }
}
