//! Warm pools, lifecycle hooks, and leaving.

use crate::prelude::*;

scenarios!(
    warm_member_waits,
    image_cannot_be_pulled_ahead,
    worker_returns_to_the_pool,
    taken_from_the_pool_while_a_reply_is_lost,
    trip_out_of_the_pool_goes_unseen,
    bad_rollout_stops_at_one_node,
    attaches_are_throttled_during_a_rollout,
    member_does_not_wait_for_its_load_balancer,
    successor_is_launched_first,
    hook_is_misspelt,
    route_53_is_down_while_leaving,
    last_api_address_stays,
    api_servers_leave_together,
    dead_api_address_stays_until_a_live_one_is_served,
    volume_cannot_be_released,
    detach_is_lost_while_leaving,
    volume_arrives_while_leaving,
    spot_notice,
    the_runtime_does_not_answer_on_the_way_to_the_pool,
);

fn held_by(world: &World, node: &Instance) -> usize {
    world.cloud(|cloud| {
        cloud
            .ec2
            .all()
            .iter()
            .filter(|it| it.holder().is_some_and(|at| at.instance == node.id))
            .count()
    })
}

fn api_addresses(world: &World) -> Vec<String> {
    world.cloud(|cloud| cloud.route53.first_zone().listed(&example::record("api"), "A"))
}

fn launch(world: &World, group: &str, zone: char, target: &'static str) -> Instance {
    let node = world.launch(group, zone);
    node.scale(target, Some("launch"));
    node
}

fn hooked(world: &World) {
    world.cloud(|cloud| {
        cloud.store(
            "cluster.toml",
            example::with_hooks(&example::with_node_records(example::CONFIG)),
        )
    });
}

async fn hooked_control_planes(world: &World, config: &str) -> [Instance; 3] {
    world.manage(&example::with_hooks(config)).await;
    let nodes = ['a', 'b', 'c'].map(|zone| launch(world, "control-plane", zone, "InService"));
    all_converge(&nodes).await;
    nodes
}

async fn warm_member_waits(world: World) {
    world.manage(&example::with_hooks(&example::with_one_member())).await;
    for boots_again in [true, false] {
        let mut node = launch(&world, "control-plane", 'a', "Warmed:Stopped");
        let changes = world.cloud(|cloud| cloud.faults.count("route53:"));
        node.reaches("Warmed:Stopped", secs(30)).await;
        node.reboot();
        sleep(secs(900)).await;
        node.names(Code::InWarmPool, &["warm pool"]).await;
        assert!(node.status().headline().contains("in-warm-pool") && node.status().blocker().is_none());
        assert_eq!(
            (
                held_by(&world, &node),
                world.cloud(|cloud| cloud.faults.count("route53:"))
            ),
            (0, changes)
        );
        node.machine(|machine| {
            assert!(!machine.service("kubelet.service").enabled && machine.text(paths::KUBELET_CONFIG).is_none());
            assert_eq!(
                (machine.images.len(), &*machine.sysctls["net.ipv4.ip_forward"]),
                (5, "1")
            );
        });
        node.scale("InService", Some("launch"));
        if boots_again {
            node.reboot();
        }
        node.reaches("InService", secs(60)).await;
        node.converges().await;
        node.terminate();
    }
}

/// The hook of the second launch has the name of the first.
async fn taken_from_the_pool_while_a_reply_is_lost(world: World) {
    hooked(&world);
    world.cloud(|cloud| {
        cloud.unstore("join/token");
        cloud.faults.inject("autoscaling:Complete", Effect::LoseReply).once();
    });
    let node = launch(&world, "nodes", 'a', "Warmed:Running");
    node.reaches("Warmed:Running", secs(30)).await;
    world.cloud(|cloud| {
        _ = cloud
            .faults
            .inject("metadata:", Effect::Drop(Step::Tcp))
            .on("target-lifecycle-state")
            .times(6)
    });
    node.scale("InService", Some("launch"));
    sleep(secs(120)).await;
    assert_eq!(node.scaling_state(), "Pending:Wait");
    world.cloud(|cloud| cloud.store("join/token", example::TOKEN));
    node.reaches("InService", secs(60)).await;
}

