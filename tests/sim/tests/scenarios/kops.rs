//! Nodes of a cluster that kOps made, with only the permissions that kOps gives.

use crate::prelude::*;
use agent_sim::kops::{CONTROL_PLANE, ETCD_MANIFESTS, KUBECONFIG, NODES};

scenarios![
    a_worker_joins_and_needs_nobody_after_a_reboot,
    nothing_is_done_until_nodeups_unit_hands_over,
    the_store_is_newer_than_the_launch_template,
    the_controller_refuses_the_token,
    the_names_still_have_the_placeholder,
    the_controller_is_not_up_yet,
    the_node_is_ready_and_its_state_is_lost,
    lost_credentials_come_back_without_the_controller,
    expired_certificates_are_asked_for_again,
    an_unknown_field_refuses_the_node,
    the_image_lacks_gvisor,
    plugins_that_are_listed_are_installed,
    the_login_user_gets_a_kubeconfig,
    the_discovery_service_gets_the_trusted_keys,
    the_mirror_lacks_a_package,
    a_side_loaded_image_is_damaged,
    a_hook_that_precedes_kubelet_runs_first_in_every_boot,
    a_warm_instance_completes_its_hook_twice,
    the_images_own_programs_are_put_back,
    etcd_manager_runs_only_on_a_whole_slot,
    etcd_manager_never_sees_a_refused_disk,
    a_disk_that_was_used_is_not_formatted_again,
    a_volume_that_etcd_manager_would_not_take_is_left,
    leaving_needs_no_detach,
    a_device_name_does_not_lead_to_etcds_data,
    certificates_are_renewed_during_a_pause,
    damaged_certificates_from_the_controller_get_their_own_advice,
];

fn controller<T>(world: &World, change: impl FnOnce(&mut agent_sim::kops::Controller) -> T) -> T {
    world.with(|state| change(state.kops.as_mut().unwrap()))
}

fn manifests_in_place(node: &Instance) -> [bool; 2] {
    node.machine(|machine| ETCD_MANIFESTS.map(|path| machine.leads_somewhere(path)))
}

fn position(world: &World, action: &str, target: &str) -> Option<usize> {
    world.cloud(|cloud| {
        cloud
            .faults
            .calls
            .iter()
            .position(|it| it.action == action && it.target == target)
    })
}

async fn a_worker_joins_and_needs_nobody_after_a_reboot(world: World) {
    world.kops();
    let mut node = world.elaborate_kops_worker();
    node.converges().await;
    node.machine(|machine| {
        assert_eq!(machine.sysctls["vm.swappiness"], "1");
        assert!(machine.images.contains("kube-proxy.tar") && machine.packages.contains("chrony"));
        assert!(machine.mounts.iter().any(|mount| mount.path == "/srv/data"));
    });
    for service in ["kops:", "s3:", "ec2:", "web:", "sts:"] {
        world.cloud(|cloud| _ = cloud.faults.inject(service, Effect::Drop(Step::Tcp)));
    }
    node.cut_power();
    node.converges().await;
    assert_eq!(world.cloud(|cloud| cloud.instances[&node.id].ipv6_prefixes), 1);
}

async fn nothing_is_done_until_nodeups_unit_hands_over(world: World) {
    world.kops();
    let node = world.kops_worker();
    let files = node.machine(|machine| machine.files.remove(paths::HAND_OVER).map(|_| machine.files.clone()));
    node.names(Code::NoBootConfig, &["kOps", "drop-in"]).await;
    assert_eq!(files, Some(node.machine(|machine| machine.files.clone())));
    // As after a power cut, which has emptied kube_env.yaml.
    node.machine(|machine| machine.write(paths::HAND_OVER, ""));
    node.converges().await;
}

async fn the_store_is_newer_than_the_launch_template(world: World) {
    world.kops();
    let nodes = [world.kops_worker(), world.kops_control_plane('a')];
    let edit = |from, to| [NODES, CONTROL_PLANE].map(|key| world.edit_kops(key, from, to));
    edit("hello", "goodbye");
    for node in &nodes {
        node.names(
            Code::KopsConfigMismatch,
            &["nodeupconfig.yaml", "hash in the user data"],
        )
        .await;
    }
    edit("goodbye", "hello");
    all_converge(&nodes).await;
    // A rolling update begins like this, and is no concern of the nodes that it is going to replace.
    edit("hello", "goodbye");
    sleep(secs(900)).await;
    assert!(nodes.iter().all(|node| node.status().findings.is_empty()));
}

