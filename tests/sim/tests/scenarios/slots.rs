//! Claiming a slot, and EC2 misbehaving.

use crate::prelude::*;
use agent_ports::names::VolumeId;
use agent_sim::cloud::Quirk;
use std::collections::BTreeSet;

scenarios!(
    more_instances_than_slots,
    only_free_slot_is_in_another_zone,
    no_tagged_volumes,
    snapshot_clone_has_the_same_tags,
    events_volume_is_missing,
    multi_attach_is_on,
    old_instance_keeps_a_volume,
    attach_never_finishes,
    attached_volume_never_appears,
    device_name_is_taken,
    attach_succeeds_and_its_reply_is_lost,
    ec2_replays_an_attachment_that_has_ended,
    ec2_forgets_our_lock_for_a_while,
    two_slots_are_attached_at_launch,
    lock_is_forced_away,
    held_lock_loses_its_tag,
    xen_instance_comes_back_as_another_member,
    kms_key_is_refused,
    accepted_attach_falls_back,
    image_has_no_nvme_driver,
    replacement_takes_over,
);

fn volume(world: &World, etcd_cluster: &str, member: char) -> VolumeId {
    world.cloud(|cloud| cloud.volume_of(etcd_cluster, member))
}

fn held_by(world: &World, node: &Instance) -> BTreeSet<VolumeId> {
    world.cloud(|cloud| cloud.ec2.plugged(&node.id).into_keys().collect())
}

fn slot(world: &World, member: char) -> BTreeSet<VolumeId> {
    [volume(world, "main", member), volume(world, "events", member)].into()
}

pub fn move_all_volumes_to_zone_a(world: &World) {
    world.cloud(|cloud| {
        cloud
            .ec2
            .all()
            .iter()
            .for_each(|volume| cloud.ec2.volume(&volume.id).zone = "us-west-2a".into())
    });
}

pub async fn each_ends_with_one_whole_slot(world: &World, nodes: &[Instance]) {
    let mut members = BTreeSet::new();
    for node in nodes {
        let member = node.converges().await.node.member.unwrap().chars().next().unwrap();
        assert_eq!(held_by(world, node), slot(world, member));
        assert!(members.insert(member));
    }
}

#[test]
fn three_instances_race_for_three_slots_in_one_zone() {
    for seed in 0..25 {
        agent_sim::simulate(seed, async |world| {
            move_all_volumes_to_zone_a(&world);
            world.cloud(|cloud| cloud.ec2.lag = secs(seed));
            // Other ids prefer other slots.
            (0..seed).for_each(|_| world.worker().terminate());
            each_ends_with_one_whole_slot(&world, &[(); 3].map(|()| world.member('a'))).await;
        });
    }
}

async fn more_instances_than_slots(world: World) {
    let mut holders = vec![world.member('a'), world.member('b'), world.member('c')];
    each_ends_with_one_whole_slot(&world, &holders).await;
    let extra = world.member('c');
    extra
        .names(
            Code::NoFreeSlot,
            &[&format!("held by {}", holders[2].id), "more instances than members"],
        )
        .await;
    assert!(world.cloud(|cloud| {
        !cloud
            .faults
            .calls
            .iter()
            .any(|it| it.caller == extra.id && it.is_aws() && it.is_change() && !it.action.contains("Attribute"))
    }));
    holders.remove(2).terminate();
    assert_eq!(extra.converges().await.node.member.as_deref(), Some("c"));
}

async fn only_free_slot_is_in_another_zone(world: World) {
    let holders = [world.member('a'), world.member('b')];
    each_ends_with_one_whole_slot(&world, &holders).await;
    let extra = world.member('a');
    extra
        .names(
            Code::SlotInOtherZone,
            &["no etcd slot is free in us-west-2a", "c in us-west-2c"],
        )
        .await;
    move_all_volumes_to_zone_a(&world);
    extra.converges().await;
}

