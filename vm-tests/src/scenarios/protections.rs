//! What a protected cluster refuses, by the word of Kubernetes' own programs.

use super::ensure_eq;
use crate::harness::addresses::GATEWAY;
use crate::harness::process::{Run, command, eventually};
use crate::harness::setup::containers::PAUSE_IMAGE;
use crate::lab::Lab;
use crate::lab::etcd::Etcd;
use crate::lab::guest::{Guest, PATIENCE};
use agent_ports::paths;
use agent_sim::cloud::{ACCOUNT, REGION};
use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use serde_json::json;
use std::time::Duration;

fn is_refused(outcome: Result<String>, words: &str) -> Result<()> {
    let refusal = outcome.err().with_context(|| format!("nothing said {words:?}"))?;
    ensure!(refusal.to_string().contains(words), "{refusal}");
    Ok(())
}

/// No Node takes it, so it costs nothing. `options` are kubectl's.
pub fn create_privileged_pod(lab: &Lab, namespace: &str, options: &str) -> Result<String> {
    let container = json!({ "name": "shell", "image": PAUSE_IMAGE, "securityContext": { "privileged": true } });
    let spec = json!({ "containers": [container], "nodeSelector": { "no": "such" } });
    let pod = json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "privileged" }, "spec": spec });
    lab.kubectl(&format!("{options} -n {namespace} create --validate=false -f -"))
        .text_from(&pod.to_string())
}

/// The value of a Secret in `default`.
pub fn secret(lab: &Lab, name: &str) -> Result<String> {
    let encoded = lab
        .kubectl(&format!("get secret/{name} -o jsonpath={{.data.key}}"))
        .text()?;
    Ok(String::from_utf8(BASE64_STANDARD.decode(encoded)?)?)
}

/// Whether etcd has this text in its present value of a Secret in `default`.
pub fn holds_secret(etcd: &Etcd, member: &Guest, name: &str, text: &str) -> Result<bool> {
    let key = BASE64_STANDARD.encode(format!("/registry/secrets/default/{name}"));
    let found = etcd.call(member.address, "kv/range", json!({ "key": key }))?;
    let value = BASE64_STANDARD.decode(found["kvs"][0]["value"].as_str().context("no such Secret")?)?;
    Ok(String::from_utf8_lossy(&value).contains(text))
}

pub fn api_refuses(lab: &Lab, control_plane: &Guest) -> Result<()> {
    eventually(PATIENCE, "Pod Security", || {
        is_refused(
            create_privileged_pod(lab, "default", ""),
            "violates PodSecurity \"baseline",
        )
    })?;
    create_privileged_pod(lab, "kube-system", "--dry-run=server")?;

    let policy = json!({ "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": { "name": "a" } });
    let created = lab
        .kubectl("create --validate=false -f -")
        .text_from(&policy.to_string());
    is_refused(created, "enforces no NetworkPolicy")?;

    let anonymously = |path: &str| {
        let curl = format!(
            "curl -s -o /dev/null -w '%{{http_code}}' --cacert {}",
            paths::CLUSTER_CA
        );
        control_plane.sh(&format!("{curl} https://127.0.0.1:6443{path}"))
    };
    ensure_eq!([anonymously("/livez")?, anonymously("/version")?], ["200", "401"]);

    lab.kubectl("create secret generic audited --from-literal=key=not-for-the-log")
        .text()?;
    let encoded = BASE64_STANDARD.encode("not-for-the-log");
    let log = "/var/log/kubernetes/audit/audit.log";
    eventually(60, "the audit log's entry", || {
        control_plane.sh(&format!("grep -q '\"name\":\"audited\"' {log}"))
    })?;
    control_plane
        .sh(&format!("not grep -e not-for-the-log -e {encoded} {log}"))
        .map(drop)
}

/// Root on the worker uses its IAM role, all that the role can read, and kubelet's key.
pub fn worker_is_only_itself(lab: &Lab, control_plane: &Guest, worker: &Guest) -> Result<()> {
    // The API server verifies the kubelet that it calls.
    for guest in [control_plane, worker] {
        let health = format!("get --raw /api/v1/nodes/{}/proxy/healthz", guest.id);
        eventually(PATIENCE, "kubelet's answer", || lab.kubectl(&health).text())?;
    }
    control_plane.sh("pgrep -f -- --kubelet-certificate-authority=/etc/kubernetes/pki/ca.crt")?;
    through_the_store(lab, control_plane, worker)?;
    through_the_api(lab, control_plane, worker)
}