async fn the_controller_refuses_the_token(world: World) {
    world.kops();
    controller(&world, |it| it.knows_role = false);
    let node = world.kops_worker();
    node.names(Code::KopsTokenRefused, &["role: demo-nodes", "failed to verify token"])
        .await;
    controller(&world, |it| it.knows_role = true);
    node.converges().await;
}

async fn the_names_still_have_the_placeholder(world: World) {
    world.kops();
    let real = controller(&world, |it| {
        std::mem::replace(&mut it.addresses, vec![[203, 0, 113, 123].into()])
    });
    world.with(|state| state.api_blocked_at = Some(vec!["fd00:dead:add::".parse().unwrap()]));
    let node = world.kops_worker();
    node.names(Code::PlaceholderAddress, &["kops-controller.internal", "203.0.113.123"])
        .await;
    controller(&world, |it| it.addresses = real);
    node.comes_to_name(Code::PlaceholderAddress, &["api.internal", "fd00:dead:add::"])
        .await;
    world.with(|state| state.api_blocked_at = None);
    node.converges().await;
}

async fn the_controller_is_not_up_yet(world: World) {
    world.kops();
    world.cloud(|cloud| _ = cloud.faults.inject("kops:", Effect::Drop(Step::Tcp)));
    let node = world.kops_worker();
    node.names(Code::KopsControllerFails, &["TCP connection", "3988"]).await;
    heals(&world, &node).await;
}

async fn the_node_is_ready_and_its_state_is_lost(world: World) {
    world.kops();
    let mut node = world.kops_worker();
    node.converges().await;
    node.machine(|machine| machine.files.retain(|path, _| !path.ends_with("/enrolment.json")));
    node.restart_agent();
    node.names(Code::KopsNodeExists, &["systemctl stop kubelet"]).await;
    node.machine(|machine| machine.stop("kubelet.service"));
    world.with(|state| state.cluster.nodes.get_mut(&node.id).unwrap().ready = false);
    node.converges().await;
}

async fn lost_credentials_come_back_without_the_controller(world: World) {
    world.kops();
    let node = world.kops_worker();
    node.converges().await;
    let lost = node.machine(|machine| machine.files.remove(KUBECONFIG));
    sleep(secs(90)).await;
    assert_eq!(node.machine(|machine| machine.files.get(KUBECONFIG).cloned()), lost);
    assert_eq!(controller(&world, |it| it.certificates_given), 3);
}

async fn expired_certificates_are_asked_for_again(world: World) {
    world.kops();
    let nodes = [world.kops_worker(), world.kops_control_plane('a')];
    all_converge(&nodes).await;
    let before = nodes
        .each_ref()
        .map(|node| node.machine(|machine| machine.text(KUBECONFIG)));
    world.with(|state| {
        state.clock_step += secs(500 * 86_400);
        state.cluster.nodes.values_mut().for_each(|node| node.ready = false);
        state.cluster.accepts_certificates = false;
    });
    sleep(secs(120)).await;
    world.with(|state| state.cluster.accepts_certificates = true);
    all_converge(&nodes).await;
    assert!(
        nodes
            .iter()
            .zip(before)
            .all(|(node, old)| node.machine(|machine| machine.text(KUBECONFIG)) != old)
    );
}

async fn an_unknown_field_refuses_the_node(world: World) {
    world.kops();
    world.edit_kops(NODES, "  cgroupDriver", "  novelty: 1\n  cgroupDriver");
    let node = world.kops_worker();
    node.names(
        Code::ConfigInvalid,
        &["KubeletConfig.novelty", "workers of kOps 1.28 to 1.36"],
    )
    .await;
    assert_eq!(position(&world, "systemd:Start", "kubelet.service"), None);
}

async fn the_image_lacks_gvisor(world: World) {
    world.kops();
    world.edit_kops(NODES, "UpdatePolicy", "GVisor: {enabled: true}\nUpdatePolicy");
    let node = world.kops_worker();
    node.names(Code::ConfigInvalid, &["GVisor", "/usr/bin/runsc"]).await;
    node.machine(|machine| machine.write("/usr/bin/runsc", ""));
    node.converges().await;
}

