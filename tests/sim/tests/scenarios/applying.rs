//! Taking a new config on a running node, going back, and pins.

use crate::prelude::*;
use agent_model::status::ConfigStatus;
use agent_model::text::sha256_hex;

scenarios!(
    good_config_is_applied,
    bad_config_is_rolled_back,
    short_trial_still_names_the_cause,
    second_trial_keeps_the_last_good_config,
    some_changes_need_a_new_instance,
    members_restart_one_at_a_time,
    member_waits_for_a_missing_one,
    pinned_hash_goes_stale,
    pinned_version_outlasts_edits,
);

fn add_to_workers(world: &World, lines: &str) {
    world.cloud(|cloud| {
        cloud.store(
            "cluster.toml",
            example::CONFIG.replace("[groups.nodes]", &format!("[groups.nodes]\n{lines}")),
        )
    });
}

async fn end_of_trial(node: &Instance) -> ConfigStatus {
    let has_ended = |config: &ConfigStatus| config.on_trial_until.is_none();
    node.until(secs(900), "the trial's end", |status| {
        status.config.as_ref().is_some_and(has_ended)
    })
    .await
    .config
    .unwrap()
}

async fn short_trial_still_names_the_cause(world: World) {
    let node = world.worker();
    node.converges().await;
    add_to_workers(&world, example::BAD_FLAG);
    node.apply_within(secs(30)).await.unwrap();
    let why = end_of_trial(&node).await.rolled_back.unwrap();
    assert!(why.contains("no-such-flag"), "{why}");
}

async fn good_config_is_applied(world: World) {
    let mut node = world.worker();
    node.converges().await;
    assert_eq!(node.apply().await, Ok(false));
    world.cloud(|cloud| cloud.edit_config("maxPods = 58", "maxPods = 99"));
    assert_eq!(node.apply().await, Ok(true));
    let stored = world.cloud(|cloud| cloud.stored("cluster.toml")).unwrap();
    assert_eq!(
        end_of_trial(&node).await,
        ConfigStatus {
            sha256: sha256_hex(stored),
            on_trial_until: None,
            rolled_back: None,
            protections: Some([].into()),
            is_pinned: false,
            is_earlier: false,
        }
    );
    node.reboot();
    node.converges().await;
    assert!(
        node.machine(|machine| machine.text(paths::KUBELET_CONFIG))
            .unwrap()
            .contains("\"maxPods\": 99")
    );
}

/// It needs neither the process that began the trial nor AWS.
async fn bad_config_is_rolled_back(world: World) {
    let mut node = world.worker();
    node.converges().await;
    let machine = |node: &Instance| {
        node.machine(|it| {
            (
                Vec::from_iter(
                    it.files
                        .clone()
                        .into_iter()
                        .filter(|it| !it.0.starts_with(paths::STATE)),
                ),
                it.sysctls.clone(),
            )
        })
    };
    let before = machine(&node);
    add_to_workers(
        &world,
        &format!("{}\nsysctls = {{ \"vm.swappiness\" = 1 }}", example::BAD_FLAG),
    );
    node.apply().await.unwrap();
    sleep(secs(100)).await;
    assert_eq!(machine(&node).1["vm.swappiness"], "1");
    world.cloud(|cloud| _ = cloud.faults.inject("s3:", Effect::Drop(Step::Tcp)));
    node.restart_agent();
    assert!(
        end_of_trial(&node)
            .await
            .rolled_back
            .unwrap()
            .contains("unknown flag: --no-such-flag")
    );
    node.until(secs(15), "readiness", |status| status.ready).await;
    assert_eq!(machine(&node), before);
    world.cloud(|cloud| cloud.faults.clear());
    node.comes_to_name(Code::ConfigRolledBack, &["kubelet.service keeps exiting"])
        .await;
    world.cloud(|cloud| cloud.store("cluster.toml", example::CONFIG));
    node.converges().await;
}

async fn second_trial_keeps_the_last_good_config(world: World) {
    let node = world.worker();
    node.converges().await;
    for comment in ["# first", "# second"] {
        add_to_workers(&world, &format!("{} {comment}", example::BAD_FLAG));
        node.apply().await.unwrap();
        sleep(secs(100)).await;
    }
    assert_eq!(end_of_trial(&node).await.sha256, sha256_hex(example::CONFIG));
}

