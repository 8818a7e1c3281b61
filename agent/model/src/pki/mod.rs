//! Certificates, keys and tokens.

mod authority;
mod encryption;
mod holder;
pub mod kubeconfig;
pub mod oidc;
mod rotation;
mod signing;
mod trial;

pub use authority::{
    Authority, Issued, ServiceAccountKey, Standing, Subject, Usage, new_key_pair, public_key_of, verify,
};
pub use encryption::EncryptionKeys;
pub use holder::{Holder, Wanted};
pub use rotation::{Rotatable, RotationStep};

use crate::text;
use agent_ports::Secret;
use std::time::{Duration, SystemTime};
use x509_parser::pem::Pem;

/// Reads a bootstrap token. The error never repeats the input.
pub fn parse_token(bytes: &[u8]) -> Result<Secret, &'static str> {
    let text = text::decode(bytes)?;
    let part =
        |part: &str, length| part.len() == length && part.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9'));
    match text.trim().split_once('.') {
        Some((id, secret)) if part(id, 6) && part(secret, 16) => Ok(Secret::new(text.trim())),
        _ => Err("it is not a bootstrap token: 6 lower-case letters or digits, a dot, and 16 more"),
    }
}

/// Reads a CA bundle, and writes it anew with nothing but its certificates.
pub fn parse_ca(bytes: &[u8]) -> Result<String, &'static str> {
    let mut bundle = String::new();
    for block in blocks(&text::decode(bytes)?)? {
        if block.label != "CERTIFICATE" {
            return Err("it holds something other than certificates, and a key must never be stored there");
        }
        block.parse_x509().map_err(|_| "a certificate in it is damaged")?;
        bundle += &encode(&block);
    }
    if bundle.is_empty() {
        Err("it holds no PEM certificate")
    } else {
        Ok(bundle)
    }
}

pub fn share_a_certificate(bundle: &[u8], other: &[u8]) -> bool {
    let [bundle, other] = [bundle, other].map(|bytes| parse_ca(bytes).unwrap_or_default());
    let mut certificates = bundle.split_inclusive("-----END CERTIFICATE-----\n");
    certificates.any(|certificate| other.contains(certificate))
}

/// Of a bundle that [`parse_ca`] has written.
pub fn first_certificate(bundle: &str) -> &str {
    let mut certificates = bundle.split_inclusive("-----END CERTIFICATE-----\n");
    certificates.next().unwrap_or_default()
}

pub fn encode(Pem { label, contents }: &Pem) -> String {
    let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new(label, contents.as_slice()), config)
}

fn blocks(text: &str) -> Result<Vec<Pem>, &'static str> {
    let trimmed: String = text.lines().flat_map(|line| [line.trim(), "\n"]).collect();
    Pem::iter_from_buffer(trimmed.as_bytes())
        .collect::<Result<_, _>>()
        .map_err(|_| "its PEM is damaged or cut short")
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Certificate {
    pub common_name: String,
    pub not_before: SystemTime,
    pub not_after: SystemTime,
}

impl Certificate {
    /// The first certificate in a PEM file, which may hold a key too.
    pub fn parse(pem: &str) -> Option<Self> {
        let block = blocks(pem)
            .ok()?
            .into_iter()
            .find(|block| block.label == "CERTIFICATE")?;
        let certificate = block.parse_x509().ok()?;
        let time = |seconds: i64| SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds.try_into().ok()?));
        let name = certificate
            .subject()
            .iter_common_name()
            .next()
            .and_then(|name| name.as_str().ok());
        Some(Self {
            common_name: name.unwrap_or_default().into(),
            not_before: time(certificate.validity().not_before.timestamp())?,
            not_after: time(certificate.validity().not_after.timestamp())?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_may_be_saved_by_any_editor() {
        let token = parse_token(b"\xef\xbb\xbfabcdef.0123456789abcdef \r\n").unwrap();
        assert_eq!(token.expose(), "abcdef.0123456789abcdef");
        assert_eq!(format!("{token:?}"), "[secret]");
        assert!(parse_token(b"abcdef.0123456789abcdef\nabcdef.0123456789abcdef").is_err());
    }

    #[test]
    fn a_key_is_not_a_ca() {
        let error = parse_ca(b"-----BEGIN PRIVATE KEY-----\nAAAA\n-----END PRIVATE KEY-----\n").unwrap_err();
        assert!(error.contains("a key must never"), "{error}");
        assert_eq!(parse_ca(b"hello"), Err("it holds no PEM certificate"));
    }
}
