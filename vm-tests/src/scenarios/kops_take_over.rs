//! A control plane of kOps' gives way to one of the agent's own, by the steps of docs/leaving-kops.md.

use super::cloud_node::adopt;
use super::cluster::SLOW_MACHINES;
use super::kops_control_plane::{self, user_of};
use super::{Suite, ensure_eq};
use crate::harness::addresses::KOPS_CLUSTER;
use crate::harness::process::{Run, eventually};
use crate::harness::setup::containers::PAUSE_IMAGE;
use crate::lab::Lab;
use crate::lab::guest::{Guest, Launch, PATIENCE};
use crate::lab::kops::{self, MASTERS};
use agent_model::marks;
use agent_sim::cloud::REGION;
use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use serde_json::json;
use std::fs;

pub const SUITE: Suite<Vec<Guest>> = Suite {
    name: "kops-take-over",
    by_default: false,
    boot: |lab| kops_control_plane::boot(lab, MASTERS),
    scenarios: &[("kops-cluster-is-taken-over", take_over)],
};

/// As kOps' manifest names it.
const MEMBER: &str = "us-test-1a";

/// The token that kubelet has put in a running pod.
fn token_of_a_pod(lab: &Lab, guest: &Guest) -> Result<String> {
    let container = json!({ "name": "sleeper", "image": PAUSE_IMAGE });
    let pod = json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "from-before" },
        "spec": { "tolerations": [{ "operator": "Exists" }], "containers": [container] },
    });
    eventually(PATIENCE, "the pod", || {
        lab.kubectl("apply -f -").text_from(&pod.to_string())
    })?;
    let uid = lab.kubectl("get pod from-before -o jsonpath={.metadata.uid}").text()?;
    eventually(PATIENCE, "its token", || {
        guest.sh(&format!(
            "cat /var/lib/kubelet/pods/{uid}/volumes/*/kube-api-access-*/token"
        ))
    })
}

/// With the API server stopped, and by the certificate that it had for etcd.
fn snapshot(guest: &Guest) -> Result<Vec<u8>> {
    let keys = "/srv/kubernetes/kube-apiserver";
    guest.sh("systemctl stop bootstrap-agent; mv /etc/kubernetes/manifests/kube-apiserver.manifest /root")?;
    eventually(PATIENCE, "the API server's end", || {
        guest.sh("not pgrep -x kube-apiserver")
    })?;
    // The guest has no etcdctl. This is the call that it makes.
    let replies = guest.sh(&format!(
        "curl -fsS --cacert {keys}/etcd-ca.crt --cert {keys}/etcd-client.crt --key {keys}/etcd-client.key \
         -d '{{}}' https://127.0.0.1:4001/v3/maintenance/snapshot"
    ))?;
    let mut snapshot = Vec::new();
    for line in replies.lines() {
        let reply: serde_json::Value = serde_json::from_str(line)?;
        snapshot.extend(BASE64_STANDARD.decode(reply["result"]["blob"].as_str().context("no blob")?)?);
    }
    Ok(snapshot)
}

/// What `agent import kops` prints, with what the lab's slow machines and its own DNS need.
fn imported_config(lab: &Lab) -> Result<String> {
    let mut import = std::process::Command::new(lab.place.cache.agent());
    let imported = import.args(["import", "kops", "-"]).text_from(&MASTERS.manifests()?)?;
    let mut config: serde_json::Value = json!(imported.parse::<toml::Table>()?);
    let slow = SLOW_MACHINES.replace("groups.control-plane", &format!("groups.{}", MASTERS.name));
    agent_model::json::merge(&mut config, json!(slow.parse::<toml::Table>()?));
    config.as_object_mut().context("no table")?.remove("dns");
    config["etcd"].as_object_mut().context("no etcd")?.remove("events");
    config["cluster"]["kubernetes_version"] = crate::harness::setup::KUBERNETES.into();
    config["control_plane"]["port"] = 443.into();
    config["addons"] = json!({ "coredns": false, "kube_proxy": false });
    Ok(toml::to_string(&config)?)
}

/// As `aws s3 sync` would.
fn download_keys(lab: &Lab) -> Result<()> {
    for (path, bytes) in &lab.cloud.lock().objects {
        if let Some(key) = path.strip_prefix(&format!("{}/pki/", kops::STORE)) {
            let file = lab.place.path("kops-pki").join(key);
            fs::create_dir_all(file.with_file_name(""))?;
            fs::write(file, bytes)?;
        }
    }
    Ok(())
}

fn replace_volumes(lab: &Lab) {
    let mut cloud = lab.cloud.lock();
    for volume in cloud.ec2.all() {
        let tags = &mut cloud.ec2.volume(&volume.id).tags;
        tags.retain(|key, _| !key.starts_with(marks::ETCD_TAG_PREFIX));
    }
    let tags = [
        (marks::cluster_tag(KOPS_CLUSTER), "owned".into()),
        ("k8s.io/etcd/main".into(), format!("{MEMBER}/{MEMBER}")),
    ];
    cloud.ec2.create(&format!("{REGION}a"), tags.into());
}

fn take_over(lab: &Lab, guests: &mut Vec<Guest>) -> Result<()> {
    adopt(lab, &guests[0], &guests[0].id)?;
    let token = token_of_a_pod(lab, &guests[0])?;
    ensure_eq!(user_of(lab, &token)?, "system:serviceaccount:default:default");
    let snapshot = snapshot(&guests[0])?;
    guests.remove(0).terminate(lab)?;

    let config = imported_config(lab)?;
    download_keys(lab)?;
    replace_volumes(lab);
    lab.cloud.lock().empty_store(&config);
    lab.cloud.lock().store("backups/main/old.db", snapshot);
    let keys = lab.place.path("kops-pki");
    lab.agent(&format!("cluster init - --import-pki {}", keys.display()))
        .text_from(&config)?;
    lab.agent("cluster restore --snapshot backups/main/old.db --yes")
        .text()?;

    let launch = Launch::from_image(MASTERS.name, 'a').without_cloud_init();
    guests.push(Guest::launch(lab, launch.slowed(lab, 2.0)?)?);
    let new = &guests[0];
    lab.dns
        .set_in_parent(&[format!("api.internal.{KOPS_CLUSTER}")], &new.address.to_string())?;
    // The admin's certificate and the CA in this kubeconfig are those of kOps' time.
    lab.kubectl(&format!("config set-cluster kops --server https://{}", new.address))
        .text()?;
    adopt(lab, new, &new.id)?;
    new.until("readiness", |status| status.ready)?;

    lab.kubectl(&format!("config set-credentials pod --token {token}"))
        .text()?;
    let whoami = lab.kubectl("--user=pod auth whoami").text()?;
    ensure!(
        whoami.contains("system:serviceaccount:default:default") && whoami.contains("from-before"),
        "{whoami}"
    );
    Ok(())
}
