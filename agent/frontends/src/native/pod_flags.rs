//! The flags of one of the control plane's pods: the user's, and what protections add to them.

use agent_model::protections::Protection;
use agent_model::values::{FlagName, FlagValues};
use std::collections::BTreeMap;

/// A user's flag that keeps a protection from working. `agent check` refuses it, and on a node the flag stands.
#[derive(Clone, Debug, PartialEq)]
pub struct Conflict {
    pub flag: &'static str,
    pub protection: Protection,
    pub why: String,
}

pub struct PodFlags {
    /// Its table under `[control_plane]`.
    pub key: &'static str,
    values: BTreeMap<String, Vec<String>>,
    pub conflicts: Vec<Conflict>,
}

/// As Go reads a boolean flag.
pub fn is_true(value: &str) -> bool {
    ["1", "t", "true"].contains(&&*value.to_lowercase())
}

impl PodFlags {
    pub fn new(key: &'static str, given: &BTreeMap<FlagName, FlagValues>) -> Self {
        let values = given.iter().map(|(flag, values)| (flag.to_string(), values.0.clone()));
        Self {
            key,
            values: values.collect(),
            conflicts: Vec::new(),
        }
    }

    /// Each flag with each of its values.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        let flags = self.values.iter();
        flags.flat_map(|(flag, values)| values.iter().map(|value| (flag.as_str(), value.as_str())))
    }

    /// The last value, which is the one that counts for a flag that takes one.
    pub fn get(&self, flag: &str) -> Option<&str> {
        self.values.get(flag)?.last().map(String::as_str)
    }

    /// The items of a flag that takes a list with commas.
    pub fn items(&self, flag: &str) -> Vec<&str> {
        let values = self.values.get(flag).into_iter().flatten();
        let items = values.flat_map(|value| value.split(',')).map(str::trim);
        items.filter(|item| !item.is_empty()).collect()
    }

    pub fn remove(&mut self, flag: &str) -> Vec<String> {
        self.values.remove(flag).unwrap_or_default()
    }

    pub fn set_unless_given(&mut self, flag: &str, value: &str) {
        self.values.entry(flag.into()).or_insert_with(|| vec![value.into()]);
    }

    /// Puts an item at the front of a flag that takes a list with commas.
    pub fn add_item(&mut self, flag: &str, item: &str) {
        let others = self.items(flag).into_iter().filter(|other| *other != item);
        let list = Vec::from_iter([item].into_iter().chain(others)).join(",");
        self.values.insert(flag.into(), vec![list]);
    }

    pub fn conflict(&mut self, flag: &'static str, protection: Protection, why: impl Into<String>) {
        self.conflicts.push(Conflict {
            flag,
            protection,
            why: why.into(),
        });
    }

    /// Gives a flag the value that a protection needs. The user's own stands, and is a conflict if it `undoes` that.
    pub fn set_for(&mut self, protection: Protection, flag: &'static str, value: &str, undoes: impl Fn(&str) -> bool) {
        if self.get(flag).is_some_and(undoes) {
            self.conflict(flag, protection, "this value would undo it");
        }
        self.set_unless_given(flag, value);
    }
}
