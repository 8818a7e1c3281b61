//! The user's AWS account, through the AWS CLI and whatever credentials that finds.

use crate::harness::process::{Run, command};
use anyhow::{Context, Result, ensure};
use std::os::unix::process::CommandExt;

pub struct Account {
    pub id: String,
    pub region: String,
}

/// In a process group of its own, which Ctrl-C does not reach.
pub fn aws(region: &str, words: &str) -> Result<String> {
    let mut aws = command("aws", &format!("--region {region} --output text {words}"));
    aws.process_group(0).text()
}

/// Does all of them, and then fails with every error.
fn all_of(outcomes: impl IntoIterator<Item = Result<()>>) -> Result<()> {
    let errors = Vec::from_iter(
        outcomes
            .into_iter()
            .filter_map(Result::err)
            .map(|error| format!("{error:#}")),
    );
    ensure!(errors.is_empty(), "{}", errors.join("\n"));
    Ok(())
}

impl Account {
    pub fn open(region: &str) -> Result<Self> {
        let id = aws(region, "sts get-caller-identity --query Account").context("the AWS CLI has no credentials")?;
        Ok(Self {
            id,
            region: region.into(),
        })
    }

    fn ec2(&self, words: &str) -> Result<String> {
        aws(&self.region, &format!("ec2 {words}"))
    }

    /// Runs `commands` on each id that `listing` gives.
    fn for_each(&self, listing: &str, commands: &[&str]) -> Result<()> {
        let run = |id| {
            commands
                .iter()
                .try_for_each(|words| self.ec2(&format!("{words} {id}")).map(drop))
        };
        all_of(self.ec2(listing)?.split_whitespace().map(run))
    }

    /// What Terraform does not know of: Packer's instance and AMI, the volumes of a restore, and the last snapshot of
    /// each of etcd's volumes.
    pub fn delete_all_with(&self, tag: &str) -> Result<()> {
        let tagged = format!("--filters Name=tag-key,Values={tag}");
        let running = "Name=instance-state-name,Values=pending,running,stopping,stopped";
        let existing = "Name=status,Values=creating,available,in-use,error";
        all_of([
            self.for_each(
                &format!("describe-instances {tagged} {running} --query Reservations[].Instances[].InstanceId"),
                &[
                    "terminate-instances --instance-ids",
                    "wait instance-terminated --instance-ids",
                ],
            ),
            self.for_each(
                &format!("describe-images --owners self {tagged} --query Images[].ImageId"),
                &["deregister-image --image-id"],
            ),
            self.for_each(
                &format!("describe-volumes {tagged} {existing} --query Volumes[].VolumeId"),
                &["wait volume-available --volume-ids", "delete-volume --volume-id"],
            ),
            self.for_each(
                &format!("describe-snapshots {tagged} --query Snapshots[].SnapshotId"),
                &["delete-snapshot --snapshot-id"],
            ),
        ])
    }
}
