//! The API servers, and what they do for the cluster: names, add-ons, tokens, routes and cleaning up.

use crate::prelude::*;
use agent_model::pki::Certificate;
use agent_sim::machine::API_SERVER;

scenarios!(
    healthy_cluster_raises_nothing_and_is_left_alone,
    add_ons_are_installed_once_per_version,
    installer_dies_halfway,
    tokens_overlap,
    load_balancer_and_no_dns,
    placeholder_is_replaced,
    dedicated_etcd,
    addresses_change,
    certificates_are_renewed,
    scheduler_does_not_start,
    kubeadm_fails,
    terminated_worker_is_cleaned_up,
    cloud_controller_does_the_cleaning,
    route_table_has_no_tag,
    route_table_is_full,
    node_claims_anothers_range,
    nodes_that_started_together_renew_on_different_days,
    cluster_info_is_deleted_during_the_install,
    nodes_are_listed_only_when_a_watch_cannot_tell,
);

async fn one_node(world: &World, config: &str) -> Instance {
    world.manage(config).await;
    let node = world.member('a');
    node.converges().await;
    node
}

async fn healthy_cluster_raises_nothing_and_is_left_alone(world: World) {
    world.manage(example::CONFIG).await;
    world.cloud(|cloud| (cloud.route53.sync_delay, cloud.ec2.latency, cloud.ec2.lag) = (secs(60), secs(10), secs(3)));
    let (mut nodes, worker) = (['a', 'b', 'c'].map(|zone| world.member(zone)), world.worker());
    for _ in 0..180 {
        nodes.iter().for_each(|node| assert_eq!(node.status().findings, []));
        sleep(secs(1)).await;
    }
    assert!(nodes.iter().chain([&worker]).all(|node| node.status().ready));
    assert_eq!(world.cloud(|cloud| cloud.working_routes().len()), 4);
    assert!(
        nodes[0]
            .machine(|machine| machine.text(paths::KUBECONFIG))
            .unwrap()
            .contains("https://127.0.0.1:6443")
    );
    world.cloud(|cloud| cloud.faults.calls.clear());
    nodes.iter_mut().for_each(Instance::restart_agent);
    sleep(secs(400)).await;
    assert_eq!(world.cloud(|cloud| format!("{:?}", cloud.faults.changes())), "[]");
    assert!(nodes.iter().all(|node| node.status().ready));
}

async fn add_ons_are_installed_once_per_version(world: World) {
    let mut nodes = three_control_planes(&world).await;
    let runs = || {
        world.with(|state| {
            state
                .cluster
                .kubeadm_runs
                .iter()
                .filter(|phase| phase.starts_with("upload-config"))
                .cloned()
                .collect::<Vec<_>>()
        })
    };
    assert_eq!(runs(), ["upload-config v1.34.3"]);
    let discovery =
        world.with(|state| state.cluster.objects["/api/v1/namespaces/kube-public/configmaps/cluster-info"].to_string());
    assert!(
        discovery.contains(&example::record("api")) && !discovery.contains("127.0.0.1"),
        "{discovery}"
    );
    for (index, zone, version) in [(0, 'a', "1.34.5"), (1, 'b', "1.34.4")] {
        publish(&world, &example::CONFIG.replace("1.34.3", version)).await;
        pass_the_canaries(&world);
        std::mem::replace(&mut nodes[index], world.member(zone)).terminate();
        nodes[index].converges().await;
    }
    assert_eq!(runs(), ["upload-config v1.34.3", "upload-config v1.34.5"]);
}

async fn installer_dies_halfway(world: World) {
    world.manage(example::CONFIG).await;
    world.cloud(|cloud| {
        _ = cloud
            .faults
            .inject("host:Kubeadm", Effect::Freeze { after_effect: true })
            .on("upload-config")
            .once()
    });
    let mut nodes = Vec::from(['a', 'b', 'c'].map(|zone| world.member(zone)));
    nodes[0]
        .until(secs(120), "the claim", |_| world.cloud(|cloud| cloud.faults.hits == 1))
        .await;
    let caller = world.cloud(|cloud| {
        cloud
            .faults
            .calls
            .iter()
            .find(|call| call.target == "upload-config")
            .unwrap()
            .caller
            .clone()
    });
    nodes
        .remove(nodes.iter().position(|node| node.id == caller).unwrap())
        .terminate();
    nodes[0].comes_to_name(Code::AddonsAwaited, &[&caller]).await;
    all_converge(&nodes).await;
    assert!(world.cloud(|cloud| cloud.stored("join/token").is_some()));
}

