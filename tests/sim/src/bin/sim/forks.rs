//! Trying a death at every call of one run. The process forks at each: the child takes the death and plays on to the
//! end, while the parent goes on to the next call. So nothing before a call is simulated twice.

use crate::sweep::MOST_FAILURES;
use agent_sim::crash_points::{Chooser, Death, Moment};
use nix::sys::wait::{WaitStatus, wait};
use nix::unistd::{ForkResult, Pid, fork};
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once};

#[derive(Default)]
struct Forks {
    is_a_child: bool,
    calls: usize,
    deaths: usize,
    /// What each child is trying.
    running: BTreeMap<Pid, String>,
    failed: Vec<String>,
}

impl Forks {
    fn wait_until_fewer_run_than(&mut self, limit: usize) {
        while self.running.len() >= limit {
            let status = wait().unwrap();
            let case = self.running.remove(&status.pid().unwrap()).unwrap();
            if !matches!(status, WaitStatus::Exited(_, 0)) {
                self.failed.push(case);
            }
        }
    }

    /// `Some` in a child, and `None` in the parent.
    fn branch(&mut self, Moment { call, is_like_the_last }: &Moment) -> Option<Death> {
        let deaths = if *is_like_the_last {
            &[]
        } else {
            Death::possible_at(call)
        };
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        for death in deaths {
            if self.failed.len() >= MOST_FAILURES {
                break;
            }
            self.wait_until_fewer_run_than(cores);
            #[expect(unsafe_code, reason = "only a fork can copy a running simulation")]
            // SAFETY: the process has one thread, so the child inherits no lock that another holds.
            match unsafe { fork() }.unwrap() {
                ForkResult::Child => {
                    self.is_a_child = true;
                    return Some(*death);
                }
                ForkResult::Parent { child } => {
                    let case = format!("{death:?} call {}, {} {}", self.calls, call.action, call.target);
                    self.running.insert(child, case);
                    self.deaths += 1;
                }
            }
        }
        self.calls += 1;
        None
    }
}

static NOTING_PANICS: Once = Once::new();
static HAS_PANICKED: AtomicBool = AtomicBool::new(false);

/// tokio would swallow the panic of an agent, or of the referee's loop.
fn note_panics() {
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        HAS_PANICKED.store(true, Ordering::Relaxed);
        print(panic);
    }));
}

/// `play` fails by panicking. Returns whether it survived every death.
pub fn die_at_every_call(what: &str, play: impl FnOnce(Chooser)) -> bool {
    let forks = Arc::new(Mutex::new(Forks::default()));
    let shared = forks.clone();
    let chooser = Box::new(move |moment: &Moment| shared.lock().unwrap().branch(moment));
    NOTING_PANICS.call_once(note_panics);
    let has_passed = catch_unwind(AssertUnwindSafe(|| play(chooser))).is_ok() && !HAS_PANICKED.load(Ordering::Relaxed);
    let mut forks = forks.lock().unwrap();
    if forks.is_a_child {
        std::process::exit(i32::from(!has_passed));
    }
    forks.wait_until_fewer_run_than(1);
    if !has_passed || forks.deaths == 0 {
        forks.failed.push("the run with no death".into());
    }
    let Forks {
        calls, deaths, failed, ..
    } = &*forks;
    if failed.is_empty() {
        println!("{deaths} crashes at the {calls} calls of {what}: no rule was broken");
    } else {
        println!("{deaths} crashes of {what}: these failed: {failed:#?}");
    }
    failed.is_empty()
}
