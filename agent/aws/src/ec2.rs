//! EBS volumes.

use crate::Aws;
use agent_core::names::{InstanceId, VolumeId};
use agent_core::ports::{Attachment, Ec2, Outcome, Volume, arn};
use async_trait::async_trait;
use aws_sdk_ec2::types::{self, Filter, Tag};

#[async_trait]
impl Ec2 for Aws {
    async fn volumes(&self, region: &str, tag_keys: &[String]) -> Outcome<Vec<Volume>> {
        let ec2 = &self.clients(region).await?.ec2;
        let filters = tag_keys.iter().map(|key| Filter::builder().name("tag-key").values(key).build());
        let request = ec2.client.describe_volumes().set_filters(Some(filters.collect())).max_results(500);
        let mut pages = request.into_paginator().send();
        let mut volumes = Vec::new();
        while let Some(page) = pages.next().await {
            volumes.extend(self.finish(ec2, ("ec2:DescribeVolumes", "*"), page)?.volumes().iter().filter_map(volume));
        }
        Ok(volumes)
    }

    async fn attach(&self, region: &str, volume: &VolumeId, instance: &InstanceId, device: &str) -> Outcome<()> {
        let ec2 = &self.clients(region).await?.ec2;
        let request = ec2.client.attach_volume().volume_id(&**volume).instance_id(&**instance).device(device);
        self.finish(ec2, ("ec2:AttachVolume", &arn::volume(region, volume)), request.send().await).map(drop)
    }

    async fn detach(&self, region: &str, volume: &VolumeId, instance: &InstanceId) -> Outcome<()> {
        let ec2 = &self.clients(region).await?.ec2;
        let request = ec2.client.detach_volume().volume_id(&**volume).instance_id(&**instance);
        self.finish(ec2, ("ec2:DetachVolume", &arn::volume(region, volume)), request.send().await).map(drop)
    }

    async fn tag(&self, region: &str, volume: &VolumeId, key: &str, value: &str) -> Outcome<()> {
        let ec2 = &self.clients(region).await?.ec2;
        let request = ec2.client.create_tags().resources(&**volume).tags(Tag::builder().key(key).value(value).build());
        self.finish(ec2, ("ec2:CreateTags", &arn::volume(region, volume)), request.send().await).map(drop)
    }
}

fn volume(volume: &types::Volume) -> Option<Volume> {
    let text = |text: Option<&str>| text.unwrap_or_default().to_owned();
    let present = |text: Option<&str>| text.filter(|text| !text.is_empty()).map(String::from);
    let attachment = |attachment: &types::VolumeAttachment| Attachment {
        instance: text(attachment.instance_id()),
        device: text(attachment.device()),
        state: text(attachment.state().map(|state| state.as_str())),
    };
    Some(Volume {
        id: volume.volume_id()?.parse().ok()?,
        zone: text(volume.availability_zone()),
        state: text(volume.state().map(|state| state.as_str())),
        multi_attach: volume.multi_attach_enabled().unwrap_or_default(),
        // A copy of a volume starts with data, as one made from a snapshot does.
        snapshot: present(volume.snapshot_id()).or(present(volume.source_volume_id())),
        kms_key: present(volume.kms_key_id()),
        tags: volume.tags().iter().map(|tag| (text(tag.key()), text(tag.value()))).collect(),
        attachments: volume.attachments().iter().map(attachment).collect(),
    })
}
