use crate::{agent, outside_data};
use agent_sim::inputs::MANIFESTS;

#[test]
fn what_has_a_place_is_carried_over_and_the_rest_is_listed() {
    let ran = agent(&["import", "kops", "-"], MANIFESTS);
    assert_eq!(ran.code, 0, "{}", ran.err);
    crate::assert_current("tests/golden/imported-from-kops.toml", &ran.out);
    for lost in [
        "service_cidr is a guess: kOps now gives 100.64.0.0/13, and older ones gave 172.20.0.0/19",
        ", warmPool\n",
        "kubelet.logLevel",
        "release, whose value needs quotes",
    ] {
        assert!(ran.err.contains(lost), "{lost}: {}", ran.err);
    }
    assert_eq!(
        agent(
            &["import", "kops", "-"],
            format!("\u{feff}---\n{MANIFESTS}---\n").replace('\n', "\r\n")
        )
        .out,
        ran.out
    );
}

#[test]
fn omissions_that_matter_are_told_from_those_that_do_not() {
    let more =
        "  serviceClusterIPRange: 10.96.0.0/12\n  sshAccess: [10.0.0.0/8]\n  authorization: {rbac: {}}\n  docker: {}";
    let ran = agent(&["import", "kops", "-"], MANIFESTS.replace("  warmPool: {}", more));
    assert!(ran.out.contains("service_cidr = \"10.96.0.0/12\""), "{}", ran.out);
    for line in [
        "left to your infrastructure, from Cluster shop.example.com: sshAccess\n",
        "not carried over from Cluster shop.example.com: the version of etcd cluster main (import the output of `kops get cluster --full -o yaml`), docker\n",
    ] {
        assert!(ran.err.contains(line), "{}", ran.err);
    }
}

