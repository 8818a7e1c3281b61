//! Certificate authorities, and what they issue. No error here repeats its input.

use super::{Certificate, blocks, encode, signing};
use crate::text;
use agent_ports::Secret;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose, PublicKeyData, SubjectPublicKeyInfo,
};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};
use x509_parser::extensions::GeneralName;
use x509_parser::pem::Pem;
use x509_parser::prelude::X509Certificate;

const YEAR: Duration = Duration::from_secs(365 * 86_400);
/// So that a peer whose clock is behind accepts a new certificate.
const BACKDATED: Duration = Duration::from_secs(3600);

/// Under a label of its own in the stored file, so that nothing takes it for a CA to trust.
const BRIDGE_LABEL: &str = "BRIDGE CERTIFICATE";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Authority {
    /// PEM. The first signs, and any others are only trusted.
    pub certificates: String,
    pub key: Secret,
    /// PEM. After a rotation, this CA's key as the one before certified it. Servers send it along, and so a client
    /// that knows only that one goes on trusting them.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub bridge: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subject {
    pub name: String,
    pub group: Option<String>,
    pub usage: Usage,
    pub lifetime: Duration,
}

/// A server has names and addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Usage {
    Client,
    Server(Vec<String>),
    Peer(Vec<String>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Issued {
    pub certificate: String,
    pub key: Secret,
}

/// From the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Good,
    /// It works, and two thirds of its life are over.
    Due,
    Unusable,
}

impl Subject {
    pub fn new(name: impl Into<String>, group: Option<&str>, usage: Usage) -> Self {
        Self {
            name: name.into(),
            group: group.map(String::from),
            usage,
            lifetime: YEAR,
        }
    }

    /// kubelet, as a client of the API server.
    pub fn kubelet_client(node: &str) -> Self {
        Self::new(format!("system:node:{node}"), Some("system:nodes"), Usage::Client)
    }

    /// kubelet, as the server of logs, `exec` and metrics.
    pub fn kubelet_server(node: &str, addresses: &[IpAddr]) -> Self {
        let hosts = addresses.iter().map(IpAddr::to_string).chain([node.into()]);
        Self {
            usage: Usage::Server(hosts.collect()),
            ..Self::kubelet_client(node)
        }
    }

    pub(super) fn hosts(&self) -> &[String] {
        match &self.usage {
            Usage::Client => &[],
            Usage::Server(hosts) | Usage::Peer(hosts) => hosts,
        }
    }

    fn is_named_by(&self, certificate: &X509Certificate) -> bool {
        let subject = certificate.subject();
        let alternatives = certificate.subject_alternative_name().ok().flatten();
        let hosts = alternatives
            .iter()
            .flat_map(|extension| &extension.value.general_names)
            .map(|name| match name {
                GeneralName::DNSName(name) => Some(name.to_string()),
                GeneralName::IPAddress(bytes) => address(bytes).map(|address| address.to_string()),
                _ => None,
            });
        subject.iter_common_name().next().and_then(|name| name.as_str().ok()) == Some(&self.name)
            && subject.iter_organization().next().and_then(|group| group.as_str().ok()) == self.group.as_deref()
            && hosts.flatten().collect::<BTreeSet<_>>() == self.hosts().iter().cloned().collect()
    }

    fn parameters(&self, now: SystemTime) -> Result<CertificateParams, rcgen::Error> {
        let mut parameters = CertificateParams::new(self.hosts())?;
        parameters.distinguished_name = DistinguishedName::new();
        if let Some(group) = &self.group {
            parameters.distinguished_name.push(DnType::OrganizationName, group);
        }
        parameters.distinguished_name.push(DnType::CommonName, &self.name);
        let since_1970 = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        // The clamp keeps any clock and any lifetime within what a certificate can say.
        let date = |since: Duration| rcgen::date_time_ymd(1970, 1, 1) + since.min(1000 * YEAR);
        parameters.not_before = date(since_1970.saturating_sub(BACKDATED));
        parameters.not_after = date(since_1970.saturating_add(self.lifetime));
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        Ok(parameters)
    }
}