async fn trip_out_of_the_pool_goes_unseen(world: World) {
    hooked(&world);
    let node = launch(&world, "nodes", 'a', "Warmed:Running");
    node.reaches("Warmed:Running", secs(30)).await;
    sleep(secs(60)).await;
    node.scale("Warmed:Running", Some("leave"));
    node.reaches("Warmed:Running", secs(900)).await;
}

async fn image_cannot_be_pulled_ahead(world: World) {
    hooked(&world);
    give_workers(&world, "warm_images = [\"example.net/no-such:1\"]");
    let node = launch(&world, "nodes", 'a', "Warmed:Running");
    node.reaches("Warmed:Running", secs(30)).await;
    node.comes_to_name(Code::ImageNotPulled, &["example.net/no-such:1", "not found"])
        .await;
    node.scale("InService", Some("launch"));
    node.converges().await;
}

async fn worker_returns_to_the_pool(world: World) {
    hooked(&world);
    let node = launch(&world, "nodes", 'a', "InService");
    let record = || {
        world.cloud(|it| {
            it.route53
                .first_zone()
                .listed(&example::record(&format!("{}.nodes", node.id)), "A")
        })
    };
    node.converges().await;
    node.scale("Warmed:Running", Some("leave"));
    node.reaches("Warmed:Running", secs(30)).await;
    assert!(record().is_empty() && !node.machine(|machine| machine.service("kubelet.service").enabled));
    node.scale("InService", Some("launch"));
    node.converges().await;
    assert_eq!((record(), node.scaling_state()), (vec![node.address()], "InService"));

    let calls = world.cloud(|cloud| cloud.faults.count("autoscaling:"));
    sleep(secs(3600)).await;
    assert_eq!(world.cloud(|cloud| cloud.faults.count("autoscaling:")), calls);
}

fn longest_silence(world: &World, node: &Instance) -> u64 {
    world.cloud(|cloud| {
        cloud.instances[&node.id]
            .scaling
            .as_ref()
            .unwrap()
            .longest_silence
            .as_secs()
    })
}

async fn bad_rollout_stops_at_one_node(world: World) {
    hooked(&world);
    give_workers(&world, example::BAD_FLAG);
    let mut node = launch(&world, "nodes", 'a', "InService");
    for _ in 0..3 {
        sleep(secs(600)).await;
        node.restart_agent();
    }
    assert_eq!(node.scaling_state(), "Pending:Wait");
    hooked(&world);
    node.reaches("InService", secs(60)).await;
    assert!((20..60).contains(&longest_silence(&world, &node)));
}

async fn attaches_are_throttled_during_a_rollout(world: World) {
    let [a, _b, _c] = hooked_control_planes(&world, example::CONFIG).await;
    a.terminate();
    world.cloud(|cloud| {
        cloud.faults.calls.clear();
        cloud.faults.refuse(
            "ec2:AttachVolume",
            503,
            "RequestLimitExceeded",
            "Request limit exceeded.",
        );
    });
    let node = launch(&world, "control-plane", 'a', "InService");
    sleep(secs(600)).await;
    node.names(Code::AwsThrottled, &["ec2:AttachVolume"]).await;
    assert!((20..60).contains(&world.cloud(|cloud| cloud.faults.count("ec2:AttachVolume"))));
    assert!(node.scaling_state() == "Pending:Wait" && longest_silence(&world, &node) < 30);
    heals(&world, &node).await;
    assert_eq!(node.scaling_state(), "InService");
}

/// Nothing that goes by the shared name works, since Route 53 never gets in sync.
async fn member_does_not_wait_for_its_load_balancer(world: World) {
    world.manage(&example::with_hooks(&example::with_one_member())).await;
    world.cloud(|cloud| cloud.route53.sync_delay = secs(86_400));
    let node = launch(&world, "control-plane", 'a', "InService");
    node.machine(|machine| {
        machine
            .broken_pods
            .insert("kube-apiserver".into(), "no such flag".into())
    });
    sleep(secs(300)).await;
    assert_eq!(node.scaling_state(), "Pending:Wait");
    node.machine(|machine| machine.broken_pods.clear());
    node.reaches("InService", secs(90)).await;
    assert!(!node.is_ready());
}

