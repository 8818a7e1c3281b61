//! kOps' and EKS' documents, mutated at random, all the way to a node's files. Nothing may panic.

use crate::prelude::*;
use agent_core::offline::{self, Facts};
use agent_frontends::boot::Boot;
use agent_sim::kops::{CONTROL_PLANE, config_hash};
use agent_sim::{eks, fuzz, inputs};

const ROUNDS: usize = 300;

#[test]
fn no_front_end_panics() {
    agent_sim::simulate(1, async |world: World| {
        world.kops();
        let mut node = world.kops_control_plane('a');
        node.kill_agent();
        let facts: Facts = serde_json::from_str(include_str!("../../../../examples/facts.json")).unwrap();
        let renders = async |boot: &[u8]| {
            let boot = Boot::parse("file", boot).ok()?;
            let node = facts
                .node(&node.ports(), boot, &example::STORE.parse().unwrap(), None, false)
                .await
                .ok()?;
            offline::all(&node, &facts, None).ok()
        };
        let mut random = fastrand::Rng::with_seed(1);
        let mut mangled = |text: &str| {
            let mut bytes = Vec::from(text);
            fuzz::mutate(&mut random, &mut bytes);
            String::from_utf8_lossy(&bytes).into_owned()
        };

        // Without the keys and hashes, which would take most of the mutations.
        let whole = world.cloud(|cloud| cloud.stored(CONTROL_PLANE)).unwrap();
        let (fixed, free): (Vec<_>, Vec<_>) = whole.lines().partition(|line| line.len() > 200);
        let node_config = eks::node_config(
            "kubelet: {flags: [--v=2], config: {maxPods: 5}, maxPodsExpression: max_pods - 1}\n  \
             containerd: {config: \"[grpc]\\nuid = 0\", baseRuntimeSpec: {process: {rlimits: []}}}\n  \
             instance: {localStorage: {strategy: RAID0}, environment: {default: {A: b}}}",
        )
        .replace(&eks::ca(), "Y2E=");
        let mut accepted = [0; 2];
        for _ in 0..ROUNDS {
            let config = format!("{}\n{}", fixed.join("\n"), mangled(&free.join("\n")));
            let kube_env = inputs::KUBE_ENV.replace("AAAA", &config_hash(&config));
            world.cloud(|cloud| cloud.store(CONTROL_PLANE, config));
            accepted[0] += usize::from(renders(kube_env.as_bytes()).await.is_some());
            accepted[1] += usize::from(renders(mangled(&node_config).as_bytes()).await.is_some());
            _ = Boot::parse("file", mangled(&kube_env).as_bytes());
        }
        assert!(
            accepted.iter().all(|count| (10..ROUNDS - 10).contains(count)),
            "{accepted:?} were accepted"
        );
    });
}
