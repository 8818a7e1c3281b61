//! What an image can get wrong: programs, the kernel, units and CNI.

use crate::prelude::*;

scenarios!(
    kubelet_is_not_installed,
    module_is_missing,
    image_defaults_are_put_right,
    override_breaks_the_cgroup_driver,
    only_a_stub_resolver,
    dhcp_lease_lapses_for_a_while,
    cgroup_v1,
    another_writer_resets_a_sysctl,
    root_filesystem_is_full,
    kubelet_is_masked,
    containerd_is_ordered_after_cloud_final,
    containerd_keeps_exiting,
    start_limit_was_hit,
    cni_plugin_is_missing_or_old,
    stray_cni_config_sorts_first,
    runtime_misses_the_cni_config,
    networkd_and_an_earlier_sysctl_file,
    dhcp_gives_another_hostname,
    idle_for_a_hundred_passes,
    own_conflist,
);

async fn kubelet_is_not_installed(world: World) {
    let node = world.worker();
    let version = node.machine(|machine| machine.programs.remove("kubelet")).unwrap();
    node.names(Code::ProgramMissing, &["kubelet is not installed"]).await;
    node.machine(|machine| machine.programs.insert("kubelet".into(), version));
    node.converges().await;
}

async fn module_is_missing(world: World) {
    let node = world.worker();
    node.machine(|machine| machine.installed_modules.remove("br_netfilter"));
    node.names(Code::ProgramMissing, &["br_netfilter does not load"]).await;
    node.machine(|machine| machine.installed_modules.insert("br_netfilter".into()));
    node.converges().await;
}

/// The cgroup driver, swap and systemd's stub resolver are ours to put right, on every boot.
async fn image_defaults_are_put_right(world: World) {
    let mut node = world.worker();
    for _ in 0..2 {
        node.machine(|machine| machine.swaps.push("/swap.img".into()));
        node.until(secs(60), "readiness", |status| {
            status.findings.is_empty() && status.ready
        })
        .await;
        node.machine(|machine| {
            assert_eq!(machine.swaps, Vec::<String>::new());
            assert_eq!(machine.sysctls["net.bridge.bridge-nf-call-iptables"], "1");
            assert!(
                machine
                    .text(paths::CONTAINERD_CONFIG)
                    .unwrap()
                    .contains("SystemdCgroup = true")
            );
            assert!(
                machine
                    .text(paths::KUBELET_CONFIG)
                    .unwrap()
                    .contains(paths::RESOLVED_UPSTREAMS)
            );
        });
        node.reboot();
    }
}

async fn override_breaks_the_cgroup_driver(world: World) {
    let table = "[containerd.config.plugins.\"io.containerd.grpc.v1.cri\".containerd.runtimes.runc.options]";
    world.cloud(|cloud| cloud.edit_config("[cni]", &format!("{table}\nSystemdCgroup = false\n[cni]")));
    world.with(|state| state.cluster.approves_certificates = false);
    let node = world.worker();
    node.names(
        Code::CgroupDriverMismatch,
        &["kubelet: systemd", "containerd: cgroupfs"],
    )
    .await;
    world.cloud(|cloud| cloud.store("cluster.toml", example::CONFIG));
    sleep(secs(20)).await;
    world.with(|state| state.cluster.approves_certificates = true);
    node.converges().await;
}

async fn only_a_stub_resolver(world: World) {
    let node = world.worker();
    node.machine(|machine| machine.files.remove(paths::RESOLVED_UPSTREAMS));
    node.names(Code::ResolverLoopback, &["/etc/resolv.conf", "resolvConf"])
        .await;
    node.machine(|machine| machine.write(paths::RESOLV_CONF, "nameserver 172.20.0.2\n"));
    node.converges().await;
}

async fn dhcp_lease_lapses_for_a_while(world: World) {
    let node = world.worker();
    let set = |text| {
        node.machine(|machine| [paths::RESOLV_CONF, paths::RESOLVED_UPSTREAMS].map(|path| machine.write(path, text)))
    };
    set("nameserver 172.20.0.2\n");
    node.converges().await;
    world.cloud(|cloud| cloud.faults.calls.clear());
    for text in ["# No DNS servers known.\n", "nameserver 172.20.0.2\n"] {
        set(text);
        sleep(secs(60)).await;
    }
    assert_eq!(world.cloud(|cloud| cloud.faults.changes().len()), 0);
}