async fn tokens_overlap(world: World) {
    world.manage_unprotected(&example::with_one_member()).await;
    let node = world.member('a');
    node.until(secs(300), "readiness", |status| status.ready).await;
    let token = || {
        world
            .cloud(|cloud| cloud.stored("join/token"))
            .unwrap()
            .trim()
            .to_owned()
    };
    let works = |token: &str, later| world.with(|state| state.cluster.accepts_token(token, state.now() + secs(later)));
    let (first, worker) = (token(), world.worker());
    world.with(|state| state.cluster.approves_certificates = false);
    worker.names(Code::CertificateNotIssued, &[]).await;
    world.with(|state| state.clock_step += secs(3600));
    sleep(secs(90)).await;
    assert!(token() != first && works(&first, 3000) && !works(&first, 3600) && works(&token(), 7000));
    assert!(
        worker
            .machine(|machine| machine.text(paths::BOOTSTRAP_KUBECONFIG))
            .unwrap()
            .contains(&token())
    );
    world.with(|state| state.cluster.approves_certificates = true);
    worker.converges().await;
}

async fn load_balancer_and_no_dns(world: World) {
    let config = example::with_one_member().replace("[dns]\nzone = \"demo.example.com\"", "");
    let node = one_node(
        &world,
        &config.replace("api.internal.demo.example.com:6443", "nlb.elb.amazonaws.com"),
    )
    .await;
    world.worker().converges().await;
    assert_eq!(
        world.cloud(|cloud| cloud.faults.count("route53:") + cloud.faults.count("dns:")),
        0
    );
    let config = node.machine(|machine| machine.text(paths::KUBEADM_CONFIG)).unwrap();
    assert!(
        config.contains("\"bindPort\": 6443") && config.contains("nlb.elb.amazonaws.com:443"),
        "{config}"
    );
}

async fn placeholder_is_replaced(world: World) {
    let name = example::record("api");
    world.manage(&example::with_one_member()).await;
    world.cloud(|cloud| cloud.route53.first_zone().set(&name, "A", &["192.0.2.9"]));
    let node = world.member('a');
    node.names(Code::RecordForeign, &[&name, "192.0.2.9"]).await;
    assert_eq!(world.cloud(|cloud| cloud.stored("join/token")), None);
    world.cloud(|cloud| cloud.route53.first_zone().set(&name, "A", &["203.0.113.123"]));
    node.converges().await;
    assert_eq!(
        world.cloud(|cloud| cloud.route53.first_zone().listed(&name, "A")),
        [node.address()]
    );
}

async fn dedicated_etcd(world: World) {
    world.manage(&etcd_only()).await;
    let first = world.member('a');
    first.names(Code::EtcdNoQuorum, &["no member has founded"]).await;
    let [a, b, c] = ['a', 'b', 'c'].map(|zone| world.launch("etcd", zone));
    first.converges().await;
    let secret = first
        .machine(|machine| machine.text("/etc/kubernetes/pki/ca.key"))
        .unwrap();
    assert!(a.machine(|machine| {
        machine
            .files
            .values()
            .all(|file| !file.text().contains(secret.lines().nth(2).unwrap()))
    }));
    a.terminate();
    let (a, second) = (world.launch("etcd", 'a'), world.member('b'));
    all_converge(&[a, c]).await;
    second.converges().await;
    b.terminate();
    sleep(secs(60)).await;
    assert_eq!(
        (
            first.status().ready,
            first.machine(|machine| machine.pod_starts[API_SERVER])
        ),
        (true, 1)
    );
    first.terminate();
    sleep(secs(400)).await;
    assert_eq!(
        world.cloud(|cloud| cloud.route53.first_zone().listed(&example::record("api"), "A")),
        [second.address()]
    );
}

async fn addresses_change(world: World) {
    let mut node = one_node(
        &world,
        &example::with_one_member().replace("[dns]", "[dns]\napi_public = true"),
    )
    .await;
    let listed = |name: &str| world.cloud(|cloud| cloud.route53.first_zone().listed(name, "A"));
    let certificate =
        |node: &Instance, name: &str| node.machine(|machine| machine.text(&format!("{}/{name}.crt", paths::PKI)));
    let (server, member) = (certificate(&node, "apiserver"), certificate(&node, "etcd/member"));
    world.cloud(|cloud| cloud.instances.get_mut(&node.id).unwrap().public_ipv4 = "198.51.100.7".parse().ok());
    sleep(secs(120)).await;
    node.converges().await;
    assert_eq!(
        [listed("api.demo.example.com"), listed(&example::record("api"))],
        [["198.51.100.7".to_owned()], [node.address()]]
    );
    assert!(certificate(&node, "apiserver") != server && certificate(&node, "etcd/member") == member);
    assert_eq!(node.machine(|machine| machine.pod_starts[API_SERVER]), 1);

    world.cloud(|cloud| cloud.instances.get_mut(&node.id).unwrap().ipv4 = "172.20.7.7".parse().unwrap());
    node.reboot();
    node.converges().await;
    assert_ne!(certificate(&node, "etcd/member"), member);
    assert_eq!(listed(&example::record("api")), ["172.20.7.7"]);
}

