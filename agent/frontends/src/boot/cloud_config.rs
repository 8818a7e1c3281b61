//! The files that cloud-init is going to write, so that neither the agent nor `agent render` has to wait for it.

use super::parts::Part;
use super::unpack::UnpackBudget;
use agent_model::problem::Problem;
use agent_model::yaml::{self, Dialect};
use agent_ports::paths;
use base64::prelude::*;
use serde_json::Value;
use std::collections::BTreeMap;

const CLOUD_CONFIG: &str = "the user data's cloud-config";

/// One item of `write_files`.
#[derive(Clone)]
struct Entry {
    path: String,
    /// `None` if it is not the agent's business, or only cloud-init can get it.
    content: Option<Vec<u8>>,
    appends: bool,
    is_deferred: bool,
}

/// The `write_files` of all cloud-configs so far.
#[derive(Default)]
pub struct WrittenFiles {
    merged: Option<Vec<Entry>>,
    /// The boot config of the last part that has one, although a later part's `write_files` may have replaced that
    /// part's.
    last_boot_config: Option<Vec<u8>>,
}

/// What becomes of two lists under one key.
#[derive(Clone, Copy, Debug, PartialEq)]
enum ListMerge {
    Replace,
    Keep,
    Append,
    Prepend,
    /// Each earlier item gives way to the later one at its index.
    ReplaceByIndex,
}

impl WrittenFiles {
    pub fn add_part(&mut self, part: &Part, config: &Value, budget: &mut UnpackBudget) -> Result<(), Problem> {
        let Some(items) = config["write_files"].as_array() else {
            return Ok(());
        };
        let entries = items
            .iter()
            .map(|item| entry(item, budget))
            .collect::<Result<Vec<_>, _>>()?;
        if let Some(bytes) = contents(&entries).remove(paths::BOOT_CONFIG) {
            self.last_boot_config = Some(bytes);
        }
        let Some(rule) = list_merge(config, part.merge_type.as_deref()) else {
            return Ok(());
        };
        self.merged = Some(match (self.merged.take(), rule) {
            (None, _) | (Some(_), ListMerge::Replace) => entries,
            (Some(earlier), ListMerge::Keep) => earlier,
            (Some(earlier), ListMerge::Append) => [earlier, entries].concat(),
            (Some(earlier), ListMerge::Prepend) => [entries, earlier].concat(),
            (Some(mut earlier), ListMerge::ReplaceByIndex) => {
                for (old, new) in earlier.iter_mut().zip(entries) {
                    *old = new;
                }
                earlier
            }
        });
        Ok(())
    }

    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.merged.iter().flatten().map(|entry| entry.path.as_str())
    }

    /// The files whose contents can be foreseen, by path.
    pub fn all(&self) -> BTreeMap<String, Vec<u8>> {
        contents(self.merged.as_deref().unwrap_or_default())
    }

    /// A boot config that cloud-init's merging would lose counts too, since it is plain what was meant.
    pub fn boot_config(&self) -> Option<Vec<u8>> {
        let is_merged = self
            .merged
            .iter()
            .flatten()
            .any(|entry| entry.path == paths::BOOT_CONFIG);
        if is_merged {
            self.all().remove(paths::BOOT_CONFIG)
        } else {
            self.last_boot_config.clone()
        }
    }
}

/// `bootcmd` and `runcmd`, as the script that cloud-init makes of them.
pub fn script(config: &Value) -> String {
    let line = |command: &Value| match command {
        Value::Array(words) => shlex::try_join(words.iter().filter_map(Value::as_str)).unwrap_or_default(),
        other => other.as_str().unwrap_or_default().into(),
    };
    let commands = ["bootcmd", "runcmd"]
        .into_iter()
        .filter_map(|key| config[key].as_array())
        .flatten();
    commands.map(|command| line(command) + "\n").collect()
}

fn is_the_agents_business(text: &str) -> bool {
    text.contains(paths::BOOT_CONFIG) || text.contains(paths::NODE_CONFIGS)
}

/// `None` for a part that cloud-init is going to drop, and that holds nothing of the agent's.
pub fn decode(text: &str) -> Result<Option<Value>, Problem> {
    let problem = match yaml::load(CLOUD_CONFIG, text, Dialect::CloudInit) {
        Ok(mut documents) if documents.len() <= 1 => return Ok(documents.pop()),
        Ok(_) => Problem::new(
            CLOUD_CONFIG,
            "it has several YAML documents, and cloud-init would drop them all",
        ),
        Err(yaml::Error::OverLimit(problem) | yaml::Error::Invalid(problem)) => problem,
    };
    if is_the_agents_business(text) {
        return Err(problem.suggest("check it with `cloud-init schema --config-file FILE`"));
    }
    Ok(None)
}

fn is_true(value: &Value) -> bool {
    let word = value
        .as_str()
        .map_or_else(|| value.to_string(), |text| text.trim().to_lowercase());
    ["true", "yes", "on", "1"].contains(&word.as_str())
}

