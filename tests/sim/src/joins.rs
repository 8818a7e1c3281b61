//! Many workers join a running cluster in the same instant, each by asking the control plane for its certificates.

use crate::cloud::faults::Call;
use crate::{ScaledCluster, example, simulate};
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::Instant;

pub struct Joining {
    /// Until the last was ready, to the second.
    pub time: Duration,
    /// Those to AWS of the workers and the control planes, the throttled ones too, by action and folder of the store.
    pub calls: BTreeMap<String, usize>,
    pub throttled: usize,
}

impl Joining {
    pub fn calls_to_aws(&self) -> usize {
        self.calls.values().sum()
    }
}

fn count_by_kind(calls: &[Call]) -> BTreeMap<String, usize> {
    let store = example::object_path("");
    let mut counts = BTreeMap::new();
    for call in calls.iter().filter(|call| call.is_aws()) {
        let (_, key) = call.target.split_once(&store).unwrap_or_default();
        // Requests, answers and reports are named for their instance.
        let (folder, _) = key.split_once("arn:").unwrap_or((key, ""));
        *counts.entry(format!("{} {folder}", call.action)).or_default() += 1;
    }
    counts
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
            calls: count_by_kind(&cloud.faults.calls),
            throttled: cloud.throttled - throttled_before,
        })
    })
}