fn through_the_store(lab: &Lab, control_plane: &Guest, worker: &Guest) -> Result<()> {
    let s3 = |key: &str, options: &str| {
        let signed = format!(
            "--aws-sigv4 aws:amz:eu-west-1:s3 --user {}:lab-secret-access-key",
            worker.id
        );
        let url = format!("http://{GATEWAY}:4566/example-state/demo/{}", key.replace(':', "%3A"));
        worker.sh(&format!("curl -sS --fail-with-body {signed} {options} {url}"))
    };
    let of = |guest: &Guest| format!("arn:aws:ec2:{REGION}:{ACCOUNT}:instance/{}.json", guest.id);
    ensure!(s3("join/token", "")?.starts_with("none"), "there is a token");
    is_refused(s3("pki/private/encryption.json", ""), "AccessDenied")?;
    is_refused(
        s3(&format!("join/requests/nodes/{}", of(control_plane)), "-X PUT -d {}"),
        "AccessDenied",
    )?;
    is_refused(
        s3(&format!("join/answers/{}", of(worker)), "-X PUT -d {}"),
        "AccessDenied",
    )?;

    let key = command("openssl", "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256").text()?;
    let public_key = command("openssl", "pkey -pubout").text_from(&key)?;
    for (name, address, answer) in [
        (&control_plane.id, worker.address, "is not the name of"),
        (&worker.id, control_plane.address, "is not a primary address of"),
        (&worker.id, worker.address, "BEGIN CERTIFICATE"),
    ] {
        let request = json!({ "node": name, "addresses": [address], "public_key": public_key });
        s3(
            &format!("join/requests/nodes/{}", of(worker)),
            &format!("-X PUT -d '{request}'"),
        )?;
        eventually(120, answer, || {
            let said = s3(&format!("join/answers/{}", of(worker)), "")?;
            ensure!(said.contains(answer), "{said}");
            Ok(())
        })?;
    }
    ensure!(
        lab.cloud
            .lock()
            .stored(&format!("join/answers/{}", of(control_plane)))
            .is_none()
    );
    Ok(())
}

fn through_the_api(lab: &Lab, control_plane: &Guest, worker: &Guest) -> Result<()> {
    let pair = worker.sh(&format!("cat {0}.crt {0}.key", paths::KUBELET_OWN_PAIR))?;
    std::fs::write(lab.place.path("worker.pem"), pair)?;
    lab.kubectl("config set-credentials worker --client-certificate worker.pem --client-key worker.pem")
        .text()?;
    let as_worker = "--user=worker";
    let whoami = lab.kubectl(&format!("{as_worker} auth whoami")).text()?;
    ensure!(whoami.contains(&format!("system:node:{}", worker.id)), "{whoami}");
    is_refused(create_privileged_pod(lab, "default", as_worker), "forbidden")?;

    let other_address = format!("-addext subjectAltName=IP:{}", control_plane.address);
    let requests = [
        (
            "another-node",
            &control_plane.id,
            "kube-apiserver-client-kubelet",
            "client auth",
            "",
        ),
        (
            "renewal",
            &worker.id,
            "kube-apiserver-client-kubelet",
            "client auth",
            "",
        ),
        (
            "another-address",
            &worker.id,
            "kubelet-serving",
            "server auth",
            &other_address,
        ),
    ];
    for (name, node, signer, usage, options) in requests {
        let words = format!("req -new -key worker.pem -subj /O=system:nodes/CN=system:node:{node} {options}");
        let request = command("openssl", &words).current_dir(&lab.place.directory).text()?;
        let spec = json!({
            "request": BASE64_STANDARD.encode(request),
            "signerName": format!("kubernetes.io/{signer}"),
            "usages": ["digital signature", usage],
        });
        let object = json!({
            "apiVersion": "certificates.k8s.io/v1", "kind": "CertificateSigningRequest", "metadata": { "name": name }, "spec": spec,
        });
        // Newer API servers refuse some of these at once.
        if let Err(refusal) = lab
            .kubectl(&format!("{as_worker} create --validate=false -f -"))
            .text_from(&object.to_string())
        {
            ensure!(
                refusal.to_string().contains("forbidden") && name != "renewal",
                "{refusal}"
            );
        }
    }
    // With kubeadm's bindings, the renewal is approved within seconds.
    std::thread::sleep(Duration::from_secs(30));
    let mut ours = lab.kubectl("get csr another-node renewal another-address --ignore-not-found --no-headers");
    let listed = ours.text()?;
    ensure!(
        listed.contains("renewal") && listed.lines().all(|line| line.ends_with("Pending")),
        "{listed}"
    );
    let bindings = lab.kubectl("get clusterrolebindings -o name").text()?;
    ensure!(!bindings.contains("autoapprove"), "{bindings}");
    Ok(())
}