fn entry(item: &Value, budget: &mut UnpackBudget) -> Result<Entry, Problem> {
    let path = agent_ports::paths::normalised(item["path"].as_str().unwrap_or_default());
    let is_foreseeable = is_the_agents_business(&path) && item["source"]["uri"].is_null();
    let content = if is_foreseeable {
        Some(decoded_content(item, &path, budget)?)
    } else {
        None
    };
    Ok(Entry {
        path,
        content,
        appends: is_true(&item["append"]),
        is_deferred: is_true(&item["defer"]),
    })
}

fn decoded_content(item: &Value, path: &str, budget: &mut UnpackBudget) -> Result<Vec<u8>, Problem> {
    let content = &item["content"];
    let mut bytes = yaml::binary(content).unwrap_or_else(|| content.as_str().unwrap_or_default().into());
    let encoding = item["encoding"].as_str().unwrap_or_default().trim().to_lowercase();
    if encoding.ends_with("b64") || encoding.ends_with("base64") {
        bytes.retain(|byte| !byte.is_ascii_whitespace());
        let not_base64 = |_| Problem::new(CLOUD_CONFIG, format!("the content of {path} is not base64"));
        bytes = BASE64_STANDARD.decode(bytes).map_err(not_base64)?;
    }
    if encoding.starts_with("gz") {
        budget.gunzip(&bytes)
    } else {
        Ok(bytes)
    }
}

/// cloud-init writes the entries in order, and the deferred ones after all others.
fn contents(entries: &[Entry]) -> BTreeMap<String, Vec<u8>> {
    let mut in_order: Vec<&Entry> = entries.iter().collect();
    in_order.sort_by_key(|entry| entry.is_deferred);
    let mut files = BTreeMap::new();
    for entry in in_order {
        let earlier = files.remove(&entry.path);
        // What is appended to a file of the image's cannot be foreseen.
        let start = if entry.appends { earlier } else { Some(Vec::new()) };
        if let (Some(start), Some(content)) = (start, &entry.content) {
            files.insert(entry.path.clone(), [start, content.clone()].concat());
        }
    }
    files
}

/// Each merger's name and settings, from `list(append)+dict(recurse_list)` or from the same as a list of maps.
fn mergers(rule: &Value) -> Vec<(String, String)> {
    let from_text = |merger: &str| Some(merger.split_once('(')?).map(|(name, rest)| (name.trim().into(), rest.into()));
    let from_map = |merger: &Value| Some((merger["name"].as_str()?.into(), merger["settings"].to_string()));
    match rule {
        Value::String(text) => text.to_lowercase().split('+').filter_map(from_text).collect(),
        Value::Array(items) => items.iter().filter_map(from_map).collect(),
        _ => Vec::new(),
    }
}

/// How lists merge, by the incoming part's rule. `None` if the rule has no merger for maps, so that the whole part is
/// lost.
fn list_merge(config: &Value, header: Option<&str>) -> Option<ListMerge> {
    let in_part = config.get("merge_how").unwrap_or(&config["merge_type"]);
    let mergers = [mergers(in_part), mergers(&header.into())].concat();
    if mergers.is_empty() {
        return Some(ListMerge::Replace);
    }
    let settings = |kind: &str| Some(mergers.iter().find(|(name, _)| name == kind)?.1.replace('-', "_"));
    let has = |settings: &str, word: &str| {
        settings
            .split(|c: char| !c.is_alphabetic() && c != '_')
            .any(|w| w == word)
    };
    let for_maps = settings("dict")?;
    if has(&for_maps, "replace") {
        return Some(ListMerge::Replace);
    }
    let goes_into_lists = has(&for_maps, "recurse_list") || has(&for_maps, "recurse_array");
    Some(match settings("list").filter(|_| goes_into_lists) {
        None => ListMerge::Keep,
        Some(for_lists) if has(&for_lists, "append") => ListMerge::Append,
        Some(for_lists) if has(&for_lists, "prepend") => ListMerge::Prepend,
        Some(for_lists) if has(&for_lists, "no_replace") => ListMerge::Keep,
        Some(_) => ListMerge::ReplaceByIndex,
    })
}

#[test]
fn lists_merge_by_cloud_inits_rules() {
    use serde_json::json;
    let as_maps = json!([{ "name": "list", "settings": ["append"] }, { "name": "dict", "settings": ["recurse_list"] }]);
    for (rule, expected) in [
        (json!(null), Some(ListMerge::Replace)),
        (
            json!("list(append)+dict(no_replace,recurse_list)+str()"),
            Some(ListMerge::Append),
        ),
        (json!("list(prepend)+dict(recurse_array)"), Some(ListMerge::Prepend)),
        (
            json!("list(append)+dict(replace,recurse_list)"),
            Some(ListMerge::Replace),
        ),
        (json!("list(append)+dict()+str()"), Some(ListMerge::Keep)),
        (json!("dict(recurse_list)+list()"), Some(ListMerge::ReplaceByIndex)),
        (json!("list(append)"), None),
        (as_maps, Some(ListMerge::Append)),
    ] {
        assert_eq!(list_merge(&json!({ "merge_how": rule }), None), expected, "{rule}");
    }
    assert_eq!(
        list_merge(&json!({}), Some("list(append)+dict(recurse_array)")),
        Some(ListMerge::Append)
    );
}