async fn cgroup_v1(world: World) {
    world.cloud(|cloud| cloud.edit_config("1.34.3", "1.35.0"));
    let node = world.worker();
    node.machine(|machine| machine.cgroup_v2 = false);
    node.names(Code::CgroupV1, &["unified_cgroup_hierarchy"]).await;
    world.cloud(|cloud| cloud.edit_config("maxPods", "failCgroupV1 = false\nmaxPods"));
    node.converges().await;
}

async fn another_writer_resets_a_sysctl(world: World) {
    let node = world.worker();
    node.machine(|machine| machine.contested_sysctls.insert("net.ipv4.ip_forward".into()));
    node.names(Code::ChangeDoesNotHold, &["set net.ipv4.ip_forward to 1"])
        .await;
    assert!(
        world.cloud(|cloud| cloud.faults.count("host:SetSysctl")) < 15,
        "it does not back off"
    );
    node.machine(|machine| machine.contested_sysctls.clear());
    node.converges().await;
}

async fn root_filesystem_is_full(world: World) {
    world.cloud(|cloud| _ = cloud.faults.refuse("files:Write", 0, "", "No space left on device"));
    let node = world.worker();
    node.names(Code::HostError, &["No space left on device"]).await;
    heals(&world, &node).await;
}

async fn kubelet_is_masked(world: World) {
    let (node, path) = (world.worker(), "/etc/systemd/system/kubelet.service");
    node.machine(|machine| machine.write(path, ""));
    node.names(Code::UnitMasked, &["systemctl unmask kubelet.service"])
        .await;
    assert_eq!(
        node.machine(|machine| machine.files.remove(path)).unwrap().bytes,
        b"",
        "the mask was overwritten"
    );
    node.converges().await;
}

async fn containerd_is_ordered_after_cloud_final(world: World) {
    let node = world.worker();
    node.machine(|machine| machine.service("containerd.service").held_up_by = Some("cloud-final.service".into()));
    node.names(Code::UnitJobWaiting, &["containerd.service after cloud-final.service"])
        .await;
    node.machine(|machine| machine.service("containerd.service").held_up_by = None);
    node.converges().await;
}

async fn containerd_keeps_exiting(world: World) {
    let node = world.worker();
    node.machine(|machine| machine.service("containerd.service").crashes_with = Some("failed to open meta.db".into()));
    node.names(
        Code::UnitFailing,
        &["containerd.service keeps exiting", "log: failed to open meta.db"],
    )
    .await;
    node.machine(|machine| machine.service("containerd.service").crashes_with = None);
    node.converges().await;
}

async fn start_limit_was_hit(world: World) {
    let node = world.worker();
    node.machine(|machine| {
        machine.stop("containerd.service");
        machine.service("containerd.service").hit_start_limit = true;
    });
    node.until(secs(30), "readiness", |status| status.ready).await;
}

async fn cni_plugin_is_missing_or_old(world: World) {
    for (versions, evidence) in [
        (None, "bridge does not exist"),
        (Some(vec!["0.3.1".into()]), "it speaks: 0.3.1"),
    ] {
        let (node, path) = (world.worker(), "/opt/cni/bin/bridge");
        let good = node.machine(|machine| machine.plugins.remove(path)).unwrap();
        node.machine(|machine| machine.plugins.extend(versions.map(|versions| (path.into(), versions))));
        node.names(Code::CniPluginUnusable, &[evidence]).await;
        assert_eq!(node.machine(|machine| machine.text(paths::CNI_CONFIG)), None);
        node.machine(|machine| machine.plugins.insert(path.into(), good));
        node.converges().await;
    }
}

async fn stray_cni_config_sorts_first(world: World) {
    for (mode, stray) in [
        ("bridge", "/etc/cni/net.d/05-image.conf"),
        ("daemonset", "/etc/cni/net.d/10-containerd-net.conflist"),
    ] {
        world.cloud(|cloud| {
            cloud.store(
                "cluster.toml",
                example::CONFIG.replace("\"bridge\"", &format!("{mode:?}")),
            )
        });
        let node = world.worker();
        node.machine(|machine| [stray, "/etc/cni/net.d/20-add-on.conflist"].map(|path| machine.write(path, "{}")));
        node.names(
            Code::CniConfigShadowed,
            &[&format!("uses the stray CNI config {stray}")],
        )
        .await;
        assert_eq!(
            node.machine(|machine| machine.files.contains_key(paths::CNI_CONFIG)),
            mode == "bridge"
        );
        assert!(
            node.machine(|machine| machine.files.remove(stray)).is_some(),
            "it was not ours to delete"
        );
        node.converges().await;
    }
}

