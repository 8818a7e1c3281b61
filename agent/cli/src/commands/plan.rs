//! `agent plan`: the daemon's own passes, without their last step.

use crate::output::{self, Exit};
use crate::{Options, wiring};
use agent_core::engine::{Engine, Planned, Step};
use agent_core::finding::Severity;
use agent_core::status::FindingStatus;
use agent_core::view::{self, CAUTION, QUIET};
use anstream::{print, println};
use serde_json::json;
use std::time::Duration;

pub async fn run(options: &Options) -> anyhow::Result<Exit> {
    wiring::require_root("plan")?;
    let plan = Engine::new(wiring::ports()?.0, &options.config, 0).plan().await;
    let (mut phases, mut changes, mut stopped) = (Vec::new(), 0, false);
    for Planned { phase, step } in &plan {
        let name = phase.name();
        let (value, text) = match step {
            Step::Ready(detail) => (json!({ "state": "ready" }), format!("{QUIET}nothing to do: {detail}{QUIET:#}\n")),
            Step::Skipped => (json!({ "state": "skipped" }), format!("{QUIET}not needed on this node{QUIET:#}\n")),
            Step::Blocked(by) => (
                json!({ "state": "blocked", "blocked_by": by.name() }),
                format!("known only once {} is ready\n", by.name()),
            ),
            Step::Changes(acts) => {
                changes += acts.len();
                let lines: Vec<_> = acts.iter().map(|act| format!("{CAUTION}would{CAUTION:#} {act}\n")).collect();
                (json!({ "state": "changes", "changes": acts }), lines.join(&" ".repeat(10)))
            }
            Step::Stopped(finding) => {
                stopped = true;
                let finding = FindingStatus::new(finding, Severity::Error, name, Duration::ZERO);
                (json!({ "state": "stopped", "finding": finding }), view::finding(&finding))
            }
        };
        let mut entry = json!({ "name": name, "changes": [] });
        agent_core::render::merge(&mut entry, value);
        phases.push(entry);
        if !options.json {
            print!("{name:<9} {text}");
        }
    }
    match options.json {
        true => output::json(&json!({ "changes": changes, "phases": phases }))?,
        false => println!("\nChanges foreseen: {changes}. Nothing was changed."),
    }
    Ok(Exit::unless(stopped))
}
