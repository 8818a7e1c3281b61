//! `agent doctor --image`.

use crate::prelude::*;
use agent_core::doctor::{Report, Verdict, image};
use agent_frontends::native::ClusterConfig;
use agent_sim::machine::Machine;

scenarios!(
    image_lacks_something,
    config_asks_for_more,
    image_has_been_a_node,
    prepared_containerd_is_enabled_again
);

const KERNEL: &str = "/lib/modules/6.12.0";
const PROGRAMS: &str = "runc iptables modprobe blkid mkfs.ext4 e2fsck debugfs resize2fs kubeadm ctr";

fn builder(world: &World) -> Instance {
    let mut node = world.worker();
    node.kill_agent();
    node.machine(|machine| {
        PROGRAMS
            .split(' ')
            .for_each(|name| machine.write(&format!("/usr/sbin/{name}"), "ELF"));
        machine.write("/usr/lib/systemd/system/bootstrap-agent.service", "[Service]\n");
        machine.write(&format!("{KERNEL}/kernel/fs/overlayfs/overlay.ko.xz"), "");
        let loadable = "kernel/fs/overlayfs/overlay.ko.xz:\nkernel/net/br_netfilter.ko.xz: kernel/net/bridge.ko.xz\n";
        machine.write(&format!("{KERNEL}/modules.dep"), loadable);
        machine.write(
            &format!("{KERNEL}/modules.builtin"),
            "kernel/drivers/nvme/host/nvme.ko\n",
        );
        machine.write("/lib/modules/6.1.0-removed/modules.dep", "");
    });
    node
}

async fn report(node: &Instance, config: Option<&ClusterConfig>) -> Report {
    image::examine(&node.ports(), config).await
}

async fn is_fit(world: &World, node: &Instance) {
    let report = report(node, None).await;
    assert_eq!(report.count(Verdict::Fine), report.checks.len(), "{report:#?}");
    world.with(agent_sim::State::note_cleared);
}

async fn image_lacks_something(world: World) {
    type Spoil = fn(&mut Machine);
    let cases: [(Spoil, Code, &str); 8] = [
        (
            |it| _ = it.programs.remove("containerd"),
            Code::ProgramMissing,
            "containerd is not installed",
        ),
        (
            |it| _ = it.programs.remove("kubelet"),
            Code::ProgramMissing,
            "kubelet is not installed",
        ),
        (
            |it| _ = it.files.remove("/usr/sbin/runc"),
            Code::ProgramMissing,
            "lacks runc",
        ),
        (
            |it| it.write("/etc/systemd/system/containerd.service", ""),
            Code::UnitMasked,
            "containerd.service",
        ),
        (
            |it| _ = it.plugins.remove("/opt/cni/bin/portmap"),
            Code::CniPluginUnusable,
            "portmap",
        ),
        (
            |it| it.write(&format!("{KERNEL}/modules.dep"), "a/overlay.ko:"),
            Code::ProgramMissing,
            "lacks br_netfilter",
        ),
        (
            |it| it.write(&format!("{KERNEL}/modules.builtin"), "a/nvme-core.ko"),
            Code::ProgramMissing,
            "lacks nvme",
        ),
        (
            |it| it.write("/lib/modules/6.13.0/kernel/a.ko", ""),
            Code::ProgramMissing,
            "the kernel 6.13.0 lacks",
        ),
    ];
    for (spoil, code, words) in cases {
        let node = builder(&world);
        is_fit(&world, &node).await;
        node.machine(spoil);
        let report = report(&node, None).await;
        assert!(report.has_errors(), "{words}");
        world.expect(&report.findings[0], code, &[words]);
    }
    let outside =
        ["metadata:", "s3:", "ec2:", "systemd:"].map(|service| world.cloud(|cloud| cloud.faults.count(service)));
    assert_eq!(outside, [0; 4]);
}

async fn config_asks_for_more(world: World) {
    let (node, workers) = (builder(&world), "[groups.nodes]");
    for (from, to, words) in [
        (workers, "[groups.nodes]\nkernel_modules = [\"ip_vs\"]", "lacks ip_vs"),
        ("[etcd.events]", "[etcd.events]\nfilesystem = \"xfs\"", "lacks mkfs.xfs"),
    ] {
        let report = report(&node, Some(&parsed(&example::CONFIG.replace(from, to)))).await;
        assert!(report.has_errors());
        world.expect(&report.findings[0], Code::ProgramMissing, &[words]);
    }
    node.machine(|machine| machine.programs.remove("kubelet"));
    let report = report(&node, Some(&parsed(&example::with_extras(example::CONFIG)))).await;
    assert!(!report.has_errors(), "{report:#?}");
    world.expect(&report.findings[0], Code::ProgramMissing, &["kubelet", "`binaries`"]);
}

async fn image_has_been_a_node(world: World) {
    let mut node = builder(&world);
    node.restart_agent();
    node.converges().await;
    node.kill_agent();
    let used = report(&node, None).await;
    assert!(used.has_errors());
    world.expect(
        &used.findings[0],
        Code::ImageNotClean,
        &[paths::STATE, paths::KUBECONFIG, paths::KUBELET_PKI],
    );

    let node = builder(&world);
    node.machine(|machine| machine.write("/etc/machine-id", "0123456789abcdef0123456789abcdef\n"));
    let shared = report(&node, None).await;
    assert!(!shared.has_errors());
    world.expect(&shared.findings[0], Code::ImageNotClean, &["truncate -s 0"]);
    node.machine(|machine| machine.write("/etc/machine-id", ""));
    is_fit(&world, &node).await;
}

async fn prepared_containerd_is_enabled_again(world: World) {
    let node = builder(&world);
    let drop_in = agent_model::render::drop_in_path("containerd.service");
    node.machine(|machine| machine.write(&drop_in, "[Service]\n"));
    is_fit(&world, &node).await;
    let link = "/etc/systemd/system/multi-user.target.wants/containerd.service";
    node.machine(|machine| machine.write(link, "[Service]\n"));
    let report = report(&node, None).await;
    world.expect(
        &report.findings[0],
        Code::ImageNotClean,
        &["systemctl disable containerd"],
    );
}
