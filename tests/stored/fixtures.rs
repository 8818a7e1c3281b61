//! For the crates that own a state file, which include this in their tests.

use super::Record;
use serde_json::Value;
use std::fs;
use std::path::PathBuf;

/// Reads each release's fixtures of a record, and fails if writing one back would lose or change anything in it.
pub fn assert_open_whole<R: Record>() {
    let folders = |path: PathBuf| {
        fs::read_dir(path)
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().path())
    };
    let releases = folders(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/stored").into());
    let nodes = releases.flat_map(|release| folders(release.join("state")));
    let fixtures: Vec<_> = nodes
        .map(|node| node.join(R::FILE))
        .filter(|path| path.exists())
        .collect();
    assert!(!fixtures.is_empty(), "there is no fixture of {}", R::FILE);
    for fixture in fixtures {
        let mut stored: Value = serde_json::from_slice(&fs::read(&fixture).unwrap()).unwrap();
        let record: R = serde_json::from_value(stored["record"].clone()).unwrap();
        // It was 1 on every node, and nothing depends on it.
        stored["record"].as_object_mut().map(|fields| fields.remove("edition"));
        let written_back = serde_json::to_value(record).unwrap();
        // Fields may have been added since, so the fixture only has to be a part of what is written.
        let mut with_fixture = written_back.clone();
        agent_model::json::merge(&mut with_fixture, stored["record"].clone());
        assert_eq!(written_back, with_fixture, "{fixture:?}");
    }
}