async fn no_tagged_volumes(world: World) {
    world.cloud(|cloud| cloud.ec2.all().iter().for_each(|volume| cloud.ec2.delete(&volume.id)));
    let node = world.member('a');
    node.names(Code::NoVolumes, &["kubernetes.io/cluster/demo.example.com"])
        .await;
    world.cloud(|cloud| ["main", "events"].map(|etcd_cluster| cloud.create_volume(etcd_cluster, 'a', 'a')));
    node.converges().await;
}

async fn snapshot_clone_has_the_same_tags(world: World) {
    let original = volume(&world, "main", 'a');
    for zone in ['a', 'b'] {
        let twin = world.cloud(|cloud| cloud.create_volume("main", 'a', zone));
        world.cloud(|cloud| cloud.ec2.volume(&twin).snapshot = Some("snap-0123".into()));
        let node = world.member('a');
        node.names(Code::SlotAmbiguous, &[&original, &twin, "made from snap-0123"])
            .await;
        assert_eq!(held_by(&world, &node), BTreeSet::new());
        world.cloud(|cloud| cloud.ec2.delete(&twin));
        node.converges().await;
        node.terminate();
    }
}

async fn events_volume_is_missing(world: World) {
    let events = volume(&world, "events", 'a');
    world.cloud(|cloud| cloud.ec2.volume(&events).zone = "us-west-2b".into());
    let node = world.member('a');
    node.names(
        Code::SlotIncomplete,
        &["member a has no events volume", "available in us-west-2b"],
    )
    .await;
    world.cloud(|cloud| cloud.ec2.volume(&events).zone = "us-west-2a".into());
    node.converges().await;
}

async fn multi_attach_is_on(world: World) {
    let main = volume(&world, "main", 'a');
    world.cloud(|cloud| cloud.ec2.volume(&main).multi_attach = true);
    let node = world.member('a');
    node.names(Code::VolumeMultiAttach, &[&main]).await;
    assert_eq!(world.cloud(|cloud| cloud.faults.count("ec2:Attach")), 0);
    world.cloud(|cloud| cloud.ec2.volume(&main).multi_attach = false);
    node.converges().await;
}

async fn old_instance_keeps_a_volume(world: World) {
    let (old, events) = (world.worker(), volume(&world, "events", 'a'));
    world.cloud(|cloud| cloud.attach(&events, &old.id, "/dev/sdf")).unwrap();
    let node = world.member('a');
    node.names(Code::VolumeHeldElsewhere, &[&events, &old.id]).await;
    sleep(secs(360)).await;
    assert_eq!(world.cloud(|cloud| cloud.faults.count("ec2:Detach")), 0);
    old.terminate();
    node.converges().await;
}

/// The agent must undo its own attachment, and not use the same device name again.
async fn attach_goes_nowhere(world: World, quirk: Quirk, code: Code) {
    world.cloud(|cloud| cloud.ec2.quirks.push_back(quirk));
    let (node, main) = (world.member('a'), volume(&world, "main", 'a'));
    node.names(code, &[&main, "EC2 says"]).await;
    let device = || world.cloud(|cloud| cloud.ec2.volume(&main).attachments[0].device.clone());
    let first = device();
    assert_eq!(
        world.cloud(|cloud| (cloud.faults.count("ec2:Attach"), cloud.faults.count("route53:"))),
        (1, 0)
    );
    node.converges().await;
    assert_ne!(device(), first);
    assert_eq!(world.cloud(|cloud| cloud.faults.count("ec2:Detach")), 1);
}

async fn attach_never_finishes(world: World) {
    attach_goes_nowhere(world, Quirk::StaysAttaching, Code::VolumeStuck).await;
}

async fn attached_volume_never_appears(world: World) {
    attach_goes_nowhere(world, Quirk::NeverPlugged, Code::DeviceMissing).await;
}

async fn device_name_is_taken(world: World) {
    let node = world.member('a');
    world.cloud(|cloud| {
        let others = cloud.ec2.create("us-west-2a", Default::default());
        cloud.attach(&others, &node.id, "/dev/xvdca").unwrap();
    });
    node.converges().await;
    assert_eq!(
        world.cloud(|cloud| cloud.faults.count("ec2:Attach")),
        3,
        "one refusal, then two that work"
    );
}

