//! The fields of a NodeConfig and their types, which each document must have before it is merged.

use agent_model::text;
use serde_json::{Map, Value, json};

enum Shape {
    Text,
    Switch,
    TextList,
    /// Passed on as it is. Within it an empty value is a value.
    FreeForm,
    /// A map with keys of the user's choosing.
    MapOf(&'static Shape),
    Fields(&'static [(&'static str, Shape)]),
}

use Shape::{Fields, FreeForm, MapOf, Switch, Text, TextList};

const CLUSTER: Shape = Fields(&[
    ("name", Text),
    ("apiServerEndpoint", Text),
    ("certificateAuthority", Text),
    ("cidr", Text),
    ("enableOutpost", Switch),
    ("id", Text),
]);
const INSTANCE: Shape = Fields(&[
    (
        "localStorage",
        Fields(&[("strategy", Text), ("mountPath", Text), ("disabledMounts", TextList)]),
    ),
    ("environment", MapOf(&MapOf(&Text))),
    ("network", Fields(&[("nameservers", TextList), ("domains", TextList)])),
]);
const SPEC_FIELDS: &[(&str, Shape)] = &[
    ("cluster", CLUSTER),
    ("containerd", Fields(&[("config", Text), ("baseRuntimeSpec", FreeForm)])),
    ("instance", INSTANCE),
    (
        "kubelet",
        Fields(&[("config", FreeForm), ("flags", TextList), ("maxPodsExpression", Text)]),
    ),
    ("featureGates", MapOf(&Switch)),
];

/// The document's `spec`, without the fields that are empty, which leave an earlier document's as they are.
pub fn checked_spec(mut document: Map<String, Value>) -> Result<Value, String> {
    let spec = document.remove("spec").unwrap_or_default();
    document.retain(|key, value| !["metadata", "status"].contains(&key.as_str()) && !is_empty(value));
    if let Some(key) = document.keys().next() {
        let belongs_in_spec = SPEC_FIELDS.iter().any(|(name, _)| name == key);
        let advice = if belongs_in_spec {
            "; indent it under `spec`".into()
        } else {
            did_you_mean(key, ["spec"])
        };
        return Err(format!("{key} is not a field of NodeConfig{advice}"));
    }
    Fields(SPEC_FIELDS).checked("spec", spec)
}

fn is_empty(value: &Value) -> bool {
    [json!(null), json!(""), json!([]), json!({})].contains(value)
}

fn did_you_mean<'a>(key: &str, names: impl IntoIterator<Item = &'a str>) -> String {
    text::closest(key, names)
        .map(|name| format!("; did you mean `{name}`?"))
        .unwrap_or_default()
}

impl Shape {
    /// A null becomes the type's empty value, as it does in Go.
    fn checked(&self, path: &str, value: Value) -> Result<Value, String> {
        match (self, value) {
            (Text, Value::Null) => Ok("".into()),
            (Text, value @ Value::String(_)) => Ok(value),
            (Text, _) => Err(format!("{path} is not text; put it in quotes")),
            (Switch, Value::Null) => Ok(false.into()),
            (Switch, value @ Value::Bool(_)) => Ok(value),
            (Switch, _) => Err(format!("{path} is not true or false; write it without quotes")),
            (TextList, Value::Array(items)) => {
                let given = items
                    .into_iter()
                    .enumerate()
                    .filter(|(_, item)| !item.is_null() && item != "");
                given
                    .map(|(index, item)| Text.checked(&format!("{path}[{index}]"), item))
                    .collect()
            }
            (TextList, _) => Err(format!("{path} is not a list; begin each item with a dash")),
            (FreeForm, value @ Value::Object(_)) | (MapOf(_), value @ Value::Null) => Ok(value),
            (MapOf(shape), Value::Object(map)) => {
                let entry = |(key, value): (String, Value)| {
                    shape.checked(&format!("{path}.{key}"), value).map(|value| (key, value))
                };
                map.into_iter()
                    .map(entry)
                    .collect::<Result<Map<_, _>, _>>()
                    .map(Value::Object)
            }
            (Fields(_), Value::Null) => Ok(json!({})),
            (Fields(fields), Value::Object(map)) => checked_fields(fields, path, map),
            (FreeForm | MapOf(_) | Fields(_), _) => Err(format!("{path} is not a map")),
        }
    }
}

fn checked_fields(fields: &[(&str, Shape)], path: &str, map: Map<String, Value>) -> Result<Value, String> {
    let mut checked = Map::new();
    for (key, value) in map.into_iter().filter(|(_, value)| !is_empty(value)) {
        let path = format!("{path}.{key}");
        let Some((_, shape)) = fields.iter().find(|(name, _)| *name == key) else {
            let advice = did_you_mean(&key, fields.iter().map(|(name, _)| *name));
            return Err(format!("{path} is not a field of NodeConfig{advice}"));
        };
        checked.insert(key, shape.checked(&path, value)?);
    }
    Ok(checked.into())
}
