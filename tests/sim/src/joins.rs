//! Many workers join a running cluster in the same instant, each by asking the control plane for its certificates.

use crate::{ScaledCluster, example, simulate};
use std::time::Duration;
use tokio::time::Instant;

#[derive(Debug)]
pub struct Joining {
    /// Until the last was ready, to the second.
    pub time: Duration,
    /// Of the workers and the control planes, the throttled ones too.
    pub calls_to_aws: usize,
    pub throttled: usize,
}

pub fn join_at_once(workers: usize) -> Joining {
    simulate(1, async |world| {
        let config = example::without_routes(example::CONFIG);
        let cluster = ScaledCluster::start(&world, &config, &[]).await;
        world.cloud(|cloud| cloud.faults.calls.clear());
        let (began, throttled_before) = (Instant::now(), world.cloud(|cloud| cloud.throttled));
        for _ in 0..workers {
            cluster.launch("nodes", 'a');
        }
        cluster.converges().await;
        world.cloud(|cloud| Joining {
            time: began.elapsed(),
            calls_to_aws: cloud.faults.calls.iter().filter(|call| call.is_aws()).count(),
            throttled: cloud.throttled - throttled_before,
        })
    })
}
