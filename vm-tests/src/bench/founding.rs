//! A first control plane: by the agent from an empty bucket, and by `kubeadm init`. Both have their own defaults.

use super::figures::Seconds;
use super::joining::START_THE_AGENT;
use super::snapshot::Snapshot;
use super::time_until;
use crate::harness::process::{Run, command};
use crate::harness::setup::KUBERNETES;
use crate::harness::setup::containers::etcd_image;
use crate::lab::Lab;
use crate::scenarios::kubeadm::preparation;
use agent_sim::example;
use anyhow::{Context, Result};
use std::net::TcpStream;
use std::time::{Duration, Instant};

/// The lab's wrapper slows the probes of the agent's pods alone, which would be unfair.
const PLAIN_KUBEADM: &str = "rm /usr/local/bin/kubeadm";

fn kubeadm_init() -> Result<String> {
    let image = etcd_image()?;
    let (_, etcd_tag) = image.rsplit_once(':').context("etcd's image has no tag")?;
    let config = format!(
        "apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\nkubernetesVersion: v{KUBERNETES}\n\
         etcd: {{local: {{imageTag: {etcd_tag}}}}}"
    );
    Ok(format!(
        "{}\necho '{config}' > /run/kubeadm.yaml
         kubeadm init --config /run/kubeadm.yaml --ignore-preflight-errors=SystemVerification,NumCPU",
        preparation()
    ))
}

/// From `begin` until the guest's API server says that it is ready.
fn time_to_serve(snapshot: &Snapshot, begin: impl FnOnce() -> Result<()>) -> Result<f64> {
    let (address, started) = (snapshot.guest.address, Instant::now());
    begin()?;
    time_until("the API server", || {
        // A handshake costs the guest more than most looks do.
        std::thread::sleep(Duration::from_secs(1));
        TcpStream::connect((address, 6443))?;
        command("curl", &format!("-fsk -m 10 --noproxy * https://{address}:6443/readyz")).text()
    })?;
    Ok(started.elapsed().as_secs_f64())
}

/// An empty bucket, and one blank volume.
fn empty_the_cloud(lab: &Lab, config: &str) {
    let mut cloud = lab.cloud.lock();
    cloud.empty_store(config);
    for volume in cloud.ec2.all() {
        cloud.ec2.release(&volume.id);
        cloud.ec2.delete(&volume.id);
    }
    cloud.create_volume("main", 'a', 'a');
}

pub fn from_empty_bucket(lab: &Lab, rounds: u8, cpus: u8) -> Result<()> {
    let config = example::with_one_volume();
    let mut snapshot = Snapshot::take(lab, "control-plane", cpus)?;
    let [mut agent, mut by_kubeadm]: [Seconds; 2] = Default::default();
    for _ in 0..rounds {
        snapshot.rewind(&format!("{PLAIN_KUBEADM}; {START_THE_AGENT}"))?;
        agent.add(time_to_serve(&snapshot, || {
            empty_the_cloud(lab, &config);
            lab.agent("cluster init -").text_from(&config)?;
            snapshot.begin()
        })?);
        snapshot.save_profile("profile.txt")?;

        snapshot.guest.cut_power()?;
        empty_the_cloud(lab, &config);
        snapshot.rewind(&format!("{PLAIN_KUBEADM}\n{}", kubeadm_init()?))?;
        by_kubeadm.add(time_to_serve(&snapshot, || snapshot.begin())?);
    }
    by_kubeadm.print("kubeadm init");
    agent.print("The agent");
    agent.print_ratio("kubeadm init", &by_kubeadm, 0.9);
    Ok(())
}
