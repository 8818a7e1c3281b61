//! Snapshots, and the way back from one.

use crate::prelude::*;
use agent_clients::etcd::backups::{self, Backup};
use agent_sim::machine::API_SERVER;

scenarios!(
    only_the_newest_are_kept,
    snapshot_fails,
    events_cluster_is_down,
    backups_are_all_that_is_left,
    restore_fences_off_old_members,
    restore_restarts_api_servers_that_live_on,
    snapshot_is_damaged,
    restore_is_cut_short,
    restores_that_are_refused,
    a_restore_verifies_the_snapshot_and_tells_of_healthy_members,
    a_slow_snapshot_does_not_hold_up_the_node,
    one_failing_snapshot_does_not_starve_the_other,
    the_other_members_notice_that_the_leader_saves_nothing,
);

async fn list(world: &World) -> Vec<Backup> {
    let (ports, store) = world.operator();
    backups::list(&ports, &store, "main").await.unwrap()
}

async fn restore_onto_new_volumes(world: &World, etcd_clusters: &[&str], members: &str) {
    world.cloud(|cloud| {
        etcd_clusters
            .iter()
            .for_each(|name| members.chars().for_each(|it| _ = cloud.renew_volume(name, it)))
    });
    world.laptop().restore().await.unwrap();
}

async fn only_the_newest_are_kept(world: World) {
    world
        .manage(&(etcd_only() + "[backups]\nevery = \"2m\"\nkeep = 3\nkeep_hourly = 0\nkeep_daily = 0"))
        .await;
    let foreign = ["backups/main/2020-01-01T00.00.00Z-0ld.db", "backups/main/by-hand.db"];
    let nodes = ['a', 'b', 'c'].map(|zone| world.launch("etcd", zone));
    all_converge(&nodes).await;
    world.cloud(|cloud| foreign.map(|key| cloud.store(key, "")));
    sleep(secs(720)).await;
    let times: Vec<_> = list(&world).await.iter().skip(1).map(|backup| backup.taken).collect();
    assert_eq!(times.len(), 3);
    assert!(
        times
            .windows(2)
            .all(|pair| (secs(120)..secs(160)).contains(&pair[1].duration_since(pair[0]).unwrap()))
    );
    assert!(world.cloud(
        |cloud| cloud.faults.count("s3:DeleteObject") >= 2 && foreign.iter().all(|key| cloud.stored(key).is_some())
    ));
}

async fn snapshot_fails(world: World) {
    world.manage(&example::with_one_member()).await;
    world.cloud(|cloud| _ = cloud.faults.refuse("etcd:Snapshot", 500, "", "No space left on device"));
    let node = world.member('a');
    node.names(Code::BackupFails, &["No space left"]).await;
    assert!(node.status().ready, "a backup is no reason to replace a node");
    heals(&world, &node).await;
    assert_eq!(list(&world).await.len(), 1);
}

async fn events_cluster_is_down(world: World) {
    world.manage(&example::with_one_member()).await;
    let node = world.member('a');
    node.machine(|machine| machine.broken_pods.insert("etcd-events".into(), "no".into()));
    node.names(Code::StaticPodFailing, &["etcd-events"]).await;
    assert!(list(&world).await.len() == 1 && world.cloud(|cloud| cloud.stored("join/token").is_some()));
}

/// An empty cluster would be founded here, and its own backup would soon be the newest.
async fn backups_are_all_that_is_left(world: World) {
    let key = one_member_to_restore(&world).await;
    world.cloud(|cloud| {
        (
            cloud.unstore("etcd/main.json"),
            cloud.store("backups/main/2099-01-01T00.00.00Z-0ff.db", "noise"),
        )
    });
    let node = world.launch("etcd", 'a');
    node.names(Code::EtcdFoundingRefused, &["is a backup"]).await;
    let laptop = world.laptop();
    assert!(laptop.plan_restore(&[]).await.unwrap().description[0].contains(&key));
    laptop.restore().await.unwrap();
    node.converges().await;
}

