//! The benchmark of the limits on input.

use agent_sim::inputs::{self, OVERSIZED, Reader};
use std::process::Command;
use std::time::{Duration, Instant};

const USUAL_GROUPS: usize = 20;
/// What each tenfold step may cost. The second outgrows the CPU's caches, and a quadratic cost would read near 100.
const BOUNDS: [f64; 2] = [13.0, 20.0];

/// This program again, with 256 MB for its data.
pub fn under_the_cap() -> bool {
    let mut capped = Command::new("sh");
    capped
        .args(["-c", "ulimit -d 250000 && exec \"$0\" limits --capped"])
        .arg(std::env::current_exe().unwrap());
    capped.status().unwrap().success()
}

fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let started = Instant::now();
    (work(), started.elapsed())
}

pub fn measure() -> bool {
    let mut passed = true;
    for (name, reader, make, limit) in OVERSIZED {
        let bytes = make();
        let (refusal, time) = timed(|| reader.refusal(&bytes).unwrap_or("ACCEPTED".into()));
        println!("{name:<24} {:>7.1} ms  {refusal}", 1000.0 * time.as_secs_f64());
        passed &= time < Duration::from_secs(1) && refusal.contains(limit);
    }
    let sizes = [1, 10, 100].map(|times| times * USUAL_GROUPS);
    let configs = sizes.map(inputs::with_groups);
    let mut best = [Duration::MAX; 3];
    for _ in 0..30 {
        for (config, best) in configs.iter().zip(&mut best) {
            let (refusal, time) = timed(|| Reader::Config.refusal(config.as_bytes()));
            (passed, *best) = (passed && refusal.is_none(), time.min(*best));
        }
    }
    for (step, bound) in BOUNDS.into_iter().enumerate() {
        let ratio = best[step + 1].div_duration_f64(best[step]);
        println!(
            "{} groups cost {ratio:.1} times what {} do ({:.1?})",
            sizes[step + 1],
            sizes[step],
            best[step + 1]
        );
        passed &= ratio < bound;
    }
    passed
}