async fn certificates_are_renewed(world: World) {
    let node = one_node(&world, &example::with_one_member()).await;
    world.with(|state| state.clock_step += secs(300 * 86_400));
    sleep(secs(120)).await;
    node.converges().await;
    let soon = world.with(|state| state.now()) + secs(300 * 86_400);
    node.machine(|machine| {
        let is_ours = |path: &str| !path.starts_with(paths::STATE) && path != paths::KUBELET_SERVING_PAIR[1];
        let issued = machine
            .files
            .iter()
            .filter(|(path, _)| path.ends_with(".crt") && is_ours(path));
        let ends: Vec<_> = issued
            .map(|(_, file)| Certificate::parse(&file.text()).unwrap().not_after)
            .collect();
        assert!(ends.len() > 10 && ends.iter().all(|end| *end > soon));
        assert_eq!(
            ["etcd-main", API_SERVER, "kube-scheduler"].map(|pod| machine.pod_starts[pod]),
            [1, 1, 2]
        );
    });
}

async fn scheduler_does_not_start(world: World) {
    world.manage(&example::with_one_member()).await;
    let node = world.member('a');
    node.machine(|machine| {
        machine
            .broken_pods
            .insert("kube-scheduler".into(), "unknown flag: --fast".into())
    });
    node.comes_to_name(Code::StaticPodFailing, &["kube-scheduler", "unknown flag: --fast"])
        .await;
    node.machine(|machine| machine.broken_pods.clear());
    node.converges().await;
}

async fn kubeadm_fails(world: World) {
    world.manage(&example::with_one_member()).await;
    world.cloud(|cloud| {
        _ = cloud
            .faults
            .refuse("host:Kubeadm", 1, "", "this version of kubeadm only supports")
    });
    let node = world.member('a');
    node.names(Code::ProgramMissing, &["kubeadm is not installed"]).await;
    node.machine(|machine| machine.programs.insert("kubeadm".into(), "v1.34.3".into()));
    node.comes_to_name(Code::KubeadmFails, &["control-plane all", "only supports"])
        .await;
    heals(&world, &node).await;
}

fn nodes_and_routes(world: &World) -> (usize, usize) {
    world.with(|state| {
        (
            state.cluster.nodes.len(),
            state.cloud.vpc.routes.values().flatten().count(),
        )
    })
}

async fn terminated_worker_is_cleaned_up(world: World) {
    let _node = one_node(&world, &example::with_one_member()).await;
    let [gone, mut stopped] = [world.worker(), world.worker()];
    gone.converges().await;
    sleep(secs(30)).await;
    assert_eq!(nodes_and_routes(&world), (3, 3));
    gone.terminate();
    stopped.power_off();
    // As after a restore from an old snapshot, or just after a launch.
    world.with(|state| state.cluster.nodes.insert("i-0unknown".into(), Default::default()));
    sleep(secs(120)).await;
    assert_eq!(nodes_and_routes(&world), (3, 2));
    sleep(secs(600)).await;
    assert_eq!(nodes_and_routes(&world), (2, 2));
}

async fn cloud_controller_does_the_cleaning(world: World) {
    world
        .manage(&example::with_one_member().replace("[dns]", "cloud_provider = \"external\"\n[dns]"))
        .await;
    let (node, worker) = (world.member('a'), world.worker());
    worker.comes_to_name(Code::CloudControllerAwaited, &[]).await;
    worker.terminate();
    sleep(secs(120)).await;
    assert_eq!((nodes_and_routes(&world), node.status().findings.len()), ((2, 0), 1));
}

async fn route_table_has_no_tag(world: World) {
    world.manage(&example::with_one_member()).await;
    let (tags, node) = (
        world.cloud(|cloud| std::mem::take(&mut cloud.vpc.tags)),
        world.member('a'),
    );
    node.names(Code::RouteTableMissing, &["kubernetes.io/cluster/demo.example.com"])
        .await;
    world.cloud(|cloud| cloud.vpc.tags = tags);
    node.converges().await;
}

