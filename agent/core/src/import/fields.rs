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
        let (parent, key) = path.rsplit_once('.').unwrap_or(("", path));
        let parent = parent
            .split('.')
            .filter(|key| !key.is_empty())
            .try_fold(&mut self.spec, |value, key| value.get_mut(key))?;
        parent.as_object_mut()?.remove(key).filter(|value| !value.is_null())
    }

    pub fn take_text(&mut self, path: &str) -> Option<String> {
        self.take(path).as_ref().and_then(scalar).filter(|text| !text.is_empty())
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

    /// The top-level fields that still hold something.
    pub fn left_over(&self) -> Vec<String> {
        let is_empty = |value: &Value| value.is_null() || value.as_object().is_some_and(|map| map.is_empty());
        self.spec
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(_, value)| !is_empty(value))
            .map(|(key, _)| key.clone())
            .collect()
    }
}

/// YAML turns an unquoted `true` or `1` into something other than the text that was meant.
pub fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.trim().into()),
        Value::Bool(_) | Value::Number(_) => Some(value.to_string()),
        Value::Null | Value::Array(_) | Value::Object(_) => None,
    }
}