async fn attach_succeeds_and_its_reply_is_lost(world: World) {
    move_all_volumes_to_zone_a(&world);
    world.cloud(|cloud| cloud.ec2.lag = secs(12));
    world.cloud(|cloud| _ = cloud.faults.inject("ec2:AttachVolume", Effect::LoseReply));
    each_ends_with_one_whole_slot(&world, &[world.member('a')]).await;
    assert_eq!(
        world.cloud(|cloud| (cloud.faults.count("ec2:Attach"), cloud.faults.count("ec2:Detach"))),
        (2, 0)
    );
}

async fn ec2_replays_an_attachment_that_has_ended(world: World) {
    let (mut node, main) = (world.member('a'), volume(&world, "main", 'a'));
    node.kill_agent();
    world.cloud(|cloud| cloud.attach(&main, &node.id, "/dev/sdf")).unwrap();
    sleep(secs(5)).await;
    world.cloud(|cloud| {
        cloud.ec2.replay = Some(cloud.ec2.all());
        cloud.ec2.release(&main);
    });
    node.restart_agent();
    sleep(secs(60)).await;
    let acted = |action| world.cloud(|cloud| cloud.faults.count(action));
    assert_eq!(
        [acted("ec2:Attach"), acted("disks:Format"), acted("route53:")],
        [0; 3],
        "it believed EC2 and not the kernel"
    );
    world.cloud(|cloud| cloud.ec2.replay = None);
    each_ends_with_one_whole_slot(&world, &[node]).await;
}

async fn ec2_forgets_our_lock_for_a_while(world: World) {
    world.cloud(|cloud| cloud.ec2.lag = secs(600));
    let mut node = world.member('a');
    node.converges().await;
    node.machine(|machine| machine.files.retain(|path, _| !path.starts_with(paths::STATE)));
    node.restart_agent();
    node.converges().await;
    assert_eq!(
        world.cloud(|cloud| cloud.faults.count("ec2:Detach") + cloud.faults.count("disks:Unmount")),
        0
    );
}

async fn two_slots_are_attached_at_launch(world: World) {
    move_all_volumes_to_zone_a(&world);
    let node = world.member('a');
    for (volume, letter) in slot(&world, 'a').union(&slot(&world, 'b')).zip('f'..) {
        world
            .cloud(|cloud| cloud.attach(volume, &node.id, &format!("/dev/sd{letter}")))
            .unwrap();
    }
    each_ends_with_one_whole_slot(&world, &[node]).await;
    let released = world.cloud(|cloud| {
        cloud
            .faults
            .calls
            .iter()
            .filter(|it| it.action == "ec2:DetachVolume")
            .cloned()
            .collect::<Vec<_>>()
    });
    let is_lock = |call: &agent_sim::faults::Call| {
        ['a', 'b']
            .iter()
            .any(|member| call.target.ends_with(&*volume(&world, "main", *member)))
    };
    assert_eq!(
        released.iter().map(is_lock).collect::<Vec<_>>(),
        [false, true],
        "the lock goes last"
    );
}

async fn lock_is_forced_away(world: World) {
    let (old, main, events) = (
        world.member('a'),
        volume(&world, "main", 'a'),
        volume(&world, "events", 'a'),
    );
    old.converges().await;
    old.machine(|machine| machine.busy_mounts.insert(paths::mount_point(&events)));
    let new = world.member('a');
    world.cloud(|cloud| {
        cloud.ec2.release(&main);
        cloud.attach(&main, &new.id, "/dev/sdf").unwrap();
    });
    sleep(secs(30)).await;
    old.comes_to_name(Code::MountInTheWay, &[&events, "busy"]).await;
    old.machine(|machine| {
        (
            machine.busy_mounts.clear(),
            machine.used_by_containers.insert(events.clone()),
        )
    });
    sleep(secs(30)).await;
    old.comes_to_name(Code::MountInTheWay, &[&events, "a container"]).await;
    old.machine(|machine| machine.used_by_containers.clear());
    let address = new.address();
    each_ends_with_one_whole_slot(&world, &[new]).await;
    old.until(secs(60), "the loss of its slot", |status| {
        status.blocker().is_some_and(|it| it.code == "slot-in-other-zone")
    })
    .await;
    assert_eq!(
        world.cloud(|cloud| cloud.route53.first_zone().listed(&example::record("etcd-a"), "A")),
        [address]
    );
}

