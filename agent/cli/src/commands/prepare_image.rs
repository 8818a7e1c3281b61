//! `agent prepare-image`.

use crate::output::{self, Exit};
use crate::{Options, wiring};
use agent_core::admin::image;
use agent_frontends::native::usual_sandbox_image;
use agent_ports::paths::{CONTAINERD_SOCKET, PROGRAM_ANSWERS};
use anyhow::Context;

#[derive(clap::Args)]
pub struct Arguments {
    /// Also write containerd's usual config, so that a node which needs no other does not restart it
    #[arg(long)]
    configure_containerd: bool,
    /// A container image to pull into it. May be repeated [default: the usual pause image]
    #[arg(long, value_name = "IMAGE")]
    pull: Vec<String>,
    /// Pull nothing, as when containerd is not running
    #[arg(long, conflicts_with = "pull")]
    no_pull: bool,
}

pub async fn run(options: &Options, arguments: Arguments) -> anyhow::Result<Exit> {
    wiring::require_root("prepare-image")?;
    let (ports, _) = wiring::ports()?;
    let programs = agent_host::answers::prepare_image().await;
    let programs = programs.with_context(|| format!("cannot make {PROGRAM_ANSWERS}"))?;
    let mut done = vec![format!(
        "saved the versions of {} programs in {PROGRAM_ANSWERS}",
        programs.len()
    )];
    if arguments.configure_containerd {
        done.extend(image::configure_containerd(&ports).await?);
    }
    let mut pull = arguments.pull;
    if pull.is_empty() && !arguments.no_pull {
        pull.push(usual_sandbox_image());
    }
    for image in pull {
        let pulled = ports.network.pull_image(CONTAINERD_SOCKET, &image, None).await;
        pulled.with_context(|| format!("cannot pull {image}; start containerd, or give --no-pull"))?;
        done.push(format!("pulled {image}"));
    }
    output::done(options, &done)
}
