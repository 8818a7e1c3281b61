//! Installing this agent on nodes that the first release set up, from their disks in `tests/stored`.

use crate::prelude::*;
use agent_model::text::sha256_hex;
use agent_ports::Content;
use agent_sim::machine::Machine;
use agent_sim::{eks, kops};
use serde_json::Value;
use std::collections::BTreeMap;

scenarios![
    a_worker_is_left_alone_until_apply,
    a_control_plane_is_left_alone_until_apply,
    a_kops_worker_is_left_alone_until_apply,
    a_kops_control_plane_is_left_alone_until_apply,
    an_eks_node_is_left_alone_until_apply,
    kept_files_are_repaired_and_outlast_another_upgrade,
    a_file_that_is_broken_at_the_upgrade_is_repaired,
    a_new_extra_file_is_named_and_not_shown,
    new_files_that_do_not_work_are_rolled_back,
    renewed_certificates_restart_kubelet_on_its_kept_files,
    an_agent_that_writes_the_same_files_has_nothing_pending,
    the_disk_is_full_at_the_upgrade,
];

const CONTAINERD_DROP_IN: &str = "/etc/systemd/system/containerd.service.d/90-bootstrap-agent.conf";
const KUBELET_DROP_IN: &str = "/etc/systemd/system/kubelet.service.d/90-bootstrap-agent.conf";
const SAVED_CONFIG: &str = "/var/lib/bootstrap-agent/config.json";

struct ReleasedDisk(Value);

impl ReleasedDisk {
    fn of(kind: &str) -> Self {
        let path = format!("{}/../stored/format-1/disks/{kind}.json", env!("CARGO_MANIFEST_DIR"));
        Self(serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap())
    }

    fn files(&self) -> BTreeMap<String, Content> {
        let content = |file: &Value| {
            Content::new(file["text"].as_str().unwrap(), file["mode"].as_u64().unwrap() as u32)
                .owned_by(file["owner"].as_u64().map(|owner| owner as u32))
        };
        let files = self.0["files"].as_object().unwrap();
        files.iter().map(|(path, file)| (path.clone(), content(file))).collect()
    }

    fn config_text(&self) -> String {
        let saved: Value = serde_json::from_slice(&self.files()[SAVED_CONFIG].bytes).unwrap();
        saved["record"]["text"].as_str().unwrap().into()
    }

    /// Boots a new instance from it. The world's volumes are new, so the records of volumes are left out.
    fn boot(&self, node: &Instance) {
        node.machine(|machine| {
            machine.files = self.files();
            machine
                .files
                .retain(|path, _| !path.ends_with("/slot.json") && !path.ends_with("/volumes.json"));
            machine.symlinks = serde_json::from_value(self.0["links"].clone()).unwrap();
            machine.images = serde_json::from_value(self.0["images"].clone()).unwrap();
            machine.packages = serde_json::from_value(self.0["packages"].clone()).unwrap();
            for unit in self.0["enabled"].as_array().unwrap() {
                machine.service(unit.as_str().unwrap()).enabled = true;
            }
            // The simulated systemd loads only the units that it has heard of.
            for path in self
                .files()
                .keys()
                .filter_map(|path| path.strip_prefix("/etc/systemd/system/"))
            {
                machine.service(path.split('/').next().unwrap().trim_end_matches(".d"));
            }
            machine.reload();
            for unit in self.0["enabled"].as_array().unwrap() {
                machine.stop(unit.as_str().unwrap());
                machine.start(unit.as_str().unwrap());
            }
        });
    }
}

fn settings(machine: &mut Machine) -> BTreeMap<String, String> {
    let is_setting = |path: &str| {
        ["/etc/", "/usr/", "/srv/", "/var/lib/kube"]
            .iter()
            .any(|folder| path.starts_with(folder))
    };
    let files = machine.files.iter().filter(|(path, _)| is_setting(path));
    files.map(|(path, content)| (path.clone(), content.text())).collect()
}

