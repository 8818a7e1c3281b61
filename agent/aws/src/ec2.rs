//! Volumes, instances and routes.

use crate::Aws;
use agent_ports::fault::{Fault, Kind};
use agent_ports::names::{InstanceId, VolumeId};
use agent_ports::{
    Attachment, Capacity, Ec2, NetworkLimits, NewVolume, OtherInstance, PortResult, Route, RouteTable, Volume, arn,
};
use async_trait::async_trait;
use aws_sdk_ec2::types::{self, AttributeBooleanValue, Filter, InstanceAttributeName, Tag};
use ipnet::IpNet;

impl Aws {
    async fn volumes_by(&self, region: &str, filter: &str, values: &[String]) -> PortResult<Vec<Volume>> {
        let ec2 = &self.clients.ec2(region).await?;
        let filters = values
            .iter()
            .map(|value| Filter::builder().name(filter).values(value).build());
        let request = ec2
            .client
            .describe_volumes()
            .set_filters(Some(filters.collect()))
            .max_results(500);
        let mut pages = request.into_paginator().send();
        let mut volumes = Vec::new();
        while let Some(page) = pages.next().await {
            volumes.extend(
                self.finish(ec2, ("ec2:DescribeVolumes", "*"), page)?
                    .volumes()
                    .iter()
                    .filter_map(volume),
            );
        }
        Ok(volumes)
    }

    async fn instances_by(&self, region: &str, filter: &str, values: Vec<String>) -> PortResult<Vec<OtherInstance>> {
        let ec2 = &self.clients.ec2(region).await?;
        let filter = Filter::builder().name(filter).set_values(Some(values)).build();
        let request = ec2.client.describe_instances().filters(filter).max_results(1000);
        let mut pages = request.into_paginator().send();
        let mut instances = Vec::new();
        while let Some(page) = pages.next().await {
            let page = self.finish(ec2, ("ec2:DescribeInstances", "*"), page)?;
            let described = page
                .reservations()
                .iter()
                .flat_map(|reservation| reservation.instances());
            instances.extend(described.filter_map(instance));
        }
        Ok(instances)
    }
}

#[async_trait]
impl Ec2 for Aws {
    async fn volumes(&self, region: &str, tag_keys: &[String]) -> PortResult<Vec<Volume>> {
        self.volumes_by(region, "tag-key", tag_keys).await
    }

    async fn volume(&self, region: &str, id: &VolumeId) -> PortResult<Option<Volume>> {
        Ok(self.volumes_by(region, "volume-id", &[id.to_string()]).await?.pop())
    }

    async fn network_limits(&self, region: &str, instance_type: &str) -> PortResult<NetworkLimits> {
        const ACTION: &str = "ec2:DescribeInstanceTypes";
        let ec2 = &self.clients.ec2(region).await?;
        let result = ec2
            .client
            .describe_instance_types()
            .instance_types(instance_type.into())
            .send()
            .await;
        let limits = self
            .finish(ec2, (ACTION, "*"), result)?
            .instance_types()
            .first()
            .and_then(limits);
        limits.ok_or_else(|| {
            Fault::new(
                Kind::Rejected,
                ACTION,
                instance_type,
                "EC2 gives no network limits for it",
            )
        })
    }

    async fn attach(&self, region: &str, volume: &VolumeId, instance: &InstanceId, device: &str) -> PortResult<()> {
        let ec2 = &self.clients.ec2(region).await?;
        let request = ec2
            .client
            .attach_volume()
            .volume_id(&**volume)
            .instance_id(&**instance)
            .device(device);
        self.finish(
            ec2,
            ("ec2:AttachVolume", &arn::ec2(region, "volume", volume)),
            request.send().await,
        )
        .map(drop)
    }

    async fn detach(&self, region: &str, volume: &VolumeId, instance: &InstanceId) -> PortResult<()> {
        let ec2 = &self.clients.ec2(region).await?;
        let request = ec2.client.detach_volume().volume_id(&**volume).instance_id(&**instance);
        self.finish(
            ec2,
            ("ec2:DetachVolume", &arn::ec2(region, "volume", volume)),
            request.send().await,
        )
        .map(drop)
    }

    async fn tag(&self, region: &str, volume: &VolumeId, key: &str, value: &str) -> PortResult<()> {
        let ec2 = &self.clients.ec2(region).await?;
        let request = ec2
            .client
            .create_tags()
            .resources(&**volume)
            .tags(Tag::builder().key(key).value(value).build());
        self.finish(
            ec2,
            ("ec2:CreateTags", &arn::ec2(region, "volume", volume)),
            request.send().await,
        )
        .map(drop)
    }

