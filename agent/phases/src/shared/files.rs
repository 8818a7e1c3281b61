//! Keeping rendered files in place.

use agent_model::file::File;
use agent_model::finding::Finding;
use agent_ports::{PortResult, Ports};

/// Those of `files` that are missing or differ.
pub async fn stale(ports: &Ports, files: &[File]) -> PortResult<Vec<File>> {
    let mut stale = Vec::new();
    for file in files {
        if ports.files.read(&file.path).await?.as_ref() != Some(&file.content) {
            stale.push(file.clone());
        }
    }
    Ok(stale)
}

/// Writes a file. Before the first write to a path, saves what was there, or that nothing was.
pub async fn install(ports: &Ports, file: &File) -> Result<(), Finding> {
    agent_clients::originals::save(ports, &file.path).await?;
    Ok(ports.files.write(&file.path, &file.content).await?)
}
