//! `agent cluster rollout`, in place and by replacement, and what new instances take meanwhile.

use crate::prelude::*;
use agent_core::admin::secrets;
use agent_core::operations::rollout::{self, Options, Share};
use agent_model::text::sha256_hex;
use agent_sim::example::{BAD_FLAG, CONFIG};
use agent_sim::operations::{put_pod, with_a_drain};
use tokio::time::timeout;

scenarios!(
    a_setting_reaches_every_node_and_drains_none,
    a_bad_config_stops_at_each_groups_canary,
    an_empty_groups_first_instance_is_its_canary,
    a_budget_holds_up_a_drain_and_is_named,
    a_persons_cordon_stays,
    two_cannot_run_at_once,
    publishing_stops_a_rollout,
    a_new_secret_needs_a_canary_too,
    a_member_that_is_down_stops_it,
    a_bad_replacement_halts_and_heals,
    an_upgrade_checks_first,
    a_node_that_it_cannot_reach_is_named,
    a_node_that_cannot_drain_is_replaced,
    a_resumed_replacement_checks_the_quorum_again,
    a_spot_notice_drains,
    a_termination_hook_waits_for_the_drain,
);

const REPLACE: fn() -> Options = || Options {
    replace: true,
    ..Options::default()
};

fn with_setting() -> String {
    CONFIG.replace("maxPods = 58", "maxPods = 58\ncontainerLogMaxFiles = 7")
}

fn with_second_group(config: &str) -> String {
    format!("{config}\n[groups.batch]\nrole = \"worker\"\n")
}

fn with_bad_workers(config: &str) -> String {
    config.replace("role = \"worker\"", &format!("role = \"worker\"\n{BAD_FLAG}"))
}

fn nodes_with(cluster: &ScaledCluster, config: &str) -> usize {
    cluster.count(|node| {
        node.status()
            .config
            .is_some_and(|in_use| in_use.sha256 == sha256_hex(config))
    })
}

async fn refusal(laptop: &Laptop, options: &Options) -> String {
    laptop.roll_out(options).await.unwrap_err().to_string()
}

fn is_cordoned(world: &World, node: &str) -> bool {
    world.lock().cluster.nodes[node].is_cordoned
}

async fn a_setting_reaches_every_node_and_drains_none(world: World) {
    let cluster = ScaledCluster::start(&world, CONFIG, &[("nodes", 5)]).await;
    put_pod(&world, "web", &cluster.ids("nodes")[0]);
    let laptop = world.laptop();
    laptop.publish(&with_setting()).await.unwrap();
    let forecast = rollout::forecast(laptop.operator(), &Options::default()).await.unwrap();
    assert_says(
        &forecast.describe().join("\n"),
        &["nothing restarts", "not drained; restarts: kubelet"],
    );
    cluster.launch("nodes", 'a');
    cluster.converges().await;
    assert_eq!(nodes_with(&cluster, CONFIG), 9, "a new instance takes what has passed");

    assert_eq!(laptop.roll_out(&Options::default()).await.unwrap().finished, 9);
    cluster.launch("nodes", 'a');
    cluster.converges().await;
    assert_eq!(nodes_with(&cluster, &with_setting()), 10);
    assert_eq!(world.lock().cluster.pods.len(), 1);
    assert_eq!(
        cluster.count(|node| node.machine(|machine| machine.pod_starts.values().any(|starts| *starts > 1))),
        0
    );
    assert_says(&laptop.said(), &["3 of ", "left; now: i-"]);
    assert_eq!(laptop.roll_out(&Options::default()).await.unwrap().finished, 0);
}

