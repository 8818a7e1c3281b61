//! Running many cases, on every core.

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

/// More would only bury the first.
pub const MOST_FAILURES: usize = 3;

pub struct Swept<T> {
    count: usize,
    failed: Vec<T>,
}

/// A case fails by panicking.
pub fn sweep<T: Copy + Send>(cases: impl Iterator<Item = T> + Send, run: impl Fn(T) + Sync) -> Swept<T> {
    let state = Mutex::new((
        cases,
        Swept {
            count: 0,
            failed: Vec::new(),
        },
    ));
    let next = || {
        let (cases, swept) = &mut *state.lock().unwrap();
        let case = cases.next().filter(|_| swept.failed.len() < MOST_FAILURES);
        case.inspect(|_| swept.count += 1)
    };
    let work = || {
        let failed = std::iter::from_fn(next).filter(|case| catch_unwind(AssertUnwindSafe(|| run(*case))).is_err());
        failed.for_each(|case| state.lock().unwrap().1.failed.push(case));
    };
    std::thread::scope(|scope| {
        (0..std::thread::available_parallelism().map_or(1, usize::from)).for_each(|_| _ = scope.spawn(work));
    });
    state.into_inner().unwrap().1
}

impl<T: Debug> Swept<T> {
    /// Returns whether all passed.
    pub fn report(&self, what: &str) -> bool {
        match &self.failed[..] {
            [] => println!("{} {what}: no rule was broken", self.count),
            failed => println!("{} {what}: these failed: {failed:?}", self.count),
        }
        self.failed.is_empty()
    }
}
