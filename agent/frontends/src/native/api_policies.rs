//! What the protections mean for the API server: its flags, and its files for auditing, admission and authentication.
//!
//! Where the user gives such a file, the protection is merged into it.

use super::pod_flags::{PodFlags, is_true};
use agent_model::file::File;
use agent_model::json::{items, text};
use agent_model::protections::{Protection, Protections};
use agent_model::yaml;
use agent_ports::names::Version;
use agent_ports::{Content, paths};
use serde_json::{Value, json};

pub const AUDIT_POLICY: &str = "/etc/kubernetes/bootstrap-agent-audit.yaml";
pub const ADMISSION: &str = "/etc/kubernetes/bootstrap-agent-admission.yaml";
pub const AUTHENTICATION: &str = "/etc/kubernetes/bootstrap-agent-authentication.yaml";
const AUDIT_LOG: &str = "/var/log/kubernetes/audit/audit.log";

pub struct ApiServer<'a> {
    pub flags: &'a mut PodFlags,
    /// All that the config puts on the node.
    pub files: &'a mut Vec<File>,
    pub version: Version,
}

impl ApiServer<'_> {
    pub fn protect(&mut self, on: &Protections) {
        // This flag would otherwise replace kubeadm's.
        if self.flags.get("enable-admission-plugins").is_some() {
            self.flags.add_item("enable-admission-plugins", "NodeRestriction");
        }
        for &protection in on {
            match protection {
                Protection::NoJoinToken => self.trust_only_proven_nodes(),
                Protection::EncryptionKey => self.encryption(on.contains(&Protection::SecretsEncryption)),
                Protection::PodSecurity => self.pod_security(),
                Protection::AuditLog => self.audit_log(),
                Protection::NetworkPolicyGuard => self.needs_plugin(protection, "ValidatingAdmissionPolicy"),
                Protection::LimitedAnonymous => self.limit_anonymous(!on.contains(&Protection::NoJoinToken)),
                Protection::ShortTokens => {
                    let flag = "service-account-extend-token-expiration";
                    self.flags.set_for(protection, flag, "false", is_true);
                }
                // None of these is the API server's alone.
                Protection::NodeCertificates
                | Protection::SecretsEncryption
                | Protection::ControlPlaneHardening
                | Protection::KubeletHardening
                | Protection::EtcdCorruptionCheck => {}
            }
        }
    }

    fn needs_plugin(&mut self, protection: Protection, plugin: &str) {
        const FLAG: &str = "disable-admission-plugins";
        if self.flags.items(FLAG).contains(&plugin) {
            self.flags.conflict(FLAG, protection, format!("it needs {plugin}"));
        }
    }

    fn trust_only_proven_nodes(&mut self) {
        let protection = Protection::NoJoinToken;
        self.flags
            .set_for(protection, "enable-bootstrap-token-auth", "false", is_true);
        self.flags.set_for(
            protection,
            "kubelet-certificate-authority",
            paths::CLUSTER_CA,
            str::is_empty,
        );
        self.needs_plugin(protection, "NodeRestriction");
        let modes = self.flags.items("authorization-mode");
        if !modes.is_empty() && (modes.contains(&"AlwaysAllow") || !modes.contains(&"Node")) {
            let why = "only `Node`, with no `AlwaysAllow`, keeps a node to its own pods";
            self.flags.conflict("authorization-mode", protection, why);
        }
    }

    fn encryption(&mut self, encrypts: bool) {
        let flag = "encryption-provider-config";
        self.flags
            .set_for(Protection::SecretsEncryption, flag, paths::ENCRYPTION_CONFIG, |_| {
                encrypts
            });
    }

    fn audit_log(&mut self) {
        let protection = Protection::AuditLog;
        if self.flags.get("audit-policy-file").is_none() {
            self.write(AUDIT_POLICY, &audit_policy());
        }
        self.flags
            .set_for(protection, "audit-policy-file", AUDIT_POLICY, str::is_empty);
        self.flags.set_for(protection, "audit-log-path", AUDIT_LOG, |path| {
            ["", "/dev/null"].contains(&path)
        });
        // With 0, there is no limit on the number of files.
        self.flags
            .set_for(protection, "audit-log-maxbackup", "10", |files| files == "0");
        self.flags.set_unless_given("audit-log-maxsize", "100");
        self.flags.set_unless_given("audit-log-maxage", "30");
    }

    fn pod_security(&mut self) {
        const FLAG: &str = "admission-control-config-file";
        let protection = Protection::PodSecurity;
        self.needs_plugin(protection, "PodSecurity");
        let empty = json!({ "apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration" });
        let merged = self.edit(FLAG, (ADMISSION, empty), |document| {
            let mut plugins = Vec::from_iter(items(&document["plugins"]).cloned());
            match plugins.iter().find(|plugin| plugin["name"] == "PodSecurity") {
                None => plugins.push(pod_security_plugin()),
                Some(own)
                    if ["baseline", "restricted"].contains(&text(&own["configuration"]["defaults"]["enforce"])) => {}
                Some(_) => return Err("the file's own `configuration` of PodSecurity enforces no level".into()),
            }
            document["plugins"] = plugins.into();
            Ok(())
        });
        if let Err(why) = merged {
            self.flags.conflict(FLAG, protection, why);
        }
    }

    fn limit_anonymous(&mut self, takes_tokens: bool) {
        const FLAG: &str = "authentication-config";
        let protection = Protection::LimitedAnonymous;
        if self.flags.get("anonymous-auth").is_some() {
            let why = "the API server takes only one of the two, and kubelet's health checks need a way in";
            return self.flags.conflict("anonymous-auth", protection, why);
        }
        let api_version = if self.version.minor >= 34 { "v1" } else { "v1beta1" };
        let api_version = format!("apiserver.config.k8s.io/{api_version}");
        let mut own = json!({ "apiVersion": api_version, "kind": "AuthenticationConfiguration" });
        if self.flags.get("oidc-issuer-url").is_some() && self.flags.get(FLAG).is_none() {
            match self.take_oidc_flags() {
                Ok(issuer) => own["jwt"] = json!([issuer]),
                Err(why) => return self.flags.conflict("oidc-ca-file", protection, why),
            }
        }
        let mut open = vec!["/healthz", "/livez", "/readyz"];
        if takes_tokens {
            // `kubeadm join` finds the cluster by this.
            open.push("/api/v1/namespaces/kube-public/configmaps/cluster-info");
        }
        if let Err(why) = self.edit(FLAG, (AUTHENTICATION, own), |document| limit_to(&open, document)) {
            return self.flags.conflict(FLAG, protection, why);
        }
        if self.version.minor < 32 {
            self.flags
                .add_item("feature-gates", "AnonymousAuthConfigurableEndpoints=true");
        }
    }

    /// The API server refuses `oidc-*` flags beside an authentication file. This is the entry that says the same.
    fn take_oidc_flags(&mut self) -> Result<Value, String> {
        let ca = self.flags.get("oidc-ca-file").filter(|path| !path.is_empty());
        let ca = ca.map(|path| self.text_of(path)).transpose()?;
        let required = self.flags.remove("oidc-required-claim");
        let rules = required.iter().filter_map(|pair| pair.split_once('='));
        let rules = rules.map(|(claim, value)| json!({ "claim": claim.trim(), "requiredValue": value.trim() }));
        let mut take = |name: &str| self.flags.remove(&format!("oidc-{name}")).pop().unwrap_or_default();
        // A file allows every algorithm that has a public key, and has no field for fewer.
        for unused in ["ca-file", "signing-algs"] {
            take(unused);
        }
        let url = take("issuer-url");
        let claim = Some(take("username-claim")).filter(|claim| !claim.is_empty());
        let claim = claim.unwrap_or("sub".into());
        let prefix = match take("username-prefix").as_str() {
            "" if claim != "email" => format!("{url}#"),
            "" | "-" => String::new(),
            prefix => prefix.into(),
        };
        let mut entry = json!({
            "issuer": { "url": url, "audiences": [take("client-id")] },
            "claimMappings": { "username": { "claim": claim, "prefix": prefix } },
            "claimValidationRules": Vec::from_iter(rules),
        });
        let groups = json!({ "claim": take("groups-claim"), "prefix": take("groups-prefix") });
        if groups["claim"] != "" {
            entry["claimMappings"]["groups"] = groups;
        }
        if let Some(pem) = ca {
            entry["issuer"]["certificateAuthority"] = pem.into();
        }
        Ok(entry)
    }

    /// Changes the file that a flag names. Without the flag, the change is made to a document of the agent's own.
    fn edit(
        &mut self,
        flag: &str,
        (own_path, own): (&str, Value),
        change: impl FnOnce(&mut Value) -> Result<(), String>,
    ) -> Result<(), String> {
        let (path, mut document) = match self.flags.get(flag) {
            None => (own_path.to_owned(), own),
            Some(path) => {
                let document = yaml::object(path, &self.text_of(path)?);
                (path.into(), document.map_err(|problem| problem.to_string())?)
            }
        };
        change(&mut document)?;
        self.write(&path, &document);
        self.flags.set_unless_given(flag, &path);
        Ok(())
    }

    fn text_of(&self, path: &str) -> Result<String, String> {
        let file = self.files.iter().find(|file| file.path == path);
        let missing = || format!("the agent must read {path}, which is not under [control_plane.files]");
        Ok(file.ok_or_else(missing)?.content.text())
    }

    fn write(&mut self, path: &str, document: &Value) {
        let text = yaml::write(document);
        match self.files.iter_mut().find(|file| file.path == path) {
            Some(file) => file.content.bytes = text.into(),
            None => self.files.push(File::new(path, Content::private(text))),
        }
    }
}