async fn plugins_that_are_listed_are_installed(world: World) {
    world.kops();
    // kOps up to 1.31 has no such field.
    world.edit_kops(NODES, "InstallCNIAssets: true", "");
    let node = world.kops_worker();
    node.converges().await;
    assert!(node.machine(|machine| machine.files.contains_key("/opt/cni/bin/cni-plugins")));
}

async fn the_login_user_gets_a_kubeconfig(world: World) {
    world.kops();
    let node = world.kops_control_plane('a');
    node.machine(|machine| {
        machine.write(
            "/etc/passwd",
            "root:x:0:0::/root:/bin/sh\nadmin:x:1000:1000::/home/admin:/bin/sh",
        )
    });
    node.converges().await;
    node.machine(|machine| {
        assert_eq!(machine.files["/var/lib/kubectl/kubeconfig-1000"].owner, Some(1000));
        let link = "L /home/admin/.kube/config - - - - /var/lib/kubectl/kubeconfig-1000";
        assert!(machine.text("/etc/tmpfiles.d/kops.conf").unwrap().contains(link));
    });
}

async fn the_discovery_service_gets_the_trusted_keys(world: World) {
    world.kops();
    let service = "discoveryServiceWithUniverse: {url: 'https://discovery.example.com/u1/'}\nUpdatePolicy";
    world.edit_kops(CONTROL_PLANE, "UpdatePolicy", service);
    world.edit_kops(CONTROL_PLANE, "KeypairIDs: {", "KeypairIDs: {\"discovery-ca\": \"7\", ");
    world.cloud(|cloud| {
        let keyset = cloud.stored("pki/private/kubernetes-ca/keyset.yaml").unwrap();
        cloud.store("pki/private/discovery-ca/keyset.yaml", keyset);
    });
    let node = world.kops_control_plane('a');
    node.names(Code::ConfigInvalid, &["discoveryServiceWithUniverse", "not RSA"])
        .await;
    let keyset = agent_sim::kops::keyset("7", include_str!("../../../inputs/rsa.crt"), "the key");
    world.cloud(|cloud| cloud.store("pki/private/service-account/keyset.yaml", keyset));
    node.converges().await;
    let text = |path: &str| node.machine(|machine| machine.text(path)).unwrap();
    let endpoint: serde_json::Value = serde_json::from_str(&text("/srv/kubernetes/discovery/endpoint.json")).unwrap();
    let key = &endpoint["spec"]["oidc"]["keys"][0];
    assert_eq!([&key["kid"], &key["e"]], ["7", "AQAB"]);
    assert!(key["n"].as_str().unwrap().starts_with("qDPIcKR55cWW") && key["n"].as_str().unwrap().len() == 342);
    let address = format!(
        "/u1/apis/discovery.kops.k8s.io/v1alpha1/namespaces/demo-example-com/discoveryendpoints/{}?",
        node.id
    );
    assert!(text("/etc/systemd/system/kops-discovery.service").contains(&address));
}

async fn the_mirror_lacks_a_package(world: World) {
    world.kops();
    let refusal = agent_sim::cloud::ApiError::new(0, "", "Unable to locate package chrony");
    world.cloud(|cloud| _ = cloud.faults.inject("host:InstallPackages", Effect::Refuse(refusal)));
    let node = world.kops_worker();
    node.names(Code::PackageNotInstalled, &["Unable to locate package chrony"])
        .await;
    heals(&world, &node).await;
}

async fn a_side_loaded_image_is_damaged(world: World) {
    world.kops();
    let url = "https://mirror.example.net/kube-proxy.tar";
    let good = world
        .with(|state| state.web.insert(url.into(), "other".into()))
        .unwrap();
    let node = world.kops_worker();
    node.names(Code::BinaryUnavailable, &["its hash is"]).await;
    assert!(
        node.machine(|machine| machine.images.is_empty())
            && position(&world, "systemd:Start", "kubelet.service").is_none()
    );
    world.with(|state| state.web.insert(url.into(), good));
    node.converges().await;
}

