//! Many workers at once, each publishing a record, against the account's rate limits.

use crate::cloud::Ec2;
use crate::{Instance, World, example, secs, simulate};
use agent_clients::rollout::Order;
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::{Instant, sleep};

/// The slowest that Route 53 usually is.
const SYNC: Duration = secs(60);

#[derive(Debug)]
pub struct Launch {
    /// Three calls for each node, at Route 53's rate.
    pub floor: Duration,
    /// Until the last node had seen its own name resolve.
    pub published: Duration,
    /// Until the last Node was Ready.
    pub joined: Duration,
}

impl Launch {
    /// No record can be served before `SYNC`, so a node that joins sooner has not waited for its own.
    pub fn meets_its_targets(&self) -> bool {
        self.published <= self.floor.mul_f64(1.5) && self.joined < SYNC
    }
}

async fn converge(world: &World, size: usize) -> Vec<Instance> {
    world.cloud(|cloud| {
        cloud.store("cluster.toml", example::with_node_records(example::CONFIG));
        (cloud.route53.sync_delay, cloud.faults.is_terse, cloud.faults.is_long) = (SYNC, true, true);
    });
    let nodes: Vec<_> = (0..size).map(|_| world.worker()).collect();
    for node in &nodes {
        node.until(secs(3600), "convergence", |status| {
            status.ready && status.findings.is_empty()
        })
        .await;
        let name = example::record(&format!("{}.nodes", node.id));
        let served = world.cloud(|cloud| cloud.route53.first_zone().served(&name, "A"));
        assert_eq!(served.unwrap_or_default().1, [node.address()]);
    }
    nodes
}

pub fn launch(size: usize) -> Launch {
    simulate(1, async |world| {
        let statuses: Vec<_> = converge(&world, size).await.iter().map(Instance::status).collect();
        let slowest = |phase: &str| {
            let phases = statuses
                .iter()
                .flat_map(|status| &status.phases)
                .filter(|it| it.name == phase);
            phases
                .map(|it| Duration::from_secs_f64(it.ready_after_seconds.unwrap()))
                .max()
                .unwrap()
        };
        let rate = world.cloud(|cloud| cloud.route53.requests.per_second);
        Launch {
            floor: secs(3 * size as u64).div_f64(rate),
            published: slowest("dns"),
            joined: slowest("join"),
        }
    })
}

/// The share of each allowance that a converged fleet uses over `time`. Route 53 has one, and EC2 and S3 one for each action.
pub fn at_rest(size: usize, time: Duration) -> BTreeMap<String, f64> {
    simulate(1, async |world| {
        let (ports, store) = world.operator();
        Order::create_if_absent(&ports, &store).await.unwrap();
        let _nodes = converge(&world, size).await;
        world.cloud(|cloud| cloud.faults.calls.clear());
        let started = Instant::now();
        sleep(time).await;
        world.cloud(|cloud| {
            let mut shares = BTreeMap::from([("route53".to_owned(), 0.0)]);
            for call in &cloud.faults.calls {
                let (allowance, rate) = match call.action.split(':').next() {
                    Some("route53") => ("route53", cloud.route53.requests.per_second),
                    Some("ec2") => (&*call.action, Ec2::allowance(&call.action).per_second),
                    // S3 User Guide, "Best practices design patterns".
                    Some("s3") => (
                        &*call.action,
                        if call.action == "s3:GetObject" { 5500.0 } else { 3500.0 },
                    ),
                    _ => continue,
                };
                *shares.entry(allowance.into()).or_default() += 1.0 / rate / started.elapsed().as_secs_f64();
            }
            shares
        })
    })
}
