//! What the store held when a file was last published or found to be the same. It is kept outside the file, in the
//! user's state directory, so that `publish` can tell what others have changed since.

use crate::streams::eprintln;
use agent_clients::store::Store;
use agent_frontends::native::changes::{self, Digests};
use agent_model::text::{printable, sha256_hex};
use agent_ports::{Content, Ports};
use std::path::{Path, PathBuf};

/// `None` for standard input, and for a user with no home.
fn path(store: &Store, file: &Path) -> Option<String> {
    let file = file.canonicalize().ok().filter(|file| file.is_file())?;
    let state = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from);
    let state = state.filter(|path| path.is_absolute());
    let state = state.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?;
    let name = sha256_hex(format!("{} {}", store.url, file.display()));
    Some(format!("{}/bootstrap-agent/published/{name}.json", state.display()))
}

pub async fn recall(ports: &Ports, store: &Store, file: &Path) -> Option<Digests> {
    let record = ports.files.read(&path(store, file)?).await.ok()??;
    serde_json::from_slice(&record.bytes).ok()
}

pub async fn remember(ports: &Ports, store: &Store, file: &Path, text: &str, addons: &[serde_json::Value]) {
    let Some(path) = path(store, file) else { return };
    let mut digests = changes::digests(text);
    digests.extend(agent_core::admin::addons::digests(addons));
    let record = Content::private(serde_json::json!(digests).to_string());
    if let Err(fault) = ports.files.write(&path, &record).await {
        let warning = format!(
            "the next publish will not notice what others change: {path}: {}",
            fault.message
        );
        eprintln!("warning: {}", printable(&warning));
    }
}
