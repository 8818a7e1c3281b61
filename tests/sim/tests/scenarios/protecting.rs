//! A cluster from before the protections takes them, and the control plane keeps them.

use crate::prelude::*;
use agent_core::protect::{self, Plan};
use agent_core::report::fleet;
use agent_model::protections::{Protection, Protections};
use agent_sim::machine::API_SERVER;
use serde_json::json;

scenarios!(
    a_running_cluster_takes_every_protection,
    workloads_in_the_way_are_named_first,
    encryption_waits_for_every_api_server,
    a_stopped_control_plane_holds_up_encryption,
    a_node_without_the_agent_holds_up_proofs,
    a_webhook_refuses_one_secret,
    an_api_server_that_refuses_writes_still_restarts,
    a_replaced_control_plane_follows_the_store,
    the_marks_are_lost,
    a_mark_is_from_a_newer_agent,
    turning_encryption_off_keeps_the_key,
    api_servers_restart_one_at_a_time,
    an_api_server_does_not_come_back,
    a_changed_file_restarts_only_its_pod,
    publish_is_given_another_service_range,
);

const NETWORK_POLICY_GUARD: &str =
    "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings/bootstrap-agent-network-policy-guard";

async fn protect_allowing(world: &World, allowed: &[Protection]) -> Result<Plan, String> {
    // Time for the nodes' reports.
    sleep(secs(30)).await;
    let (ports, store) = world.operator();
    let fleet = fleet::survey(&ports, &store, None).await.unwrap();
    let planned = protect::plan(&ports, &store, &fleet, &allowed.iter().copied().collect()).await;
    let plan = planned.map_err(|why| why.to_string())?;
    plan.carry_out(&ports, &store).await.unwrap();
    Ok(plan)
}

async fn protect(world: &World) -> Plan {
    let unforeseeable = [Protection::KubeletHardening, Protection::ShortTokens];
    protect_allowing(world, &unforeseeable).await.unwrap()
}

async fn become_ready(nodes: &[Instance]) {
    for node in nodes {
        node.until(secs(600), "readiness", |status| status.ready).await;
    }
}

async fn unprotected_cluster(world: &World) -> [Instance; 4] {
    world.manage_unprotected(example::CONFIG).await;
    let nodes = [world.member('a'), world.member('b'), world.member('c'), world.worker()];
    become_ready(&nodes).await;
    nodes
}

fn encrypts(node: &Instance) -> Option<bool> {
    node.machine(|machine| machine.pods[API_SERVER].encrypts)
}

fn starts(node: &Instance, pod: &str) -> u32 {
    node.machine(|machine| machine.pod_starts[pod])
}

async fn a_running_cluster_takes_every_protection(world: World) {
    for group in ["control-plane", "nodes"] {
        give_released_policy(&world, group);
    }
    let nodes = unprotected_cluster(&world).await;
    world.with(|state| state.cluster.plain_secrets.insert("default/password".into()));
    nodes[0]
        .comes_to_name(
            Code::ProtectionPending,
            &["secrets-encryption", "agent cluster protect"],
        )
        .await;
    for node in &nodes {
        node.comes_to_name(Code::PolicyOutdated, &[]).await;
    }
    let refusal = protect_allowing(&world, &[]).await.unwrap_err();
    assert!(refusal.contains("nothing was switched on"), "{refusal}");

    world.cloud(|cloud| cloud.iam.given.clear());
    sleep(secs(300)).await;
    let second_round = [Protection::NoJoinToken, Protection::SecretsEncryption];
    assert!(protect(&world).await.waiting.keys().eq(&second_round));
    nodes[3]
        .until(secs(400), "the news", |status| !status.findings.is_empty())
        .await;
    // A worker that is launched before any control plane has taken anything.
    let early = world.worker();
    early.converges().await;
    assert!(!early.machine(|machine| machine.files.contains_key(paths::KUBELET_CERTIFICATE)));
    for node in &nodes {
        applies(node).await;
    }
    assert_eq!(protect(&world).await.ready, Protections::from(second_round));
    for node in &nodes[..3] {
        applies(node).await;
    }
    all_converge(&nodes).await;
    assert!(!nodes[3].apply().await.unwrap());
    assert!(nodes[..3].iter().all(|node| encrypts(node) == Some(true)));
    world.with(|state| {
        assert_eq!(state.cluster.plain_secrets.len(), 0);
        assert!(state.cluster.objects.contains_key(NETWORK_POLICY_GUARD));
        assert!(!state.cluster.objects.keys().any(|path| path.contains("autoapprove")));
        assert!(state.cloud.stored("join/token").unwrap().starts_with("none"));
    });
    // The plain text is still in each member's free pages, and so in the backups.
    sleep(secs(1800)).await;
    assert_eq!(world.with(|state| state.etcd.database.defragmented.len()), 3);
}

