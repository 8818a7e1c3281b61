//! Signing a certificate whose issuer is the CA's subject, byte for byte, which is how Go and rustls compare them.
//!
//! rcgen keeps a name as a map, so it loses a repeated attribute (`DC=com, DC=example`) and refuses a part with two
//! values: <https://github.com/rustls/rcgen/issues/81>.

use rcgen::{CertificateParams, Error, Issuer, KeyIdMethod, KeyPair, PublicKeyData, SigningKey};
use x509_parser::extensions::ParsedExtension;
use x509_parser::prelude::X509Certificate;

/// Among the signed fields, it follows the version, the serial number and the algorithm (RFC 5280, section 4.1).
const ISSUER_FIELD: usize = 3;

/// A certificate for `key`, in DER.
pub(super) fn sign(
    parameters: &CertificateParams,
    key: &impl PublicKeyData,
    ca: &X509Certificate,
    ca_key: &KeyPair,
) -> Result<Vec<u8>, Error> {
    let mut placeholder = CertificateParams::default();
    if let Some(identifier) = key_identifier(ca) {
        placeholder.key_identifier_method = KeyIdMethod::PreSpecified(identifier);
    }
    let draft = parameters.signed_by(key, &Issuer::new(placeholder, ca_key))?;
    with_field(draft.der(), ISSUER_FIELD, ca.subject().as_raw(), ca_key)
}

fn key_identifier(ca: &X509Certificate) -> Option<Vec<u8>> {
    ca.iter_extensions()
        .find_map(|extension| match extension.parsed_extension() {
            ParsedExtension::SubjectKeyIdentifier(identifier) => Some(identifier.0.to_vec()),
            _ => None,
        })
}

/// Replaces one field of a certificate that `signer` has signed, and signs it again.
fn with_field(certificate: &[u8], index: usize, value: &[u8], signer: &KeyPair) -> Result<Vec<u8>, Error> {
    let [signed, algorithm, _signature] = &elements(certificate)?[..] else {
        return Err(Error::CouldNotParseCertificate);
    };
    let mut fields = elements(signed)?;
    *fields.get_mut(index).ok_or(Error::CouldNotParseCertificate)? = value.to_vec();
    let signed = sequence(&fields);
    let signature = signer.sign(&signed)?;
    let signature = yasna::construct_der(|writer| writer.write_bitvec_bytes(&signature, signature.len() * 8));
    Ok(sequence(&[signed, algorithm.clone(), signature]))
}

fn elements(sequence: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
    yasna::parse_der(sequence, |reader| {
        reader.collect_sequence_of(|element| element.read_der())
    })
    .map_err(|_| Error::CouldNotParseCertificate)
}

fn sequence(elements: &[Vec<u8>]) -> Vec<u8> {
    yasna::construct_der(|writer| {
        writer.write_sequence(|writer| {
            for element in elements {
                writer.next().write_der(element);
            }
        });
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pki::{Authority, Issued, Subject, Usage, blocks, encode};
    use agent_ports::Secret;
    use rcgen::{DistinguishedName, DnType};
    use std::time::UNIX_EPOCH;
    use x509_parser::pem::Pem;
    use yasna::models::ObjectIdentifier;

    const SUBJECT_FIELD: usize = 5;
    const COMMON_NAME: &[u64] = &[2, 5, 4, 3];
    const UNIT: &[u64] = &[2, 5, 4, 11];
    const DOMAIN: &[u64] = &[0, 9, 2342, 19200300, 100, 1, 25];

    type Part<'a> = &'a [(&'a [u64], &'a str)];

    fn name(parts: &[Part]) -> Vec<u8> {
        let attribute = |(kind, value): &(&[u64], &str)| {
            yasna::encode_der(&(ObjectIdentifier::from_slice(kind), value.to_string()))
        };
        let part = |part: &Part| {
            yasna::construct_der(|writer| {
                writer.write_set_of(|set| part.iter().for_each(|pair| set.next().write_der(&attribute(pair))));
            })
        };
        sequence(&Vec::from_iter(parts.iter().map(part)))
    }

    fn authority_named(name: &[u8]) -> Authority {
        let mut authority = Authority::generate("any", UNIX_EPOCH).unwrap();
        let key = KeyPair::from_pem(authority.key.expose()).unwrap();
        let Pem { label, mut contents } = blocks(&authority.certificates).unwrap().remove(0);
        for field in [ISSUER_FIELD, SUBJECT_FIELD] {
            contents = with_field(&contents, field, name, &key).unwrap();
        }
        authority.certificates = encode(&Pem { label, contents });
        authority
    }

    fn admin() -> Subject {
        Subject::new("admin", None, Usage::Client)
    }

    /// As earlier releases issued them.
    fn issued_by_rcgen_alone(authority: &Authority) -> Issued {
        let ca_key = KeyPair::from_pem(authority.key.expose()).unwrap();
        let issuer = Issuer::from_ca_cert_pem(&authority.certificates, ca_key).unwrap();
        let mut parameters = CertificateParams::default();
        parameters.distinguished_name = DistinguishedName::new();
        parameters.distinguished_name.push(DnType::CommonName, "admin");
        let key = KeyPair::generate().unwrap();
        Issued {
            certificate: parameters.signed_by(&key, &issuer).unwrap().pem(),
            key: Secret::new(key.serialize_pem()),
        }
    }

    #[test]
    fn the_issuer_is_the_cas_subject_whatever_its_shape() {
        for name in [
            name(&[&[(DOMAIN, "com")], &[(DOMAIN, "example")], &[(COMMON_NAME, "ca")]]),
            name(&[&[(UNIT, "platform"), (COMMON_NAME, "ca")]]),
        ] {
            let authority = authority_named(&name);
            let issued = authority.issue(&admin(), None, UNIX_EPOCH).unwrap();
            let block = blocks(&issued.certificate).unwrap().remove(0);
            assert_eq!(block.parse_x509().unwrap().issuer().as_raw(), name);
            assert!(authority.verify(&admin(), &issued).is_some());
        }
    }

    #[test]
    fn an_earlier_releases_certificate_stays_good_unless_its_issuer_is_wrong() {
        let is_good = |authority: Authority| authority.verify(&admin(), &issued_by_rcgen_alone(&authority)).is_some();
        assert!(is_good(Authority::generate("kubernetes", UNIX_EPOCH).unwrap()));
        assert!(is_good(authority_named(&name(&[
            &[(UNIT, "a")],
            &[(COMMON_NAME, "ca")]
        ]))));
        assert!(!is_good(authority_named(&name(&[&[(UNIT, "a")], &[(UNIT, "b")]]))));
    }
}
