//! Reading and merging JSON of no fixed shape.

use serde_json::Value;

/// The elements of a JSON list that may be absent.
pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Lays `over` on `base`. Objects merge; anything else, lists included, is replaced.
pub fn merge(base: &mut Value, over: Value) {
    match (base, over) {
        (Value::Object(base), Value::Object(over)) => {
            for (key, value) in over {
                merge(base.entry(key).or_insert(Value::Null), value);
            }
        }
        (base, over) => *base = over,
    }
}

/// For `skip_serializing_if`, so that a stored file gains a new field only when that says something.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