async fn a_hook_that_precedes_kubelet_runs_first_in_every_boot(world: World) {
    world.kops();
    let stall = Effect::Stall {
        after_effect: false,
        time: secs(20),
    };
    world.cloud(|cloud| _ = cloud.faults.inject("systemd:Start", stall).once());
    let mut node = world.kops_worker();
    node.converges().await;
    assert!(
        position(&world, "systemd:Start", "early.service").unwrap()
            < position(&world, "systemd:Start", "kubelet.service").unwrap()
    );
    world.cloud(|cloud| cloud.faults.calls.clear());
    node.restart_agent();
    node.converges().await;
    assert!(world.cloud(|cloud| {
        cloud
            .faults
            .calls
            .iter()
            .all(|it| !it.is_change() || it.action.starts_with("autoscaling"))
    }));
    node.reboot();
    node.converges().await;
    assert!(position(&world, "systemd:Start", "early.service").is_some());
}

async fn a_warm_instance_completes_its_hook_twice(world: World) {
    world.kops();
    let mut node = world.kops_worker();
    node.scale("Warmed:Stopped", Some("kops-warmpool"));
    node.reaches("Warmed:Stopped", secs(60)).await;
    assert!(world.with(|state| state.cluster.nodes.is_empty()));
    node.scale("InService", Some("kops-warmpool"));
    node.reboot();
    node.reaches("InService", secs(60)).await;
    node.converges().await;
}

async fn the_images_own_programs_are_put_back(world: World) {
    world.kops();
    let mut node = world.kops_worker();
    node.machine(|machine| machine.write("/usr/bin/containerd", "the image's"));
    node.converges().await;
    assert!(node.machine(|machine| machine.leads_somewhere("/usr/bin/containerd")));
    node.reset().await.unwrap();
    assert_eq!(
        node.machine(|machine| machine.text("/usr/bin/containerd")).as_deref(),
        Some("the image's")
    );
    assert_eq!(node.machine(|machine| machine.text(KUBECONFIG)), None);
}

async fn etcd_manager_runs_only_on_a_whole_slot(world: World) {
    world.kops();
    let mut node = world.kops_control_plane('b');
    node.converges().await;
    assert_eq!(manifests_in_place(&node), [true; 2]);
    world.cloud(|cloud| cloud.faults.calls.clear());
    node.restart_agent();
    node.converges().await;
    assert_eq!(position(&world, "files:Remove", ETCD_MANIFESTS[0]), None);

    node.reboot();
    node.kill_agent();
    assert_eq!(manifests_in_place(&node), [false; 2]);
    node.restart_agent();
    node.converges().await;

    let denied = agent_sim::cloud::ApiError::new(0, "", "Input/output error");
    world.cloud(|cloud| _ = cloud.faults.inject("disks:Mount", Effect::Refuse(denied)));
    node.machine(|machine| machine.mounts.pop());
    node.until(secs(90), "the gate closing", |_| {
        manifests_in_place(&node) == [false; 2]
    })
    .await;
    heals(&world, &node).await;
}

async fn etcd_manager_never_sees_a_refused_disk(world: World) {
    world.kops();
    let events = world.cloud(|cloud| cloud.volume_of("events", 'a'));
    world.with(|state| state.platter(&events).probe.partition_table = Some("gpt".into()));
    let node = world.kops_control_plane('a');
    node.names(Code::VolumeUnexpectedContents, &["gpt"]).await;
    sleep(secs(300)).await;
    assert_eq!(manifests_in_place(&node), [false; 2]);
    world.with(|state| state.platter(&events).probe.partition_table = None);
    node.converges().await;
}

async fn a_disk_that_was_used_is_not_formatted_again(world: World) {
    world.kops();
    let first = world.kops_control_plane('a');
    first.converges().await;
    first.terminate();
    let main = world.cloud(|cloud| cloud.volume_of("main", 'a'));
    let probe = world.with(|state| std::mem::take(&mut state.platter(&main).probe));
    let second = world.kops_control_plane('a');
    second.comes_to_name(Code::VolumeEmptied, &["marked as used"]).await;
    world.with(|state| state.platter(&main).probe = probe);
    second.converges().await;
}

