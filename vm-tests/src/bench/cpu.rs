//! Who has used a guest's CPU.

use super::figures::{Seconds, row};
use crate::lab::guest::Guest;
use anyhow::{Context, Result};

/// Control groups, each with its children. containerd's is made anew when it restarts, so it counts among the rest.
const GROUPS: [(&str, &str); 4] = [
    ("kubelet", "system.slice/kubelet.service"),
    ("systemd", "init.scope"),
    ("D-Bus", "system.slice/dbus.service"),
    ("agent", "system.slice/bootstrap-agent.service"),
];

/// Seconds since boot: of each group, of everything else, and idle.
pub struct Reading(Vec<f64>);

impl Reading {
    pub fn take(guest: &Guest) -> Result<Self> {
        let groups = GROUPS.map(|(_, group)| group).join(" ");
        // Builtins only, since starting a program would show in the figures.
        let text = guest.sh(&format!(
            "for group in {groups}; do read -r _ used < /sys/fs/cgroup/$group/cpu.stat || used=0; echo $used; done 2> /dev/null
             read -r up idle < /proc/uptime; cpus=(/sys/devices/system/cpu/cpu[0-9]*); echo ${{#cpus[@]}} $up $idle"
        ))?;
        let numbers: Vec<f64> = text
            .split_whitespace()
            .map(str::parse)
            .collect::<Result<_, _>>()
            .context(text.clone())?;
        let (micros, [cpus, up, idle]) = numbers.split_last_chunk().context(text)?;
        let mut seconds: Vec<f64> = micros.iter().map(|used| used / 1e6).collect();
        seconds.extend([cpus * up - idle - seconds.iter().sum::<f64>(), *idle]);
        Ok(Self(seconds))
    }
}

#[derive(Default)]
pub struct Shares([Seconds; GROUPS.len() + 2]);

impl Shares {
    pub fn add(&mut self, before: &Reading, after: &Reading) {
        let used = before.0.iter().zip(&after.0).map(|(before, after)| after - before);
        self.0
            .iter_mut()
            .zip(used)
            .for_each(|(share, seconds)| share.add(seconds));
    }

    pub fn print(&self) {
        let names = GROUPS.iter().map(|(name, _)| *name).chain(["the rest", "idle"]);
        let shares: Vec<_> = names
            .zip(&self.0)
            .map(|(name, share)| format!("{name} {:.1}", share.median()))
            .collect();
        row("  CPU seconds", &shares.join(", "));
    }
}
