//! Metrics, in Prometheus' text format. Every label value is one of our own constants, or a DNS label.

use agent_model::status::{PhaseStatus, State, Status};
use std::collections::BTreeMap;
use std::time::SystemTime;

/// `calls` counts AWS calls by action and outcome. `expiries` says when each certificate ends.
pub fn render(status: &Status, calls: &BTreeMap<(&str, &str), u64>, expiries: &[(&str, SystemTime)]) -> String {
    let mut text = String::new();
    let mut family = |name: &str, help: &str, samples: Vec<(String, f64)>| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        text += &format!("# HELP bootstrap_agent_{name} {help}\n# TYPE bootstrap_agent_{name} {kind}\n");
        for (labels, value) in samples {
            let labels = if labels.is_empty() {
                labels
            } else {
                format!("{{{labels}}}")
            };
            text += &format!("bootstrap_agent_{name}{labels} {value}\n");
        }
    };
    let by_phase = |value: fn(&PhaseStatus) -> Option<f64>| {
        status
            .phases
            .iter()
            .filter_map(|phase| Some((format!("phase=\"{}\"", phase.name), value(phase)?)))
            .collect()
    };
    let states = [
        State::Blocked,
        State::Working,
        State::Waiting,
        State::Failing,
        State::Ready,
        State::Skipped,
    ];
    let in_state = |phase: &PhaseStatus| {
        states.map(|state| {
            (
                format!("phase=\"{}\",state=\"{}\"", phase.name, state.name()),
                f64::from(phase.state == state),
            )
        })
    };
    let findings = status.findings.iter().map(|finding| {
        (
            format!("phase=\"{}\",code=\"{}\"", finding.phase, finding.code),
            finding.lasted_seconds as f64,
        )
    });
    let calls = calls
        .iter()
        .map(|((action, outcome), count)| (format!("action=\"{action}\",outcome=\"{outcome}\""), *count as f64));
    let expiries = expiries.iter().filter_map(|(name, time)| {
        Some((
            format!("certificate=\"{name}\""),
            time.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs_f64(),
        ))
    });

    family(
        "ready",
        "Whether every phase is ready.",
        vec![(String::new(), f64::from(status.ready))],
    );
    family(
        "phase_state",
        "1 for the state that a phase is in.",
        status.phases.iter().flat_map(in_state).collect(),
    );
    family(
        "phase_state_seconds",
        "How long a phase has been in its state.",
        by_phase(|phase| Some(phase.age_seconds as f64)),
    );
    family(
        "phase_ready_after_seconds",
        "From the agent's start until a phase was first ready.",
        by_phase(|phase| phase.ready_after_seconds),
    );
    family(
        "phase_passes_total",
        "Passes that have ended.",
        by_phase(|phase| Some(phase.passes as f64)),
    );
    family(
        "phase_retries_total",
        "Passes that ended in a wait or an error.",
        by_phase(|phase| Some(phase.retries as f64)),
    );
    family(
        "phase_changes_total",
        "Changes made.",
        by_phase(|phase| Some(phase.changes as f64)),
    );
    family(
        "finding_seconds",
        "How long each current finding has lasted.",
        findings.collect::<BTreeMap<_, _>>().into_iter().collect(),
    );
    family("aws_calls_total", "Calls to AWS.", calls.collect());
    family(
        "certificate_expiry_timestamp_seconds",
        "When a certificate ends, in Unix time.",
        expiries.collect(),
    );
    let backups = status.node.newest_backups.iter();
    family(
        "newest_backup_timestamp_seconds",
        "When the newest backup that this node has seen was taken, in Unix time.",
        backups
            .map(|(name, taken)| (format!("etcd_cluster=\"{name}\""), *taken as f64))
            .collect(),
    );
    text
}
