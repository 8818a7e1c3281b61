//! Decoding NodeConfigs, and merging them by nodeadm's rules.

use super::shape;
use crate::fields::Fields;
use agent_model::json::{items, merge, text};
use agent_model::problem::Problem;
use agent_model::yaml::{self, Dialect};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use std::collections::BTreeMap;

pub const MIME_TYPE: &str = "application/node.eks.aws";
const VERSION: &str = "node.eks.aws/v1alpha1";
/// Not nodeadm's: the flags from a `cluster.toml`, each of which is one word whatever it holds.
pub const VERBATIM_FLAGS: &str = "bootstrap-agent/verbatimFlags";
/// Nor is this: `cni.bin_dir` from a `cluster.toml`, whose place in containerd's config depends on the format.
pub const CNI_BIN_DIR: &str = "bootstrap-agent/cniBinDir";

/// The `spec` of one document, or the one that several come to. It may hold secrets, so no error quotes it.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeConfig(pub(crate) Value);

impl std::fmt::Debug for NodeConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "NodeConfig for {:?}", self.cluster_name())
    }
}

/// The TOML of `containerd.config`, as a value that can be merged.
fn parse_toml(spec: &mut Value) -> Result<(), String> {
    let Some(config) = spec.pointer_mut("/containerd/config") else {
        return Ok(());
    };
    let table =
        crate::toml_source::Source::new("", text(config).as_bytes()).and_then(|source| source.parse::<toml::Table>());
    let line = |problem: Problem| {
        problem
            .line
            .map(|line| format!(", at its line {line}"))
            .unwrap_or_default()
    };
    *config = json!(table.map_err(|problem| format!("spec.containerd.config is not valid TOML{}", line(problem)))?);
    Ok(())
}

fn only_document(file: &str, text: &str) -> Result<Map<String, Value>, Problem> {
    // JSON's escapes and its tabs are not all YAML's.
    if let Ok(document) = serde_json::from_str(text) {
        return Ok(document);
    }
    let mut documents = match yaml::load(file, text, Dialect::Nodeadm) {
        Ok(documents) => documents,
        Err(yaml::Error::Invalid(problem) | yaml::Error::OverLimit(problem)) => return Err(problem),
    };
    documents.retain(|document| !document.is_null());
    if documents.len() > 1 {
        let problem = Problem::new(
            file,
            "it has several YAML documents, of which nodeadm reads only the first",
        );
        return Err(problem.suggest("give each a MIME part or a file of its own"));
    }
    match documents.pop() {
        None => Ok(Map::new()),
        Some(Value::Object(document)) => Ok(document),
        Some(_) => Err(Problem::new(file, "it is not a YAML map")),
    }
}

/// nodeadm's decoder finds these two keys in any case, unlike all others.
fn take_type_key(document: &mut Map<String, Value>, name: &str) -> Option<Value> {
    let key = document.keys().find(|key| key.eq_ignore_ascii_case(name))?.clone();
    document.remove(&key)
}

impl NodeConfig {
    /// Whether the text is a NodeConfig itself, and does not only hold one, as a script or a cloud-config may.
    pub fn is_in(text: &str) -> bool {
        let is_own_key = |line: &str| {
            line.trim_start_matches(['"', '\''])
                .to_lowercase()
                .starts_with("apiversion")
        };
        let mut content = text
            .lines()
            .filter(|line| !line.trim().is_empty() && !line.starts_with(['#', '-']));
        let Some(first) = content.clone().next() else {
            return false;
        };
        let indentation = &first[..first.len() - first.trim_start().len()];
        let has_own_version = content.any(|line| line.strip_prefix(indentation).is_some_and(is_own_key));
        text.contains("node.eks.aws") && (has_own_version || first.trim_start().starts_with('{'))
    }

    fn decode(file: &str, text: &str) -> Result<Self, Problem> {
        let mut document = only_document(file, text)?;
        if document.is_empty() {
            return Ok(Self(json!({})));
        }
        let version = take_type_key(&mut document, "apiVersion");
        let kind = take_type_key(&mut document, "kind");
        if version != Some(VERSION.into()) || kind != Some("NodeConfig".into()) {
            return Err(Problem::new(file, "it is of another kind or version")
                .suggest(format!("begin it with `apiVersion: {VERSION}` and `kind: NodeConfig`")));
        }
        let mut spec = shape::checked_spec(document).map_err(|why| Problem::new(file, why))?;
        parse_toml(&mut spec).map_err(|why| Problem::new(file, why))?;
        Ok(Self(spec))
    }

