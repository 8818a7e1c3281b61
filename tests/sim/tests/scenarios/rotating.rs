//! `agent cluster rotate`. The referee checks throughout that the cluster serves, and that no program refuses another's key.

use crate::prelude::*;
use agent_clients::rollout::progress::KeyKind;
use agent_core::operations::rotate::Consent;
use agent_model::pki::{ServiceAccountKey, oidc};
use agent_sim::example::CONFIG;
use agent_sim::issuer_of;
use agent_sim::operations::put_pod;

scenarios!(
    the_ca_changes_and_a_node_that_was_off_recovers,
    etcds_ca_changes,
    tokens_key_waits_for_the_issuer_and_for_pods,
    secrets_key_changes_and_an_older_backup_is_restored,
    a_node_that_takes_no_orders_stops_it_at_the_start,
);

fn stored(world: &World, key: &str) -> String {
    world.cloud(|cloud| cloud.stored(key)).unwrap()
}

async fn the_ca_changes_and_a_node_that_was_off_recovers(world: World) {
    let cluster = ScaledCluster::start(&world, CONFIG, &[("nodes", 3)]).await;
    let workers = cluster.ids("nodes");
    put_pod(&world, "web", &workers[0]);
    cluster.with(&workers[2], Instance::power_off);
    world.cloud(|cloud| cloud.instances.get_mut(&workers[2]).unwrap().state = "stopped");
    let laptop = world.laptop();
    let newcomers = async {
        for _ in 0..6 {
            sleep(secs(200)).await;
            cluster.launch("nodes", 'a');
        }
    };
    tokio::join!(laptop.rotate(KeyKind::Ca, Consent::default()), newcomers)
        .0
        .unwrap();
    assert_says(&laptop.said(), &["some pods are older than the new CA (shop/web)"]);

    world.cloud(|cloud| cloud.instances.get_mut(&workers[2]).unwrap().state = "running");
    cluster.with(&workers[2], Instance::reboot);
    sleep(secs(90)).await;
    cluster.converges().await;
    let ca = stored(&world, "pki/ca.crt");
    assert!(ca.matches("BEGIN").count() == 1 && issuer_of(&ca).unwrap().starts_with("ca-"));
    let has_only_the_new = |node: &Instance| {
        let [trusted, own] = [paths::CLUSTER_CA, &format!("{}.crt", paths::KUBELET_OWN_PAIR)]
            .map(|path| node.machine(|machine| machine.text(path).unwrap()));
        trusted == ca && issuer_of(&own) == issuer_of(&ca)
    };
    assert_eq!(cluster.count(has_only_the_new), 12);
    assert!(world.cloud(|cloud| cloud.objects.keys().all(|key| !key.contains("/next/"))));
}

async fn etcds_ca_changes(world: World) {
    let cluster = ScaledCluster::start(&world, CONFIG, &[("nodes", 1)]).await;
    let old = issuer_of(&stored(&world, "pki/private/etcd/ca.pem"));
    world
        .laptop()
        .rotate(KeyKind::EtcdCa, Consent::default())
        .await
        .unwrap();
    let has_another = |node: &Instance| {
        let trusted = node.machine(|machine| machine.text("/etc/kubernetes/pki/etcd/ca.crt"));
        trusted.is_some_and(|trusted| trusted.matches("BEGIN").count() == 1 && issuer_of(&trusted) != old)
    };
    assert_eq!(cluster.count(has_another), 3);
    assert_eq!(
        cluster.count(|node| node.machine(|machine| machine.pod_starts.get("etcd-main") == Some(&4))),
        3
    );
}

async fn tokens_key_waits_for_the_issuer_and_for_pods(world: World) {
    const ISSUER: &str = "https://issuer.example.net";
    let config = format!("{CONFIG}\n[control_plane.api_server_flags]\nservice-account-issuer = \"{ISSUER}\"\n");
    ScaledCluster::start(&world, &config, &[]).await;
    let signer = || ServiceAccountKey::parse(stored(&world, "pki/private/service-account.key").as_bytes()).unwrap();
    let serve_the_keys = || {
        let documents = oidc::documents(ISSUER, &signer()).unwrap();
        world
            .lock()
            .web
            .extend(documents.map(|(path, document)| (format!("{ISSUER}/{path}"), document.to_string().into())));
    };
    let (laptop, old) = (world.laptop(), signer());
    let rotate = async || laptop.rotate(KeyKind::ServiceAccount, Consent::default()).await;
    serve_the_keys();
    assert_says(
        &rotate().await.unwrap_err().to_string(),
        &["does not serve the new key yet"],
    );
    assert_eq!(signer().private, old.private);
    serve_the_keys();
    assert_says(&rotate().await.unwrap_err().to_string(), &["Run this again then"]);
    assert!(signer().private != old.private && signer().public.contains(&old.public));
    world.lock().clock_step += secs(24 * 3600);
    sleep(secs(660)).await;
    rotate().await.unwrap();
    assert!(!signer().public.contains(&old.public));
}

async fn secrets_key_changes_and_an_older_backup_is_restored(world: World) {
    let cluster = ScaledCluster::start(&world, CONFIG, &[]).await;
    let keys: serde_json::Value = serde_json::from_str(&stored(&world, "pki/private/encryption.json")).unwrap();
    let old = keys["keys"][0]["name"].as_str().unwrap();
    world
        .lock()
        .cluster
        .secret_keys
        .insert("shop/password".into(), old.into());
    let laptop = world.laptop();
    agent_core::operations::members::back_up(laptop.operator(), Laptop::SCRATCH)
        .await
        .unwrap();
    laptop.rotate(KeyKind::Encryption, Consent::default()).await.unwrap();
    let knowing_the_old = || {
        cluster.count(|node| {
            node.machine(|machine| machine.text(paths::ENCRYPTION_CONFIG))
                .unwrap()
                .contains(old)
        })
    };
    assert_ne!(world.lock().cluster.secret_keys["shop/password"], old);
    assert_eq!(knowing_the_old(), 0);

    cluster.must_serve.set(false);
    laptop.restore().await.unwrap();
    assert_eq!(knowing_the_old(), 3);
}

async fn a_node_that_takes_no_orders_stops_it_at_the_start(world: World) {
    ScaledCluster::start(&world, CONFIG, &[("nodes", 1)]).await;
    world.cloud(|cloud| {
        _ = cloud
            .faults
            .refuse("s3:GetObject", 403, "AccessDenied", "")
            .on("order.json")
            .by("i-0a1b2c3d4e5f60003")
    });
    sleep(secs(90)).await;
    let before = stored(&world, "pki/ca.crt");
    let refusal = world
        .laptop()
        .rotate(KeyKind::Ca, Consent::default())
        .await
        .unwrap_err();
    assert_says(&refusal.to_string(), &["would be cut off"]);
    assert_eq!(stored(&world, "pki/ca.crt"), before);
}
