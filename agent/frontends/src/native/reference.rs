//! The JSON Schema and the reference page. Both come from the types in `schema` and their comments.

use super::*;
use schemars::Schema;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

const SCHEMA: &str = "packaging/cluster.schema.json";
const PAGE: &str = "docs/reference.md";
/// In a key's comment, what follows this is its default.
const DEFAULT: &str = " Default: ";

/// TOML has no null, the comments give the defaults in words, and editors know none of schemars' formats.
fn tidy(schema: &mut Schema) {
    schema.remove("default");
    schema.remove("format");
    if let Some(Value::Array(kinds)) = schema.get_mut("type") {
        kinds.retain(|kind| kind != "null");
        if let [only] = &kinds.clone()[..] {
            schema.insert("type".into(), only.clone());
        }
    }
    if let Some(Value::Array(choices)) = schema.get_mut("enum") {
        choices.retain(|choice| !choice.is_null());
    }
}

fn generate(settings: SchemaSettings) -> Value {
    let settings = settings.with_transform(schemars::transform::RecursiveTransform(tidy));
    settings.into_generator().into_root_schema_for::<ClusterConfig>().into()
}

fn schema() -> Value {
    let mut schema = generate(SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true));
    schema["title"] = json!("cluster.toml");
    schema
}

/// The keys below a key, and the form of their table's heading.
fn table_of<'a>(path: &str, key: &'a Value) -> Option<(String, &'a Value)> {
    let forms = [
        (format!("[{path}]"), key),
        (format!("[{path}.NAME]"), &key["additionalProperties"]),
        (format!("[[{path}]]"), &key["items"]),
    ];
    forms.into_iter().find(|(_, table)| table["properties"].is_object())
}

/// Required keys come first.
fn section(heading: &str, about: &str, table: &Value) -> String {
    let is_required = |name: &str| {
        table["required"]
            .as_array()
            .into_iter()
            .flatten()
            .any(|required| required == name)
    };
    let mut keys = Vec::from_iter(table["properties"].as_object().unwrap());
    keys.sort_by_key(|(name, _)| !is_required(name));
    let mut rows = String::new();
    let mut later = String::new();
    for (name, key) in keys {
        let path = format!("{}.{name}", heading.trim_matches(['[', ']']));
        let words = key["description"]
            .as_str()
            .unwrap_or_else(|| panic!("{path} has no comment"));
        match table_of(path.trim_start_matches('.'), key) {
            Some((heading, table)) => later += &section(&heading, words, table),
            None => {
                let words = words.replace('\n', " ");
                let unset = if is_required(name) { "Required" } else { "" };
                let (meaning, default) = words.split_once(DEFAULT).unwrap_or((&words, unset));
                rows += &format!("| `{name}` | {} | {meaning} |\n", default.trim_end_matches('.'));
            }
        }
    }
    let heading = if heading.is_empty() {
        String::new()
    } else {
        format!("\n## {heading}\n")
    };
    format!("{heading}\n{about}\n\n| Key | Default | Meaning |\n|---|---|---|\n{rows}{later}")
}

#[test]
fn the_schema_and_the_reference_are_current() {
    let schema = schema();
    let page = format!(
        "# cluster.toml\n\n<!-- Generated from agent/frontends/src/native/schema.rs by `UPDATE=1 cargo test --workspace`. -->\n{}",
        section("", schema["description"].as_str().unwrap(), &schema)
    );
    for (name, actual) in [(SCHEMA, format!("{schema:#}\n")), (PAGE, page)] {
        let path = format!("{}/../../{name}", env!("CARGO_MANIFEST_DIR"));
        if std::env::var_os("UPDATE").is_some() {
            std::fs::write(&path, &actual).unwrap();
        }
        let is_current = std::fs::read_to_string(path).is_ok_and(|stored| stored == actual);
        assert!(
            is_current,
            "{name} is out of date; run with UPDATE=1 and review the difference"
        );
    }
}