async fn workloads_in_the_way_are_named_first(world: World) {
    world.manage_unprotected(&example::with_one_member()).await;
    world.with(|state| {
        let objects = &mut state.cluster.objects;
        let labels = json!({ "pod-security.kubernetes.io/enforce": "privileged" });
        let pods = ["exporter: host namespaces"];
        for (name, labels) in [
            ("monitoring", json!({})),
            ("kube-system", json!({})),
            ("storage", labels),
        ] {
            let namespace = json!({ "metadata": { "name": name, "labels": labels }, "violations": pods });
            objects.insert(format!("/api/v1/namespaces/{name}"), namespace);
        }
        let policy = json!({ "metadata": { "name": "deny-all", "namespace": "shop" } });
        objects.insert("/apis/networking.k8s.io/v1/networkpolicies/deny-all".into(), policy);
        let binding =
            json!({ "metadata": { "name": "discovery" }, "subjects": [{ "name": "system:unauthenticated" }] });
        objects.insert(
            "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/discovery".into(),
            binding,
        );
    });
    let node = [world.member('a')];
    become_ready(&node).await;
    let waiting = protect_allowing(&world, &[]).await.unwrap().waiting;
    for (protection, words) in [
        (
            Protection::PodSecurity,
            "in namespace monitoring, exporter: host namespaces",
        ),
        (Protection::NetworkPolicyGuard, "NetworkPolicy shop/deny-all"),
        (Protection::LimitedAnonymous, "role binding discovery"),
        (Protection::KubeletHardening, "seccomp"),
    ] {
        let reasons = &waiting[&protection];
        assert!(reasons.len() == 2 && reasons[0].contains(words), "{reasons:?}");
    }
    let plan = protect_allowing(&world, &[Protection::PodSecurity]).await.unwrap();
    assert_eq!(plan.ready, Protections::from([Protection::PodSecurity]));
}

async fn encryption_waits_for_every_api_server(world: World) {
    let [a, b, c, _worker] = unprotected_cluster(&world).await;
    protect(&world).await;
    applies(&a).await;
    applies(&b).await;
    let is_waiting = async || {
        let plan = protect_allowing(&world, &Protection::ALL).await.unwrap();
        plan.waiting[&Protection::SecretsEncryption][0].contains(&c.id)
    };
    assert!(is_waiting().await);
    // On trial, it could still go back to a config without the key.
    assert!(c.apply().await.unwrap());
    assert!(is_waiting().await);
}

async fn a_stopped_control_plane_holds_up_encryption(world: World) {
    let [a, b, mut c, _worker] = unprotected_cluster(&world).await;
    protect(&world).await;
    applies(&a).await;
    applies(&b).await;
    c.power_off();
    world.cloud(|cloud| cloud.instances.get_mut(&c.id).unwrap().state = "stopped");
    assert!(protect(&world).await.waiting[&Protection::SecretsEncryption][0].contains(&c.id));
}

async fn a_node_without_the_agent_holds_up_proofs(world: World) {
    let _nodes = unprotected_cluster(&world).await;
    let stranger = agent_sim::cluster::KubeNode {
        ready: true,
        ..Default::default()
    };
    world.with(|state| state.cluster.nodes.insert("joined-by-kubeadm".into(), stranger));
    sleep(secs(300)).await;
    let reasons = &protect(&world).await.waiting[&Protection::NodeCertificates];
    assert!(
        reasons[0].contains("5 Nodes are Ready and only 4 report"),
        "{reasons:?}"
    );
}

async fn a_webhook_refuses_one_secret(world: World) {
    world.manage(&example::with_one_member()).await;
    world.with(|state| state.cluster.plain_secrets = ["default/guarded".into(), "default/other".into()].into());
    world.cloud(|cloud| {
        _ = cloud
            .faults
            .refuse("api:Change", 403, "Forbidden", "no")
            .on("/secrets/guarded")
    });
    let node = world.member('a');
    sleep(secs(1800)).await;
    world.with(|state| {
        assert!(state.cluster.plain_secrets.iter().eq(["default/guarded"]));
        assert_eq!(state.etcd.database.defragmented.len(), 1);
    });
    heals(&world, &node).await;
    assert!(world.with(|state| state.cluster.plain_secrets.is_empty()));
}

async fn an_api_server_that_refuses_writes_still_restarts(world: World) {
    world.manage(&example::with_one_member()).await;
    let node = world.member('a');
    node.converges().await;
    world.cloud(|cloud| {
        _ = cloud
            .faults
            .refuse("api:Change", 403, "Forbidden", "no")
            .on("/configmaps")
    });
    publish(
        &world,
        &(example::with_one_member() + "[control_plane.api_server_flags]\nv = 2\n"),
    )
    .await;
    assert!(node.apply_within(secs(900)).await.unwrap());
    node.until(secs(300), "its restart", |_| starts(&node, API_SERVER) == 2)
        .await;
}

