//! A sample of the long proofs that `cargo sim` makes, and races for slots under random faults.

use crate::prelude::*;
use crate::slots::{each_ends_with_one_whole_slot, move_all_volumes_to_zone_a};
use agent_sim::crash_points::{Death, calls_of, die_at};
use agent_sim::crashes::Boot;
use agent_sim::operations::{Operation, Victim};
use agent_sim::{chaos, fleet, simulate};

#[test]
fn each_kind_of_boot_survives_a_crash() {
    for boot in Boot::ALL {
        let calls = calls_of(|chooser| boot.play(chooser));
        assert!(calls.len() > 100, "{boot:?}");
        for (number, call) in calls.iter().enumerate().step_by(calls.len() / 3) {
            let worst = *Death::possible_at(call).last().unwrap();
            die_at(number, worst, |chooser| boot.play(chooser));
        }
    }
}

#[test]
fn each_operation_survives_a_crash() {
    for operation in Operation::ALL {
        die_at(100, Death::KilledAfter, |chooser| {
            operation.play(Victim::Laptop, chooser)
        });
    }
}

#[test]
fn a_seed_replays_exactly() {
    let life = chaos::live(0);
    assert!(life.faults > 50 && life.boots.values().sum::<usize>() > 10, "{life:?}");
    assert_eq!(chaos::live(0), life);
}

#[test]
fn workers_at_rest_do_not_call_route_53() {
    assert_eq!(fleet::at_rest(20, secs(300))["route53"], 0.0);
}

#[test]
fn random_faults_kills_and_reboots_end_in_one_slot_each() {
    const ACTIONS: [&str; 8] = [
        "ec2:Attach",
        "ec2:",
        "s3:",
        "route53:",
        "files:Write",
        "systemd:",
        "disks:",
        "api:",
    ];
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
