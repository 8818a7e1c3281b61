//! A trial's report. It is saved after each step, and has no secret, account number or address of the user's.

use crate::harness::process::{Run, command, progress};
use crate::harness::setup::project;
use agent_model::{redact, text};
use anyhow::Result;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Instant;

pub struct Report {
    pub file: PathBuf,
    private_words: Vec<String>,
}

impl Report {
    pub fn begin(folder: &Path, private_words: Vec<String>) -> Result<Self> {
        let report = Self {
            file: folder.join("report.md"),
            private_words,
        };
        let commit = command("git", "describe --always --dirty")
            .current_dir(project(""))
            .text();
        report.add(&format!(
            "# Trial on AWS\n\nCommit: {}\n",
            commit.unwrap_or("unknown".into())
        ))?;
        Ok(report)
    }

    fn add(&self, text: &str) -> Result<()> {
        let text = redact::secrets(&anstream::adapter::strip_str(text).to_string());
        let text = self
            .private_words
            .iter()
            .fold(text, |text, word| text.replace(word, "[private]"));
        let mut file = File::options().create(true).append(true).open(&self.file)?;
        Ok(writeln!(file, "{}\n", text.trim_end())?)
    }

    pub fn attach(&self, title: &str, output: &str) -> Result<()> {
        self.add(&format!("## {title}\n\n```text\n{}\n```", output.trim_end()))
    }

    /// The work is done even if the report cannot be written.
    pub fn step<T>(&mut self, name: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        progress(name);
        let started = Instant::now();
        let outcome = work();
        let time = text::duration(started.elapsed().as_secs());
        let written = match &outcome {
            Ok(_) => self.add(&format!("## {name}: passed in {time}")),
            Err(error) => self.attach(&format!("{name}: FAILED after {time}"), &format!("{error:#}")),
        };
        outcome.and_then(|output| written.map(|()| output))
    }
}
