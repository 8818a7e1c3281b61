//! Reading one of kOps' keysets, for `agent cluster init --import-pki`.

use crate::kops::flags::word;
use agent_model::json::items;
use agent_model::yaml;
use agent_ports::Secret;
use base64::prelude::*;
use serde_json::Value;

pub struct Keyset {
    /// That of the primary key, and then the others that are still trusted.
    pub certificates: String,
    pub key: Secret,
}

/// No error quotes the file.
pub fn keyset(file: &str, text: &str) -> Result<Keyset, String> {
    let document = yaml::object(file, text).map_err(|problem| problem.to_string())?;
    let spec = &document["spec"];
    let mut keys = Vec::from_iter(items(&spec["keys"]).filter(|key| key["distrustTimestamp"].is_null()));
    let is_primary = |key: &Value| word(&key["id"]) == word(&spec["primaryId"]);
    keys.sort_by_key(|key| !is_primary(key));
    let primary = match keys[..] {
        [only] => only,
        [first, ..] if is_primary(first) => first,
        _ => return Err(format!("{file} names no primary key")),
    };
    let pem = |key: &Value, field: &str| String::from_utf8(BASE64_STANDARD.decode(key[field].as_str()?).ok()?).ok();
    let key = pem(primary, "privateMaterial").ok_or(format!("{file} lacks the private half of its primary key"))?;
    let certificates = keys.iter().filter_map(|key| pem(key, "publicMaterial"));
    Ok(Keyset {
        certificates: Vec::from_iter(certificates).join("\n"),
        key: Secret::new(key),
    })
}
