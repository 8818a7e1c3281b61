//! What the control plane keeps in the cluster: kubeadm's two add-ons, and the user's manifests.

use crate::json::{items, text};
use crate::problem::Problem;
use crate::yaml::{self, Dialect};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::fmt;

/// What the config says of the add-ons that kubeadm installs. This is a stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BuiltIn {
    pub kube_proxy: bool,
    pub coredns: bool,
    /// Fields of `KubeProxyConfiguration`.
    pub kube_proxy_config: Value,
}

/// An object as its manifest names it. This is a stored format.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ObjectName {
    pub api_version: String,
    pub kind: String,
    /// Empty if the manifest gives none.
    pub namespace: String,
    pub name: String,
}

impl ObjectName {
    pub fn of(object: &Value) -> Self {
        Self {
            api_version: text(&object["apiVersion"]).into(),
            kind: text(&object["kind"]).into(),
            namespace: text(&object["metadata"]["namespace"]).into(),
            name: text(&object["metadata"]["name"]).into(),
        }
    }

    /// Other objects need these to exist.
    pub fn comes_first(&self) -> bool {
        ["Namespace", "CustomResourceDefinition"].contains(&&*self.kind)
    }

    /// Deleting one of these takes other objects or data with it.
    pub fn is_never_pruned(&self) -> bool {
        self.comes_first() || ["PersistentVolume", "PersistentVolumeClaim"].contains(&&*self.kind)
    }

    /// The parts go into a URL, so none may lead elsewhere.
    fn check(&self) -> Result<(), String> {
        let is_plain = |part: &str| {
            let is_plain_letter = |letter: char| letter.is_ascii_alphanumeric() || "-_.:@+".contains(letter);
            part.chars().all(is_plain_letter) && ![".", ".."].contains(&part)
        };
        for (field, value) in [
            ("apiVersion", &self.api_version),
            ("kind", &self.kind),
            ("metadata.name", &self.name),
        ] {
            if value.is_empty() {
                return Err(format!("it has no `{field}` that is text"));
            }
        }
        let mut parts = self
            .api_version
            .splitn(2, '/')
            .chain([&*self.kind, &self.namespace, &self.name]);
        match parts.find(|part| !is_plain(part)) {
            Some(part) => Err(format!("{part:?} cannot be part of an object's name")),
            None => Ok(()),
        }
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace.as_str() {
            "" => write!(f, "{}/{}", self.kind, self.name),
            namespace => write!(f, "{}/{namespace}/{}", self.kind, self.name),
        }
    }
}

/// The objects in a file, as kubectl reads it. No error quotes the file, which may hold Secrets.
pub fn objects_in(file: &str, bytes: &[u8]) -> Result<Vec<Value>, Problem> {
    let content = crate::text::decode(bytes).map_err(|why| Problem::new(file, why).suggest("save it as UTF-8"))?;
    let documents = yaml::load(file, &content, Dialect::Nodeadm);
    let documents = documents.map_err(|(yaml::Error::Invalid(problem) | yaml::Error::OverLimit(problem))| problem)?;
    let mut objects = Vec::new();
    for document in documents.into_iter().filter(|document| !document.is_null()) {
        if text(&document["kind"]).ends_with("List") && document["items"].is_array() {
            objects.extend(items(&document["items"]).cloned());
        } else {
            objects.push(document);
        }
    }
    for (index, object) in objects.iter().enumerate() {
        ObjectName::of(object).check().map_err(|why| {
            Problem::new(file, format!("object {} cannot be applied: {why}", index + 1))
                .suggest("list only finished manifests, such as the output of `helm template` or `kustomize build`")
        })?;
        let hook = text(&object["metadata"]["annotations"]["helm.sh/hook"]);
        if !hook.is_empty() && !hook.contains("install") && !hook.contains("upgrade") {
            let message = format!(
                "{} is a Helm hook for {hook}, and would be run at once",
                ObjectName::of(object)
            );
            return Err(Problem::new(file, message).suggest("take it out, or give `helm template` the flag --no-hooks"));
        }
    }
    Ok(objects)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(manifest: &str) -> Result<Vec<String>, String> {
        let objects = objects_in("a.yaml", manifest.as_bytes()).map_err(|problem| problem.to_string())?;
        Ok(objects
            .iter()
            .map(|object| ObjectName::of(object).to_string())
            .collect())
    }

    #[test]
    fn lists_are_opened_and_empty_documents_skipped() {
        let manifest = "---\n# Source: chart\n---\napiVersion: v1\nkind: List\nitems:\n\
            - { apiVersion: v1, kind: Secret, metadata: { name: a, namespace: b } }\n\
            - { apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: { name: 'system:c' } }\n";
        assert_eq!(names(manifest).unwrap(), ["Secret/b/a", "ClusterRole/system:c"]);
    }

    #[test]
    fn a_mode_is_octal_as_for_kubectl() {
        let manifest = b"{ apiVersion: v1, kind: Pod, metadata: { name: a }, mode: 0644 }";
        assert_eq!(objects_in("a.yaml", manifest).unwrap()[0]["mode"], 0o644);
    }

    #[test]
    fn a_name_leads_nowhere_else() {
        for metadata in ["name: ../b", "name: 'a?b'", "name: a, namespace: ..", "generateName: a"] {
            let refusal = names(&format!("{{ apiVersion: v1, kind: Pod, metadata: {{ {metadata} }} }}"));
            assert!(
                refusal.unwrap_err().contains("object 1 cannot be applied"),
                "{metadata}"
            );
        }
    }
}
