//! A cluster from an empty bucket: one control-plane node, and one worker.

use super::member::ready_node;
use super::{Suite, ensure_eq, protections};
use crate::cloud::dns::{PARENT, PARENTS_OWN_SERVER};
use crate::harness::addresses::GATEWAY;
use crate::harness::process::progress;
use crate::harness::process::{Run, eventually};
use crate::harness::setup::containers::PAUSE_IMAGE;
use crate::lab::Lab;
use crate::lab::guest;
use crate::lab::guest::{Guest, Launch, PATIENCE};
use agent_core::report::view::Progress;
use agent_model::finding::Code;
use agent_model::status::Status;
use agent_ports::{RecordChange, RecordSet};
use agent_sim::cloud::Cloud;
use agent_sim::example;
use anyhow::{Context, Result, anyhow, ensure};
use serde_json::json;
use std::time::Instant;

pub const SUITE: Suite<Vec<Guest>> = Suite {
    name: "cluster",
    by_default: false,
    boot,
    scenarios: &[
        ("from-an-empty-bucket", |lab, guests| narrate(lab, guests)),
        ("worker-cannot-reach-secrets", stolen_worker),
        ("worker-is-only-itself", |lab, guests| {
            use_cluster(lab, guests)?;
            protections::worker_is_only_itself(lab, &guests[0], &guests[1])
        }),
        ("api-refuses-what-is-unsafe", |lab, guests| {
            use_cluster(lab, guests)?;
            protections::api_refuses(lab, &guests[0])
        }),
        ("public-address-changes", public_address),
        ("terminated-worker-is-cleaned-up", terminated_worker),
        ("api-name-is-not-delegated", not_delegated),
        ("api-name-is-cached-as-missing", cached_as_missing),
        ("api-name-is-another-clusters", another_clusters),
        ("api-name-is-outside-the-zone", outside_the_zone),
    ],
};

/// Emulated CPUs miss the usual deadlines of elections, and have no time for what no scenario uses.
pub const SLOW_MACHINES: &str = r#"
[etcd.main.settings]
heartbeat-interval = 500
election-timeout = 5000

[groups.control-plane.kubelet_flags]
housekeeping-interval = "5m"

[control_plane]
extra_names = ["extra.example.net"]

[control_plane.api_server_flags]
enable-priority-and-fairness = false
etcd-healthcheck-timeout = "20s"
etcd-readycheck-timeout = "20s"
feature-gates = "SizeBasedListCostEstimate=false"

[control_plane.controller_manager_flags]
controllers = "bootstrapsigner,csrapproving,csrsigning,daemonset,deployment,endpointslice,nodeipam,nodelifecycle,podgc,replicaset,root-ca-cert-publisher,serviceaccount,serviceaccount-token,tokencleaner"
leader-elect-lease-duration = "90s"
leader-elect-renew-deadline = "80s"
leader-elect-retry-period = "10s"
tls-cert-file = "/etc/kubernetes/pki/apiserver.crt"
tls-private-key-file = "/etc/kubernetes/pki/apiserver.key"

[control_plane.scheduler_flags]
leader-elect-lease-duration = "90s"
leader-elect-renew-deadline = "80s"
leader-elect-retry-period = "10s"
"#;

/// Older API servers do not know the feature gate.
pub fn slow_machines_before_1_34() -> String {
    let lines = SLOW_MACHINES.lines().filter(|line| !line.starts_with("feature-gates"));
    Vec::from_iter(lines).join("\n")
}

fn config() -> String {
    example::with_one_member().replace("[dns]", "[dns]\napi_public = true") + SLOW_MACHINES
}

pub fn launch(lab: &Lab, group: &str) -> Result<Guest> {
    Guest::launch(lab, Launch::from_image(group, 'a').without_cloud_init())
}

/// Launches first and makes the store second, since neither order may matter.
pub fn start(lab: &Lab, config: &str, launch: impl FnOnce() -> Result<Vec<Guest>>) -> Result<Vec<Guest>> {
    lab.cloud.lock().empty_store(config);
    let guests = launch()?;
    lab.agent("cluster init -").text_from(config)?;
    Ok(guests)
}

/// The control-plane node, and then the worker.
pub fn boot(lab: &Lab) -> Result<Vec<Guest>> {
    start(lab, &config(), || {
        ["control-plane", "nodes"]
            .iter()
            .map(|group| Guest::launch(lab, Launch::from_image(group, 'a')))
            .collect()
    })
}