fn put(world: &World, name: &str) {
    world.with(|state| state.cluster.objects.insert(name.into(), "".into()));
}

fn has(world: &World, name: &str) -> bool {
    world.with(|state| state.cluster.objects.contains_key(name))
}

async fn restore_fences_off_old_members(world: World) {
    put(&world, "saved");
    let mut old = three_control_planes(&world).await;
    put(&world, "later");
    old.iter_mut().for_each(Instance::power_off);
    let kept = world.cloud(|cloud| cloud.volume_of("main", 'a'));
    let data = world.with(|state| state.platter(&kept).files.clone());
    restore_onto_new_volumes(&world, &["main", "events"], "abc").await;
    let new = ['a', 'b', 'c'].map(|zone| world.member(zone));
    all_converge(&new).await;
    assert_eq!((has(&world, "saved"), has(&world, "later")), (true, false));

    // Two of them would be a quorum of the old cluster.
    old[..2].iter_mut().for_each(Instance::reboot);
    for node in &old[..2] {
        node.names(Code::EtcdVolumeSuperseded, &["is no longer member"]).await;
        assert_eq!(node.machine(|machine| machine.pod_starts["etcd-main"]), 1);
    }
    assert_eq!(world.with(|state| state.platter(&kept).files.clone()), data);
    assert_eq!(
        world.cloud(|cloud| cloud.route53.first_zone().listed(&example::record("etcd-a"), "A")),
        [new[0].address()]
    );
    old.into_iter().for_each(Instance::terminate);
    world.worker().converges().await;
}

