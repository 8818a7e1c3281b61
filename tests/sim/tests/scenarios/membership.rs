//! Members that die, lose their disks, come and go.

use crate::prelude::*;
use agent_sim::machine::API_SERVER;
use std::collections::BTreeSet;

scenarios!(
    each_member_is_replaced,
    old_instance_holds_the_slot_for_minutes,
    old_member_wakes_up,
    lost_disk_is_replaced,
    new_member_finds_its_peers_silent,
    one_member_becomes_three,
    member_is_removed,
    changes_that_are_refused,
    silence_is_not_called_lost_quorum,
    learner_does_not_catch_up,
    etcd_does_not_start,
    database_is_full,
);

fn member_ids(world: &World) -> BTreeSet<String> {
    world.with(|state| {
        state
            .etcd
            .clusters
            .values()
            .flat_map(|raft| raft.members.keys().cloned())
            .collect()
    })
}

fn listed(world: &World, prefix: &str) -> BTreeSet<String> {
    world.cloud(|cloud| {
        cloud
            .route53
            .first_zone()
            .listed(&example::record(prefix), "A")
            .into_iter()
            .collect()
    })
}

async fn each_member_is_replaced(world: World) {
    let mut nodes = three_control_planes(&world).await;
    let ids = member_ids(&world);
    // No name is served until the new member has its quorum.
    world.cloud(|cloud| cloud.route53.sync_delay = secs(60));
    for (index, zone) in ['a', 'b', 'c'].into_iter().enumerate() {
        std::mem::replace(&mut nodes[index], world.member(zone)).terminate();
        nodes[index]
            .until(secs(45), "its API", |status| {
                status.phases.iter().any(|it| it.name == "api" && it.state.is_done())
            })
            .await;
        all_converge(&nodes).await;
        assert_eq!(listed(&world, &format!("etcd-{zone}")), [nodes[index].address()].into());
        assert_eq!(listed(&world, "api"), nodes.iter().map(Instance::address).collect());
        assert!(
            nodes
                .iter()
                .all(|node| node.machine(|machine| machine.pod_starts.values().all(|starts| *starts == 1)))
        );
    }
    assert_eq!(
        (
            member_ids(&world),
            world.cloud(|cloud| cloud.faults.count("etcd:Change"))
        ),
        (ids, 0)
    );
}

async fn old_instance_holds_the_slot_for_minutes(world: World) {
    let [mut old, _b, _c] = three_members(&world).await;
    old.kill_agent();
    let new = world.launch("etcd", 'a');
    new.names(Code::NoFreeSlot, &[&format!("held by {}", old.id)]).await;
    sleep(secs(360)).await;
    assert_eq!(world.cloud(|cloud| cloud.faults.count("ec2:Detach")), 0);
    old.terminate();
    new.converges().await;
}

async fn old_member_wakes_up(world: World) {
    let [mut old, b, c] = three_control_planes(&world).await;
    old.power_off();
    world.cloud(|cloud| cloud.ec2.release_all(&old.id));
    let new = world.member('a');
    new.converges().await;
    world.cloud(|cloud| cloud.faults.calls.clear());
    old.reboot();
    old.names(Code::NoFreeSlot, &[&new.id]).await;
    sleep(secs(300)).await;
    assert_eq!(listed(&world, "api"), [&new, &b, &c].map(Instance::address).into());
    assert_eq!(listed(&world, "etcd-a"), [new.address()].into());
    assert_eq!(world.cloud(|cloud| cloud.faults.count("route53:Change")), 0);
    assert!(!old.machine(|machine| machine.runs("etcd-main")));
}

async fn new_member_finds_its_peers_silent(world: World) {
    let [a, _b, c] = three_members(&world).await;
    c.terminate();
    world.cloud(|cloud| cloud.renew_volume("main", 'c'));
    membership(&a).await.replace(&a.ports(), &name('c')).await.unwrap();
    let new = world.launch("etcd", 'c');
    new.machine(|machine| machine.is_cut_off = true);
    sleep(secs(600)).await;
    assert!(new.machine(|machine| machine.pod_starts.is_empty()) && new.status().blocker().is_some());
    new.machine(|machine| machine.is_cut_off = false);
    new.converges().await;
}

async fn lost_disk_is_replaced(world: World) {
    let [a, b, c] = three_control_planes(&world).await;
    let before = member_ids(&world);
    c.terminate();
    world.cloud(|cloud| cloud.destroy_volume("main", 'c'));
    let new = world.member('c');
    new.names(Code::SlotIncomplete, &["member c has no main volume"]).await;
    world.cloud(|cloud| cloud.create_volume("main", 'c', 'c'));
    new.comes_to_name(Code::EtcdDiskLost, &["agent cluster member replace c"])
        .await;
    assert_eq!(member_ids(&world), before);
    assert_eq!(
        membership(&a)
            .await
            .replace(&a.ports(), &name('c'))
            .await
            .unwrap()
            .len(),
        1,
        "events has its disk"
    );
    assert_eq!(
        membership(&b).await.replace(&b.ports(), &name('c')).await.unwrap(),
        ["c is joining already"]
    );
    new.converges().await;
    assert_eq!(member_ids(&world).symmetric_difference(&before).count(), 2);
    assert!(membership(&new).await.rows().iter().all(|row| row.is_healthy()));
    assert_eq!(a.machine(|machine| machine.pod_starts[API_SERVER]), 1);
}