async fn successor_is_launched_first(world: World) {
    let [old, b, c] = hooked_control_planes(&world, example::CONFIG).await;
    let new = launch(&world, "control-plane", 'a', "InService");
    new.names(
        Code::SlotHeldUnderHook,
        &["the hook launch", &old.id, "Terminate the old instance"],
    )
    .await;
    old.pause(None).await.unwrap();
    world.cloud(|cloud| cloud.faults.calls.clear());
    old.scale("Terminated", Some("leave"));
    old.reaches("Terminated", secs(30)).await;
    old.comes_to_name(Code::Leaving, &["Auto Scaling is terminating"]).await;
    assert_eq!(
        (held_by(&world, &old), api_addresses(&world).contains(&old.address())),
        (0, false)
    );
    let mut steps = world.cloud(|cloud| {
        Vec::from_iter(
            cloud
                .faults
                .changes()
                .into_iter()
                .filter(|it| it.caller == old.id)
                .map(|it| it.action.clone()),
        )
    });
    steps.retain(|action| !action.starts_with("files:") && !action.starts_with("runtime:"));
    let release = ["disks:Unmount", "ec2:DetachVolume"];
    assert_eq!(
        steps,
        [
            &["route53:ChangeResourceRecordSets", "api:Change"][..],
            &release,
            &release,
            &["autoscaling:CompleteLifecycleAction"]
        ]
        .concat()
    );
    all_converge(&[new, b, c]).await;
}

async fn hook_is_misspelt(world: World) {
    hooked(&world);
    let node = world.worker();
    node.scale("InService", Some("lunch"));
    node.comes_to_name(Code::HookNotPending, &["not by launch", "Pending:Wait"])
        .await;
    node.scale("InService", None);
    node.converges().await;
}

async fn route_53_is_down_while_leaving(world: World) {
    let [a, _b, _c] = hooked_control_planes(&world, example::CONFIG).await;
    world.cloud(|cloud| _ = cloud.faults.inject("route53:", Effect::Drop(Step::Reply)));
    a.scale("Terminated", Some("leave"));
    a.reaches("Terminated", secs(50)).await;
    assert_eq!(held_by(&world, &a), 0);
}

async fn last_api_address_stays(world: World) {
    world.manage(&example::with_one_member()).await;
    let node = world.member('a');
    node.converges().await;
    node.leave().await.unwrap();
    node.until(secs(20), "the release", |_| held_by(&world, &node) == 0)
        .await;
    assert_eq!(api_addresses(&world), [node.address()]);
}

/// Each lists the name before any has changed it. The changes are apart, or Route 53 would refuse all but one.
async fn api_servers_leave_together(world: World) {
    let nodes = hooked_control_planes(&world, example::CONFIG).await;
    // Changes are slow, so each server still sees the others' addresses when it decides to delete its own.
    let slow = Effect::Stall {
        after_effect: false,
        time: secs(64),
    };
    world.cloud(|cloud| _ = cloud.faults.inject("route53:Change", slow));
    for node in &nodes {
        node.scale("Terminated", Some("leave"));
        // Left to notice by themselves, they would do so further apart than a change takes.
        node.leave().await.unwrap();
        sleep(secs(1)).await;
    }
    nodes[0]
        .until(secs(60), "the race", |_| api_addresses(&world).is_empty())
        .await;
    for node in &nodes {
        node.reaches("Terminated", secs(60)).await;
    }
    assert!(!api_addresses(&world).is_empty());
}

async fn dead_api_address_stays_until_a_live_one_is_served(world: World) {
    world.manage(&example::with_dedicated_etcd()).await;
    let members = ['a', 'b', 'c'].map(|zone| world.launch("etcd", zone));
    let old = world.launch("control-plane", 'a');
    all_converge(&members).await;
    old.converges().await;
    let dead = old.address();
    old.terminate();
    let new = world.launch("control-plane", 'a');
    world.cloud(|cloud| cloud.route53.sync_delay = secs(300));
    sleep(secs(290)).await;
    assert!(api_addresses(&world).contains(&dead));
    new.until(secs(600), "the change of address", |_| {
        !api_addresses(&world).contains(&dead)
    })
    .await;
    assert_eq!(api_addresses(&world), [new.address()]);
}