/// Asserts that for ten minutes no setting on the disk changes and nothing restarts, and that something is pending.
async fn is_left_alone(world: &World, node: &Instance) {
    let before = node.machine(settings);
    let pod_starts = node.machine(|machine| machine.pod_starts.clone());
    world.cloud(|cloud| cloud.faults.calls.clear());
    sleep(secs(600)).await;
    let mut after = node.machine(settings);
    // Nothing reads it until the controller manager is told to.
    after.retain(|path, _| before.contains_key(path) || path != paths::SIGNING_CERTIFICATE);
    for path in before.keys().chain(after.keys()) {
        assert_eq!(before.get(path), after.get(path), "{path}");
    }
    for action in ["systemd:Restart", "systemd:Stop", "systemd:Reload", "host:Kubeadm"] {
        assert_eq!(world.cloud(|cloud| cloud.faults.count(action)), 0, "{action}");
    }
    assert_eq!(node.machine(|machine| machine.pod_starts.clone()), pod_starts);
    let status = node.status();
    assert!(status.ready, "{:#?}", status.findings);
    node.comes_to_name(Code::ConfigPending, &["this agent would write other files"])
        .await;
}

async fn takes_the_new_files(node: &Instance) {
    let before = node.machine(settings);
    applies(node).await;
    let is_protection = |finding: &agent_model::status::FindingStatus| finding.code == Code::ProtectionPending.id();
    node.until(secs(1200), "convergence", |status| {
        status.ready && status.findings.iter().all(is_protection)
    })
    .await;
    assert_ne!(node.machine(settings), before);
    assert!(!node.apply().await.unwrap());
}

fn released_worker(world: &World) -> Instance {
    let node = world.worker();
    ReleasedDisk::of("worker").boot(&node);
    node
}

async fn a_worker_is_left_alone_until_apply(world: World) {
    let node = released_worker(&world);
    // The world's cluster is new, so the node has yet to get its pod CIDR from it.
    node.machine(|machine| machine.files.remove(paths::CNI_CONFIG));
    node.until(secs(120), "readiness", |status| status.ready).await;
    is_left_alone(&world, &node).await;
    let released = ReleasedDisk::of("worker").files();
    for path in [
        CONTAINERD_DROP_IN,
        KUBELET_DROP_IN,
        paths::KUBELET_CONFIG,
        paths::CNI_CONFIG,
    ] {
        assert_eq!(node.machine(|machine| machine.text(path)), Some(released[path].text()));
    }
    let pending = agent_core::admin::apply::pending(&node.ports(), paths::BOOT_CONFIG).await;
    let difference = pending.unwrap().unwrap().difference;
    assert!(difference.contains(&"+LimitNOFILE=1048576".into()), "{difference:#?}");
    takes_the_new_files(&node).await;
    assert!(
        node.machine(|machine| machine.text(CONTAINERD_DROP_IN))
            .unwrap()
            .contains("LimitNOFILE=1048576")
    );
}

/// A cluster's keys and volumes cannot come from a fixture, so this node is made first and then given the old files.
async fn a_control_plane_is_left_alone_until_apply(world: World) {
    let disk = ReleasedDisk::of("control-plane");
    world.manage_unprotected(&disk.config_text()).await;
    let mut node = world.member('a');
    node.until(secs(300), "readiness", |status| status.ready).await;
    node.kill_agent();
    node.machine(|machine| {
        for (path, mut content) in disk.files() {
            let is_manifest = path.starts_with(paths::STATIC_PODS) && path.ends_with(".yaml");
            if is_manifest {
                let present: Value = serde_json::from_slice(&machine.files[&path].bytes).unwrap();
                let mut released: Value = serde_json::from_slice(&content.bytes).unwrap();
                released["metadata"]["annotations"] = present["metadata"]["annotations"].clone();
                content.bytes = format!("{released:#}\n").into();
            }
            let is_generated = [
                paths::KUBEADM_CONFIG,
                paths::KUBELET_CONFIG,
                paths::CONTAINERD_CONFIG,
                SAVED_CONFIG,
            ]
            .contains(&&*path);
            if is_manifest || is_generated || path.starts_with("/etc/sys") || path.ends_with("/static-pods.json") {
                machine.files.insert(path, content);
            }
        }
        machine.files.remove(paths::SIGNING_CERTIFICATE);
        machine.files.remove(&format!("{}/rosters.json", paths::STATE));
        machine.files.remove("/etc/sysctl.d/05-bootstrap-agent.conf");
        machine.reload();
        for unit in ["containerd.service", "kubelet.service"] {
            machine.stop(unit);
            machine.start(unit);
        }
    });
    // The simulated kubelet acts only when something is asked of its machine.
    for _ in 0..10 {
        node.ports().disks.mounts().await.unwrap();
        sleep(secs(1)).await;
    }
    node.upgrade_agent();
    is_left_alone(&world, &node).await;
    let etcd = || {
        node.machine(|machine| machine.text("/etc/kubernetes/manifests/etcd-main.yaml"))
            .unwrap()
    };
    assert!(etcd().contains("etcd:3.5.24-0"));
    takes_the_new_files(&node).await;
    assert!(etcd().contains("etcd:3.5.33-0"));
}

