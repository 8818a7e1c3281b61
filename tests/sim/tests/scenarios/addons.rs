//! Add-ons, secrets and the labels that only the control plane may set.

use crate::prelude::*;
use agent_core::admin::{addons, secrets};
use agent_core::report::bundle;
use agent_sim::cluster::{COREDNS, KUBE_PROXY};
use serde_json::{Value, json};

scenarios!(
    manifests_are_applied_changed_and_pruned,
    nothing_is_pruned_while_an_object_fails,
    what_the_agent_did_not_create_is_never_pruned,
    the_applier_dies_halfway,
    a_stalled_applier_never_undoes_a_newer_set,
    a_damaged_set_prunes_nothing,
    what_is_deleted_comes_back_unless_it_is_turned_off,
    an_upgrade_changes_only_images,
    kube_proxy_is_configured_and_unconfigured,
    a_secret_is_awaited_taken_and_changed,
    a_worker_gets_only_its_own_groups_labels,
    a_gpu_node_lacks_its_runtime,
);

const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";

fn object(api_version: &str, kind: &str, name: &str) -> Value {
    json!({ "apiVersion": api_version, "kind": kind, "metadata": { "name": name } })
}

fn config_map(name: &str, value: &str) -> Value {
    let mut config_map = object("v1", "ConfigMap", name);
    config_map["data"] = json!({ "key": value });
    config_map
}

async fn publish_addons(world: &World, settings: &str, objects: &[Value]) {
    let (ports, store) = world.operator();
    let config = parsed(&format!("{}[addons]\n{settings}", example::with_one_member()));
    let change = addons::examine(&ports, &store, &config, objects).await.unwrap();
    change.unwrap().upload(&ports, &store).await.unwrap();
}

fn found(world: &World, path: &str) -> Option<Value> {
    world.with(|state| state.cluster.objects.get(path).cloned())
}

fn value_of(world: &World, name: &str) -> Option<String> {
    let config_map = found(world, &format!("{CONFIG_MAPS}/{name}"))?;
    config_map["data"]["key"].as_str().map(String::from)
}

async fn cluster_with(world: &World, objects: &[Value]) -> Instance {
    world.manage(&example::with_one_member()).await;
    publish_addons(world, "", objects).await;
    let node = world.member('a');
    node.converges().await;
    sleep(secs(30)).await;
    node
}

async fn manifests_are_applied_changed_and_pruned(world: World) {
    let mut definition = object(
        "apiextensions.k8s.io/v1",
        "CustomResourceDefinition",
        "widgets.example.com",
    );
    definition["spec"] = json!({ "group": "example.com", "names": { "kind": "Widget" } });
    let kept = [
        definition,
        object("v1", "Namespace", "tools"),
        object("v1", "PersistentVolumeClaim", "data"),
    ];
    let widget = object("example.com/v1", "Widget", "a");
    let _node = cluster_with(&world, &[&[widget, config_map("a", "1")], &kept[..]].concat()).await;
    let widget = "/apis/example.com/v1/namespaces/default/widgets/a";
    assert!(found(&world, widget).is_some());
    // Once each, since the CRD came first.
    assert_eq!(
        world.cloud(|cloud| cloud
            .faults
            .calls
            .iter()
            .filter(|call| call.target.contains("fieldManager"))
            .count()),
        5
    );

    // The same object under another spelling is not pruned.
    let mut changed = config_map("a", "2");
    changed["metadata"]["namespace"] = "default".into();
    publish_addons(&world, "", &[changed]).await;
    sleep(secs(60)).await;
    assert_eq!((value_of(&world, "a"), found(&world, widget)), (Some("2".into()), None));
    for path in [
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/widgets.example.com",
        "/api/v1/namespaces/tools",
        "/api/v1/namespaces/default/persistentvolumeclaims/data",
    ] {
        assert!(found(&world, path).is_some(), "{path}");
    }
    world.cloud(|cloud| cloud.faults.calls.clear());
    sleep(secs(900)).await;
    assert_eq!(world.cloud(|cloud| cloud.faults.changes().len()), 0);
}

async fn nothing_is_pruned_while_an_object_fails(world: World) {
    let node = cluster_with(&world, &[config_map("old", "1")]).await;
    publish_addons(
        &world,
        "",
        &[object("example.com/v1", "Widget", "a"), config_map("new", "1")],
    )
    .await;
    node.comes_to_name(Code::AddonFailing, &["Widget/a", "no such kind"])
        .await;
    assert!(node.is_ready() && value_of(&world, "old").is_some() && value_of(&world, "new").is_some());
    world.with(|state| state.cluster.objects.remove(&format!("{CONFIG_MAPS}/new")));
    node.until(secs(300), "its return", |_| value_of(&world, "new").is_some())
        .await;
    publish_addons(&world, "", &[]).await;
    node.converges().await;
    sleep(secs(30)).await;
    assert_eq!((value_of(&world, "old"), value_of(&world, "new")), (None, None));
}

