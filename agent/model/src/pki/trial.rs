//! Whether Kubernetes and etcd would accept what a CA from elsewhere issues. The rules are those of Go's `crypto/x509`.

use super::{Authority, Subject, Usage, blocks};
use crate::status::timestamp;
use std::net::IpAddr;
use std::time::SystemTime;
use x509_parser::extensions::{GeneralName, GeneralSubtree, ParsedExtension, X509Extension};

impl Authority {
    /// Issues a certificate for `subject`, and says why it would not chain to this CA.
    pub fn try_out(&self, subject: &Subject, now: SystemTime) -> Result<(), String> {
        let damaged = "its certificate is damaged";
        let dates = self.certificate().ok_or(damaged)?;
        if dates.not_after <= now {
            return Err(format!("it expired at {}", timestamp(dates.not_after)));
        }
        if dates.not_before > now {
            return Err(format!("it is not valid until {}", timestamp(dates.not_before)));
        }
        let ours = blocks(&self.certificates)?;
        let signer = ours.first().and_then(|block| block.parse_x509().ok()).ok_or(damaged)?;
        if let Some(why) = signer
            .iter_extensions()
            .find_map(|extension| objection(extension, subject))
        {
            return Err(why);
        }
        let issued = self.issue(subject, None, now)?;
        if self.verify(subject, &issued).is_none() {
            return Err("what its key signs cannot be verified; use RSA of 2048 bits or more, P-256 or P-384".into());
        }
        Ok(())
    }
}

/// What one of the CA's extensions has against a certificate for `subject`.
fn objection(extension: &X509Extension, subject: &Subject) -> Option<String> {
    match extension.parsed_extension() {
        ParsedExtension::KeyUsage(usage) if !usage.key_cert_sign() => {
            Some("its key usage does not allow signing certificates".into())
        }
        ParsedExtension::ExtendedKeyUsage(allowed) if !allowed.any => {
            let (is_allowed, needed) = match subject.usage {
                Usage::Client => (allowed.client_auth, "clientAuth"),
                Usage::Server(_) => (allowed.server_auth, "serverAuth"),
                Usage::Peer(_) => (allowed.server_auth && allowed.client_auth, "serverAuth and clientAuth"),
            };
            (!is_allowed).then(|| format!("its extended key usage must allow {needed}"))
        }
        ParsedExtension::NameConstraints(constraints) => {
            let is_forbidden = |host: &&String| {
                is_in_any(host, constraints.excluded_subtrees.as_deref()) == Some(true)
                    || is_in_any(host, constraints.permitted_subtrees.as_deref()) == Some(false)
            };
            let host = subject.hosts().iter().find(is_forbidden)?;
            Some(format!("its name constraints forbid {host}"))
        }
        ParsedExtension::UnsupportedExtension { .. } | ParsedExtension::ParseError { .. } if extension.critical => {
            Some(format!("its critical extension {} is not understood", extension.oid))
        }
        _ => None,
    }
}

/// `None` if no subtree is of the host's kind: subtrees of names say nothing about an address, nor the reverse.
fn is_in_any(host: &str, subtrees: Option<&[GeneralSubtree]>) -> Option<bool> {
    let holds_host = |subtree: &GeneralSubtree| match (&subtree.base, host.parse()) {
        (GeneralName::DNSName(domain), Err(_)) => Some(is_in_domain(host, &domain.to_lowercase())),
        (GeneralName::IPAddress(range), Ok(IpAddr::V4(address))) => Some(is_in_range(&address.octets(), range)),
        (GeneralName::IPAddress(range), Ok(IpAddr::V6(address))) => Some(is_in_range(&address.octets(), range)),
        _ => None,
    };
    subtrees?.iter().filter_map(holds_host).max()
}

/// An empty domain holds every name, and one with a leading dot only those below it.
fn is_in_domain(host: &str, domain: &str) -> bool {
    domain.is_empty() || host == domain || host.ends_with(&format!(".{}", domain.trim_start_matches('.')))
}

/// A range is a network followed by its mask.
fn is_in_range(address: &[u8], range: &[u8]) -> bool {
    let (network, mask) = range.split_at(range.len() / 2);
    let mut bytes = address.iter().zip(network).zip(mask);
    network.len() == address.len() && bytes.all(|((ours, theirs), mask)| ours & mask == theirs & mask)
}

#[cfg(test)]
mod tests {
    use super::*;
    use agent_ports::Secret;
    use rcgen::{BasicConstraints, CertificateParams, CustomExtension, ExtendedKeyUsagePurpose, IsCa};
    use rcgen::{KeyPair, KeyUsagePurpose, NameConstraints, date_time_ymd};

    fn verdict(change: impl FnOnce(&mut CertificateParams)) -> Result<(), String> {
        let mut parameters = CertificateParams::default();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        change(&mut parameters);
        let key = KeyPair::generate().unwrap();
        let authority = Authority {
            bridge: String::new(),
            certificates: parameters.self_signed(&key).unwrap().pem(),
            key: Secret::new(key.serialize_pem()),
        };
        let subject = Subject::new(
            "trial",
            None,
            Usage::Peer(vec!["kubernetes.default".into(), "127.0.0.1".into()]),
        );
        authority.try_out(&subject, date_time_ymd(2027, 1, 1).into())
    }

    fn only(domain_or_range: &str) -> Option<NameConstraints> {
        let subtree = match domain_or_range.parse() {
            Ok(range) => rcgen::GeneralSubtree::IpAddress(range),
            Err(_) => rcgen::GeneralSubtree::DnsName(domain_or_range.into()),
        };
        Some(NameConstraints {
            permitted_subtrees: vec![subtree],
            excluded_subtrees: Vec::new(),
        })
    }

    #[test]
    fn a_ca_whose_certificates_would_not_chain_fails_its_trial() {
        assert_eq!(verdict(|_| {}), Ok(()));
        assert_eq!(verdict(|ca| ca.name_constraints = only("default")), Ok(()));
        assert_eq!(verdict(|ca| ca.name_constraints = only("127.0.0.0/8")), Ok(()));
        let mut unknown = CustomExtension::from_oid_content(&[1, 3, 9999], vec![5, 0]);
        unknown.set_criticality(true);
        for (verdict, words) in [
            (
                verdict(|ca| ca.not_after = date_time_ymd(2026, 1, 1)),
                "expired at 2026",
            ),
            (
                verdict(|ca| ca.not_before = date_time_ymd(2028, 1, 1)),
                "not valid until 2028",
            ),
            (
                verdict(|ca| ca.key_usages = vec![KeyUsagePurpose::CrlSign]),
                "signing certificates",
            ),
            (
                verdict(|ca| ca.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth]),
                "clientAuth",
            ),
            (
                verdict(|ca| ca.name_constraints = only("example.com")),
                "forbid kubernetes.default",
            ),
            (
                verdict(|ca| ca.name_constraints = only("10.0.0.0/8")),
                "forbid 127.0.0.1",
            ),
            (verdict(|ca| ca.custom_extensions = vec![unknown]), "1.3.9999"),
        ] {
            assert!(
                verdict.as_ref().is_err_and(|why| why.contains(words)),
                "{words}: {verdict:?}"
            );
        }
    }
}
