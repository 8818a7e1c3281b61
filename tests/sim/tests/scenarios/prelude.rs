//! What most scenarios need.

use agent_core::admin::member::Membership;
use agent_frontends::native::{self, ClusterConfig};
pub use agent_model::finding::Code;
pub use agent_ports::fault::Step;
use agent_ports::names::Label;
pub use agent_ports::paths;
pub use agent_sim::example::with_dedicated_etcd as etcd_only;
pub use agent_sim::faults::Effect;
pub use agent_sim::{Instance, Laptop, ScaledCluster, World, example, secs};
pub use tokio::time::sleep;

/// Ends all injected faults, and asserts that the node then converges with no restart.
pub async fn heals(world: &World, node: &Instance) {
    world.cloud(|cloud| cloud.faults.clear());
    node.converges().await;
}

pub async fn all_converge(nodes: &[Instance]) {
    for node in nodes {
        node.converges().await;
    }
}

async fn three(world: &World, config: &str, group: &str) -> [Instance; 3] {
    world.manage(config).await;
    let nodes = ['a', 'b', 'c'].map(|zone| world.launch(group, zone));
    all_converge(&nodes).await;
    nodes
}

pub async fn three_members(world: &World) -> [Instance; 3] {
    three(world, &etcd_only(), "etcd").await
}

pub async fn three_control_planes(world: &World) -> [Instance; 3] {
    three(world, example::CONFIG, "control-plane").await
}

/// Adds lines to the workers' table in the stored config.
pub fn give_workers(world: &World, lines: &str) {
    world.cloud(|cloud| cloud.edit_config("[groups.nodes]", &format!("[groups.nodes]\n{lines}")));
}

/// `agent apply`, to the end of the trial.
pub async fn applies(node: &Instance) {
    assert!(node.apply().await.unwrap());
    node.until(secs(600), "the trial's end", |status| {
        status.config.as_ref().unwrap().on_trial_until.is_none()
    })
    .await;
}

pub fn parsed(text: &str) -> ClusterConfig {
    native::load("cluster.toml", text.as_bytes()).unwrap().config
}

pub fn name(member: char) -> Label {
    member.to_string().parse().unwrap()
}

/// `agent cluster publish`.
pub async fn publish(world: &World, text: &str) {
    let ((ports, store), config) = (world.operator(), parsed(text));
    let change = agent_core::admin::publish::examine(&ports, &store, &config, text.as_bytes(), &Default::default())
        .await
        .unwrap();
    change.upload(&ports, &store, &config, text.as_bytes()).await.unwrap();
}

/// New instances take the published config from here on, as after a rollout.
pub fn pass_the_canaries(world: &World) {
    world.cloud(|cloud| cloud.objects.retain(|key, _| !key.contains("/rollout/gates/")));
}

/// What `agent member` sees on this node.
pub async fn membership(node: &Instance) -> Membership {
    Membership::read(&node.ports(), paths::BOOT_CONFIG).await.unwrap()
}

/// Gives a group of the example the IAM policy that the first release printed for it.
pub fn give_released_policy(world: &World, group: &str) {
    let path = format!(
        "{}/../stored/format-1/policies/{group}.json",
        env!("CARGO_MANIFEST_DIR")
    );
    let policy = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    world.cloud(|cloud| cloud.iam.given.insert(group.into(), policy));
}

#[track_caller]
pub fn assert_says(text: &str, words: &[&str]) {
    assert!(words.iter().all(|word| text.contains(word)), "no {words:?} in:\n{text}");
}
