//! What a group adds: files, units, mirrors, a proxy, downloads and a pod limit.

use crate::prelude::*;
use agent_model::text::sha256_hex;
use agent_sim::contracts::archive;

scenarios!(
    extras_come_change_and_go,
    unit_keeps_failing,
    unit_is_a_template,
    link_is_in_the_way,
    reset_takes_the_extras_away,
    reset_stops_a_downloaded_runtime,
    mirrors_fail_in_turn,
    image_has_the_program_already,
    new_binary_is_rolled_back_offline,
    pod_limit_comes_from_the_network,
);

const UNIT: &str = "units.\"hello.service\" = \"[Service]\\nExecStart=hello\\n[Install]\\nWantedBy=multi-user.target\"";

fn configure(world: &World, lines: &str) {
    world.cloud(|cloud| cloud.store("cluster.toml", example::CONFIG));
    give_workers(world, lines);
}

fn starts(world: &World) -> Vec<String> {
    let calls = world.cloud(|cloud| std::mem::take(&mut cloud.faults.calls));
    let starts = calls
        .into_iter()
        .filter(|call| call.action.starts_with("systemd:") && call.is_change());
    starts
        .map(|call| format!("{} {}", &call.action["systemd:".len()..], call.target))
        .collect()
}

async fn extras_come_change_and_go(world: World) {
    let node = world.worker();
    node.machine(|machine| machine.write("/etc/motd", "theirs"));
    node.converges().await;
    starts(&world);
    let files = "files = { \"/etc/motd\".content = \"ours\", \"/opt/new\" = { content = \"\", mode = \"755\" } }";
    configure(&world, &format!("{files}\n{UNIT}"));
    applies(&node).await;
    assert_eq!(
        starts(&world),
        ["Reload ", "Enable hello.service", "Start hello.service"]
    );
    assert_eq!(
        node.machine(|it| (it.text("/etc/motd").unwrap(), it.files["/opt/new"].mode)),
        ("ours".into(), 0o755)
    );

    node.machine(|machine| machine.stop("hello.service"));
    sleep(secs(60)).await;
    assert_eq!(starts(&world), ["Start hello.service"]);
    configure(&world, &UNIT.replace("=hello", "=hello again"));
    applies(&node).await;
    assert_eq!(starts(&world), ["Reload ", "Restart hello.service"]);
    assert_eq!(
        node.machine(|it| (it.text("/etc/motd"), it.text("/opt/new"))),
        (Some("theirs".into()), None)
    );
    configure(&world, "");
    applies(&node).await;
    assert_eq!(
        starts(&world),
        ["Stop hello.service", "Disable hello.service", "Reload "]
    );
    assert_eq!(
        node.machine(|machine| machine.text("/etc/systemd/system/hello.service")),
        None
    );
}

async fn unit_keeps_failing(world: World) {
    configure(&world, UNIT);
    let node = world.worker();
    node.machine(|machine| machine.service("hello.service").crashes_with = Some("no such option".into()));
    node.names(Code::UnitFailing, &["hello.service", "no such option"])
        .await;
    assert!(
        world.with(|state| state.cluster.nodes[&node.id].ready),
        "kubelet waited for it"
    );
    node.machine(|machine| machine.service("hello.service").crashes_with = None);
    node.converges().await;
}

async fn unit_is_a_template(world: World) {
    configure(&world, &UNIT.replace("hello.service", "hello@.service"));
    let node = world.worker();
    node.converges().await;
    assert!(
        node.machine(|machine| machine.text("/etc/systemd/system/hello@.service"))
            .is_some()
    );
    assert!(starts(&world).iter().all(|call| !call.contains("hello")));
}

async fn link_is_in_the_way(world: World) {
    configure(&world, UNIT);
    let (node, path) = (world.worker(), "/etc/systemd/system/hello.service");
    node.machine(|machine| machine.symlinks.insert(path.into(), "/dev/null".into()));
    node.names(Code::FileInTheWay, &[path, "/dev/null"]).await;
    node.machine(|machine| machine.symlinks.remove(path)).unwrap();
    node.converges().await;
}