    async fn untag(&self, region: &str, volume: &VolumeId, key: &str) -> PortResult<()> {
        let ec2 = &self.clients.ec2(region).await?;
        let request = ec2
            .client
            .delete_tags()
            .resources(&**volume)
            .tags(Tag::builder().key(key).build());
        let call = ("ec2:DeleteTags", &*arn::ec2(region, "volume", volume));
        self.finish(ec2, call, request.send().await).map(drop)
    }

    async fn create_volume(&self, region: &str, wanted: &NewVolume, token: &str) -> PortResult<VolumeId> {
        const ACTION: &str = "ec2:CreateVolume";
        let ec2 = &self.clients.ec2(region).await?;
        let tags = wanted
            .tags
            .iter()
            .map(|(key, value)| Tag::builder().key(key).value(value).build());
        let tags = types::TagSpecification::builder()
            .resource_type(types::ResourceType::Volume)
            .set_tags(Some(tags.collect()));
        let request = ec2
            .client
            .create_volume()
            .client_token(token)
            .availability_zone(&wanted.zone)
            .volume_type(wanted.capacity.kind.as_str().into())
            .size(wanted.capacity.gib)
            .set_iops(wanted.capacity.iops)
            .set_throughput(wanted.capacity.throughput)
            .encrypted(true)
            .kms_key_id(&wanted.kms_key)
            .tag_specifications(tags.build());
        let made = self.finish(ec2, (ACTION, &arn::ec2(region, "volume", "*")), request.send().await)?;
        let id = made.volume_id().and_then(|id| id.parse().ok());
        id.ok_or_else(|| Fault::new(Kind::Server, ACTION, &wanted.zone, "EC2 gives no id for the new volume"))
    }

    async fn instances(&self, region: &str, ids: &[InstanceId]) -> PortResult<Vec<OtherInstance>> {
        let mut instances = Vec::new();
        // By filter, which takes 200 values. Asked for directly, one unknown id fails the whole call.
        for ids in ids.chunks(200) {
            let ids = ids.iter().map(|id| id.to_string()).collect();
            instances.extend(self.instances_by(region, "instance-id", ids).await?);
        }
        Ok(instances)
    }

    async fn tagged_instances(&self, region: &str, tag_key: &str) -> PortResult<Vec<OtherInstance>> {
        self.instances_by(region, "tag-key", vec![tag_key.into()]).await
    }

    async fn assign_ipv6_prefix(&self, region: &str, interface: &str) -> PortResult<()> {
        let ec2 = &self.clients.ec2(region).await?;
        let result = ec2
            .client
            .assign_ipv6_addresses()
            .network_interface_id(interface)
            .ipv6_prefix_count(1)
            .send()
            .await;
        self.finish(
            ec2,
            (
                "ec2:AssignIpv6Addresses",
                &arn::ec2(region, "network-interface", interface),
            ),
            result,
        )
        .map(drop)
    }

    async fn checks_addresses(&self, region: &str, instance: &InstanceId) -> PortResult<bool> {
        let ec2 = &self.clients.ec2(region).await?;
        let request = ec2.client.describe_instance_attribute().instance_id(&**instance);
        let result = request.attribute(InstanceAttributeName::SourceDestCheck).send().await;
        let reply = self.finish(
            ec2,
            ("ec2:DescribeInstanceAttribute", &arn::ec2(region, "instance", instance)),
            result,
        )?;
        Ok(reply.source_dest_check().and_then(|check| check.value()) != Some(false))
    }

    async fn stop_checking_addresses(&self, region: &str, instance: &InstanceId) -> PortResult<()> {
        let ec2 = &self.clients.ec2(region).await?;
        let request = ec2.client.modify_instance_attribute().instance_id(&**instance);
        let result = request
            .source_dest_check(AttributeBooleanValue::builder().value(false).build())
            .send()
            .await;
        self.finish(
            ec2,
            ("ec2:ModifyInstanceAttribute", &arn::ec2(region, "instance", instance)),
            result,
        )
        .map(drop)
    }

    async fn route_tables(&self, region: &str, tag_key: &str) -> PortResult<Vec<RouteTable>> {
        let ec2 = &self.clients.ec2(region).await?;
        let mut tables = Vec::new();
        let filter = Filter::builder().name("tag-key").values(tag_key).build();
        let mut pages = ec2
            .client
            .describe_route_tables()
            .filters(filter)
            .max_results(100)
            .into_paginator()
            .send();
        while let Some(page) = pages.next().await {
            tables.extend(
                self.finish(ec2, ("ec2:DescribeRouteTables", "*"), page)?
                    .route_tables()
                    .iter()
                    .filter_map(table),
            );
        }
        Ok(tables)
    }

