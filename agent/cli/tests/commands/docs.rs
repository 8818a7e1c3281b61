use crate::{agent, assert_current, project};
use agent_model::finding::Code;

#[test]
fn the_findings_page_comes_from_the_catalogue() {
    let mut page = String::from(
        "# Findings\n\n\
         <!-- Generated from agent/model/src/finding/catalogue.rs by `UPDATE=1 cargo test --workspace`. -->\n\n\
         Each finding has a stable code, which `agent explain CODE` also looks up. A live finding adds its evidence, and\n\
         often a fix for that very case. Until its grace period is over, a condition shows only as a waiting phase.\n",
    );
    for entry in Code::ALL.iter().map(|code| code.entry()) {
        page += &format!(
            "\n## {}\n\n{} Reported {}.\n\n**Fix:** {}\n",
            entry.id,
            entry.meaning,
            entry.when(),
            entry.fix
        );
    }
    assert_current("docs/findings.md", &page);
}

#[test]
fn explain_knows_every_code_and_suggests_near_ones() {
    assert_eq!(
        agent(&["explain", "--json"], "").json().as_array().unwrap().len(),
        Code::ALL.len()
    );
    assert!(agent(&["explain", "UNIT_MASKED"], "").out.contains("systemctl unmask"));
    let ran = agent(&["explain", "unit-maskd"], "");
    assert!(ran.code == 1 && ran.err.contains("did you mean `unit-masked`?"));
}

#[test]
fn the_docs_link_only_to_findings_that_exist() {
    let page = std::fs::read_to_string(project("docs/troubleshooting.md")).unwrap();
    let links: Vec<&str> = page
        .split("findings.md#")
        .skip(1)
        .filter_map(|rest| rest.split(')').next())
        .collect();
    assert!(links.len() > 20);
    links
        .iter()
        .for_each(|link| assert!(Code::ALL.iter().any(|code| code.id() == *link), "{link}"));
}

#[test]
fn the_configuration_pages_example_is_valid() {
    let page = std::fs::read_to_string(project("docs/configuration.md")).unwrap();
    let example = page
        .split("```toml\n")
        .find(|block| block.starts_with("version"))
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    let ran = agent(&["check", "--strict", "-"], example);
    assert_eq!(ran.code, 0, "{}", ran.err);
}

#[test]
fn every_command_has_a_man_page_and_completions() {
    let directory = tempfile::tempdir().unwrap();
    assert_eq!(agent(&["man", directory.path().to_str().unwrap()], "").code, 0);
    let page = |name: &str| std::fs::read_to_string(directory.path().join(name)).unwrap();
    assert!(page("agent.1").contains("Exit codes") && page("agent-cluster-restore.1").contains("snapshot"));
    for shell in ["bash", "zsh", "fish"] {
        assert!(agent(&["completions", shell], "").out.contains("timings"), "{shell}");
    }
}