async fn route_table_is_full(world: World) {
    let node = one_node(&world, &example::with_one_member()).await;
    world.cloud(|cloud| cloud.vpc.quota = 3);
    let worker = world.worker();
    node.names(Code::RouteRefused, &[&worker.id, "RouteLimitExceeded"])
        .await;
    let range = "100.96.1.0/24".parse().unwrap();
    world.cloud(|cloud| (cloud.vpc.quota, _) = (500, cloud.vpc.routes.insert(range, None)));
    node.comes_to_name(Code::RouteRefused, &["something other than an instance"])
        .await;
    world.cloud(|cloud| cloud.vpc.routes.remove(&range));
    node.converges().await;
    assert_eq!(world.cloud(|cloud| cloud.working_routes().len()), 2);
}

async fn node_claims_anothers_range(world: World) {
    let _node = one_node(&world, &example::with_one_member()).await;
    let mut thief = world.worker();
    thief.converges().await;
    thief.power_off();
    sleep(secs(30)).await;
    let routes = world.cloud(|cloud| cloud.vpc.routes.clone());
    for range in ["100.96.0.0/24", "100.96.0.0/25", "100.96.0.0/12", "10.0.0.0/8"] {
        world.with(|state| state.cluster.nodes.get_mut(&thief.id).unwrap().pod_cidr = Some(range.into()));
        sleep(secs(30)).await;
        assert_eq!(world.cloud(|cloud| cloud.vpc.routes.clone()), routes, "{range}");
    }
}

async fn nodes_that_started_together_renew_on_different_days(world: World) {
    let nodes = three_control_planes(&world).await;
    let renewed = || {
        nodes
            .iter()
            .filter(|node| node.machine(|it| it.pod_starts["kube-scheduler"] > 1))
            .count()
    };
    world.with(|state| state.clock_step += secs(205 * 86_400));
    let mut counts = Vec::new();
    for _ in 0..40 {
        world.with(|state| state.clock_step += secs(86_400));
        sleep(secs(60)).await;
        counts.push(renewed());
    }
    counts.dedup();
    assert!(matches!(counts[..], [0, _, .., 3]), "{counts:?}");
}

async fn cluster_info_is_deleted_during_the_install(world: World) {
    const CLUSTER_INFO: &str = "/api/v1/namespaces/kube-public/configmaps/cluster-info";
    // Only where there are tokens does kubeadm write it before the agent does.
    world.manage_unprotected(&example::with_one_member()).await;
    let stall = Effect::Stall {
        after_effect: false,
        time: secs(5),
    };
    world.cloud(|cloud| _ = cloud.faults.inject("api:Change", stall).on(CLUSTER_INFO).once());
    let node = world.member('a');
    let delete = || world.with(|state| state.cluster.objects.remove(CLUSTER_INFO));
    node.until(secs(300), "cluster-info", |_| delete().is_some()).await;
    node.until(secs(300), "readiness", |status| status.ready).await;
    assert!(delete().is_some_and(|info| info["data"]["kubeconfig"].as_str().unwrap().contains("api.internal")));
}

async fn nodes_are_listed_only_when_a_watch_cannot_tell(world: World) {
    let _node = one_node(&world, &example::with_one_member()).await;
    let add = |name: String, kubelet: &str| {
        let node = agent_sim::cluster::KubeNode {
            ready: true,
            kubelet: kubelet.into(),
            ..Default::default()
        };
        world.lock().cluster.nodes.insert(name, node);
    };
    let after_a_while = async || {
        world.cloud(|cloud| cloud.faults.calls.clear());
        sleep(secs(200)).await;
        world.cloud(|cloud| {
            let calls = cloud.faults.calls.iter();
            let listings = calls.filter(|call| call.target == "/api/v1/nodes?limit=50&continue=");
            let versions: serde_json::Value = serde_json::from_str(&cloud.stored("versions.json").unwrap()).unwrap();
            (
                listings.count(),
                versions["oldest_kubelet"].as_str().unwrap().to_owned(),
            )
        })
    };
    // More than one watch can hold.
    (0..3000).for_each(|number| add(format!("n{number}"), "v1.34.3"));
    add("old".into(), "v1.33.0");
    assert_eq!(after_a_while().await, (0, "1.33.0".into()));
    world.lock().cluster.nodes.remove("old");
    assert_eq!(after_a_while().await, (0, "1.34.3".into()));

    world.lock().cluster.node_changes.forget();
    add("older".into(), "v1.32.0");
    assert_eq!(after_a_while().await, (1, "1.32.0".into()));
}
