//! A boot as a waterfall, with the chain of phases that decided its length.

use super::view::{CAUTION, QUIET};
use agent_model::status::{PhaseStatus, State, Status};
use agent_model::text::printable;
use anstyle::Style;

const BAR_WIDTH: f64 = 40.0;

/// When a phase worked on its first input, in seconds from the agent's start.
struct Span<'a> {
    phase: &'a PhaseStatus,
    start: f64,
    end: f64,
}

/// The span of each phase that has started. One that is not ready yet is still at work.
fn spans(status: &Status) -> Vec<Span<'_>> {
    let mut spans = Vec::new();
    for phase in &status.phases {
        if let Some(start) = phase.started_after_seconds
            && phase.state != State::Skipped
        {
            let end = phase
                .ready_after_seconds
                .unwrap_or(status.uptime_seconds as f64)
                .max(start);
            spans.push(Span { phase, start, end });
        }
    }
    spans
}

/// The phase that ended last, after each one that it waited for.
pub fn critical_path(status: &Status) -> Vec<&str> {
    let latest = spans(status).into_iter().max_by(|a, b| a.end.total_cmp(&b.end));
    let last = latest.map(|span| span.phase);
    let awaited = |phase: &&PhaseStatus| {
        status
            .phases
            .iter()
            .find(|other| Some(&other.name) == phase.waited_for.as_ref())
    };
    // The status is another process's, and so its chain could be a loop.
    let chain = std::iter::successors(last, awaited).take(status.phases.len());
    let mut path: Vec<&str> = chain.map(|phase| phase.name.as_str()).collect();
    path.reverse();
    path
}

pub fn waterfall(status: &Status) -> String {
    let mut rows = spans(status);
    rows.sort_by(|a, b| a.start.total_cmp(&b.start));
    let path = critical_path(status);
    let total = rows.iter().fold(0.0, |total, span| span.end.max(total));
    if rows.is_empty() {
        return "This daemon has recorded no timings.\n".into();
    }
    let column = |time: f64| (time / total * BAR_WIDTH).clamp(0.0, BAR_WIDTH) as usize;
    let mut text = format!("{QUIET}PHASE        START     TOOK{QUIET:#}\n");
    for Span { phase, start, end } in rows {
        let (style, mark) = if path.contains(&&*phase.name) {
            (CAUTION, "#")
        } else {
            (Style::new(), "-")
        };
        let indent = column(start);
        let length = column(end).saturating_sub(indent).max(1);
        let bar = " ".repeat(indent) + &mark.repeat(length);
        let open = if phase.ready_after_seconds.is_none() { ">" } else { "" };
        let name = printable(&phase.name);
        let took = end - start;
        text += &format!("{name:<9} {start:>7.2}s {took:>7.2}s  {style}{bar}{open}{style:#}\n");
    }
    let has_ended = status
        .phases
        .iter()
        .all(|phase| phase.state == State::Skipped || phase.ready_after_seconds.is_some());
    let outcome = if has_ended { "Ready" } else { "Not yet ready" };
    format!(
        "{text}\n{outcome} {total:.2}s after the agent started. Critical path (#): {}\n",
        printable(&path.join(" > "))
    )
}
