//! A worker on another distribution, and one with another runtime.

use super::Suite;
use super::member::{ready_node, run_pod};
use crate::harness::setup::Debian;
use crate::lab::Lab;
use crate::lab::guest::{Guest, Launch};
use anyhow::{Result, ensure};

pub const DEBIAN_12: Suite = Suite {
    name: "debian-12",
    by_default: false,
    boot: |lab| {
        Guest::launch(
            lab,
            Launch {
                debian: Debian::Bookworm,
                ..Launch::by_cloud_config("nodes")
            },
        )
    },
    scenarios: &[("debian-12-joins", |lab, guest| {
        works(lab, guest, "osImage", "Debian GNU/Linux 12")
    })],
};

pub const CONTAINERD_2: Suite = Suite {
    name: "containerd-2",
    by_default: false,
    boot: |lab| {
        let programs = ["containerd", "containerd-shim-runc-v2", "ctr"].map(|name| format!("/usr/bin/{name}"));
        let files = programs.map(|path| (path.clone(), lab.place.cache.containerd_2().join(&path[1..])));
        Guest::launch(
            lab,
            Launch {
                image: Some(lab.image_with(&files)?),
                ..Launch::by_cloud_config("nodes")
            },
        )
    },
    scenarios: &[("containerd-2-joins", |lab, guest| {
        works(lab, guest, "containerRuntimeVersion", "containerd://2.")
    })],
};

fn works(lab: &Lab, guest: &Guest, fact: &str, start: &str) -> Result<()> {
    guest.converges()?;
    let facts = &ready_node(lab, guest)?["status"]["nodeInfo"];
    ensure!(
        facts[fact].as_str().is_some_and(|it| it.starts_with(start)),
        "this is another platform: {facts}"
    );
    println!("       {} with {}", facts["osImage"], facts["containerRuntimeVersion"]);
    run_pod(lab, guest).map(drop)
}
