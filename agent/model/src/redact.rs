//! Removes secrets from text that other programs wrote, such as log lines and error bodies.
//! The agent's own secrets are types that cannot be printed; this is the second line of defence.

use regex_lite::Regex;
use std::sync::LazyLock;

/// A cue that is there if `=` or `:` follows one of [`NAME_ENDINGS`].
const SECRET_NAMES: &[&str] = &[];
const NAME_ENDINGS: &[&str] = &[
    "password",
    "passwd",
    "secret",
    "token",
    "signature",
    "authorization",
    "auth",
    "key",
    "key-data",
];

/// Each pattern keeps its first group and loses the rest. It is tried only on text that has one of its cues,
/// in any case, since every line of every status passes through here.
const PATTERNS: &[(&[&str], &str)] = &[
    (
        &["private key"],
        r"(?s)()-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|$)",
    ),
    // An end that is still there has lost its beginning, as in the tail of a log.
    (&["private key"], r"(?s)()\A.*-----END [A-Z ]*PRIVATE KEY-----"),
    (&["akia", "asia"], r"()\b(?:AKIA|ASIA)[A-Z0-9]{16}\b"),
    (&["eyj"], r"()\beyJ[\w-]+\.[\w-]+\.[\w-]+"),
    (&["k8s-aws-v1"], r"()\bk8s-aws-v1\.[\w-]+"),
    (&["@"], r"(://)[^/\s@]+:[^/\s]+@"),
    (&["bearer", "basic"], r"(?i)\b((?:bearer|basic) )[\w.~+/=-]{16,}"),
    (
        SECRET_NAMES,
        r#"(?i)((?:password|passwd|secret|token|signature|authorization|\bauth|access_?key|api[_-]?key|key-data)\\?["']?\s*[=:]\s*\[?\s*)(?:"[^"\n]*"|'[^'\n]*')"#,
    ),
    // A key in an EncryptionConfiguration.
    (SECRET_NAMES, r"(\bsecret: *)[A-Za-z0-9+/]{22,}=*"),
    (
        SECRET_NAMES,
        r#"(?i)((?:password|passwd|secret|token|signature|access_?key|api[_-]?key)=\\?["']?|(?:password|secret_?access_?key|key-data)\\?["']?: *\\?["']?|(?m:^) *token: *)[^\s"'&\\]+"#,
    ),
];

static COMPILED: LazyLock<Vec<(&[&str], Regex)>> = LazyLock::new(|| {
    PATTERNS
        .iter()
        .filter_map(|(cues, pattern)| Some((*cues, Regex::new(pattern).ok()?)))
        .collect()
});

const REMOVED: &str = "[removed]";

pub fn secrets(text: &str) -> String {
    let lower = text.to_ascii_lowercase();
    let names = lower
        .split_inclusive(['=', ':'])
        .filter_map(|piece| piece.strip_suffix(['=', ':']));
    let mut names = names.map(|name| name.trim_end().trim_end_matches(['"', '\'', '\\']));
    let assigns = names.any(|name| NAME_ENDINGS.iter().any(|ending| name.ends_with(ending)));
    let is_cued = |cues: &[&str]| {
        if cues == SECRET_NAMES {
            assigns
        } else {
            cues.iter().any(|cue| lower.contains(cue))
        }
    };
    let cued = COMPILED.iter().filter(|(cues, _)| is_cued(cues));
    cued.fold(bootstrap_tokens(text), |text, (_, pattern)| {
        pattern.replace_all(&text, format!("${{1}}{REMOVED}")).into()
    })
}

/// A token is 6 letters or digits, a dot and 16 more. The first part is public, and says which token it was.
fn bootstrap_tokens(text: &str) -> String {
    let is_plain = |byte: &u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
    let mut clean = String::new();
    let mut previous = "";
    for (index, part) in text.split('.').enumerate() {
        let is_secret =
            previous.bytes().rev().take_while(is_plain).count() >= 6 && part.bytes().take_while(is_plain).count() == 16;
        clean.extend([
            if index == 0 { "" } else { "." },
            if is_secret { REMOVED } else { "" },
            &part[if is_secret { 16 } else { 0 }..],
        ]);
        previous = part;
    }
    clean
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
            (
                "-----BEGIN EC PRIVATE KEY-----\nMHcCAQ\n-----END EC PRIVATE KEY-----",
                "MHcCAQ",
            ),
            ("-----BEGIN PRIVATE KEY-----\ncutShort", "cutShort"),
            ("theTail==\n-----END EC PRIVATE KEY-----\nnext", "theTail"),
            ("key ASIAABCDEFGHIJKLMNOP", "ABCDEFGHIJKLMNOP"),
            ("HTTPS_PROXY=http://me:hunter2@proxy:3128", "hunter2"),
            ("AWS_SECRET_ACCESS_KEY=wJalr/K7", "wJalr/K7"),
            (r#"{"SecretAccessKey": "wJalr/K7", "Token": "FwoG"}"#, "FwoG"),
            ("password = \"two words\"", "words"),
            ("auth = 'dXNlcjpwYXNz'", "dXNlcjpwYXNz"),
            ("Authorization = [\"Basic dXNl\"]", "dXNl"),
            ("    client-key-data: LS0tLS1C", "LS0tLS1C"),
            ("Authorization: Bearer abcdefghijklmnopqrstuvwxyz", "abcdefghij"),
            ("+        secret: c2VjcmV0IGlzIHNlY3VyZQ==", "c2VjcmV0"),
            ("?X-Amz-Signature=deadbeef&x=1", "deadbeef"),
        ] {
            assert!(!secrets(text).contains(secret), "{}", secrets(text));
        }
    }

    #[test]
    fn evidence_stays() {
        for text in [
            "s3://state/prod/join/token: access denied",
            "https://api.example.com:6443/version",
            "vol-0123",
        ] {
            assert_eq!(secrets(text), text);
        }
    }
}
