//! The agent is killed at every step, and calls fail at random. The world itself checks for harm.

use crate::prelude::*;
use crate::slots::{each_ends_with_one_whole_slot, move_all_volumes_to_zone_a};
use agent_sim::faults::Call;
use agent_sim::simulate;

/// Plays `start` once to learn the new node's calls. Then plays it again for each change that the node makes,
/// and kills its agent just before that change, and just after.
fn killed_at_every_change(start: impl AsyncFn(&World) -> Vec<Instance>) -> usize {
    let changes: Vec<usize> = simulate(1, async |world| {
        let nodes = start(&world).await;
        let before = world.cloud(|cloud| cloud.faults.calls.len());
        nodes[0].converges().await;
        let is_ours = |call: &Call| call.is_change() && call.caller == nodes[0].id;
        world.cloud(|cloud| {
            cloud.faults.calls[before..].iter().enumerate().filter(|it| is_ours(it.1)).map(|it| it.0).collect()
        })
    });
    for (index, after_effect) in changes.iter().flat_map(|index| [(*index, false), (*index, true)]) {
        simulate(1, async |world| {
            let mut nodes = start(&world).await;
            world.cloud(|cloud| _ = cloud.faults.inject("", Effect::Freeze { after_effect }).after(index).once());
            nodes[0].until(secs(120), "the chosen call", |_| world.cloud(|cloud| cloud.faults.hits == 1)).await;
            nodes[0].restart_agent();
            nodes[0].converges().await;
        });
    }
    changes.len()
}

#[test]
fn member_that_joins_is_killed_at_every_change() {
    assert!(killed_at_every_change(async |world| vec![world.member('a')]) > 50);
}

#[test]
fn founder_is_killed_at_every_change() {
    let found = async |world: &World| {
        world.manage(&example::with_one_member().replace("[etcd.events]\nmembers = [\"a\"]", "")).await;
        world.cloud(|cloud| cloud.route53.sync_delay = secs(1));
        vec![world.member('a')]
    };
    assert!(killed_at_every_change(found) > 100);
}

#[test]
fn a_seed_replays_exactly() {
    let life = agent_sim::chaos::live(0);
    assert!(life.faults > 50 && life.boots > 10, "{life:?}");
    assert_eq!(agent_sim::chaos::live(0), life);
}

#[test]
fn clusters_live_through_random_faults() {
    (1..6).for_each(|seed| _ = agent_sim::chaos::live(seed));
}

#[test]
fn random_faults_kills_and_reboots_end_in_one_slot_each() {
    const ACTIONS: [&str; 8] = ["ec2:Attach", "ec2:", "s3:", "route53:", "files:Write", "systemd:", "disks:", "api:"];
    for seed in 0..40 {
        simulate(seed, async |world| {
            let mut random = fastrand::Rng::with_seed(seed);
            move_all_volumes_to_zone_a(&world);
            world.cloud(|cloud| (cloud.ec2.lag, cloud.ec2.latency) = (secs(random.u64(..30)), secs(random.u64(1..10))));
            let mut nodes = [(); 3].map(|()| world.member('a'));
            for _ in 0..40 {
                let (action, node) = (ACTIONS[random.usize(..ACTIONS.len())], &mut nodes[random.usize(..3)]);
                match random.u8(..10) {
                    0 => node.reboot(),
                    1 => std::mem::replace(node, world.member('a')).terminate(),
                    2 | 3 => node.restart_agent(),
                    4..7 => world.cloud(|cloud| _ = cloud.faults.inject(action, Effect::LoseReply).once()),
                    _ => world.cloud(|cloud| _ = cloud.faults.refuse(action, 500, "InternalError", "injected").once()),
                }
                sleep(secs(random.u64(..2000)) / 1000).await;
            }
            world.cloud(|cloud| cloud.faults.clear());
            each_ends_with_one_whole_slot(&world, &nodes).await;
        });
    }
}
