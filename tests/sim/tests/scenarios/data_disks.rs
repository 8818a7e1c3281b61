//! Volumes that grow, data volumes, and instance store.

use crate::prelude::*;
use agent_model::marks;
use agent_ports::Signature;
use agent_sim::machine::Platter;

scenarios!(
    full_volume_is_enlarged,
    more_workers_than_data_volumes,
    data_volume_keeps_its_files,
    selector_is_rewritten,
    selector_matches_the_root_volume,
    selector_matches_etcds_volumes,
    used_data_volume_looks_blank,
    instance_store_of_each_size,
    instance_store_is_someone_elses,
);

const CACHE: &str = "volumes = [{ select = \"role=cache\", mount = \"/srv/cache\" }]";

fn mounts(node: &Instance) -> Vec<String> {
    node.machine(|machine| machine.mounts.iter().map(|mount| mount.path.clone()).collect())
}

fn signature(kind: &str) -> Option<Signature> {
    Some(Signature {
        kind: kind.into(),
        ..Signature::default()
    })
}

async fn full_volume_is_enlarged(world: World) {
    let (node, volume) = (world.member('a'), world.cloud(|cloud| cloud.volume_of("events", 'a')));
    node.converges().await;
    world.with(|state| state.platter(&volume).used = Platter::SIZE / 20 * 19);
    node.comes_to_name(Code::VolumeNearlyFull, &[&volume, "95% full"]).await;
    assert!(node.is_ready());
    world.with(|state| state.platter(&volume).enlarged_by = Platter::SIZE);
    node.converges().await;
    assert_eq!(
        world.cloud(|cloud| ["disks:Grow", "disks:Unmount"].map(|it| cloud.faults.count(it))),
        [1, 0]
    );
}

async fn more_workers_than_data_volumes(world: World) {
    give_workers(&world, CACHE);
    world.cloud(|cloud| {
        cloud.provide_extras(3, 'a');
        cloud.provide_extras(1, 'b');
        cloud.ec2.lag = secs(15);
        cloud.faults.inject("ec2:AttachVolume", Effect::LoseReply).times(2);
    });
    let mut nodes = Vec::from_iter((0..4).map(|_| world.worker()));
    sleep(secs(300)).await;
    nodes.sort_by_key(Instance::is_ready);
    assert!(
        nodes
            .iter()
            .map(|node| node.machine(|machine| machine.disks.len()))
            .eq([0, 1, 1, 1])
    );
    nodes[0]
        .names(
            Code::DataVolumeUnavailable,
            &["/srv/cache", &nodes[1].id, "available in us-west-2b"],
        )
        .await;
    nodes.pop().unwrap().terminate();
    all_converge(&nodes).await;
}

async fn data_volume_keeps_its_files(world: World) {
    let volume = world.cloud(|cloud| cloud.ec2.create("us-west-2a", Default::default()));
    give_workers(&world, &CACHE.replace("role=cache", &volume));
    world.with(|state| {
        state.cloud.ec2.volume(&volume).snapshot = Some("snap-1".into());
        let platter = state.platter(&volume);
        (platter.probe.signature, platter.root, platter.precious) = (signature("xfs"), vec!["models".into()], true);
    });
    let mut node = world.worker();
    node.converges().await;
    node.power_off();
    node.reboot();
    world.cloud(|cloud| ["s3:", "ec2:"].map(|service| _ = cloud.faults.inject(service, Effect::Drop(Step::Tcp))));
    assert!(
        node.ports()
            .systemd
            .unit("kubelet.service")
            .await
            .unwrap()
            .process
            .is_none(),
        "it ran with no volume"
    );
    node.until(secs(60), "readiness", |status| status.ready).await;
    assert_eq!(mounts(&node), ["/srv/cache"]);
}

