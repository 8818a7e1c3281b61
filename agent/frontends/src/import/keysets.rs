//! Reading one of kOps' keysets, for `agent cluster init --import-pki`.

use crate::kops::flags::word;
use crate::kops::keys::{pem, trusted_items};
use agent_model::yaml;
use agent_ports::Secret;
use serde_json::Value;

pub struct Keyset {
    /// That of the primary key, and then the others that are still trusted.
    pub certificates: String,
    pub key: Secret,
}

/// No error quotes the file.
pub fn keyset(file: &str, text: &str) -> Result<Keyset, String> {
    let document = yaml::object(file, text).map_err(|problem| problem.to_string())?;
    let mut keys = Vec::from_iter(trusted_items(&document));
    let is_primary = |key: &Value| word(&key["id"]) == word(&document["spec"]["primaryId"]);
    keys.sort_by_key(|key| !is_primary(key));
    let primary = match keys[..] {
        [only] => only,
        [first, ..] if is_primary(first) => first,
        _ => return Err(format!("{file} names no primary key")),
    };
    let key = pem(primary, "privateMaterial").ok_or(format!("{file} lacks the private half of its primary key"))?;
    let certificates = keys.iter().filter_map(|key| pem(key, "publicMaterial"));
    Ok(Keyset {
        certificates: Vec::from_iter(certificates).join("\n"),
        key: Secret::new(key),
    })
}