async fn held_lock_loses_its_tag(world: World) {
    move_all_volumes_to_zone_a(&world);
    let node = world.member('a');
    let member = node.converges().await.node.member.unwrap().chars().next().unwrap();
    let (main, events) = (volume(&world, "main", member), volume(&world, "events", member));
    let tags = world.cloud(|cloud| std::mem::take(&mut cloud.ec2.volume(&main).tags));
    world.cloud(|cloud| cloud.ec2.release(&events));
    node.comes_to_name(Code::SlotIncomplete, &[&format!("holds {main} as member {member}")])
        .await;
    assert_eq!(held_by(&world, &node), [main.clone()].into(), "it took a second slot");
    world.cloud(|cloud| cloud.ec2.volume(&main).tags = tags);
    each_ends_with_one_whole_slot(&world, &[node]).await;
}

async fn xen_instance_comes_back_as_another_member(world: World) {
    let (mut node, other) = (world.member('a'), world.worker());
    node.machine(|machine| machine.xen = true);
    node.converges().await;
    move_all_volumes_to_zone_a(&world);
    let main = volume(&world, "main", 'a');
    world.cloud(|cloud| {
        cloud.ec2.release_all(&node.id);
        cloud.attach(&main, &other.id, "/dev/sdf").unwrap();
    });
    node.reboot();
    assert_ne!(node.converges().await.node.member.as_deref(), Some("a"));
    each_ends_with_one_whole_slot(&world, &[node]).await;
}

const KEY: &str = "arn:aws:kms:us-west-2:123456789012:key/1234";

async fn key_is_unusable(world: &World) -> Instance {
    let main = volume(world, "main", 'a');
    world.cloud(|cloud| cloud.ec2.volume(&main).kms_key = Some(KEY.into()));
    world.cloud(|cloud| cloud.edit_config("[etcd.main]", &format!("[etcd.main]\nkms_key = \"{KEY}\"")));
    let node = world.member('a');
    node.names(
        Code::VolumeKeyUnusable,
        &[&main, KEY, "kms:CreateGrant", "role: demo-nodes"],
    )
    .await;
    node
}

async fn kms_key_is_refused(world: World) {
    world.cloud(|cloud| {
        _ = cloud.faults.refuse(
            "ec2:AttachVolume",
            400,
            "CustomerKeyHasBeenRevoked",
            "The key was revoked",
        )
    });
    heals(&world, &key_is_unusable(&world).await).await;
}

async fn accepted_attach_falls_back(world: World) {
    world.cloud(|cloud| cloud.ec2.quirks.extend([Quirk::FallsBack; 10]));
    key_is_unusable(&world).await.converges().await;
}

async fn image_has_no_nvme_driver(world: World) {
    let node = world.member('a');
    node.machine(|machine| machine.nvme_driver = false);
    node.names(
        Code::DeviceMissing,
        &[
            "EC2 says: attached",
            "the kernel shows: none",
            "the image lacks: an NVMe driver",
        ],
    )
    .await;
    node.machine(|machine| machine.nvme_driver = true);
    node.converges().await;
}

async fn replacement_takes_over(world: World) {
    let old = world.member('a');
    world.cloud(|cloud| cloud.instances.get_mut(&old.id).unwrap().ipv6 = "2001:db8::10".parse().ok());
    old.converges().await;
    let listed = |kind| {
        world.cloud(|cloud| {
            cloud
                .route53
                .first_zone()
                .listed(&example::record("etcd-events-a"), kind)
        })
    };
    assert_eq!(listed("AAAA"), ["2001:db8::10"]);
    old.terminate();
    let new = world.member('a');
    new.converges().await;
    assert_eq!((listed("A"), listed("AAAA")), (vec![new.address()], vec![]));
    assert!(
        slot(&world, 'a')
            .iter()
            .all(|volume| world.with(|state| state.platter(volume).formats) == 1)
    );
}
