//! Repairs, other writers, and pauses.

use crate::prelude::*;
use agent_sim::machine::Machine;

scenarios!(
    only_what_drifted_is_touched,
    one_reload_serves_for_enabling_too,
    a_first_boot_reloads_once_unless_systemd_is_old,
    a_prepared_image_needs_no_reload_for_the_usual_config,
    another_writer_keeps_editing,
    operator_pauses,
    pause_ends_by_itself,
    chores_go_on
);

fn changes(world: &World) -> Vec<String> {
    let calls = world.cloud(|cloud| std::mem::take(&mut cloud.faults.calls));
    calls
        .iter()
        .filter(|call| call.is_change())
        .map(|call| format!("{} {}", call.action, call.target))
        .collect()
}

async fn only_what_drifted_is_touched(world: World) {
    let node = world.member('a');
    node.converges().await;
    type Drift = fn(&mut Machine);
    let cases: [(Drift, &[&str]); 6] = [
        (|it| _ = it.files.remove(paths::CNI_CONFIG), &["files:Write /etc/cni"]),
        (
            |it| it.write(paths::KUBELET_CONFIG, "{}"),
            &["files:Write /var/lib/kubelet/config.yaml"],
        ),
        (|it| it.stop("kubelet.service"), &["systemd:Start kubelet"]),
        (
            |it| it.service("containerd.service").enabled = false,
            &["systemd:Enable containerd"],
        ),
        (
            |it| _ = it.sysctls.insert("net.ipv4.ip_forward".into(), "0".into()),
            &["host:SetSysctl net.ipv4.ip_forward"],
        ),
        (|it| _ = it.mounts.pop(), &["disks:Check", "disks:Mount"]),
    ];
    for (drift, repairs) in cases {
        changes(&world);
        node.machine(drift);
        sleep(secs(120)).await;
        let made = changes(&world);
        assert!(
            made.len() == repairs.len() && made.iter().zip(repairs).all(|(it, start)| it.starts_with(start)),
            "{made:?}"
        );
        assert!(node.is_ready());
    }
}

async fn one_reload_serves_for_enabling_too(world: World) {
    const DROP_IN: &str = "/etc/systemd/system/containerd.service.d/90-bootstrap-agent.conf";
    let node = world.worker();
    node.converges().await;
    changes(&world);
    node.machine(|machine| {
        machine.files.remove(DROP_IN);
        machine.service("containerd.service").enabled = false;
        machine.reload();
    });
    let passes = || {
        node.status()
            .phases
            .iter()
            .find(|it| it.name == "runtime")
            .unwrap()
            .passes
    };
    let before = passes();
    sleep(secs(60)).await;
    assert_eq!(
        changes(&world),
        [
            &format!("files:Write {DROP_IN}"),
            "systemd:Enable containerd.service",
            "systemd:Reload "
        ]
    );
    assert!(
        (4..=6).contains(&(passes() - before)),
        "each change takes a pass, and so does each look"
    );
}

async fn another_writer_keeps_editing(world: World) {
    let node = world.worker();
    node.converges().await;
    changes(&world);
    for _ in 0..120 {
        node.machine(|machine| machine.write(paths::KUBELET_CONFIG, "theirs"));
        sleep(secs(15)).await;
    }
    let repairs = changes(&world).len();
    assert!((5..=9).contains(&repairs), "{repairs} repairs in half an hour");
    node.comes_to_name(Code::ChangeDoesNotHold, &[paths::KUBELET_CONFIG, "next repair in"])
        .await;
    node.converges().await;
}

async fn operator_pauses(world: World) {
    let mut node = world.worker();
    node.converges().await;
    node.pause(None).await.unwrap();
    assert_eq!(node.status().headline(), "ready, with repairs paused");
    node.machine(|machine| {
        machine.stop("kubelet.service");
        machine.nat_exemptions.clear();
    });
    changes(&world);
    node.restart_agent();
    sleep(secs(3600)).await;
    node.names(Code::Paused, &["until `agent resume`", "start kubelet.service"])
        .await;
    assert_eq!(changes(&world), [""; 0]);
    assert_eq!((node.resume().await, node.resume().await), (Ok(true), Ok(false)));
    node.until(secs(5), "the repair", |status| status.ready).await;
    node.converges().await;
}

async fn pause_ends_by_itself(world: World) {
    let mut node = world.member('a');
    node.converges().await;
    node.pause(Some(secs(600))).await.unwrap();
    node.machine(|machine| machine.mounts.clear());
    sleep(secs(590)).await;
    assert!(node.machine(|machine| machine.mounts.is_empty()) && node.status().paused.is_some());
    node.converges().await;

    node.pause(None).await.unwrap();
    node.reboot();
    assert_eq!(node.converges().await.paused, None);
}

async fn chores_go_on(world: World) {
    world.manage(&example::with_one_member()).await;
    let node = world.member('a');
    node.converges().await;
    node.pause(None).await.unwrap();
    sleep(secs(3 * 3600)).await;
    world.worker().converges().await;
}

async fn a_first_boot_reloads_once_unless_systemd_is_old(world: World) {
    for (has_old_systemd, reloads) in [(false, 1), (true, 2)] {
        world.cloud(|cloud| cloud.faults.calls.clear());
        let node = world.worker();
        node.machine(|machine| machine.has_old_systemd = has_old_systemd);
        node.converges().await;
        assert_eq!(world.cloud(|cloud| cloud.faults.count("systemd:Reload")), reloads);
    }
}

async fn a_prepared_image_needs_no_reload_for_the_usual_config(world: World) {
    let image = agent_frontends::native::usual_sandbox_image();
    let service = agent_model::render::containerd::usual_service("1.7.24".parse().unwrap(), &image);
    let files = service.unwrap().files;
    for (more_config, expected) in [
        ("", 0),
        ("\n[containerd]\nsandbox_image = \"example.com/pause:1\"\n", 1),
    ] {
        world.cloud(|cloud| {
            cloud.store("cluster.toml", format!("{}{more_config}", example::CONFIG));
            cloud.faults.calls.clear();
        });
        let mut node = world.worker();
        node.machine(|machine| {
            let baked = files.iter().map(|file| (file.path.clone(), file.content.clone()));
            machine.files.extend(baked);
            machine.service("containerd.service").enabled = false;
        });
        node.reboot();
        node.converges().await;
        let count = |action| world.cloud(|cloud| cloud.faults.count(action));
        assert_eq!((count("systemd:Reload"), count("systemd:Restart")), (expected, 0));
    }
}
