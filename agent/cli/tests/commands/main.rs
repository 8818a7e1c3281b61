//! The built binary, run as a user would. Only commands that change nothing on the machine are run here.
#![allow(clippy::unwrap_used, reason = "a panic fails the test")]

mod aws;
mod check;
mod cluster;
mod docs;
mod import;
mod limits;
mod operations;
mod peers;
mod production;
mod render;
mod render_eks;
mod render_kops;
mod status;
mod streams;
mod token;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const NO_AWS: [(&str, &str); 2] = [
    ("AWS_ENDPOINT_URL", "http://127.0.0.1:1"),
    ("AWS_EC2_METADATA_SERVICE_ENDPOINT", "http://127.0.0.1:1"),
];

struct Ran {
    code: i32,
    out: String,
    err: String,
}

impl Ran {
    fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.out).unwrap()
    }
}

/// Runs in the project's root. Whatever it might ask of AWS goes to a closed port on loopback.
fn agent(arguments: &[&str], input: impl AsRef<[u8]>) -> Ran {
    agent_with(&[], arguments, input)
}

fn agent_with(environment: &[(&str, &str)], arguments: &[&str], input: impl AsRef<[u8]>) -> Ran {
    let mut command = Command::new(env!("CARGO_BIN_EXE_agent"));
    command.args(arguments).current_dir(project("")).env_clear();
    command.envs(NO_AWS);
    command.envs(environment.iter().copied());
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input.as_ref()).ok();
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran {
        code: output.status.code().unwrap(),
        out: text(output.stdout),
        err: text(output.stderr),
    }
}

fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// Test data from other projects, which is kept beside the checkout and not in it.
fn outside_data(path: &str) -> Option<PathBuf> {
    let found = Some(project("../shared").join(path)).filter(|path| path.exists());
    if found.is_none() {
        // Not `eprintln!`, which the test harness would hide.
        writeln!(
            std::io::stderr(),
            "skipped: the outside test data ({path}) is not beside the checkout"
        )
        .ok();
    }
    found
}

/// Compares with a checked-in file. `UPDATE=1 cargo test --workspace` rewrites those.
fn assert_current(path: &str, actual: &str) {
    if std::env::var_os("UPDATE").is_some() {
        std::fs::write(project(path), actual).unwrap();
    }
    let expected = std::fs::read_to_string(project(path)).unwrap_or_default();
    assert!(
        expected == actual,
        "{path} is out of date; run with UPDATE=1 and review the difference. It would be:\n{actual}"
    );
}

#[test]
fn wrong_usage_exits_with_2() {
    assert_eq!(
        [
            agent(&[], "").code,
            agent(&["check"], "").code,
            agent(&["wait", "--timeout", "soon"], "").code
        ],
        [2; 3]
    );
}

#[test]
fn help_says_where_each_command_is_run() {
    let help = agent(&["--help"], "").out;
    let (laptop, node) = help.split_once("On a node:").unwrap();
    assert!(
        laptop.contains("\n  render ") && !laptop.contains("\n  status "),
        "{help}"
    );
    assert!(node.contains("\n  status ") && node.contains("--socket"), "{help}");
}