fn address(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes)
        .map(IpAddr::from)
        .or(<[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .ok()
}

fn failed(error: rcgen::Error) -> String {
    format!("a certificate cannot be made: {error}")
}

/// P-256, as with kubeadm's ECDSA. A handshake with a larger curve costs several times as much.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

/// A private key, and its public half in DER, for someone else to sign.
pub fn new_key_pair() -> Result<(Secret, Vec<u8>), String> {
    new_key()
        .map(|key| (Secret::new(key.serialize_pem()), key.subject_public_key_info()))
        .map_err(failed)
}

/// The public half of a private key, in PEM.
pub fn public_key_of(key: &Secret) -> Option<String> {
    Some(KeyPair::from_pem(key.expose()).ok()?.public_key_pem())
}

/// The certificate, if one of the CAs in `trusted` has signed it for exactly `subject`, and it has its key.
pub fn verify(trusted: &str, subject: &Subject, issued: &Issued) -> Option<Certificate> {
    let theirs = blocks(&issued.certificate).ok()?;
    let certificate = theirs.first()?.parse_x509().ok()?;
    let is_signer = |signer: X509Certificate| {
        certificate.issuer().as_raw() == signer.subject().as_raw()
            && certificate.verify_signature(Some(signer.public_key())).is_ok()
    };
    let authorities = blocks(trusted).ok()?;
    let is_right = subject.is_named_by(&certificate)
        && is_key_of(&KeyPair::from_pem(issued.key.expose()).ok()?, &certificate)
        && authorities.iter().any(|block| block.parse_x509().is_ok_and(is_signer));
    Certificate::parse(&issued.certificate).filter(|_| is_right)
}

fn only_key(blocks: &[Pem]) -> Result<(Secret, KeyPair), String> {
    match blocks
        .iter()
        .filter(|block| block.label.ends_with("PRIVATE KEY"))
        .collect::<Vec<_>>()[..]
    {
        [block] => match KeyPair::from_pem(&encode(block)) {
            Ok(pair) => Ok((Secret::new(encode(block)), pair)),
            Err(_) => Err("its key is damaged, encrypted, or neither RSA nor ECDSA".into()),
        },
        [] => Err("it holds no PEM private key".into()),
        _ => Err("it holds more than one private key".into()),
    }
}

fn is_key_of(key: &KeyPair, certificate: &X509Certificate) -> bool {
    *certificate.public_key().subject_public_key.data == *key.der_bytes()
}

fn parameters_of_ca(name: &str, now: SystemTime) -> Result<CertificateParams, String> {
    let subject = Subject {
        lifetime: 10 * YEAR,
        ..Subject::new(name, None, Usage::Client)
    };
    let mut parameters = subject.parameters(now).map_err(failed)?;
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    parameters.key_usages.push(KeyUsagePurpose::KeyCertSign);
    Ok(parameters)
}

impl Authority {
    /// It lasts ten years, as kubeadm's do.
    pub fn generate(name: &str, now: SystemTime) -> Result<Self, String> {
        let key = new_key().map_err(failed)?;
        let certificates = parameters_of_ca(name, now)?.self_signed(&key).map_err(failed)?.pem();
        Ok(Self {
            certificates,
            key: Secret::new(key.serialize_pem()),
            bridge: String::new(),
        })
    }

    /// Reads certificates and one key, in any order.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let blocks = blocks(&text::decode(bytes)?)?;
        let (key, pair) = only_key(&blocks)?;
        let mut certificates = Vec::new();
        for block in blocks.iter().filter(|block| block.label == "CERTIFICATE") {
            let certificate = block.parse_x509().map_err(|_| "a certificate in it is damaged")?;
            certificates.push((certificate.is_ca() && is_key_of(&pair, &certificate), encode(block)));
        }
        certificates.sort_by_key(|(signs, _)| !signs);
        let bridges = blocks.iter().filter(|block| block.label == BRIDGE_LABEL);
        let bridge = String::from_iter(bridges.map(encode)).replace(BRIDGE_LABEL, "CERTIFICATE");
        match certificates.first() {
            Some((true, _)) => Ok(Self {
                bridge,
                certificates: certificates.into_iter().map(|(_, pem)| pem).collect(),
                key,
            }),
            Some((false, _)) => Err("its key does not belong to any CA certificate in it".into()),
            None => Err("it holds no PEM certificate".into()),
        }
    }

    pub fn pem(&self) -> Secret {
        let bridge = self.bridge.replace("CERTIFICATE-----", &format!("{BRIDGE_LABEL}-----"));
        Secret::new(format!("{}{bridge}{}", self.certificates, self.key.expose()))
    }

    /// A certificate from this CA for the key of `next`, which [`Self::generate`] has made.
    pub(super) fn bridge_to(&self, next: &Self, now: SystemTime) -> Result<String, String> {
        let name = next
            .certificate()
            .ok_or("the new CA's certificate is damaged")?
            .common_name;
        let mut parameters = parameters_of_ca(&name, now)?;
        parameters.use_authority_key_identifier_extension = true;
        self.sign_as_given(&parameters, &KeyPair::from_pem(next.key.expose()).map_err(failed)?)
    }

    pub fn certificate(&self) -> Option<Certificate> {
        Certificate::parse(&self.certificates)
    }

    /// The first of its certificates. The rest are its chain, or are only trusted.
    pub fn signing_certificate(&self) -> &str {
        super::first_certificate(&self.certificates)
    }

    /// Issues a certificate for a new key, unless one is given.
    pub fn issue(&self, subject: &Subject, key: Option<&Secret>, now: SystemTime) -> Result<Issued, String> {
        let key = key.map_or_else(new_key, |key| KeyPair::from_pem(key.expose()));
        let key = key.map_err(failed)?;
        Ok(Issued {
            certificate: self.sign(subject, &key, now)?,
            key: Secret::new(key.serialize_pem()),
        })
    }

    /// A certificate for someone else's public key. Both are in PEM.
    pub fn certify(&self, subject: &Subject, public_key: &str, now: SystemTime) -> Result<String, String> {
        let key = SubjectPublicKeyInfo::from_pem(public_key).map_err(|_| "the public key cannot be read")?;
        self.sign(subject, &key, now)
    }

    fn sign(&self, subject: &Subject, key: &impl PublicKeyData, now: SystemTime) -> Result<String, String> {
        use ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
        let mut parameters = subject.parameters(now).map_err(failed)?;
        parameters.is_ca = IsCa::ExplicitNoCa;
        parameters.use_authority_key_identifier_extension = true;
        parameters.extended_key_usages = match subject.usage {
            Usage::Client => vec![ClientAuth],
            Usage::Server(_) => vec![ServerAuth],
            Usage::Peer(_) => vec![ServerAuth, ClientAuth],
        };
        let certificate = self.sign_as_given(&parameters, key)?;
        let is_of_a_server = matches!(subject.usage, Usage::Server(_));
        Ok(certificate + if is_of_a_server { &self.bridge } else { "" })
    }

    fn sign_as_given(&self, parameters: &CertificateParams, key: &impl PublicKeyData) -> Result<String, String> {
        let ours = blocks(&self.certificates)?;
        let signer = ours.first().and_then(|block| block.parse_x509().ok());
        let signer = signer.ok_or("the CA's certificate is missing or damaged")?;
        let signers_key = KeyPair::from_pem(self.key.expose()).map_err(failed)?;
        Ok(encode(&Pem {
            label: "CERTIFICATE".into(),
            contents: signing::sign(parameters, key, &signer, &signers_key).map_err(failed)?,
        }))
    }

    /// The certificate, if it is this authority's for exactly `subject`, and has its key.
    pub fn verify(&self, subject: &Subject, issued: &Issued) -> Option<Certificate> {
        verify(self.signing_certificate(), subject, issued)
    }
}

