//! The values that a config names and does not hold: files' contents and registries' logins.

use crate::text;
use crate::values::SecretName;
use agent_ports::Secret;
use base64::prelude::*;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// A node keeps its secrets with its config, in one file that must stay small.
pub const LARGEST: usize = 64 << 10;
pub const MOST_IN_A_GROUP: usize = 16;

/// In base64, since a file's need not be text. This is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Secrets(BTreeMap<SecretName, Secret>);

impl Secrets {
    pub fn insert(&mut self, name: SecretName, value: &[u8]) {
        self.0.insert(name, Secret::new(BASE64_STANDARD.encode(value)));
    }

    pub fn get(&self, name: &SecretName) -> Option<Vec<u8>> {
        BASE64_STANDARD.decode(self.0.get(name)?.expose()).ok()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Those that both have, with different values.
    pub fn changed_since<'a>(&'a self, old: &Self) -> Vec<&'a SecretName> {
        let has_changed = |name: &&SecretName| old.0.get(*name).is_some_and(|old| *old != self.0[*name]);
        self.0.keys().filter(has_changed).collect()
    }

    /// For text that others wrote, in which no pattern could find these values.
    pub fn removed_from(&self, text: &str) -> String {
        // A shorter one would be found in ordinary words, and be given away by where it was.
        const SHORTEST: usize = 6;
        let mut text = text.to_owned();
        for value in self.0.keys().filter_map(|name| self.get(name)) {
            let value = String::from_utf8_lossy(&value);
            let password = value.split_once(':').map(|(_, password)| password);
            for part in [&*value]
                .into_iter()
                .chain(value.lines())
                .chain(password)
                .map(str::trim)
            {
                // By a PEM file's first and last line, the patterns find the keys that are not among these.
                let is_armour = part.starts_with("-----") && !part.contains('\n');
                if part.len() >= SHORTEST && !is_armour {
                    text = text.replace(part, "[removed]");
                }
            }
        }
        text
    }
}

/// `user:password` in base64, as containerd takes it. The line's ending is no part of the password.
pub fn login(name: &SecretName, value: &[u8]) -> Result<Secret, String> {
    let line = text::decode(value).unwrap_or_default();
    let line = line.trim();
    match line.split_once(':') {
        Some((user, password)) if !user.is_empty() && !password.is_empty() && !line.contains('\n') => {
            Ok(Secret::new(BASE64_STANDARD.encode(line)))
        }
        _ => Err(format!(
            "the secret {name} is a registry's login, so it must be one line of the form USER, a colon, PASSWORD"
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_the_same_however_it_was_saved() {
        let read = |value: &[u8]| login(&"mirror".parse().unwrap(), value);
        for saved in ["me:a:b", "me:a:b\n", "\u{feff}me:a:b \r\n"] {
            assert_eq!(read(saved.as_bytes()), Ok(Secret::new("bWU6YTpi")));
        }
        for wrong in ["hunter2", "me:", "me:a\nyou:b"] {
            assert!(!read(wrong.as_bytes()).unwrap_err().contains(wrong));
        }
    }

    #[test]
    fn values_are_removed_whole_by_line_and_as_passwords() {
        let mut secrets = Secrets::default();
        secrets.insert("login".parse().unwrap(), b"me:hunter2\n");
        secrets.insert("file".parse().unwrap(), b"first line\nsecond line\n");
        secrets.insert("key".parse().unwrap(), b"-----BEGIN PRIVATE KEY-----\nours\n");
        let theirs = secrets.removed_from("-----BEGIN PRIVATE KEY-----\ntheirs");
        assert!(!crate::redact::secrets(&theirs).contains("theirs"));
        let cleaned = secrets.removed_from("tried hunter2, then read second line");
        assert_eq!(cleaned, "tried [removed], then read [removed]");
    }
}
