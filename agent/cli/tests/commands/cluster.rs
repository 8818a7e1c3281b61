use crate::{Ran, agent, agent_with, assert_current};
use agent_model::pki::{Authority, Certificate, ServiceAccountKey, Subject, Usage};
use agent_sim::example;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, SystemTime};
use std::{fs, thread};

pub fn cluster(store: &Path, words: &[&str], input: impl AsRef<[u8]>) -> Ran {
    agent(
        &[
            &["cluster"],
            words,
            &["--store", &format!("file://{}", store.display())],
        ]
        .concat(),
        input,
    )
}

#[test]
fn inits_that_race_make_one_store() {
    let directory = tempfile::tempdir().unwrap();
    let store = directory.path().join("store");
    let outputs = thread::scope(|scope| {
        [(); 4]
            .map(|()| scope.spawn(|| cluster(&store, &["init", "-"], example::CONFIG)))
            .map(|thread| thread.join().unwrap())
    });
    assert!(
        outputs.iter().all(|ran| ran.code == 0),
        "{}",
        outputs.map(|ran| ran.err).concat()
    );
    let lines = outputs.iter().flat_map(|ran| ran.out.lines());
    let created = lines.filter(|line| line.contains("created") && !line.contains("/protections/"));
    assert_eq!(created.count(), 7);
    let private = store.join("pki/private/ca.pem");
    let authority = Authority::parse(&fs::read(&private).unwrap()).unwrap();
    assert_eq!(
        fs::read_to_string(store.join("pki/ca.crt")).unwrap(),
        authority.certificates
    );
    assert_eq!(fs::metadata(private).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn kubeadms_keys_are_imported_and_sign_the_admins_certificate() {
    let directory = tempfile::tempdir().unwrap();
    let (pki, store) = (directory.path().join("pki"), directory.path().join("store"));
    fs::create_dir(&pki).unwrap();
    let [ca, proxy] = ["old", "proxy"].map(|name| Authority::generate(name, SystemTime::now()).unwrap());
    let signer = ServiceAccountKey::generate().unwrap();
    let files = [
        ("ca.crt", &*ca.certificates),
        ("ca.key", proxy.key.expose()),
        ("sa.key", signer.private.expose()),
    ];
    for (name, pem) in files.into_iter().chain([
        ("front-proxy-ca.crt", &*proxy.certificates),
        ("front-proxy-ca.key", proxy.key.expose()),
    ]) {
        fs::write(pki.join(name), format!("\u{feff}{}", pem.trim().replace('\n', "\r\n"))).unwrap();
    }
    let import = || {
        cluster(
            &store,
            &["init", "-", "--import-pki", pki.to_str().unwrap()],
            example::CONFIG,
        )
    };
    let mixed = import();
    assert!(
        mixed.code == 1 && mixed.err.contains("does not belong") && !store.exists(),
        "{}",
        mixed.err
    );
    let expired = Authority::generate("expired", SystemTime::UNIX_EPOCH).unwrap();
    fs::write(pki.join("ca.crt"), &expired.certificates).unwrap();
    fs::write(pki.join("ca.key"), expired.key.expose()).unwrap();
    let too_late = import();
    assert!(
        too_late.code == 1 && too_late.err.contains("expired at 1979") && !store.exists(),
        "{}",
        too_late.err
    );
    fs::write(pki.join("ca.crt"), &ca.certificates).unwrap();
    fs::write(pki.join("ca.key"), ca.key.expose()).unwrap();
    assert_eq!([import().code, import().code], [0, 0]);
    assert_eq!(fs::read_to_string(store.join("pki/ca.crt")).unwrap(), ca.certificates);

    let kubeconfig = cluster(&store, &["kubeconfig", "--ttl", "10m", "--user", "ada@example.com"], "");
    assert_eq!(
        kubeconfig.json()["clusters"][0]["cluster"]["server"],
        "https://api.internal.demo.example.com:6443"
    );
    let issued = agent_model::pki::kubeconfig::embedded(kubeconfig.out.as_bytes()).unwrap();
    let certificate = Certificate::parse(&issued.certificate).unwrap();
    assert!(
        certificate.common_name == "ada@example.com"
            && certificate.not_after <= SystemTime::now() + Duration::from_secs(600)
    );
}

#[test]
fn init_makes_no_keys_for_a_control_plane_that_the_agent_cannot_run() {
    let directory = tempfile::tempdir().unwrap();
    let store = directory.path().join("store");
    let init = |version| cluster(&store, &["init", "-"], example::CONFIG.replace("1.34.3", version));
    let ran = init("1.30.9");
    assert!(
        ran.code == 1 && ran.err.contains("1.31") && !store.exists(),
        "{}",
        ran.err
    );
    assert_eq!(init("1.31.0").code, 0);
}

#[test]
fn publish_uploads_only_a_valid_change() {
    let store = tempfile::tempdir().unwrap();
    let (store, new) = (store.path(), example::CONFIG.replace("58", "99"));
    assert!(
        cluster(store, &["publish", "-"], &new)
            .err
            .contains("agent cluster init")
    );
    cluster(store, &["init", "-"], example::CONFIG);
    let stored = || fs::read_to_string(store.join("cluster.toml")).unwrap();
    assert_eq!(
        cluster(store, &["publish", "-"], new.replace("maxPods", "maxPod")).code,
        1
    );
    assert!(
        cluster(store, &["publish", "-", "--dry-run"], &new)
            .out
            .contains("-maxPods = 58\n+maxPods = 99\n")
    );
    let resaved = format!("\u{feff}{}", example::CONFIG.replace('\n', "\r\n"));
    assert_eq!(
        cluster(store, &["publish", "-", "--json"], resaved).json()["differs"],
        false
    );
    assert_eq!(stored(), example::CONFIG);
    assert_eq!(
        cluster(store, &["publish", "-", "--json"], &new).json()["uploaded"],
        true
    );
    assert_eq!(stored(), new);
}

#[test]
fn publish_undoes_nobodys_edit_and_names_a_changed_secret() {
    let directory = tempfile::tempdir().unwrap();
    let home = directory.path().to_str().unwrap();
    let run = |command: &str, name: &str, text: &str, more: &[&str]| {
        let [file, store] = [format!("{home}/{name}.toml"), format!("file://{home}/store")];
        fs::write(&file, text).unwrap();
        let words = [&["cluster", command, &file, "--store", &store], more].concat();
        agent_with(&[("HOME", home)], &words, "")
    };
    let first = format!("{}[containerd.config]\npassword = \"hunter1\"\n", example::CONFIG);
    fs::write(directory.path().join("cluster.toml"), &first).unwrap();
    assert_eq!(run("init", "ours", &first, &[]).code, 0);
    let theirs = run("publish", "theirs", &first.replace("58", "77"), &[]);
    assert!(theirs.out.contains("with sha256 "), "{}", theirs.err);

    let ours = first.replace("hunter1", "hunter2");
    let refused = run("publish", "ours", &ours, &[]);
    assert!(
        refused.code == 1 && refused.err.contains("--allow groups.nodes.kubelet.maxPods"),
        "{}",
        refused.err
    );
    assert_eq!(
        run("publish", "ours", &ours, &["--dry-run", "--allow", "groups.nodes"]).code,
        0
    );
    let built_on_theirs = run("publish", "ours", &ours.replace("58", "78"), &["--dry-run"]);
    assert_eq!(built_on_theirs.code, 0);
    let merged = run("publish", "ours", &ours.replace("58", "77"), &[]);
    assert!(
        merged.out.contains("containerd.config.password has changed") && !merged.out.contains("hunter"),
        "{}{}",
        merged.out,
        merged.err
    );
    assert_eq!(run("publish", "ours", &ours, &[]).code, 0, "its own edit may be undone");
}

#[test]
fn a_kubeconfig_is_private_and_replaces_no_other() {
    let directory = tempfile::tempdir().unwrap();
    let [store, file] = ["store", "kubeconfig"].map(|name| directory.path().join(name));
    cluster(&store, &["init", "-"], example::CONFIG);
    let write = |group| {
        cluster(
            &store,
            &["kubeconfig", "--group", group, "--out", file.to_str().unwrap()],
            "",
        )
    };
    assert_eq!(
        [
            write("viewers").code,
            write("viewers").code,
            write("system:masters").code
        ],
        [0, 0, 2]
    );
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    let issued = agent_model::pki::kubeconfig::embedded(&fs::read(&file).unwrap()).unwrap();
    let authority = Authority::parse(&fs::read(store.join("pki/private/ca.pem")).unwrap()).unwrap();
    let viewer = Subject::new("admin", Some("viewers"), Usage::Client);
    assert!(authority.verify(&viewer, &issued).is_some());
    let of_another_cluster = fs::read_to_string(&file).unwrap().replace("demo.", "other.");
    for other in ["kind: Config\n", &of_another_cluster] {
        fs::write(&file, other).unwrap();
        assert!(write("viewers").err.contains("holds another kubeconfig"));
    }
}

#[test]
fn the_policies_are_as_reviewed() {
    let file = "tests/stored/format-1/terraform/cluster.toml";
    assert_eq!(agent(&["check", "--strict", file], "").code, 0);
    for group in ["control-plane", "nodes"] {
        let ran = agent(
            &["iam-policy", file, "--store", "s3://state/prod", "--group", group],
            "",
        );
        assert_current(&format!("tests/golden/{group}.policy.json"), &ran.out);
        assert!(
            ran.out.split_whitespace().map(str::len).sum::<usize>() < 6144,
            "too long for a managed policy"
        );
    }
    let china = agent(
        &[
            "iam-policy",
            file,
            "--store",
            "s3://state/a*",
            "--group",
            "nodes",
            "--region",
            "cn-north-1",
        ],
        "",
    );
    assert!(china.out.contains("arn:aws-cn:s3:::state/a${*}/cluster.toml") && !china.out.contains("arn:aws:"));
}

#[test]
fn check_tells_of_the_route_quota() {
    let small = agent(&["check", "--strict", "-"], example::CONFIG);
    assert!(
        small.code == 0 && small.out.contains("quota is 500 routes"),
        "{}",
        small.out
    );
    let large = example::CONFIG.replace("labels =", "instances = 498\nlabels =");
    assert!(
        agent(&["check", "-"], &large)
            .err
            .contains("501 nodes need a VPC route each")
    );
    assert_eq!(
        agent(
            &["check", "--strict", "-"],
            large.replace("[cni]", "[cni]\nroutes = false")
        )
        .code,
        0
    );
}
