//! How long a phase that is not ready sleeps.

use crate::phase::Pace;
use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use std::time::Duration;
use tokio::time::Instant;

const EAGER_FOR: Duration = Duration::from_secs(300);
const PATIENT: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Mood {
    Eager,
    /// Throttled, refused, or trying for minutes.
    Patient,
}

pub(super) struct Backoff {
    pace: Pace,
    random: fastrand::Rng,
    run: Option<(Mood, ExponentialBackoff)>,
    since: Option<Instant>,
}

impl Backoff {
    pub fn new(pace: Pace, seed: u64) -> Self {
        Self { pace, random: fastrand::Rng::with_seed(seed), run: None, since: None }
    }

    pub fn next(&mut self, mood: Mood) -> Duration {
        let mood = if self.since.get_or_insert_with(Instant::now).elapsed() > EAGER_FOR { Mood::Patient } else { mood };
        let (first, longest) = match mood {
            Mood::Eager => (self.pace.first, self.pace.eager),
            Mood::Patient => (self.pace.eager, PATIENT),
        };
        let delays = ExponentialBuilder::new().with_min_delay(first).with_max_delay(longest).without_max_times();
        let fresh = || (mood, delays.with_jitter().with_jitter_seed(self.random.u64(..)).build());
        // Once throttled, stay patient until something works.
        self.run.take_if(|(current, _)| *current == Mood::Eager && mood == Mood::Patient);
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
