//! Making and changing the store, and who may do what to it.

use crate::prelude::*;
use agent_core::admin::credentials::{Renewal, refresh_token};
use agent_core::admin::publish::examine;
use agent_model::pki::Authority;
use agent_ports::{ApiAccess, Condition, Credential, RecordChange, RecordSet, Secret};
use agent_sim::cloud::Quirk;
use std::collections::BTreeSet;

scenarios!(
    init_from_two_places_at_once,
    init_replaces_nothing,
    init_just_after_versioning_is_turned_on,
    init_leaves_a_joined_clusters_store_alone,
    a_mistyped_prefix_gets_no_keys,
    publish_refuses_harm_only_once_the_cluster_runs,
    publish_shows_the_difference_and_loses_no_race,
    everything_is_written_with_the_kms_key,
    token_for_someone_elses_cluster,
    stolen_worker,
    a_role_that_cannot_turn_off_the_source_check_still_joins,
);

const KEY: &str = "arn:aws:kms:us-west-2:123456789012:key/1234";

async fn init_from_two_places_at_once(world: World) {
    world.empty_store(example::CONFIG);
    let (first, second) = tokio::join!(world.init(example::CONFIG), world.init(example::CONFIG));
    let created = [first.unwrap(), second.unwrap()]
        .concat()
        .into_iter()
        .filter(|line| line.starts_with("created") && !line.contains("/protections/"))
        .count();
    world.cloud(|cloud| {
        let (marks, others): (Vec<_>, Vec<_>) = cloud.objects.keys().partition(|key| key.contains("/protections/"));
        assert_eq!(
            // Nothing is said of the rollouts' order.
            (created + 1, marks.len()),
            (others.len(), agent_model::protections::Protection::ALL.len())
        );
        let authority = Authority::parse(cloud.stored("pki/private/ca.pem").unwrap().as_bytes()).unwrap();
        assert_eq!(cloud.stored("pki/ca.crt"), Some(authority.certificates));
    });
}

async fn init_replaces_nothing(world: World) {
    let _members = three_members(&world).await;
    let before = world.cloud(|cloud| cloud.objects.clone());
    assert!(
        world
            .init(&etcd_only())
            .await
            .unwrap()
            .iter()
            .all(|line| line.starts_with("kept"))
    );
    assert!(
        world
            .init(example::CONFIG)
            .await
            .unwrap_err()
            .to_string()
            .contains("agent cluster publish")
    );
    assert!(world.cloud(|cloud| cloud.objects == before));
    world.cloud(|cloud| cloud.unstore("pki/private/etcd/ca.pem"));
    assert!(
        world
            .init(&etcd_only())
            .await
            .unwrap_err()
            .to_string()
            .contains("would split the cluster")
    );
}

async fn init_just_after_versioning_is_turned_on(world: World) {
    world.empty_store(example::CONFIG);
    world.cloud(|cloud| _ = cloud.faults.hide_objects());
    world.init(example::CONFIG).await.unwrap();
    let before = world.cloud(|cloud| cloud.objects.clone());
    let refusal = world.init(example::CONFIG).await.unwrap_err().to_string();
    assert!(refusal.contains("cannot be read yet"), "{refusal}");

    world.cloud(|cloud| {
        cloud.faults.clear();
        cloud.faults.hide_objects().on("cluster.toml").times(3);
        cloud.faults.hide_objects().on("service-account.key").times(3);
    });
    world.init(example::CONFIG).await.unwrap();
    assert!(world.cloud(|cloud| cloud.objects == before));
}

async fn init_leaves_a_joined_clusters_store_alone(world: World) {
    let before = world.cloud(|cloud| cloud.objects.clone());
    assert!(
        world
            .init(example::CONFIG)
            .await
            .unwrap_err()
            .to_string()
            .contains("--import-pki")
    );
    publish(&world, example::CONFIG).await;
    assert!(world.cloud(|cloud| cloud.objects == before));
}

async fn a_mistyped_prefix_gets_no_keys(world: World) {
    world.manage(example::CONFIG).await;
    let (ports, store) = world.operator();
    let verdict = async |address: String, config: &str| {
        let store = agent_clients::store::Store::new(address.parse().unwrap(), &store.region);
        agent_core::admin::init::require_no_other_store(&ports, &store, &parsed(config)).await
    };
    for slip in ["/prod", "o"].map(|ending| format!("{}{ending}", example::STORE)) {
        let refusal = verdict(slip.clone(), example::CONFIG).await.unwrap_err().to_string();
        assert!(
            refusal.contains(&format!("has a store already, {};", example::STORE)),
            "{refusal}"
        );
        verdict(slip, &example::CONFIG.replace("demo.", "other."))
            .await
            .unwrap();
    }
    verdict(example::STORE.into(), example::CONFIG).await.unwrap();
}

