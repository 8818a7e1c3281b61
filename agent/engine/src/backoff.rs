//! How long a phase that is not ready sleeps.

use crate::phase::Pace;
use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use std::time::Duration;
use tokio::time::Instant;

const EAGER_FOR: Duration = Duration::from_secs(300);
const PATIENT: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum RetrySpeed {
    Eager,
    /// Throttled, refused, or trying for minutes.
    Patient,
}

pub(super) struct Backoff {
    pace: Pace,
    random: fastrand::Rng,
    run: Option<(RetrySpeed, ExponentialBackoff)>,
    since: Option<Instant>,
}

impl Backoff {
    pub fn new(pace: Pace, seed: u64) -> Self {
        Self {
            pace,
            random: fastrand::Rng::with_seed(seed),
            run: None,
            since: None,
        }
    }

    pub fn next(&mut self, speed: RetrySpeed) -> Duration {
        let speed = if self.since.get_or_insert_with(Instant::now).elapsed() > EAGER_FOR {
            RetrySpeed::Patient
        } else {
            speed
        };
        let (first, longest) = match speed {
            RetrySpeed::Eager => (self.pace.first, self.pace.eager),
            RetrySpeed::Patient => (self.pace.eager, PATIENT),
        };
        let delays = ExponentialBuilder::new()
            .with_min_delay(first)
            .with_max_delay(longest)
            .without_max_times();
        let fresh = || {
            (
                speed,
                delays.with_jitter().with_jitter_seed(self.random.u64(..)).build(),
            )
        };
        // Once throttled, stay patient until something works.
        self.run
            .take_if(|(current, _)| *current == RetrySpeed::Eager && speed == RetrySpeed::Patient);
        self.run.get_or_insert_with(fresh).1.next().unwrap_or(longest)
    }

    pub fn reset(&mut self) {
        (self.run, self.since) = (None, None);
    }

    /// Spreads a fleet's periodic looks by a quarter either way.
    pub fn spread(&mut self, period: Duration) -> Duration {
        period.mul_f64(0.75 + self.random.f64() / 2.0)
    }
}