async fn some_changes_need_a_new_instance(world: World) {
    let config = example::with_one_member();
    world.manage(&config).await;
    let node = world.member('a');
    node.converges().await;
    for (from, to, what) in [
        ("name = \"demo.", "name = \"x.demo.", "the cluster's name"),
        ("[dns]", "node_name = \"private-dns-name\"\n[dns]", "the Node's name"),
        ("role = \"control-plane\"", "role = \"worker\"", "the node's role"),
        ("[etcd.events]\nmembers = [\"a\"]", "", "the etcd clusters"),
        ("1.34.3", "1.35.0", "the API server's minor version"),
        (
            "[etcd.main]",
            "[etcd.main]\nimage = \"registry.k8s.io/etcd:3.6.4-0\"",
            "etcd's minor version",
        ),
    ] {
        world.cloud(|cloud| cloud.store("cluster.toml", config.replace(from, to)));
        let refusal = node.apply().await.unwrap_err().to_string();
        assert!(
            refusal.contains(what) && refusal.ends_with("replace the instance"),
            "{refusal}"
        );
    }
    world.cloud(|cloud| cloud.store("cluster.toml", config.replace("1.34.3", "1.34.4")));
    node.pause(None).await.unwrap();
    assert!(node.apply().await.unwrap_err().to_string().contains("agent resume"));
    node.resume().await.unwrap();
    node.apply().await.unwrap();
    assert_eq!(end_of_trial(&node).await.rolled_back, None);
}

fn starts(nodes: &[Instance]) -> u32 {
    nodes
        .iter()
        .map(|node| node.machine(|machine| machine.pod_starts["etcd-main"]))
        .sum()
}

fn tune_etcd(world: &World) {
    world.cloud(|cloud| cloud.edit_config("[etcd.main]", "[etcd.main]\nsettings = { log-level = \"warn\" }"));
}

async fn members_restart_one_at_a_time(world: World) {
    let nodes = three_members(&world).await;
    tune_etcd(&world);
    for node in &nodes {
        node.apply().await.unwrap();
    }
    for _ in 0..1200 {
        sleep(secs(1) / 4).await;
        let running = nodes
            .iter()
            .filter(|node| node.machine(|machine| machine.runs("etcd-main")))
            .count();
        assert!(running >= 2, "two members are down at once");
    }
    for node in &nodes {
        assert_eq!(end_of_trial(node).await.rolled_back, None);
    }
    assert_eq!(starts(&nodes), 6);
}

async fn member_waits_for_a_missing_one(world: World) {
    let mut nodes = three_members(&world).await;
    nodes[2].power_off();
    tune_etcd(&world);
    nodes[0].apply_within(secs(3600)).await.unwrap();
    sleep(secs(300)).await;
    nodes[0]
        .names(Code::EtcdRestartAwaited, &["member c is not healthy"])
        .await;
    assert_eq!(starts(&nodes), 3);
    nodes[2].reboot();
    assert_eq!(end_of_trial(&nodes[0]).await.rolled_back, None);
    nodes[0].converges().await;
    assert_eq!(starts(&nodes), 5);
}

fn pinned(world: &World, pin: &str) -> Instance {
    let node = world.worker();
    node.machine(|machine| machine.write(paths::BOOT_CONFIG, &(example::boot_config("nodes") + pin)));
    node
}

async fn pinned_hash_goes_stale(world: World) {
    let pin = format!("config_sha256 = \"{}\"", sha256_hex(example::CONFIG).to_uppercase());
    let old = pinned(&world, &pin);
    old.converges().await;
    world.cloud(|cloud| cloud.store("cluster.toml", &example::CONFIG[..400]));
    let new = pinned(&world, &pin);
    new.names(
        Code::ConfigNotPinned,
        &[&sha256_hex(example::CONFIG), "the user data is stale"],
    )
    .await;
    assert!(old.apply().await.unwrap_err().to_string().contains("pins") && old.is_ready());
    world.cloud(|cloud| cloud.store("cluster.toml", example::CONFIG));
    new.converges().await;
}

async fn pinned_version_outlasts_edits(world: World) {
    let versioned = example::CONFIG.replace("[dns]", "[store]\nversioned = true\n[dns]");
    let node = pinned(&world, "config_version = \"1\"");
    node.names(Code::StoreDenied, &["s3:GetObjectVersion"]).await;
    world.cloud(|cloud| [&*versioned, "version = 2"].map(|text| cloud.store("cluster.toml", text)));
    assert_eq!(node.converges().await.config.unwrap().sha256, sha256_hex(versioned));
    pinned(&world, "config_version = \"9\"")
        .names(Code::StoreObjectMissing, &["has no version 9"])
        .await;
}