async fn publish_refuses_harm_only_once_the_cluster_runs(world: World) {
    let config = example::with_one_member();
    world.manage(&config).await;
    let (ports, store) = world.operator();
    let refusal = async |text: &str, allowed: &[&str]| {
        let consent = agent_core::admin::publish::Consent {
            allowed: allowed.iter().map(|key| key.to_string()).collect(),
            origin: None,
        };
        let examined = examine(&ports, &store, &parsed(text), text.as_bytes(), &consent).await;
        examined.err().map(|refusal| refusal.to_string())
    };
    let edited = config
        .replace("100.64.0.0/13", "10.96.0.0/12")
        .replace("1.34.3", "1.33.0");
    assert_eq!(refusal(&edited, &[]).await, None);
    let renamed = refusal(&config.replace("demo.", "other."), &[]).await.unwrap();
    assert!(renamed.contains("belongs to the cluster demo.example.com"), "{renamed}");

    let member = world.member('a');
    member.converges().await;
    sleep(secs(300)).await;
    let both = refusal(&edited, &[]).await.unwrap();
    assert!(
        both.ends_with("add --allow cluster.kubernetes_version --allow cluster.service_cidr"),
        "{both}"
    );
    let one = refusal(&edited, &["cluster.service_cidr", "cluster.kube"])
        .await
        .unwrap();
    assert!(one.ends_with("add --allow cluster.kubernetes_version"), "{one}");
    assert_eq!(
        refusal(&edited, &["cluster.service_cidr", "cluster.kubernetes_version"]).await,
        None
    );
}

async fn publish_shows_the_difference_and_loses_no_race(world: World) {
    let _members = three_members(&world).await;
    let (ports, store) = world.operator();
    let examine = async |text: &str| examine(&ports, &store, &parsed(text), text.as_bytes(), &Default::default()).await;
    let new = etcd_only().replace("58", "99") + "[containerd.config]\npassword = \"hunter2\"\n";
    let change = examine(&new).await.ok().unwrap();
    let shown = change.difference.join("\n");
    assert!(
        shown.contains("\n-maxPods = 58\n+maxPods = 99") && !shown.contains("hunter2"),
        "{shown}"
    );
    publish(&world, &etcd_only().replace("58", "77")).await;
    let lost = change
        .upload(&ports, &store, &parsed(&new), new.as_bytes())
        .await
        .unwrap_err();
    assert!(
        lost.to_string().contains("changed while")
            && world.cloud(|cloud| cloud.stored("cluster.toml").unwrap().contains("77"))
    );
    for (bad, words) in [
        (new.replace("name = \"demo", "name = \"x.demo"), "names cannot change"),
        (new + "[control_plane]\nmanaged = false", "abandon"),
    ] {
        assert!(examine(&bad).await.err().unwrap().to_string().contains(words));
    }
}

/// With every setting that a policy has a statement for.
fn everything() -> String {
    let config = example::with_one_member().replace("[etcd.main]", &format!("[etcd.main]\nkms_key = \"{KEY}\""));
    let config = config.replace("labels =", "publish_dns = true\nlabels =");
    config
        + &format!(
            "[store]\nkms_key = \"{KEY}\"\n[status]\nreport_to_store = true\n[backups]\nevery = \"30s\"\nkeep = 1\n"
        )
}

async fn everything_is_written_with_the_kms_key(world: World) {
    world.manage(&everything()).await;
    all_converge(&[world.member('a'), world.worker()]).await;
    world.cloud(|cloud| {
        assert!(cloud.objects.len() > 12 && cloud.objects.keys().all(|path| cloud.encrypted[path] == KEY))
    });
}

async fn token_for_someone_elses_cluster(world: World) {
    let ca = world
        .cloud(|cloud| (cloud.unstore("join/token"), cloud.unstore("pki/ca.crt")).1)
        .unwrap();
    let (worker, (ports, store)) = (world.worker(), world.operator());
    worker.names(Code::StoreObjectMissing, &["pki/ca.crt"]).await;
    let credential = Credential::Certificate(Secret::new("admin"));
    let admin = ApiAccess {
        endpoint: "https://api.test".into(),
        server_name: None,
        ca: String::from_utf8(ca).unwrap(),
        credential,
    };
    world.cloud(|cloud| _ = cloud.faults.hide_objects().on("join/token"));
    assert_eq!(
        refresh_token(&ports, &store, &admin, secs(600), Renewal::WhenStale)
            .await
            .unwrap()
            .len(),
        2
    );
    world.cloud(|cloud| cloud.faults.clear());
    assert!(
        refresh_token(&ports, &store, &admin, secs(600), Renewal::WhenStale)
            .await
            .unwrap()[0]
            .starts_with("kept")
    );
    worker.converges().await;
    let other = ApiAccess {
        ca: Authority::generate("other", ports.host.now()).unwrap().certificates,
        ..admin
    };
    assert!(
        refresh_token(&ports, &store, &other, secs(600), Renewal::WhenStale)
            .await
            .unwrap_err()
            .to_string()
            .contains("current context")
    );
}

