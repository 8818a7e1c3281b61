//! From the parser's events to values, by the rules of nodeadm's or cloud-init's YAML library.

use super::scalars::{self, Dialect};
use super::{DEEPEST, Error, MOST_TEXT, MOST_VALUES, over_limit};
use crate::problem::Problem;
use serde_json::{Map, Value};
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, StrInput, Tag};
use std::collections::BTreeMap;

/// Every document in `text`. Of a repeated key, the last counts. No error quotes the text, which may hold secrets.
pub fn load(file: &str, text: &str, dialect: Dialect) -> Result<Vec<Value>, Error> {
    let mut loader = Loader {
        file,
        dialect,
        parser: Parser::new_from_str(text),
        line: 1,
        anchors: BTreeMap::new(),
        values: 0,
        text_bytes: 0,
    };
    let mut documents = Vec::new();
    loop {
        match loader.next_event()? {
            Event::StreamEnd { .. } => return Ok(documents),
            event if event.is_node() => documents.push(loader.value(event, 0)?),
            _ => {}
        }
    }
}

struct Loader<'a> {
    file: &'a str,
    dialect: Dialect,
    parser: Parser<'a, StrInput<'a>>,
    line: usize,
    anchors: BTreeMap<usize, Value>,
    /// What has been made so far, the copies for anchors and aliases included.
    values: usize,
    text_bytes: usize,
}

impl<'a> Loader<'a> {
    fn invalid(&self, why: impl std::fmt::Display) -> Error {
        let problem = Problem::new(self.file, format!("this is not valid YAML: {why}"));
        Error::Invalid(Problem {
            line: Some(self.line),
            ..problem
        })
    }

