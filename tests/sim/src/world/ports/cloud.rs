//! AWS.

use super::{SimPorts, local_error};
use crate::cloud::{Api, Caller};
use agent_ports::fault::{Fault, Kind};
use agent_ports::names::{DnsName, InstanceId, VolumeId, ZoneId};
use agent_ports::{Secret, *};
use async_trait::async_trait;
use ipnet::IpNet;
use std::time::SystemTime;

impl SimPorts {
    async fn ask<T>(&self, action: &str, target: &str, work: impl FnOnce(&mut Caller) -> Api<T>) -> PortResult<T> {
        self.aws(action, target, |state| work(&mut state.cloud.caller(&self.instance)))
            .await
    }
}

fn path(bucket: Bucket, key: &str) -> (String, String) {
    let path = format!("{}/{key}", bucket.name);
    (arn::s3(bucket.region, &path), path)
}

#[async_trait]
impl Metadata for SimPorts {
    async fn get(&self, path: &str) -> PortResult<Option<Vec<u8>>> {
        self.call("metadata:Get", path, |state| {
            Ok(state.cloud.instances[&self.instance].metadata(path))
        })
        .await
    }

    async fn time(&self) -> PortResult<SystemTime> {
        self.call("metadata:GetTime", "", |state| Ok(state.now() - state.clock_step))
            .await
    }
}

#[async_trait]
impl S3 for SimPorts {
    async fn get(&self, bucket: Bucket<'_>, key: &str) -> PortResult<Option<Object>> {
        let (arn, path) = path(bucket, key);
        match self.ask("s3:GetObject", &arn, |it| it.get_object(&path)).await {
            Err(fault) if fault.code == "NoSuchKey" => Ok(None),
            Ok(object) if object.bytes.len() > 4 << 20 => Err(Fault::new(
                Kind::Rejected,
                "s3:GetObject",
                arn,
                "the object is larger than the limit of 4 MiB",
            )),
            other => other.map(Some),
        }
    }

    async fn get_version(&self, bucket: Bucket<'_>, key: &str, id: &str) -> PortResult<Option<Object>> {
        let (arn, path) = path(bucket, key);
        self.ask("s3:GetObjectVersion", &arn, |it| it.get_version(&path, id))
            .await
    }

    async fn put(&self, bucket: Bucket<'_>, key: &str, body: &[u8], condition: Condition<'_>) -> PortResult<bool> {
        let (arn, path) = path(bucket, key);
        let put = self.aws("s3:PutObject", &arn, |state| {
            state.check_put(&self.instance, &path, condition);
            state.check_contents(&self.instance, &path, body);
            state
                .cloud
                .caller(&self.instance)
                .put_object(&path, body, condition, bucket.kms_key)
        });
        match put.await {
            Err(fault) if ["PreconditionFailed", "NoSuchKey"].contains(&fault.code.as_str()) => Ok(false),
            other => other.map(|()| true),
        }
    }

    async fn list(&self, bucket: Bucket<'_>, prefix: &str) -> PortResult<Vec<String>> {
        self.ask("s3:ListBucket", &arn::s3(bucket.region, bucket.name), |it| {
            it.list_objects(bucket.name, prefix)
        })
        .await
    }

    async fn delete(&self, bucket: Bucket<'_>, key: &str) -> PortResult<()> {
        let (arn, path) = path(bucket, key);
        self.ask("s3:DeleteObject", &arn, |it| it.delete_object(&path)).await
    }

    async fn upload(&self, bucket: Bucket<'_>, key: &str, from: &str) -> PortResult<()> {
        let file = self
            .on_host("files:Get", from, |state, id| {
                state.read_file(id, from)?.ok_or("No such file".into())
            })
            .await?;
        self.put(bucket, key, &file.bytes, Condition::Always).await.map(drop)
    }

    async fn download(&self, bucket: Bucket<'_>, key: &str, to: &str) -> PortResult<()> {
        let (arn, path) = path(bucket, key);
        let object = self.ask("s3:GetObject", &arn, |it| it.get_object(&path)).await?;
        self.call("files:Write", to, |state| {
            state
                .write_file(&self.instance, to, Content::private(object.bytes))
                .map_err(local_error)
        })
        .await
    }
}

