//! Healthy boots, the config, and leaving a converged node alone.

use crate::prelude::*;
use agent_core::Agent;
use agent_engine::Step as Planned;
use agent_model::status::State;

scenarios!(
    healthy_boots_raise_no_warning,
    restart_of_a_converged_node_changes_nothing,
    reboot_without_aws,
    plan_lists_changes_and_makes_none,
    no_user_data,
    misspelt_user_data,
    broken_config_is_corrected,
    unknown_group,
    new_config_stays_pending,
    image_made_from_a_joined_node,
    kubelet_of_another_node_and_another_tool,
    state_from_a_newer_agent,
    newer_agent_rejects_the_kept_config,
    etcd_role_runs_kubelet_standalone,
);

async fn healthy_boots_raise_no_warning(world: World) {
    // As slow as AWS is on an ordinary day.
    world.cloud(|cloud| (cloud.route53.sync_delay, cloud.ec2.latency, cloud.ec2.lag) = (secs(60), secs(10), secs(3)));
    let nodes = [world.member('a'), world.member('b'), world.member('c'), world.worker()];
    for _ in 0..600 {
        nodes.iter().for_each(|node| assert_eq!(node.status().findings, []));
        sleep(secs(1) / 2).await;
    }
    assert_eq!(nodes.each_ref().map(|node| node.status().ready), [true; 4]);
    assert_eq!(
        nodes
            .each_ref()
            .map(|node| node.status().node.member.unwrap_or_default()),
        ["a", "b", "c", ""]
    );
    nodes[3].machine(|machine| {
        assert!(
            !machine.files.contains_key(paths::BOOTSTRAP_KUBECONFIG),
            "the token was left on disk"
        );
        assert!(
            machine
                .text(paths::KUBELET_CONFIG)
                .unwrap()
                .contains(paths::RESOLVED_UPSTREAMS)
        );
        let original = format!("{}/originals-v1{}", paths::STATE, paths::CONTAINERD_CONFIG);
        assert_eq!(machine.text(&original).as_deref(), Some("version = 2\n"));
    });
}

async fn restart_of_a_converged_node_changes_nothing(world: World) {
    let mut nodes = [world.member('a'), world.worker()];
    for node in &nodes {
        node.converges().await;
    }
    assert!(world.cloud(|cloud| cloud.faults.changes().len()) > 30);
    world.cloud(|cloud| cloud.faults.calls.clear());
    nodes.iter_mut().for_each(Instance::restart_agent);
    sleep(secs(3600)).await;
    assert!(nodes.iter().all(|node| node.status().ready));
    world.cloud(|cloud| {
        assert_eq!(cloud.faults.changes(), Vec::<&agent_sim::faults::Call>::new());
        let calls = cloud.faults.count("ec2:") + cloud.faults.count("route53:");
        assert!(
            (2..=4).contains(&calls),
            "each looks at its address check once or twice, and not {calls} times"
        );
        assert!(cloud.faults.count("systemd:GetUnit") > 100, "it has stopped looking");
    });
}

async fn reboot_without_aws(world: World) {
    let mut node = world.member('a');
    node.converges().await;
    world.cloud(|cloud| {
        ["s3:", "ec2:", "route53:"].map(|service| _ = cloud.faults.inject(service, Effect::Drop(Step::Tcp)))
    });
    node.reboot();
    node.until(secs(20), "readiness", |status| status.ready).await;
    assert_eq!(node.machine(|machine| machine.mounts.len()), 2);
}

