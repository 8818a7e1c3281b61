//! A TOML file, and problems that point into it.

use agent_model::problem::Problem;
use agent_model::text;
use serde::de::DeserializeOwned;
use std::{collections::BTreeMap, fmt};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// Far above any real config, and small enough to refuse at once.
const LARGEST: usize = 1 << 20;
const DEEPEST: usize = 32;

pub struct Source {
    file: String,
    text: String,
    keys: Keys,
    defaults: Option<Defaults>,
}

/// The table `from` is where each table in `for_each_in` starts. A value keeps its place in the file, for errors.
#[derive(Clone, Copy)]
pub struct Defaults {
    pub from: &'static str,
    pub for_each_in: &'static str,
}

impl Defaults {
    /// `false` if the copies would take too much memory.
    fn spread(self, root: &mut DeTable) -> bool {
        const MOST_COPIED: usize = 16 << 20;
        let Some(DeValue::Table(defaults)) = root.get(self.from).map(|value| value.get_ref().clone()) else {
            return true;
        };
        let Some(DeValue::Table(tables)) = root.get_mut(self.for_each_in).map(Spanned::get_mut) else {
            return true;
        };
        if weight(&DeValue::Table(defaults.clone())).saturating_mul(tables.len()) > MOST_COPIED {
            return false;
        }
        for (_, table) in tables.iter_mut() {
            if let DeValue::Table(table) = table.get_mut() {
                fill_in(table, &defaults);
            }
        }
        true
    }
}

/// About the bytes that a value takes in memory.
fn weight(value: &DeValue) -> usize {
    size_of::<DeValue>()
        + match value {
            DeValue::String(text) => text.len(),
            DeValue::Array(items) => items.iter().map(|item| weight(item.get_ref())).sum(),
            DeValue::Table(table) => table
                .iter()
                .map(|(key, value)| key.get_ref().len() + weight(value.get_ref()))
                .sum(),
            _ => 0,
        }
}

fn fill_in<'a>(table: &mut DeTable<'a>, defaults: &DeTable<'a>) {
    for (key, default) in defaults {
        match (table.get_mut(key).map(Spanned::get_mut), default.get_ref()) {
            (None, _) => _ = table.insert(key.clone(), default.clone()),
            (Some(DeValue::Table(own)), DeValue::Table(defaults)) => fill_in(own, defaults),
            (Some(_), _) => {}
        }
    }
}

/// Where each key of a table is, by its name in lower case.
#[derive(Default)]
struct Keys(BTreeMap<String, (usize, Keys)>);

impl Keys {
    /// `Err` is the offset of a value that is nested too deeply.
    fn of(value: &DeValue, offset: usize, depth: usize) -> Result<Self, usize> {
        let mut keys = Self::default();
        match value {
            _ if depth > DEEPEST => return Err(offset),
            DeValue::Table(table) => {
                for (key, value) in table {
                    let name = key.get_ref().to_ascii_lowercase();
                    let at = key.span().start;
                    keys.0
                        .entry(name)
                        .or_insert((at, Self::of(value.get_ref(), at, depth + 1)?));
                }
            }
            DeValue::Array(items) => {
                for item in items.iter() {
                    Self::of(item.get_ref(), offset, depth + 1)?;
                }
            }
            _ => {}
        }
        Ok(keys)
    }
}

impl Source {
    pub fn new(file: &str, bytes: &[u8]) -> Result<Self, Problem> {
        Self::with_defaults(file, bytes, None)
    }

    pub fn with_defaults(file: &str, bytes: &[u8], defaults: Option<Defaults>) -> Result<Self, Problem> {
        if bytes.len() > LARGEST {
            return Err(Problem::new(file, "it is larger than the limit of 1 MiB"));
        }
        let text = text::decode(bytes).map_err(|why| Problem::new(file, why).suggest("save it as UTF-8"))?;
        let (root, errors) = DeTable::parse_recoverable(&text);
        let parser_gave_up = errors.iter().find(|error| error.message().contains("recurs"));
        let mut root = root.into_inner();
        let mut keys = match parser_gave_up {
            Some(error) => Err(error.span().unwrap_or_default().start),
            None => Keys::of(&DeValue::Table(root.clone()), 0, 0),
        };
        if let (Ok(_), Some(defaults)) = (&keys, defaults.filter(|defaults| root.contains_key(defaults.from))) {
            if !defaults.spread(&mut root) {
                let message = format!(
                    "copied into each of [{}], [{}] is larger than the limit of 16 MiB",
                    defaults.for_each_in, defaults.from
                );
                return Err(Problem::new(file, message));
            }
            keys = Keys::of(&DeValue::Table(root), 0, 0);
        }
        let source = Self {
            file: file.into(),
            text,
            keys: Keys::default(),
            defaults,
        };
        match keys {
            Ok(keys) => Ok(Self { keys, ..source }),
            Err(offset) => {
                let problem = Problem::new(file, format!("it is nested past the limit of {DEEPEST} levels"));
                Err(Problem {
                    line: Some(source.line_of(offset)),
                    ..problem
                })
            }
        }
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        let mut root = DeTable::parse(&self.text).map_err(|error| self.explain(&error))?;
        if let Some(defaults) = self.defaults {
            defaults.spread(root.get_mut());
        }
        T::deserialize(toml::de::Deserializer::from(root)).map_err(|error| self.explain(&error))
    }