impl Standing {
    /// A certificate is due `head_start` before two thirds of its life have passed.
    pub fn of(verified: Option<&Certificate>, now: SystemTime, head_start: Duration) -> Self {
        let age_and_time_left = |certificate: &Certificate| {
            let age = now.duration_since(certificate.not_before).ok()?;
            let left = certificate.not_after.duration_since(now).ok()?;
            Some((age, left))
        };
        match verified.and_then(age_and_time_left) {
            Some((age, left)) if age + head_start > (age + left) * 2 / 3 => Self::Due,
            Some(_) => Self::Good,
            None => Self::Unusable,
        }
    }
}

impl Issued {
    /// The certificate and its key in one PEM text, as a client presents them.
    pub fn identity(&self) -> Secret {
        Secret::new(format!("{}{}", self.certificate, self.key.expose()))
    }
}

/// The key that signs service accounts' tokens.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceAccountKey {
    pub private: Secret,
    /// PEM. Its own public half, and then any others whose tokens are accepted.
    pub public: String,
}

impl ServiceAccountKey {
    /// RSA, since some of those who verify such tokens know nothing else.
    pub fn generate() -> Result<Self, String> {
        let pair = KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, rcgen::RsaKeySize::_2048).map_err(failed)?;
        Self::parse(pair.serialize_pem().as_bytes())
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let blocks = blocks(&text::decode(bytes)?)?;
        let (private, pair) = only_key(&blocks)?;
        let own = pair.subject_public_key_info();
        let others = blocks
            .iter()
            .filter(|block| block.label == "PUBLIC KEY" && block.contents != own);
        Ok(Self {
            private,
            public: pair.public_key_pem() + &String::from_iter(others.map(encode)),
        })
    }

    pub fn pem(&self) -> Secret {
        let others = self.public_keys().skip(1);
        Secret::new(self.private.expose().to_owned() + &String::from_iter(others))
    }

    pub fn public_keys(&self) -> impl Iterator<Item = &str> {
        self.public.split_inclusive("-----END PUBLIC KEY-----\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Authority {
        fn judge(&self, subject: &Subject, issued: &Issued, now: SystemTime) -> Standing {
            Standing::of(self.verify(subject, issued).as_ref(), now, Duration::ZERO)
        }
    }

    #[test]
    fn a_certificate_is_good_only_for_its_subject_key_authority_and_time() {
        let now = SystemTime::UNIX_EPOCH + 57 * YEAR;
        let [ours, other] = ["ours"; 2].map(|name| Authority::generate(name, now).unwrap());
        let at = |address: &str| Subject::new("etcd", None, Usage::Peer(vec!["a.test".into(), address.into()]));
        let subject = at("10.0.0.1");
        let issued = ours.issue(&at("10.0.0.1"), None, now).unwrap();
        assert_eq!(ours.judge(&subject, &issued, now), Standing::Good);
        assert_eq!(ours.judge(&subject, &issued, now + YEAR * 7 / 10), Standing::Due);
        let mixed = Issued {
            key: other.key.clone(),
            ..issued.clone()
        };
        let unusable = [
            ours.judge(&at("10.0.0.2"), &issued, now),
            ours.judge(
                &Subject {
                    group: Some("system:masters".into()),
                    ..subject.clone()
                },
                &issued,
                now,
            ),
            ours.judge(&subject, &mixed, now),
            other.judge(&subject, &issued, now),
            ours.judge(&subject, &issued, now + 2 * YEAR),
            ours.judge(&subject, &issued, now - YEAR),
        ];
        assert_eq!(unusable, [Standing::Unusable; 6]);
    }

    #[test]
    fn an_authority_needs_its_own_key() {
        let [ours, other] = ["a", "b"].map(|name| Authority::generate(name, SystemTime::UNIX_EPOCH).unwrap());
        let parse = |parts: &[&str]| Authority::parse(parts.concat().replace('\n', " \r\n").as_bytes());
        assert_eq!(parse(&[ours.key.expose(), &ours.certificates]), Ok(ours.clone()));
        let bundle = parse(&[&other.certificates, ours.pem().expose()]).unwrap();
        assert_eq!(bundle.certificates, ours.certificates.clone() + &other.certificates);
        assert!(
            parse(&[&ours.certificates, other.key.expose()])
                .unwrap_err()
                .contains("does not belong")
        );
        assert!(parse(&[&ours.certificates]).unwrap_err().contains("no PEM private key"));
    }
}
