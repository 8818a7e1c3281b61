//! What the lab does once it is in namespaces of its own.

use crate::harness::setup::{self, Cache, Extra};
use crate::{demo, scenarios};
use anyhow::{Result, ensure};

#[derive(clap::Subcommand)]
pub enum Task {
    Image {
        deb: std::path::PathBuf,
        mirror: String,
        extras: Vec<Extra>,
    },
    Demo {
        #[arg(long)]
        keep: bool,
    },
    Suite {
        name: String,
        only: Vec<String>,
    },
    Bench {
        part: crate::bench::Part,
        rounds: u8,
        cpus: u8,
    },
}

pub fn inside(cache: &Cache, task: &Task) -> Result<()> {
    // The tasks add addresses and mounts, which must never happen on the host itself.
    ensure!(
        std::process::id() == 1,
        "this is started by the lab itself; use `cargo lab demo` or `cargo lab test`"
    );
    // The first process of a namespace ignores the signals that it has no handler for.
    let directory = match task {
        Task::Image { .. } => None,
        Task::Demo { .. } => Some(cache.run_directory("demo")),
        Task::Suite { name, .. } => Some(cache.run_directory(name)),
        Task::Bench { part, .. } => Some(cache.run_directory(&part.run_name())),
    };
    std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        if runtime
            .and_then(|runtime| runtime.block_on(tokio::signal::ctrl_c()))
            .is_ok()
        {
            directory
                .as_deref()
                .into_iter()
                .for_each(crate::harness::place::remove_disks);
            std::process::exit(130);
        }
    });
    match task {
        Task::Image { deb, mirror, extras } => setup::image::build_all(cache, deb, mirror, extras),
        Task::Demo { keep } => demo::play(cache, *keep),
        Task::Suite { name, only } => scenarios::play(cache, name, only),
        Task::Bench { part, rounds, cpus } => part.measure(cache, *rounds, *cpus),
    }
}
