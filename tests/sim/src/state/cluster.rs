//! What the API server holds, and how it answers.

pub use super::nodes::KubeNode;

use super::nodes::NodeChanges;
use crate::certificate::names_in;
use crate::eks::{self, Mapping};
use crate::example;
use agent_ports::{Credential, Reply, Request};
use base64::prelude::*;
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

pub(crate) const BINDINGS: &str = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings";

pub const KUBE_PROXY: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy";
pub const COREDNS: &str = "/apis/apps/v1/namespaces/kube-system/deployments/coredns";
const DEFINITIONS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/";

#[derive(Clone)]
pub struct Cluster {
    pub version: String,
    /// One that someone else made, and that never expires.
    pub token: String,
    pub approves_certificates: bool,
    pub accepts_certificates: bool,
    pub allocates_cidrs: bool,
    pub has_cloud_controller: bool,
    pub role: Mapping,
    pub nodes: BTreeMap<String, KubeNode>,
    pub node_changes: NodeChanges,
    /// The pods of every node.
    pub pods: Vec<Value>,
    /// Anything else, by its path.
    pub objects: BTreeMap<String, Value>,
    /// The Secrets that etcd has in plain text, as `namespace/name`.
    pub plain_secrets: BTreeSet<String>,
    /// Encrypted Secrets, each with the name of its key.
    pub secret_keys: BTreeMap<String, String>,
    /// The PodDisruptionBudgets that allow no eviction now. A pod's label `budget` names its own.
    pub exhausted_budgets: BTreeSet<String>,
    pub metrics: String,
    /// An API server has been set to encrypt Secrets.
    pub(crate) has_encrypted: bool,
    /// kubeadm's cluster-wide phases, each with the version that it ran for.
    pub kubeadm_runs: Vec<String>,
    pub(crate) cidrs_given: u32,
    pub(crate) writes: u32,
}

impl Default for Cluster {
    fn default() -> Self {
        let (nodes, pods, objects, kubeadm_runs) = Default::default();
        Self {
            version: "v1.34.3".into(),
            token: example::TOKEN.into(),
            approves_certificates: true,
            accepts_certificates: true,
            allocates_cidrs: true,
            has_cloud_controller: false,
            role: Mapping::Node,
            nodes,
            node_changes: NodeChanges::default(),
            pods,
            objects,
            kubeadm_runs,
            plain_secrets: BTreeSet::new(),
            secret_keys: BTreeMap::new(),
            exhausted_budgets: BTreeSet::new(),
            metrics: String::new(),
            has_encrypted: false,
            cidrs_given: 0,
            writes: 0,
        }
    }
}

/// RFC 7386.
fn merge_patch(target: &mut Value, patch: &Value) {
    let Some(fields) = patch.as_object() else {
        return target.clone_from(patch);
    };
    let mut merged = target.as_object().cloned().unwrap_or_default();
    for (key, value) in fields {
        if value.is_null() {
            merged.remove(key);
        } else {
            merge_patch(merged.entry(key).or_insert(Value::Null), value);
        }
    }
    *target = merged.into();
}

impl Cluster {
    pub fn accepts_token(&self, token: &str, now: SystemTime) -> bool {
        let (id, secret) = token.split_once('.').unwrap_or_default();
        let known = self
            .objects
            .get(&format!("/api/v1/namespaces/kube-system/secrets/bootstrap-token-{id}"));
        let expires =
            |known: &Value| humantime::parse_rfc3339(known["stringData"]["expiration"].as_str().unwrap()).unwrap();
        token == self.token
            || known.is_some_and(|known| known["stringData"]["token-secret"] == secret && expires(known) > now)
    }