async fn plan_lists_changes_and_makes_none(world: World) {
    let mut node = world.member('a');
    node.kill_agent();
    let plan = async |node: &Instance| Agent::new(node.ports(), paths::BOOT_CONFIG, 0).plan().await;
    let changes = |step: Planned| {
        if let Planned::Changes(changes) = step {
            changes
        } else {
            Vec::new()
        }
    };
    let foreseen: Vec<String> = plan(&node)
        .await
        .into_iter()
        .flat_map(|planned| changes(planned.step))
        .collect();
    for change in [
        "attach vol-",
        "load the module br_netfilter",
        "restart containerd.service",
        "start kubelet.service",
    ] {
        assert!(
            foreseen.iter().any(|it| it.starts_with(change)),
            "{change} is not among {foreseen:#?}"
        );
    }
    assert_eq!(world.cloud(|cloud| cloud.faults.changes().len()), 0);
    node.restart_agent();
    node.converges().await;
    assert!(
        plan(&node)
            .await
            .iter()
            .all(|planned| matches!(planned.step, Planned::Ready(_) | Planned::Skipped))
    );
}

async fn no_user_data(world: World) {
    let node = world.worker();
    world.cloud(|cloud| cloud.instances.get_mut(&node.id).unwrap().user_data = None);
    node.names(Code::NoBootConfig, &["user data: none", paths::BOOT_CONFIG])
        .await;
    assert!(
        node.status().phases[1..]
            .iter()
            .all(|phase| phase.state == State::Blocked)
    );
    node.machine(|machine| machine.write(paths::BOOT_CONFIG, &example::boot_config("nodes")));
    node.converges().await;
}

async fn misspelt_user_data(world: World) {
    let node = world.worker();
    let user_data = example::boot_config("nodes").replace("group", "grop");
    world.cloud(|cloud| cloud.instances.get_mut(&node.id).unwrap().user_data = Some(user_data.into()));
    node.names(Code::BootConfigInvalid, &["user data:2", "did you mean `group`?"])
        .await;
    node.machine(|machine| machine.write(paths::BOOT_CONFIG, &example::boot_config("nodes")));
    node.converges().await;
}

async fn broken_config_is_corrected(world: World) {
    world.cloud(|cloud| cloud.edit_config("maxPods", "maxPod"));
    let node = world.worker();
    node.names(
        Code::ConfigInvalid,
        &[
            "cluster.toml:33",
            "groups.nodes.kubelet.maxPod",
            "did you mean `maxPods`?",
        ],
    )
    .await;
    world.cloud(|cloud| cloud.edit_config("maxPod", "maxPods"));
    node.converges().await;
}

async fn unknown_group(world: World) {
    let node = world.launch("node", 'a');
    node.names(Code::ConfigInvalid, &["no group `node`", "group = \"nodes\""])
        .await;
}

async fn new_config_stays_pending(world: World) {
    let mut node = world.worker();
    node.converges().await;
    world.cloud(|cloud| cloud.edit_config("maxPods = 58", "maxPods = 99"));
    world.cloud(|cloud| cloud.faults.calls.clear());
    node.restart_agent();
    node.names(Code::ConfigPending, &["in use: sha256", "in the store: sha256"])
        .await;
    world.cloud(|cloud| cloud.store("cluster.toml", "version = 2"));
    let status = node
        .until(secs(400), "the warning", |status| {
            status.findings[0].code == "config-invalid"
        })
        .await;
    assert!(status.ready && status.findings[0].summary.contains("the agent is the stale side"));
    assert_eq!(world.cloud(|cloud| cloud.faults.changes().len()), 0);

    world.cloud(|cloud| cloud.store("cluster.toml", example::CONFIG.replace("58", "99")));
    node.machine(|machine| machine.files.remove("/var/lib/bootstrap-agent/config.json"));
    node.restart_agent();
    node.converges().await;
    assert!(
        node.machine(|machine| machine.text(paths::KUBELET_CONFIG))
            .unwrap()
            .contains("\"maxPods\": 99")
    );
    assert_eq!(world.cloud(|cloud| cloud.faults.count("systemd:Restart")), 1);
}

async fn image_made_from_a_joined_node(world: World) {
    let original = world.member('a');
    original.converges().await;
    let clone = world.clone_of(&original, 'b');
    assert_eq!(clone.converges().await.node.member.as_deref(), Some("b"));
    assert!(clone.machine(|machine| machine.files.values().all(|file| !file.text().contains(&original.id))));
}

