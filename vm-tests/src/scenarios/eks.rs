//! A worker with nodeadm's user data, at an API server that authenticates as EKS does.

use super::cloud_node::adopt;
use super::member::{ready_node_named, run_pod_on};
use super::{Suite, ensure_eq, heals};
use crate::lab::Lab;
use crate::lab::eks::{ACCESS_ENTRY, authenticate, bearer};
use crate::lab::guest::{Guest, Launch};
use agent_frontends::machine_facts::ECR_PROVIDER;
use agent_model::finding::Code;
use agent_sim::cloud::{REGION, ROLE};
use agent_sim::{eks::NAME, example};
use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use serde_json::Value;
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

pub const SUITE: Suite = Suite {
    name: "eks",
    by_default: true,
    boot,
    scenarios: &[
        ("eks-role-unmapped", role_unmapped),
        ("eks-joins", joins),
        ("eks-token", token),
        ("eks-reboot", reboot),
    ],
};

fn boot(lab: &Lab) -> Result<Guest> {
    launch(lab, "", Vec::new())
}

/// `parts` go before the NodeConfigs in the user data, and `files` into the image.
pub fn launch(lab: &Lab, parts: &str, mut files: Vec<(String, PathBuf)>) -> Result<Guest> {
    authenticate(lab)?;
    lab.cloud.lock().give_eks_role();
    let (api, ca) = (
        example::record("api"),
        BASE64_STANDARD.encode(fs::read(lab.place.path("pki/ca.crt"))?),
    );
    let part =
        "--B\nContent-Type: application/node.eks.aws\n\napiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\nspec:";
    let user_data = format!(
        "MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary=\"B\"\n\n\
         {parts}{part}\n  cluster:\n    name: {NAME}\n    apiServerEndpoint: https://{api}:6443\n    \
         certificateAuthority: {ca}\n    cidr: 100.64.0.0/13\n\n\
         {part}\n  kubelet:\n    flags: [--node-labels=team=lab]\n\n--B--\n"
    );
    files.push((ECR_PROVIDER[0].into(), "/usr/bin/false".into()));
    let image = Some(lab.image_with(&files)?);
    let guest = Guest::launch(
        lab,
        Launch {
            user_data: Some(user_data.into()),
            image,
            unit_enabled: true,
            ..Launch::default()
        },
    )?;
    guest.assume_role(lab, "eks-nodes").map(|()| guest)
}

pub fn node_name(lab: &Lab, guest: &Guest) -> Result<String> {
    Ok(lab
        .cloud
        .lock()
        .instances
        .get(&guest.id)
        .context("no such instance")?
        .private_dns_name())
}

pub fn map_role(lab: &Lab, guest: &Guest) -> Result<()> {
    fs::write(lab.place.path(ACCESS_ENTRY), ROLE)?;
    adopt(lab, guest, &node_name(lab, guest)?)
}

fn role_unmapped(lab: &Lab, guest: &mut Guest) -> Result<()> {
    heals(
        guest,
        Code::EksRoleUnmapped,
        &[ROLE, NAME, "create-access-entry"],
        || map_role(lab, guest),
    )
}

fn joins(lab: &Lab, guest: &mut Guest) -> Result<()> {
    map_role(lab, guest)?;
    guest.converges()?;
    let name = node_name(lab, guest)?;
    let node = ready_node_named(lab, &name)?;
    ensure_eq!(node["metadata"]["labels"]["team"], "lab");
    ensure_eq!(node["spec"]["providerID"], format!("aws:///{REGION}a/{}", guest.id));
    ensure_eq!(node["status"]["capacity"]["pods"], "29");
    guest.sh("not command -v aws; not test -e /var/lib/kubelet/pki/kubelet-client-current.pem")?;
    run_pod_on(lab, guest, &name).map(drop)
}

/// The webhook must be able to say no.
fn token(lab: &Lab, guest: &mut Guest) -> Result<()> {
    guest.await_shell()?;
    let credential = guest.sh(&format!("agent eks token --cluster-name {NAME} --region {REGION}"))?;
    let credential: Value = serde_json::from_str(&credential)?;
    let (token, now) = (
        credential["status"]["token"].as_str().context("no token")?,
        SystemTime::now(),
    );
    ensure_eq!(bearer(&lab.cloud, token, NAME, now)?.id, guest.id);
    let url = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(token.trim_start_matches("k8s-aws-v1."))?)?;
    let altered = format!(
        "k8s-aws-v1.{}",
        BASE64_URL_SAFE_NO_PAD.encode(url.replace("Expires=60", "Expires=61"))
    );
    let later = now + Duration::from_secs(16 * 60);
    for (token, cluster, time, why) in [
        (token, "other", now, "not match"),
        (&altered, NAME, now, "not match"),
        (token, NAME, later, "expired"),
    ] {
        ensure!(
            bearer(&lab.cloud, token, cluster, time).is_err_and(|error| error.to_string().contains(why)),
            "not `{why}`"
        );
    }
    Ok(())
}

fn reboot(lab: &Lab, guest: &mut Guest) -> Result<()> {
    map_role(lab, guest)?;
    guest.converges()?;
    guest.reboot()?;
    guest.converges()?;
    let node = ready_node_named(lab, &node_name(lab, guest)?)?;
    ensure_eq!(
        node["status"]["nodeInfo"]["bootID"],
        guest.sh("cat /proc/sys/kernel/random/boot_id")?
    );
    Ok(())
}