fn released_kops_worker(world: &World) -> Instance {
    let disk = ReleasedDisk::of("kops-worker");
    world.kops();
    world.cloud(|cloud| cloud.store(kops::NODES, disk.config_text()));
    let node = world.kops_worker();
    disk.boot(&node);
    node
}

async fn a_kops_worker_is_left_alone_until_apply(world: World) {
    let node = released_kops_worker(&world);
    is_left_alone(&world, &node).await;
    takes_the_new_files(&node).await;
}

async fn a_kops_control_plane_is_left_alone_until_apply(world: World) {
    let disk = ReleasedDisk::of("kops-control-plane");
    world.kops();
    world.cloud(|cloud| cloud.store(kops::CONTROL_PLANE, disk.config_text()));
    let node = world.kops_control_plane('a');
    disk.boot(&node);
    is_left_alone(&world, &node).await;
    takes_the_new_files(&node).await;
}

async fn an_eks_node_is_left_alone_until_apply(world: World) {
    let node = world.eks_worker(eks::node_config(""));
    ReleasedDisk::of("eks").boot(&node);
    is_left_alone(&world, &node).await;
    assert_eq!(world.cloud(|cloud| cloud.faults.count("systemd:Start")), 0);
    takes_the_new_files(&node).await;
}

async fn kept_files_are_repaired_and_outlast_another_upgrade(world: World) {
    let mut node = released_worker(&world);
    node.until(secs(120), "readiness", |status| status.ready).await;
    let kept = node.machine(settings);
    node.machine(|machine| machine.write(CONTAINERD_DROP_IN, "[Service]\n"));
    sleep(secs(60)).await;
    assert_eq!(node.machine(settings), kept);
    node.upgrade_agent();
    is_left_alone(&world, &node).await;
    node.reboot();
    is_left_alone(&world, &node).await;
}

async fn a_file_that_is_broken_at_the_upgrade_is_repaired(world: World) {
    let node = released_worker(&world);
    node.machine(|machine| machine.write(paths::KUBELET_CONFIG, "{\"kind"));
    node.until(secs(120), "readiness", |status| status.ready).await;
    let config = node.machine(|machine| machine.text(paths::KUBELET_CONFIG)).unwrap();
    assert!(config.contains("KubeletConfiguration"), "{config}");
}

async fn a_new_extra_file_is_named_and_not_shown(world: World) {
    give_workers(&world, "files.\"/srv/keys.yaml\".content = \"unguessable\"");
    let mut node = world.worker();
    node.converges().await;
    node.machine(|machine| machine.write(&format!("{}/extras.json", paths::STATE), ""));
    node.upgrade_agent();
    node.comes_to_name(Code::ConfigPending, &["other files"]).await;
    let pending = agent_core::admin::apply::pending(&node.ports(), paths::BOOT_CONFIG).await;
    assert_eq!(pending.unwrap().unwrap().difference, ["--- /srv/keys.yaml"]);
}

async fn new_files_that_do_not_work_are_rolled_back(world: World) {
    let node = released_worker(&world);
    node.until(secs(120), "readiness", |status| status.ready).await;
    let kept = node.machine(settings);
    node.machine(|machine| machine.service("containerd.service").crashes_with = Some("limit refused".into()));
    assert!(node.apply_within(secs(60)).await.unwrap());
    sleep(secs(30)).await;
    assert_ne!(
        node.machine(|machine| machine.text(CONTAINERD_DROP_IN)).as_ref(),
        kept.get(CONTAINERD_DROP_IN)
    );
    sleep(secs(60)).await;
    node.machine(|machine| machine.service("containerd.service").crashes_with = None);
    node.until(secs(120), "readiness", |status| status.ready).await;
    node.comes_to_name(Code::ConfigRolledBack, &["those of an earlier one", "limit refused"])
        .await;
    assert_eq!(
        node.machine(|machine| machine.text(CONTAINERD_DROP_IN)).as_ref(),
        kept.get(CONTAINERD_DROP_IN)
    );
}