    pub fn answer(&mut self, credential: &Credential, path: &str, request: Request, now: SystemTime) -> Reply {
        let (status, body) = match credential {
            Credential::Iam { .. } => panic!("a port was given a role in place of a token"),
            Credential::Token(token) if token.expose().starts_with("k8s-aws-v1.") => match self.role {
                _ if !token.expose().ends_with(&BASE64_URL_SAFE_NO_PAD.encode(eks::NAME)) => (401, json!({})),
                Mapping::Nobody => (401, json!({ "message": "Unauthorized" })),
                _ if path == "/version" => (200, json!({ "gitVersion": self.version })),
                Mapping::SomeoneElse => (
                    403,
                    json!({ "message": "User \"admin\" cannot get resource \"nodes\"" }),
                ),
                Mapping::Node => self
                    .serve(path, request)
                    .unwrap_or((404, json!({ "reason": "NotFound" }))),
            },
            Credential::Token(token) if !self.accepts_token(token.expose(), now) => {
                (401, json!({ "message": "Unauthorized" }))
            }
            Credential::Certificate(_) if !self.accepts_certificates => (401, json!({ "message": "Unauthorized" })),
            _ if ["/version", "/readyz"].contains(&path) => (200, json!({ "gitVersion": self.version })),
            Credential::Token(_) if path.contains("/certificatesigningrequests") => (200, json!({ "items": [] })),
            Credential::Certificate(pem) if self.lacks_rights(pem.expose()) => (403, json!({ "message": "Forbidden" })),
            Credential::Certificate(_) if path.ends_with("?dryRun=All") => return self.try_pod_security(path),
            Credential::Certificate(_) if path == "/metrics" => return Reply::new(200, self.metrics.clone()),
            Credential::Certificate(_) if request == Request::Watch => return self.watch_nodes(path),
            Credential::Certificate(_) => self
                .serve(path, request)
                .unwrap_or((404, json!({ "reason": "NotFound" }))),
            Credential::Token(_) | Credential::Anonymous => (403, json!({ "message": "Forbidden" })),
        };
        Reply::new(status, body.to_string())
    }

    fn watch_nodes(&mut self, path: &str) -> Reply {
        let (_, version) = path.split_once("&resourceVersion=").unwrap();
        self.node_changes.catch_up(&self.nodes);
        Reply::new(200, self.node_changes.since(version.parse().unwrap()))
    }

    /// An agent's own certificate has none until its group is bound.
    fn lacks_rights(&self, certificate: &str) -> bool {
        !self
            .objects
            .contains_key(&format!("{BINDINGS}/bootstrap-agent:control-planes"))
            && names_in(certificate)
                .iter()
                .any(|name| name.starts_with("bootstrap-agent:"))
    }

    /// A namespace here lists its pods that are above `baseline`, as `violations`.
    fn try_pod_security(&self, path: &str) -> Reply {
        let namespace = &self.objects[path.trim_end_matches("?dryRun=All")];
        let pods = namespace["violations"].as_array().into_iter().flatten();
        Reply {
            warnings: pods.map(|pod| format!("299 - {pod}")).collect(),
            ..Reply::new(200, "{}")
        }
    }

    /// The kinds of an API group, if that is what the path names. Every CRD here has the version `v1`.
    fn discovery(&self, path: &str) -> Option<Value> {
        let mut kinds = match path {
            "/api/v1" => vec![
                ("Namespace", false),
                ("ConfigMap", true),
                ("Secret", true),
                ("PersistentVolumeClaim", true),
            ],
            "/apis/apps/v1" => vec![("Deployment", true), ("DaemonSet", true)],
            "/apis/apiextensions.k8s.io/v1" => vec![("CustomResourceDefinition", false)],
            _ => Vec::new(),
        };
        for (_, definition) in self.objects.iter().filter(|(path, _)| path.starts_with(DEFINITIONS)) {
            if path == format!("/apis/{}/v1", definition["spec"]["group"].as_str()?) {
                kinds.push((definition["spec"]["names"]["kind"].as_str()?, true));
            }
        }
        let resource = |(kind, namespaced): &(&str, bool)| json!({ "name": kind.to_lowercase() + "s", "kind": kind, "namespaced": namespaced });
        (!kinds.is_empty()).then(|| json!({ "resources": Vec::from_iter(kinds.iter().map(resource)) }))
    }

    /// kubernetes/kubernetes, `pkg/registry/core/pod/storage/eviction.go`.
    fn evict(&mut self, eviction: &Value) -> Option<(u16, Value)> {
        let index = self
            .pods
            .iter()
            .position(|pod| pod["metadata"]["name"] == eviction["metadata"]["name"])?;
        let budget = self.pods[index]["metadata"]["labels"]["budget"].as_str();
        if let Some(budget) = budget.filter(|budget| self.exhausted_budgets.contains(*budget)) {
            let message = format!("The disruption budget {budget} needs 1 healthy pods and has 1 currently");
            return Some((429, json!({ "details": { "causes": [{ "message": message }] } })));
        }
        self.pods.remove(index);
        Some((201, json!({})))
    }

