//! One seeded life of a rollout or a rotation. Faults strike the laptop and the nodes, and the operator runs the command
//! again whenever it fails. The cluster must serve throughout, and once the faults end the command must finish.

use super::Tally;
use crate::operations::Operation;
use crate::{Instance, ScaledCluster, World, secs};
use agent_clients::rollout::progress::KeyKind;
use agent_core::admin::Refusal;
use std::cell::Cell;
use tokio::time::sleep;

const OPERATIONS: [(Operation, &str); 6] = [
    (Operation::Rollout, "a config is rolled out in place"),
    (Operation::Replacement, "every instance is replaced by a rollout"),
    (Operation::Rotation(KeyKind::Ca), "the CA is rotated"),
    (Operation::Rotation(KeyKind::EtcdCa), "etcd's CA is rotated"),
    (
        Operation::Rotation(KeyKind::Encryption),
        "the key of Secrets is rotated",
    ),
    (
        Operation::Rotation(KeyKind::ServiceAccount),
        "the key of tokens is rotated",
    ),
];

pub async fn live(world: World, seed: u64) -> Tally {
    let mut random = fastrand::Rng::with_seed(seed);
    let (operation, name) = OPERATIONS[random.usize(..OPERATIONS.len())];
    let cluster = operation.prepare(&world).await;
    let before = operation.key_in(&world);
    world.cloud(|cloud| cloud.faults.noise = Some((random.fork(), random.f64() / 50.0)));
    let mut tally = Tally::default();
    tally.strikes.insert(name, 1);
    let is_calm = Cell::new(false);
    let strikes = async {
        for _ in 0..random.usize(5..30) {
            sleep(secs(random.u64(..60))).await;
            strike(&world, &cluster, &mut random, &mut tally);
        }
        world.cloud(|cloud| cloud.faults.clear());
        is_calm.set(true);
    };
    tokio::join!(strikes, run_until_it_finishes(operation, &world, &is_calm));
    operation.has_worked(&world, &cluster, before).await;
    let launched = world.cloud(|cloud| cloud.instances.len());
    *tally.boots.entry(IN_AN_OPERATION).or_default() += launched;
    tally.with_calls_of(&world)
}

const IN_AN_OPERATION: &str = "in a rollout or rotation";

async fn run_until_it_finishes(operation: Operation, world: &World, is_calm: &Cell<bool>) {
    // The first run in calm may still halt at a trial that the faults had spoiled.
    let mut failures_in_calm = 0;
    loop {
        let began_in_calm = is_calm.get();
        let laptop = world.laptop();
        let outcome = tokio::select! {
            biased;
            outcome = operation.run(&laptop) => outcome,
            () = laptop.crash() => Err(Refusal::from("the laptop has crashed".to_owned())),
        };
        let Err(refusal) = outcome else { return };
        world.cloud(|cloud| cloud.faults.note("laptop", &refusal.to_string()));
        failures_in_calm += usize::from(began_in_calm);
        assert!(failures_in_calm < 2, "{operation:?} does not finish: {refusal}");
        sleep(secs(30)).await;
    }
}

/// No control plane goes down, since nothing could keep the quorum if that came during another's turn.
fn strike(world: &World, cluster: &ScaledCluster, random: &mut fastrand::Rng, tally: &mut Tally) {
    let (event, group, work): (_, _, fn(&mut Instance)) = match random.u8(..4) {
        0 => ("the agent is killed", "control-plane", Instance::restart_agent),
        1 => ("the agent is killed", "nodes", Instance::restart_agent),
        2 => ("the machine reboots", "nodes", Instance::reboot),
        _ => ("the power is cut", "nodes", Instance::cut_power),
    };
    let mut ids = cluster.ids(group);
    ids.retain(|id| cluster.count(|node| node.id == *id) > 0);
    let Some(id) = random.choice(ids) else { return };
    cluster.with(&id, work);
    world.cloud(|cloud| cloud.faults.note(&id, event));
    *tally.strikes.entry(event).or_default() += 1;
    *tally.boots.entry(IN_AN_OPERATION).or_default() += usize::from(event != "the agent is killed");
}
