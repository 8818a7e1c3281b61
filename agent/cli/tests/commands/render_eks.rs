//! `agent render` on `tests/inputs/eks.user-data`, and on variations of it.

use crate::render::{facts, render_store, without_warnings};
use crate::{Ran, agent, assert_current, project};
use agent_sim::{eks, example};

fn user_data() -> String {
    std::fs::read_to_string(project("tests/inputs/eks.user-data")).unwrap()
}

/// Each edit replaces the first occurrence of a text, in the user data or in the facts.
fn render(edits: &[(&str, &str)]) -> (Ran, String) {
    let mut texts = [user_data(), facts()];
    for (from, to) in edits {
        let text = texts.iter_mut().find(|text| text.contains(from)).unwrap();
        *text = text.replacen(from, to, 1);
    }
    render_store(&[], &texts[0], &texts[1])
}

fn files(edits: &[(&str, &str)]) -> String {
    without_warnings(render(edits))
}

fn refusal(ran: Ran) -> String {
    assert_eq!(ran.code, 1, "{}", ran.out);
    ran.out + &ran.err
}

#[test]
fn a_node_with_drop_ins_from_cloud_config_and_a_script() {
    assert_current("tests/golden/eks-node.txt", &files(&[]));
}

#[test]
fn what_templates_leave_behind_changes_nothing() {
    let clean = files(&[]);
    let empty_part = "--B\nContent-Type: application/node.eks.aws\n\napiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\nspec:\n\n--B--";
    for edit in [
        ("      - --node-labels", "      -\n      - --node-labels"),
        ("    name: shop", "    name: other\n    name: shop"),
        ("--B--", empty_part),
        (
            "  kubelet:",
            "  featureGates: {FastImagePull: on, Novelty: no}\n  instance:\n  kubelet:",
        ),
        (
            "  kubelet:",
            "  instance: {localStorage: {strategy: none}, environment: {kubelet: ~}}\n  kubelet:",
        ),
        ("MIME-Version", "X-Made-By: a template\nMIME-Version"),
    ] {
        assert_eq!(files(&[edit]), clean, "{edit:?}");
    }
}

#[test]
fn a_later_cloud_config_replaces_write_files_unless_it_says_otherwise() {
    let later =
        |rule: &str| format!("--B\nContent-Type: text/cloud-config\n\n{rule}write_files: [{{path: /a}}]\n\n--B--");
    assert!(files(&[("--B--", &later(""))]).contains("\"maxPods\": 29"));
    let appending = later("merge_how: list(append)+dict(recurse_list)\n");
    assert!(files(&[("--B--", &appending)]).contains("\"maxPods\": 20"));
}

#[test]
fn what_would_be_dropped_is_refused_by_name() {
    for (from, to, cause) in [
        ("    flags:", "    flag:", "spec.kubelet.flag is not a field"),
        ("max_pods - 9", "max_pod", "spec.kubelet.maxPodsExpression"),
        (
            "  kubelet:",
            "  featureGates: {Novelty: true}\n  kubelet:",
            "spec.featureGates.Novelty",
        ),
        (
            "eks.example.com",
            "eks.example.com/prefix",
            "the path in spec.cluster.apiServerEndpoint",
        ),
        (
            "= true",
            "= true\n      [plugins.'io.containerd.cri.v1.images']\n      a = 1",
            "containerd ignores",
        ),
        (
            "application/node.eks.aws",
            "text/plain",
            "a part that nodeadm would pass over",
        ),
        (
            "text/x-shellscript\n\n",
            "text/x-shellscript\n",
            "MIME headers have no blank line",
        ),
        (
            "#!/bin/sh",
            "#!/bin/sh\nnodeadm init -c file:///tmp/more.yaml",
            "calls `nodeadm init`",
        ),
        (
            "#!/bin/sh",
            "#!/bin/sh\necho x >> /etc/containerd/config.toml",
            "spec.containerd.config",
        ),
        ("team=shop:NoSchedule", "team=$TEAM:NoSchedule", "--drop-ins DIR"),
        ("\"network_interfaces\": 3,", "", "ec2:DescribeInstanceTypes"),
    ] {
        let said = refusal(render(&[(from, to)]).0);
        assert!(said.contains(cause), "{to}: {said}");
    }
    let said = refusal(render_store(&[], "#!/bin/sh\n/etc/eks/bootstrap.sh shop\n", &facts()).0);
    assert!(said.contains("calls /etc/eks/bootstrap.sh"), "{said}");
}

#[test]
fn a_large_instance_pulls_through_soci() {
    let edits = [
        ("  kubelet:", "  featureGates: {FastImagePull: true}\n  kubelet:"),
        ("\"cpus\": 2", "\"cpus\": 4"),
    ];
    let files = files(&edits);
    for wanted in [
        "snapshotter = \"soci\"",
        "[proxy_plugins.soci]",
        "imageServiceEndpoint",
        "soci-snapshotter.service",
    ] {
        assert!(files.contains(wanted), "{wanted}");
    }
    let lacking = (
        "\"mtu\"",
        "\"programs\": [\"/usr/bin/ecr-credential-provider\"], \"mtu\"",
    );
    assert!(refusal(render(&[edits[0], edits[1], lacking]).0).contains("lacks /usr/bin/soci-snapshotter-grpc"));
}

#[test]
fn the_images_drop_ins_are_merged_in_the_order_of_their_names() {
    let directory = tempfile::tempdir().unwrap();
    let path = |name: &str| format!("{}/{name}", directory.path().display());
    let document =
        r#"{"apiVersion": "node.eks.aws/v1alpha1", "kind": "NodeConfig", "spec": {"kubelet": {"flags": ["--v=4"]}}}"#;
    std::fs::write(path("20-image.json"), document).unwrap();
    std::fs::write(path("notes.txt"), "not a NodeConfig").unwrap();
    let inputs = [
        "--user-data",
        "-",
        "--facts",
        "examples/facts.json",
        "--drop-ins",
        &path(""),
        "--out",
        &path("out"),
    ];
    let ran = agent(&[&["render"], &inputs[..]].concat(), user_data());
    assert_eq!(ran.code, 0, "{}", ran.err);
    let flags = std::fs::read_to_string(path("out/etc/eks/kubelet/environment")).unwrap();
    assert!(
        flags.ends_with("--node-labels=team=shop --v=4 --register-with-taints=team=shop:NoSchedule\n"),
        "{flags}"
    );
}

#[test]
fn the_keys_of_a_cluster_toml_reach_an_eks_node() {
    let config = eks::cluster_toml("ecr_credential_provider = '/opt/bin/own-provider'\n")
        .replace("cni.mode", "cni.bin_dir = '/usr/lib/cni'\ncni.mode");
    let (ran, files) = render_store(
        &[("cluster.toml", config.as_bytes())],
        &example::boot_config("nodes"),
        &facts(),
    );
    for wanted in [
        "bin_dir = \"/usr/lib/cni\"",
        "bin-dir=/opt/bin ",
        "\"own-provider\"",
        "override=ip-172-20-0-10.",
    ] {
        assert!(files.contains(wanted), "{wanted}: {}", ran.out);
    }
}