async fn a_replaced_control_plane_follows_the_store(world: World) {
    let [a, b, c, _worker] = unprotected_cluster(&world).await;
    a.terminate();
    let a = [world.member('a')];
    become_ready(&a).await;
    assert_eq!(encrypts(&a[0]), None);
    protect(&world).await;
    b.terminate();
    let b = [world.member('b')];
    become_ready(&b).await;
    assert_eq!([encrypts(&b[0]), encrypts(&c)], [Some(false), None]);
}

async fn the_marks_are_lost(world: World) {
    let [a, b, _c] = three_control_planes(&world).await;
    world.cloud(|cloud| cloud.objects.retain(|key, _| !key.contains("/protections/")));
    assert!(!a.apply().await.unwrap());
    b.terminate();
    let b = [world.member('b')];
    become_ready(&b).await;
    assert_eq!(encrypts(&b[0]), Some(false));
    assert!(
        world
            .cloud(|cloud| cloud.stored("join/token"))
            .unwrap()
            .starts_with("none")
    );
}

async fn a_mark_is_from_a_newer_agent(world: World) {
    world.manage(&example::with_one_member()).await;
    world.cloud(|cloud| cloud.store("protections/novelty", "on"));
    let node = world.member('a');
    node.names(Code::ConfigInvalid, &["novelty", "newer agent"]).await;
    world.cloud(|cloud| cloud.unstore("protections/novelty"));
    node.converges().await;
}

async fn turning_encryption_off_keeps_the_key(world: World) {
    world.manage(&example::with_one_member()).await;
    let node = world.member('a');
    node.converges().await;
    let off = "[protections]\nsecrets_encryption = false\nnetwork_policy_guard = false\n";
    publish(&world, &(example::with_one_member() + off)).await;
    applies(&node).await;
    node.converges().await;
    assert_eq!(encrypts(&node), Some(false));
    assert!(world.with(|state| !state.cluster.objects.contains_key(NETWORK_POLICY_GUARD)));
}

fn with_api_flag() -> String {
    example::CONFIG.to_owned() + "[control_plane.api_server_flags]\nv = 2\n"
}

async fn api_servers_restart_one_at_a_time(world: World) {
    let nodes = three_control_planes(&world).await;
    publish(&world, &with_api_flag()).await;
    for node in &nodes {
        assert!(node.apply_within(secs(900)).await.unwrap());
    }
    for _ in 0..2400 {
        let serving = nodes
            .iter()
            .filter(|node| node.machine(|machine| machine.runs(API_SERVER)));
        assert!(serving.count() >= 2);
        sleep(secs(1) / 4).await;
    }
    all_converge(&nodes).await;
    assert_eq!(nodes.each_ref().map(|node| starts(node, API_SERVER)), [2; 3]);
}

async fn an_api_server_does_not_come_back(world: World) {
    let [a, b, _c] = three_control_planes(&world).await;
    publish(&world, &with_api_flag()).await;
    a.machine(|machine| machine.broken_pods.insert(API_SERVER.into(), "no".into()));
    assert!(a.apply_within(secs(900)).await.unwrap());
    sleep(secs(30)).await;
    assert!(b.apply_within(secs(900)).await.unwrap());
    sleep(secs(120)).await;
    b.comes_to_name(Code::ApiRestartAwaited, &[&a.id]).await;
    assert_eq!(starts(&b, API_SERVER), 1);
    a.machine(|machine| machine.broken_pods.clear());
    b.until(secs(600), "its restart", |_| starts(&b, API_SERVER) == 2).await;
    b.converges().await;
}

async fn a_changed_file_restarts_only_its_pod(world: World) {
    const FILE: &str = "/etc/kubernetes/scheduler.yaml";
    let config = |content: &str| {
        let files =
            format!("[control_plane]\nscheduler_flags.config = {FILE:?}\nfiles.{FILE:?}.content = {content:?}\n");
        example::with_one_member() + &files
    };
    world.manage(&config("one")).await;
    let node = world.member('a');
    node.converges().await;
    publish(&world, &config("two")).await;
    applies(&node).await;
    let pods = [API_SERVER, "kube-controller-manager", "kube-scheduler"];
    assert_eq!(pods.map(|pod| starts(&node, pod)), [1, 1, 2]);
    assert_eq!(node.machine(|machine| machine.text(FILE)).unwrap(), "two");
}

/// The referee would object to the upload.
async fn publish_is_given_another_service_range(world: World) {
    let _nodes = three_control_planes(&world).await;
    let ((ports, store), text) = (
        world.operator(),
        example::CONFIG.replace("100.64.0.0/13", "10.96.0.0/12"),
    );
    match agent_core::admin::publish::examine(&ports, &store, &parsed(&text), text.as_bytes(), &Default::default())
        .await
    {
        Ok(change) => change
            .upload(&ports, &store, &parsed(&text), text.as_bytes())
            .await
            .unwrap(),
        Err(refusal) => assert!(refusal.to_string().contains("--allow cluster.service_cidr")),
    }
    assert_eq!(
        world.cloud(|cloud| cloud.stored("cluster.toml")).unwrap(),
        example::CONFIG
    );
}