async fn a_bad_config_stops_at_each_groups_canary(world: World) {
    let good = with_second_group(CONFIG);
    let cluster = ScaledCluster::start(&world, &good, &[("nodes", 4), ("batch", 2)]).await;
    let laptop = world.laptop();
    laptop.publish(&with_bad_workers(&good)).await.unwrap();
    let at_once = Options {
        max_unavailable: Some(Share::Percent(100)),
        ..Options::default()
    };
    // The referee counts the nodes that get it, however often the command is run.
    for _ in 0..2 {
        cluster.launch("nodes", 'a');
        assert_says(
            &refusal(&laptop, &at_once).await,
            &["halted at i-", "went back", "no-such-flag"],
        );
        cluster.launch("batch", 'a');
        cluster.converges().await;
    }
    assert_eq!(nodes_with(&cluster, &good), 10);
    laptop.publish(&good).await.unwrap();
    let gate = world.cloud(|cloud| cloud.stored("rollout/gates/nodes.json")).unwrap();
    assert_says(&gate, &["open"]);
    laptop.roll_out(&at_once).await.unwrap();
    assert_eq!(nodes_with(&cluster, &good), 13);
}

async fn an_empty_groups_first_instance_is_its_canary(world: World) {
    ScaledCluster::start(&world, CONFIG, &[]).await;
    let laptop = world.laptop();
    let good = with_second_group(CONFIG);
    laptop.publish(&with_bad_workers(&good)).await.unwrap();
    let canary = world.launch("batch", 'a');
    canary
        .until(secs(60), "a config", |status| status.config.is_some())
        .await;
    let others = [world.launch("batch", 'a'), world.launch("batch", 'a')];
    others[0].comes_to_name(Code::CanaryAwaited, &[&canary.id]).await;
    // This group has had a config before.
    let with_a_past = [world.worker(), world.worker(), world.worker()];
    sleep(secs(300)).await;
    assert_eq!(with_a_past.iter().filter(|node| node.is_ready()).count(), 2);

    laptop.publish(&good).await.unwrap();
    canary.converges().await;
    all_converge(&others).await;
}

async fn a_budget_holds_up_a_drain_and_is_named(world: World) {
    let cluster = ScaledCluster::start(&world, CONFIG, &[("nodes", 1)]).await;
    let worker = &cluster.ids("nodes")[0];
    put_pod(&world, "web", worker);
    world.lock().cluster.exhausted_budgets.insert("web".into());
    let laptop = world.laptop();
    let only_workers = Options {
        only_group: "nodes".parse().ok(),
        drain_timeout: secs(120),
        ..REPLACE()
    };
    let watch = async {
        while !laptop.said().contains("cannot be evicted") {
            sleep(secs(1)).await;
        }
        sleep(secs(60)).await;
        let finding = cluster.with(worker, |node| node.status().findings.remove(0));
        world.expect(&finding, Code::DrainBlocked, &["shop/web"]);
    };
    let (halt, ()) = tokio::join!(refusal(&laptop, &only_workers), watch);
    assert_says(&halt, &["shop/web cannot be evicted: The disruption budget web"]);
    sleep(secs(30)).await;
    assert!(!is_cordoned(&world, worker));

    world.lock().cluster.exhausted_budgets.clear();
    assert_eq!(laptop.roll_out(&only_workers).await.unwrap().finished, 1);
    cluster.converges().await;
    sleep(secs(30)).await;
    assert!(!cluster.ids("nodes").contains(worker));
}

async fn a_persons_cordon_stays(world: World) {
    let cluster = ScaledCluster::start(&world, CONFIG, &[("nodes", 2)]).await;
    let workers = cluster.ids("nodes");
    world.lock().cluster.nodes.get_mut(&workers[0]).unwrap().is_cordoned = true;
    put_pod(&world, "web", &workers[1]);
    let laptop = world.laptop();
    laptop.publish(&with_a_drain(CONFIG)).await.unwrap();
    laptop.roll_out(&Options::default()).await.unwrap();
    assert_eq!(
        [is_cordoned(&world, &workers[0]), is_cordoned(&world, &workers[1])],
        [true, false]
    );
    assert!(world.lock().cluster.pods.is_empty());
}

