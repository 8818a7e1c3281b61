//! Removes secrets from text that other programs wrote, such as log lines and error bodies.
//! The agent's own secrets are types that cannot be printed; this is the second line of defence.

use regex_lite::Regex;
use std::sync::LazyLock;

/// Each pattern keeps its first group and loses the rest.
const PATTERNS: &[&str] = &[
    r"(?s)()-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|$)",
    // A bootstrap token's id is public, and tells an operator which token it was.
    r"\b([a-z0-9]{6}\.)[a-z0-9]{16}\b",
    r"()\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
    r"()\beyJ[\w-]+\.[\w-]+\.[\w-]+",
    r"()\bk8s-aws-v1\.[\w-]+",
    r"(://)[^/\s@]+:[^/\s]+(?:@)",
    r"(?i)\b((?:bearer|basic) )[\w.~+/=-]{16,}",
    r#"(?i)((?:password|passwd|secret|token|signature|authorization|\bauth|access_?key|api[_-]?key|key-data)\\?["']?\s*[=:]\s*\[?\s*)(?:"[^"\n]*"|'[^'\n]*')"#,
    r#"(?i)((?:password|passwd|secret|token|signature|access_?key|api[_-]?key)=\\?["']?|(?:password|secret_?access_?key|key-data)\\?["']?: *\\?["']?|(?m:^) *token: *)[^\s"'&\\]+"#,
];

static COMPILED: LazyLock<Vec<Regex>> =
    LazyLock::new(|| PATTERNS.iter().filter_map(|pattern| Regex::new(pattern).ok()).collect());

pub fn secrets(text: &str) -> String {
    COMPILED.iter().fold(text.to_owned(), |text, pattern| pattern.replace_all(&text, "${1}[removed]").into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pattern_compiles() {
        assert_eq!(COMPILED.len(), PATTERNS.len());
    }

    #[test]
    fn secrets_go() {
        for (text, secret) in [
            ("using abcdef.0123456789abcdef now", "0123456789abcdef"),
            ("-----BEGIN EC PRIVATE KEY-----\nMHcCAQ\n-----END EC PRIVATE KEY-----", "MHcCAQ"),
            ("-----BEGIN PRIVATE KEY-----\ncutShort", "cutShort"),
            ("key ASIAABCDEFGHIJKLMNOP", "ABCDEFGHIJKLMNOP"),
            ("HTTPS_PROXY=http://me:hunter2@proxy:3128", "hunter2"),
            ("AWS_SECRET_ACCESS_KEY=wJalr/K7", "wJalr/K7"),
            (r#"{"SecretAccessKey": "wJalr/K7", "Token": "FwoG"}"#, "FwoG"),
            ("password = \"two words\"", "words"),
            ("auth = 'dXNlcjpwYXNz'", "dXNlcjpwYXNz"),
            ("Authorization = [\"Basic dXNl\"]", "dXNl"),
            ("    client-key-data: LS0tLS1C", "LS0tLS1C"),
            ("Authorization: Bearer abcdefghijklmnopqrstuvwxyz", "abcdefghij"),
            ("?X-Amz-Signature=deadbeef&x=1", "deadbeef"),
        ] {
            assert!(!secrets(text).contains(secret), "{}", secrets(text));
        }
    }

    #[test]
    fn evidence_stays() {
        for text in ["s3://state/prod/join/token: access denied", "https://api.example.com:6443/version", "vol-0123"] {
            assert_eq!(secrets(text), text);
        }
    }
}
