//! Status and findings as people read them. The text has ANSI styles, for the printer to keep or strip.
//!
//! A status may come from another node's report, so every string is made printable again here.

use agent_model::finding::Severity;
use agent_model::status::LOOKING;
use agent_model::status::{FindingStatus, PhaseStatus, State, Status};
use agent_model::text::{duration, printable};
use anstyle::{AnsiColor, Style};

pub const GOOD: Style = AnsiColor::Green.on_default().bold();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const CAUTION: Style = AnsiColor::Yellow.on_default().bold();
pub const QUIET: Style = Style::new().dimmed();

pub fn status(status: &Status) -> String {
    let (style, verdict) = match (status.ready, status.blocker()) {
        (true, _) => (GOOD, "Ready"),
        (false, Some(_)) => (BAD, "Not ready"),
        (false, None) if status.out_of_service().is_some() => (CAUTION, "Not in service"),
        (false, None) => (CAUTION, "Starting"),
    };
    let node = &status.node;
    let facts = [
        ("", &node.instance_id),
        ("cluster ", &node.cluster),
        ("group ", &node.group),
        ("member ", &node.member),
    ];
    let facts: Vec<_> = facts
        .iter()
        .filter_map(|(name, value)| Some(format!("{name}{}", value.as_ref()?)))
        .collect();
    let mut text = format!("{style}{verdict}{style:#}  {}\n\n", printable(&facts.join(", ")));
    for current in &status.findings {
        text += &finding(current);
        text.push('\n');
    }
    text += &format!("{QUIET}PHASE     STATE    FOR      TRIES  DETAIL{QUIET:#}\n");
    text.extend(
        status
            .phases
            .iter()
            .filter(|phase| phase.state != State::Skipped)
            .map(phase),
    );
    text
}

pub fn state_style(state: State) -> Style {
    match state {
        State::Ready => GOOD,
        State::Failing => BAD,
        State::Working | State::Waiting => CAUTION,
        State::Blocked | State::Skipped => QUIET,
    }
}

fn phase(phase: &PhaseStatus) -> String {
    let style = state_style(phase.state);
    let age = duration(phase.age_seconds);
    let retry = phase
        .next_retry_seconds
        .map(|seconds| format!(" {QUIET}(next try in {seconds}s){QUIET:#}"))
        .unwrap_or_default();
    let name = printable(&phase.name);
    let state = phase.state.name();
    let detail = printable(&phase.detail);
    format!(
        "{name:<9} {style}{state:<8}{style:#} {age:<8} {:<6} {detail}{retry}\n",
        phase.attempts
    )
}

pub fn finding(finding: &FindingStatus) -> String {
    let (style, word) = match finding.severity {
        Severity::Error => (BAD, "error"),
        Severity::Warning => (CAUTION, "warning"),
        Severity::Notice => (Style::new(), "notice"),
    };
    let mut text = format!(
        "{style}{word}[{}]{style:#}: {}\n",
        printable(&finding.code),
        printable(&finding.summary)
    );
    let line = |name: &str, value: &str| format!("  {QUIET}{name}:{QUIET:#} {value}\n");
    if finding.lasted_seconds > 0 {
        text += &line("for", &duration(finding.lasted_seconds));
    }
    for evidence in &finding.evidence {
        text += &line(&printable(&evidence.name), &printable(&evidence.value));
    }
    text += &line("fix", &printable(&finding.fix));
    text
}

/// Turns a series of statuses into a running account: one line for each change.
#[derive(Default)]
pub struct Progress {
    last: Option<Status>,
}

impl Progress {
    pub fn update(&mut self, status: &Status) -> String {
        let last = self.last.replace(status.clone());
        let (old_phases, old_findings) = last.map(|last| (last.phases, last.findings)).unwrap_or_default();
        let is_old = |phase: &PhaseStatus| {
            old_phases
                .iter()
                .any(|old| (&old.name, old.state, &old.detail) == (&phase.name, phase.state, &phase.detail))
        };
        let is_news =
            |phase: &PhaseStatus| !matches!(phase.state, State::Blocked | State::Skipped) && phase.detail != LOOKING;
        let mut text = String::new();
        for phase in status.phases.iter().filter(|phase| !is_old(phase) && is_news(phase)) {
            let style = state_style(phase.state);
            let state = phase.state.name();
            let detail = printable(&phase.detail);
            let time = duration(status.uptime_seconds);
            text += &format!(
                "{QUIET}{time:>7}{QUIET:#}  {:<9} {style}{state:<8}{style:#} {detail}\n",
                printable(&phase.name)
            );
        }
        for current in &status.findings {
            if !old_findings.iter().any(|old| old.code == current.code) {
                text += &finding(current);
            }
        }
        text
    }
}
