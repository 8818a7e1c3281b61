//! Links that stand in for one of the image's own programs.

use agent_ports::{Entry, PortResult, Ports};

pub fn set_aside(path: &str) -> String {
    format!("{path}.before-bootstrap-agent")
}

/// Removes a link, and puts back the file that it replaced.
pub async fn unlink(ports: &Ports, path: &str) -> PortResult<()> {
    match ports.downloads.entry(&set_aside(path)).await? {
        Entry::Absent => ports.files.remove(path).await,
        _ => ports.downloads.rename(&set_aside(path), path).await,
    }
}
