//! The user's AWS account, through the AWS CLI and whatever credentials that finds.

use crate::harness::process::{Run, command};
use anyhow::{Context, Result};

pub struct Account {
    pub id: String,
    pub region: String,
}

pub fn aws(region: &str, words: &str) -> Result<String> {
    command("aws", &format!("--region {region} --output text {words}")).text()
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

    /// What Terraform does not know of: the volumes of a restore, and the last snapshot of each of its own.
    pub fn delete_volumes_and_snapshots(&self, tag: &str) -> Result<()> {
        let tagged = format!("--filters Name=tag-key,Values={tag}");
        let volumes = self.ec2(&format!(
            "describe-volumes {tagged} Name=status,Values=creating,available,in-use,error --query Volumes[].VolumeId"
        ))?;
        for volume in volumes.split_whitespace() {
            self.ec2(&format!("wait volume-available --volume-ids {volume}"))?;
            self.ec2(&format!("delete-volume --volume-id {volume}"))?;
        }
        self.delete_snapshots(&self.ec2(&format!("describe-snapshots {tagged} --query Snapshots[].SnapshotId"))?)
    }

    /// Those that Packer has tagged, with their snapshots.
    pub fn delete_images(&self, tag: &str) -> Result<()> {
        let tagged = format!("describe-images --owners self --filters Name=tag-key,Values={tag} --query");
        let snapshots = self.ec2(&format!("{tagged} Images[].BlockDeviceMappings[].Ebs.SnapshotId"))?;
        for image in self.ec2(&format!("{tagged} Images[].ImageId"))?.split_whitespace() {
            self.ec2(&format!("deregister-image --image-id {image}"))?;
        }
        self.delete_snapshots(&snapshots)
    }

    fn delete_snapshots(&self, snapshots: &str) -> Result<()> {
        for snapshot in snapshots.split_whitespace() {
            self.ec2(&format!("delete-snapshot --snapshot-id {snapshot}"))?;
        }
        Ok(())
    }
}
