//! Running other programs, and waiting for things.

use anyhow::{Context, Result, bail, ensure};
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

/// A command from a program and words that hold no spaces.
pub fn command(program: impl AsRef<std::ffi::OsStr>, words: &str) -> Command {
    let mut command = Command::new(program);
    command.args(words.split_whitespace());
    command
}

pub trait Run {
    /// Returns standard output, or an error with standard error in it.
    fn text(&mut self) -> Result<String>;
    fn text_from(&mut self, input: &str) -> Result<String>;
    /// Lets the program write to our terminal.
    fn show(&mut self) -> Result<()>;
    fn daemon(&mut self, log: &Path) -> Result<Daemon>;
}

impl Run for Command {
    fn text(&mut self) -> Result<String> {
        self.text_from("")
    }

    fn text_from(&mut self, input: &str) -> Result<String> {
        let child = self
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn();
        let mut child = child.with_context(|| format!("cannot start {:?}", self.get_program()))?;
        child.stdin.take().context("no pipe")?.write_all(input.as_bytes())?;
        let output = child.wait_with_output()?;
        // Some programs, such as Packer, explain a failure on standard output.
        let errors = if output.stderr.is_empty() {
            &output.stdout
        } else {
            &output.stderr
        };
        let errors = String::from_utf8_lossy(errors);
        let errors: Vec<&str> = errors.lines().collect();
        ensure!(
            output.status.success(),
            "{self:?} failed:\n{}",
            errors[errors.len().saturating_sub(30)..].join("\n")
        );
        Ok(String::from_utf8_lossy(&output.stdout).trim().into())
    }

    fn show(&mut self) -> Result<()> {
        let status = self
            .status()
            .with_context(|| format!("cannot start {:?}", self.get_program()))?;
        ensure!(status.success(), "{:?} ended with {status}", self.get_program());
        Ok(())
    }

    fn daemon(&mut self, log: &Path) -> Result<Daemon> {
        let log = File::create(log)?;
        let child = self.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn();
        Ok(Daemon(
            child.with_context(|| format!("cannot start {:?}", self.get_program()))?,
        ))
    }
}

/// A program that is killed when this is dropped.
pub struct Daemon(pub Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

/// Repeats `attempt` until it succeeds. The limits are there to end a hang, and are far above the usual time.
pub fn eventually<T>(seconds: u64, what: &str, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(error) if started.elapsed().as_secs() > seconds => {
                bail!("gave up on {what} after {seconds}s: {error:#}")
            }
            // Each attempt takes time from whatever it waits for.
            Err(_) => {
                std::thread::sleep((started.elapsed() / 10).clamp(Duration::from_secs(1), Duration::from_secs(3)))
            }
        }
    }
}

pub fn is_installed(program: &str) -> bool {
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default());
    std::env::split_paths(&path).any(|directory| directory.join(program).is_file())
}

/// The same command through sudo, unless we are root already.
pub fn as_root(program: &str, words: &str) -> Command {
    match nix::unistd::geteuid().is_root() {
        true => command(program, words),
        false => command(
            "sudo",
            &format!("--preserve-env=http_proxy,https_proxy,no_proxy {program} {words}"),
        ),
    }
}

pub fn progress(message: impl std::fmt::Display) {
    anstream::println!("{style}==>{style:#} {message}", style = agent_core::report::view::GOOD);
}
