//! What is on a disk, and finding it.

use crate::prelude::*;
use agent_model::marks;
use agent_ports::names::VolumeId;
use agent_ports::{Mount, Probe, Signature};
use agent_sim::machine::Platter;

scenarios!(
    read_errors_are_not_blank,
    foreign_data_is_left_alone,
    used_volume_looks_blank,
    volume_from_a_snapshot_looks_blank,
    kops_volume_is_mounted_as_it_is,
    filesystem_needs_repair,
    filesystem_turns_read_only,
    something_else_is_mounted_there,
    volume_is_unplugged_while_mounted,
    by_id_link_leads_to_another_disk,
    xen_disks_have_no_serial,
    check_hangs,
);

/// Member a's main volume, with something on it that must not be lost.
fn fill(world: &World, change: impl FnOnce(&mut Platter)) -> VolumeId {
    world.with(|state| {
        let volume = state.cloud.volume_of("main", 'a');
        state.platter(&volume).precious = true;
        change(state.platter(&volume));
        volume
    })
}

fn signature(kind: &str, label: Option<String>) -> Option<Signature> {
    Some(Signature {
        kind: kind.into(),
        uuid: None,
        label,
    })
}

fn own_filesystem() -> Probe {
    Probe {
        signature: signature("ext4", Some(marks::label(example::CLUSTER, "main", "a"))),
        ..Probe::default()
    }
}

/// The agent refuses, touches neither volume of the slot, and goes on once the member's data is back.
async fn refuses(world: &World, volume: &VolumeId, code: Code, evidence: &str) {
    let node = world.member('a');
    world.cloud(|cloud| cloud.faults.calls.clear());
    node.names(code, &[volume, evidence]).await;
    sleep(secs(120)).await;
    assert!(world.cloud(|cloud| {
        !cloud
            .faults
            .changes()
            .iter()
            .any(|call| call.action.starts_with("disks:"))
    }));
    fill(world, |platter| {
        *platter = Platter {
            probe: own_filesystem(),
            precious: true,
            ..Platter::default()
        }
    });
    node.converges().await;
    node.terminate();
}

async fn read_errors_are_not_blank(world: World) {
    refuses(
        &world,
        &fill(&world, |it| it.unreadable = true),
        Code::DiskUnreadable,
        "Input/output error",
    )
    .await;
}

async fn foreign_data_is_left_alone(world: World) {
    let another_member = signature("ext4", Some(marks::label(example::CLUSTER, "main", "b")));
    for (probe, evidence) in [
        (
            Probe {
                signature: signature("crypto_LUKS", None),
                ..Probe::default()
            },
            "crypto_LUKS",
        ),
        (
            Probe {
                partition_table: Some("dos".into()),
                ..Probe::default()
            },
            "partition table",
        ),
        (
            Probe {
                remains: Vec::from_iter(signature("ext4", None)),
                ..Probe::default()
            },
            "remains",
        ),
        (
            Probe {
                signature: another_member,
                ..Probe::default()
            },
            "another cluster's or member's",
        ),
    ] {
        refuses(
            &world,
            &fill(&world, |it| it.probe = probe),
            Code::VolumeUnexpectedContents,
            evidence,
        )
        .await;
    }
}

/// Either mark is enough, since Terraform deletes tags and a store can be new.
async fn used_volume_looks_blank(world: World) {
    let volume = fill(&world, |_| {});
    world.cloud(|cloud| cloud.store(&marks::used_key(&volume), "{}"));
    refuses(&world, &volume, Code::VolumeEmptied, "marked as used").await;

    world.cloud(|cloud| cloud.unstore(&marks::used_key(&volume)));
    assert!(world.cloud(|cloud| cloud.ec2.volume(&volume).tags.contains_key(marks::USED_TAG)));
    refuses(
        &world,
        &fill(&world, |it| it.probe = Probe::default()),
        Code::VolumeEmptied,
        "marked as used",
    )
    .await;
}

async fn volume_from_a_snapshot_looks_blank(world: World) {
    let volume = fill(&world, |_| {});
    world.cloud(|cloud| cloud.ec2.volume(&volume).snapshot = Some("snap-0123".into()));
    refuses(&world, &volume, Code::VolumeEmptied, "snap-0123").await;
}