async fn two_cannot_run_at_once(world: World) {
    let cluster = ScaledCluster::start(&world, CONFIG, &[("nodes", 2)]).await;
    let (first, second) = (world.laptop(), world.laptop());
    first.publish(&with_setting()).await.unwrap();
    let usual = Options::default();
    let later = async {
        sleep(secs(30)).await;
        refusal(&second, &usual).await
    };
    let (closed, refused) = tokio::join!(timeout(secs(150), first.roll_out(&usual)), later);
    assert!(closed.is_err());
    assert_says(&refused, &["another command is at work (`rollout` by person-operator)"]);
    assert_says(
        &refusal(&second, &REPLACE()).await,
        &["`agent cluster rollout` is unfinished"],
    );
    second.roll_out(&usual).await.unwrap();
    assert_says(&second.said(), &["going on with a rollout"]);
    assert_eq!(nodes_with(&cluster, &with_setting()), 5);
}

/// The second config is bad, and must not ride on the first one's canary.
async fn publishing_stops_a_rollout(world: World) {
    let cluster = ScaledCluster::start(&world, CONFIG, &[("nodes", 8)]).await;
    let laptop = world.laptop();
    laptop.publish(&with_setting()).await.unwrap();
    let interfere = async {
        while !laptop.said().contains("4 of 11") {
            sleep(secs(1)).await;
        }
        laptop.publish(&with_bad_workers(CONFIG)).await.unwrap();
    };
    let usual = Options::default();
    let (stopped, ()) = tokio::join!(refusal(&laptop, &usual), interfere);
    assert_says(&stopped, &["something else has been published"]);
    sleep(secs(120)).await;
    assert_eq!(nodes_with(&cluster, &with_bad_workers(CONFIG)), 0);
}

async fn a_new_secret_needs_a_canary_too(world: World) {
    let config = CONFIG.replace(
        "[groups.nodes]",
        "[groups.nodes]\nfiles.\"/etc/key\" = { secret = \"key\" }",
    );
    let cluster = ScaledCluster::start(&world, &config, &[]).await;
    let laptop = world.laptop();
    let set = async |value: &str| {
        secrets::set(&laptop.ports, &laptop.store, &"key".parse().unwrap(), value.as_bytes())
            .await
            .unwrap()
    };
    let having =
        |value: &str| cluster.count(|node| node.machine(|machine| machine.text("/etc/key")).as_deref() == Some(value));
    for value in ["old", "new"] {
        set(value).await;
        cluster.launch("nodes", 'a');
        cluster.converges().await;
        sleep(secs(15)).await;
    }
    assert_eq!(having("old"), 2);
    assert_eq!(laptop.roll_out(&Options::default()).await.unwrap().finished, 2);
    assert_eq!(having("new"), 2);
}

async fn a_member_that_is_down_stops_it(world: World) {
    let cluster = ScaledCluster::start(&world, CONFIG, &[]).await;
    // Its last report says that it is ready.
    cluster.with(&cluster.ids("control-plane")[2], Instance::power_off);
    let halt = refusal(&world.laptop(), &REPLACE()).await;
    assert_says(
        &halt,
        &[
            "quorum would be at risk",
            "member c of etcd cluster main is unreachable",
        ],
    );
}

async fn a_bad_replacement_halts_and_heals(world: World) {
    let cluster = ScaledCluster::start(&world, CONFIG, &[("nodes", 3)]).await;
    let laptop = world.laptop();
    laptop.publish(&with_bad_workers(CONFIG)).await.unwrap();
    let halt = refusal(&laptop, &REPLACE()).await;
    assert_says(&halt, &["the new instance i-", "no-such-flag"]);
    assert_says(&laptop.said(), &["saved backups/main/"]);
    cluster.converges().await;
    assert_eq!(nodes_with(&cluster, CONFIG), 3);
}

async fn an_upgrade_checks_first(world: World) {
    ScaledCluster::start(&world, CONFIG, &[("nodes", 1)]).await;
    let laptop = world.laptop();
    let newer = CONFIG
        .replace("1.34.3", "1.35.0")
        .replace("[etcd.main]", "[etcd.main]\nimage = \"registry.k8s.io/etcd:3.6.6-0\"");
    laptop.publish(&newer).await.unwrap();
    assert_says(
        &refusal(&laptop, &Options::default()).await,
        &["minor version", "add --replace"],
    );
    let workers_first = Options {
        only_group: "nodes".parse().ok(),
        ..REPLACE()
    };
    assert_says(
        &refusal(&laptop, &workers_first).await,
        &["would be ahead of the control plane"],
    );
    world.with(|state| {
        state.etcd_version = "3.5.21";
        state.cluster.metrics = r#"apiserver_requested_deprecated_apis{group="x.io",removed_release="1.35",resource="things",version="v1beta1"} 1"#.into();
    });
    assert_says(&refusal(&laptop, &REPLACE()).await, &["first roll out 3.5.26 or later"]);
    assert_says(&refusal(&laptop, &REPLACE()).await, &["first roll out 3.5.26 or later"]);
    assert_says(&laptop.said(), &["x.io/v1beta1 things, which Kubernetes 1.35 removes"]);
    assert_eq!(world.cloud(|cloud| cloud.faults.count("autoscaling:Terminate")), 0);
}