async fn own_conflist(world: World) {
    let conflist =
        r#"{"cniVersion": "0.4.0", "name": "mine", "plugins": [{"type": "ptp", "ipam": {"type": "host-local"}}]}"#;
    world.cloud(|cloud| cloud.edit_config("\"bridge\"", &format!("\"conflist\"\nconflist = '{conflist}'")));
    world.with(|state| state.cluster.allocates_cidrs = false);
    let node = world.worker();
    node.converges().await;
    let parse = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
    assert_eq!(
        parse(&node.machine(|machine| machine.text(paths::CNI_CONFIG)).unwrap()),
        parse(conflist)
    );
}

async fn runtime_misses_the_cni_config(world: World) {
    let [once, always] = [1, 9].map(|events| {
        let node = world.worker();
        node.machine(|machine| machine.cni_events_to_miss = events);
        node
    });
    once.until(secs(20), "readiness", |status| status.ready).await;
    always
        .names(Code::CniConfigNotLoaded, &["cni plugin not initialized"])
        .await;
    assert_eq!(always.machine(|machine| machine.cni_events_to_miss), 7);
    always.machine(|machine| machine.has_missed_cni = false);
    always.converges().await;
}

async fn networkd_and_an_earlier_sysctl_file(world: World) {
    const KEY: &str = "net.bridge.bridge-nf-call-iptables";
    let node = world.worker();
    node.machine(|machine| machine.write("/etc/sysctl.d/99-sysctl.conf", &format!("{KEY} = 0\n")));
    node.converges().await;
    node.machine(|machine| {
        let text = |folder: &str| {
            String::from_iter(
                machine
                    .files
                    .iter()
                    .filter(|it| it.0.starts_with(folder))
                    .map(|it| it.1.text()),
            )
        };
        // systemd-sysctl takes the files in the order of their names, and the last setting wins.
        assert_eq!(
            text("/etc/sysctl.d/").lines().rfind(|line| line.starts_with(KEY)),
            Some(&*format!("{KEY} = 1"))
        );
        assert!(machine.sysctls[KEY] == "1" && text("/etc/modules-load.d/").contains("\nbr_netfilter\n"));
        assert!(text("/etc/systemd/networkd.conf.d/").contains("ManageForeignRoutes=no"));
        assert!(text("/etc/systemd/network/").contains("Name=cni0 veth*\n\n[Link]\nUnmanaged=yes"));
    });
}

async fn dhcp_gives_another_hostname(world: World) {
    world.cloud(|cloud| cloud.edit_config("[cluster]", "[cluster]\nnode_name = \"private-dns-name\""));
    for hostname in [
        "ip-172-20-0-10.corp.example",
        "ip-172-20-0-10",
        "ip-172-20-0-10.one two",
    ] {
        let node = world.worker();
        world.cloud(|cloud| {
            cloud.instances.get_mut(&node.id).unwrap().special = vec![("local-hostname", hostname.into())]
        });
        let name = format!("ip-{}.us-west-2.compute.internal", node.address().replace('.', "-"));
        node.converges().await;
        let certificate = node
            .machine(|machine| machine.text(paths::KUBELET_CERTIFICATE))
            .unwrap();
        assert_eq!(
            agent_model::pki::Certificate::parse(&certificate).unwrap().common_name,
            format!("system:node:{name}")
        );
        assert!(world.with(|state| state.cluster.nodes[&name].ready));
    }
}

async fn idle_for_a_hundred_passes(world: World) {
    world.cloud(|cloud| {
        cloud.provide_extras(1, 'a');
        cloud.store("cluster.toml", example::with_extras(example::CONFIG));
    });
    world.worker().converges().await;
    world.cloud(|cloud| cloud.faults.calls.clear());
    sleep(secs(3600)).await;
    world.cloud(|cloud| {
        assert!(
            cloud
                .faults
                .calls
                .iter()
                .filter(|call| call.target == "kubelet.service")
                .count()
                > 100
        );
        assert_eq!(cloud.faults.changes().len(), 0);
    });
}
