//! `agent reset`, and disks that were another node's.

use crate::prelude::*;
use agent_sim::machine::Machine;

scenarios!(
    worker_is_left_as_it_was,
    member_keeps_its_data,
    any_step_may_fail,
    half_of_kubelets_pair_is_left,
    withdrawn_name_is_not_taken_from_a_cache,
    busy_disk_is_not_detached,
    clone_reuses_no_key
);

fn fingerprint(machine: &mut Machine) -> impl PartialEq + std::fmt::Debug + use<> {
    let enabled = machine.service("kubelet.service").enabled;
    (
        machine.files.clone(),
        machine.sysctls["net.ipv4.ip_forward"].clone(),
        machine.nat_exemptions.len(),
        machine.mounts.len(),
        enabled,
    )
}

async fn worker_is_left_as_it_was(world: World) {
    world.cloud(|cloud| cloud.store("cluster.toml", example::with_node_records(example::CONFIG)));
    let mut node = world.worker();
    node.machine(|machine| machine.write("/etc/kubernetes/manifests/theirs.txt", "x"));
    let (before, name) = (
        node.machine(fingerprint),
        example::record(&format!("{}.nodes", node.id)),
    );
    for _ in 0..3 {
        node.converges().await;
        node.reset().await.unwrap();
        assert_eq!(node.machine(fingerprint), before);
        assert_eq!(
            world.cloud(|cloud| ["A", "TXT"].map(|kind| cloud.route53.first_zone().listed(&name, kind).len())),
            [0, 0]
        );
        assert_eq!(
            node.ports()
                .systemd
                .unit("containerd.service")
                .await
                .unwrap()
                .process
                .unwrap()
                .inputs,
            None
        );
        assert_eq!(node.reset().await, Ok(Vec::new()));
        world.with(|state| state.cluster.nodes.remove(&node.id)).unwrap();
        node.restart_agent();
    }
}

async fn member_keeps_its_data(world: World) {
    let mut nodes = three_control_planes(&world).await;
    let volumes = world.cloud(|cloud| ["main", "events"].map(|cluster| cloud.volume_of(cluster, 'a')));
    let platters = || world.with(|state| volumes.clone().map(|volume| state.platter(&volume).clone()));
    let (before, members) = (platters(), world.with(|state| format!("{:?}", state.etcd.clusters)));
    let steps = nodes[0].reset().await.unwrap();
    let detached = Vec::from_iter(steps.iter().filter(|step| step.starts_with("detach")));
    assert!(detached.len() == 2 && detached[1].contains(&*volumes[0]), "{steps:#?}");
    assert!(
        platters() == before && nodes[0].machine(|it| it.files.values().all(|it| !it.text().contains("PRIVATE KEY")))
    );
    let listed = |prefix| world.cloud(|cloud| cloud.route53.first_zone().listed(&example::record(prefix), "A"));
    assert_eq!(
        (listed("api"), listed("etcd-a")),
        (vec![nodes[1].address(), nodes[2].address()], vec![nodes[0].address()])
    );

    nodes[0] = world.member('a');
    all_converge(&nodes).await;
    assert_eq!(world.with(|state| format!("{:?}", state.etcd.clusters)), members);
}

/// The agent is started again after a reset that was cut short.
async fn half_of_kubelets_pair_is_left(world: World) {
    for path in paths::KUBELET_SERVING_PAIR {
        let mut node = world.worker();
        node.converges().await;
        node.machine(|machine| machine.files.remove(path)).unwrap();
        node.reboot();
        node.converges().await;
    }
}

/// The reset fails once the name is gone, and the agent is started again while a resolver still has the answer.
async fn withdrawn_name_is_not_taken_from_a_cache(world: World) {
    world.cloud(|cloud| cloud.store("cluster.toml", example::with_node_records(example::CONFIG)));
    let mut node = world.worker();
    node.converges().await;
    let name = example::record(&format!("{}.nodes", node.id));
    let listed = || world.cloud(|cloud| cloud.route53.first_zone().listed(&name, "A"));
    world.cloud(|cloud| _ = cloud.faults.inject("route53:Change", Effect::LoseReply).once());
    node.reset().await.unwrap_err();
    assert!(listed().is_empty());
    node.restart_agent();
    node.converges().await;
    assert_eq!(listed(), [node.address()]);
}

/// A second run finishes what a failed one began.
async fn any_step_may_fail(world: World) {
    for call in (0..).step_by(3) {
        let mut node = world.worker();
        let before = node.machine(fingerprint);
        node.converges().await;
        node.kill_agent();
        let hits = world.cloud(|cloud| {
            cloud
                .faults
                .inject("", Effect::LoseReply)
                .by(&node.id)
                .after(call)
                .once();
            cloud.faults.hits
        });
        _ = node.reset().await;
        if world.cloud(|cloud| cloud.faults.hits) == hits {
            return assert!(call > 60);
        }
        node.reset().await.unwrap();
        assert_eq!(node.machine(fingerprint), before, "call {call}");
    }
}

async fn busy_disk_is_not_detached(world: World) {
    let (mut node, volume) = (world.member('a'), world.cloud(|cloud| cloud.volume_of("events", 'a')));
    node.converges().await;
    node.machine(|machine| machine.used_by_containers.insert(volume.clone()));
    assert!(
        node.reset()
            .await
            .unwrap_err()
            .to_string()
            .contains(&format!("{volume} (/dev/"))
    );
    assert_eq!(world.cloud(|cloud| cloud.faults.count("ec2:Detach")), 0);
    node.machine(|machine| machine.used_by_containers.clear());
    node.reset().await.unwrap();
    assert_eq!(world.cloud(|cloud| cloud.faults.count("ec2:Detach")), 2);
}

async fn clone_reuses_no_key(world: World) {
    let [a, b, c] = three_control_planes(&world).await;
    c.terminate();
    let clone = world.clone_of(&a, 'c');
    assert_eq!(clone.converges().await.node.member.as_deref(), Some("c"));
    let keys = |node: &Instance| {
        let is_own = |path: &str| {
            (path.ends_with(".key") || path.ends_with("admin.conf"))
                && !["ca.key", "sa.key", "kubelet.key"].iter().any(|it| path.ends_with(it))
        };
        node.machine(|it| Vec::from_iter(it.files.iter().filter(|(path, _)| is_own(path)).map(|it| it.1.clone())))
    };
    assert!(keys(&clone).len() > 10 && keys(&clone).iter().all(|key| !keys(&a).contains(key)));
    all_converge(&[a, b]).await;
}