/// Lets clients with no credentials ask for the `open` paths, and for those that the document opens already.
fn limit_to(open: &[&str], authentication: &mut Value) -> Result<(), String> {
    let given = &authentication["anonymous"];
    let mut conditions = Vec::from_iter(items(&given["conditions"]).cloned());
    if !given.is_null() && (given["enabled"] != true || conditions.is_empty()) {
        return Err("the file's `anonymous` must be enabled for kubelet's health checks, and have `conditions`".into());
    }
    for condition in open.iter().map(|path| json!({ "path": path })) {
        if !conditions.contains(&condition) {
            conditions.push(condition);
        }
    }
    authentication["anonymous"] = json!({ "enabled": true, "conditions": conditions });
    Ok(())
}

/// Who did what to which object, and never an object's contents.
fn audit_policy() -> Value {
    let heartbeats = json!({ "group": "coordination.k8s.io", "resources": ["leases"] });
    let events = ["", "events.k8s.io"].map(|group| json!({ "group": group, "resources": ["events"] }));
    json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived"],
        "rules": [
            { "level": "None", "nonResourceURLs": ["/healthz*", "/livez*", "/readyz*", "/version"] },
            { "level": "None", "verbs": ["get", "update"], "resources": [heartbeats] },
            { "level": "None", "verbs": ["create", "patch"], "resources": events },
            { "level": "Metadata" },
        ],
    })
}

fn pod_security_plugin() -> Value {
    json!({
        "name": "PodSecurity",
        "configuration": {
            "apiVersion": "pod-security.admission.config.k8s.io/v1",
            "kind": "PodSecurityConfiguration",
            // With `warn`, a Deployment whose pods would be refused says so when it is applied.
            "defaults": { "enforce": "baseline", "warn": "baseline", "audit": "baseline" },
            "exemptions": { "namespaces": ["kube-system"] },
        },
    })
}
