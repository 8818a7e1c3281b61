//! Control planes of kOps up to 1.35, where the agent does protokube's job.

use crate::prelude::*;
use agent_sim::kops::CHANNELS;
use serde_json::{Value, json};

scenarios![
    the_node_is_labelled_and_add_ons_are_applied_for_life,
    a_channel_that_fails_holds_up_nothing,
    a_channel_that_hangs_does_not_hold_up_the_node,
];

fn labels(world: &World, node: &Instance) -> Value {
    world.with(|state| state.cluster.nodes[&node.id].labels.clone())
}

fn runs(world: &World, channel: &str) -> usize {
    let calls = |cloud: &mut agent_sim::cloud::Cloud| {
        cloud
            .faults
            .calls
            .iter()
            .filter(|call| call.action == "channels:Apply" && call.target.ends_with(channel))
            .count()
    };
    world.cloud(calls)
}

fn detail(node: &Instance) -> String {
    node.status()
        .phases
        .into_iter()
        .find(|phase| phase.name == "channels")
        .unwrap()
        .detail
}

async fn the_node_is_labelled_and_add_ons_are_applied_for_life(world: World) {
    world.kops_with_protokube();
    let mut node = world.kops_control_plane('a');
    node.converges().await;
    let wanted = json!({
        "node-role.kubernetes.io/control-plane": "",
        "kops.k8s.io/kops-controller-pki": "",
        "node.kubernetes.io/exclude-from-external-load-balancers": "",
    });
    assert_eq!(labels(&world, &node), wanted);
    assert!(node.machine(|machine| !machine.leads_somewhere("/opt/kops/bin/protokube")));

    world.with(|state| state.cluster.nodes.get_mut(&node.id).unwrap().labels = json!({}));
    node.reboot();
    node.converges().await;
    world.cloud(|cloud| cloud.faults.calls.clear());
    sleep(secs(600)).await;
    assert!(CHANNELS.iter().all(|channel| (8..=10).contains(&runs(&world, channel))));
    assert_eq!(
        (labels(&world, &node), detail(&node)),
        (wanted, "applied: 2 of 2".into())
    );
    let changes: Vec<String> =
        world.cloud(|cloud| cloud.faults.changes().iter().map(|it| it.action.to_string()).collect());
    assert!(
        changes
            .iter()
            .all(|it| it == "channels:Apply" || it.starts_with("autoscaling:")),
        "{changes:?}"
    );
}

async fn a_channel_that_fails_holds_up_nothing(world: World) {
    world.kops_with_protokube();
    let channel = world.cloud(|cloud| cloud.unstore(CHANNELS[0])).unwrap();
    let node = world.kops_control_plane('a');
    // Early passes fail on every new cluster, so at first this is no finding.
    node.converges().await;
    sleep(secs(30)).await;
    assert!(detail(&node).starts_with("applied: 1 of 2; ") && detail(&node).contains("no such channel"));
    sleep(secs(300)).await;
    node.names(Code::ChannelNotApplied, &[CHANNELS[0], "no such channel"])
        .await;
    assert!(node.is_ready() && runs(&world, CHANNELS[1]) >= 5);
    world.cloud(|cloud| cloud.store(CHANNELS[0], channel));
    node.converges().await;
}

async fn a_channel_that_hangs_does_not_hold_up_the_node(world: World) {
    world.kops_with_protokube();
    let stall = Effect::Stall {
        after_effect: false,
        time: secs(290),
    };
    world.cloud(|cloud| _ = cloud.faults.inject("channels:Apply", stall));
    world
        .kops_control_plane('a')
        .until(secs(120), "readiness", |status| status.ready)
        .await;
}
