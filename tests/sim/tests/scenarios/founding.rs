//! Founding etcd, and never a second time. The world itself fails a scenario in which a second cluster serves,
//! a member starts empty after it has voted, or etcd runs on a root disk.

use crate::prelude::*;
use agent_model::marks;
use agent_ports::{Probe, Signature};
use agent_sim::machine::Platter;

scenarios!(
    nodes_wait_for_the_store,
    founder_loses_the_reply,
    founder_starts_late,
    a_slot_has_no_volume_yet,
    blank_disk_while_peers_and_store_are_unreachable,
    two_of_three_disks_are_blank,
    data_directory_is_emptied,
    members_are_edited_on_a_live_cluster,
    store_is_new_and_volumes_are_not,
    store_is_new_and_tags_are_gone_too,
    etcd_managers_data_is_ours,
    etcd_managers_data_is_on_a_peer,
    roster_is_deleted,
    volume_has_another_token,
    keys_are_damaged,
    reboot_without_aws,
    etcd_cluster_is_added_later,
    etcd_starts_in_the_middle_of_a_look,
    a_change_that_fails_holds_up_no_other_etcd_cluster,
);

#[test]
fn any_order_of_launch_founds_one_cluster() {
    for seed in 0..6 {
        agent_sim::simulate(seed, async |world| {
            let (mut random, mut zones, mut nodes) = (fastrand::Rng::with_seed(seed), ['a', 'b', 'c'], Vec::new());
            world.manage(&etcd_only()).await;
            world.cloud(|cloud| cloud.ec2.lag = secs(seed));
            random.shuffle(&mut zones);
            for zone in zones {
                nodes.push(world.launch("etcd", zone));
                sleep(secs(random.u64(..2) * random.u64(..90))).await;
            }
            all_converge(&nodes).await;
            assert_eq!(world.with(|state| state.etcd.clusters.len()), 1);
        });
    }
}

fn formats(world: &World) -> usize {
    world.cloud(|cloud| cloud.faults.count("disks:FormatBegin"))
}

async fn nodes_wait_for_the_store(world: World) {
    let config = example::with_one_member();
    world.empty_store(&config);
    let node = world.member('a');
    node.names(Code::StoreObjectMissing, &["cluster.toml"]).await;
    // Uploaded by hand, ahead of the keys.
    world.cloud(|cloud| cloud.store("cluster.toml", config.clone()));
    node.comes_to_name(Code::StoreObjectMissing, &["pki/private/", "agent cluster init"])
        .await;
    assert_eq!(formats(&world), 0);
    world.init(&config).await.unwrap();
    node.converges().await;
}

async fn founder_loses_the_reply(world: World) {
    world.manage(&etcd_only()).await;
    world.cloud(|cloud| {
        _ = cloud
            .faults
            .inject("s3:PutObject", Effect::LoseReply)
            .on("etcd/main.json")
            .once()
    });
    all_converge(&['a', 'b', 'c'].map(|zone| world.launch("etcd", zone))).await;
    assert_eq!(
        world.with(|state| (state.cloud.faults.hits, state.etcd.clusters.len())),
        (1, 1)
    );
}

async fn founder_starts_late(world: World) {
    world.manage(&etcd_only()).await;
    let first = world.launch("etcd", 'b');
    first
        .names(
            Code::EtcdNoQuorum,
            &["member a: no instance holds its volume", "member b: last seen at"],
        )
        .await;
    let second = world.launch("etcd", 'c');
    all_converge(&[first, second]).await;
    world.launch("etcd", 'a').converges().await;
}

async fn a_slot_has_no_volume_yet(world: World) {
    world.manage(&etcd_only()).await;
    world.cloud(|cloud| cloud.destroy_volume("main", 'c'));
    let nodes = ['a', 'b'].map(|zone| world.launch("etcd", zone));
    nodes[0]
        .names(Code::SlotIncomplete, &["member c has no main volume"])
        .await;
    assert_eq!(
        (formats(&world), world.cloud(|cloud| cloud.stored("etcd/main.json"))),
        (0, None)
    );
    world.cloud(|cloud| cloud.create_volume("main", 'c', 'c'));
    all_converge(&nodes).await;
}

