//! A boot as a waterfall, with the chain of phases that decided its length.

use super::view::{CAUTION, QUIET};
use agent_model::status::{PhaseStatus, State, Status};
use agent_model::text::printable;
use anstyle::Style;

const BAR_WIDTH: f64 = 40.0;

/// When a phase worked on its first input. One that is not ready yet is at it still.
fn span(status: &Status, phase: &PhaseStatus) -> Option<(f64, f64)> {
    let start = phase.started_after_seconds.filter(|_| phase.state != State::Skipped)?;
    Some((
        start,
        phase
            .ready_after_seconds
            .unwrap_or(status.uptime_seconds as f64)
            .max(start),
    ))
}

/// The phase that ended last, after each one that it waited for.
pub fn critical_path(status: &Status) -> Vec<&str> {
    let ends = status
        .phases
        .iter()
        .filter_map(|phase| Some((span(status, phase)?.1, phase)));
    let last = ends.max_by(|(a, _), (b, _)| a.total_cmp(b)).map(|(_, phase)| phase);
    let awaited = |phase: &&PhaseStatus| {
        status
            .phases
            .iter()
            .find(|it| Some(&it.name) == phase.waited_for.as_ref())
    };
    // The status is another process's, and so its chain could be a loop.
    let chain = std::iter::successors(last, awaited).take(status.phases.len());
    let mut path: Vec<&str> = chain.map(|phase| phase.name.as_str()).collect();
    path.reverse();
    path
}

pub fn waterfall(status: &Status) -> String {
    let mut rows = Vec::from_iter(
        status
            .phases
            .iter()
            .filter_map(|phase| Some((span(status, phase)?, phase))),
    );
    rows.sort_by(|((a, _), _), ((b, _), _)| a.total_cmp(b));
    let (path, total) = (
        critical_path(status),
        rows.iter().fold(0.0, |total, ((_, end), _)| end.max(total)),
    );
    if rows.is_empty() {
        return "This daemon has recorded no timings.\n".into();
    }
    let column = |time: f64| (time / total * BAR_WIDTH).clamp(0.0, BAR_WIDTH) as usize;
    let mut text = format!("{QUIET}PHASE        START     TOOK{QUIET:#}\n");
    for ((start, end), phase) in rows {
        let (style, mark) = if path.contains(&&*phase.name) {
            (CAUTION, "#")
        } else {
            (Style::new(), "-")
        };
        let (indent, length) = (column(start), column(end).saturating_sub(column(start)).max(1));
        let open = if phase.ready_after_seconds.is_none() { ">" } else { "" };
        let (name, took, bar) = (
            printable(&phase.name),
            end - start,
            " ".repeat(indent) + &mark.repeat(length),
        );
        text += &format!("{name:<9} {start:>7.2}s {took:>7.2}s  {style}{bar}{open}{style:#}\n");
    }
    let has_ended = status
        .phases
        .iter()
        .all(|it| it.state == State::Skipped || it.ready_after_seconds.is_some());
    let outcome = if has_ended { "Ready" } else { "Not yet ready" };
    format!(
        "{text}\n{outcome} {total:.2}s after the agent started. Critical path (#): {}\n",
        printable(&path.join(" > "))
    )
}
