//! Samples, and how they are printed.

#[derive(Default)]
pub struct Seconds(Vec<f64>);

impl Seconds {
    pub fn add(&mut self, sample: f64) {
        self.0.push(sample);
        self.0.sort_by(f64::total_cmp);
    }

    pub fn median(&self) -> f64 {
        let at = |index: usize| self.0.get(index).copied().unwrap_or(f64::NAN);
        at(self.0.len().saturating_sub(1) / 2).midpoint(at(self.0.len() / 2))
    }

    fn least(&self) -> f64 {
        self.0.first().copied().unwrap_or(f64::NAN)
    }

    fn describe(&self) -> String {
        let (least, most) = (self.least(), self.0.last().copied().unwrap_or(f64::NAN));
        format!(
            "{:.2} s ({least:.2} to {most:.2}, {} runs)",
            self.median(),
            self.0.len()
        )
    }

    pub fn print(&self, name: &str) {
        row(name, &self.describe());
    }

    pub fn print_against(&self, name: &str, limit: f64) {
        row(
            name,
            &format!("{}; {}", self.describe(), verdict(self.median(), limit, " s")),
        );
    }

    /// A busy host only ever slows a run, so the fastest runs show how far to trust the medians.
    fn compare(&self, other: &Self) -> String {
        let (by_medians, by_fastest) = (self.median() / other.median(), self.least() / other.least());
        format!("{by_medians:.2} times ({by_fastest:.2} by the fastest runs)")
    }

    /// Under the agent's own row.
    pub fn print_beside(&self, other_name: &str, other: &Self) {
        row(&format!("  beside {other_name}"), &self.compare(other));
    }

    /// The same, where there is a target.
    pub fn print_ratio(&self, other_name: &str, other: &Self, limit: f64) {
        let verdict = verdict(self.median() / other.median(), limit, "");
        let text = format!("{}; {verdict}", self.compare(other));
        row(&format!("  beside {other_name}"), &text);
    }
}

pub fn row(name: &str, text: &str) {
    println!("{name:<36} {text}");
}

pub fn verdict(value: f64, limit: f64, unit: &str) -> String {
    format!(
        "target {limit}{unit}: {}",
        if value <= limit { "met" } else { "MISSED" }
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn medians_and_verdicts() {
        let mut seconds = Seconds::default();
        assert_eq!(verdict(seconds.median(), 1.0, ""), "target 1: MISSED");
        [9.0, 1.0, 2.0].into_iter().for_each(|sample| seconds.add(sample));
        assert_eq!(seconds.describe(), "2.00 s (1.00 to 9.00, 3 runs)");
        seconds.add(3.0);
        assert_eq!(verdict(seconds.median(), 2.5, " s"), "target 2.5 s: met");
        assert_eq!(verdict(seconds.median(), 2.4, " s"), "target 2.4 s: MISSED");
        let other = Seconds(vec![4.0, 5.0, 6.0]);
        assert_eq!(seconds.compare(&other), "0.50 times (0.25 by the fastest runs)");
    }
}
