//! `agent explain`.

use crate::Options;
use crate::output::{self, Exit};
use agent_model::finding::{Code, Entry};
use agent_model::text::closest;
use anstream::println;
use anyhow::bail;
use serde_json::json;

pub fn run(options: &Options, code: Option<&str>) -> anyhow::Result<Exit> {
    let entries = || Code::ALL.iter().map(|code| code.entry());
    let as_json =
        |it: Entry| json!({ "code": it.id, "meaning": it.meaning, "fix": it.fix, "grace_seconds": it.grace.as_secs() });
    let Some(code) = code.map(|code| code.trim_matches([' ', '[', ']']).to_lowercase().replace('_', "-")) else {
        match options.json {
            true => output::json(&entries().map(as_json).collect::<Vec<_>>())?,
            false => entries().for_each(|entry| println!("{:<27} {}", entry.id, entry.meaning)),
        }
        return Ok(Exit::Success);
    };
    match (
        entries().find(|entry| entry.id == code),
        closest(&code, entries().map(|entry| entry.id)),
    ) {
        (Some(entry), _) if options.json => output::json(&as_json(entry))?,
        (Some(entry), _) => {
            println!(
                "{}\n\n{}\n\nFix: {}\n\nReported {}.",
                entry.id,
                entry.meaning,
                entry.fix,
                entry.when()
            )
        }
        (None, Some(near)) => bail!("there is no finding `{code}`; did you mean `{near}`?"),
        (None, None) => bail!("there is no finding `{code}`; `agent explain` lists them all"),
    }
    Ok(Exit::Success)
}