async fn stolen_worker(world: World) {
    world.manage(&everything()).await;
    let nodes = [world.member('a'), world.worker()];
    all_converge(&nodes).await;
    let [member, worker] = nodes.each_ref().map(|node| node.id.as_str());
    world.cloud(|cloud| {
        let (paths, volume) = (
            Vec::from_iter(cloud.objects.keys().cloned()),
            cloud.volume_of("main", 'b'),
        );
        let zone = cloud.route53.first_zone().zone.id.clone();
        let mut caller = cloud.caller(worker);
        let readable = paths
            .iter()
            .filter(|path| caller.get_object(path).is_ok())
            .map(|path| &path["example-state/demo/".len()..]);
        let own_answer = format!("join/answers/arn:aws:ec2:us-west-2:123456789012:instance/{worker}.json");
        assert_eq!(
            Vec::from_iter(readable),
            [
                "cluster.toml",
                &own_answer,
                "join/token",
                "pki/ca.crt",
                "rollout/order.json"
            ]
        );
        assert!(
            ["pki/private/", "backups/"]
                .iter()
                .all(|folder| paths.iter().any(|path| path.contains(folder)))
        );
        let report =
            |id: &str| format!("example-state/demo/status/arn:aws:ec2:us-west-2:123456789012:instance/{id}.json");
        let request = |group: &str, id: &str| report(id).replace("/status/", &format!("/join/requests/{group}/"));
        let mut targets = paths.clone();
        targets.extend([
            request("nodes", member),
            request("control-plane", worker),
            request("nodes", worker),
        ]);
        targets.retain(|path| caller.put_object(path, b"", Condition::Always, None).is_ok());
        assert_eq!(targets, [report(worker), request("nodes", worker)]);
        for (name, status) in [("api", 403), ("etcd-a", 403), ("other.nodes", 400)] {
            let (name, kind) = (example::record(name), "A".into());
            let absent = RecordSet {
                name,
                kind,
                ttl: 1,
                values: vec!["192.0.2.1".into()],
                multivalue: None,
                routing: None,
            };
            assert_eq!(
                caller
                    .change(&zone, &[RecordChange::Delete(absent)])
                    .unwrap_err()
                    .status,
                status
            );
        }
        let others = [
            caller.attach(&volume, worker, "/dev/sdf"),
            caller.set_address_check(member, false),
            caller.set_address_check(worker, true),
        ];
        assert_eq!(others.map(|refused| refused.unwrap_err().status), [403; 3]);
    });
}

async fn a_role_that_cannot_turn_off_the_source_check_still_joins(world: World) {
    let withheld = ["ec2:DescribeInstanceAttribute", "ec2:ModifyInstanceAttribute"];
    world.cloud(|cloud| cloud.iam.withheld = withheld.map(|action| ("control-plane".into(), action.into())).into());
    let mut node = world.member('a');
    node.until(secs(120), "readiness", |status| status.ready).await;
    sleep(secs(5)).await;
    world.cloud(|cloud| cloud.faults.calls.clear());
    node.restart_agent();
    node.names(Code::PermissionDenied, &[withheld[0]]).await;
    assert!(node.status().ready && world.cloud(|cloud| cloud.faults.changes().is_empty()));
}

/// A life in which every action is needed: a bad attach, a zone that is not yet delegated, and a worker that goes.
async fn some_finding_names(world: &World, group: &str, action: &str) {
    world.manage(&everything()).await;
    let servers = world.cloud(|cloud| {
        let main = cloud.volume_of("main", 'a');
        cloud.ec2.volume(&main).kms_key = Some(KEY.into());
        cloud
            .ec2
            .quirks
            .extend((action == "ec2:DetachVolume").then_some(Quirk::NeverPlugged));
        cloud.iam.withheld.insert((group.into(), action.into()));
        cloud.route53.first_zone().delegated_to.clone()
    });
    let mut nodes = vec![world.member('a'), world.worker()];
    for second in 0..900 {
        let status = nodes[usize::from(group == "nodes")].status();
        if status
            .findings
            .iter()
            .any(|finding| format!("{finding:?}").contains(action))
        {
            return;
        }
        match second {
            120 if group != "nodes" => nodes.remove(1).terminate(),
            240 => world.cloud(|cloud| cloud.route53.first_zone().delegated_to.clear()),
            600 => world.cloud(|cloud| cloud.route53.first_zone().delegated_to.clone_from(&servers)),
            _ => {}
        }
        sleep(secs(1)).await;
    }
    panic!("{group} does without {action}: {:#?}", nodes[0].status().findings);
}

#[test]
fn every_action_in_a_policy_is_needed_and_named() {
    for group in ["control-plane", "nodes"] {
        let actions: BTreeSet<String> = agent_sim::simulate(1, async |world| {
            world.empty_store(&everything());
            world.cloud(|cloud| cloud.iam.actions(group))
        });
        assert!(actions.len() > 10, "{actions:?}");
        // A worker asks only at a power-off, where a refusal makes it stay. Another scenario shows that it needs this.
        let is_for_power_off = |action: &String| group == "nodes" && action == "ec2:DescribeInstances";
        for action in actions.into_iter().filter(|action| !is_for_power_off(action)) {
            agent_sim::simulate(1, async |world| some_finding_names(&world, group, &action).await);
        }
    }
}