async fn one_member_becomes_three(world: World) {
    world.manage(&example::with_one_member()).await;
    let first = world.member('a');
    first.converges().await;
    let add = async |member| membership(&first).await.add(&first.ports(), &name(member)).await;
    add('b').await.unwrap();
    assert!(add('c').await.unwrap_err().to_string().contains("is still joining"));
    let second = world.member('b');
    second.converges().await;
    add('c').await.unwrap();
    let third = world.member('c');
    third.converges().await;
    assert_eq!(add('c').await.unwrap(), ["c is a member already"]);
    publish(&world, example::CONFIG).await;
    assert_eq!((member_ids(&world).len(), listed(&world, "api").len()), (6, 3));
    assert_eq!(first.machine(|machine| machine.pod_starts[API_SERVER]), 1);
    first.terminate();
    sleep(secs(60)).await;
    assert!(second.status().ready && third.status().ready);
}

async fn member_is_removed(world: World) {
    let [a, b, c] = three_control_planes(&world).await;
    world.cloud(|cloud| {
        _ = cloud
            .faults
            .refuse("s3:PutObject", 500, "InternalError", "")
            .on("etcd/main")
            .once()
    });
    let remove = async || membership(&a).await.remove(&a.ports(), &name('c')).await;
    remove().await.unwrap_err();
    assert_eq!(remove().await.unwrap(), ["removed c from etcd cluster main"]);
    c.comes_to_name(Code::SlotIncomplete, &["If the member was removed"])
        .await;
    assert!(c.machine(|machine| {
        machine
            .files
            .keys()
            .all(|path| !path.starts_with("/etc/kubernetes/manifests/etcd"))
    }));
    sleep(secs(400)).await;
    assert_eq!(
        (member_ids(&world).len(), listed(&world, "api")),
        (4, [a.address(), b.address()].into())
    );
}

async fn changes_that_are_refused(world: World) {
    let [a, _b, c] = three_members(&world).await;
    let (ports, roster) = (a.ports(), world.cloud(|cloud| cloud.stored("etcd/main.json")));
    let says = |done: agent_core::admin::Done, words: &str| {
        assert!(done.clone().unwrap_err().to_string().contains(words), "{done:?}")
    };
    says(
        membership(&a).await.replace(&ports, &name('c')).await,
        "needs only an instance",
    );
    says(
        membership(&a).await.replace(&ports, &name('x')).await,
        "there is no member x",
    );
    says(
        membership(&a).await.add(&ports, &name('d')).await,
        "member d has no main volume",
    );
    let copy = world.cloud(|cloud| cloud.create_volume("main", 'd', 'a'));
    world.cloud(|cloud| cloud.ec2.volume(&copy).snapshot = Some("snap-01".into()));
    says(
        membership(&a).await.add(&ports, &name('d')).await,
        "was made from snap-01",
    );
    world.cloud(|cloud| cloud.renew_volume("main", 'c'));
    says(
        membership(&a).await.replace(&ports, &name('c')).await,
        "c is running on",
    );
    c.terminate();
    says(
        membership(&a).await.add(&ports, &name('d')).await,
        "c of etcd cluster main does not answer",
    );
    says(
        membership(&a).await.remove(&ports, &name('b')).await,
        "would have no quorum",
    );
    assert_eq!(
        world.cloud(|cloud| (cloud.stored("etcd/main.json"), cloud.faults.count("etcd:Change"))),
        (roster, 0)
    );
}

async fn silence_is_not_called_lost_quorum(world: World) {
    let [a, b, c] = three_members(&world).await;
    let refusal = async || {
        membership(&a)
            .await
            .remove(&a.ports(), &name('c'))
            .await
            .unwrap_err()
            .to_string()
    };
    world.cloud(|cloud| _ = cloud.faults.inject("etcd:", Effect::Drop(Step::Tls)).by(&a.id));
    let words = refusal().await;
    assert!(
        words.contains("b: ") && words.contains("UnknownIssuer") && !words.contains("restore"),
        "{words}"
    );

    world.cloud(|cloud| {
        cloud.faults.clear();
        cloud
            .faults
            .inject("etcd:", Effect::Drop(Step::Tcp))
            .by(&a.id)
            .on("member/list")
            .times(2);
    });
    assert!(
        membership(&a)
            .await
            .rows()
            .iter()
            .all(|row| row.is_healthy() && row.error.is_none())
    );

    b.terminate();
    c.terminate();
    let words = refusal().await;
    assert!(
        words.contains("has no quorum") && words.contains("a: status") && words.contains("restore"),
        "{words}"
    );
}

async fn learner_does_not_catch_up(world: World) {
    let [a, _b, _c] = three_members(&world).await;
    world.cloud(|cloud| cloud.create_volume("main", 'd', 'd'));
    world.with(|state| state.etcd.learners_lag = true);
    membership(&a).await.add(&a.ports(), &name('d')).await.unwrap();
    let new = world.launch("etcd", 'd');
    new.comes_to_name(Code::EtcdJoinStalled, &["its vote", "in sync with leader"])
        .await;
    world.with(|state| state.etcd.learners_lag = false);
    new.converges().await;
}

async fn etcd_does_not_start(world: World) {
    world.manage(&example::with_one_member()).await;
    let node = world.member('a');
    node.machine(|machine| {
        machine
            .broken_pods
            .insert("etcd-events".into(), "bind: address already in use".into())
    });
    node.names(
        Code::StaticPodFailing,
        &["etcd-events is not running", "its log: bind: address already in use"],
    )
    .await;
    node.machine(|machine| machine.broken_pods.clear());
    node.converges().await;
}

async fn database_is_full(world: World) {
    let [a, _b, _c] = three_members(&world).await;
    world.with(|state| state.etcd.alarm = Some("ALARM NOSPACE"));
    a.names(Code::EtcdAlarm, &["NOSPACE", "quota-backend-bytes"]).await;
    world.with(|state| state.etcd.alarm = None);
    a.converges().await;
}
