//! Certificates that parse and are signed by nobody, and reading one without the agent's code.

use base64::prelude::*;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::SystemTime;
use x509_parser::extensions::GeneralName;

fn der(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    let length = match u8::try_from(body.len()) {
        Ok(short @ ..128) => vec![short],
        Ok(long) => vec![0x81, long],
        Err(_) => [&[0x82], &(body.len() as u16).to_be_bytes()[..]].concat(),
    };
    [&[tag], &length[..], &body].concat()
}

pub fn certificate(common_name: &str, not_after: SystemTime) -> String {
    const SEQUENCE: u8 = 0x30;
    let time = |time| {
        der(
            0x18,
            &[humantime::format_rfc3339_seconds(time)
                .to_string()
                .replace(['-', ':', 'T'], "")
                .as_bytes()],
        )
    };
    let ed25519 = der(SEQUENCE, &[&der(0x06, &[&[0x2b, 0x65, 0x70]])]);
    let attribute = der(
        SEQUENCE,
        &[
            &der(0x06, &[&[0x55, 0x04, 0x03]]),
            &der(0x0c, &[common_name.as_bytes()]),
        ],
    );
    let name = der(SEQUENCE, &[&der(0x31, &[&attribute])]);
    let validity = der(SEQUENCE, &[&time(SystemTime::UNIX_EPOCH), &time(not_after)]);
    let bits = der(0x03, &[&[0; 33]]);
    let signed = der(
        SEQUENCE,
        &[
            &der(0x02, &[&[1]]),
            &ed25519,
            &name,
            &validity,
            &name,
            &der(SEQUENCE, &[&ed25519, &bits]),
        ],
    );
    let encoded = BASE64_STANDARD.encode(der(SEQUENCE, &[&signed, &ed25519, &bits]));
    format!("-----BEGIN CERTIFICATE-----\n{encoded}\n-----END CERTIFICATE-----\n")
}

/// When the first certificate in a PEM file expires.
pub(crate) fn expiry(pem: &str) -> Option<SystemTime> {
    let mut blocks = x509_parser::pem::Pem::iter_from_buffer(pem.as_bytes()).flatten();
    let block = blocks.find(|block| block.label == "CERTIFICATE")?;
    let seconds = block.parse_x509().ok()?.validity().not_after.timestamp();
    Some(SystemTime::UNIX_EPOCH + crate::secs(seconds.try_into().ok()?))
}

/// The common name and the SANs of the first certificate in a PEM file.
pub(crate) fn names_in(pem: &str) -> Vec<String> {
    let mut blocks = x509_parser::pem::Pem::iter_from_buffer(pem.as_bytes()).flatten();
    let Some(block) = blocks.find(|block| block.label == "CERTIFICATE") else {
        return Vec::new();
    };
    let certificate = block.parse_x509().unwrap();
    let common = certificate
        .subject()
        .iter_common_name()
        .map(|name| name.as_str().unwrap().to_owned());
    let alternatives = certificate.subject_alternative_name().unwrap();
    let alternatives = alternatives.iter().flat_map(|extension| &extension.value.general_names);
    let text = |name: &GeneralName| match *name {
        GeneralName::DNSName(name) => name.into(),
        GeneralName::IPAddress(&[a, b, c, d]) => Ipv4Addr::new(a, b, c, d).to_string(),
        GeneralName::IPAddress(bytes) => Ipv6Addr::from(<[u8; 16]>::try_from(bytes).unwrap()).to_string(),
        ref other => other.to_string(),
    };
    common.chain(alternatives.map(text)).collect()
}

fn common_name(name: &x509_parser::x509::X509Name) -> Option<String> {
    Some(name.iter_common_name().next()?.as_str().ok()?.into())
}

/// The common name of each certificate in a bundle.
pub(crate) fn names_of_each(pem: &str) -> Vec<String> {
    let blocks = x509_parser::pem::Pem::iter_from_buffer(pem.as_bytes()).flatten();
    blocks
        .filter_map(|block| common_name(block.parse_x509().ok()?.subject()))
        .collect()
}

pub fn issuer_of(pem: &str) -> Option<String> {
    let block = x509_parser::pem::Pem::iter_from_buffer(pem.as_bytes()).next()?.ok()?;
    common_name(block.parse_x509().ok()?.issuer())
}