    /// A problem with the key at `path`. If the key is absent, the line is that of the nearest table.
    pub fn problem(&self, path: &[&str], message: impl fmt::Display) -> Problem {
        let mut table = Some(&self.keys);
        let mut offset = None;
        for name in path {
            let found = table.and_then(|table| table.0.get(&name.to_ascii_lowercase()));
            offset = found.map(|(at, _)| *at).or(offset);
            table = found.map(|(_, inner)| inner);
        }
        Problem {
            line: offset.map(|at| self.line_of(at)),
            key: dotted(path),
            ..Problem::new(&self.file, message)
        }
    }

    fn line_of(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
    }

    fn explain(&self, error: &toml::de::Error) -> Problem {
        let (message, suggestion) = reword(error.message());
        let Some(span) = error.span() else {
            return Problem::new(&self.file, message);
        };
        let (root, syntax_errors) = DeTable::parse_recoverable(&self.text);
        let line = self.line_of(span.start);
        let path = if span.is_empty() {
            None
        } else {
            path_at(root.get_ref(), span.start)
        };
        let key = path.and_then(|path| dotted(&path));
        let problem = Problem {
            line: Some(line),
            key,
            ..Problem::new(&self.file, message)
        };
        let suggestion = if syntax_errors.is_empty() {
            suggestion
        } else {
            syntax_advice(self.text.lines().nth(line - 1).unwrap_or_default(), error.message())
        };
        suggestion.into_iter().fold(problem, Problem::suggest)
    }
}

fn dotted(path: &[&str]) -> Option<String> {
    (!path.is_empty()).then(|| text::printable(&path.join(".")))
}

/// The innermost key whose name or value covers `offset`.
fn path_at<'a>(table: &'a DeTable, offset: usize) -> Option<Vec<&'a str>> {
    table.iter().find_map(|(key, value)| {
        let inner = match value.get_ref() {
            _ if key.span().contains(&offset) => None,
            DeValue::Table(table) => path_at(table, offset),
            _ => None,
        };
        let here = key.span().contains(&offset) || value.span().contains(&offset);
        let rest = inner.or_else(|| here.then(Vec::new))?;
        Some([vec![&**key.get_ref()], rest].concat())
    })
}

/// Splits a serde message into what is wrong and what to do.
fn reword(message: &str) -> (String, Option<String>) {
    let quoted: Vec<&str> = message.split('`').skip(1).step_by(2).collect();
    let (problem, advice) = match quoted.split_first() {
        Some((wrong, known)) if message.starts_with("unknown ") => {
            let noun = if message.starts_with("unknown field") {
                "key"
            } else {
                "value"
            };
            let advice = match text::closest(wrong, known.iter().copied()) {
                Some(near) => format!("did you mean `{near}`?"),
                None => format!("expected one of: {}", text::list(known)),
            };
            (format!("unknown {noun} `{wrong}`"), advice)
        }
        Some((key, _)) if message.starts_with("missing field") => (
            format!("missing key `{key}`"),
            format!("add `{key}`, or check the spelling of the table's name"),
        ),
        _ if message.ends_with("map, expected a string") => {
            (message.into(), "put a key that has dots in quotes".into())
        }
        _ if message.ends_with("expected a string") => (message.into(), "put the value in quotes".into()),
        _ if message.ends_with("expected a sequence") => (message.into(), "write a list, like [\"a\", \"b\"]".into()),
        _ if message.ends_with("expected a map") => (message.into(), "write a table, like { key = \"value\" }".into()),
        _ if message.contains("socket address") => (message.into(), "write it like \"0.0.0.0:9181\"".into()),
        _ if message.ends_with("expected a boolean") => (message.into(), "write true or false, without quotes".into()),
        _ if message.ends_with("expected u32") => (message.into(), "write a whole number, without quotes".into()),
        // Our own value types give their advice after a semicolon.
        _ => match message.rsplit_once("; ") {
            Some((problem, advice)) => (problem.into(), advice.into()),
            None => return (message.into(), None),
        },
    };
    (problem, Some(advice))
}

fn syntax_advice(line: &str, message: &str) -> Option<String> {
    let advice = match line.split_once('=') {
        _ if line.contains(['“', '”', '‘', '’']) => "replace the curly quotes with straight ones",
        _ if line.contains(['\u{a0}', '\u{200b}', '\u{feff}']) => {
            "the line holds an invisible character; type it again"
        }
        _ if message.contains("duplicate") => "keep only one of the two",
        None if line.contains(": ") => "this is TOML, not YAML: write key = \"value\"",
        Some((key, _)) if key.contains('/') && !key.contains('"') => "put the key in quotes",
        _ => "check the line's quotes and brackets",
    };
    Some(advice.into())
}
