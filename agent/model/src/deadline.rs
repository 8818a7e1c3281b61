//! A time limit that has to outlast the process, and so is kept by the wall clock.

use std::time::{Duration, SystemTime};

/// A clock that is set back would stretch the limit by as much, so that ends it too, unless the step is small.
pub fn has_passed(began: SystemTime, ends: SystemTime, now: SystemTime) -> bool {
    let length = ends.duration_since(began).unwrap_or(Duration::ZERO);
    now >= ends || began.duration_since(now).is_ok_and(|step| step > length)
}

#[test]
fn only_a_large_step_back_ends_it() {
    let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
    assert_eq!(
        [0, 950, 1050, 1100].map(|now| has_passed(at(1000), at(1100), at(now))),
        [true, false, false, true]
    );
}
