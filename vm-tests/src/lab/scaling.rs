//! Playing Auto Scaling, for a command that has instances replaced.

use super::Lab;
use super::guest::Guest;
use crate::harness::process::Run;
use anyhow::{Context, Result, ensure};
use std::fs;
use std::process::Command;
use std::time::Duration;

/// Launches an instance of a group.
pub type Template<'a> = &'a dyn Fn(&str) -> Result<Guest>;

impl Lab<'_> {
    /// Runs a command to its end, and replaces each guest that it has had terminated. Gives all that it said, and shows
    /// `watch` every second what it has said so far.
    pub fn scaling_during(
        &self,
        mut command: Command,
        (guests, template): (&mut [Guest], Template),
        mut watch: impl FnMut(&str) -> Result<()>,
    ) -> Result<String> {
        let enrol = |guest: &Guest| self.cloud.lock().scale(&guest.id, "InService", None);
        guests.iter().for_each(enrol);
        let log = self.place.path("laptop.log");
        let mut running = command.daemon(&log)?;
        loop {
            std::thread::sleep(Duration::from_secs(1));
            let (end, said) = (running.0.try_wait()?, fs::read_to_string(&log)?);
            if let Some(status) = end {
                ensure!(status.success(), "{said}");
                said.lines().for_each(|line| println!("       {line}"));
                return Ok(said);
            }
            watch(&said)?;
            for guest in guests.iter_mut() {
                let instance = self
                    .cloud
                    .lock()
                    .instances
                    .get(&guest.id)
                    .cloned()
                    .context("no such instance")?;
                if instance.scaling.is_some_and(|scaling| scaling.target == "Terminated") {
                    guest.terminate(self)?;
                    *guest = template(&instance.group)?;
                    enrol(guest);
                }
            }
        }
    }
}