async fn what_the_agent_did_not_create_is_never_pruned(world: World) {
    let _node = cluster_with(&world, &[]).await;
    world.with(|state| {
        state
            .cluster
            .objects
            .insert(format!("{CONFIG_MAPS}/theirs"), config_map("theirs", "1"))
    });
    for objects in [vec![config_map("theirs", "2")], Vec::new()] {
        publish_addons(&world, "", &objects).await;
        sleep(secs(60)).await;
        assert_eq!(value_of(&world, "theirs").unwrap(), "2");
    }
}

/// Has one of three control planes apply `first`, and stall at `second`.
async fn stalled_applier(world: &World) -> ([Instance; 3], usize) {
    let nodes = three_control_planes(world).await;
    let stall = Effect::Stall {
        after_effect: true,
        time: secs(600),
    };
    world.cloud(|cloud| {
        _ = cloud
            .faults
            .inject("api:Change", stall)
            .on("/configmaps/second?")
            .once()
    });
    publish_addons(
        world,
        "",
        &["first", "second", "third"].map(|name| config_map(name, "old")),
    )
    .await;
    nodes[0]
        .until(secs(60), "the stall", |_| value_of(world, "second").is_some())
        .await;
    let record = found(
        world,
        "/api/v1/namespaces/kube-system/configmaps/bootstrap-agent-addons",
    )
    .unwrap();
    let applier = nodes
        .iter()
        .position(|node| record["data"]["claimed-by"] == *node.id)
        .unwrap();
    (nodes, applier)
}

async fn the_applier_dies_halfway(world: World) {
    let (mut nodes, applier) = stalled_applier(&world).await;
    nodes[applier].kill_agent();
    publish_addons(&world, "", &[config_map("third", "new")]).await;
    sleep(secs(400)).await;
    assert_eq!(
        ["first", "second", "third"].map(|name| value_of(&world, name)),
        [None, None, Some("new".into())]
    );
}

async fn a_stalled_applier_never_undoes_a_newer_set(world: World) {
    let (_nodes, _) = stalled_applier(&world).await;
    publish_addons(&world, "", &[config_map("third", "new")]).await;
    let mut values = Vec::new();
    for _ in 0..900 {
        values.extend(value_of(&world, "third"));
        sleep(secs(1)).await;
    }
    values.dedup();
    assert!(
        values.ends_with(&["new".into()]) && !values.starts_with(&["new".into(), "old".into()]),
        "{values:?}"
    );
}

async fn a_damaged_set_prunes_nothing(world: World) {
    let node = cluster_with(&world, &[config_map("a", "1")]).await;
    let newer = [config_map("a", "2")];
    publish_addons(&world, "", &newer).await;
    let key = agent_clients::addons::key_of_set(&agent_clients::addons::pack(&newer).unwrap().sha256);
    world.cloud(|cloud| cloud.store(&key, ""));
    node.comes_to_name(Code::AddonFailing, &["cannot be read"]).await;
    assert_eq!(value_of(&world, "a").unwrap(), "1");
    publish_addons(&world, "", &newer).await;
    node.until(secs(120), "the new value", |_| value_of(&world, "a").unwrap() == "2")
        .await;
}

async fn what_is_deleted_comes_back_unless_it_is_turned_off(world: World) {
    let _node = cluster_with(&world, &[config_map("a", "1")]).await;
    for path in [KUBE_PROXY, COREDNS, &format!("{CONFIG_MAPS}/a")] {
        world.with(|state| state.cluster.objects.remove(path)).unwrap();
        sleep(secs(240)).await;
        assert!(found(&world, path).is_some(), "{path}");
    }
    // Someone's own CoreDNS, under the same name.
    world.with(|state| {
        state
            .cluster
            .objects
            .insert(COREDNS.into(), json!({ "metadata": { "uid": "theirs" } }))
    });
    publish_addons(&world, "kube_proxy = false\ncoredns = false", &[]).await;
    sleep(secs(600)).await;
    assert!(found(&world, KUBE_PROXY).is_none() && found(&world, COREDNS).is_some());
}

async fn an_upgrade_changes_only_images(world: World) {
    let config = example::with_one_member() + "[addons]\nkube_proxy = false\n";
    world.manage(&config).await;
    let node = world.member('a');
    node.converges().await;
    let container = "/spec/template/spec/containers/0";
    world.with(|state| {
        state
            .cluster
            .objects
            .get_mut(COREDNS)
            .unwrap()
            .pointer_mut(container)
            .unwrap()["memory"] = "1Gi".into()
    });
    publish(&world, &config.replace("1.34.3", "1.34.4")).await;
    applies(&node).await;
    let expected = json!({ "name": "coredns", "image": "k8s/coredns/coredns:v1.34.4", "memory": "1Gi" });
    assert_eq!(found(&world, COREDNS).unwrap().pointer(container), Some(&expected));
    assert_eq!(found(&world, KUBE_PROXY), None);
}

