//! Showing that the simulation can fail. The bugs go into a copy of the source, so the agent itself has no such switch.

use crate::bugs::{BUGS, Bug};
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const PROJECT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const VARIABLE: &str = "PLANTED_BUG";
/// Enough for the common bugs. The rare ones are left to the scenarios.
const BOOTS: &str = "3000";

/// The characters that formatting leaves alone, each with its offset.
fn significant(source: &str) -> Vec<(usize, char)> {
    source
        .char_indices()
        .filter(|(_, letter)| !letter.is_whitespace() && *letter != ',')
        .collect()
}

impl Bug {
    fn plant(&self, source: &str) -> String {
        let Self { name, wrong, file, .. } = self;
        let mut place: Vec<char> = significant(self.place).into_iter().map(|(_, letter)| letter).collect();
        let first = place.iter().position(|letter| *letter == '«').unwrap();
        let last = place.iter().position(|letter| *letter == '»').unwrap() - 2;
        place.retain(|letter| !['«', '»'].contains(letter));

        let letters = significant(source);
        let is_the_place = |window: &&[(usize, char)]| window.iter().map(|(_, letter)| letter).eq(&place);
        let found: Vec<_> = letters.windows(place.len()).filter(is_the_place).collect();
        assert_eq!(found.len(), 1, "{name}: its place in {file} has changed");
        let (before, rest) = source.split_at(found[0][first].0);
        let (right, after) = rest.split_at(found[0][last].0 + 1 - before.len());
        format!("{before}(if agent_ports::is_planted({name:?}) {{ {wrong} }} else {{ {right} }}){after}")
    }
}

fn edit(path: PathBuf, change: impl FnOnce(&str) -> String) {
    fs::write(&path, change(&fs::read_to_string(&path).unwrap())).unwrap();
}

/// One build holds every bug, and a variable says which is live. Returns the programs of the seeds and the scenarios.
fn build(target: &Path) -> [PathBuf; 2] {
    let copy = target.join("planted");
    fs::remove_dir_all(&copy).ok();
    fs::create_dir_all(&copy).unwrap();
    let parts = [
        "Cargo.toml",
        "Cargo.lock",
        "agent",
        "docs",
        "examples",
        "tests",
        "vm-tests",
    ];
    assert!(
        Command::new("cp")
            .arg("-r")
            .args(parts)
            .arg(&copy)
            .current_dir(PROJECT)
            .status()
            .unwrap()
            .success()
    );
    // Under another version, cargo shares the dependencies and keeps the planted crates apart from the true ones.
    let version = format!("version = \"{}", env!("CARGO_PKG_VERSION"));
    edit(copy.join("Cargo.toml"), |text| {
        text.replacen(&version, &format!("{version}-planted"), 1)
    });
    BUGS.iter()
        .for_each(|bug| edit(copy.join("agent").join(bug.file), |source| bug.plant(source)));
    edit(copy.join("agent/ports/src/lib.rs"), |source| {
        let live = format!("std::sync::LazyLock::new(|| std::env::var({VARIABLE:?}).unwrap_or_default())");
        format!(
            "{source}static LIVE: std::sync::LazyLock<String> = {live};\npub fn is_planted(bug: &str) -> bool {{ *LIVE == bug }}"
        )
    });
    // It must not take the place of the program that is running.
    fs::rename(
        copy.join("tests/sim/src/bin/sim"),
        copy.join("tests/sim/src/bin/planted-sim"),
    )
    .unwrap();

    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args("build --offline --quiet --profile sim -p agent-sim --bin planted-sim --test scenarios".split(' '));
    let built = cargo
        .args(["--message-format=json", "--target-dir"])
        .arg(target)
        .current_dir(&copy)
        .output()
        .unwrap();
    let messages = built
        .stdout
        .lines()
        .map(|line| serde_json::from_str::<serde_json::Value>(&line.unwrap()).unwrap());
    let messages: Vec<_> = messages.collect();
    let errors = messages
        .iter()
        .filter(|it| it["message"]["level"] == "error")
        .filter_map(|it| it["message"]["rendered"].as_str());
    assert!(
        built.status.success(),
        "{}{}",
        errors.collect::<String>(),
        String::from_utf8_lossy(&built.stderr)
    );
    ["planted-sim", "scenarios"].map(|name| {
        messages
            .iter()
            .filter(|it| it["target"]["name"] == name)
            .find_map(|it| it["executable"].as_str())
            .unwrap()
            .into()
    })
}

/// Runs a program until it prints a line in which `telling` finds something.
fn first_line(program: &Path, words: &[&str], bug: &str, telling: impl Fn(&str) -> bool) -> Option<String> {
    let (reader, writer) = std::io::pipe().unwrap();
    let mut command = Command::new(program);
    command
        .args(words)
        .env(VARIABLE, bug)
        .stdin(Stdio::null())
        .stdout(writer.try_clone().unwrap())
        .stderr(writer);
    let mut child = command.spawn().unwrap();
    drop(command);
    let line = BufReader::new(reader)
        .lines()
        .map_while(Result::ok)
        .find(|line| telling(line));
    line.iter().for_each(|_| child.kill().unwrap());
    assert!(
        child.wait().unwrap().success() || line.is_some(),
        "{} failed, and did not say why",
        program.display()
    );
    line
}

pub fn run(only: &[String]) -> bool {
    let program = std::env::current_exe().unwrap();
    let [seeds, scenarios] = build(program.ancestors().nth(2).unwrap());
    let catcher = |bug: &str| {
        let by_seed = first_line(&seeds, &["seeds", "--boots", BOOTS], bug, |line| {
            line.contains(" is broken: ")
        });
        by_seed.map(|line| format!("a seed: {line:.110}")).or_else(|| {
            let is_telling = |line: &str| line.contains(" is broken: ") || line.ends_with("... FAILED");
            let failed = first_line(&scenarios, &["--nocapture"], bug, is_telling)?;
            Some(format!("a scenario: {failed:.110}"))
        })
    };
    assert_eq!(catcher("none"), None, "something fails with no bug planted");
    let chosen: Vec<_> = BUGS
        .iter()
        .filter(|bug| only.is_empty() || only.iter().any(|it| it == bug.name))
        .collect();
    let is_caught = |bug: &&&Bug| {
        let caught = catcher(bug.name);
        println!("{:<32} {}", bug.name, caught.as_deref().unwrap_or("NOT CAUGHT"));
        caught.is_some()
    };
    let caught = chosen.iter().filter(is_caught).count();
    println!("{caught} of {} planted bugs were caught", chosen.len());
    caught == chosen.len() && caught > 0
}

#[test]
fn every_bug_still_has_its_place() {
    let is_lost = |bug: &&Bug| {
        let source = fs::read_to_string(format!("{PROJECT}/agent/{}", bug.file)).unwrap();
        std::panic::catch_unwind(|| bug.plant(&source)).is_err()
    };
    let lost: Vec<_> = BUGS.iter().filter(is_lost).map(|bug| bug.name).collect();
    assert!(lost.is_empty(), "{lost:?}");
}
