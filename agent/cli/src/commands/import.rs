//! `agent import kops`.

use crate::Options;
use crate::output::{self, Exit};
use crate::streams::{eprintln, print};
use agent_frontends::import::{self, Imported};
use serde_json::json;
use std::path::Path;

pub fn kops(options: &Options, file: &Path) -> anyhow::Result<Exit> {
    let imported = import::kops(&file.display().to_string(), &output::read(file)?);
    let Imported {
        config,
        omissions,
        errors,
        warnings,
    } = imported.map_err(|problem| anyhow::anyhow!("{problem}"))?;
    if options.json {
        let all = [&omissions.serious[..], &omissions.harmless].concat();
        output::json(
            &json!({ "config": config, "not_carried_over": all, "needs_attention": omissions.serious, "errors": errors, "warnings": warnings }),
        )?;
    } else {
        print!("{config}");
        for line in &omissions.harmless {
            eprintln!("left to your infrastructure, from {line}");
        }
        for line in &omissions.serious {
            eprintln!("not carried over from {line}");
        }
        output::problems(&errors, &warnings);
    }
    Ok(Exit::unless(!errors.is_empty()))
}
