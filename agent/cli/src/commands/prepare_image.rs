//! `agent prepare-image`.

use crate::output::{self, Exit};
use crate::{Options, wiring};
use agent_core::admin::image;
use agent_frontends::native::usual_sandbox_image;
use agent_ports::paths::PROGRAM_ANSWERS;
use anyhow::Context;

#[derive(clap::Args)]
pub struct Arguments {
    /// Also write containerd's usual config, and leave its start to the agent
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
    let mut images = arguments.pull;
    if images.is_empty() && !arguments.no_pull {
        images.push(usual_sandbox_image());
    }
    let mut done = image::prepare_containerd(&ports, arguments.configure_containerd, &images).await?;
    // Last, so that nothing is written if `--configure-containerd` refuses a disk that has been a node.
    let programs = agent_host::answers::prepare_image().await;
    let programs = programs.with_context(|| format!("cannot make {PROGRAM_ANSWERS}"))?;
    done.push(format!(
        "saved the versions of {} programs in {PROGRAM_ANSWERS}",
        programs.len()
    ));
    output::done(options, &done)
}
