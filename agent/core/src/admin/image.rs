//! `agent prepare-image`'s work on containerd.

use super::{Done, Refusal};
use agent_clients::programs::version_of;
use agent_frontends::native::usual_sandbox_image;
use agent_model::render::containerd::{UNIT, usual_service};
use agent_phases::shared::links::set_aside;
use agent_ports::{Ports, Verb, paths};
use std::time::Duration;
use tokio::time::{Instant, sleep};

const TIME_TO_START: Duration = Duration::from_secs(30);

/// With `configures`, containerd gets its usual config first, by which it pins the pause image. It is then left disabled:
/// a node would not restart it, so it must not start before the node's own files and scripts are done.
pub async fn prepare_containerd(ports: &Ports, configures: bool, images: &[String]) -> Done {
    let mut done = Vec::new();
    if configures {
        done = write_usual_config(ports).await?;
        ports.systemd.disable(UNIT).await?;
        ports.systemd.reload().await?;
        ports.systemd.run(Verb::Restart, UNIT).await?;
        await_containerd(ports).await?;
    }
    for image in images {
        let pulled = ports.network.pull_image(paths::CONTAINERD_SOCKET, image, None).await;
        pulled.map_err(|fault| format!("{fault}; start containerd, or give --no-pull"))?;
        done.push(format!("pulled {image}"));
    }
    if configures {
        ports.systemd.run(Verb::Stop, UNIT).await?;
        done.push(format!("stopped and disabled {UNIT}, which the agent will start"));
    }
    Ok(done)
}

async fn await_containerd(ports: &Ports) -> Result<(), Refusal> {
    let started = Instant::now();
    while let Err(fault) = ports.network.runtime_status(paths::CONTAINERD_SOCKET).await {
        if started.elapsed() > TIME_TO_START {
            return Err(fault.into());
        }
        sleep(Duration::from_millis(200)).await;
    }
    Ok(())
}

/// No state is kept, since an image must have none. To a node these are then the image's own files.
async fn write_usual_config(ports: &Ports) -> Done {
    if !ports.files.walk(paths::STATE).await?.is_empty() {
        return Err(String::from("this disk has been a node, whose containerd has its group's config").into());
    }
    let service = usual_service(version_of(ports, "containerd").await?, &usual_sandbox_image())?;
    let mut done = Vec::new();
    for file in service.files {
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
