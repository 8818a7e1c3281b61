//! Following the Nodes of a real API server.

use crate::protections::{admin, set_up, status};
use crate::server::{self, Server};
use crate::trial;
use agent_clients::kube::{self, NodeList};
use agent_model::pki::EncryptionKeys;
use agent_ports::{ApiAccess, Ports, Request};
use serde_json::json;
use std::time::Duration;

const NODES: &str = "/api/v1/nodes";

async fn listings(ports: &Ports, admin: &ApiAccess) -> Vec<String> {
    let metrics = ports.network.api(admin, "/metrics", Request::Get).await.unwrap();
    let labels = ["apiserver_request_total{", r#"resource="nodes""#, r#"verb="LIST""#];
    let text = String::from_utf8(metrics.body).unwrap();
    let lines = text
        .lines()
        .filter(|line| labels.iter().all(|label| line.contains(label)));
    lines.map(String::from).collect()
}

#[tokio::test]
async fn changes_are_read_in_portions_and_a_restarted_server_is_listed_again() {
    let kubeadms = trial::kubernetes("kubeadm", &["version", "--output=short"]);
    let Some((mut kubeadms, etcd_program)) = kubeadms.zip(trial::variable("REAL_ETCD")) else {
        return;
    };
    crate::isolation::enter_own_network().unwrap();
    let (kubeadm, version) = kubeadms.pop().unwrap();
    let (ports, directory) = (&server::ports(), tempfile::tempdir().unwrap());
    let root = directory.path();
    let _etcd = server::etcd(&etcd_program, root, &[]).await;
    let flags = set_up(&kubeadm, version, root, &EncryptionKeys::new([7; 32]));
    let admin = &admin(root);
    let start = async || {
        let mut api = Server::start(kubeadm.with_file_name("kube-apiserver"), root, &flags);
        api.until(async || status(ports, admin, "/readyz", Request::Get).await == 200)
            .await;
        api
    };
    let create = async |name: &str| {
        let node = json!({ "metadata": { "name": name, "annotations": { "padding": "x".repeat(100_000) } } });
        kube::put(ports, admin, NODES, &node).await.unwrap();
    };
    let list = NodeList::default();
    let comes_to_have = async |count: usize| {
        for _ in 0..120 {
            let nodes = list.get(ports, admin, "us-west-2").await.unwrap();
            if nodes.len() == count {
                return nodes;
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        panic!("it never had {count} Nodes");
    };

    let api = start().await;
    create("first").await;
    let first = comes_to_have(1).await.remove(0);
    let listed = listings(ports, admin).await;
    kube::delete(ports, admin, &format!("{NODES}/first"), &first.uid)
        .await
        .unwrap();
    for number in 0..30 {
        create(&format!("node-{number}")).await;
    }
    assert!(!comes_to_have(30).await.contains(&first));
    assert!(!listed.is_empty() && listings(ports, admin).await == listed);

    create("unseen").await;
    drop(api);
    let _api = start().await;
    comes_to_have(31).await;
}
