//! The add-ons that are published in the store. These are stored formats.
//!
//! A set of manifests is named by its hash and never changes. One small object says which set is wanted.

use crate::store::Store;
use agent_model::addons::BuiltIn;
use agent_model::finding::{Code, Finding};
use agent_model::store_layout::ADDONS;
use agent_model::text::sha256_hex;
use agent_ports::Ports;
use flate2::read::{GzDecoder, GzEncoder};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::io::Read;

pub const WANTED: &str = "addons/wanted.json";
pub const FORMAT: u32 = 1;
const LARGEST_PACKED: usize = 4 << 20;
const LARGEST: usize = 32 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wanted {
    pub format: u32,
    /// Greater for each later publishing, even of an older set.
    pub serial: u64,
    pub selection: Selection,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Selection {
    pub built_in: BuiltIn,
    /// The hash of the set of manifests, if there are any.
    pub manifests: Option<String>,
}

/// A set of manifests, as it is stored.
pub struct Packed {
    pub sha256: String,
    pub bytes: Vec<u8>,
}

pub fn key_of_set(sha256: &str) -> String {
    format!("{ADDONS}sets/{sha256}.json.gz")
}

fn unreadable(store: &Store, key: &str) -> Finding {
    Finding::new(
        Code::AddonFailing,
        format!("{} cannot be read by this agent", store.address(key)),
    )
    .fixed_by("If a newer agent wrote it, install that one. Otherwise delete it, and run `agent cluster publish`.")
}

pub fn pack(objects: &[Value]) -> Result<Packed, String> {
    let json = serde_json::to_vec(objects).map_err(|error| error.to_string())?;
    let mut bytes = Vec::new();
    let mut packing = GzEncoder::new(&json[..], flate2::Compression::default());
    packing.read_to_end(&mut bytes).map_err(|error| error.to_string())?;
    if json.len() > LARGEST || bytes.len() > LARGEST_PACKED {
        return Err("the add-ons are larger than the limit of 32 MiB, or of 4 MiB when compressed".into());
    }
    Ok(Packed {
        sha256: sha256_hex(json),
        bytes,
    })
}

/// With the object's version, for a conditional write.
pub async fn wanted(ports: &Ports, store: &Store) -> Result<Option<(Wanted, String)>, Finding> {
    let Some(object) = store.object(ports, WANTED).await? else {
        return Ok(None);
    };
    match serde_json::from_slice::<Wanted>(&object.bytes) {
        Ok(wanted) if wanted.format == FORMAT => Ok(Some((wanted, object.version))),
        _ => Err(unreadable(store, WANTED)),
    }
}

/// A damaged set is an error, and never an empty one, which would have everything pruned.
pub async fn objects(ports: &Ports, store: &Store, selection: &Selection) -> Result<Vec<Value>, Finding> {
    let Some(sha256) = &selection.manifests else {
        return Ok(Vec::new());
    };
    let key = key_of_set(sha256);
    let packed = store.require(ports, &key).await?;
    let mut json = Vec::new();
    let unpacked = GzDecoder::new(&packed[..]).take(LARGEST as u64).read_to_end(&mut json);
    if unpacked.is_err() || sha256_hex(&json) != *sha256 {
        return Err(unreadable(store, &key));
    }
    serde_json::from_slice(&json).map_err(|_| unreadable(store, &key))
}
