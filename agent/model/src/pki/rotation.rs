//! Replacing a key in three steps. A node that is one step behind still works with those that are ahead.

use super::{Authority, ServiceAccountKey, blocks};
use serde::{Deserialize, Serialize};
use std::{fmt, time::SystemTime};

/// A pod may be from so many rotations ago. rustls follows no chain of more than six.
const MOST_BRIDGES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RotationStep {
    /// The old key is used, and both are accepted.
    Trust,
    /// The new key is used, and both are accepted.
    Use,
    /// Only the new key is accepted.
    Drop,
}

impl RotationStep {
    pub fn next(self) -> Option<Self> {
        match self {
            Self::Trust => Some(Self::Use),
            Self::Use => Some(Self::Drop),
            Self::Drop => None,
        }
    }
}

impl fmt::Display for RotationStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Trust => "1 of 3 (trust the new key)",
            Self::Use => "2 of 3 (use the new key)",
            Self::Drop => "3 of 3 (drop the old key)",
        })
    }
}

pub trait Rotatable: Sized {
    /// `self` is as the step before has left it, or as this step has: taking a step twice changes nothing.
    fn after(self, step: RotationStep, next: &Self, now: SystemTime) -> Result<Self, String>;
}

impl Rotatable for Authority {
    fn after(mut self, step: RotationStep, next: &Self, now: SystemTime) -> Result<Self, String> {
        let new = next.signing_certificate();
        match step {
            RotationStep::Trust if self.certificates.contains(new) => {}
            RotationStep::Trust => self.certificates += new,
            RotationStep::Use if self.key == next.key => {}
            RotationStep::Use => {
                let earlier = self
                    .bridge
                    .split_inclusive("-----END CERTIFICATE-----\n")
                    .take(MOST_BRIDGES - 1);
                self.bridge = self.bridge_to(next, now)? + &String::from_iter(earlier);
                self.certificates = new.to_owned() + &self.certificates.replace(new, "");
                self.key = next.key.clone();
            }
            RotationStep::Drop => self.certificates = new.into(),
        }
        Ok(self)
    }
}

impl Authority {
    /// Whether clients would follow a certificate of this CA's to another CA. Some companies' CAs forbid that.
    pub fn may_bridge(&self) -> bool {
        let is_unconstrained = |block: &x509_parser::pem::Pem| {
            let Ok(certificate) = block.parse_x509() else {
                return false;
            };
            let constraints = certificate.basic_constraints().ok().flatten();
            constraints.is_none_or(|constraints| constraints.value.path_len_constraint.is_none())
        };
        blocks(&self.certificates).is_ok_and(|blocks| blocks.iter().all(is_unconstrained))
    }
}

impl Rotatable for ServiceAccountKey {
    fn after(mut self, step: RotationStep, next: &Self, _: SystemTime) -> Result<Self, String> {
        match step {
            RotationStep::Trust if self.public.contains(&next.public) => {}
            RotationStep::Trust => self.public += &next.public,
            RotationStep::Use => {
                self.public = next.public.clone() + &self.public.replace(&next.public, "");
                self.private = next.private.clone();
            }
            RotationStep::Drop => self = next.clone(),
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pki::EncryptionKeys;
    use std::fmt::Debug;
    use std::time::UNIX_EPOCH;

    /// Takes each step twice, and through the stored form.
    fn steps<Key: Rotatable + Clone + PartialEq + Debug>(old: &Key, new: &Key, store: fn(&Key) -> Key) -> [Key; 3] {
        let mut present = old.clone();
        [RotationStep::Trust, RotationStep::Use, RotationStep::Drop].map(|step| {
            present = present.clone().after(step, new, UNIX_EPOCH).unwrap();
            assert_eq!(store(&present).after(step, new, UNIX_EPOCH).unwrap(), present);
            present.clone()
        })
    }

    #[test]
    fn a_ca_is_trusted_then_used_then_alone() {
        let [old, new] = ["old", "new"].map(|name| Authority::generate(name, UNIX_EPOCH).unwrap());
        let [trust, using, dropped] = steps(&old, &new, |ca| Authority::parse(ca.pem().expose().as_bytes()).unwrap());
        assert_eq!(
            (trust.certificates, trust.key),
            (old.certificates.clone() + &new.certificates, old.key)
        );
        assert_eq!(
            (using.certificates, &using.key),
            (new.certificates.clone() + &old.certificates, &new.key)
        );
        assert_eq!(dropped.certificates, new.certificates);
        assert!(dropped.bridge.starts_with("-----BEGIN CERTIFICATE-----"));
    }

    #[test]
    fn later_rotations_keep_the_last_bridges() {
        let mut ca = Authority::generate("first", UNIX_EPOCH).unwrap();
        for expected in [1, 2, 3, 4, 4] {
            let next = Authority::generate("next", UNIX_EPOCH).unwrap();
            [_, _, ca] = steps(&ca, &next, |ca| Authority::parse(ca.pem().expose().as_bytes()).unwrap());
            assert_eq!(ca.bridge.matches("BEGIN").count(), expected);
        }
    }

    #[test]
    fn so_is_the_key_of_tokens() {
        let [old, new] = [(); 2].map(|()| ServiceAccountKey::generate().unwrap());
        let store = |key: &ServiceAccountKey| ServiceAccountKey::parse(key.pem().expose().as_bytes()).unwrap();
        let [trust, using, dropped] = steps(&old, &new, store);
        assert_eq!(
            (trust.public, trust.private),
            (old.public.clone() + &new.public, old.private)
        );
        assert_eq!(
            (using.public, &using.private),
            (new.public.clone() + &old.public, &new.private)
        );
        assert_eq!(dropped, new);
    }

    #[test]
    fn a_key_of_secrets_is_retired_and_never_lost() {
        let [old, new] = [1, 2].map(|byte| EncryptionKeys::new([byte; 32]));
        let store = |keys: &EncryptionKeys| EncryptionKeys::parse(keys.stored().expose().as_bytes()).unwrap();
        let [trust, using, dropped] = steps(&old, &new, store);
        assert_eq!(
            [trust.prefix_in_etcd(), using.prefix_in_etcd()],
            [old.prefix_in_etcd(), new.prefix_in_etcd()]
        );
        assert_eq!(dropped.api_server_config(true), new.api_server_config(true));
        assert_eq!(dropped.with_retired_keys_back(), using);
    }
}
