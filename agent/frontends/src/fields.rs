//! A manifest from which fields are taken, so that what is left over is exactly what was not carried over.

use serde_json::Value;

pub struct Fields {
    /// What warnings call this manifest.
    pub name: String,
    spec: Value,
}

impl Fields {
    pub fn new(name: String, spec: Value) -> Self {
        Self { name, spec }
    }

    /// Removes and returns the value at a dotted path.
    pub fn take(&mut self, path: &str) -> Option<Value> {
        take(&mut self.spec, path).filter(|value| !value.is_null())
    }

    pub fn take_text(&mut self, path: &str) -> Option<String> {
        self.take(path)
            .as_ref()
            .and_then(scalar)
            .filter(|text| !text.is_empty())
    }

    pub fn take_list(&mut self, path: &str) -> Vec<Value> {
        match self.take(path) {
            Some(Value::Array(items)) => items,
            other => Vec::from_iter(other),
        }
    }

    /// Removes and returns the entries of a map.
    pub fn take_map(&mut self, path: &str) -> Vec<(String, Value)> {
        self.take(path)
            .iter()
            .filter_map(Value::as_object)
            .flatten()
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect()
    }

    /// The top-level fields that still hold something. An empty map counts: in kOps it often turns a feature on.
    pub fn left_over(&self) -> Vec<String> {
        self.spec
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, _)| key.clone())
            .collect()
    }
}

/// A parent goes with its last child.
fn take(value: &mut Value, path: &str) -> Option<Value> {
    let map = value.as_object_mut()?;
    let Some((key, rest)) = path.split_once('.') else {
        return map.remove(path);
    };
    let taken = take(map.get_mut(key)?, rest)?;
    map.retain(|name, parent| name != key || parent.as_object().is_none_or(|children| !children.is_empty()));
    Some(taken)
}

/// YAML turns an unquoted `true` or `1` into something other than the text that was meant.
pub fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.trim().into()),
        // 1.10 has become 1.1 by now, and must not be passed on as that.
        Value::Number(number) if number.is_f64() => None,
        Value::Bool(_) | Value::Number(_) => Some(value.to_string()),
        Value::Null | Value::Array(_) | Value::Object(_) => None,
    }
}

/// These methods read documents that a program wrote. A value of another type than expected stays, and so is among the
/// left-overs.
impl Fields {
    pub fn take_as<T: serde::de::DeserializeOwned + Default>(&mut self, key: &str) -> T {
        let Some(typed) = self.spec.get(key).and_then(|value| T::deserialize(value).ok()) else {
            return T::default();
        };
        self.take(key);
        typed
    }

    /// Exactly as it is, and empty if it is absent.
    pub fn string(&mut self, key: &str) -> String {
        self.take_as(key)
    }

    pub fn strings(&mut self, key: &str) -> Vec<String> {
        self.take_as(key)
    }

    pub fn is_on(&mut self, key: &str) -> bool {
        self.take_as(key)
    }

    pub fn has(&self, key: &str) -> bool {
        !self.spec[key].is_null()
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        agent_model::json::merge(&mut self.spec, serde_json::json!({ key: value.into() }));
    }

    pub fn set_unless_given(&mut self, key: &str, value: impl Into<Value>) {
        if !self.has(key) {
            self.set(key, value);
        }
    }

    /// The text at a path, which stays there. It is empty if there is none.
    pub fn peek(&self, path: &[&str]) -> String {
        scalar(path.iter().fold(&self.spec, |value, key| &value[key])).unwrap_or_default()
    }

    /// Drops fields that have no bearing on a node.
    pub fn ignore(&mut self, keys: &[&str]) {
        for key in keys {
            self.take(key);
        }
    }

    fn child(&self, key: impl std::fmt::Display, spec: Value) -> Self {
        Self::new(format!("{}{key}.", self.name), spec)
    }

    pub fn section(&mut self, key: &str) -> Self {
        let spec = self.take_as::<serde_json::Map<String, Value>>(key);
        self.child(key, spec.into())
    }

    pub fn sections(&mut self, key: &str) -> Vec<Self> {
        let items: Vec<Value> = self.take_as(key);
        items
            .into_iter()
            .enumerate()
            .map(|(index, spec)| self.child(format!("{key}[{index}]"), spec))
            .collect()
    }

    /// The whole paths of the left-overs of one that was reached through [`Self::section`].
    pub fn unread(self) -> Vec<String> {
        self.left_over()
            .iter()
            .map(|key| format!("{}{key}", self.name))
            .collect()
    }
}
