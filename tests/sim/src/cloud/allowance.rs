//! A rate limit, as AWS keeps them: a bucket of tokens that fills at a steady rate.

use tokio::time::Instant;

pub struct Allowance {
    pub per_second: f64,
    burst: f64,
    tokens: f64,
    counted: Instant,
}

impl Allowance {
    pub(super) fn new(burst: u32, per_second: u32) -> Self {
        Self {
            per_second: per_second.into(),
            burst: burst.into(),
            tokens: burst.into(),
            counted: Instant::now(),
        }
    }

    /// A refused call costs nothing.
    pub(super) fn take(&mut self, count: usize) -> bool {
        self.tokens = (self.tokens + self.per_second * self.counted.elapsed().as_secs_f64()).min(self.burst);
        self.counted = Instant::now();
        let allowed = self.tokens >= count as f64;
        self.tokens -= if allowed { count as f64 } else { 0.0 };
        allowed
    }
}