    fn serve(&mut self, path: &str, request: Request) -> Option<(u16, Value)> {
        let conflict = Some((409, json!({ "reason": "Conflict" })));
        self.writes += u32::from(request != Request::Get);
        let body = match (request, path.strip_prefix("/api/v1/nodes/")) {
            (Request::Get, Some(name)) => self.nodes.get(name)?.json(name),
            (Request::Patch(patch), Some(name)) => {
                let node = self.nodes.get_mut(name)?;
                match patch["spec"]["unschedulable"].as_bool() {
                    Some(is_cordoned) => node.is_cordoned = is_cordoned,
                    None => merge_patch(&mut node.labels, &patch["metadata"]["labels"]),
                }
                json!({})
            }
            (Request::Delete(only), Some(name))
                if self.nodes.get(name)?.json(name)["metadata"]["uid"] != only["preconditions"]["uid"] =>
            {
                return conflict;
            }
            (Request::Delete(_), Some(name)) => self.nodes.remove(name)?.json(name),
            (Request::Get, None) if path.starts_with("/api/v1/pods?") => {
                let node = path.split_once("spec.nodeName%3D").map(|(_, node)| node);
                let is_meant = |pod: &&Value| {
                    node.zip(pod["spec"]["nodeName"].as_str())
                        .is_none_or(|(asked, own)| asked == own)
                };
                json!({ "items": Vec::from_iter(self.pods.iter().filter(is_meant)) })
            }
            (Request::Post(eviction), None) if path.ends_with("/eviction") => return self.evict(eviction),
            (Request::Get, None)
                if path.starts_with("/api/v1/namespaces/kube-system/pods?labelSelector=k8s-app%3Dkube-dns") =>
            {
                let is_dns = |pod: &&Value| pod["metadata"]["labels"]["k8s-app"] == "kube-dns";
                json!({ "items": Vec::from_iter(self.pods.iter().filter(is_dns)) })
            }
            (Request::Delete(only), None) if path.contains("/pods/") => {
                let is_meant = |pod: &Value| pod["metadata"]["uid"] == only["preconditions"]["uid"];
                self.pods.remove(self.pods.iter().position(is_meant)?)
            }
            // In pages of two, so that every caller has to go on.
            (Request::Get, None) if path.starts_with("/api/v1/nodes?") => {
                // Every page has the first one's resource version.
                let (first, version) = match path.rsplit('=').next()?.split_once('_') {
                    Some((first, version)) => (first, version.to_owned()),
                    None => ("", self.node_changes.catch_up(&self.nodes).to_string()),
                };
                let mut rest = self.nodes.range(first.to_owned()..);
                let items: Vec<_> = rest.by_ref().take(2).map(|(name, node)| node.json(name)).collect();
                let next_page = rest.next().map(|(name, _)| format!("{name}_{version}"));
                json!({ "items": items, "metadata": { "continue": next_page, "resourceVersion": version } })
            }
            (Request::Get, None) if path.contains("?limit=") => {
                let collection = path.split('?').next()?;
                let is_in_it = |path: &str| path.rsplit_once('/').is_some_and(|(folder, _)| folder == collection);
                let objects = self.objects.iter().filter(|(path, _)| is_in_it(path));
                json!({ "items": Vec::from_iter(objects.map(|(_, object)| object)) })
            }
            (Request::Delete(_), None) => self.objects.remove(path)?,
            (Request::Get, None) => self.objects.get(path).cloned().or_else(|| self.discovery(path))?,
            (Request::Apply(manifest), None) => {
                let fresh = json!({ "metadata": { "uid": self.writes.to_string() } });
                let object = self.objects.entry(path.split('?').next()?.into()).or_insert(fresh);
                merge_patch(object, manifest);
                object.clone()
            }
            (Request::Post(object), None) => {
                let (path, mut object) = (
                    format!("{path}/{}", object["metadata"]["name"].as_str()?),
                    object.clone(),
                );
                for (key, value) in object["stringData"].as_object().cloned().unwrap_or_default() {
                    object["data"][key] = BASE64_STANDARD.encode(value.as_str()?).into();
                }
                object["metadata"]["resourceVersion"] = self.writes.to_string().into();
                if self.objects.contains_key(&path) {
                    return conflict;
                }
                self.objects.entry(path).or_insert(object).clone()
            }
            (Request::Patch(patch), None) => {
                let (object, read_at) = (self.objects.get_mut(path)?, &patch["metadata"]["resourceVersion"]);
                if !read_at.is_null() && *read_at != object["metadata"]["resourceVersion"] {
                    return conflict;
                }
                merge_patch(object, patch);
                object["metadata"]["resourceVersion"] = self.writes.to_string().into();
                object.clone()
            }
            (other, _) => panic!("the model has no {other:?} of {path}"),
        };
        Some((200, body))
    }
}
