//! YAML that others wrote, read within limits, and YAML that we write.

mod loader;
mod scalars;

pub use loader::load;
pub use scalars::{Dialect, binary};

use crate::problem::Problem;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Calico's CRDs have 36 levels.
const DEEPEST: usize = 64;
/// Both count what aliases expand to.
const MOST_VALUES: usize = 100_000;
const MOST_TEXT: usize = 8 << 20;

pub enum Error {
    OverLimit(Problem),
    /// The message may quote the file.
    Invalid(Problem),
}

fn over_limit(file: &str, line: Option<usize>) -> Error {
    let message = format!(
        "it is past the limit of {DEEPEST} levels, {MOST_VALUES} values or {} MiB, counting any aliases as what they stand for",
        MOST_TEXT >> 20
    );
    Error::OverLimit(Problem {
        line,
        ..Problem::new(file, message)
    })
}

/// Every document in `text`, as YAML 1.2: a name such as `y` or `no` is text. For user data, see [`load`].
pub fn documents<T: DeserializeOwned>(file: &str, text: &str) -> Result<Vec<T>, Error> {
    let options = serde_saphyr::options! {
        strict_booleans: true,
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_depth: DEEPEST,
            max_nodes: MOST_VALUES,
            max_total_scalar_bytes: MOST_TEXT,
            max_documents: MOST_VALUES,
            enforce_alias_anchor_ratio: false,
        },
    };
    serde_saphyr::from_str_multiple_with_options(text, options).map_err(|error| {
        let line = error.location().map(|location| location.line() as usize);
        let words = error.to_string();
        // Inside an alias, the parser gives the cause only in words.
        if ["budget breached", "limit exceeded"]
            .iter()
            .any(|cue| words.contains(cue))
        {
            return over_limit(file, line);
        }
        Error::Invalid(Problem {
            line,
            ..Problem::new(file, format!("this is not valid YAML: {words}"))
        })
    })
}

/// The documents that are not empty, each of which must be a map. No error quotes them, as they may hold secrets.
fn objects(file: &str, text: &str) -> Result<Vec<Value>, Problem> {
    let mut all: Vec<Value> = documents(file, text).map_err(|error| match error {
        Error::OverLimit(problem) => problem,
        Error::Invalid(Problem { line, .. }) => Problem {
            line,
            ..Problem::new(file, "this is not valid YAML")
        },
    })?;
    all.retain(|document| !document.is_null());
    if all.iter().all(Value::is_object) {
        Ok(all)
    } else {
        Err(Problem::new(file, "it is not a YAML map"))
    }
}

pub fn object(file: &str, text: &str) -> Result<Value, Problem> {
    objects(file, text)?
        .into_iter()
        .next()
        .ok_or_else(|| Problem::new(file, "it is empty"))
}

/// JSON, which is YAML but for a few characters that a YAML parser would fold or refuse.
pub fn write(value: &Value) -> String {
    let mut text = String::new();
    for character in format!("{value:#}\n").chars() {
        match character {
            '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}' => {
                text += &format!("\\u{:04x}", u32::from(character));
            }
            _ => text.push(character),
        }
    }
    text
}

#[test]
fn a_crd_as_deep_as_calicos_is_read() {
    let nested = "{a: ".repeat(40) + "1" + &"}".repeat(40);
    assert!(documents::<Value>("crd.yaml", &nested).is_ok());
}