pub fn run_pod(lab: &Lab, name: &str, guest: &Guest, script: &str) -> Result<String> {
    let container = json!({ "name": name, "image": PAUSE_IMAGE, "command": ["/busybox", "sh", "-c", script] });
    let pod = json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name, "labels": { "app": name } },
        "spec": {
            "nodeSelector": { "kubernetes.io/hostname": guest.id }, "tolerations": [{ "operator": "Exists" }],
            "terminationGracePeriodSeconds": 0, "containers": [container],
        },
    });
    eventually(PATIENCE, "the pod's creation", || {
        lab.kubectl("apply -f -").text_from(&pod.to_string())
    })?;
    lab.kubectl(&format!("wait pod/{name} --for condition=Ready --timeout {PATIENCE}s"))
        .text()?;
    lab.kubectl(&format!("get pod/{name} -o jsonpath={{.status.podIP}}"))
        .text()
}

/// Checks the cluster by other means than the agents' word, and tells `report` each fact.
pub fn verify(lab: &Lab, guests: &[Guest], mut report: impl FnMut(String)) -> Result<()> {
    let [control_plane, worker] = guests else {
        anyhow::bail!("this needs both guests")
    };
    control_plane.converges()?;
    worker.converges()?;
    lab.use_api_of(control_plane)?;
    for guest in guests {
        ready_node(lab, guest)?;
        report(format!("the Node {} is Ready", guest.id));
    }
    for (guest, image) in [(control_plane, "kube-apiserver"), (worker, "pause")] {
        let requests = lab.registry.requests_from(&lab.place, guest.address)?;
        let path = format!("/v2/{image}/blobs/");
        ensure!(
            requests.iter().any(|request| request.contains(&path)),
            "{} did not pull {image}",
            guest.id
        );
    }
    report(format!(
        "both have pulled their images from the lab's {}",
        lab.registry.name()
    ));
    ensure_eq!(
        lab.dns.resolve(&example::record("api"))?,
        [control_plane.address.to_string()]
    );
    report(format!(
        "{} resolves to {}",
        example::record("api"),
        control_plane.address
    ));
    control_plane.sh("pgrep -f -- '--etcd-servers-overrides=/events#https://127.0.0.1:2382' && pgrep -f -- --leader-elect-lease-duration=90s")?;
    report("Events go to the second etcd cluster, and the extra flags are in force".into());

    let serve = "mkdir /cgi-bin; printf '#!/bin/sh\\necho\\necho $REMOTE_ADDR' > /cgi-bin/who; chmod +x /cgi-bin/who; /busybox httpd -f -p 0.0.0.0:80 -h /";
    let server = run_pod(lab, "server", control_plane, serve)?;
    lab.kubectl("expose pod server --port 80").text()?;
    let client = run_pod(lab, "client", worker, "/busybox sleep 1d")?;
    let seen_as = eventually(PATIENCE, "an answer through the Service", || {
        lab.kubectl("exec client -- curl -sSf -m 20 http://server.default.svc.cluster.local/cgi-bin/who")
            .text()
    })?;
    ensure_eq!(seen_as, client);
    report(format!(
        "a pod on the worker resolves the Service `server`, and reaches {server} on the other node as {client}"
    ));
    Ok(())
}

fn use_cluster(lab: &Lab, guests: &[Guest]) -> Result<()> {
    guests.iter().try_for_each(|guest| guest.converges().map(drop))?;
    lab.use_api_of(&guests[0])
}

fn stolen_worker(lab: &Lab, guests: &mut Vec<Guest>) -> Result<()> {
    let worker = &guests[1];
    guests[0].converges()?;
    let backup = lab
        .agent("cluster backups")
        .text()?
        .split_whitespace()
        .last()
        .context("no backup")?
        .to_owned();
    let curl = |service: &str, path: &str, more: &str| {
        let signed = format!(
            "--aws-sigv4 aws:amz:eu-west-1:{service} --user {}:lab-secret-access-key",
            worker.id
        );
        worker.sh(&format!(
            "curl -s -o /dev/null -w '%{{http_code}}' {signed} {more} http://{GATEWAY}:4566/{path}"
        ))
    };
    for (key, status) in [
        ("pki/ca.crt", "200"),
        ("pki/private/encryption.json", "403"),
        ("pki/private/ca.pem", "403"),
        ("pki/private/etcd/ca.pem", "403"),
        (&backup, "403"),
    ] {
        ensure!(lab.cloud.lock().stored(key).is_some(), "there is no {key}");
        ensure_eq!(curl("s3", &format!("example-state/demo/{key}"), "")?, status);
    }
    let zone = lab.cloud.lock().route53.first_zone().zone.id.clone();
    for name in ["api", "etcd-a"].map(example::record) {
        let set = format!("<Name>{name}</Name><Type>AAAA</Type><TTL>1</TTL><Value>::1</Value>");
        let batch = format!("-d '<Change><Action>CREATE</Action>{set}</Change>'");
        ensure_eq!(
            curl("route53", &format!("2013-04-01/hostedzone/{zone}/rrset"), &batch)?,
            "403"
        );
    }
    eventually(120, "the worker's own report", || {
        lab.agent("cluster status")
            .text()
            .and_then(|shown| shown.find(&worker.id).context(shown))
    })
    .map(drop)
}