async fn kubelet_of_another_node_and_another_tool(world: World) {
    let node = world.worker();
    node.machine(|machine| {
        machine.write(
            paths::KUBELET_CERTIFICATE,
            &agent_sim::certificate("system:node:other", std::time::UNIX_EPOCH + secs(4_000_000_000)),
        );
        machine.write(paths::KUBECONFIG, "{}");
    });
    node.names(Code::KubeletIdentityForeign, &["system:node:other", &node.id])
        .await;
    assert_eq!(
        node.ports().systemd.unit("kubelet.service").await.unwrap().active_state,
        "inactive"
    );
    node.machine(|machine| {
        [paths::KUBECONFIG, paths::KUBELET_CERTIFICATE].map(|path| machine.files.remove(path).unwrap())
    });
    node.converges().await;
}

async fn state_from_a_newer_agent(world: World) {
    let (node, path) = (world.member('a'), "/var/lib/bootstrap-agent/slot.json");
    node.machine(|machine| {
        machine.write(
            path,
            &format!(r#"{{"format": 2, "instance_id": "{}", "record": 1}}"#, node.id),
        )
    });
    node.names(Code::StateUnreadable, &[path, "format 2"]).await;
    node.machine(|machine| machine.files.remove(path));
    node.converges().await;
}

async fn newer_agent_rejects_the_kept_config(world: World) {
    let (mut node, path) = (world.worker(), "/var/lib/bootstrap-agent/config.json");
    node.converges().await;
    node.machine(|machine| machine.write(path, &machine.text(path).unwrap().replace("maxPods", "retiredField")));
    world.cloud(|cloud| cloud.faults.calls.clear());
    node.restart_agent();
    node.names(Code::StateUnreadable, &["retiredField"]).await;
    assert_eq!(world.cloud(|cloud| cloud.faults.changes().len()), 0);
}

async fn etcd_role_runs_kubelet_standalone(world: World) {
    world.cloud(|cloud| cloud.edit_config("[groups.nodes]", "[groups.etcd]\nrole = \"etcd\"\n[groups.nodes]"));
    let (etcd, control_plane) = (world.launch("etcd", 'a'), world.member('b'));
    assert_eq!(etcd.converges().await.node.member.as_deref(), Some("a"));
    assert_eq!(control_plane.converges().await.node.member, None);
    assert_eq!(
        world.with(|state| state.cluster.nodes.keys().cloned().collect::<Vec<_>>()),
        [control_plane.id]
    );
    assert!(world.cloud(|cloud| {
        !cloud
            .faults
            .calls
            .iter()
            .any(|call| call.caller == etcd.id && call.target.ends_with("token"))
    }));
}

/// `UPDATE=1` rewrites the picture.
#[test]
fn the_picture_in_the_docs_is_the_graph() {
    const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/architecture.md");
    const START: &str = "```mermaid\nflowchart TD\n";
    let links = agent_sim::simulate(1, async |world| {
        Agent::new(world.worker().ports(), paths::BOOT_CONFIG, 0).links()
    });
    let line = |link: &agent_engine::Link| {
        let mut sources = link.sources.clone();
        sources.sort();
        sources.dedup();
        let arrow = if sources.is_empty() { "" } else { " --> " };
        format!("  {}{arrow}{}\n", sources.join(" & "), link.phase)
    };
    let picture: String = links.iter().map(line).collect();
    let page = std::fs::read_to_string(PAGE).unwrap();
    let (before, rest) = page.split_once(START).unwrap();
    let (shown, after) = rest.split_once("```").unwrap();
    if std::env::var_os("UPDATE").is_some() {
        std::fs::write(PAGE, format!("{before}{START}{picture}```{after}")).unwrap();
    } else {
        assert_eq!(shown, picture, "run the tests with UPDATE=1");
    }
}
