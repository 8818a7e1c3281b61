use crate::trial::{self, Trial};
use serde_json::json;
use std::process::Command;

const CASES: usize = 100;

/// `--help` lists none of these: they are hidden, gone or yet to come in some release.
const UNLISTED: &[&str] = &[
    "apiserver-count",
    "cloud-provider",
    "enable-logs-handler",
    "insecure-port",
    "requestheader-uid-headers",
];
const VALUES: &[&str] = &[
    "",
    "true",
    "no",
    "0",
    "7",
    "-1",
    "08",
    "0x1f",
    "1.5",
    "3000000000",
    "30s",
    "1h30m",
    "7d",
    "1Gi",
    "1GB",
    "10.0.0.1",
    "30000-32767",
    "a,b",
    "a=1",
    "a\"b",
];
const GATES: &[&str] = &[
    "AllAlpha",
    "APIListChunking",
    "CSIMigrationRBD",
    "InPlacePodVerticalScaling",
    "MutatingAdmissionPolicy",
    "SidecarContainers",
    "StructuredAuthorizationConfiguration",
    "kube:WatchList",
];
/// What the API server refuses only after it has parsed its flags, and what it takes but the agent does not.
const OWN_REASONS: &[&str] = &[
    "cannot be emulated",
    "reserved for the agent",
    "cannot see",
    "conflicts with the protection",
    "cannot use it alone",
    "unknown value",
    "not for a running",
];

#[test]
fn check_refuses_the_flags_that_the_api_server_cannot_parse() {
    let Some(releases) = trial::kubernetes("kube-apiserver", &["--version"]) else {
        return;
    };
    let mut trial = Trial::begin();
    for (program, version) in &releases {
        let help = String::from_utf8(Command::new(program).arg("--help").output().unwrap().stdout).unwrap();
        let listed = help
            .lines()
            .filter_map(|line| line.strip_prefix("      --")?.split(' ').next());
        let listed = Vec::from_iter(listed);
        for _ in 0..CASES / releases.len() {
            let (flag, value) = flag_and_value(&mut trial, &listed);
            // With `--version` it exits as soon as it has parsed its flags and gates.
            let real = trial::verdict(Command::new(program).args([&format!("--{flag}={value}"), "--version"]));
            let changes = json!({
                "cluster": { "kubernetes_version": version },
                "control_plane": { "api_server_flags": { flag: value } },
            });
            trial.compare(changes, real, OWN_REASONS);
        }
    }
    trial.end();
}

fn flag_and_value(trial: &mut Trial, listed: &[&str]) -> (String, String) {
    let flag = match trial.random.usize(..10) {
        0 => trial.pick(UNLISTED),
        1 | 2 => {
            let gate = trial.pick(GATES);
            let value = trial.pick(&["true", "false", "False", "on"]);
            return ("feature-gates".into(), format!("{}={value}", trial.spelling(gate)));
        }
        _ => trial.pick(listed),
    };
    (trial.spelling(flag), trial.pick(VALUES).into())
}
