//! A control-plane node with kOps' own user data, config and manifests.

use super::cloud_node::{adopt, allow_logs};
use super::member::ready_node;
use super::{Suite, ensure_eq};
use crate::harness::addresses::KOPS_CLUSTER;
use crate::harness::place::KUBECONFIG;
use crate::harness::process::{Run, eventually};
use crate::harness::setup::containers::PAUSE_IMAGE;
use crate::lab::Lab;
use crate::lab::guest::{Guest, Launch, PATIENCE};
use crate::lab::kops::{Group, MASTERS, MASTERS_WITH_CHANNELS_POD, STORE, Sample};
use agent_model::marks;
use agent_model::pki::{Authority, Subject, Usage};
use agent_sim::{cloud::REGION, kops::keyset};
use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use serde_json::json;
use std::time::SystemTime;

pub const SUITE: Suite<Vec<Guest>> = Suite {
    name: "kops-control-plane",
    by_default: false,
    boot: |lab| boot(lab, MASTERS),
    scenarios: &[("kops-serves-the-api", serves), ("kops-control-plane-reboot", reboot)],
};

pub const WITH_CHANNELS_POD: Suite<Vec<Guest>> = Suite {
    name: "kops-channels-pod",
    by_default: false,
    boot: |lab| boot(lab, MASTERS_WITH_CHANNELS_POD),
    scenarios: &[("kops-runs-the-channels-pod", runs_the_channels_pod)],
};

const PODS: &str =
    "etcd-manager-events etcd-manager-main kube-apiserver kube-controller-manager kube-proxy kube-scheduler";

/// RSA in PKCS #1, as kOps makes them.
fn authority(lab: &Lab, name: &str) -> Result<Authority> {
    let key = lab.place.tool("openssl genrsa -traditional 2048").text()? + "\n";
    let certificate = lab.place.tool(&format!(
        "openssl req -x509 -days 3650 -subj /CN={name} -key /run/ca.key"
    ));
    std::fs::write(lab.place.path("ca.key"), &key)?;
    Authority::parse((key + &{ certificate }.text()?).as_bytes()).map_err(anyhow::Error::msg)
}

fn give_volumes(lab: &Lab) {
    let mut cloud = lab.cloud.lock();
    for name in ["main", "events"] {
        ['a', 'b', 'c']
            .into_iter()
            .for_each(|member| cloud.destroy_volume(name, member));
        let tags = [
            (marks::cluster_tag(KOPS_CLUSTER), "owned".into()),
            (format!("k8s.io/etcd/{name}"), "a/a".into()),
            ("k8s.io/role/control-plane".into(), "1".into()),
        ];
        cloud.ec2.create(&format!("{REGION}a"), tags.into());
    }
}

fn write_kubeconfig(lab: &Lab, guest: &Guest, ca: &Authority) -> Result<()> {
    let admin = Subject::new("admin", Some("system:masters"), Usage::Client);
    let admin = ca.issue(&admin, None, SystemTime::now()).map_err(anyhow::Error::msg)?;
    let [ca, certificate, key] =
        [&ca.certificates, &admin.certificate, admin.key.expose()].map(|pem| BASE64_STANDARD.encode(pem));
    let (server, name) = (format!("https://{}", guest.address), format!("api.{KOPS_CLUSTER}"));
    let config = json!({
        "clusters": [{ "name": "kops", "cluster": { "server": server, "tls-server-name": name, "certificate-authority-data": ca } }],
        "users": [{ "name": "admin", "user": { "client-certificate-data": certificate, "client-key-data": key } }],
        "contexts": [{ "name": "kops", "context": { "cluster": "kops", "user": "admin" } }],
        "current-context": "kops",
    });
    Ok(std::fs::write(lab.place.path(KUBECONFIG), config.to_string())?)
}

pub fn boot(lab: &Lab, group: Group) -> Result<Vec<Guest>> {
    let (mut sample, mut cluster_ca) = (Sample::read(group)?, None);
    for (name, id) in sample.config["KeypairIDs"].as_object().cloned().context("no keysets")? {
        let ca = authority(lab, &name)?;
        let keyset = keyset(id.as_str().unwrap_or_default(), &ca.certificates, ca.key.expose());
        lab.cloud
            .lock()
            .put(&format!("{STORE}/pki/private/{name}/keyset.yaml"), keyset.into());
        if name == "service-account" {
            let public = lab.place.tool("openssl rsa -pubout -in /run/ca.key").text()?;
            sample.config["APIServerConfig"]["ServiceAccountPublicKeys"] =
                public.replace("PUBLIC", "RSA PUBLIC").into();
        } else {
            sample.config["CAs"][&name] = ca.certificates.clone().into();
        }
        cluster_ca = cluster_ca.or((name == "kubernetes-ca").then_some(ca));
    }
    give_volumes(lab);
    let guest = sample.launch(lab, Launch::default().slowed(lab, 2.0)?)?;
    write_kubeconfig(lab, &guest, &cluster_ca.context("no cluster CA")?)?;
    Ok(vec![guest])
}