/// Terminates a member's instance and gives the slot a new, blank volume.
fn lose_disk(world: &World, node: Instance, member: char) {
    node.terminate();
    world.cloud(|cloud| {
        cloud.destroy_volume("main", member);
        cloud.create_volume("main", member, member);
    });
}

async fn blank_disk_while_peers_and_store_are_unreachable(world: World) {
    let [a, b, c] = three_members(&world).await;
    lose_disk(&world, a, 'a');
    [&b, &c]
        .iter()
        .for_each(|node| node.machine(|machine| machine.is_cut_off = true));
    world.cloud(|cloud| _ = cloud.faults.inject("s3:", Effect::Drop(Step::Tcp)).on("etcd/main.json"));
    let (new, before) = (world.launch("etcd", 'a'), formats(&world));
    new.names(Code::EndpointUnreachable, &["s3."]).await;
    sleep(secs(600)).await;
    world.cloud(|cloud| cloud.faults.clear());
    new.comes_to_name(Code::EtcdDiskLost, &["agent cluster member replace a"])
        .await;
    let refusal = membership(&new)
        .await
        .replace(&new.ports(), &name('a'))
        .await
        .unwrap_err();
    assert!(
        refusal.to_string().contains("answers this node (a: no instance holds"),
        "{refusal}"
    );
    assert_eq!(
        (formats(&world), new.machine(|machine| machine.pods.len())),
        (before, 0)
    );
}

async fn two_of_three_disks_are_blank(world: World) {
    let [a, b, c] = three_members(&world).await;
    lose_disk(&world, a, 'a');
    lose_disk(&world, b, 'b');
    let new = ['a', 'b'].map(|zone| world.launch("etcd", zone));
    sleep(secs(600)).await;
    for node in &new {
        node.names(Code::EtcdDiskLost, &["recorded volume"]).await;
        assert!(node.machine(|machine| machine.pods.is_empty()));
    }
    c.names(Code::EtcdNoQuorum, &["agent cluster restore"]).await;
}

/// The same volumes, so only the record of their start stands in the way.
async fn data_directory_is_emptied(world: World) {
    let [mut a, mut b, _c] = three_members(&world).await;
    for (node, member, keeps_config) in [(&mut a, 'a', true), (&mut b, 'b', false)] {
        let volume = world.cloud(|cloud| cloud.volume_of("main", member));
        world.with(|state| {
            state
                .platter(&volume)
                .files
                .retain(|path, _| keeps_config && !path.contains("/data/"))
        });
        node.reboot();
    }
    sleep(secs(300)).await;
    for node in [&a, &b] {
        node.names(Code::EtcdDiskLost, &["has run before"]).await;
        assert!(!node.machine(|machine| machine.runs("etcd-main")));
    }
}

