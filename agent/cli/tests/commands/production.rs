//! Add-ons, secrets, defaults for groups, and the versions of all of them.

use crate::{Ran, agent, agent_with, outside_data, project};
use agent_sim::example;
use std::fs;
use std::path::PathBuf;

const SETTINGS: &str = r#"
[addons]
manifests = ["addons"]

[groups.nodes.files."/etc/licence"]
secret = "licence"
"#;

/// A folder with a config, its add-ons and its store.
struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        fs::create_dir(folder.path("addons")).unwrap();
        folder.write("cluster.toml", &(example::CONFIG.to_owned() + SETTINGS));
        folder.write_addon("a", "first s3cr3t");
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn name(&self, name: &str) -> String {
        self.path(name).display().to_string()
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    fn write_addon(&self, name: &str, value: &str) {
        let manifest =
            format!("apiVersion: v1\nkind: Secret\nmetadata: {{ name: {name} }}\nstringData: {{ key: {value} }}\n");
        self.write(&format!("addons/{name}.yaml"), &manifest);
    }

    fn cluster(&self, words: &str, input: &str) -> Ran {
        let words = format!("cluster {words}").replace("CONFIG", &self.name("cluster.toml"));
        let store = format!("file://{}", self.name("store"));
        let environment = [
            ("BOOTSTRAP_AGENT_STORE", &*store),
            ("HOME", &self.name("home")),
            ("USER", "ada"),
        ];
        let ran = agent_with(&environment, &Vec::from_iter(words.split(' ')), input);
        assert!(
            !(ran.out.clone() + &ran.err).contains("s3cr3t"),
            "{}{}",
            ran.out,
            ran.err
        );
        ran
    }

    fn succeeds(&self, words: &str, input: &str) -> String {
        let ran = self.cluster(words, input);
        assert_eq!(ran.code, 0, "{words}: {}", ran.err);
        ran.out
    }

    fn refusal(&self, words: &str, input: &str) -> String {
        let ran = self.cluster(words, input);
        assert_eq!(ran.code, 1, "{words}: {}", ran.out);
        ran.err
    }

    fn render(&self, group: &str, containerd: &str) -> Ran {
        let mut facts: serde_json::Value =
            serde_json::from_slice(&fs::read(project("examples/facts.json")).unwrap()).unwrap();
        facts["containerd_version"] = containerd.into();
        self.write("facts.json", &facts.to_string());
        let [store, facts, out] = ["store", "facts.json", group].map(|name| self.name(name));
        let words = [
            "render",
            "--user-data",
            "-",
            "--store",
            &store,
            "--facts",
            &facts,
            "--out",
            &out,
        ];
        agent(&words, example::user_data(group))
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }
}

#[test]
fn going_back_to_a_version_brings_back_its_add_ons_and_secrets() {
    let folder = Folder::new();
    folder.succeeds("secret set licence", "first s3cr3t");
    folder.succeeds("init CONFIG", "");
    let wanted = || serde_json::from_str::<serde_json::Value>(&folder.read("store/addons/wanted.json")).unwrap();
    let first = wanted();
    assert!(folder.succeeds("publish CONFIG", "").contains("the same already"));

    folder.succeeds("secret set licence", "second s3cr3t");
    folder.write_addon("a", "second s3cr3t");
    folder.write_addon("b", "new");
    folder.write("cluster.toml", &folder.read("cluster.toml").replace("58", "59"));
    let said = folder.succeeds("publish CONFIG", "");
    for words in ["~ the add-on Secret/a", "+ the add-on Secret/b", "version 3"] {
        assert!(said.contains(words), "{said}");
    }

    assert!(folder.refusal("rollback 1", "").contains("--yes"));
    assert!(
        folder
            .succeeds("rollback 1 --yes", "")
            .contains("the secret licence has changed")
    );
    assert_eq!(folder.read("store/secrets/licence"), "first s3cr3t");
    assert_eq!(folder.succeeds("get", ""), example::CONFIG.to_owned() + SETTINGS);
    assert_eq!(wanted()["selection"], first["selection"]);
    assert!(wanted()["serial"].as_u64() > first["serial"].as_u64());
    let history = folder.cluster("history --json", "").json();
    let commands = history["versions"]
        .as_array()
        .unwrap()
        .iter()
        .map(|version| &version["command"]);
    assert!(
        commands.eq(["init", "secret set licence", "publish", "rollback 1"].iter()),
        "{history}"
    );
    assert_eq!(folder.succeeds("get 3", ""), folder.read("cluster.toml"));

    // After an upload that no command has recorded, the last version is the one to go back to.
    folder.write("store/cluster.toml", example::CONFIG);
    assert!(folder.refusal("rollback", "").contains("version 4"));
}

#[test]
fn a_stale_checkout_does_not_prune_someone_elses_add_on() {
    let folder = Folder::new();
    folder.succeeds("secret set licence", "s3cr3t");
    folder.succeeds("init CONFIG", "");
    folder.write_addon("theirs", "1");
    fs::copy(folder.path("cluster.toml"), folder.path("theirs.toml")).unwrap();
    folder.succeeds(&format!("publish {}", folder.name("theirs.toml")), "");
    fs::remove_file(folder.path("addons/theirs.yaml")).unwrap();
    assert!(
        folder
            .refusal("publish CONFIG", "")
            .contains("--allow addons.manifests.Secret/theirs")
    );
    assert!(folder.refusal("init CONFIG", "").contains("other add-ons"));
    assert!(
        folder
            .succeeds("publish CONFIG --allow addons.manifests", "")
            .contains("- the add-on Secret/theirs")
    );
}