async fn reset_stops_a_downloaded_runtime(world: World) {
    configure(&world, &binary("containerd", b"ours", ""));
    serve(&world, "a", "containerd", b"ours");
    let mut node = world.worker();
    node.converges().await;
    let steps = node.reset().await.unwrap();
    assert!(steps.contains(&"stop containerd.service".into()) && !steps.iter().any(|it| it.starts_with("restart")));
    node.restart_agent();
    node.converges().await;
}

async fn reset_takes_the_extras_away(world: World) {
    world.cloud(|cloud| {
        cloud.provide_extras(1, 'a');
        cloud.store("cluster.toml", example::with_extras(example::CONFIG));
    });
    let mut node = world.worker();
    node.converges().await;
    node.reset().await.unwrap();
    node.machine(|machine| {
        assert!(machine.symlinks.is_empty() && machine.text("/etc/hello.conf").is_none());
        assert!(!machine.service("hello.service").enabled);
    });
    node.restart_agent();
    node.converges().await;
}

fn binary(name: &str, bytes: &[u8], more: &str) -> String {
    let urls = ["a", "b"].map(|mirror| format!("https://{mirror}.example.net/{name}?signature=s3cr3t"));
    format!(
        "binaries.{name} = {{ sha256 = \"{}\", urls = {urls:?}{more} }}\n",
        sha256_hex(bytes)
    )
}

fn serve(world: &World, mirror: &str, name: &str, bytes: &[u8]) {
    world.with(|state| {
        state.web.insert(
            format!("https://{mirror}.example.net/{name}?signature=s3cr3t"),
            bytes.into(),
        )
    });
}

async fn mirrors_fail_in_turn(world: World) {
    configure(
        &world,
        &(binary("tool", b"right", "") + &binary("plugins", &archive(), ", directory = \"/opt/cni/bin\"")),
    );
    serve(&world, "a", "tool", b"tampered");
    serve(&world, "b", "plugins", &archive());
    let node = world.worker();
    let finding = node
        .names(
            Code::BinaryUnavailable,
            &["gives tool", &sha256_hex("tampered"), "status 404"],
        )
        .await;
    sleep(secs(200)).await;
    let asked = world.cloud(|it| {
        it.faults
            .calls
            .iter()
            .filter(|it| it.target.contains("a.example.net/tool"))
            .count()
    });
    assert!(asked == 1 && finding.evidence.iter().all(|it| !it.name.contains("s3cr3t")));
    node.machine(|machine| {
        assert!(machine.symlinks.is_empty() && machine.files.values().all(|file| file.bytes != b"tampered"));
        assert!(
            machine.files.keys().any(|path| path.ends_with("/plain")),
            "one download waited for another"
        );
    });
    serve(&world, "b", "tool", b"right");
    node.converges().await;
    node.machine(|machine| {
        assert_eq!(machine.text(&machine.symlinks["/usr/local/bin/tool"]).unwrap(), "right");
        assert_eq!(
            machine
                .symlinks
                .keys()
                .filter(|path| path.starts_with("/opt/cni/bin/"))
                .count(),
            4
        );
    });
}

async fn image_has_the_program_already(world: World) {
    configure(&world, &binary("tool", b"ours", ""));
    serve(&world, "a", "tool", b"ours");
    let node = world.worker();
    node.machine(|machine| machine.write("/usr/local/bin/tool", "theirs"));
    node.names(Code::FileInTheWay, &["/usr/local/bin/tool"]).await;
    assert_eq!(
        node.machine(|machine| machine.files.remove("/usr/local/bin/tool"))
            .unwrap()
            .bytes,
        b"theirs"
    );
    node.converges().await;
}