#[async_trait]
impl Ec2 for SimPorts {
    async fn volumes(&self, _: &str, tag_keys: &[String]) -> PortResult<Vec<Volume>> {
        self.ask("ec2:DescribeVolumes", "*", |it| it.volumes(tag_keys)).await
    }

    async fn volume(&self, _: &str, id: &VolumeId) -> PortResult<Option<Volume>> {
        self.ask("ec2:DescribeVolumes", "*", |it| it.volume(id)).await
    }

    async fn network_limits(&self, _: &str, _: &str) -> PortResult<NetworkLimits> {
        self.ask("ec2:DescribeInstanceTypes", "*", |it| it.network_limits())
            .await
    }

    async fn attach(&self, region: &str, volume: &VolumeId, instance: &InstanceId, device: &str) -> PortResult<()> {
        self.aws("ec2:AttachVolume", &arn::ec2(region, "volume", volume), |state| {
            state.cloud.caller(&self.instance).attach(volume, instance, device)?;
            state.check_attach(&self.instance, volume);
            Ok(())
        })
        .await
    }

    async fn detach(&self, region: &str, volume: &VolumeId, instance: &InstanceId) -> PortResult<()> {
        self.aws("ec2:DetachVolume", &arn::ec2(region, "volume", volume), |state| {
            state.check_detach(&self.instance, volume, instance);
            state.cloud.caller(&self.instance).detach(volume, instance)
        })
        .await
    }

    async fn tag(&self, region: &str, volume: &VolumeId, key: &str, value: &str) -> PortResult<()> {
        self.ask("ec2:CreateTags", &arn::ec2(region, "volume", volume), |it| {
            it.tag(volume, key, value)
        })
        .await
    }

    async fn untag(&self, region: &str, volume: &VolumeId, key: &str) -> PortResult<()> {
        self.ask("ec2:DeleteTags", &arn::ec2(region, "volume", volume), |caller| {
            caller.untag(volume, key)
        })
        .await
    }

    async fn create_volume(&self, _: &str, wanted: &NewVolume, token: &str) -> PortResult<VolumeId> {
        self.ask("ec2:CreateVolume", &wanted.zone, |caller| {
            caller.create_volume(wanted, token)
        })
        .await
    }

    async fn instances(&self, _: &str, ids: &[InstanceId]) -> PortResult<Vec<OtherInstance>> {
        self.ask("ec2:DescribeInstances", "*", |it| it.instances(ids)).await
    }

    async fn tagged_instances(&self, _: &str, tag_key: &str) -> PortResult<Vec<OtherInstance>> {
        self.ask("ec2:DescribeInstances", "*", |caller| caller.tagged_instances(tag_key))
            .await
    }

    async fn assign_ipv6_prefix(&self, region: &str, interface: &str) -> PortResult<()> {
        let resource = arn::ec2(region, "network-interface", interface);
        self.ask("ec2:AssignIpv6Addresses", &resource, |it| {
            it.assign_ipv6_prefix(interface)
        })
        .await
    }

    async fn checks_addresses(&self, region: &str, id: &InstanceId) -> PortResult<bool> {
        self.ask(
            "ec2:DescribeInstanceAttribute",
            &arn::ec2(region, "instance", id),
            |it| it.checks_addresses(id),
        )
        .await
    }

    async fn stop_checking_addresses(&self, region: &str, id: &InstanceId) -> PortResult<()> {
        self.ask("ec2:ModifyInstanceAttribute", &arn::ec2(region, "instance", id), |it| {
            it.set_address_check(id, false)
        })
        .await
    }

    async fn route_tables(&self, _: &str, tag_key: &str) -> PortResult<Vec<RouteTable>> {
        self.ask("ec2:DescribeRouteTables", "*", |it| it.route_tables(tag_key))
            .await
    }

    async fn create_route(&self, region: &str, table: &str, destination: IpNet, interface: &str) -> PortResult<()> {
        self.ask("ec2:CreateRoute", &arn::ec2(region, "route-table", table), |it| {
            it.create_route(table, destination, interface)
        })
        .await
    }