#[test]
fn a_secret_must_be_set_to_publish_and_unused_to_be_removed() {
    let folder = Folder::new();
    assert!(folder.cluster("init CONFIG", "").err.contains("secret set licence"));
    assert!(folder.succeeds("secret list", "").contains("NOT SET"));
    assert!(folder.render("nodes", "2.1.4").err.contains("left out: /etc/licence"));
    assert!(folder.refusal("publish CONFIG", "").contains("secret set"));
    assert!(folder.refusal("secret set licence", "").contains("nothing was given"));
    assert!(
        folder
            .refusal("secret set licence", &"x".repeat(70_000))
            .contains("64 KiB")
    );
    folder.succeeds("secret set licence", "s3cr3t");
    assert!(folder.refusal("secret remove licence", "").contains("nodes"));
    folder.write("cluster.toml", example::CONFIG);
    folder.succeeds("publish CONFIG", "");
    folder.succeeds("secret remove licence", "");
    assert_eq!(
        fs::read_dir(folder.path("store/history/secrets/licence"))
            .unwrap()
            .count(),
        0
    );
}

#[test]
fn add_ons_that_cannot_be_meant_are_refused() {
    for (name, text, words) in [
        ("addons/a.yaml", "# Nothing", "holds no object"),
        ("addons/b.yaml", "", "it is empty"),
        (
            "addons/b.yaml",
            "{ apiVersion: batch/v1, kind: Job, metadata: { name: a, annotations: { helm.sh/hook: pre-delete } } }",
            "--no-hooks",
        ),
        (
            "addons/b.yaml",
            "apiVersion: v1\nkind: Secret\nmetadata: { name: a }",
            "a.yaml too",
        ),
        ("addons/b.yaml", "resources: [a.yaml]", "no `apiVersion`"),
        ("addons/b.yaml", "key: [s3cr3t\n", "b.yaml"),
    ] {
        let folder = Folder::new();
        folder.write(name, text);
        let ran = agent(&["check", &folder.name("cluster.toml")], "");
        assert!(ran.code == 1 && ran.err.contains(words), "{}", ran.err);
        assert!(folder.refusal("init CONFIG", "").contains(words) && !folder.path("store").exists());
    }
}

#[test]
fn groups_start_from_the_defaults_and_one_file_serves_both_containerds() {
    let folder = Folder::new();
    let settings = r#"
[defaults]
kubelet = { maxPods = 20, podsPerCore = 7 }
[defaults.containerd.config.plugins]
"io.containerd.grpc.v1.cri".max_concurrent_downloads = 17
"io.containerd.cri.v1.images".max_concurrent_downloads = 21
"#;
    folder.write("cluster.toml", &(example::CONFIG.to_owned() + settings));
    folder.succeeds("init CONFIG", "");
    for (group, containerd, pods, own, other) in
        [("nodes", "1.7.24", 58, 17, 21), ("control-plane", "2.1.4", 20, 21, 17)]
    {
        assert_eq!(folder.render(group, containerd).code, 0);
        let kubelet: serde_json::Value =
            serde_json::from_str(&folder.read(&format!("{group}/var/lib/kubelet/config.yaml"))).unwrap();
        assert_eq!(
            (&kubelet["maxPods"], &kubelet["podsPerCore"]),
            (&pods.into(), &7.into())
        );
        let config = folder.read(&format!("{group}/etc/containerd/config.toml"));
        assert!(
            config.contains(&format!("= {own}\n")) && !config.contains(&format!("= {other}\n")),
            "{config}"
        );
    }
    let misspelt = format!("{}\n[defaults]\nlaunch_hok = 'a'\n", example::CONFIG);
    let ran = agent(&["check", "-"], &misspelt);
    let place = format!(":{}: defaults.launch_hok", misspelt.lines().count());
    assert!(
        ran.err.contains(&place) && ran.err.contains("launch_hook"),
        "{}",
        ran.err
    );
}

#[test]
fn the_production_config_is_uploaded_and_every_group_renders() {
    let Some(config) = outside_data("production.toml") else {
        return;
    };
    let config = config.to_str().unwrap();
    let checked = agent(&["check", "--strict", config], "");
    assert_eq!(checked.code, 0, "{}", checked.err);
    let folder = Folder::new();
    folder.succeeds("secret set mirror-login", "me:s3cr3t\n");
    folder.succeeds("secret set gpu-licence", "s3cr3t");
    assert!(folder.succeeds(&format!("init {config}"), "").contains("objects: 1"));
    for group in ["control-plane", "nodes", "gpu"] {
        for containerd in ["1.7.24", "2.1.4"] {
            let ran = folder.render(group, containerd);
            assert_eq!(ran.code, 0, "{group}: {}", ran.err);
            let rendered = folder.read(&format!("{group}/etc/containerd/config.toml"));
            assert!(rendered.contains("bWU6czNjcjN0"));
            assert_eq!(
                rendered.contains("nvidia-container-runtime") && rendered.contains("-500"),
                group == "gpu"
            );
        }
        let policy = agent(&["iam-policy", config, "--store", "s3://state", "--group", group], "").out;
        assert_eq!(policy.contains("secrets/gpu-licence"), group == "gpu");
    }
    assert_eq!(folder.read("gpu/etc/example/licence.key"), "s3cr3t");
    folder.succeeds(&format!("oidc --out {}", folder.name("oidc")), "");
    assert!(
        folder
            .read("oidc/.well-known/openid-configuration")
            .contains("example-oidc.s3")
    );
}
