//! `agent render` on the kOps cluster in `tests/inputs/kops`, and on variations of it.

use crate::render::{facts, render_store, without_warnings};
use crate::{Ran, assert_current, project};

const WORKER: (&str, &str) = ("nodes.user-data", "igconfig/node/nodes/nodeupconfig.yaml");
const CONTROL_PLANE: (&str, &str) = (
    "control-a.user-data",
    "igconfig/control-plane/control-a/nodeupconfig.yaml",
);
const ETCD: &str = "manifests/etcd/main-control-a.yaml";

/// Each edit replaces a text wherever it is: in the user data, the config, etcd's manifest or the facts.
fn render((user_data, config): (&str, &str), edits: &[(&str, &str)]) -> (Ran, String) {
    let input = |name: &str| std::fs::read_to_string(project("tests/inputs/kops").join(name)).unwrap();
    let mut texts = [input(user_data), input(config), input(ETCD), facts()];
    for (from, to) in edits {
        assert!(texts.iter().any(|text| text.contains(from)), "there is no {from:?}");
        texts = texts.map(|text| text.replace(from, to));
    }
    render_store(
        &[(config, texts[1].as_bytes()), (ETCD, texts[2].as_bytes())],
        &texts[0],
        &texts[3],
    )
}

/// The files of a node that renders with no warning.
fn files(group: (&str, &str), edits: &[(&str, &str)]) -> String {
    without_warnings(render(group, edits))
}

#[test]
fn a_worker() {
    assert_current("tests/golden/kops-worker.txt", &files(WORKER, &[]));
}

#[test]
fn a_control_plane_that_would_run_protokube() {
    assert_current("tests/golden/kops-control-plane.txt", &files(CONTROL_PLANE, &[]));
}

#[test]
fn the_pause_image_is_containerds_or_else_kubelets() {
    assert!(files(WORKER, &[]).contains("sandbox_image = \"mirror.example.com/pause:3.9\""));
    let newer = files(WORKER, &[("  logLevel: info", "  sandboxImage: own/pause:1")]);
    assert!(newer.contains("sandbox_image = \"own/pause:1\""));
    assert!(files(WORKER, &[("Version: 1.34.3", "Version: 1.28.5")]).contains("--pod-infra-container-image=mirror"));
}

#[test]
fn fields_that_need_no_carrying_out_change_nothing() {
    let of_1_28 = "ContainerRuntime: containerd\ndocker: {skipInstall: true}\nuseInstanceIDForNodeName: true\n\
                   discoveryServiceWithUniverse: {url: 'https://example.com'}\nUpdatePolicy";
    assert_eq!(files(WORKER, &[("UpdatePolicy", of_1_28)]), files(WORKER, &[]));
}

#[test]
fn a_node_that_could_not_work_is_refused_with_the_releases_that_do() {
    let kubelet = |line: &str| format!("  {line}\n  cgroupDriver");
    let cases = [
        ("usesLegacyGossip: false", "usesLegacyGossip: true".into(), "gossip"),
        (
            "ConfigServer:",
            "ConfigBase: s3://example-state/shop.example.com\nWas:".into(),
            "gossip",
        ),
        (
            "Version: 1.34.3",
            "Version: 1.26.15".into(),
            "Kubernetes 1.26.15, which is older than 1.27",
        ),
        (
            "UpdatePolicy",
            "ContainerRuntime: docker\nUpdatePolicy".into(),
            "Docker",
        ),
        ("CloudProvider: aws", "CloudProvider: gce".into(), "not aws"),
        ("UpdatePolicy", "Novelty: 1\nUpdatePolicy".into(), "Novelty"),
        ("/runc.amd64", "/mounter".into(), "the asset mounter"),
        (
            "  cgroupDriver",
            kubelet("networkPluginName: cni"),
            "KubeletConfig.networkPluginName, which kubelet 1.34.3",
        ),
        (
            "\"io.containerd.grpc.v1.cri\"",
            "cri".into(),
            "plugins.\\\"cri\\\", which containerd 2.1.5 does not read",
        ),
        ("debian-13", "flatcar".into(), "lacks apt and dnf"),
    ];
    for (from, to, cause) in cases {
        let (ran, _) = render(WORKER, &[(from, &to)]);
        let said = ran.out + &ran.err;
        assert!(
            ran.code == 1 && said.contains(cause) && said.contains("kOps 1.28 to 1.36"),
            "{to}: {said}"
        );
    }
}

#[test]
fn a_program_that_the_image_lacks_is_named() {
    let gvisor = ("UpdatePolicy", "GVisor: {enabled: true}\nUpdatePolicy");
    assert!(render(WORKER, &[gvisor]).0.out.contains("the image must have it"));
    let (ran, _) = render(WORKER, &[gvisor, ("\"cpus\"", "\"programs\": [], \"cpus\"")]);
    assert!(ran.code == 1 && (ran.out + &ran.err).contains("the image lacks /usr/bin/runsc"));
}

#[test]
fn kubelets_settings_land_where_it_reads_them() {
    let settings = "  allowedUnsafeSysctls: ['net.core.somaxconn,kernel.msg*']\n  registerSchedulable: true\n  \
                    kubeletCgroups: /systemd/system.slice\n  cgroupDriver";
    let files = files(WORKER, &[("  cgroupDriver", settings)]);
    for wanted in [
        "\"imageMinimumGCAge\": \"5m0s\"",
        "\"net.core.somaxconn\",",
        "\"/systemd/system.slice\"",
    ] {
        assert!(files.contains(wanted), "{wanted}");
    }
    for unwanted in ["--image-minimum-gc-age", "--register-schedulable", "Slice="] {
        assert!(!files.contains(unwanted), "{unwanted}");
    }
}

#[test]
fn file_assets_and_sysctls_take_what_nodeup_takes() {
    let asset = (
        "- name: greeting",
        "- name: greeting\n  path: /etc//a b\\x2dc.conf\n  mode: \"4755\"",
    );
    let files = files(WORKER, &[asset, ("vm.swappiness", "net.ipv4.conf.*.rp_filter")]);
    assert!(files.contains("==> /etc/a b\\x2dc.conf (0755)") && files.contains("systemd-sysctl /etc/sysctl.d/99-k8s"));
}

#[test]
fn the_newest_red_hat_has_only_nftables() {
    assert!(files(WORKER, &[("debian-13", "rocky-10")]).contains("--proxy-mode=nftables"));
    let older = files(WORKER, &[("debian-13", "rhel-9.6")]);
    assert!(!older.contains("--proxy-mode") && older.contains("nm-cloud-setup"));
}

#[test]
fn a_group_without_main_leaves_its_volume_to_etcd_manager() {
    let files = files(CONTROL_PLANE, &[("k8s.io/etcd/main", "k8s.io/etcd/events")]);
    assert!(files.contains("==> /etc/kubernetes/manifests/etcd-main-control-a.manifest (0440)"));
}
