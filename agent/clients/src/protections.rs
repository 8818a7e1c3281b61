//! The marks in the store that switch protections on. A mark counts by its name alone. This is a stored format.

use crate::etcd::Roster;
use crate::store::Store;
use agent_model::finding::{Code, Finding};
use agent_model::protections::{Protection, Protections};
use agent_model::store_layout::{ENCRYPTION_KEYS, PRIVATE, PROTECTIONS};
use agent_ports::{Condition, Ports};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Marks {
    pub on: Protections,
    /// The names of those that only a newer agent knows.
    pub unknown: Vec<String>,
    /// The store has the cluster's private keys, so the agent runs its control plane.
    pub has_keys: bool,
    /// The store has no keys, no roster and no join token, so no node has run from it.
    pub is_of_a_new_cluster: bool,
}

/// The marks alone, which is all that a worker may list.
pub async fn marks(ports: &Ports, store: &Store) -> Result<Marks, Finding> {
    let mut marks = Marks::default();
    for key in store.list(ports, PROTECTIONS).await? {
        match key.trim_start_matches(PROTECTIONS) {
            // The console makes such an object for a folder.
            "" => {}
            name => match name.parse() {
                Ok(protection) => _ = marks.on.insert(protection),
                Err(_) => marks.unknown.push(name.into()),
            },
        }
    }
    Ok(marks)
}

/// The marks, and what the rest of the store says.
pub async fn of_whole_store(ports: &Ports, store: &Store) -> Result<Marks, Finding> {
    // `init` writes the marks before the keys, so they are read after them.
    let keys = store.list(ports, PRIVATE).await?;
    let is_of_a_new_cluster = keys.is_empty()
        && store.list(ports, Roster::FOLDER).await?.is_empty()
        && store.list(ports, "join/").await?.is_empty();
    let mut marks = marks(ports, store).await?;
    // Even if its mark is lost, no API server may start without a key that Secrets could be under.
    if keys.iter().any(|key| key == ENCRYPTION_KEYS) {
        marks.on.insert(Protection::EncryptionKey);
    }
    Ok(Marks {
        has_keys: !keys.is_empty(),
        is_of_a_new_cluster,
        ..marks
    })
}

/// `None` if the role may not list them, as a worker's from before there were any.
pub fn if_allowed(read: Result<Marks, Finding>) -> Result<Option<Marks>, Finding> {
    match read {
        Err(finding) if finding.code() == Code::PermissionDenied => Ok(None),
        read => read.map(Some),
    }
}

pub async fn switch_on(ports: &Ports, store: &Store, protection: Protection) -> Result<(), Finding> {
    let mark = format!("{PROTECTIONS}{protection}");
    store.put_if(ports, &mark, b"on\n", Condition::Absent).await.map(drop)
}