fn is_whole(lab: &Lab, guest: &Guest, pods: &str) -> Result<()> {
    adopt(lab, guest, &guest.id)?;
    guest.converges()?;
    ready_node(lab, guest)?;
    eventually(PATIENCE, "the static pods", || {
        let path = r#"{.items[*].status.conditions[?(@.type=="Ready")].status}"#;
        let names: String = pods.split(' ').map(|name| format!(" {name}-{}", guest.id)).collect();
        ensure_eq!(
            lab.kubectl(&format!("-n kube-system get pods{names} -o jsonpath={path}"))
                .text()?,
            vec!["True"; pods.split(' ').count()].join(" ")
        );
        Ok(())
    })?;
    guest
        .sh("not test -e /var/log/nodeup-ran; not test -e /var/log/etcd-manager-would-have-claimed")
        .map(drop)
}

/// It takes the controller manager, the scheduler, the service-account key and kubelet, each by its own certificate.
fn runs_a_job(lab: &Lab, name: &str) -> Result<()> {
    let container = json!({ "name": "it", "image": PAUSE_IMAGE, "command": ["cat", "/var/run/secrets/kubernetes.io/serviceaccount/token"] });
    let pod = json!({ "restartPolicy": "Never", "tolerations": [{ "operator": "Exists" }], "containers": [container] });
    let job = json!({ "apiVersion": "batch/v1", "kind": "Job", "metadata": { "name": name }, "spec": { "template": { "spec": pod } } });
    allow_logs(lab, "kubelet-api")?;
    eventually(PATIENCE, "the Job", || {
        lab.kubectl("apply -f -").text_from(&job.to_string())
    })?;
    eventually(PATIENCE, "a token that the API accepts, from the Job's log", || {
        let token = lab.kubectl(&format!("logs job/{name}")).text()?;
        ensure_eq!(user_of(lab, &token)?, "system:serviceaccount:default:default");
        Ok(())
    })
}

/// Whom the API server takes the bearer of this token for.
pub fn user_of(lab: &Lab, token: &str) -> Result<String> {
    let review = json!({ "apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": { "token": token } });
    lab.kubectl("create --validate=false -o jsonpath={.status.user.username} -f -")
        .text_from(&review.to_string())
}

/// The labels are there, and `channels` has run in this boot.
fn does_protokubes_job(lab: &Lab, guest: &Guest) -> Result<()> {
    let node = ready_node(lab, guest)?;
    for label in [
        "node-role.kubernetes.io/control-plane",
        "kops.k8s.io/kops-controller-pki",
        "node.kubernetes.io/exclude-from-external-load-balancers",
    ] {
        ensure_eq!(node["metadata"]["labels"][label], "");
    }
    let call = format!("{REGION} apply channel s3://{STORE}/addons/bootstrap-channel.yaml --v=4 --yes");
    let script = format!("grep -x \"$(cat /proc/sys/kernel/random/boot_id) {call}\" /var/log/channels-ran");
    eventually(PATIENCE, "a run of channels", || guest.sh(&script))?;
    guest.sh("not test -e /opt/kops/bin/protokube").map(drop)
}

fn runs_the_channels_pod(lab: &Lab, guests: &mut Vec<Guest>) -> Result<()> {
    is_whole(lab, &guests[0], &format!("{PODS} kops-channels"))?;
    guests[0].sh("not test -e /opt/kops/bin/channels").map(drop)
}

fn serves(lab: &Lab, guests: &mut Vec<Guest>) -> Result<()> {
    is_whole(lab, &guests[0], PODS)?;
    does_protokubes_job(lab, &guests[0])?;
    runs_a_job(lab, "first")?;
    let cloud = lab.cloud.lock();
    ensure!(
        cloud.faults.count("ec2:AttachVolume") >= 2,
        "the agent attached no volume"
    );
    ensure_eq!(
        ["ec2:CreateTags", "ec2:DetachVolume", "route53:"].map(|action| cloud.faults.count(action)),
        [0; 3]
    );
    Ok(())
}

fn reboot(lab: &Lab, guests: &mut Vec<Guest>) -> Result<()> {
    is_whole(lab, &guests[0], PODS)?;
    lab.kubectl("create configmap marker --from-literal it=precious")
        .text()?;
    guests[0].reboot()?;
    is_whole(lab, &guests[0], PODS)?;
    does_protokubes_job(lab, &guests[0])?;
    ensure_eq!(
        lab.kubectl("get configmap marker -o jsonpath={.data.it}").text()?,
        "precious"
    );
    runs_a_job(lab, "second")
}
