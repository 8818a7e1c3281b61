//! `soak FIRST [END]`: lives the seeds from FIRST up to END. The first that breaks a rule prints its trace.

use std::process::ExitCode;

fn main() -> ExitCode {
    let numbers: Result<Vec<u64>, _> = std::env::args().skip(1).map(|word| word.parse()).collect();
    let seeds = match numbers.as_deref() {
        Ok(&[only]) => only..only.saturating_add(1),
        Ok(&[first, end]) => first..end,
        _ => {
            eprintln!("usage: soak FIRST [END]");
            return ExitCode::from(2);
        }
    };
    let (started, mut boots, mut calls, mut faults) = (std::time::Instant::now(), 0, 0, 0);
    for seed in seeds.clone() {
        let life = agent_sim::chaos::live(seed);
        (boots, calls, faults) = (boots + u64::from(life.boots), calls + life.calls, faults + life.faults);
    }
    println!(
        "seeds {seeds:?} broke no rule: {boots} boots, {calls} calls, {faults} of them faulty, in {:.0?}",
        started.elapsed()
    );
    ExitCode::SUCCESS
}
