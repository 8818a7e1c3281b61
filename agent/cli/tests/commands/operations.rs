//! What rollouts, rotations and the second store do with no node running. The simulation has the rest.

use crate::cluster::cluster;
use crate::{agent, assert_current};
use agent_sim::example;
use std::fs;

#[test]
fn people_have_policies_too() {
    let policy = |whom: &str| {
        agent(
            &[
                "iam-policy",
                "examples/cluster.toml",
                "--store",
                example::STORE,
                "--for",
                whom,
            ],
            "",
        )
    };
    for (whom, file) in [
        ("operator", "operator"),
        ("ci", "ci"),
        ("reader", "reader"),
        ("login:developers", "login"),
    ] {
        assert_current(&format!("tests/golden/policy-for-{file}.json"), &policy(whom).out);
    }
    assert_eq!(
        ["root", "login:system:masters", "login:*"].map(|whom| policy(whom).code),
        [2; 3]
    );
}

#[test]
fn a_rollout_with_no_nodes_says_so_in_json_too() {
    let directory = tempfile::tempdir().unwrap();
    let store = directory.path();
    cluster(store, &["init", "-"], example::CONFIG);
    let rollout = |words: &[&str]| cluster(store, &[&["rollout", "--region", "us-west-2"], words].concat(), "");
    assert_eq!(
        rollout(&["--dry-run", "--json"]).json()["batches"],
        serde_json::json!([])
    );
    assert_eq!(rollout(&["--json"]).json()["finished"], 0);
    assert!(
        rollout(&["--group", "nodse"])
            .err
            .contains("there are control-plane, nodes")
    );
    assert_eq!(rollout(&["--max-unavailable", "0"]).code, 2);
    assert!(
        cluster(store, &["rotate", "ca", "--region", "us-west-2"], "")
            .err
            .contains("not confirmed")
    );
}

#[test]
fn the_second_store_follows_each_command_and_is_never_anothers() {
    let directory = tempfile::tempdir().unwrap();
    let [store, second, other] = ["store", "second", "other"].map(|name| directory.path().join(name));
    let config = format!(
        "{}[backups]\ncopy_to = \"file://{}\"\n",
        example::CONFIG,
        second.display()
    );
    assert_eq!(cluster(&store, &["init", "-"], &config).code, 0);
    cluster(&store, &["secret", "set", "key"], "value");
    for key in [
        "cluster.toml",
        "pki/private/encryption.json",
        "protections/secrets-encryption",
        "secrets/key",
    ] {
        assert_eq!(fs::read(second.join(key)).unwrap(), fs::read(store.join(key)).unwrap());
    }
    cluster(&store, &["secret", "remove", "key"], "");
    assert!(!second.join("secrets/key").exists());

    // A cluster of the same name, with other keys.
    let key = fs::read(second.join("pki/private/ca.pem")).unwrap();
    assert!(
        cluster(&other, &["init", "-"], &config)
            .err
            .contains("holds another cluster")
    );
    assert_eq!(fs::read(second.join("pki/private/ca.pem")).unwrap(), key);
}
