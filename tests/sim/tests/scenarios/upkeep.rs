//! etcd's database grows.

use crate::prelude::*;

scenarios!(
    members_are_defragmented_in_turn_and_the_leader_last,
    defragmenting_waits_for_a_member_that_is_down,
    history_fills_the_quota,
    live_data_fills_the_quota,
);

const MIB: u64 = 1 << 20;

fn free_a_gigabyte(world: &World) {
    world.with(|state| {
        state.etcd.database.history = 1000 * MIB;
        state.compact_etcd();
    });
}

fn defragmentations(world: &World) -> usize {
    world.with(|state| state.etcd.database.defragmented.len())
}

fn raise_the_alarm(world: &World) {
    world.with(|state| {
        let members = state.etcd.clusters.values().flat_map(|raft| raft.members.keys());
        state.etcd.database.without_space.extend(members.take(2).cloned());
    });
}

async fn members_are_defragmented_in_turn_and_the_leader_last(world: World) {
    let nodes = three_members(&world).await;
    sleep(secs(600)).await;
    assert_eq!(defragmentations(&world), 0);
    free_a_gigabyte(&world);
    sleep(secs(900)).await;
    let done = world.with(|state| state.etcd.database.defragmented.clone());
    assert_eq!(
        Vec::from_iter(done.iter().map(|(_, is_leader, _)| *is_leader)),
        [false, false, true]
    );
    assert!(done.windows(2).all(|pair| pair[1].2 - pair[0].2 > secs(100)));
    all_converge(&nodes).await;
}

async fn defragmenting_waits_for_a_member_that_is_down(world: World) {
    let [a, _b, mut c] = three_members(&world).await;
    c.power_off();
    free_a_gigabyte(&world);
    sleep(secs(900)).await;
    a.comes_to_name(Code::EtcdDefragAwaited, &["member c does not answer"])
        .await;
    assert_eq!(defragmentations(&world), 0);
    c.reboot();
    sleep(secs(900)).await;
    a.converges().await;
    assert_eq!(defragmentations(&world), 3);
}

async fn history_fills_the_quota(world: World) {
    let nodes = three_members(&world).await;
    world.with(|state| state.etcd.database.history = 2048 * MIB);
    raise_the_alarm(&world);
    sleep(secs(240)).await;
    assert!(world.with(|state| state.etcd.database.without_space.is_empty()));
    assert_eq!(defragmentations(&world), 3);
    all_converge(&nodes).await;
}

async fn live_data_fills_the_quota(world: World) {
    let nodes = three_members(&world).await;
    world.with(|state| state.etcd.database.live_data = 1800 * MIB);
    nodes[0]
        .comes_to_name(Code::EtcdNearlyFull, &["87% of its quota"])
        .await;
    world.with(|state| state.etcd.database.live_data = 2048 * MIB);
    raise_the_alarm(&world);
    sleep(secs(300)).await;
    nodes[0]
        .names(Code::EtcdAlarm, &["NOSPACE", "quota-backend-bytes"])
        .await;
    let larger = "[etcd.main]\nsettings.quota-backend-bytes = 4294967296";
    publish(&world, &etcd_only().replace("[etcd.main]", larger)).await;
    for node in &nodes {
        assert!(node.apply().await.unwrap());
    }
    all_converge(&nodes).await;
}
