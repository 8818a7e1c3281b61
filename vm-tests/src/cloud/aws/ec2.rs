//! EC2's query protocol.

use super::{Operation, Request, tag, text, unsupported};
use agent_ports::{Capacity, NewVolume, OtherInstance, RouteTable, Volume};
use agent_sim::cloud::{Api, Caller};
use axum::response::IntoResponse;
use std::collections::BTreeMap;

/// Small, so that every caller has to follow `NextToken`.
const PAGE: usize = 4;

pub fn operation(request: &Request) -> Operation<'_> {
    let form = request.form();
    let action = form.get("Action").cloned().unwrap_or_default();
    let target = form
        .get("VolumeId")
        .or(form.get("ResourceId.1"))
        .cloned()
        .unwrap_or_default();
    (
        format!("ec2:{action}"),
        target,
        Box::new(move |cloud| Ok(tag(&format!("{action}Response"), act(cloud, &action, &form)?).into_response())),
    )
}

fn act(cloud: &mut Caller, action: &str, form: &BTreeMap<String, String>) -> Api<String> {
    let field = |name: &str| form.get(name).map_or("", String::as_str);
    let destination = || {
        field("DestinationCidrBlock")
            .parse()
            .map_err(|_| unsupported("that destination"))
    };
    match action {
        "DescribeVolumes" if field("Filter.1.Name") == "volume-id" => Ok(tag(
            "volumeSet",
            cloud
                .volume(field("Filter.1.Value.1"))?
                .iter()
                .map(volume)
                .collect::<String>(),
        )),
        "DescribeInstanceTypes" => {
            let limits = cloud.network_limits()?;
            let info = text("maximumNetworkInterfaces", limits.interfaces)
                + &text("ipv4AddressesPerInterface", limits.ipv4_per_interface);
            Ok(tag("instanceTypeSet", tag("item", tag("networkInfo", info))))
        }
        "DescribeVolumes" => {
            let filters = (1..).map(|n| {
                (
                    field(&format!("Filter.{n}.Name")),
                    field(&format!("Filter.{n}.Value.1")),
                )
            });
            let key = |(name, value): (&str, &str)| {
                if name == "tag-key" {
                    Ok(value.to_owned())
                } else {
                    Err(unsupported(name))
                }
            };
            let mut volumes = cloud.volumes(
                &filters
                    .take_while(|(name, _)| !name.is_empty())
                    .map(key)
                    .collect::<Api<Vec<_>>>()?,
            )?;
            volumes.sort_by(|a, b| a.id.cmp(&b.id));
            volumes.retain(|volume| *volume.id >= *field("NextToken"));
            let next = volumes
                .get(PAGE)
                .map(|volume| text("nextToken", &volume.id))
                .unwrap_or_default();
            Ok(tag("volumeSet", volumes.iter().take(PAGE).map(volume).collect::<String>()) + &next)
        }
        "AttachVolume" => cloud
            .attach(field("VolumeId"), field("InstanceId"), field("Device"))
            .map(|()| text("status", "attaching")),
        "DetachVolume" if field("Force") == "true" => Err(unsupported("a forced detach")),
        "DetachVolume" => cloud
            .detach(field("VolumeId"), field("InstanceId"))
            .map(|()| text("status", "detaching")),
        "CreateTags" => cloud
            .tag(field("ResourceId.1"), field("Tag.1.Key"), field("Tag.1.Value"))
            .map(|()| text("return", true)),
        "DeleteTags" => cloud
            .untag(field("ResourceId.1"), field("Tag.1.Key"))
            .map(|()| text("return", true)),
        "CreateVolume" => {
            let tag = |number| {
                Some((
                    form.get(&format!("TagSpecification.1.Tag.{number}.Key"))?.clone(),
                    field(&format!("TagSpecification.1.Tag.{number}.Value")).into(),
                ))
            };
            let wanted = NewVolume {
                zone: field("AvailabilityZone").into(),
                capacity: Capacity {
                    kind: field("VolumeType").into(),
                    gib: field("Size").parse().map_err(|_| unsupported("that size"))?,
                    iops: field("Iops").parse().ok(),
                    throughput: field("Throughput").parse().ok(),
                },
                kms_key: field("KmsKeyId").into(),
                tags: (1..).map_while(tag).collect(),
            };
            Ok(text("volumeId", cloud.create_volume(&wanted, field("ClientToken"))?))
        }
        "DescribeInstances" if field("Filter.1.Name") == "instance-id" => {
            let ids: Vec<_> = (1..)
                .map_while(|n| field(&format!("Filter.1.Value.{n}")).parse().ok())
                .collect();
            Ok(tag(
                "reservationSet",
                cloud.instances(&ids)?.iter().map(reservation).collect::<String>(),
            ))
        }
        "DescribeInstances" if field("Filter.1.Name") == "tag-key" => {
            let instances = cloud.tagged_instances(field("Filter.1.Value.1"))?;
            Ok(tag(
                "reservationSet",
                instances.iter().map(reservation).collect::<String>(),
            ))
        }
        "DescribeInstanceAttribute" if field("Attribute") == "sourceDestCheck" => Ok(tag(
            "sourceDestCheck",
            text("value", cloud.checks_addresses(field("InstanceId"))?),
        )),
        "ModifyInstanceAttribute" => {
            let on = field("SourceDestCheck.Value")
                .parse()
                .map_err(|_| unsupported("that attribute"))?;
            cloud
                .set_address_check(field("InstanceId"), on)
                .map(|()| text("return", true))
        }
        "DescribeRouteTables" if field("Filter.1.Name") == "tag-key" => Ok(tag(
            "routeTableSet",
            cloud
                .route_tables(field("Filter.1.Value.1"))?
                .iter()
                .map(table)
                .collect::<String>(),
        )),
        "CreateRoute" => cloud
            .create_route(field("RouteTableId"), destination()?, field("NetworkInterfaceId"))
            .map(|()| text("return", true)),
        "DeleteRoute" => cloud
            .delete_route(field("RouteTableId"), destination()?)
            .map(|()| text("return", true)),
        other => Err(unsupported(other)),
    }
}

