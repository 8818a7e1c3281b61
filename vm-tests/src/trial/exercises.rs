//! What a trial does to its cluster. Each outcome is checked through the Kubernetes API, and not by the agent's word alone.

use super::account::aws;
use super::interrupt::{self, retry};
use super::report::Report;
use crate::harness::process::{Run, command};
use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

const PODS_PER_CORE: usize = 21;

type Exercise = fn(&Cluster) -> Result<()>;
const EXERCISES: [(&str, Exercise); 4] = [
    ("Bring up the cluster", Cluster::bring_up),
    ("Terminate an etcd member", Cluster::terminate_a_member),
    ("Roll out a change", Cluster::roll_out),
    ("Restore a backup", Cluster::restore),
];

#[derive(clap::Args)]
pub struct Cluster {
    pub agent: PathBuf,
    pub store: String,
    pub region: String,
    /// It has `cluster.toml`.
    pub folder: PathBuf,
    pub wait: humantime::Duration,
    pub nodes: usize,
}

#[derive(Deserialize)]
struct Fleet {
    slots: Vec<Slot>,
}

#[derive(Deserialize)]
struct Slot {
    volume: Option<String>,
    holder: Option<String>,
}

impl Cluster {
    pub fn agent(&self, words: &str) -> Command {
        let mut agent = command(
            &self.agent,
            &format!("{words} --store {} --region {}", self.store, self.region),
        );
        agent.current_dir(&self.folder);
        agent
    }

    /// It keeps trying, since a load balancer takes a while to find a new API server.
    fn kubectl(&self, words: &str) -> Result<String> {
        retry(self.wait.as_secs(), "the API", || {
            let mut kubectl = command(
                "kubectl",
                &format!("--kubeconfig kubeconfig --request-timeout 30s {words}"),
            );
            kubectl.current_dir(&self.folder).text()
        })
    }

    /// Stops at the first that fails, and then adds the cluster's own diagnosis to the report.
    pub fn exercise(&self, report: &mut Report) -> Result<()> {
        let outcome = EXERCISES
            .iter()
            .try_for_each(|(name, exercise)| report.step(name, || interrupt::check().and_then(|()| exercise(self))));
        // It exits with 1 unless all is well, and says the most just then.
        let status = self.agent("cluster status").output()?;
        let status = String::from_utf8_lossy(&[status.stdout, status.stderr].concat()).into_owned();
        report.attach("agent cluster status", &status).and(outcome)
    }

    fn becomes_healthy(&self) -> Result<()> {
        self.agent(&format!("cluster status --wait {}s", self.wait.as_secs()))
            .text()?;
        Ok(())
    }

    fn bring_up(&self) -> Result<()> {
        // A bucket that has just got its versioning may deny that a new object exists.
        retry(self.wait.as_secs(), "the store", || self.agent("cluster init").text())?;
        self.becomes_healthy()?;
        self.agent("cluster kubeconfig --out kubeconfig").text()?;
        retry(self.wait.as_secs(), "every Node", || {
            let ready = self.kubectl("wait nodes --all --for condition=Ready")?;
            ensure!(ready.lines().count() == self.nodes, "{ready}");
            Ok(())
        })?;
        self.kubectl("-n kube-system rollout status deployment/coredns --timeout 30s")?;
        self.mark("kept")
    }

    fn mark(&self, name: &str) -> Result<()> {
        self.kubectl(&format!("label --overwrite namespace default trial={name}"))?;
        Ok(())
    }

    fn require_mark(&self, name: &str) -> Result<()> {
        let found = self.kubectl("get namespace default -o jsonpath={.metadata.labels.trial}")?;
        ensure!(found == name, "the cluster has the mark {found:?}, and not {name:?}");
        Ok(())
    }

    /// It fails unless the cluster is healthy.
    fn first_slot(&self) -> Result<Slot> {
        let fleet: Fleet = serde_json::from_str(&self.agent("cluster status --json").text()?)?;
        fleet.slots.into_iter().next().context("etcd has no member")
    }

    fn terminate_a_member(&self) -> Result<()> {
        let before = self.first_slot()?;
        let instance = before.holder.as_deref().context("no instance holds the first slot")?;
        let terminate = "autoscaling terminate-instance-in-auto-scaling-group --no-should-decrement-desired-capacity";
        aws(&self.region, &format!("{terminate} --instance-id {instance}"))?;
        let after = retry(self.wait.as_secs(), "the member's new instance", || {
            let slot = self.first_slot()?;
            ensure!(slot.holder != before.holder, "{instance} still holds the slot");
            Ok(slot)
        })?;
        ensure!(after.volume == before.volume, "the member is on another volume");
        self.require_mark("kept")
    }

    fn roll_out(&self) -> Result<()> {
        let file = self.folder.join("cluster.toml");
        let change = format!("\n[defaults.kubelet]\npodsPerCore = {PODS_PER_CORE}\n");
        fs::write(&file, fs::read_to_string(&file)? + &change)?;
        self.agent("cluster publish --rollout").text()?;
        retry(self.wait.as_secs(), "the change on every Node", || {
            let capacities = self.kubectl("get nodes -o jsonpath={.items[*].status.capacity.pods}")?;
            let has_it = |pods: &str| pods.parse().is_ok_and(|pods: usize| pods.is_multiple_of(PODS_PER_CORE));
            ensure!(capacities.split(' ').all(has_it), "their room for pods is {capacities}");
            Ok(())
        })
    }

    fn restore(&self) -> Result<()> {
        self.agent("cluster backup").text()?;
        self.mark("after-the-backup")?;
        self.agent("cluster restore --yes").text()?;
        self.becomes_healthy()?;
        self.require_mark("kept")
    }
}
