//! What a converged agent costs. It holds a slot as well as being a worker, so that most phases run.

use super::figures::{row, verdict};
use crate::harness::process::{Run, command};
use crate::lab::Lab;
use crate::lab::guest::{Guest, Launch};
use agent_ports::paths;
use agent_sim::example;
use anyhow::{Context, Result, ensure};
use std::time::{Duration, Instant};

const PASSES_BETWEEN_READINGS: f64 = 2_500.0;
const READINGS: u8 = 10;
const QUIET: Duration = Duration::from_secs(180);
const PROCESS: &str = "/proc/$(systemctl show --value -p MainPID bootstrap-agent)";

fn number(guest: &Guest, script: &str) -> Result<f64> {
    let text = guest.sh(script)?;
    text.parse().context(text)
}

fn status_field(guest: &Guest, field: &str) -> Result<f64> {
    number(guest, &format!("awk '/^{field}:/ {{ print $2 }}' {PROCESS}/status"))
}

pub fn megabytes(guest: &Guest, field: &str) -> Result<f64> {
    let crashes = guest.sh("systemctl show --value -p NRestarts bootstrap-agent")?;
    ensure!(crashes == "0", "the agent has crashed, which resets its memory");
    Ok(status_field(guest, field)? * 1024.0 / 1e6)
}

/// Of all its threads and children.
fn cpu_seconds(guest: &Guest) -> Result<f64> {
    let file = "/sys/fs/cgroup/system.slice/bootstrap-agent.service/cpu.stat";
    Ok(number(guest, &format!("awk '/^usage_usec/ {{ print $2 }}' {file}"))? / 1e6)
}

/// The end of a pause makes every phase look again.
fn hurry(guest: &Guest, count: f64) -> Result<()> {
    let passes = || {
        guest
            .status()
            .map(|status| status.phases.iter().map(|phase| phase.passes as f64).sum::<f64>())
    };
    let first = passes()?;
    while passes()? - first < count {
        guest.ask_agent("POST /v1/pause")?;
        guest.ask_agent("POST /v1/resume")?;
        std::thread::sleep(Duration::from_millis(300));
    }
    Ok(())
}

/// How many times slower the guest runs the agent's own code than the host does.
fn slowdown(lab: &Lab, guest: &Guest) -> Result<f64> {
    let groups: String = (0..1000)
        .map(|number| format!("[groups.g{number}]\nrole = \"worker\"\n"))
        .collect();
    let file = lab.place.path("large.toml");
    std::fs::write(&file, format!("{}{groups}", example::CONFIG))?;
    guest.upload(&file, "/run/large.toml")?;
    let timed = |agent: &str, file: &str| {
        format!(
            "TIMEFORMAT=%U; {agent} check {file} > /dev/null; {{ time for _ in 1 2 3; do {agent} check {file} > /dev/null; done; }} 2>&1"
        )
    };
    let script = timed(&lab.place.cache.agent().to_string_lossy(), &file.to_string_lossy());
    let native: f64 = command("bash", "-ec").arg(script).text()?.parse()?;
    Ok(number(guest, &timed("agent", "/run/large.toml"))? / native)
}

pub fn measure(lab: &Lab) -> Result<()> {
    let size = lab.place.cache.agent().metadata()?.len() as f64 / 1e6;
    row(
        "Stripped binary",
        &format!("{size:.1} MB; {}", verdict(size, 22.0, " MB")),
    );

    let guest = Guest::launch(lab, Launch::from_image("control-plane", 'a').without_cloud_init())?;
    guest.converges()?;
    guest.sh(&format!(
        "until grep '\"converged\": true' {}/config.json; do sleep 1; done",
        paths::STATE
    ))?;
    let (before, started) = (cpu_seconds(&guest)?, Instant::now());
    std::thread::sleep(QUIET);
    let share = 100.0 * (cpu_seconds(&guest)? - before) / started.elapsed().as_secs_f64();
    row(
        "CPU at rest, emulated",
        &format!("{share:.2}% of a core; {}", verdict(share, 0.1, "%")),
    );
    let slowdown = slowdown(lab, &guest)?;
    row(
        "The same without emulation",
        &format!(
            "about {:.3}%, as `agent check` is {slowdown:.0} times faster",
            share / slowdown
        ),
    );

    // A leak climbs at every reading. A new thread's stack is a step, so the threads are counted too.
    for reading in 0..=READINGS {
        if reading > 0 {
            hurry(&guest, PASSES_BETWEEN_READINGS)?;
        }
        row(
            &format!(
                "Heap and stacks after {} passes",
                f64::from(reading) * PASSES_BETWEEN_READINGS
            ),
            &format!(
                "{:.3} MB, {} threads",
                megabytes(&guest, "RssAnon")?,
                status_field(&guest, "Threads")?
            ),
        );
    }
    let peak = megabytes(&guest, "VmHWM")?;
    row(
        "Peak resident memory",
        &format!("{peak:.1} MB; {}", verdict(peak, 25.0, " MB")),
    );
    Ok(())
}