    async fn create_route(&self, region: &str, table: &str, destination: IpNet, interface: &str) -> PortResult<()> {
        let ec2 = &self.clients.ec2(region).await?;
        let request = ec2
            .client
            .create_route()
            .route_table_id(table)
            .network_interface_id(interface);
        let request = match destination {
            IpNet::V4(range) => request.destination_cidr_block(range.to_string()),
            IpNet::V6(range) => request.destination_ipv6_cidr_block(range.to_string()),
        };
        self.finish(
            ec2,
            ("ec2:CreateRoute", &arn::ec2(region, "route-table", table)),
            request.send().await,
        )
        .map(drop)
    }

    async fn delete_route(&self, region: &str, table: &str, destination: IpNet) -> PortResult<()> {
        let ec2 = &self.clients.ec2(region).await?;
        let request = ec2.client.delete_route().route_table_id(table);
        let request = match destination {
            IpNet::V4(range) => request.destination_cidr_block(range.to_string()),
            IpNet::V6(range) => request.destination_ipv6_cidr_block(range.to_string()),
        };
        self.finish(
            ec2,
            ("ec2:DeleteRoute", &arn::ec2(region, "route-table", table)),
            request.send().await,
        )
        .map(drop)
    }
}

fn limits(kind: &types::InstanceTypeInfo) -> Option<NetworkLimits> {
    let network = kind.network_info()?;
    let card = network
        .network_cards()
        .iter()
        .find(|card| card.network_card_index() == network.default_network_card_index());
    let interfaces = card
        .and_then(|card| card.maximum_network_interfaces())
        .or(network.maximum_network_interfaces())?;
    let ipv4_per_interface = network.ipv4_addresses_per_interface()?.try_into().ok()?;
    Some(NetworkLimits {
        interfaces: interfaces.try_into().ok()?,
        ipv4_per_interface,
    })
}

fn instance(instance: &types::Instance) -> Option<OtherInstance> {
    let is_primary = |interface: &&types::InstanceNetworkInterface| {
        interface
            .attachment()
            .is_some_and(|at| at.device_index() == Some(0) && at.network_card_index().unwrap_or(0) == 0)
    };
    let primary = instance.network_interfaces().iter().find(is_primary);
    let ipv6 = instance
        .ipv6_address()
        .or_else(|| primary?.ipv6_addresses().first()?.ipv6_address());
    Some(OtherInstance {
        id: instance.instance_id()?.parse().ok()?,
        state: instance.state()?.name()?.as_str().into(),
        addresses: instance
            .private_ip_address()
            .into_iter()
            .chain(ipv6)
            .filter_map(|address| address.parse().ok())
            .collect(),
        interface: primary
            .and_then(|interface| interface.network_interface_id())
            .map(String::from),
        vpc: instance.vpc_id().map(String::from),
        private_dns_name: instance
            .private_dns_name()
            .filter(|name| !name.is_empty())
            .map(String::from),
    })
}

fn table(table: &types::RouteTable) -> Option<RouteTable> {
    let route = |route: &types::Route| {
        Some(Route {
            destination: route
                .destination_cidr_block()
                .or(route.destination_ipv6_cidr_block())?
                .parse()
                .ok()?,
            interface: route.network_interface_id().map(String::from),
            instance: route.instance_id().map(String::from),
            blackhole: route.state() == Some(&types::RouteState::Blackhole),
        })
    };
    Some(RouteTable {
        id: table.route_table_id()?.into(),
        routes: table.routes().iter().filter_map(route).collect(),
    })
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
        tags: volume
            .tags()
            .iter()
            .map(|tag| (text(tag.key()), text(tag.value())))
            .collect(),
        attachments: volume.attachments().iter().map(attachment).collect(),
        capacity: capacity(volume).unwrap_or_default(),
    })
}

fn capacity(volume: &types::Volume) -> Option<Capacity> {
    let kind = volume.volume_type()?.as_str();
    Some(Capacity {
        kind: kind.into(),
        gib: volume.size()?,
        // EC2 gives gp2's too, and refuses to be given them.
        iops: volume.iops().filter(|_| ["gp3", "io1", "io2"].contains(&kind)),
        throughput: volume.throughput().filter(|_| kind == "gp3"),
    })
}