/// Before the node is first ready, while it still follows the store.
async fn selector_is_rewritten(world: World) {
    give_workers(&world, CACHE);
    world.cloud(|cloud| cloud.unstore("join/token"));
    let (volume, node) = (
        world.cloud(|cloud| cloud.provide_extras(1, 'a').remove(0)),
        world.worker(),
    );
    node.until(secs(60), "the mount", |_| !mounts(&node).is_empty()).await;
    world.cloud(|cloud| cloud.edit_config("role=cache", &volume));
    sleep(secs(60)).await;
    world.cloud(|cloud| cloud.store("join/token", example::TOKEN));
    node.converges().await;
    assert!(mounts(&node) == ["/srv/cache"] && world.cloud(|cloud| cloud.faults.count("ec2:AttachVolume")) == 1);
}

async fn selector_matches_the_root_volume(world: World) {
    give_workers(&world, CACHE);
    let (root, node) = (
        world.cloud(|cloud| cloud.provide_extras(1, 'a').remove(0)),
        world.worker(),
    );
    world.cloud(|cloud| {
        cloud.attach(&root, &node.id, "/dev/sdb").unwrap();
        // Only a launch can give it this name.
        cloud.ec2.volume(&root).attachments[0].device = "/dev/xvda".into();
    });
    node.names(Code::DataVolumeUnavailable, &[&root]).await;
    world.cloud(|cloud| cloud.provide_extras(1, 'a'));
    node.converges().await;
}

async fn selector_matches_etcds_volumes(world: World) {
    give_workers(
        &world,
        &CACHE.replace("role=cache", &format!("{}=owned", marks::cluster_tag(example::CLUSTER))),
    );
    let node = world.worker();
    node.names(Code::DataVolumeUnavailable, &[]).await;
    let volume = world.cloud(|cloud| cloud.volume_of("main", 'a'));
    let refusal = world
        .cloud(|cloud| cloud.caller(&node.id).attach(&volume, &node.id, "/dev/sdf"))
        .unwrap_err();
    assert_eq!(
        (&*refusal.code, world.cloud(|cloud| cloud.faults.count("ec2:Attach"))),
        ("UnauthorizedOperation", 0)
    );
}

async fn used_data_volume_looks_blank(world: World) {
    give_workers(&world, CACHE);
    let (volume, first) = (
        world.cloud(|cloud| cloud.provide_extras(1, 'a').remove(0)),
        world.worker(),
    );
    first.converges().await;
    first.terminate();
    world.with(|state| {
        state.cloud.ec2.forget_tag('a', marks::USED_TAG);
        state.platter(&volume).probe = Default::default();
    });
    world
        .worker()
        .names(Code::VolumeEmptied, &[&volume, "marked as used"])
        .await;
}

async fn instance_store_of_each_size(world: World) {
    give_workers(&world, "instance_store = true");
    for disks in [0, 1, 3] {
        let mut node = world.worker();
        node.give_instance_store(disks);
        for _ in 0..2 {
            node.converges().await;
            let all = [paths::INSTANCE_STORE, paths::CONTAINERD_DATA, paths::KUBELET_DATA];
            assert_eq!(mounts(&node), all[..if disks == 0 { 0 } else { 3 }]);
            node.reboot();
        }
    }
    let counts =
        ["disks:Stripe", "disks:FormatEnd", "disks:Copy"].map(|it| world.cloud(|cloud| cloud.faults.count(it)));
    assert_eq!(counts, [3, 2, 4], "a reboot keeps what is there");
}

async fn instance_store_is_someone_elses(world: World) {
    give_workers(&world, "instance_store = true");
    for disks in [1, 2] {
        let node = world.worker();
        node.give_instance_store(disks);
        let disk = node.machine(|machine| machine.instance_store[disks - 1].clone());
        world.with(|state| {
            *state.platter(&disk) = Platter {
                precious: true,
                ..Platter::default()
            }
        });
        world.with(|state| state.platter(&disk).probe.signature = signature("ext3"));
        node.names(Code::VolumeUnexpectedContents, &["instance store", "ext3"])
            .await;
    }
}
