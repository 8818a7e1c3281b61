//! `agent plan`: the daemon's own passes, without their last step.

use crate::output::{self, Exit};
use crate::{Options, wiring};
use agent_core::Agent;
use agent_core::admin::apply::{USUAL_TIMEOUT, pending};
use agent_core::report::view::{self, CAUTION, QUIET};
use agent_engine::{Planned, Step};
use agent_model::finding::Severity;
use agent_model::status::FindingStatus;
use anstream::print;
use serde_json::{Value, json};
use std::time::Duration;

pub async fn run(options: &Options) -> anyhow::Result<Exit> {
    wiring::require_root("plan")?;
    let ports = wiring::ports()?.0;
    let agent = || Agent::new(ports.clone(), &options.config, 0);
    let now = show(&agent().plan().await);
    let mut json = json!({ "changes": now.changes, "phases": now.phases, "pending": null });
    let mut text = format!(
        "{}\nChanges foreseen: {}. Nothing was changed.\n",
        now.text, now.changes
    );
    match pending(&ports, &options.config).await {
        Ok(None) => {}
        Ok(Some(pending)) => {
            let agent = agent();
            let request = pending.request(&ports, &agent.handle(), USUAL_TIMEOUT);
            let then = if request.is_ok() {
                show(&agent.plan().await)
            } else {
                Shown::default()
            };
            json["pending"] = json!({
                "sha256": pending.sha256, "difference": pending.difference, "obstacle": pending.obstacle,
                "changes": then.changes, "phases": then.phases,
            });
            text += &format!("\nThe store has another config:\n{}\n\n", pending.difference.join("\n"));
            text += &match request {
                Ok(()) => format!("With `agent apply`:\n{}", then.text),
                Err(why) => format!("`agent apply` would refuse: {why}\n"),
            };
        }
        Err(_) if now.is_stopped => {}
        Err(why) => {
            json["pending_unknown"] = why.to_string().into();
            text += &format!("Whether a config is pending is not known: {why}\n");
        }
    }
    if options.json {
        output::json(&json)?;
    } else {
        print!("{text}");
    }
    Ok(Exit::unless(now.is_stopped))
}

#[derive(Default)]
struct Shown {
    phases: Vec<Value>,
    text: String,
    changes: usize,
    is_stopped: bool,
}

fn show(plan: &[Planned]) -> Shown {
    let mut shown = Shown::default();
    for Planned { phase, step } in plan {
        let name = phase;
        let (value, text) = match step {
            Step::Ready(detail) => (
                json!({ "state": "ready" }),
                format!("{QUIET}nothing to do: {detail}{QUIET:#}\n"),
            ),
            Step::Skipped => (
                json!({ "state": "skipped" }),
                format!("{QUIET}not needed on this node{QUIET:#}\n"),
            ),
            Step::Blocked(by) => (
                json!({ "state": "blocked", "blocked_by": by }),
                format!("known only once {} is ready\n", by),
            ),
            Step::Changes(acts) => {
                shown.changes += acts.len();
                let lines: Vec<_> = acts
                    .iter()
                    .map(|act| format!("{CAUTION}would{CAUTION:#} {act}\n"))
                    .collect();
                (
                    json!({ "state": "changes", "changes": acts }),
                    lines.join(&" ".repeat(10)),
                )
            }
            Step::Stopped(finding) => {
                shown.is_stopped = true;
                let finding = FindingStatus::new(finding, Severity::Error, name, Duration::ZERO);
                (
                    json!({ "state": "stopped", "finding": finding }),
                    view::finding(&finding),
                )
            }
        };
        let mut entry = json!({ "name": name, "changes": [] });
        agent_model::json::merge(&mut entry, value);
        shown.phases.push(entry);
        shown.text += &format!("{name:<9} {text}");
    }
    shown
}