fn optional(name: &str, value: Option<impl ToString>) -> String {
    value.map(|value| text(name, value)).unwrap_or_default()
}

fn reservation(instance: &OtherInstance) -> String {
    let primary = |id| {
        tag(
            "item",
            text("networkInterfaceId", id) + &tag("attachment", text("deviceIndex", 0)),
        )
    };
    let fields = [
        text("instanceId", &instance.id),
        tag("instanceState", text("name", &instance.state)),
        optional("privateDnsName", instance.private_dns_name.as_ref()),
        optional("vpcId", instance.vpc.as_ref()),
        optional("privateIpAddress", instance.addresses.first()),
        tag(
            "networkInterfaceSet",
            instance.interface.iter().map(primary).collect::<String>(),
        ),
    ];
    tag("item", tag("instancesSet", tag("item", fields.concat())))
}

fn table(table: &RouteTable) -> String {
    let routes = table.routes.iter().map(|route| {
        let fields = [
            text("destinationCidrBlock", route.destination),
            optional("networkInterfaceId", route.interface.as_ref()),
            optional("instanceId", route.instance.as_ref()),
            text("state", if route.blackhole { "blackhole" } else { "active" }),
        ];
        tag("item", fields.concat())
    });
    tag(
        "item",
        text("routeTableId", &table.id) + &tag("routeSet", routes.collect::<String>()),
    )
}

fn volume(volume: &Volume) -> String {
    let attachments = volume.attachments.iter().map(|it| {
        tag(
            "item",
            text("instanceId", &it.instance) + &text("device", &it.device) + &text("status", &it.state),
        )
    });
    let tags = volume
        .tags
        .iter()
        .map(|(key, value)| tag("item", text("key", key) + &text("value", value)));
    let fields = [
        text("volumeId", &volume.id),
        text("availabilityZone", &volume.zone),
        text("status", &volume.state),
        text("volumeType", &volume.capacity.kind),
        text("size", volume.capacity.gib),
        text("multiAttachEnabled", volume.multi_attach),
        text("snapshotId", volume.snapshot.as_deref().unwrap_or_default()),
        optional("kmsKeyId", volume.kms_key.as_ref()),
        tag("attachmentSet", attachments.collect::<String>()),
        tag("tagSet", tags.collect::<String>()),
    ];
    tag("item", fields.concat())
}
