//! EC2's query protocol, for volumes.

use super::{Operation, Request, tag, text, unsupported};
use agent_core::ports::Volume;
use agent_sim::cloud::{Api, Cloud};
use std::collections::BTreeMap;

/// Small, so that every caller has to follow `NextToken`.
const PAGE: usize = 4;

pub fn operation(request: &Request) -> Operation<'_> {
    let form: BTreeMap<String, String> = url::form_urlencoded::parse(&request.body).into_owned().collect();
    let action = form.get("Action").cloned().unwrap_or_default();
    let target = form.get("VolumeId").or(form.get("ResourceId.1")).cloned().unwrap_or_default();
    (
        format!("ec2:{action}"),
        target,
        Box::new(move |cloud| Ok(tag(&format!("{action}Response"), act(cloud, &action, &form)?).into())),
    )
}

fn act(cloud: &mut Cloud, action: &str, form: &BTreeMap<String, String>) -> Api<String> {
    let field = |name: &str| form.get(name).map_or("", String::as_str);
    match action {
        "DescribeVolumes" => {
            let filters = (1..).map(|n| (field(&format!("Filter.{n}.Name")), field(&format!("Filter.{n}.Value.1"))));
            let key = |(name, value): (&str, &str)| {
                if name == "tag-key" { Ok(value.to_owned()) } else { Err(unsupported(name)) }
            };
            let mut volumes = cloud
                .ec2
                .describe(&filters.take_while(|(name, _)| !name.is_empty()).map(key).collect::<Api<Vec<_>>>()?);
            volumes.sort_by(|a, b| a.id.cmp(&b.id));
            volumes.retain(|volume| *volume.id >= *field("NextToken"));
            let next = volumes.get(PAGE).map(|volume| text("nextToken", &volume.id)).unwrap_or_default();
            Ok(tag("volumeSet", volumes.iter().take(PAGE).map(volume).collect::<String>()) + &next)
        }
        "AttachVolume" => {
            cloud.attach(field("VolumeId"), field("InstanceId"), field("Device")).map(|()| text("status", "attaching"))
        }
        "DetachVolume" if field("Force") == "true" => Err(unsupported("a forced detach")),
        "DetachVolume" => {
            cloud.ec2.detach(field("VolumeId"), field("InstanceId")).map(|()| text("status", "detaching"))
        }
        "CreateTags" => cloud
            .ec2
            .tag(field("ResourceId.1"), field("Tag.1.Key"), field("Tag.1.Value"))
            .map(|()| text("return", true)),
        other => Err(unsupported(other)),
    }
}

fn volume(volume: &Volume) -> String {
    let attachments = volume.attachments.iter().map(|it| {
        tag("item", text("instanceId", &it.instance) + &text("device", &it.device) + &text("status", &it.state))
    });
    let tags = volume.tags.iter().map(|(key, value)| tag("item", text("key", key) + &text("value", value)));
    let fields = [
        text("volumeId", &volume.id),
        text("availabilityZone", &volume.zone),
        text("status", &volume.state),
        text("multiAttachEnabled", volume.multi_attach),
        text("snapshotId", volume.snapshot.as_deref().unwrap_or_default()),
        volume.kms_key.as_ref().map(|key| text("kmsKeyId", key)).unwrap_or_default(),
        tag("attachmentSet", attachments.collect::<String>()),
        tag("tagSet", tags.collect::<String>()),
    ];
    tag("item", fields.concat())
}