async fn a_volume_that_etcd_manager_would_not_take_is_left(world: World) {
    world.kops();
    let tag = |value: &str| {
        world.cloud(|cloud| {
            let main = cloud.volume_of("main", 'a');
            cloud
                .ec2
                .tag(&main, &format!("kubernetes.io/cluster/{}", example::CLUSTER), value)
                .unwrap();
        })
    };
    tag("shared");
    let node = world.kops_control_plane('a');
    node.comes_to_name(Code::SlotIncomplete, &["member a has no main volume"])
        .await;
    tag("owned");
    node.converges().await;
}

async fn leaving_needs_no_detach(world: World) {
    world.kops();
    let node = world.kops_control_plane('a');
    node.converges().await;
    node.leave().await.unwrap();
    node.until(secs(60), "the unmounting", |_| {
        node.machine(|machine| machine.mounts.is_empty())
    })
    .await;
    sleep(secs(120)).await;
    assert_eq!(manifests_in_place(&node), [false; 2]);
    assert_eq!(
        Vec::from_iter(node.status().findings.into_iter().map(|it| it.code)),
        ["leaving"]
    );
}

async fn a_device_name_does_not_lead_to_etcds_data(world: World) {
    world.kops();
    world.edit_kops(
        CONTROL_PLANE,
        "UpdatePolicy",
        "VolumeMounts: [{device: /dev/disk/by-id/data, path: /srv/data}]\nUpdatePolicy",
    );
    let node = world.kops_control_plane('a');
    node.machine(|machine| _ = machine.links.insert("/dev/disk/by-id/data".into(), "nvme1n1".into()));
    node.names(Code::DeviceMissing, &["/srv/data"]).await;
    assert!(node.machine(|machine| machine.disks.is_empty()), "the slot must wait");
    world.with(|state| {
        let main = state.cloud.volume_of("main", 'a');
        let platter = state.platter(&main);
        platter.probe.signature = Some(agent_ports::Signature {
            kind: "ext4".into(),
            uuid: None,
            label: None,
        });
        (platter.root, platter.precious) = (vec!["data".into(), "state".into()], true);
        state.cloud.attach(&main, &node.id, "/dev/xvdu").unwrap();
    });
    node.comes_to_name(Code::VolumeUnexpectedContents, &["may be etcd's"])
        .await;
}

/// Any call may fail, and agents and machines die, while each of the three kinds of node boots.
#[test]
fn other_tools_nodes_converge_after_random_faults() {
    for seed in 0..12 {
        agent_sim::simulate(seed, async |world| {
            let mut random = fastrand::Rng::with_seed(seed);
            world.kops();
            world.cloud(|cloud| (cloud.faults.noise, cloud.faults.is_terse) = (Some((random.fork(), 0.03)), true));
            let on_eks = world.eks_worker(agent_sim::eks::node_config(""));
            let mut nodes = [world.elaborate_kops_worker(), world.kops_control_plane('a'), on_eks];
            for _ in 0..30 {
                sleep(secs(random.u64(..8))).await;
                let node = &mut nodes[random.usize(..3)];
                if random.bool() {
                    node.cut_power()
                } else {
                    node.restart_agent()
                }
            }
            world.cloud(|cloud| cloud.faults.noise = None);
            nodes.iter_mut().for_each(Instance::restart_agent);
            all_converge(&nodes).await;
            sleep(secs(700)).await;
            world.cloud(|cloud| cloud.faults.calls.clear());
            sleep(secs(900)).await;
            assert!(world.cloud(|cloud| !cloud.faults.calls.iter().any(|it| it.is_change())));
        });
    }
}

async fn certificates_are_renewed_during_a_pause(world: World) {
    world.kops();
    let node = world.kops_control_plane('a');
    node.converges().await;
    let before = node.machine(|machine| machine.text(KUBECONFIG));
    node.pause(None).await.unwrap();
    world.with(|state| state.clock_step += secs(350 * 86_400));
    sleep(secs(120)).await;
    assert_ne!(node.machine(|machine| machine.text(KUBECONFIG)), before);
}

async fn damaged_certificates_from_the_controller_get_their_own_advice(world: World) {
    world.kops();
    let node = world.kops_worker();
    node.converges().await;
    node.machine(|machine| machine.write("/var/lib/bootstrap-agent/enrolment.json", "{"));
    let finding = node.names(Code::StateUnreadable, &["enrolment.json"]).await;
    assert!(
        finding.fix.contains("systemctl stop kubelet") && !finding.fix.contains("from AWS"),
        "{}",
        finding.fix
    );
}