async fn a_node_that_it_cannot_reach_is_named(world: World) {
    let cluster = ScaledCluster::start(&world, CONFIG, &[("nodes", 1)]).await;
    let pin = format!("config_sha256 = \"{}\"\n", sha256_hex(CONFIG));
    let pinned = world.launch_with("nodes", 'a', example::boot_config("nodes") + &pin);
    pinned.converges().await;
    sleep(secs(15)).await;
    let laptop = world.laptop();
    laptop.publish(&with_setting()).await.unwrap();
    let left_out = laptop.roll_out(&Options::default()).await.unwrap().left_out;
    assert_says(&format!("{left_out:?}"), &[&pinned.id, "pins a version"]);
    assert_eq!(nodes_with(&cluster, &with_setting()), 4);
}

async fn a_node_that_cannot_drain_is_replaced(world: World) {
    let cluster = ScaledCluster::start(&world, CONFIG, &[("nodes", 1)]).await;
    let broken = &cluster.ids("nodes")[0];
    world.cloud(|cloud| _ = cloud.faults.inject("api:", Effect::Drop(Step::Tcp)).by(broken));
    sleep(secs(120)).await;
    let only_workers = Options {
        only_group: "nodes".parse().ok(),
        ..REPLACE()
    };
    assert_eq!(world.laptop().roll_out(&only_workers).await.unwrap().finished, 1);
}

async fn a_resumed_replacement_checks_the_quorum_again(world: World) {
    let cluster = ScaledCluster::start(&world, CONFIG, &[]).await;
    world.cloud(|cloud| {
        _ = cloud
            .faults
            .refuse("autoscaling:Terminate", 403, "AccessDenied", "")
            .once()
    });
    let laptop = world.laptop();
    assert_says(&refusal(&laptop, &REPLACE()).await, &["may not call"]);
    cluster.with(&cluster.ids("control-plane")[2], Instance::power_off);
    assert_says(&refusal(&laptop, &REPLACE()).await, &["quorum would be at risk"]);
}

async fn a_spot_notice_drains(world: World) {
    let node = world.worker();
    let tell = |path, value: &str| {
        world.cloud(|cloud| {
            cloud
                .instances
                .get_mut(&node.id)
                .unwrap()
                .special
                .push((path, value.into()))
        })
    };
    tell("instance-life-cycle", "spot");
    node.converges().await;
    put_pod(&world, "web", &node.id);
    let notice = r#"{"action": "terminate", "time": "2027-01-15T08:22:00Z"}"#;
    tell("spot/instance-action", notice);
    node.until(secs(30), "the drain", |_| world.lock().cluster.pods.is_empty())
        .await;
    assert!(is_cordoned(&world, &node.id));
}

async fn a_termination_hook_waits_for_the_drain(world: World) {
    world.cloud(|cloud| cloud.store("cluster.toml", example::with_hooks(CONFIG)));
    let node = world.worker();
    node.scale("InService", None);
    node.converges().await;
    put_pod(&world, "web", &node.id);
    world.lock().cluster.exhausted_budgets.insert("web".into());
    node.scale("Terminated", Some("leave"));
    sleep(secs(90)).await;
    assert_eq!(node.scaling_state(), "Terminating:Wait");
    world.lock().cluster.exhausted_budgets.clear();
    node.reaches("Terminated", secs(60)).await;
    assert!(world.lock().cluster.pods.is_empty());
}
