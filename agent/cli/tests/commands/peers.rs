//! `agent render` beside what nodeup and nodeadm make of their own tests' inputs.

use crate::{NO_AWS, outside_data};
use std::path::PathBuf;
use std::process::Command;

fn compare(corpus: &str, nodes: usize) {
    let (Some(script), Some(corpus)) = (outside_data("compare-render"), outside_data(corpus)) else {
        return;
    };
    // It needs PyYAML, which moto's environment has.
    let python =
        std::env::var_os("MOTO_SERVER").map_or("python3".into(), |moto| PathBuf::from(moto).with_file_name("python"));
    let ran = Command::new(python)
        .arg(script)
        .arg(env!("CARGO_BIN_EXE_agent"))
        .arg(corpus)
        .envs(NO_AWS)
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&[ran.stdout, ran.stderr].concat()).into_owned();
    assert!(ran.status.success(), "{report}");
    let (same, _) = report.lines().last().unwrap().split_once(" of ").unwrap();
    assert!(same.parse::<usize>().unwrap() >= nodes, "{report}");
    // Not `eprintln!`, which the test harness would hide.
    std::io::Write::write_all(&mut std::io::stderr(), report.as_bytes()).unwrap();
}

#[test]
fn kops_nodes_get_what_nodeup_gives_them() {
    compare("kops", 53);
}

#[test]
fn nodes_of_released_kops_get_what_their_nodeup_gives_them() {
    for release in ["1.33", "1.34", "1.35"] {
        compare(&format!("kops-releases/{release}"), 17);
    }
}

#[test]
fn eks_nodes_get_what_nodeadm_gives_them() {
    compare("eks", 10);
}
