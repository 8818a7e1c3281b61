//! What is wrong with a file that a user wrote.

use crate::text;
use serde::Serialize;
use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Problem {
    pub file: String,
    pub line: Option<usize>,
    /// The dotted path, such as `groups.nodes.role`.
    pub key: Option<String>,
    pub message: String,
    pub suggestion: Option<String>,
}

impl Problem {
    pub fn new(file: &str, message: impl fmt::Display) -> Self {
        let message = text::printable(&message.to_string());
        Self {
            file: text::printable(file),
            line: None,
            key: None,
            message,
            suggestion: None,
        }
    }

    pub fn suggest(self, suggestion: impl fmt::Display) -> Self {
        Self {
            suggestion: Some(text::printable(&suggestion.to_string())),
            ..self
        }
    }

    /// `file:line: key: message`, as far as those are known.
    pub fn located(&self) -> String {
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        let key = self.key.as_ref().map(|key| format!(" {key}:")).unwrap_or_default();
        format!("{}{line}:{key} {}", self.file, self.message)
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.located())?;
        if let Some(suggestion) = &self.suggestion {
            write!(f, "; {suggestion}")?;
        }
        Ok(())
    }
}
