//! A restore that makes its own volumes, its undo, the second store, and the proof of backups.

use crate::prelude::*;
use agent_clients::rollout::progress::KeyKind;
use agent_core::admin::copy;
use agent_core::operations::{members, restore};
use agent_core::report::fleet;
use agent_sim::example::CONFIG;

scenarios!(
    a_healthy_cluster_is_restored_undone_and_restored_again,
    an_undo_outlasts_an_abandoned_restore_and_a_rotation,
    volumes_are_lost_with_their_instances,
    the_first_bucket_is_gone,
    a_backup_that_cannot_be_restored_is_found_out,
);

fn put(world: &World, name: &str) {
    world.lock().cluster.objects.insert(name.into(), "".into());
}

fn has(world: &World) -> [bool; 2] {
    ["saved", "later"].map(|name| world.lock().cluster.objects.contains_key(name))
}

/// With one object from before the newest backup, and one from after it.
async fn cluster_with_a_backup(world: &World, config: &str) -> ScaledCluster {
    let cluster = ScaledCluster::start(world, config, &[("nodes", 1)]).await;
    put(world, "saved");
    members::back_up(world.laptop().operator(), Laptop::SCRATCH)
        .await
        .unwrap();
    put(world, "later");
    cluster.must_serve.set(false);
    cluster
}

async fn a_healthy_cluster_is_restored_undone_and_restored_again(world: World) {
    let cluster = cluster_with_a_backup(&world, CONFIG).await;
    let laptop = world.laptop();
    let original = world.cloud(|cloud| cloud.volume_of("main", 'a'));
    world.cloud(|cloud| (cloud.ec2.volume(&original).capacity.gib, cloud.ec2.lag) = (77, secs(8)));
    laptop.restore().await.unwrap();
    assert_eq!(has(&world), [true, false]);
    let made = world.cloud(|cloud| cloud.volume_of("main", 'a'));
    assert!(made != original && world.cloud(|cloud| cloud.ec2.volume(&made).capacity.gib) == 77);

    restore::undo(laptop.operator()).await.unwrap();
    assert_eq!(has(&world), [true, true]);
    assert_eq!(world.cloud(|cloud| cloud.volume_of("main", 'a')), original);

    laptop.restore().await.unwrap();
    cluster.converges().await;
    assert_eq!(world.cloud(|cloud| cloud.ec2.all().len()), 18);
}

async fn an_undo_outlasts_an_abandoned_restore_and_a_rotation(world: World) {
    let cluster = cluster_with_a_backup(&world, CONFIG).await;
    let keys = || {
        cluster.with(cluster.ids("control-plane").last().unwrap(), |node| {
            node.machine(|machine| machine.text(paths::ENCRYPTION_CONFIG))
        })
    };
    let first_key = keys()
        .unwrap()
        .lines()
        .find(|line| line.contains("name"))
        .unwrap()
        .to_owned();
    let laptop = world.laptop();
    world.cloud(|cloud| {
        _ = cloud
            .faults
            .refuse("autoscaling:Terminate", 403, "AccessDenied", "")
            .once()
    });
    laptop.restore().await.unwrap_err();
    let another = laptop.plan_restore(&[]).await.unwrap();
    restore::carry_out(laptop.operator(), Some(another)).await.unwrap();
    laptop.rotate(KeyKind::Encryption, Default::default()).await.unwrap();
    restore::undo(laptop.operator()).await.unwrap();
    assert_eq!(has(&world), [true, true]);
    assert!(keys().unwrap().contains(&first_key));
}

async fn volumes_are_lost_with_their_instances(world: World) {
    let cluster = cluster_with_a_backup(&world, CONFIG).await;
    for id in &cluster.ids("control-plane")[1..] {
        cluster.with(id, |node| node.scale("Terminated", None));
    }
    sleep(secs(23)).await;
    for (name, member) in [("main", 'b'), ("events", 'b'), ("main", 'c'), ("events", 'c')] {
        world.cloud(|cloud| cloud.destroy_volume(name, member));
    }
    let laptop = world.laptop();
    laptop.restore().await.unwrap();
    assert_eq!(has(&world), [true, false]);
    assert_says(
        &restore::undo(laptop.operator()).await.unwrap_err().to_string(),
        &["cannot be undone", "is gone"],
    );
}

async fn the_first_bucket_is_gone(world: World) {
    let config = format!("{CONFIG}\n[backups]\ncopy_to = \"s3://example-copy/prod\"\n");
    let cluster = cluster_with_a_backup(&world, &config).await;
    world.cloud(|cloud| cloud.objects.retain(|key, _| key.starts_with("example-copy/")));
    let laptop = world.laptop();
    let second = laptop.store.copy(&parsed(&config).backups).unwrap();
    copy::fill_from(&laptop.ports, &laptop.store, &second, &[], Laptop::SCRATCH)
        .await
        .unwrap();
    laptop.restore().await.unwrap();
    assert_eq!(has(&world), [true, false]);
    cluster.launch("nodes", 'a');
    cluster.converges().await;
    sleep(secs(120)).await;
    let copied = world.cloud(|cloud| {
        cloud
            .objects
            .keys()
            .filter(|key| key.starts_with("example-copy/prod/backups/main/"))
            .count()
    });
    assert_eq!(
        copied, 3,
        "the first, the one on demand, and the restored cluster's first"
    );
}

async fn a_backup_that_cannot_be_restored_is_found_out(world: World) {
    world
        .manage(&(example::with_one_member() + "\n[backups]\nprove_every = \"10m\"\n"))
        .await;
    let node = world.member('a');
    node.converges().await;
    let laptop = world.laptop_of("reader");
    let proof_age = async || {
        fleet::survey(&laptop.ports, &laptop.store, None)
            .await
            .unwrap()
            .backups
            .pop()
            .unwrap()
            .proof_age_seconds
    };
    let key = world.cloud(|cloud| {
        cloud
            .objects
            .keys()
            .find(|key| key.contains("/backups/main/"))
            .unwrap()
            .clone()
    });
    let whole = world
        .cloud(|cloud| cloud.objects.insert(key.clone(), "noise".into()))
        .unwrap();
    sleep(secs(600)).await;
    node.comes_to_name(Code::BackupUnproved, &["missing hash"]).await;
    assert_eq!(proof_age().await, None);
    world.cloud(|cloud| cloud.objects.insert(key, whole));
    node.converges().await;
    sleep(secs(10)).await;
    assert!(proof_age().await < Some(120) && proof_age().await.is_some());
}