async fn restore_restarts_api_servers_that_live_on(world: World) {
    world.manage(&etcd_only().replace(r#", "b", "c"]"#, "]")).await;
    let (mut etcd, api) = (world.launch("etcd", 'a'), world.member('b'));
    api.converges().await;
    // Nothing fences this one off, and the API server must not be left with it.
    etcd.kill_agent();
    restore_onto_new_volumes(&world, &["main"], "a").await;
    api.comes_to_name(Code::EtcdNoQuorum, &["no instance holds its volume"])
        .await;
    world.launch("etcd", 'a').converges().await;
    api.converges().await;
    assert_eq!(api.machine(|machine| machine.pod_starts[API_SERVER]), 2);
}

async fn one_member_to_restore(world: &World) -> String {
    world.manage(&etcd_only().replace(r#", "b", "c"]"#, "]")).await;
    let old = world.launch("etcd", 'a');
    old.converges().await;
    old.terminate();
    restore_onto_new_volumes(world, &["main"], "a").await;
    list(world).await.remove(0).key
}

async fn snapshot_is_damaged(world: World) {
    let key = one_member_to_restore(&world).await;
    let good = world.cloud(|cloud| cloud.unstore(&key)).unwrap();
    world.cloud(|cloud| cloud.store(&key, "noise"));
    let node = world.launch("etcd", 'a');
    node.names(Code::EtcdRestoreFails, &["missing hash"]).await;
    assert!(node.machine(|machine| machine.pods.is_empty()));
    node.terminate();
    world.cloud(|cloud| cloud.store(&key, good));
    restore_onto_new_volumes(&world, &["main"], "a").await;
    world.launch("etcd", 'a').converges().await;
}

async fn restore_is_cut_short(world: World) {
    one_member_to_restore(&world).await;
    world.cloud(|cloud| {
        _ = cloud
            .faults
            .inject("host:RunInImage", Effect::Freeze { after_effect: true })
            .once()
    });
    let mut node = world.launch("etcd", 'a');
    node.until(secs(60), "the restore", |_| world.cloud(|cloud| cloud.faults.hits == 1))
        .await;
    node.reboot();
    node.converges().await;
    let volume = world.cloud(|cloud| cloud.volume_of("main", 'a'));
    assert_eq!(
        world.with(|state| state.platter(&volume).files.len()),
        3,
        "the stamp, the config and the data"
    );
}

async fn restores_that_are_refused(world: World) {
    world.manage(&etcd_only()).await;
    let laptop = world.laptop();
    let refusal = async |snapshots: &[String]| laptop.plan_restore(snapshots).await.err().unwrap().to_string();
    assert!(refusal(&[]).await.contains("there is no backup"));
    all_converge(&['a', 'b'].map(|zone| world.launch("etcd", zone))).await;
    assert!(
        refusal(&["backups/main/typo.db".into()])
            .await
            .contains("typo.db does not exist")
    );
    assert!(
        refusal(&["pki/private/ca.pem".into()])
            .await
            .contains("one snapshot for each etcd cluster")
    );
}

async fn a_restore_verifies_the_snapshot_and_tells_of_healthy_members(world: World) {
    let config = etcd_only().replace(r#", "b", "c"]"#, "]") + "[status]\nreport_to_store = true\n";
    world.manage(&config).await;
    let member = world.launch("etcd", 'a');
    member.converges().await;
    sleep(secs(300)).await;
    world.cloud(|cloud| {
        cloud.renew_volume("main", 'a');
        cloud.store("backups/main/old.db", "");
    });
    let laptop = world.laptop();
    let plan = async |snapshots: &[String]| {
        let plan = laptop.plan_restore(snapshots).await;
        plan.map_or_else(|refusal| refusal.to_string(), |plan| plan.description.join("\n"))
    };
    let described = plan(&[]).await;
    for words in ["s old", "from etcd 3.5", &format!("ready: a on {}", member.id)] {
        assert!(described.contains(words), "{described}");
    }
    let empty = plan(&["backups/main/old.db".into()]).await;
    assert!(empty.contains("old.db cannot be restored"), "{empty}");
    world.with(|state| state.snapshot_version = "3.6.0");
    assert!(plan(&[]).await.contains("it is from etcd 3.6"));
    assert_eq!(laptop.ports.files.read(Laptop::SCRATCH).await.unwrap(), None);
}

async fn a_slow_snapshot_does_not_hold_up_the_node(world: World) {
    world.manage(&example::with_one_member()).await;
    let mut node = world.member('a');
    node.converges().await;
    let stall = Effect::Stall {
        after_effect: false,
        time: secs(900),
    };
    world.cloud(|cloud| _ = cloud.faults.inject("etcd:Snapshot", stall));
    world.with(|state| state.clock_step += secs(3600));
    node.restart_agent();
    let status = node.until(secs(10), "readiness", |status| status.ready).await;
    assert!(
        status
            .phases
            .iter()
            .any(|phase| phase.detail.starts_with("under way: save a snapshot"))
    );
}

async fn one_failing_snapshot_does_not_starve_the_other(world: World) {
    world.manage(&example::with_one_member()).await;
    world.cloud(|cloud| _ = cloud.faults.refuse("etcd:Snapshot", 500, "", "too large").on(":2379"));
    let node = world.member('a');
    node.comes_to_name(Code::BackupFails, &["too large"]).await;
    sleep(secs(120)).await;
    let (ports, store) = world.operator();
    assert_eq!(backups::list(&ports, &store, "events").await.unwrap().len(), 1);
    heals(&world, &node).await;
}

async fn the_other_members_notice_that_the_leader_saves_nothing(world: World) {
    let mut nodes = three_members(&world).await;
    sleep(secs(60)).await;
    let saver = world.cloud(|cloud| {
        cloud
            .faults
            .calls
            .iter()
            .rfind(|call| call.action == "etcd:Snapshot")
            .cloned()
    });
    let leader = nodes
        .iter()
        .position(|node| node.id == saver.as_ref().unwrap().caller)
        .unwrap();
    nodes.swap(0, leader);
    let [leader, follower, _] = &mut nodes;
    leader.kill_agent();
    sleep(secs(3600)).await;
    assert_eq!(follower.status().findings, []);
    sleep(secs(4200)).await;
    follower.names(Code::BackupOverdue, &["main"]).await;
    leader.restart_agent();
    follower.converges().await;
}
