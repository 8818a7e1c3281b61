//! `cargo sim`: the proofs that are too long for an unoptimised test.

#![allow(
    clippy::unwrap_used,
    clippy::panic,
    reason = "this is test code, and a panic fails the run"
)]

mod bugs;
mod forks;
mod limits;
mod planted;
mod sweep;

use agent_sim::chaos::{self, Tally};
use agent_sim::crashes::Boot;
use agent_sim::operations::{self, Operation, Victim};
use agent_sim::{fleet, fuzz, joins, secs};
use clap::{Parser, Subcommand};
use forks::die_at_every_call;
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::Instant;
use sweep::sweep;

/// With glibc's, a fifth of a run is spent allocating.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs the real engine in a simulated world. A failure prints its seed and a trace; TRACE_LINES sets how long that is.
#[derive(Parser)]
#[command(name = "cargo sim", bin_name = "cargo sim")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Live whole clusters through random faults, a seed for each
    Seeds {
        #[arg(default_value_t = 0)]
        first: u64,
        /// Go on until this many nodes have booted; 1 replays the first seed alone
        #[arg(long, default_value_t = 20_000)]
        boots: usize,
    },
    /// Kill the agent at every single call of each kind of boot
    Crashes,
    /// Kill the laptop's command, or a node's agent, at every call of a rollout, a replacement, a restore, its undo and a rotation of the CA
    Operations { only: Vec<String> },
    /// Time a rollout of a kubelet setting, in the simulation's time
    Rollout {
        #[arg(default_value_t = 200)]
        workers: usize,
    },
    /// Launch workers at once, each publishing a record, against AWS's rate limits
    Fleet {
        #[arg(default_value_t = 1000)]
        size: usize,
    },
    /// Compare 500 workers that join at once with 5,000
    Joins,
    /// Measure what a converged fleet asks of AWS
    AtRest {
        #[arg(default_value_t = 5000)]
        size: usize,
        #[arg(long, default_value_t = 20)]
        minutes: u64,
    },
    /// Plant bugs in a copy of the agent, one at a time, and show that each is caught
    Planted { only: Vec<String> },
    /// Feed mangled input to every parser
    Fuzz {
        #[arg(default_value_t = 100)]
        thousands: u64,
    },
    /// Time the refusal of oversized input under a memory cap, and the cost of a larger config
    Limits {
        #[arg(long, hide = true)]
        capped: bool,
    },
}

fn main() -> ExitCode {
    let started = Instant::now();
    let passed = match Cli::parse().command {
        Command::Seeds { first, boots } => seeds(first, boots),
        Command::Crashes => Boot::ALL.into_iter().all(crashes),
        Command::Operations { only } => {
            let is_chosen = |operation: &Operation| {
                only.is_empty() || only.iter().any(|name| format!("{operation:?}").starts_with(name))
            };
            let chosen = Vec::from_iter(Operation::ALL.into_iter().filter(is_chosen));
            assert!(!chosen.is_empty(), "the operations are {:?}", Operation::ALL);
            chosen.into_iter().all(crashes_during)
        }
        Command::Rollout { workers } => {
            let time = operations::time_of_a_rollout(workers);
            println!(
                "3 control planes and {workers} workers: {:.1} minutes",
                time.as_secs_f64() / 60.0
            );
            time < secs(if workers > 200 { 1800 } else { 900 })
        }
        Command::Fleet { size } => {
            let launch = fleet::launch(size);
            let ratio = launch.published.div_duration_f64(launch.floor);
            println!("{size} workers: {launch:.1?}; publishing took {ratio:.2} times the floor");
            launch.meets_its_targets()
        }
        Command::Joins => {
            compare_joins();
            true
        }
        Command::AtRest { size, minutes } => {
            let shares = fleet::at_rest(size, secs(60 * minutes));
            shares
                .iter()
                .for_each(|(allowance, share)| println!("{allowance}: {:.2}% of its allowance", 100.0 * share));
            shares.values().all(|share| *share < 0.05)
        }
        Command::Planted { only } => planted::run(&only),
        Command::Fuzz { thousands } => {
            sweep(0..thousands, |seed| _ = fuzz::run(seed, 1000)).report("thousands of inputs")
        }
        Command::Limits { capped: false } => limits::under_the_cap(),
        Command::Limits { capped: true } => return ExitCode::from(u8::from(!limits::measure())),
    };
    println!(
        "{} in {:.0?}",
        if passed { "passed" } else { "FAILED" },
        started.elapsed()
    );
    ExitCode::from(u8::from(!passed))
}

fn seeds(first: u64, boots: usize) -> bool {
    let tally = Mutex::new(Tally::default());
    let so_far = || tally.lock().unwrap().boots.values().sum::<usize>();
    let seeds = (first..).take(boots).take_while(|_| so_far() < boots);
    let swept = sweep(seeds, |seed| {
        let life = chaos::live(seed);
        tally.lock().unwrap().add(life);
        if seed % 1000 == 999 {
            println!("seed {seed}: {} boots so far", so_far());
        }
    });
    let total = so_far();
    let Tally {
        boots,
        calls,
        faults,
        strikes,
        ..
    } = tally.into_inner().unwrap();
    strikes
        .iter()
        .for_each(|(what, times)| println!("{times:>9} times {what}"));
    println!("{total} boots: {boots:?}\n{calls} calls, {faults} of them faulty");
    swept.report("seeds")
}

/// Ten times the workers may take ten times the time and the calls. As in any benchmark, a miss is only printed.
fn compare_joins() {
    let [few, many] = [500, 5000].map(|workers| {
        let joining = joins::join_at_once(workers);
        let (time, calls, throttled) = (joining.time, joining.calls_to_aws(), joining.throttled);
        println!("{workers} workers: {time:.0?}, and {calls} calls to AWS, of which {throttled} were throttled");
        for (kind, count) in joining.calls.iter().filter(|(_, count)| **count >= workers / 10) {
            println!("  {:5.1} for each worker: {kind}", *count as f64 / workers as f64);
        }
        joining
    });
    let time = many.time.div_duration_f64(few.time);
    let calls = many.calls_to_aws() as f64 / few.calls_to_aws() as f64;
    for (what, ratio) in [("Time", time), ("Calls to AWS", calls)] {
        let verdict = if ratio <= 10.0 { "met" } else { "MISSED" };
        println!("{what}: {ratio:.1} times; target 10: {verdict}");
    }
}

fn crashes(boot: Boot) -> bool {
    die_at_every_call(&format!("{boot:?}"), |chooser| boot.play(chooser))
}

fn crashes_during(operation: Operation) -> bool {
    Victim::ALL.into_iter().all(|victim| {
        let what = format!("{victim:?} during {operation:?}");
        die_at_every_call(&what, |chooser| operation.play(victim, chooser))
    })
}