    fn next_event(&mut self) -> Result<Event<'a>, Error> {
        match self.parser.next() {
            Some(Ok((event, span))) => {
                self.line = span.start.line();
                Ok(event)
            }
            Some(Err(error)) => {
                self.line = error.marker().line();
                Err(self.invalid(error.info()))
            }
            None => Err(self.invalid("it ends too soon")),
        }
    }

    fn count(&mut self, text_bytes: usize, depth: usize) -> Result<(), Error> {
        self.values += 1;
        self.text_bytes += text_bytes;
        if self.values > MOST_VALUES || self.text_bytes > MOST_TEXT || depth > DEEPEST {
            return Err(over_limit(self.file, Some(self.line)));
        }
        Ok(())
    }

    fn count_copy(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        self.count(value.as_str().map_or(0, str::len), depth)?;
        for item in value.as_array().into_iter().flatten() {
            self.count_copy(item, depth + 1)?;
        }
        for (key, item) in value.as_object().into_iter().flatten() {
            self.count(key.len(), depth + 1)?;
            self.count_copy(item, depth + 1)?;
        }
        Ok(())
    }

    /// The value that begins with `event`.
    fn value(&mut self, event: Event<'a>, depth: usize) -> Result<Value, Error> {
        self.count(event.scalar().map_or(0, |(text, _)| text.len()), depth)?;
        let value = match &event {
            Event::Scalar { value, style, .. } => self.scalar(value, *style, event.tag())?,
            Event::SequenceStart { .. } => self.list(depth + 1)?,
            Event::MappingStart { .. } => self.map(depth + 1)?,
            _ => {
                let anchored = event.alias_id().and_then(|anchor| self.anchors.get(&anchor)).cloned();
                let anchored = anchored.ok_or_else(|| self.invalid("an alias is inside its own anchor"))?;
                self.count_copy(&anchored, depth)?;
                anchored
            }
        };
        if let Some(anchor) = event.anchor_id() {
            self.count_copy(&value, depth)?;
            self.anchors.insert(anchor, value.clone());
        }
        Ok(value)
    }

    fn scalar(&self, text: &str, style: ScalarStyle, tag: Option<&Tag>) -> Result<Value, Error> {
        let value = match tag.map(|tag| tag.suffix_in_namespace("tag:yaml.org,2002:")) {
            Some(Some(name)) => scalars::tagged(text, &name, self.dialect),
            Some(None) if self.dialect == Dialect::CloudInit => Err("cloud-init knows no tags of your own".into()),
            None if matches!(style, ScalarStyle::Plain { .. }) => scalars::plain(text, self.dialect),
            Some(None) | None => Ok(text.into()),
        };
        value.map_err(|why| self.invalid(why))
    }

    fn list(&mut self, depth: usize) -> Result<Value, Error> {
        let mut items = Vec::new();
        loop {
            match self.next_event()? {
                Event::SequenceEnd { .. } => return Ok(items.into()),
                event if event.is_node() => items.push(self.value(event, depth)?),
                _ => {}
            }
        }
    }

    fn map(&mut self, depth: usize) -> Result<Value, Error> {
        let mut map = Map::new();
        loop {
            let key_event = match self.next_event()? {
                Event::MappingEnd { .. } => return Ok(map.into()),
                event if event.is_node() => event,
                _ => continue,
            };
            let is_merge = matches!(key_event.scalar(), Some(("<<", ScalarStyle::Plain { .. })));
            let key = self.value(key_event, depth)?;
            let mut value_event = self.next_event()?;
            while !value_event.is_node() {
                value_event = self.next_event()?;
            }
            let value = self.value(value_event, depth)?;
            if is_merge {
                self.merge_into(&mut map, value)?;
            } else {
                map.insert(self.key_text(key)?, value);
            }
        }
    }

    fn key_text(&self, key: Value) -> Result<String, Error> {
        match key {
            Value::String(text) => Ok(text),
            Value::Bool(_) | Value::Number(_) => Ok(key.to_string()),
            Value::Null if self.dialect == Dialect::CloudInit => Ok(key.to_string()),
            Value::Null | Value::Array(_) | Value::Object(_) => {
                Err(self.invalid("a key is empty, a list or a map, as a template that was not filled in leaves it"))
            }
        }
    }

    /// `<<: *anchor`, or a list of anchors of which the first wins.
    fn merge_into(&self, map: &mut Map<String, Value>, sources: Value) -> Result<(), Error> {
        let sources = if let Value::Array(sources) = sources {
            sources
        } else {
            vec![sources]
        };
        let mut merged = Map::new();
        for source in sources.into_iter().rev() {
            let Value::Object(source) = source else {
                return Err(self.invalid("`<<` takes only maps"));
            };
            merged.extend(source);
        }
        // go-yaml applies entries in order, so there `<<` overwrites the keys before it.
        if self.dialect == Dialect::CloudInit {
            merged.retain(|key, _| !map.contains_key(key));
        }
        map.extend(merged);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn read(text: &str, dialect: Dialect) -> Result<Value, String> {
        let documents = load("it", text, dialect);
        documents
            .map(Value::from)
            .map_err(|(Error::Invalid(problem) | Error::OverLimit(problem))| problem.to_string())
    }

    #[test]
    fn keys_tags_and_merges_are_read_as_nodeadm_reads_them() {
        for (text, expected) in [
            ("{a: {x: 1}, a: {z: 2}}", json!({ "a": { "z": 2 } })),
            (
                "{N: a, 0x10: b, 'on': c}",
                json!({ "false": "a", "16": "b", "on": "c" }),
            ),
            ("{b: 2, <<: {b: 1}}", json!({ "b": 1 })),
            (
                "{<<: [{b: 1}, {b: 2, c: 3}], '<<': 4}",
                json!({ "b": 1, "c": 3, "<<": 4 }),
            ),
            ("[&a {x: yes}, *a]", json!([{ "x": true }, { "x": true }])),
            (
                "[!!str 5, !own 5, !!int '5', !!binary aGk=, 'no']",
                json!(["5", "5", 5, "hi", "no"]),
            ),
            ("- a\n-\n", json!(["a", null])),
        ] {
            assert_eq!(read(text, Dialect::Nodeadm), Ok(json!([expected])), "{text}");
        }
    }

    #[test]
    fn for_cloud_init_a_key_wins_over_a_merge() {
        assert_eq!(
            read("{b: 2, <<: {b: 1, c: 3}}", Dialect::CloudInit),
            Ok(json!([{ "b": 2, "c": 3 }]))
        );
    }

    #[test]
    fn an_error_gives_the_line_and_the_cause_but_not_the_text() {
        let error = read("a: 1\nb: 'hunter2\n", Dialect::Nodeadm).unwrap_err();
        assert!(
            error.starts_with("it:2: this is not valid YAML: ") && error.contains("quote"),
            "{error}"
        );
        assert!(!error.contains("hunter2"), "{error}");
        assert!(
            read("a: {{ name }}", Dialect::Nodeadm)
                .unwrap_err()
                .contains("template")
        );
        assert!(
            read(&("[".repeat(100) + &"]".repeat(100)), Dialect::Nodeadm)
                .unwrap_err()
                .contains("64 levels")
        );
    }
}