/// Puts the digest of kubelet's present files into its drop-in, as the agent that wrote them would have.
fn sign_kubelets_files(machine: &mut Machine) {
    let files = [
        "/var/lib/kubelet/kubelet.conf",
        "/etc/sysconfig/kubelet",
        "/var/lib/kubelet/credential-provider.conf",
        "/srv/kubernetes/ca.crt",
        "/etc/systemd/system/kubelet.service",
        "/etc/kubernetes/manifests/.bootstrap-agent",
    ];
    let digests = files.map(|path| sha256_hex(&machine.files[path].bytes) + path).concat();
    let drop_in = machine.text(KUBELET_DROP_IN).unwrap();
    let (head, settings) = drop_in.split_once("[Service]\n").unwrap();
    let (settings, _) = settings.split_once("Environment=").unwrap();
    let digest = sha256_hex(digests + settings);
    let signed = format!("{head}[Service]\n{settings}Environment=BOOTSTRAP_AGENT_INPUTS={digest:.16}\n");
    machine.write(KUBELET_DROP_IN, &signed);
}

async fn renewed_certificates_restart_kubelet_on_its_kept_files(world: World) {
    let disk = ReleasedDisk::of("kops-control-plane");
    world.kops();
    world.cloud(|cloud| cloud.store(kops::CONTROL_PLANE, disk.config_text()));
    let node = world.kops_control_plane('a');
    disk.boot(&node);
    let earlier_setting = "KUBELET_OF_AN_EARLIER_AGENT=1\n";
    node.machine(|machine| {
        let flags = machine.text("/etc/sysconfig/kubelet").unwrap();
        machine.write("/etc/sysconfig/kubelet", &(flags + earlier_setting));
        sign_kubelets_files(machine);
        machine.reload();
        machine.stop("kubelet.service");
        machine.start("kubelet.service");
    });
    is_left_alone(&world, &node).await;
    world.with(|state| state.clock_step = secs(400 * 86_400));
    sleep(secs(600)).await;
    assert!(node.is_ready());
    assert_ne!(
        node.machine(|machine| machine.text(KUBELET_DROP_IN)),
        Some(disk.files()[KUBELET_DROP_IN].text())
    );
    assert!(world.cloud(|cloud| cloud.faults.count("systemd:Restart")) > 0);
    assert!(
        node.machine(|machine| machine.text("/etc/sysconfig/kubelet"))
            .unwrap()
            .ends_with(earlier_setting)
    );
}

async fn an_agent_that_writes_the_same_files_has_nothing_pending(world: World) {
    world.manage(&example::with_extras(example::CONFIG)).await;
    world.cloud(|cloud| cloud.provide_extras(1, 'a'));
    let mut nodes = [world.member('a'), world.member('b'), world.worker()];
    nodes[2].give_instance_store(1);
    all_converge(&nodes).await;
    nodes.iter_mut().for_each(Instance::upgrade_agent);
    sleep(secs(60)).await;
    for node in &nodes {
        assert_eq!(node.status().findings, []);
        assert!(
            node.machine(|machine| machine.text(SAVED_CONFIG))
                .unwrap()
                .contains("\"first+\"")
        );
    }
}

async fn the_disk_is_full_at_the_upgrade(world: World) {
    world.cloud(|cloud| {
        _ = cloud
            .faults
            .refuse("files:Write", 0, "", "No space left on device")
            .on(SAVED_CONFIG)
    });
    let node = released_worker(&world);
    let before = node.machine(|machine| machine.text(CONTAINERD_DROP_IN));
    node.comes_to_name(Code::HostError, &["No space left"]).await;
    assert!(world.with(|state| state.cluster.nodes[&node.id].ready));
    assert_eq!(node.machine(|machine| machine.text(CONTAINERD_DROP_IN)), before);
    assert_eq!(
        node.status()
            .phases
            .iter()
            .filter(|phase| !phase.state.is_done())
            .count(),
        1
    );
}
