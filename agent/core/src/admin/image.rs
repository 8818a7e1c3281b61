//! Giving an image containerd's usual config, so that a boot that needs no other neither reloads systemd nor restarts it.

use super::Done;
use agent_clients::programs::version_of;
use agent_frontends::native::usual_sandbox_image;
use agent_model::render::containerd::usual_service;
use agent_phases::shared::links::set_aside;
use agent_ports::{Ports, paths};

/// No state is kept, since an image must have none. To a node these are then the image's own files.
pub async fn configure_containerd(ports: &Ports) -> Done {
    if !ports.files.walk(paths::STATE).await?.is_empty() {
        return Err(String::from("this disk has been a node, whose containerd has its group's config").into());
    }
    let service = usual_service(version_of(ports, "containerd").await?, usual_sandbox_image())?;
    let mut done = Vec::new();
    for file in service.into_iter().flat_map(|service| service.files) {
        let copy = set_aside(&file.path);
        if let Some(own) = ports.files.read(&file.path).await?
            && own != file.content
            && ports.files.read(&copy).await?.is_none()
        {
            ports.files.write(&copy, &own).await?;
            done.push(format!("copied {} to {copy}", file.path));
        }
        ports.files.write(&file.path, &file.content).await?;
        done.push(format!("wrote {}", file.path));
    }
    Ok(done)
}
