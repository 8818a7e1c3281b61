//! The keys with which API servers encrypt Secrets in etcd. No error here repeats its input.

use super::{Rotatable, RotationStep};
use crate::{text, yaml};
use agent_ports::Secret;
use base64::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::time::SystemTime;

const FORMAT: u32 = 1;

/// This is a stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EncryptionKeys {
    format: u32,
    /// The first encrypts, and all decrypt.
    keys: Vec<Key>,
    /// No API server has these. A backup from before a rotation needs them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    retired: Vec<Key>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Key {
    name: String,
    /// 32 bytes, in base64.
    secret: Secret,
}

impl EncryptionKeys {
    pub fn new(random: [u8; 32]) -> Self {
        let key = Key {
            name: format!("{:.8}", text::sha256_hex(random)),
            secret: Secret::new(BASE64_STANDARD.encode(random)),
        };
        Self {
            format: FORMAT,
            keys: vec![key],
            retired: Vec::new(),
        }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let stored: Self = serde_json::from_slice(bytes).map_err(|_| "it is not a list of encryption keys")?;
        let is_whole = |key: &Key| {
            let decoded = BASE64_STANDARD.decode(key.secret.expose());
            decoded.is_ok_and(|bytes| bytes.len() == 32)
        };
        if stored.format != FORMAT {
            Err(format!(
                "it has format {}, and this agent reads {FORMAT}",
                stored.format
            ))
        } else if stored.keys.is_empty() || !stored.keys.iter().all(is_whole) {
            Err("a key in it is missing or damaged".into())
        } else {
            Ok(stored)
        }
    }

    pub fn stored(&self) -> Secret {
        Secret::new(format!("{:#}\n", json!(self)))
    }

    /// For a restore, whose Secrets may be under any key that there has ever been.
    pub fn with_retired_keys_back(mut self) -> Self {
        self.keys.append(&mut self.retired);
        self
    }

    pub fn has_several(&self) -> bool {
        self.keys.len() > 1
    }

    /// The API server's `EncryptionConfiguration`. It writes with the first provider, and reads with any.
    pub fn api_server_config(&self, encrypts: bool) -> Secret {
        let mut providers = [json!({ "identity": {} }), json!({ "secretbox": { "keys": self.keys } })];
        if encrypts {
            providers.reverse();
        }
        Secret::new(yaml::write(&json!({
            "apiVersion": "apiserver.config.k8s.io/v1",
            "kind": "EncryptionConfiguration",
            "resources": [{ "resources": ["secrets"], "providers": providers }],
        })))
    }

    /// What a value in etcd begins with if the first key has encrypted it.
    pub fn prefix_in_etcd(&self) -> String {
        let name = self.keys.first().map_or("", |key| &key.name);
        format!("k8s:enc:secretbox:v1:{name}:")
    }
}

impl Rotatable for EncryptionKeys {
    fn after(mut self, step: RotationStep, next: &Self, _: SystemTime) -> Result<Self, String> {
        let new = next.keys.first().ok_or("the new key is missing")?;
        match step {
            RotationStep::Trust if self.keys.contains(new) => {}
            RotationStep::Trust => self.keys.push(new.clone()),
            RotationStep::Use => self.keys.sort_by_key(|key| key != new),
            RotationStep::Drop => self.retired.extend(self.keys.extract_if(.., |key| key != new)),
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_format_does_not_change() {
        let stored =
            r#"{"format":1,"keys":[{"name":"66687aad","secret":"AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA="}]}"#;
        assert_eq!(
            EncryptionKeys::parse(stored.as_bytes()),
            Ok(EncryptionKeys::new([0; 32]))
        );
        let cut_short = EncryptionKeys::parse(stored.replace("AAAA=", "=").as_bytes());
        assert_eq!(cut_short, Err("a key in it is missing or damaged".into()));
    }
}
