//! Reading NodeConfigs, and merging them by nodeadm's rules.

use crate::config::Problem;
use crate::fields::Fields;
use crate::phases::api::{items, text};
use crate::render::merge;
use crate::yaml;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::BTreeMap;

const VERSION: &str = "node.eks.aws/v1alpha1";
/// Not nodeadm's: the flags from a `cluster.toml`, each of which is one word whatever it holds.
pub const VERBATIM_FLAGS: &str = "bootstrap-agent/verbatimFlags";
/// Within these an empty value is a value. Anywhere else it leaves an earlier document's as it is.
const FREE_FORM: [&str; 4] = ["config", "baseRuntimeSpec", "environment", "featureGates"];

/// The `spec` that all documents come to. It may hold secrets, so no error quotes it.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeConfig(pub(crate) Value);

impl std::fmt::Debug for NodeConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "NodeConfig for {:?}", self.cluster_name())
    }
}

fn without_empty(spec: &mut Value) {
    let Some(map) = spec.as_object_mut() else { return };
    map.retain(|_, value| ![json!(null), json!(""), json!([])].contains(value));
    map.iter_mut().filter(|(key, _)| !FREE_FORM.contains(&key.as_str())).for_each(|(_, value)| without_empty(value));
}

/// The TOML of `containerd.config`, as a value that can be merged.
fn parse_toml(spec: &mut Value) -> Result<(), String> {
    let Some(config) = spec.pointer_mut("/containerd/config") else { return Ok(()) };
    let given = config.as_str().ok_or("spec.containerd.config is not a string of TOML")?;
    let table = crate::config::Source::new("", given.as_bytes()).and_then(|source| source.parse::<toml::Table>());
    let line = |problem: Problem| problem.line.map(|line| format!(", at its line {line}")).unwrap_or_default();
    *config = json!(table.map_err(|problem| format!("spec.containerd.config is not valid TOML{}", line(problem)))?);
    Ok(())
}

impl NodeConfig {
    pub fn is_in(text: &str) -> bool {
        text.lines().any(|line| line.contains("apiVersion") && line.contains("node.eks.aws/"))
    }

    /// Later documents win, but kubelet's flags add up. `None` if there is no document.
    pub fn merged(texts: Vec<String>) -> Result<Option<Self>, Problem> {
        let mut all: Option<Value> = None;
        for (index, text) in texts.iter().enumerate() {
            let file = if texts.len() == 1 { "NodeConfig".into() } else { format!("NodeConfig {}", index + 1) };
            for mut document in yaml::objects(&file, text)? {
                if document["apiVersion"] != VERSION || document["kind"] != "NodeConfig" {
                    return Err(Problem::new(&file, "it is of another kind or version")
                        .suggest(format!("begin it with `apiVersion: {VERSION}` and `kind: NodeConfig`")));
                }
                let (all, mut spec) = (all.get_or_insert(json!({})), document["spec"].take());
                if !spec.is_object() {
                    return Err(Problem::new(&file, "it has no `spec`"));
                }
                without_empty(&mut spec);
                parse_toml(&mut spec).map_err(|why| Problem::new(&file, why))?;
                if let Some(Value::Array(flags)) = spec.pointer_mut("/kubelet/flags") {
                    flags.splice(..0, items(&all["kubelet"]["flags"]).cloned());
                }
                merge(all, spec);
            }
        }
        Ok(all.map(Self))
    }

    pub fn cluster_name(&self) -> &str {
        text(&self.0["cluster"]["name"])
    }

    pub fn needs_private_dns_name(&self) -> bool {
        self.0["featureGates"]["InstanceIdNodeName"] != true
    }

    /// The variables for every service, the agent included.
    pub fn environment(&self) -> BTreeMap<String, String> {
        let given = self.0["instance"]["environment"]["default"].as_object().into_iter().flatten();
        given.filter_map(|(name, value)| Some((name.clone(), crate::fields::scalar(value)?))).collect()
    }

    pub(super) fn spec(&self) -> Fields {
        Fields::new("spec.".into(), self.0.clone())
    }
}

#[test]
fn later_documents_win_but_flags_add_up_and_toml_merges() {
    let document = |spec: &str| format!("apiVersion: {VERSION}\nkind: NodeConfig\nspec: {spec}\n");
    let first = r#"{cluster: {name: a, cidr: x}, kubelet: {flags: [--a], config: {on: true}}, containerd: {config: "[t]\na = 1"}}"#;
    let second = r#"{cluster: {name: "", cidr: y}, kubelet: {flags: [--b], config: {on: false}}, containerd: {config: "[t]\nb = 2"}}"#;
    let expected = json!({
        "cluster": { "name": "a", "cidr": "y" },
        "kubelet": { "flags": ["--a", "--b"], "config": { "on": false } },
        "containerd": { "config": { "t": { "a": 1, "b": 2 } } },
    });
    assert_eq!(NodeConfig::merged(vec![document(first), document(second)]), Ok(Some(NodeConfig(expected))));
}