fn public_address(lab: &Lab, guests: &mut Vec<Guest>) -> Result<()> {
    let guest = &guests[0];
    guest.converges()?;
    let process = guest.sh("pgrep -x kube-apiserver")?;
    for address in ["198.51.100.7", "198.51.100.8"] {
        lab.cloud
            .lock()
            .instances
            .get_mut(&guest.id)
            .context("no instance")?
            .public_ipv4 = Some(address.parse()?);
        eventually(PATIENCE, "the record and the certificate", || {
            ensure_eq!(
                lab.cloud
                    .lock()
                    .route53
                    .first_zone()
                    .listed(&format!("api.{}", example::CLUSTER), "A"),
                [address]
            );
            let ask = |name| {
                format!(
                    "curl -sSf --cacert /etc/kubernetes/pki/ca.crt --connect-to ::127.0.0.1: https://{name}:6443/livez"
                )
            };
            guest.sh(&[address, "extra.example.net"].map(ask).join(";"))
        })?;
    }
    guest.converges()?;
    ensure_eq!(guest.sh("pgrep -x kube-apiserver")?, process);
    Ok(())
}

fn terminated_worker(lab: &Lab, guests: &mut Vec<Guest>) -> Result<()> {
    let routes = || lab.cloud.lock().vpc.routes.values().flatten().count();
    guests[1].converges()?;
    lab.use_api_of(&guests[0])?;
    eventually(PATIENCE, "both routes", || {
        (routes() == 2).then_some(()).context("one is missing")
    })?;
    guests.remove(1).terminate(lab)?;
    eventually(PATIENCE, "the clean-up", || {
        ensure_eq!(
            lab.kubectl("get nodes -o name").text()?,
            format!("node/{}", guests[0].id)
        );
        ensure_eq!(routes(), 1);
        Ok(())
    })
}

/// Has the control-plane node publish the API's names anew, after `spoil`, and expects the finding of that phase.
fn republish(
    lab: &Lab,
    guest: &Guest,
    spoil: impl FnOnce(&mut Cloud) -> Result<()>,
    code: Code,
    evidence: &str,
) -> Result<()> {
    guest.converges()?;
    guest.sh("systemctl stop bootstrap-agent; rm /var/lib/bootstrap-agent/{api-dns,config}.json")?;
    lab.cloud
        .lock()
        .route53
        .first_zone()
        .remove(&example::record("api"), "A");
    lab.cloud.lock().unstore("join/token");
    lab.dns.flush_cache()?;
    spoil(&mut lab.cloud.lock())?;
    guest.sh("resolvectl flush-caches; systemctl start bootstrap-agent")?;
    guest.until(code.id(), |status| {
        let mut findings = status
            .findings
            .iter()
            .filter(|finding| finding.phase == "api-dns" && finding.code == code.id());
        findings.any(|finding| agent_core::report::view::finding(finding).contains(evidence))
    })?;
    ensure!(
        lab.cloud.lock().stored("join/token").is_none(),
        "workers are let loose on a name that does not work"
    );
    Ok(())
}

fn recovers(lab: &Lab, guest: &Guest) -> Result<()> {
    eventually(PATIENCE, "the record", || {
        lab.cloud
            .lock()
            .route53
            .first_zone()
            .served(&example::record("api"), "A")
            .context("none")
    })?;
    // The node's own kube-proxy has been asking for the name.
    lab.dns.flush_cache()?;
    guest.converges()?;
    lab.cloud
        .lock()
        .stored("join/token")
        .map(drop)
        .context("there is no token")
}