    async fn delete_route(&self, region: &str, table: &str, destination: IpNet) -> PortResult<()> {
        self.ask("ec2:DeleteRoute", &arn::ec2(region, "route-table", table), |it| {
            it.delete_route(table, destination)
        })
        .await
    }
}

/// The signature is a pretence. Guests and AWS' own signer check the real one.
#[async_trait]
impl Sts for SimPorts {
    async fn user_id(&self, _: &str) -> PortResult<String> {
        self.ask("sts:GetCallerIdentity", "*", |caller| Ok(caller.user_id()))
            .await
    }

    async fn signed_url(&self, _: &str, header: (&str, &str), _: SystemTime) -> PortResult<Secret> {
        self.aws("sts:GetCallerIdentity", "*", |_| Ok(Secret::new(header.1)))
            .await
    }

    async fn signed_headers(&self, _: &str, header: (&str, &str), _: SystemTime) -> PortResult<Vec<(String, Secret)>> {
        self.aws("sts:GetCallerIdentity", "*", |_| {
            Ok(vec![(header.0.into(), Secret::new(header.1))])
        })
        .await
    }
}

#[async_trait]
impl AutoScaling for SimPorts {
    async fn instance(&self, _: &str, id: &InstanceId) -> PortResult<Option<Scaled>> {
        self.ask("autoscaling:DescribeAutoScalingInstances", "*", |it| it.scaled(id))
            .await
    }

    async fn terminate(&self, _: &str, id: &InstanceId) -> PortResult<()> {
        self.aws("autoscaling:TerminateInstanceInAutoScalingGroup", id, |state| {
            state.check_termination(id);
            state.cloud.caller(&self.instance).terminate_in_group(id)
        })
        .await
    }

    async fn heartbeat(&self, region: &str, Hook { group, name, instance }: Hook<'_>) -> PortResult<bool> {
        let action = "autoscaling:RecordLifecycleActionHeartbeat";
        self.ask(action, &arn::scaling_group(region, group), |it| {
            it.answer_hook(action, group, name, instance)
        })
        .await
    }

    async fn complete(&self, region: &str, Hook { group, name, instance }: Hook<'_>) -> PortResult<bool> {
        let action = "autoscaling:CompleteLifecycleAction";
        self.aws(action, &arn::scaling_group(region, group), |state| {
            state.check_completion(instance, name);
            state
                .cloud
                .caller(&self.instance)
                .answer_hook(action, group, name, instance)
        })
        .await
    }
}

#[async_trait]
impl Route53 for SimPorts {
    async fn zones_named(&self, _: &str, name: &DnsName) -> PortResult<Vec<Zone>> {
        let zones = self
            .ask("route53:ListHostedZonesByName", "*", |it| it.zones_from(name))
            .await?;
        let bare = |zone| Zone {
            name_servers: Vec::new(),
            vpcs: Vec::new(),
            ..zone
        };
        Ok(zones.into_iter().filter(|zone| zone.name == **name).map(bare).collect())
    }

    async fn zone(&self, _: &str, id: &ZoneId) -> PortResult<Zone> {
        self.ask("route53:GetHostedZone", id, |it| it.zone(id)).await
    }

    async fn records(&self, _: &str, zone: &ZoneId, name: &DnsName) -> PortResult<Vec<RecordSet>> {
        let (sets, _) = self
            .ask("route53:ListResourceRecordSets", zone, |it| {
                it.page(zone, [name, "", ""], 8)
            })
            .await?;
        Ok(sets.into_iter().filter(|set| set.name == **name).collect())
    }

    async fn change(&self, region: &str, zone: &ZoneId, changes: &[RecordChange]) -> PortResult<String> {
        self.aws(
            "route53:ChangeResourceRecordSets",
            &arn::route53(region, &format!("hostedzone/{zone}")),
            |state| {
                changes
                    .iter()
                    .for_each(|change| state.check_record(&self.instance, change));
                state.cloud.caller(&self.instance).change(zone, changes)
            },
        )
        .await
    }

    async fn is_in_sync(&self, _: &str, change: &str) -> PortResult<bool> {
        self.ask("route53:GetChange", change, |it| it.is_in_sync(change)).await
    }
}
