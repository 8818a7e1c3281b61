//! `agent prepare-image`.

use crate::Options;
use crate::output::{self, Exit};
use crate::streams::println;
use agent_ports::paths::PROGRAM_ANSWERS;
use anyhow::Context;
use serde_json::json;

pub async fn run(options: &Options) -> anyhow::Result<Exit> {
    let programs = agent_host::answers::prepare_image().await;
    let programs = programs.with_context(|| format!("cannot make {PROGRAM_ANSWERS}"))?;
    if options.json {
        output::json(&json!({ "file": PROGRAM_ANSWERS, "programs": programs }))?;
    } else {
        println!(
            "Saved the versions of {} programs in {PROGRAM_ANSWERS}.",
            programs.len()
        );
    }
    Ok(Exit::Success)
}
