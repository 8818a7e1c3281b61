//! The two documents with which others, such as AWS's STS, verify service accounts' tokens.

use super::ServiceAccountKey;
use base64::prelude::*;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use std::collections::BTreeSet;
use x509_parser::prelude::{FromDer, SubjectPublicKeyInfo};
use x509_parser::public_key::PublicKey;

pub const DISCOVERY: &str = ".well-known/openid-configuration";
const KEYS: &str = "openid/v1/jwks";

/// Each with its path below the issuer's URL.
pub fn documents(issuer: &str, signer: &ServiceAccountKey) -> Result<[(&'static str, Value); 2], String> {
    let keys = web_keys(signer)?;
    let algorithms = BTreeSet::from_iter(keys.iter().filter_map(|key| key["alg"].as_str()));
    let discovery = json!({
        "issuer": issuer,
        "jwks_uri": format!("{}/{KEYS}", issuer.trim_end_matches('/')),
        // IAM insists on the field, though nobody logs in here.
        "authorization_endpoint": "urn:kubernetes:programmatic_authorization",
        "response_types_supported": ["id_token"],
        "subject_types_supported": ["public"],
        "id_token_signing_alg_values_supported": algorithms,
        "claims_supported": ["sub", "iss"],
    });
    Ok([(DISCOVERY, discovery), (KEYS, json!({ "keys": keys }))])
}

fn web_keys(signer: &ServiceAccountKey) -> Result<Vec<Value>, String> {
    let keys: Option<_> = signer.public_keys().map(web_key).collect();
    keys.ok_or("the service-account key is neither RSA nor P-256".into())
}

/// Whether a set of keys, as an issuer serves it, has every key of `signer`.
pub fn has_keys_of(served: &Value, signer: &ServiceAccountKey) -> Result<bool, String> {
    let is_served = |key: &Value| crate::json::items(&served["keys"]).any(|theirs| theirs["kid"] == key["kid"]);
    Ok(web_keys(signer)?.iter().all(is_served))
}

/// RFC 7517, with the id that the API server puts in its tokens.
fn web_key(public_key: &str) -> Option<Value> {
    let der = pem::parse(public_key).ok()?.into_contents();
    let (_, info) = SubjectPublicKeyInfo::from_der(&der).ok()?;
    let encode = |bytes: &[u8]| BASE64_URL_SAFE_NO_PAD.encode(bytes);
    let unsigned = |number: &[u8]| encode(number.strip_prefix(&[0]).unwrap_or(number));
    let mut key = match info.parsed().ok()? {
        PublicKey::RSA(rsa) => {
            json!({ "kty": "RSA", "alg": "RS256", "n": unsigned(rsa.modulus), "e": unsigned(rsa.exponent) })
        }
        PublicKey::EC(point) if point.key_size() == 256 => {
            let (x, y) = point.data().get(1..)?.split_at_checked(32)?;
            json!({ "kty": "EC", "alg": "ES256", "crv": "P-256", "x": encode(x), "y": encode(y) })
        }
        _ => return None,
    };
    key["use"] = "sig".into();
    key["kid"] = encode(&Sha256::digest(&der)).into();
    Some(key)
}
