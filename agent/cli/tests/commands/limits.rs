use crate::project;
use agent_sim::inputs::{OVERSIZED, Reader};
use std::process::Command;

/// How quickly is measured by `cargo sim limits`.
#[test]
fn oversized_input_is_refused_within_256_mb_and_names_the_limit() {
    let directory = tempfile::tempdir().unwrap();
    for (name, reader, make, limit) in OVERSIZED {
        std::fs::write(directory.path().join("input"), make()).unwrap();
        let words = match reader {
            Reader::Config => "check input",
            Reader::UserData => "render --user-data input --store . --facts \"$1\" --out out",
            Reader::Manifests => "import kops input",
        };
        let mut capped = Command::new("/bin/sh");
        capped.args([
            "-c",
            &format!("ulimit -d 250000 && exec \"$0\" {words}"),
            env!("CARGO_BIN_EXE_agent"),
        ]);
        capped
            .env_clear()
            .envs(crate::NO_AWS)
            .arg(project("examples/facts.json"))
            .current_dir(&directory);
        let output = capped.output().unwrap();
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1) && complaint.contains(limit),
            "{name}: {}: {complaint}",
            output.status
        );
    }
}
