//! The CronJob that keeps a join token fresh, with its rights judged by a real API server. Its command runs on the host.

use super::kops_control_plane::user_of;
use super::{NoGuests, Suite, ensure_eq};
use crate::harness::addresses::GATEWAY;
use crate::harness::process::{Run, eventually};
use crate::harness::setup::project;
use crate::lab::Lab;
use anyhow::{Context, Result, ensure};
use std::fs;

pub const SUITE: Suite<NoGuests> = Suite {
    name: "token-job",
    by_default: true,
    boot: |_| Ok(NoGuests),
    scenarios: &[("token-job-has-just-enough-rights", renews)],
};

const NAME: &str = "bootstrap-agent-token";

/// The job's command, with the files that its pod would have.
fn job(lab: &Lab) -> Result<std::process::Command> {
    let field = |object: &str, path: &str| {
        let words = format!("-n kube-system get {object}/{NAME} -o jsonpath={{{path}}}");
        lab.kubectl(&words).text()
    };
    let token = lab.kubectl(&format!("-n kube-system create token {NAME}")).text()?;
    fs::write(lab.place.path("pki/token"), token)?;
    let kubeconfig = field("configmap", ".data.kubeconfig")?
        .replace("/var/run/secrets/kubernetes.io/serviceaccount", "pki")
        .replace("kubernetes.default.svc", &format!("{GATEWAY}:6443"));
    let file = lab.place.path("job.conf");
    fs::write(&file, kubeconfig)?;
    let words = field(
        "cronjob",
        ".spec.jobTemplate.spec.template.spec.containers[0].command[1:]",
    )?;
    Ok(lab.agent(&words.replace("/etc/token/kubeconfig", &file.display().to_string())))
}

fn renews(lab: &Lab, _: &mut NoGuests) -> Result<()> {
    let manifest = fs::read_to_string(project("packaging/token-cronjob/cronjob.yaml"))?;
    lab.kubectl("apply -f -").text_from(&manifest)?;

    let as_the_job = format!("-n kube-system --as system:serviceaccount:kube-system:{NAME}");
    eventually(60, "the admission policy", || {
        let created = lab
            .kubectl(&format!("{as_the_job} create secret generic other --dry-run=server"))
            .text();
        let refusal = created.err().context("it may create any Secret")?;
        ensure!(refusal.to_string().contains("only bootstrap tokens"), "{refusal}");
        Ok(())
    })?;
    let read = lab.kubectl(&format!("{as_the_job} get secrets")).text();
    ensure!(read.is_err_and(|error| error.to_string().contains("Forbidden")));

    let stored = || lab.cloud.lock().stored("join/token").context("no token");
    let before = stored()?;
    job(lab)?.text()?;
    let token = stored()?;
    ensure!(token != before, "the token is the same");
    eventually(60, "a login with the token", || {
        ensure_eq!(user_of(lab, token.trim())?, format!("system:bootstrap:{token:.6}"));
        Ok(())
    })
}
