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
        "the label node-role.kubernetes.io/web",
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
        "not carried over from Cluster shop.example.com: docker\n",
    ] {
        assert!(ran.err.contains(line), "{}", ran.err);
    }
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
        let is_short_of_members = file.ends_with("three-masters-one-member.yaml");
        assert_eq!(
            ran.err.contains("3 instances for 1 etcd member"),
            is_short_of_members,
            "{file:?}: {}",
            ran.err
        );
    }
}
