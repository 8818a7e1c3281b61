//! What the add-ons of a kOps or EKS cluster do for a new node.

use crate::harness::process::{Run, eventually};
use crate::lab::Lab;
use crate::lab::guest::{Guest, PATIENCE};
use agent_ports::paths;
use anyhow::Result;
use serde_json::json;

/// As the cloud controller and a network add-on do. It can be done again.
pub fn adopt(lab: &Lab, guest: &Guest, node: &str) -> Result<()> {
    let status = json!({ "status": { "addresses": [{ "type": "InternalIP", "address": guest.address }] } });
    eventually(2 * PATIENCE, "the Node", || {
        lab.kubectl(&format!(
            "patch node {node} --subresource status --type merge -p {status}"
        ))
        .text()
    })?;
    // It is an error that the taint is gone already.
    lab.kubectl(&format!(
        "taint node {node} node.cloudprovider.kubernetes.io/uninitialized-"
    ))
    .text()
    .ok();
    let ipam = json!({ "type": "host-local", "subnet": "100.96.0.0/24" });
    let conflist = json!({ "cniVersion": "1.0.0", "name": "add-on", "plugins": [{ "type": "ptp", "ipam": ipam }] });
    guest
        .sh(&format!(
            "mkdir -p {0}; echo '{conflist}' > {0}/10-add-on.conflist",
            paths::CNI_DIR
        ))
        .map(drop)
}

/// Lets the API server, by the name in its certificate, past kubelet's authorization. In kOps an add-on does.
pub fn allow_logs(lab: &Lab, user: &str) -> Result<()> {
    let binding = format!("create clusterrolebinding logs --clusterrole system:kubelet-api-admin --user {user}");
    let binding = lab.kubectl(&format!("{binding} --dry-run=client -o json")).text()?;
    eventually(PATIENCE, "the binding", || {
        lab.kubectl("apply -f -").text_from(&binding).map(drop)
    })
}
