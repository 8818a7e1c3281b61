//! The little that the agent remembers, in `/var/lib/bootstrap-agent`.
//!
//! Every record names the instance that wrote it, so that an image made from a node carries nothing over.

use agent_model::finding::{Code, Finding};
use agent_ports::names::InstanceId;
use agent_ports::{Content, PortResult, Ports, paths};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

const FORMAT: u32 = 1;
pub const CONFIG_FILE: &str = "config.json";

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
    let Some(file) = ports.files.read(&path::<R>()).await? else {
        return Ok(None);
    };
    let envelope: Envelope = serde_json::from_slice(&file.bytes).map_err(unreadable::<R>)?;
    if envelope.instance_id != *instance {
        return Ok(None);
    }
    if envelope.format != FORMAT {
        let why = format!("it has format {}, and this agent reads {FORMAT}", envelope.format);
        return Err(unreadable::<R>(why).fixed_by("Install the newer agent that wrote it."));
    }
    serde_json::from_value(envelope.record)
        .map(Some)
        .map_err(unreadable::<R>)
}

/// The instance whose disk this is, if one has saved a config on it.
pub async fn owner(ports: &Ports) -> PortResult<Option<InstanceId>> {
    let file = ports.files.read(&format!("{}/{CONFIG_FILE}", paths::STATE)).await?;
    Ok(file
        .and_then(|file| serde_json::from_slice::<Envelope>(&file.bytes).ok())
        .map(|envelope| envelope.instance_id))
}

pub async fn forget<R: Record>(ports: &Ports) -> PortResult<()> {
    ports.files.remove(&path::<R>()).await
}

pub async fn save<R: Record>(ports: &Ports, instance: &InstanceId, record: &R) -> Result<(), Finding> {
    let record = serde_json::to_value(record).map_err(unreadable::<R>)?;
    let envelope = Envelope {
        format: FORMAT,
        instance_id: instance.clone(),
        record,
    };
    let bytes = serde_json::to_vec_pretty(&envelope).map_err(unreadable::<R>)?;
    Ok(ports.files.write(&path::<R>(), &Content::private(bytes)).await?)
}