async fn new_binary_is_rolled_back_offline(world: World) {
    configure(&world, &binary("kubelet", b"old", ""));
    serve(&world, "a", "kubelet", b"old");
    let node = world.worker();
    node.converges().await;
    let program = || node.machine(|machine| machine.text(&machine.symlinks["/usr/local/bin/kubelet"]).unwrap());
    configure(&world, &(binary("kubelet", b"new", "") + example::BAD_FLAG));
    serve(&world, "a", "kubelet", b"new");
    starts(&world);
    node.apply().await.unwrap();
    sleep(secs(60)).await;
    assert!(program() == "new" && starts(&world).contains(&"Restart containerd.service".into()));
    world.with(|state| state.web.clear());
    node.until(secs(400), "the old config", |status| status.ready).await;
    assert_eq!(program(), "old");
}

async fn pod_limit_comes_from_the_network(world: World) {
    configure(&world, "max_pods_from_network = true");
    world.cloud(|cloud| cloud.edit_config("maxPods = 58", ""));
    let mut node = world.worker();
    node.converges().await;
    node.reboot();
    sleep(secs(900)).await;
    assert!(
        node.machine(|machine| machine.text(paths::KUBELET_CONFIG))
            .unwrap()
            .contains("\"maxPods\": 29")
    );
    assert_eq!(world.cloud(|cloud| cloud.faults.count("ec2:DescribeInstanceTypes")), 1);
}

#[test]
fn what_would_fight_the_agent_is_refused() {
    let cases = [
        (
            "files.\"/etc/kubernetes/pki/ca.crt\".content = ''",
            "reserved for the agent",
        ),
        (
            "files.\"/etc/sysctl.d/99-zz-bootstrap-agent.conf\".content = ''",
            "reserved for the agent",
        ),
        (
            "files.\"/mnt/master-vol-1/etcd/data\".content = ''",
            "reserved for the agent",
        ),
        ("files.\"/etc/../mnt/x\".content = ''", "plain path"),
        ("files.\"/etc/x\" = { content = '', mode = 644 }", "in quotes"),
        ("files.\"/etc/systemd/system/x.service\".content = ''", "this is a unit"),
        ("units.\"kubelet.service\" = '[Unit]'", "drop-in"),
        (
            "volumes = [{ select = 'a=b', mount = '/var' }]",
            "overlaps /var/lib/containerd",
        ),
        (
            "volumes = [{ select = 'a=b', mount = '/srv' }, { select = 'a=b', mount = '/srv/x' }]",
            "overlaps /srv",
        ),
        ("volumes = [{ select = 'a=*', mount = '/srv' }]", "selects no volume"),
        ("binaries.x = { sha256 = 'abc', urls = [] }", "SHA-256"),
        ("max_pods_from_network = true", "`maxPods` is set too"),
    ];
    for (lines, words) in cases {
        let text = example::CONFIG.replace("[groups.nodes]", &format!("[groups.nodes]\n{lines}"));
        let problem = agent_frontends::native::load("cluster.toml", text.as_bytes()).unwrap_err()[0].to_string();
        assert!(problem.contains(words), "{lines}: {problem}");
    }
}

#[test]
fn policies_name_the_regions_own_partition() {
    let (config, store) = (parsed(agent_sim::inputs::EVERY_KEY), example::STORE.parse().unwrap());
    for (region, partition) in [("cn-north-1", "aws-cn"), ("us-gov-west-1", "aws-us-gov")] {
        let policy =
            agent_frontends::native::policy::for_group(&config, config.groups.iter().next().unwrap(), &store, region)
                .to_string();
        // The store's key is the config's own text.
        let arns = Vec::from_iter(policy.split("arn:").skip(1).filter(|arn| !arn.starts_with("aws:kms:")));
        assert!(
            arns.len() > 20 && arns.iter().all(|arn| arn.starts_with(&format!("{partition}:"))),
            "{policy}"
        );
    }
}