async fn members_are_edited_on_a_live_cluster(world: World) {
    let [a, _b, _c] = three_members(&world).await;
    let (edited, (ports, store)) = (etcd_only().replace(r#""b", "c"]"#, r#""d"]"#), world.operator());
    let refusal =
        agent_core::admin::publish::examine(&ports, &store, &parsed(&edited), edited.as_bytes(), &Default::default())
            .await
            .err()
            .unwrap();
    assert!(refusal.to_string().contains("agent cluster member add"), "{refusal}");

    let roster = world.cloud(|cloud| {
        cloud.store("cluster.toml", edited);
        cloud.create_volume("main", 'd', 'd');
        cloud.stored("etcd/main.json")
    });
    let extra = world.launch("etcd", 'd');
    extra
        .comes_to_name(
            Code::EtcdMembersEdited,
            &["in cluster.toml: a, d", "in the cluster: a, b, c"],
        )
        .await;
    sleep(secs(300)).await;
    assert_eq!(extra.status().blocker().unwrap().code, Code::NoFreeSlot.id());
    assert_eq!(world.cloud(|cloud| cloud.stored("etcd/main.json")), roster);
    a.terminate();
    let new = world.launch("etcd", 'a');
    new.until(secs(300), "readiness", |status| status.ready).await;
    extra.terminate();
    new.machine(|machine| machine.files.remove("/var/lib/bootstrap-agent/config.json"));
    world.cloud(|cloud| cloud.store("cluster.toml", etcd_only()));
    new.converges().await;
}

async fn in_a_new_store(world: &World) {
    three_members(world).await.into_iter().for_each(Instance::terminate);
    world.manage(&etcd_only()).await;
}

async fn store_is_new_and_volumes_are_not(world: World) {
    in_a_new_store(&world).await;
    let old = world.cloud(|cloud| cloud.volume_of("main", 'b'));
    world.cloud(|cloud| cloud.renew_volume("main", 'a'));
    let blank = world.launch("etcd", 'a');
    blank
        .names(
            Code::EtcdFoundingRefused,
            &[&format!("{old}: is marked as used, by a tag")],
        )
        .await;
    assert_eq!(world.cloud(|cloud| cloud.stored("etcd/main.json")), None);

    world.with(|state| state.etcd.may_found_again = true);
    world.cloud(|cloud| ['b', 'c'].map(|member| cloud.renew_volume("main", member)));
    all_converge(&[blank, world.launch("etcd", 'b')]).await;
}

async fn store_is_new_and_tags_are_gone_too(world: World) {
    in_a_new_store(&world).await;
    world.cloud(|cloud| {
        cloud.ec2.all().iter().for_each(|it| {
            cloud
                .ec2
                .volume(&it.id)
                .tags
                .retain(|key, _| !key.starts_with("bootstrap-agent/"))
        });
    });
    let nodes = ['a', 'b', 'c'].map(|zone| world.launch("etcd", zone));
    nodes[0]
        .names(Code::EtcdFoundingRefused, &["holds a filesystem that the agent made"])
        .await;
    assert_eq!(world.cloud(|cloud| cloud.stored("etcd/main.json")), None);
}

fn give_to_etcd_manager(world: &World, member: char) -> agent_ports::names::VolumeId {
    let volume = world.cloud(|cloud| cloud.volume_of("main", member));
    let probe = Probe {
        signature: Some(Signature {
            kind: "ext4".into(),
            ..Signature::default()
        }),
        ..Probe::default()
    };
    let root = ["data", "lost+found", "pki", "state"].map(String::from).into();
    world.with(|state| {
        *state.platter(&volume) = Platter {
            probe,
            root,
            precious: true,
            ..Platter::default()
        }
    });
    volume
}

async fn etcd_managers_data_is_ours(world: World) {
    world.manage(&etcd_only()).await;
    let volume = give_to_etcd_manager(&world, 'a');
    world
        .launch("etcd", 'a')
        .names(
            Code::EtcdFoundingRefused,
            &[&volume, "etcd-manager's", "agent cluster restore"],
        )
        .await;
    assert!(world.cloud(|cloud| !cloud.ec2.volume(&volume).tags.contains_key(marks::USED_TAG)));
}

async fn etcd_managers_data_is_on_a_peer(world: World) {
    world.manage(&etcd_only()).await;
    let volume = give_to_etcd_manager(&world, 'b');
    world.launch("etcd", 'a').names(Code::EtcdNoQuorum, &[]).await;
    world
        .launch("etcd", 'b')
        .names(Code::EtcdFoundingRefused, &[&volume, "data, pki, state"])
        .await;
    assert!(world.with(|state| state.platter(&volume).files.is_empty()));
}

async fn roster_is_deleted(world: World) {
    let [a, b, _c] = three_members(&world).await;
    let roster = world.cloud(|cloud| cloud.unstore("etcd/main.json")).unwrap();
    a.names(Code::EtcdRosterUnusable, &["is gone", "last good copy"]).await;
    assert!(a.status().ready);
    b.terminate();
    let new = world.launch("etcd", 'b');
    new.names(Code::EtcdFoundingRefused, &["marked as used"]).await;
    world.cloud(|cloud| cloud.store("etcd/main.json", r#"{"format": 2}"#));
    a.comes_to_name(Code::EtcdRosterUnusable, &["format 2"]).await;
    world.cloud(|cloud| cloud.store("etcd/main.json", roster));
    all_converge(&[a, new]).await;
}

async fn volume_has_another_token(world: World) {
    let [a, _b, _c] = three_members(&world).await;
    a.terminate();
    let volume = world.cloud(|cloud| cloud.volume_of("main", 'a'));
    let files = world.with(|state| state.platter(&volume).files.clone());
    let stamp = format!("{}/etcd/member.json", paths::mount_point(&volume));
    let other = files[&stamp].text().replace("\"token\": \"", "\"token\": \"0");
    world.with(|state| state.platter(&volume).files.get_mut(&stamp).unwrap().bytes = other.into());
    let (kept, new) = (
        world.with(|state| state.platter(&volume).files.clone()),
        world.launch("etcd", 'a'),
    );
    new.names(Code::EtcdVolumeSuperseded, &["another etcd cluster"]).await;
    assert_eq!(
        world.with(|state| std::mem::replace(&mut state.platter(&volume).files, files)),
        kept
    );
    new.converges().await;
}

async fn keys_are_damaged(world: World) {
    world.manage(&example::with_one_member()).await;
    let pem = world.cloud(|cloud| cloud.stored("pki/private/ca.pem")).unwrap();
    world.cloud(|cloud| cloud.store("pki/private/ca.pem", &pem[..pem.len() - 60]));
    let node = world.member('a');
    let finding = node.names(Code::PkiInvalid, &["pki/private/ca.pem"]).await;
    assert!(pem.lines().all(|line| !format!("{finding:?}").contains(line)));
    world.cloud(|cloud| cloud.store("pki/private/ca.pem", pem));
    node.converges().await;
}

async fn reboot_without_aws(world: World) {
    let mut nodes = three_control_planes(&world).await;
    world.cloud(|cloud| {
        ["s3:", "ec2:", "route53:"].map(|service| _ = cloud.faults.inject(service, Effect::Drop(Step::Tcp)))
    });
    nodes.iter_mut().for_each(Instance::reboot);
    for node in &nodes {
        node.until(secs(60), "readiness", |status| status.ready).await;
    }
}

async fn etcd_cluster_is_added_later(world: World) {
    let config = etcd_only().replace(r#", "b", "c"]"#, "]");
    world.manage(&config).await;
    let old = world.launch("etcd", 'a');
    old.converges().await;
    publish(&world, &format!("{config}[etcd.cilium]\nmembers = [\"a\"]\n")).await;
    world.cloud(|cloud| cloud.create_volume("cilium", 'a', 'a'));
    old.terminate();
    let new = world.launch("etcd", 'a');
    new.converges().await;
    let authority = |path: &str| new.machine(|machine| machine.text(&format!("{}/{path}/ca.crt", paths::PKI)).unwrap());
    assert_ne!(authority("etcd"), authority("etcd-cilium"));
    assert_eq!(
        world.with(|state| state.etcd.clusters.values().map(|it| it.port).max()),
        Some(2382)
    );
}

/// Until its start is recorded, the member would still be allowed to start empty.
async fn etcd_starts_in_the_middle_of_a_look(world: World) {
    world.manage(&etcd_only().replace(r#", "b", "c"]"#, "]")).await;
    let node = world.launch("etcd", 'a');
    node.machine(|machine| machine.broken_pods.insert("etcd-main".into(), "not yet".into()));
    node.comes_to_name(Code::StaticPodFailing, &["not yet"]).await;

    // A look lists etcd's log, reads the roster, and then asks etcd how it is.
    let stall = Effect::Stall {
        after_effect: true,
        time: secs(320),
    };
    world.cloud(|cloud| _ = cloud.faults.inject("s3:GetObject", stall).on("etcd/main.json"));
    sleep(secs(10)).await;
    node.machine(|machine| machine.broken_pods.clear());
    let is_ready = |phase: &agent_model::status::PhaseStatus| phase.name == "etcd" && phase.state.is_done();
    node.until(secs(600), "a ready etcd", |status| status.phases.iter().any(is_ready))
        .await;
    let roster = world.cloud(|cloud| cloud.stored("etcd/main.json")).unwrap();
    let roster: serde_json::Value = serde_json::from_slice(roster.as_ref()).unwrap();
    assert_eq!(roster["members"]["a"]["started"], true);
}

async fn a_change_that_fails_holds_up_no_other_etcd_cluster(world: World) {
    world.manage(&example::with_one_member()).await;
    world.cloud(|cloud| {
        _ = cloud
            .faults
            .refuse("files:Write", 5, "", "Input/output error")
            .on("etcd-main.yaml")
    });
    let node = world.member('a');
    sleep(secs(180)).await;
    assert!(node.machine(|machine| machine.pod_starts.contains_key("etcd-events")));
    heals(&world, &node).await;
}
