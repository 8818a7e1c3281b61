//! Changing etcd's members from a laptop, logging in, and what each kind of person and node may do with the store.

use crate::prelude::*;
use agent_core::admin::publish;
use agent_core::operations::login;
use agent_core::operations::members::{self, Change};
use agent_core::report::fleet;
use agent_ports::Condition;
use agent_sim::example::CONFIG;
use agent_sim::machine::API_SERVER;

scenarios!(
    members_change_while_the_api_is_down,
    a_lost_disk_is_replaced_by_one_command,
    only_an_operator_reads_keys_or_gives_orders,
    a_login_is_in_the_callers_own_name_and_group,
);

async fn states(laptop: &Laptop) -> Vec<String> {
    let rows = members::list(laptop.operator()).await.unwrap().into_iter();
    rows.filter(|row| row.etcd_cluster == "main")
        .map(|row| format!("{} {}", row.member, row.state))
        .collect()
}

async fn members_change_while_the_api_is_down(world: World) {
    let cluster = ScaledCluster::start(&world, CONFIG, &[]).await;
    cluster.must_serve.set(false);
    let ids = cluster.ids("control-plane");
    for id in &ids {
        cluster.with(id, |node| {
            node.machine(|machine| {
                machine.broken_pods.insert(API_SERVER.into(), "no".into());
                machine.pods.remove(API_SERVER);
            })
        });
    }
    // The first to be asked does not answer.
    cluster.with(&ids[0], Instance::kill_agent);
    let laptop = world.laptop();
    assert_eq!(states(&laptop).await, ["a healthy", "b healthy", "c healthy"]);
    assert_eq!(
        members::back_up(laptop.operator(), Laptop::SCRATCH)
            .await
            .unwrap()
            .len(),
        2
    );
    members::change(laptop.operator(), &name('c'), Change::Remove)
        .await
        .unwrap();
    world.cloud(|cloud| cloud.create_volume("main", 'd', 'a'));
    members::change(laptop.operator(), &name('d'), Change::Add)
        .await
        .unwrap();
    assert_eq!(states(&laptop).await, ["a healthy", "b healthy", "d joining"]);
    assert!(world.cloud(|cloud| cloud.objects.keys().all(|key| !key.contains("/tasks/"))));
}

async fn a_lost_disk_is_replaced_by_one_command(world: World) {
    let cluster = ScaledCluster::start(&world, CONFIG, &[]).await;
    let laptop = world.laptop();
    let member = name('c');
    let replace = async || members::change(laptop.operator(), &member, Change::ReplaceOnNewVolumes).await;
    assert_says(&replace().await.unwrap_err().to_string(), &["c is healthy"]);
    cluster.with(&cluster.ids("control-plane")[2], Instance::power_off);
    replace().await.unwrap();
    sleep(secs(30)).await;
    cluster.converges().await;
    assert_eq!(states(&laptop).await, ["a healthy", "b healthy", "c healthy"]);
}

async fn only_an_operator_reads_keys_or_gives_orders(world: World) {
    let cluster = ScaledCluster::start(&world, CONFIG, &[("nodes", 1)]).await;
    let may = |caller: &str, key: &str, writes: bool| {
        let path = format!("example-state/demo/{key}");
        world.cloud(|cloud| {
            let mut caller = cloud.caller(caller);
            let outcome = if writes {
                caller.put_object(&path, b"{}", Condition::Absent, None)
            } else {
                caller.get_object(&path).map(drop)
            };
            outcome.err().is_none_or(|error| error.status != 403)
        })
    };
    let worker = &cluster.ids("nodes")[0];
    for caller in ["person-operator", "person-ci", "person-reader", "person-login", worker] {
        let is_operator = caller == "person-operator";
        assert_eq!(may(caller, "pki/private/ca.pem", false), is_operator, "{caller}");
        for key in [
            "cluster.toml",
            "rollout/order.json",
            "rollout/gates/other.json",
            "tasks/for/i-1/a",
        ] {
            assert_eq!(may(caller, key, true), is_operator, "{caller} and {key}");
        }
    }
    assert!(!may(&cluster.ids("control-plane")[0], "rollout/order.json", true));
    world.cloud(|cloud| cloud.unstore("rollout/gates/other.json"));

    let reader = world.laptop_of("reader");
    assert!(
        fleet::survey(&reader.ports, &reader.store, None)
            .await
            .unwrap()
            .is_healthy()
    );
    let (ci, newer) = (world.laptop_of("ci"), CONFIG.replace("58", "99"));
    let change = publish::examine(
        &ci.ports,
        &ci.store,
        &parsed(&newer),
        newer.as_bytes(),
        &Default::default(),
    )
    .await;
    assert!(change.unwrap().is_needed && ci.publish(&newer).await.is_err());
}

async fn a_login_is_in_the_callers_own_name_and_group(world: World) {
    ScaledCluster::start(&world, CONFIG, &[]).await;
    let developer = world.laptop_of("login");
    let kubeconfig = login::login(developer.operator(), "developers", secs(400 * 86_400), None)
        .await
        .unwrap();
    let issued = agent_model::pki::kubeconfig::embedded(kubeconfig.expose().as_bytes()).unwrap();
    let certificate = agent_model::pki::Certificate::parse(&issued.certificate).unwrap();
    assert_eq!(certificate.common_name, "aws:AROAEXAMPLE:person-login");
    assert!(certificate.not_after <= world.lock().now() + secs(86_400));

    let as_admin = login::login(developer.operator(), "kubeadm:cluster-admins", secs(60), None).await;
    assert_says(&as_admin.unwrap_err().to_string(), &["S3 refuses"]);
    let as_master = login::login(world.laptop().operator(), "system:masters", secs(60), None).await;
    assert_says(&as_master.unwrap_err().to_string(), &["nobody may log in"]);
}