async fn volume_cannot_be_released(world: World) {
    hooked(&world);
    let node = launch(&world, "control-plane", 'a', "InService");
    node.converges().await;
    let volume = world.cloud(|cloud| cloud.volume_of("events", 'a'));
    node.machine(|machine| machine.used_by_containers.insert(volume.clone()));
    node.scale("Terminated", Some("leave"));
    node.comes_to_name(Code::MountInTheWay, &[&volume]).await;
    assert_eq!(node.scaling_state(), "Terminating:Wait");
    node.reaches("Terminated", secs(130)).await;
    assert_eq!(held_by(&world, &node), 2);
}

async fn detach_is_lost_while_leaving(world: World) {
    let (node, events) = (world.member('a'), world.cloud(|cloud| cloud.volume_of("events", 'a')));
    node.converges().await;
    world.cloud(|cloud| {
        _ = cloud
            .faults
            .inject("ec2:DetachVolume", Effect::Drop(Step::Reply))
            .once()
    });
    node.leave().await.unwrap();
    node.until(secs(45), "the release", |_| held_by(&world, &node) == 0)
        .await;
    let calls = world.cloud(|cloud| std::mem::take(&mut cloud.faults.calls));
    let detaches = calls.iter().filter(|call| call.action == "ec2:DetachVolume");
    assert_eq!(
        Vec::from_iter(detaches.map(|call| call.target.contains(&*events))),
        [true, true, false]
    );
}

async fn volume_arrives_while_leaving(world: World) {
    let slow = Effect::Stall {
        after_effect: false,
        time: secs(150),
    };
    world.cloud(|cloud| _ = cloud.faults.inject("ec2:AttachVolume", slow).once());
    let node = world.member('a');
    node.until(secs(10), "the attach", |_| world.cloud(|cloud| cloud.faults.hits == 1))
        .await;
    node.leave().await.unwrap();
    sleep(secs(60)).await;
    assert_eq!(
        (
            world.cloud(|cloud| cloud.faults.count("ec2:DetachVolume")),
            held_by(&world, &node)
        ),
        (1, 0)
    );
}

async fn spot_notice(world: World) {
    let mut node = world.member('a');
    let notice = |action: Option<&str>| {
        let notice = action.map(|action| ("spot/instance-action", format!(r#"{{"action": "{action}"}}"#)));
        [("instance-life-cycle", "spot".into())]
            .into_iter()
            .chain(notice)
            .collect()
    };
    let tell = |id: &str, action| world.cloud(|cloud| cloud.instances.get_mut(id).unwrap().special = notice(action));
    tell(&node.id, Some("hibernate"));
    node.converges().await;
    tell(&node.id, Some("stop"));
    node.until(secs(20), "the release", |_| held_by(&world, &node) == 0)
        .await;

    // Neither the end of the notice nor a new agent takes it back, and nothing is repaired.
    tell(&node.id, None);
    node.restart_agent();
    node.machine(|machine| machine.files.remove(paths::CNI_CONFIG));
    sleep(secs(600)).await;
    node.names(Code::Leaving, &["about to stop this spot instance"]).await;
    assert_eq!(
        (
            held_by(&world, &node),
            node.machine(|machine| machine.text(paths::CNI_CONFIG))
        ),
        (0, None)
    );
    node.reboot();
    node.converges().await;
}

async fn the_runtime_does_not_answer_on_the_way_to_the_pool(world: World) {
    hooked(&world);
    let node = launch(&world, "nodes", 'a', "InService");
    node.converges().await;
    world.cloud(|cloud| _ = cloud.faults.refuse("runtime:ListPods", 1, "", "deadline exceeded"));
    node.scale("Warmed:Running", Some("leave"));
    sleep(secs(60)).await;
    assert_ne!(node.scaling_state(), "Warmed:Running", "its pods may still be running");
    world.cloud(|cloud| cloud.faults.clear());
    node.reaches("Warmed:Running", secs(60)).await;
}