    /// The MIME parts of one source, merged. `file` is what errors call it. `None` if there is no part.
    pub fn of_parts(file: &str, texts: &[String]) -> Result<Option<Self>, Problem> {
        let mut configs = Vec::new();
        for (text, number) in texts.iter().zip(1..) {
            let name = if texts.len() == 1 {
                file.into()
            } else {
                format!("{file} {number}")
            };
            configs.push(Self::decode(&name, text)?);
        }
        Ok(Self::merged(configs))
    }

    /// Later ones win, but kubelet's flags add up.
    pub fn merged(configs: impl IntoIterator<Item = Self>) -> Option<Self> {
        configs.into_iter().reduce(|Self(mut earlier), Self(mut later)| {
            if let Some(Value::Array(flags)) = later.pointer_mut("/kubelet/flags") {
                flags.splice(..0, items(&earlier["kubelet"]["flags"]).cloned());
            }
            merge(&mut earlier, later);
            Self(earlier)
        })
    }

    /// The form in which a node saves it.
    pub fn to_json(&self) -> String {
        format!("{:#}\n", self.0)
    }

    pub fn cluster_name(&self) -> &str {
        text(&self.0["cluster"]["name"])
    }

    pub fn needs_private_dns_name(&self) -> bool {
        self.0["featureGates"]["InstanceIdNodeName"] != true
    }

    /// The variables for every service, the agent included.
    pub fn environment(&self) -> BTreeMap<String, String> {
        let given = self.0["instance"]["environment"]["default"]
            .as_object()
            .into_iter()
            .flatten();
        given
            .filter_map(|(name, value)| Some((name.clone(), crate::fields::scalar(value)?)))
            .collect()
    }

    pub(super) fn spec(&self) -> Fields {
        Fields::new("spec.".into(), self.0.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merged(specs: &[&str]) -> Result<Value, String> {
        let document = |spec| format!("apiVersion: {VERSION}\nkind: NodeConfig\nspec: {spec}\n");
        let texts: Vec<_> = specs.iter().map(document).collect();
        NodeConfig::of_parts("it", &texts)
            .map(|config| config.unwrap().0)
            .map_err(|problem| problem.to_string())
    }

    #[test]
    fn later_documents_win_but_flags_add_up_and_toml_merges() {
        let first = r#"{cluster: {name: a, cidr: x}, kubelet: {flags: [--a], config: {b: yes}}, containerd: {config: "[t]\na = 1"}}"#;
        let second = r#"{cluster: {name: "", cidr: z}, kubelet: {flags: [--b], config: {b: no}}, containerd: {config: "[t]\nb = 2"}}"#;
        let expected = json!({
            "cluster": { "name": "a", "cidr": "z" },
            "kubelet": { "flags": ["--a", "--b"], "config": { "b": false } },
            "containerd": { "config": { "t": { "a": 1, "b": 2 } } },
        });
        assert_eq!(merged(&[first, second]), Ok(expected));
    }

    #[test]
    fn what_a_template_leaves_empty_adds_nothing() {
        let specs = [
            "{kubelet: {flags: [--a, ~, --b]}}",
            "",
            "{kubelet: ~, novelty: ~}",
            "{kubelet: {flags: []}}",
        ];
        assert_eq!(merged(&specs), Ok(json!({ "kubelet": { "flags": ["--a", "--b"] } })));
    }

    #[test]
    fn what_nodeadm_would_refuse_or_drop_is_refused_by_name() {
        for (spec, words) in [
            ("{kubelet: {flags: --a}}", "spec.kubelet.flags is not a list"),
            ("{kubelet: {flags: [1]}}", "spec.kubelet.flags[0] is not text"),
            (
                "{kubelet: {flag: [--a]}}",
                "spec.kubelet.flag is not a field of NodeConfig; did you mean `flags`?",
            ),
            (
                "{featureGates: {FastImagePull: 'true'}}",
                "spec.featureGates.FastImagePull is not true or false",
            ),
            (
                "{instance: {environment: {default: {A: on}}}}",
                "spec.instance.environment.default.A is not text",
            ),
            (
                "{}\nkubelet: {flags: [--a]}",
                "kubelet is not a field of NodeConfig; indent it under `spec`",
            ),
            ("{}\n---\nspec: {}", "several YAML documents"),
        ] {
            let error = merged(&[spec]).unwrap_err();
            assert!(error.contains(words), "{error}");
        }
    }
}
