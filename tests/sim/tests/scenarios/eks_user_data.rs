//! EKS nodes whose user data has more than a NodeConfig, or one that cannot be used.

use crate::prelude::*;
use agent_sim::eks::{self, node_config};
use agent_sim::inputs::mime;

scenarios![
    nothing_starts_until_the_scripts_have_run,
    a_script_that_waits_for_the_agent_lets_it_go_on,
    a_script_that_writes_the_only_node_config_is_waited_for,
    an_image_without_cloud_init_waits_for_nothing,
    a_broken_drop_in_stops_a_new_node_and_not_one_that_has_joined,
    a_call_of_nodeadm_is_named,
    the_images_higher_limits_stay,
    flags_count_as_much_as_the_config,
    the_image_lacks_the_credential_provider,
];

const CLOUD_FINAL: &str = "cloud-final.service";
const DROP_IN: &str = "/etc/eks/nodeadm.d/50-late.yaml";
const TAINT: &str = "--register-with-taints=a=b:NoSchedule";

fn with_script(world: &World) -> Instance {
    let user_data = mime(&[
        ("text/x-shellscript", b"#!/bin/sh"),
        ("application/node.eks.aws", node_config("").as_bytes()),
    ]);
    world.eks_worker(String::from_utf8(user_data).unwrap())
}

fn set_cloud_init(node: &Instance, state: Option<&'static str>) {
    node.machine(|machine| machine.service(CLOUD_FINAL).busy_as = state);
}

fn running(node: &Instance) -> [bool; 2] {
    node.machine(|machine| ["containerd.service", "kubelet.service"].map(|unit| machine.is_up(unit)))
}

fn write_drop_in(node: &Instance, spec: &str) {
    let text = format!("apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\nspec: {spec}\n");
    node.machine(|machine| machine.write(DROP_IN, &text));
}

/// kubelet was started once, and with the drop-in.
fn assert_registered_with_the_taint(world: &World, node: &Instance) {
    assert!(
        node.machine(|machine| machine.text("/etc/eks/kubelet/environment"))
            .unwrap()
            .contains(TAINT)
    );
    assert_eq!(world.cloud(|cloud| cloud.faults.count("systemd:Restart")), 0);
}

async fn nothing_starts_until_the_scripts_have_run(world: World) {
    let mut node = with_script(&world);
    set_cloud_init(&node, Some("inactive"));
    sleep(secs(5)).await;
    set_cloud_init(&node, Some("activating"));
    node.names(Code::CloudInitAwaited, &["a script in the user data", "agent wait"])
        .await;
    assert_eq!(running(&node), [false; 2]);
    write_drop_in(&node, &format!("{{kubelet: {{flags: ['{TAINT}']}}}}"));
    set_cloud_init(&node, None);
    node.converges().await;
    assert_registered_with_the_taint(&world, &node);

    // systemd would start both by itself.
    set_cloud_init(&node, Some("activating"));
    node.reboot();
    sleep(secs(30)).await;
    assert_eq!(running(&node), [false; 2]);
    set_cloud_init(&node, None);
    node.converges().await;
}

async fn a_script_that_waits_for_the_agent_lets_it_go_on(world: World) {
    let mut node = with_script(&world);
    set_cloud_init(&node, Some("activating"));
    node.names(Code::CloudInitAwaited, &[]).await;
    // As `agent wait` does in a script.
    node.machine(|machine| machine.write(paths::SCRIPTS_DONE, ""));
    node.converges().await;
    node.restart_agent();
    node.converges().await;
}

async fn a_script_that_writes_the_only_node_config_is_waited_for(world: World) {
    let node = world.eks_worker("#!/bin/sh\n".into());
    node.machine(|machine| {
        machine.stop("containerd.service");
        machine.write("/etc/eks/nodeadm.d/00-cluster.yaml", &node_config(""));
    });
    set_cloud_init(&node, Some("activating"));
    node.names(Code::CloudInitAwaited, &[]).await;
    write_drop_in(&node, &format!("{{kubelet: {{flags: ['{TAINT}']}}}}"));
    set_cloud_init(&node, None);
    node.converges().await;
    assert_registered_with_the_taint(&world, &node);
}

async fn an_image_without_cloud_init_waits_for_nothing(world: World) {
    with_script(&world)
        .until(secs(30), "readiness", |status| status.ready)
        .await;
}

async fn a_broken_drop_in_stops_a_new_node_and_not_one_that_has_joined(world: World) {
    let mut node = world.eks_worker(node_config(""));
    write_drop_in(&node, "{kubelet: {flag: [--v=2]}}");
    node.names(
        Code::BootConfigInvalid,
        &[DROP_IN, "spec.kubelet.flag", "did you mean `flags`"],
    )
    .await;
    write_drop_in(&node, "");
    node.converges().await;
    sleep(secs(60)).await;

    write_drop_in(&node, "{kubelet: {flag: [--v=2]}}");
    node.reboot();
    node.until(secs(60), "readiness", |status| status.ready).await;
    node.names(Code::BootConfigInvalid, &["spec.kubelet.flag", "its last good config"])
        .await;
}

async fn a_call_of_nodeadm_is_named(world: World) {
    let node = world.eks_worker("#!/bin/sh\nnodeadm init -c file:///tmp/node.yaml\n".into());
    node.names(Code::BootConfigInvalid, &["nodeadm init", paths::NODE_CONFIGS])
        .await;
}

async fn the_images_higher_limits_stay(world: World) {
    let node = world.eks_worker(node_config(""));
    let keys = [
        "fs.inotify.max_user_instances",
        "vm.max_map_count",
        "net.ipv4.ip_local_reserved_ports",
    ];
    let images = keys
        .map(String::from)
        .into_iter()
        .zip(["128", "1048576", ""].map(String::from));
    node.machine(|machine| machine.sysctls.extend(images));
    node.converges().await;
    let [instances, mappings, ports] = node.machine(|machine| keys.map(|key| machine.sysctls[key].clone()));
    assert_eq!([instances, mappings], ["8192", "1048576"]);
    assert!(ports.contains("10250"));
}

async fn flags_count_as_much_as_the_config(world: World) {
    let node = world.eks_worker(node_config(
        "kubelet: {flags: [--hostname-override=mine, --fail-swap-on=false]}",
    ));
    node.machine(|machine| machine.swaps.push("/swap.img".into()));
    let status = node
        .until(secs(60), "the host", |status| {
            status.phases.iter().any(|it| it.detail.contains("sysctls set"))
        })
        .await;
    assert_eq!(status.node.name.as_deref(), Some("mine"));
    assert_eq!(node.machine(|machine| machine.swaps.len()), 1);
}

async fn the_image_lacks_the_credential_provider(world: World) {
    let provider = agent_frontends::machine_facts::ECR_PROVIDER[0];
    let node = world.eks_worker_by_cluster_toml(&eks::cluster_toml(""));
    node.machine(|machine| machine.files.remove(provider));
    node.names(Code::ConfigInvalid, &["ECR", provider]).await;
    node.machine(|machine| machine.write(provider, ""));
    node.converges().await;
}
