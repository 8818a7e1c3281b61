//! What 5,000 Nodes cost a control plane's agent, and what it asks of its API server about them.

use super::at_rest::megabytes;
use super::figures::{row, verdict};
use crate::harness::process::{Run, eventually};
use crate::harness::setup::{KUBERNETES, OLDER_KUBERNETES, OLDEST_KUBERNETES};
use crate::lab::Lab;
use crate::lab::guest::{Guest, Launch, PATIENCE};
use crate::scenarios::cluster::{SLOW_MACHINES, start};
use agent_sim::example;
use anyhow::{Result, ensure};
use serde_json::{Value, json};

const NODES: usize = 5000;
/// As many as would report in half a minute. An emulated API server takes minutes over these.
const CHANGED: usize = 500;

/// No controller is to notice that these Nodes have no kubelet.
fn config() -> String {
    let cluster = example::without_routes(&example::with_one_volume());
    let tuning = SLOW_MACHINES
        .replace("daemonset,deployment,endpointslice,", "")
        .replace("nodelifecycle,podgc,", "");
    cluster + &tuning
}

fn name_of(number: usize) -> String {
    format!("i-0fffffffffff{number:05x}")
}

/// Some 8 KB, most of which is the list of images, as with a real one.
fn node(number: usize, kubelet: &str) -> Value {
    let name = name_of(number);
    let labels = (0..15).map(|label| (format!("topology.example.com/label-{label}"), json!("value")));
    let images = (0..50).map(|image| {
        let repository = format!("registry.example.com/team/image-{image}");
        json!({ "names": [format!("{repository}@sha256:{image:064}")], "sizeBytes": 1_000_000 })
    });
    json!({
        "apiVersion": "v1", "kind": "Node",
        "metadata": { "name": name, "labels": serde_json::Map::from_iter(labels) },
        "spec": {
            "providerID": format!("aws:///us-west-2a/{name}"),
            "podCIDRs": [format!("100.{}.{}.0/24", 97 + number / 256, number % 256)],
        },
        "status": {
            "conditions": [{ "type": "Ready", "status": "True" }],
            "nodeInfo": { "kubeletVersion": format!("v{kubelet}") },
            "images": Vec::from_iter(images),
        },
    })
}

fn create(lab: &Lab, nodes: impl Iterator<Item = Value>) -> Result<()> {
    let file = lab.place.path("disks/nodes.json");
    let list = json!({ "apiVersion": "v1", "kind": "List", "items": Vec::from_iter(nodes) });
    std::fs::write(&file, list.to_string())?;
    lab.kubectl("create --validate=false -f").arg(file).text().map(drop)
}

/// The agent shows that it has seen a Node by recording the oldest kubelet in the store.
fn agent_notices(lab: &Lab, kubelet: &str) -> Result<()> {
    eventually(PATIENCE, kubelet, || {
        let versions = lab.cloud.lock().stored("versions.json").unwrap_or_default();
        ensure!(versions.contains(kubelet), "{versions}");
        Ok(())
    })
}

/// By the API server's own count, of all its clients.
fn requests_for_nodes(lab: &Lab, verb: &str) -> Result<f64> {
    let metrics = lab.kubectl("get --raw /metrics").text()?;
    let wanted = [r#"resource="nodes""#.to_owned(), format!("verb=\"{verb}\"")];
    let lines = metrics
        .lines()
        .filter(|line| line.starts_with("apiserver_request_total{") && wanted.iter().all(|label| line.contains(label)));
    lines
        .map(|line| Ok(line.rsplit(' ').next().unwrap_or_default().parse::<f64>()?))
        .sum()
}

fn print_peak(guest: &Guest, name: &str) -> Result<()> {
    let peak = megabytes(guest, "VmHWM")?;
    row(name, &format!("{peak:.1} MB; {}", verdict(peak, 60.0, " MB")));
    Ok(())
}

pub fn measure(lab: &Lab) -> Result<()> {
    let launch = Launch::from_image("control-plane", 'a').without_cloud_init();
    let guest = start(lab, &config(), || Ok(vec![Guest::launch(lab, launch)?]))?.remove(0);
    guest.converges()?;
    lab.use_api_of(&guest)?;

    let version_of = |number| {
        if number == NODES - 1 {
            OLDER_KUBERNETES
        } else {
            KUBERNETES
        }
    };
    create(lab, (1..NODES).map(|number| node(number, version_of(number))))?;
    agent_notices(lab, OLDER_KUBERNETES)?;
    print_peak(&guest, "Peak memory, as they are created")?;

    guest.sh("systemctl restart bootstrap-agent")?;
    guest.converges()?;
    lab.cloud.lock().unstore("versions.json");
    agent_notices(lab, OLDER_KUBERNETES)?;
    let before = [requests_for_nodes(lab, "LIST")?, requests_for_nodes(lab, "WATCH")?];
    ensure!(before[0] > 0.0, "the API server has counted no listing");
    let mut annotate = lab.kubectl("annotate nodes");
    annotate.args((1..=CHANGED).map(name_of)).arg("report=1").text()?;
    create(lab, [node(NODES, OLDEST_KUBERNETES)].into_iter())?;
    agent_notices(lab, OLDEST_KUBERNETES)?;
    let listings = requests_for_nodes(lab, "LIST")? - before[0];
    let watches = requests_for_nodes(lab, "WATCH")? - before[1];
    print_peak(&guest, "Peak memory, after a restart")?;
    row(
        "Requests for Nodes at rest",
        &format!(
            "{watches} watches and {listings} listings while {CHANGED} changed; {}",
            verdict(listings, 0.0, " listings")
        ),
    );
    Ok(())
}