async fn kops_volume_is_mounted_as_it_is(world: World) {
    let volume = fill(&world, |it| {
        it.probe.signature = signature("ext4", None);
        it.root = ["lost+found", "data", "state"].map(String::from).into();
    });
    let node = world.member('a');
    node.converges().await;
    assert!(node.machine(|machine| machine.is_mounted(&volume)));
}

async fn filesystem_needs_repair(world: World) {
    let volume = fill(&world, |it| (it.probe, it.damaged) = (own_filesystem(), true));
    let node = world.member('a');
    node.names(Code::FilesystemDamaged, &[&volume, "RUN fsck MANUALLY"])
        .await;
    sleep(secs(300)).await;
    assert!(!node.machine(|machine| machine.is_mounted(&volume)));
    assert_eq!(world.cloud(|cloud| cloud.faults.count("disks:Check")), 1);
    fill(&world, |it| it.damaged = false);
    node.converges().await;
}

async fn filesystem_turns_read_only(world: World) {
    let node = world.member('a');
    node.converges().await;
    node.machine(|machine| machine.mounts[0].read_only = true);
    // The etcd on it is someone else's, which the agent cannot stop.
    node.names(Code::FilesystemDamaged, &["is read-only", "reboot"]).await;
    assert_eq!(node.machine(|machine| machine.mounts.len()), 2);
    node.machine(|machine| machine.mounts.remove(0));
    node.converges().await;
}

async fn something_else_is_mounted_there(world: World) {
    let (node, path) = (
        world.member('a'),
        paths::mount_point(&world.cloud(|cloud| cloud.volume_of("main", 'a'))),
    );
    let mount = Mount {
        path: path.clone(),
        source: "tmpfs".into(),
        number: "0:40".into(),
        read_only: false,
    };
    node.machine(|machine| machine.mounts.push(mount));
    node.names(Code::MountInTheWay, &["tmpfs", &path]).await;
    node.machine(|machine| machine.mounts.clear());
    node.converges().await;
}

async fn volume_is_unplugged_while_mounted(world: World) {
    let (node, volume) = (world.member('a'), world.cloud(|cloud| cloud.volume_of("main", 'a')));
    node.converges().await;
    world.cloud(|cloud| cloud.ec2.release(&volume));
    node.until(secs(60), "the loss", |status| !status.ready).await;
    node.converges().await;
    assert!(node.machine(|machine| machine.is_mounted(&volume) && machine.mounts.len() == 2));
}

async fn by_id_link_leads_to_another_disk(world: World) {
    let node = world.member('a');
    let link = world.with(|state| {
        let stranger = state.cloud.ec2.create("us-west-2a", Default::default());
        state.platter(&stranger).precious = true;
        state.cloud.attach(&stranger, &node.id, "/dev/sdf").unwrap();
        format!(
            "/dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_{}",
            state.cloud.volume_of("events", 'a').serial()
        )
    });
    node.machine(|machine| machine.links.insert(link, "nvme1n1".into()));
    let status = node.converges().await;
    assert!(status.phases.iter().all(|phase| !phase.detail.contains("by-id")));
}

async fn xen_disks_have_no_serial(world: World) {
    let mut node = world.member('a');
    node.machine(|machine| machine.xen = true);
    node.converges().await;
    world.cloud(|cloud| _ = cloud.faults.inject("ec2:", Effect::Drop(Step::Tcp)));
    node.reboot();
    assert!(
        node.converges()
            .await
            .phases
            .iter()
            .any(|phase| phase.detail.contains("/dev/xvdca (found by its Xen name)"))
    );
}

async fn check_hangs(world: World) {
    world.cloud(|cloud| {
        _ = cloud
            .faults
            .inject("disks:GetProbe", Effect::Freeze { after_effect: false })
            .once()
    });
    let node = world.member('a');
    sleep(secs(10)).await;
    assert_eq!(node.names(Code::StepOverdue, &[]).await.phase, "volumes");
    node.converges().await;
}
