//! Ctrl-C ends the trial's step that is running, and never the deletion that follows.

use crate::harness::process::eventually;
use anyhow::{Result, ensure};
use std::sync::atomic::{AtomicBool, Ordering};
use tokio::signal::unix::{SignalKind, signal};

static WAS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// From here on, the signals only make [`check`] fail. The terminal sends Ctrl-C to the running program too.
pub fn catch() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (mut interrupts, mut terminations) =
        runtime.block_on(async { anyhow::Ok((signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?)) })?;
    std::thread::spawn(move || {
        runtime.block_on(async {
            tokio::select! {
                _ = interrupts.recv() => {}
                _ = terminations.recv() => {}
            }
        });
        WAS_INTERRUPTED.store(true, Ordering::Relaxed);
    });
    Ok(())
}

pub fn check() -> Result<()> {
    ensure!(!WAS_INTERRUPTED.load(Ordering::Relaxed), "the trial was interrupted");
    Ok(())
}

/// Repeats `attempt` until it succeeds, the time is up, or the trial is interrupted.
pub fn retry<T>(seconds: u64, what: &str, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    eventually(seconds, what, || match check() {
        Ok(()) => attempt().map(Ok),
        Err(interruption) => Ok(Err(interruption)),
    })?
}
