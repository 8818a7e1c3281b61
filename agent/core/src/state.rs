//! The little that the agent remembers, in `/var/lib/bootstrap-agent`.
//!
//! Every record names the instance that wrote it, so that an image made from a node carries nothing over.

use crate::finding::{Code, Finding};
use crate::names::InstanceId;
use crate::paths;
use crate::ports::{Content, Outcome, Ports};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

const FORMAT: u32 = 1;

pub trait Record: Serialize + DeserializeOwned {
    const FILE: &str;
    /// What an operator is to do if the file is damaged. Most records can be made again, and some cannot.
    const IF_DAMAGED: &str;
}

pub const IS_REBUILT: &str = "Delete the file. The agent makes it again, which may need AWS.";

#[derive(Serialize, Deserialize)]
struct Envelope {
    format: u32,
    instance_id: InstanceId,
    record: serde_json::Value,
}

fn path<R: Record>() -> String {
    format!("{}/{}", paths::STATE, R::FILE)
}

fn unreadable<R: Record>(why: impl std::fmt::Display) -> Finding {
    Finding::new(Code::StateUnreadable, format!("{} cannot be used", path::<R>()))
        .with("error", why)
        .fixed_by(R::IF_DAMAGED)
}

pub async fn load<R: Record>(ports: &Ports, instance: &InstanceId) -> Result<Option<R>, Finding> {
    let Some(file) = ports.files.read(&path::<R>()).await? else { return Ok(None) };
    let envelope: Envelope = serde_json::from_slice(&file.bytes).map_err(unreadable::<R>)?;
    if envelope.instance_id != *instance {
        return Ok(None);
    }
    if envelope.format != FORMAT {
        let why = format!("it has format {}, and this agent reads {FORMAT}", envelope.format);
        return Err(unreadable::<R>(why).fixed_by("Install the newer agent that wrote it."));
    }
    serde_json::from_value(envelope.record).map(Some).map_err(unreadable::<R>)
}

/// The instance that wrote a record, if there is one that says so.
pub async fn writer<R: Record>(ports: &Ports) -> Outcome<Option<InstanceId>> {
    let file = ports.files.read(&path::<R>()).await?;
    Ok(file.and_then(|file| serde_json::from_slice::<Envelope>(&file.bytes).ok()).map(|envelope| envelope.instance_id))
}

pub async fn forget<R: Record>(ports: &Ports) -> Outcome<()> {
    ports.files.remove(&path::<R>()).await
}

pub async fn save<R: Record>(ports: &Ports, instance: &InstanceId, record: &R) -> Result<(), Finding> {
    let record = serde_json::to_value(record).map_err(unreadable::<R>)?;
    let envelope = Envelope { format: FORMAT, instance_id: instance.clone(), record };
    let bytes = serde_json::to_vec_pretty(&envelope).map_err(unreadable::<R>)?;
    Ok(ports.files.write(&path::<R>(), &Content::private(bytes)).await?)
}

/// Reads each release's fixtures of a record, and fails if writing one back would lose or change anything in it.
#[cfg(test)]
pub(crate) fn assert_fixtures_open_whole<R: Record>() {
    use std::fs;
    let folders =
        |path: std::path::PathBuf| fs::read_dir(path).into_iter().flatten().map(|entry| entry.unwrap().path());
    let releases = folders(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/stored").into());
    let nodes = releases.flat_map(|release| folders(release.join("state")));
    let fixtures: Vec<_> = nodes.map(|node| node.join(R::FILE)).filter(|path| path.exists()).collect();
    assert!(!fixtures.is_empty(), "there is no fixture of {}", R::FILE);
    for fixture in fixtures {
        let envelope: Envelope = serde_json::from_slice(&fs::read(&fixture).unwrap()).unwrap();
        assert_eq!(envelope.format, FORMAT, "{fixture:?}");
        let record: R = serde_json::from_value(envelope.record.clone()).unwrap();
        let written_back = serde_json::to_value(record).unwrap();
        // Fields may have been added since, so the fixture only has to be a part of what is written.
        let mut with_fixture = written_back.clone();
        crate::render::merge(&mut with_fixture, envelope.record);
        assert_eq!(written_back, with_fixture, "{fixture:?}");
    }
}
