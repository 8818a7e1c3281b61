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
}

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
    Finding::new(Code::StateUnreadable, format!("{} cannot be used", path::<R>())).with("error", why)
}

pub async fn load<R: Record>(ports: &Ports, instance: &InstanceId) -> Result<Option<R>, Finding> {
    let Some(file) = ports.files.read(&path::<R>()).await? else { return Ok(None) };
    let envelope: Envelope = serde_json::from_slice(&file.bytes).map_err(unreadable::<R>)?;
    if envelope.instance_id != *instance {
        return Ok(None);
    }
    if envelope.format != FORMAT {
        return Err(unreadable::<R>(format!("it has format {}, and this agent reads {FORMAT}", envelope.format)));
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
