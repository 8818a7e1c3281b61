//! New versions of Kubernetes, and of the agent.

use crate::prelude::*;
use agent_core::admin::publish::examine;

scenarios!(
    nodes_are_replaced_one_by_one,
    minor_version_is_skipped,
    workers_are_too_old,
    etcd_goes_forward_one_minor_version_at_a_time
);

fn config(version: &str) -> String {
    example::CONFIG.replace("1.34.3", version)
}

/// From an image with this kubelet.
fn launch(world: &World, group: &str, zone: char, version: &str) -> Instance {
    let node = world.launch(group, zone);
    node.machine(|machine| {
        machine
            .programs
            .insert("kubelet".into(), format!("Kubernetes v{version}"))
    });
    node
}

async fn refusal(world: &World, version: &str) -> Option<String> {
    let ((ports, store), text) = (world.operator(), config(version));
    examine(&ports, &store, &parsed(&text), text.as_bytes(), &Default::default())
        .await
        .err()
        .map(|why| why.to_string())
}

async fn old_control_planes(world: &World) -> [Instance; 3] {
    world.manage(&config("1.33.4")).await;
    let nodes = ['a', 'b', 'c'].map(|zone| launch(world, "control-plane", zone, "1.33.4"));
    all_converge(&nodes).await;
    nodes
}

async fn nodes_are_replaced_one_by_one(world: World) {
    let mut nodes = old_control_planes(&world).await;
    let add_ons = || {
        let workload = world.with(|state| state.cluster.objects[agent_sim::cluster::KUBE_PROXY].clone());
        workload["spec"]["template"]["spec"]["containers"][0]["image"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    publish(&world, example::CONFIG).await;
    for (node, zone) in nodes.iter_mut().zip(['a', 'b', 'c']) {
        assert_eq!(add_ons(), "k8s/kube-proxy:v1.33.4");
        assert!(
            refusal(&world, "1.35.0")
                .await
                .unwrap()
                .contains("control plane's 1.33.4")
        );
        std::mem::replace(node, world.member(zone)).terminate();
        node.converges().await;
        sleep(secs(400)).await;
    }
    assert_eq!(
        (add_ons(), refusal(&world, "1.35.0").await),
        ("k8s/kube-proxy:v1.34.3".into(), None)
    );
}

async fn minor_version_is_skipped(world: World) {
    let [a, _b, _c] = old_control_planes(&world).await;
    world.cloud(|cloud| cloud.store("cluster.toml", config("1.35.0")));
    a.terminate();
    let node = world.member('a');
    node.comes_to_name(Code::VersionSkew, &["1.35.0", "1.33.4", "one minor version at a time"])
        .await;
    assert!(!node.machine(|machine| machine.pods.contains_key("kube-apiserver")));
    publish(&world, example::CONFIG).await;
    node.comes_to_name(Code::CanaryAwaited, &["control-plane"]).await;
    pass_the_canaries(&world);
    node.converges().await;
}

async fn workers_are_too_old(world: World) {
    world.with(|state| state.cluster.version = "v1.33.4".into());
    let (_nodes, worker) = (old_control_planes(&world).await, launch(&world, "nodes", 'a', "1.30.9"));
    sleep(secs(500)).await;
    assert!(
        refusal(&world, "1.34.3")
            .await
            .unwrap()
            .contains("oldest kubelet, 1.30.9")
    );
    assert_eq!(refusal(&world, "1.33.5").await, None);
    worker.terminate();
    sleep(secs(500)).await;
    assert_eq!(refusal(&world, "1.34.3").await, None);
}

async fn etcd_goes_forward_one_minor_version_at_a_time(world: World) {
    let with_tag = |tag: &str| {
        let image = format!("[etcd.main]\nimage = \"registry.test:5000/etcd:{tag}\"");
        etcd_only().replace("[etcd.main]", &image)
    };
    let (ports, store) = world.operator();
    let refusal = async |tag: &str| {
        let text = with_tag(tag);
        let examined = examine(&ports, &store, &parsed(&text), text.as_bytes(), &Default::default()).await;
        examined.err().map(|why| why.to_string())
    };
    world.manage(&with_tag("3.6.5-0")).await;
    assert_eq!(refusal("3.5.30-0").await, None, "nothing has run yet");
    let nodes = ['a', 'b', 'c'].map(|zone| world.launch("etcd", zone));
    all_converge(&nodes).await;
    assert!(refusal("3.5.30-0").await.unwrap().contains("cannot go back"));
    let pinned = format!("v3.8.0@sha256:{}", "0".repeat(64));
    assert!(refusal(&pinned).await.unwrap().contains("to 3.7 first"));
    for tag in ["3.6.4-0", "v3.7.1", "custom"] {
        assert_eq!(refusal(tag).await, None, "{tag}");
    }
}