#[test]
fn hooks_become_units_of_the_groups_that_they_are_for() {
    let hooks = "  hooks:
  - {name: tune, roles: [Node], before: [kubelet.service], manifest: \"Type=oneshot\\nExecStart=/bin/true\"}
  - {name: update-engine.service, disabled: true}";
    let ran = agent(&["import", "kops", "-"], MANIFESTS.replace("  warmPool: {}", hooks));
    assert_eq!(ran.code, 0, "{}", ran.err);
    let groups = &ran.out.parse::<toml::Table>().unwrap()["groups"];
    let unit = groups["web"]["units"]["tune.service"].as_str().unwrap();
    for line in [
        "Before=kubelet.service",
        "ExecStart=/bin/true",
        "WantedBy=kubelet.service",
    ] {
        assert!(unit.lines().any(|written| written == line), "{unit}");
    }
    assert!(groups["control"].get("units").is_none());
    assert!(ran.err.contains("the hook update-engine.service (it turns a unit off"));
}

#[test]
fn what_cannot_be_imported_is_refused_with_its_cause() {
    for (manifests, cause) in [
        ("kind: Pod".into(), "no kOps Cluster"),
        ("a: [".into(), "not valid YAML"),
        (format!("{MANIFESTS}---\n{MANIFESTS}"), "2 Clusters"),
        (
            MANIFESTS.replace("  warmPool: {}", "  cloudProvider: gce"),
            "only on AWS",
        ),
        (
            MANIFESTS.replace("  warmPool: {}", "  podCIDR: 100.64.0.0/17"),
            "overlaps the service CIDR",
        ),
    ] {
        let ran = agent(&["import", "kops", "-"], manifests);
        assert!(ran.code == 1 && ran.err.contains(cause), "{cause}: {}", ran.err);
    }
}

#[test]
fn a_control_plane_that_the_agent_cannot_run_is_imported_with_a_warning() {
    let version = MANIFESTS
        .lines()
        .find(|line| line.contains("kubernetesVersion"))
        .unwrap();
    for (version_line, warns) in [
        ("  kubernetesVersion: 1.30.6", true),
        ("  kubernetesVersion: 1.31.0", false),
    ] {
        let ran = agent(&["import", "kops", "-"], MANIFESTS.replace(version, version_line));
        let has_warned = ran.err.contains("control planes of Kubernetes 1.31.0 and later");
        assert_eq!((ran.code, has_warned), (0, warns), "{}", ran.err);
    }
}

#[test]
fn manifests_from_bug_reports_and_from_kops_own_tests_pass_check() {
    let (Some(reports), Some(kops)) = (outside_data("clusters"), outside_data("kops")) else {
        return;
    };
    let entries = |directory| std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<_> = entries(reports)
        .chain(entries(kops).map(|folder| folder.join("cluster.yaml")))
        .filter(|path| path.is_file())
        .collect();
    assert!(files.len() > 20);
    for file in files {
        let ran = agent(&["import", "kops", file.to_str().unwrap()], "");
        assert_eq!(
            (ran.code, agent(&["check", "-"], &ran.out).code),
            (0, 0),
            "{file:?}: {}",
            ran.err
        );
        // kOps' own word on the issuer is in what it gives a control plane.
        let configs = std::fs::read_dir(file.with_file_name("store/igconfig/control-plane"));
        for group in configs
            .into_iter()
            .flatten()
            .filter(|_| !ran.err.contains("the issuer of"))
        {
            let theirs = std::fs::read_to_string(group.unwrap().path().join("nodeupconfig.yaml")).unwrap();
            let issuer = theirs
                .lines()
                .find_map(|line| line.trim().strip_prefix("serviceAccountIssuer: "))
                .unwrap();
            assert!(
                ran.out.contains(&format!("service-account-issuer = {issuer:?}")),
                "{file:?}: {issuer}"
            );
            assert!(theirs.contains("- kubernetes.svc.default\n"), "{file:?}");
        }
        let is_short_of_members = file.ends_with("three-masters-one-member.yaml");
        assert_eq!(
            ran.err.contains("3 instances for 1 etcd member"),
            is_short_of_members,
            "{file:?}: {}",
            ran.err
        );
    }
}

#[test]
fn flags_files_and_mirrors_are_carried_over_unless_they_are_refused_or_secret() {
    let more = "  kubeAPIServer: { auditPolicyFile: /srv/audit.yaml, anonymousAuth: true, novel: 1 }
  kubeProxy: { enabled: false }
  additionalSans: [api.example.net]
  containerd: { registryMirrors: { docker.io: ['https://mirror.example.com'] } }
  egressProxy: { httpProxy: { host: proxy.example.com, port: 3128 }, excludes: example.net }
  fileAssets:
    - { name: audit, path: /srv/audit.yaml, roles: [ControlPlane], content: 'kind: Policy' }
    - { name: login, content: 'password: hunter2' }";
    let ran = agent(&["import", "kops", "-"], MANIFESTS.replace("  warmPool: {}", more));
    for line in [
        "audit-policy-file = \"/srv/audit.yaml\"",
        "[control_plane.files.\"/srv/audit.yaml\"]",
        "kube_proxy = false",
        "api.example.net",
        "https://mirror.example.com",
        "http://proxy.example.com:3128",
        "kops.k8s.io/instancegroup",
    ] {
        assert!(ran.out.contains(line), "{line}: {}{}", ran.out, ran.err);
    }
    for lost in ["kubeAPIServer.novel", "anonymous-auth", "/srv/kubernetes/assets/login"] {
        assert!(ran.err.contains(lost), "{lost}: {}", ran.err);
    }
    assert!(ran.code == 0 && !(ran.out + &ran.err).contains("hunter2"));
}

#[test]
fn kops_keysets_are_imported_by_their_primary_keys() {
    use agent_model::pki::Authority;
    use base64::prelude::*;
    let directory = tempfile::tempdir().unwrap();
    let [old, primary] =
        ["old", "kubernetes-ca"].map(|name| Authority::generate(name, std::time::SystemTime::now()).unwrap());
    let key = |id: &str, authority: &Authority| {
        let [public, private] =
            [&*authority.certificates, authority.key.expose()].map(|pem| BASE64_STANDARD.encode(pem));
        format!("  - {{ id: \"{id}\", publicMaterial: {public}, privateMaterial: {private} }}\n")
    };
    for name in ["kubernetes-ca", "apiserver-aggregator-ca", "service-account"] {
        let folder = directory.path().join("pki/private").join(name);
        std::fs::create_dir_all(&folder).unwrap();
        let keyset = format!(
            "kind: Keyset\nspec:\n  primaryId: \"2\"\n  keys:\n{}{}",
            key("1", &old),
            key("2", &primary)
        );
        std::fs::write(folder.join("keyset.yaml"), keyset).unwrap();
    }
    let root = directory.path().display();
    let words = [
        "cluster",
        "init",
        "-",
        "--store",
        &format!("file://{root}/store"),
        "--import-pki",
        &format!("{root}/pki"),
    ];
    let ran = agent(&words, agent_sim::example::CONFIG);
    assert_eq!(ran.code, 0, "{}", ran.err);
    let stored = |key: &str| std::fs::read_to_string(directory.path().join("store/pki").join(key)).unwrap();
    assert_eq!(stored("ca.crt"), primary.certificates + &old.certificates);
    assert_eq!(stored("private/service-account.key"), primary.key.expose());
}