async fn kube_proxy_is_configured_and_unconfigured(world: World) {
    let _node = cluster_with(&world, &[]).await;
    let mut templates = vec![found(&world, KUBE_PROXY).unwrap()["spec"].clone()];
    for (settings, mode) in [
        ("kube_proxy_config.mode = 'nftables'", json!("nftables")),
        ("", json!("")),
    ] {
        publish_addons(&world, settings, &[]).await;
        sleep(secs(60)).await;
        let config_map = found(&world, "/api/v1/namespaces/kube-system/configmaps/kube-proxy").unwrap();
        let config: Value = serde_json::from_str(config_map["data"]["config.conf"].as_str().unwrap()).unwrap();
        assert_eq!(
            (&config["mode"], &config["clusterCIDR"]),
            (&mode, &json!("100.96.0.0/11"))
        );
        templates.push(found(&world, KUBE_PROXY).unwrap()["spec"].clone());
    }
    templates.dedup();
    assert_eq!(templates.len(), 3, "each change restarts its pods");
}

async fn a_secret_is_awaited_taken_and_changed(world: World) {
    const FILE: &str = "/etc/systemd/system/kubelet.service.d/licence.conf";
    let settings = format!(
        "[containerd.logins]\n'mirror.example.com'.secret = 'login'\n[groups.nodes.files]\n{FILE:?}.secret = 'licence'\n"
    );
    world.manage(&(example::with_one_member() + &settings)).await;
    let (ports, store) = world.operator();
    let set =
        async |name: &str, value: &str| secrets::set(&ports, &store, &name.parse().unwrap(), value.as_bytes()).await;
    assert!(set("login", "s3cr3t").await.is_err());
    set("login", "me:s3cr3t-password\n").await.unwrap();
    let [control_plane, mut worker] = [world.member('a'), world.worker()];
    worker
        .comes_to_name(Code::StoreObjectMissing, &["agent cluster secret set licence"])
        .await;
    set("licence", "# first s3cr3t").await.unwrap();
    worker.converges().await;
    let file = worker.machine(|machine| machine.files[FILE].clone());
    assert_eq!((file.text(), file.mode), ("# first s3cr3t".into(), 0o600));
    let login = "bWU6czNjcjN0LXBhc3N3b3Jk";
    assert!(
        worker
            .machine(|machine| machine.text(paths::CONTAINERD_CONFIG))
            .unwrap()
            .contains(login)
    );
    assert!(world.cloud(|cloud| {
        cloud
            .caller(&control_plane.id)
            .get_object("example-state/demo/secrets/licence")
            .is_err()
    }));

    set("licence", "# second s3cr3t").await.unwrap();
    worker.restart_agent();
    worker
        .comes_to_name(Code::ConfigPending, &["new value of licence"])
        .await;
    let pending = agent_core::admin::apply::pending(&worker.ports(), paths::BOOT_CONFIG).await;
    let difference = pending.unwrap().unwrap().difference;
    let entries = bundle::collect(&worker.ports(), paths::BOOT_CONFIG, Vec::new()).await;
    let shown = format!("{difference:?} {entries:?} {:?}", worker.status());
    assert!(
        shown.contains("licence.conf") && !shown.contains("s3cr3t") && !shown.contains(login),
        "{shown}"
    );
    applies(&worker).await;
    assert_eq!(worker.machine(|machine| machine.text(FILE)).unwrap(), "# second s3cr3t");
}

async fn a_worker_gets_only_its_own_groups_labels(world: World) {
    let other = "[groups.trusted]\nrole = 'worker'\nlabels.'node-restriction.kubernetes.io/trusted' = 'yes'\n";
    let config = example::with_one_member().replace("team = ", "'node-role.kubernetes.io/worker' = '', team = ");
    world.manage(&(config + other)).await;
    // Its user data claims the other group, and its role is that of `nodes`.
    let impostor = world.launch_with("nodes", 'a', example::user_data("trusted"));
    let nodes = [world.member('a'), world.worker()];
    all_converge(&nodes).await;
    sleep(secs(60)).await;
    world.with(|state| {
        assert_eq!(
            state.cluster.nodes[&nodes[1].id].labels,
            json!({ "node-role.kubernetes.io/worker": "" })
        );
        assert!(!state.cluster.nodes.contains_key(&impostor.id));
    });
}

async fn a_gpu_node_lacks_its_runtime(world: World) {
    const RUNTIME: &str = "/usr/bin/nvidia-container-runtime";
    give_workers(&world, "gpu = 'nvidia'");
    let node = world.worker();
    node.names(Code::ProgramMissing, &[RUNTIME]).await;
    node.machine(|machine| machine.write(RUNTIME, "#!/bin/sh"));
    node.converges().await;
    let config = node.machine(|machine| machine.text(paths::CONTAINERD_CONFIG)).unwrap();
    assert!(
        config.contains("default_runtime_name = \"nvidia\"") && config.contains(RUNTIME),
        "{config}"
    );
}
