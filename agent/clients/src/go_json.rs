//! Decoding the JSON that Go programs write.

use serde::de::DeserializeOwned;
use serde_json::Value;

/// Go writes `null` for empty lists, maps and times. Here that reads as an absent field, which `#[serde(default)]` fills.
pub(crate) fn decode<T: DeserializeOwned + Default>(mut json: Value) -> serde_json::Result<T> {
    if json.is_null() {
        return Ok(T::default());
    }
    remove_nulls(&mut json);
    serde_json::from_value(json)
}

fn remove_nulls(json: &mut Value) {
    match json {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(remove_nulls);
        }
        Value::Array(elements) => {
            elements.retain(|element| !element.is_null());
            elements.iter_mut().for_each(remove_nulls);
        }
        _ => {}
    }
}