fn not_delegated(lab: &Lab, guests: &mut Vec<Guest>) -> Result<()> {
    let own = lab.cloud.lock().route53.first_zone().zone.name_servers.clone();
    for (servers, evidence) in [
        (vec![], format!("{PARENT} has no NS records")),
        (vec![PARENTS_OWN_SERVER.to_owned()], "other name servers".into()),
    ] {
        republish(
            lab,
            &guests[0],
            |_| lab.dns.delegate(&servers),
            Code::ZoneNotDelegated,
            &evidence,
        )?;
        lab.dns.delegate(&own)?;
        recovers(lab, &guests[0])?;
    }
    Ok(())
}

fn cached_as_missing(lab: &Lab, guests: &mut Vec<Guest>) -> Result<()> {
    let guest = &guests[0];
    let late = |cloud: &mut Cloud| {
        cloud.route53.sync_delay = std::time::Duration::from_secs(3600);
        Ok(())
    };
    republish(lab, guest, late, Code::RecordNotInSync, "change")?;
    lab.dns.flush_cache()?;
    eventually(30, "a look-up", || {
        lab.dns
            .resolve(&example::record("api"))?
            .is_empty()
            .then_some(())
            .context("it resolves")
    })?;
    lab.cloud.lock().route53.catch_up(std::time::Duration::from_secs(3));
    guest.names(Code::RecordCached, &["api.internal", "is cached as missing for"])?;
    recovers(lab, guest)
}

fn another_clusters(lab: &Lab, guests: &mut Vec<Guest>) -> Result<()> {
    let (name, multivalue) = (
        example::record("api"),
        Some("bootstrap-agent/v1/00000000/member/a".into()),
    );
    let theirs = RecordSet {
        name: name.clone(),
        kind: "A".into(),
        ttl: 60,
        values: vec!["172.20.9.9".into()],
        multivalue,
        routing: None,
    };
    let plant = |cloud: &mut Cloud| {
        let zone = cloud.route53.first_zone().zone.id.clone();
        cloud
            .route53
            .change(&zone, &[RecordChange::Create(theirs)])
            .map(drop)
            .map_err(|error| anyhow!(error.message))
    };
    republish(lab, &guests[0], plant, Code::RecordForeign, "172.20.9.9")?;
    ensure_eq!(lab.cloud.lock().route53.first_zone().listed(&name, "A"), ["172.20.9.9"]);
    lab.cloud.lock().route53.first_zone().remove(&name, "A");
    recovers(lab, &guests[0])
}

fn outside_the_zone(lab: &Lab, guests: &mut Vec<Guest>) -> Result<()> {
    let wrong_zone = |cloud: &mut Cloud| {
        cloud.edit_config("zone = \"demo.example.com\"", "zone = \"example.net\"");
        Ok(())
    };
    republish(lab, &guests[0], wrong_zone, Code::NameOutsideZone, "api.internal")?;
    let published = lab.agent("cluster publish -").text_from(&config())?;
    ensure!(published.contains("+zone = \"demo.example.com\""), "{published}");
    recovers(lab, &guests[0])
}

pub const NAMES: [&str; 2] = ["control", "worker "];

/// What has changed on a node, with the node's name on each line.
pub fn news(progress: &mut Progress, name: &str, status: &Status) -> String {
    progress
        .update(status)
        .lines()
        .map(|line| format!("{name} {line}\n"))
        .collect()
}

/// Follows two guests from power-on to a working cluster. It is also a scenario, so that the demo is tested.
pub fn narrate(lab: &Lab, guests: &[Guest]) -> Result<()> {
    let (started, mut accounts) = (Instant::now(), [(); 2].map(|()| Progress::default()));
    eventually(2 * guest::PATIENCE, "the cluster", || {
        let statuses = guests.iter().map(Guest::status).collect::<Result<Vec<_>>>()?;
        statuses
            .iter()
            .zip(NAMES)
            .zip(&mut accounts)
            .for_each(|((status, name), progress)| print!("{}", news(progress, name, status)));
        statuses
            .iter()
            .all(|status| status.ready)
            .then_some(())
            .context("it is not ready")
    })?;
    let seconds = started.elapsed().as_secs();
    progress(format!(
        "Both are ready, {seconds} seconds after power-on. On the control-plane node, `agent status` says:"
    ));
    println!("\n{}\n", guests[0].sh("agent status || true")?);
    progress("Checking the cluster from outside the agent");
    verify(lab, guests, |fact| println!("    {fact}"))
}
