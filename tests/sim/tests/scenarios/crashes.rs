//! The agent is killed at every step, and calls fail at random. The world itself checks for harm.

use crate::prelude::*;
use crate::slots::{each_ends_with_one_whole_slot, move_all_volumes_to_zone_a};
use agent_sim::simulate;

/// The indexes, among all calls of a member's first boot, of those that change something.
fn changing_calls() -> Vec<usize> {
    simulate(1, async |world| {
        world.member('a').converges().await;
        world.cloud(|cloud| {
            cloud.faults.calls.iter().enumerate().filter(|(_, call)| call.is_change()).map(|(index, _)| index).collect()
        })
    })
}

#[test]
fn killed_just_before_and_just_after_every_change() {
    let calls = changing_calls();
    assert!(calls.len() > 50, "{calls:?}");
    for (index, after_effect) in calls.into_iter().flat_map(|index| [(index, false), (index, true)]) {
        simulate(1, async |world| {
            world.cloud(|cloud| _ = cloud.faults.inject("", Effect::Freeze { after_effect }).after(index).once());
            let mut node = world.member('a');
            node.until(secs(120), "the chosen call", |_| world.cloud(|cloud| cloud.faults.hits == 1)).await;
            node.restart_agent();
            each_ends_with_one_whole_slot(&world, &[node]).await;
        });
    }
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
