//! Not fighting another writer. Each repair may restart something, so one that keeps being undone is made less often.

use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::Instant;

/// How many times a thing is put right at once.
const PROMPT: u32 = 3;
const FIRST_HOLD: Duration = Duration::from_secs(60);
const LONGEST_HOLD: Duration = Duration::from_secs(600);
/// A repair that holds for this long is forgotten.
const MEMORY: Duration = Duration::from_secs(1800);

/// By its words, how often each repair was made, and when last.
#[derive(Default)]
pub(super) struct Repairs(BTreeMap<String, (u32, Instant)>);

impl Repairs {
    /// How often it has been undone and how much longer it is held back, if it is.
    pub fn held(&mut self, words: &str) -> Option<(u32, Duration)> {
        self.0.retain(|_, (_, last)| last.elapsed() < MEMORY);
        let (times, last) = self.0.get(words)?;
        let hold = FIRST_HOLD
            .saturating_mul(2_u32.saturating_pow(times.checked_sub(PROMPT)?))
            .min(LONGEST_HOLD);
        Some((*times, hold.checked_sub(last.elapsed())?))
    }

    pub fn note(&mut self, words: &str) {
        let times = self.0.get(words).map_or(0, |(times, _)| *times);
        self.0.insert(words.into(), (times + 1, Instant::now()));
    }
}
