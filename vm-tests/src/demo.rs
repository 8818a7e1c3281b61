//! `cargo lab demo`, and the ways into a demo that was kept.

use crate::guest::{self, Guest, Launch};
use crate::isolate;
use crate::lab::Lab;
use crate::process::{Run, as_root, progress};
use crate::scenarios::member;
use crate::setup::{self, Cache};
use agent_core::view::{self, Progress};
use anstream::{print, println};
use anyhow::{Context, Result, ensure};
use std::io::IsTerminal;
use std::process::Command;
use std::time::{Duration, Instant};

const STORY: &str = "Member a of examples/cluster.toml boots on an image with no udev rule for EBS.\n\
    No /dev/disk/by-id link will ever name its volumes, which made protokube wait for ever (kops#4844).\n";
const FIRST_GUEST: &str = "172.20.0.10";

pub fn simulated() -> Result<()> {
    println!(
        "SIMULATED: the real engine on a simulated cloud and machine, in simulated time. Nothing here is changed.\n\n{STORY}"
    );
    agent_sim::simulate(1, async |world| {
        let (node, mut progress) = (world.member('a'), Progress::default());
        let show = |status: &_| {
            let news = progress.update(status);
            print!("{news}");
            if !news.is_empty() && std::io::stdout().is_terminal() {
                std::thread::sleep(Duration::from_millis(250));
            }
            status.ready
        };
        let status = node.until(Duration::from_secs(300), "readiness", show).await;
        println!("\n{}\nThat was simulated. `cargo lab demo` boots a real guest.", view::status(&status));
    });
    Ok(())
}

pub fn real(cache: &Cache, keep: bool) -> Result<()> {
    let _lock = cache.lock()?;
    setup::prepare(cache)?;
    let logs = || format!("the demo's logs are in {}", cache.run_directory("demo").display());
    isolate::command(cache, "demo").args(keep.then_some("--keep")).show().with_context(logs)
}

pub fn play(cache: &Cache, keep: bool) -> Result<()> {
    progress("Starting the local cloud, DNS and a Kubernetes control plane");
    let lab = Lab::start(cache, "demo")?;
    progress("Booting the guest; its kernel and cloud-init take a minute or two");
    println!("\n{STORY}");
    let (started, mut phases) = (Instant::now(), Progress::default());
    let guest = Guest::launch(&lab, Launch::by_cloud_config("control-plane"))?;
    guest.until("readiness", |status| {
        print!("{}", phases.update(status));
        status.ready
    })?;
    progress(format!(
        "Ready {} seconds after power-on. In the guest, `agent status` says:",
        started.elapsed().as_secs()
    ));
    println!("\n{}\n", guest.sh("agent status")?);
    progress("Checking it from outside the agent");
    member::verify(&lab, &guest, |fact| println!("    {fact}"))?;
    if keep {
        progress(
            "It stays up until Ctrl-C. In another terminal:\n    cargo lab shell\n    cargo lab kubectl get nodes,pods -o wide",
        );
        loop {
            std::thread::park();
        }
    }
    Ok(())
}

/// A command in the network namespace of the demo that is running.
fn beside_demo(cache: &Cache) -> Result<Command> {
    let ending = format!("\0--cache\0{}\0inside\0demo\0--keep\0", cache.root.display());
    let is_demo = |entry: &std::fs::DirEntry| {
        let arguments =
            std::fs::read_to_string(entry.path().join("cmdline")).unwrap_or_default().replace("--kvm\0", "");
        arguments.split_once('\0').is_some_and(|(_, rest)| rest == &ending[1..])
    };
    let demo = std::fs::read_dir("/proc")?
        .flatten()
        .find(is_demo)
        .context("no demo is running; start `cargo lab demo --keep`")?;
    Ok(as_root("nsenter", &format!("--net --target {}", demo.file_name().display())))
}

pub fn shell(cache: &Cache, words: &[String]) -> Result<()> {
    let mut command = beside_demo(cache)?;
    match words {
        [] => command.arg(cache.rootfs().join("usr/bin/busybox")).args(["telnet", FIRST_GUEST]).status().map(drop)?,
        _ => command.arg(&cache.lab_program).args(["in-guest", &words.join(" ")]).show()?,
    }
    Ok(())
}

pub fn in_guest(script: &str) -> Result<()> {
    // Outside the lab's namespace, the guest's address would be somebody else's.
    let interfaces = std::fs::read_to_string("/proc/self/net/dev")?;
    ensure!(interfaces.contains(&format!(" {}:", crate::lab::BRIDGE)), "this is started by `cargo lab shell`");
    let (code, output) = guest::run_script(FIRST_GUEST.parse()?, script)?;
    println!("{output}");
    ensure!(code == 0, "the command ended with {code}");
    Ok(())
}

pub fn kubectl(cache: &Cache, arguments: &[String]) -> Result<()> {
    let mut command = beside_demo(cache)?;
    let directory = cache.run_directory("demo");
    command.arg(cache.kubernetes("kubectl")).arg("--kubeconfig").arg(directory.join("super-admin.conf"));
    command.arg("--cache-dir").arg(directory.join("kubectl")).args(arguments).show()
}
