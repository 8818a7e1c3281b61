//! The calls of AWS, as one caller may make them. The simulation and the lab both come through here.

use super::iam::Context;
use super::{ACCOUNT, Api, ApiError, Cloud, REGION, ROLE, SCALING_GROUP};
use crate::sha256_hex;
use agent_ports::names::{InstanceId, VolumeId};
use agent_ports::{
    Condition, NetworkLimits, NewVolume, Object, OtherInstance, RecordChange, RecordSet, RouteTable, Scaled, Volume,
    Zone, arn,
};
use ipnet::IpNet;

/// The caller who is not an instance, and may do anything.
pub const OPERATOR: &str = "operator";

/// Before `operator`, `ci`, `reader` or `login`, it names a caller who has that policy of `agent iam-policy --for`.
pub const PERSON: &str = "person-";

pub struct Caller<'a> {
    cloud: &'a mut Cloud,
    id: &'a str,
}

fn ec2_arn(kind: &str, id: &str) -> String {
    arn::ec2(REGION, kind, id).replace('*', ACCOUNT)
}

fn zone_arn(id: &str) -> String {
    arn::route53(REGION, &format!("hostedzone/{id}"))
}

fn key(name: &str, values: impl IntoIterator<Item = impl ToString>) -> (String, Vec<String>) {
    (name.into(), values.into_iter().map(|value| value.to_string()).collect())
}

impl Cloud {
    pub fn caller<'a>(&'a mut self, id: &'a str) -> Caller<'a> {
        Caller { cloud: self, id }
    }
}

impl Caller<'_> {
    fn may(&self, action: &str, resource: &str, keys: impl IntoIterator<Item = (String, Vec<String>)>) -> Api<()> {
        let mut context = Context::from_iter(keys);
        context.extend([key("ec2:SourceInstanceARN", [ec2_arn("instance", self.id)])]);
        context.extend([key("aws:userid", [self.user_id()])]);
        let group = self
            .cloud
            .instances
            .get(self.id)
            .map(|instance| instance.group.as_str());
        let role = group.or(self.id.starts_with(PERSON).then_some(self.id));
        if self.id == OPERATOR || role.is_some_and(|role| self.cloud.iam.allows(role, action, resource, &context)) {
            return Ok(());
        }
        let code = if action.starts_with("ec2:") {
            "UnauthorizedOperation"
        } else {
            "AccessDenied"
        };
        Err(ApiError::new(
            403,
            code,
            format!("User {ROLE} is not authorized to perform: {action} on resource: {resource}"),
        ))
    }

    pub fn user_id(&self) -> String {
        format!("AROAEXAMPLE:{}", self.id)
    }

    fn may_on_instance(&self, action: &str, id: &str, more: Option<(String, Vec<String>)>) -> Api<()> {
        self.may(
            action,
            &ec2_arn("instance", id),
            [key("ec2:InstanceID", [id])].into_iter().chain(more),
        )
    }

    fn may_on_volume(&mut self, action: &str, id: &str, more: Option<(String, Vec<String>)>) -> Api<Volume> {
        let volume = self.cloud.ec2.find(id)?;
        let tags = volume
            .tags
            .iter()
            .map(|(name, value)| key(&format!("ec2:ResourceTag/{name}"), [value]));
        self.may(action, &ec2_arn("volume", id), tags.chain(more))
            .map(|()| volume)
    }

    fn may_use_key(&self, action: &str, kms_key: Option<&str>) -> Api<()> {
        kms_key.map_or(Ok(()), |it| {
            self.may(
                action,
                it,
                [key("kms:ViaService", [format!("s3.{REGION}.amazonaws.com")])],
            )
        })
    }

    /// `path` is `bucket/key`.
    pub fn get_object(&self, path: &str) -> Api<Object> {
        self.may("s3:GetObject", &arn::s3(REGION, path), [])?;
        if !self.cloud.objects.contains_key(path) {
            self.may(
                "s3:ListBucket",
                &arn::s3(REGION, path.split('/').next().unwrap_or_default()),
                [],
            )?;
        }
        self.may_use_key("kms:Decrypt", self.cloud.encrypted.get(path).map(String::as_str))?;
        self.cloud.object(path).map(|bytes| Object {
            version: format!("\"{:.32}\"", sha256_hex(&bytes)),
            bytes,
        })
    }

    pub fn get_version(&self, path: &str, id: &str) -> Api<Option<Object>> {
        self.may("s3:GetObjectVersion", &arn::s3(REGION, path), [])?;
        let bytes = id
            .parse()
            .ok()
            .and_then(|number: usize| self.cloud.configs.get(number))
            .cloned();
        Ok(bytes.filter(|_| path.ends_with("/cluster.toml")).map(|bytes| Object {
            version: sha256_hex(&bytes),
            bytes,
        }))
    }

    pub fn put_object(&mut self, path: &str, body: &[u8], condition: Condition, kms_key: Option<&str>) -> Api<()> {
        self.may("s3:PutObject", &arn::s3(REGION, path), [])?;
        self.may_use_key("kms:GenerateDataKey", kms_key)?;
        let holds = match condition {
            Condition::Always => true,
            Condition::Absent => !self.cloud.objects.contains_key(path),
            Condition::Unchanged(version) => self.get_object(path)?.version == version,
        };
        if !holds {
            return Err(ApiError::new(
                412,
                "PreconditionFailed",
                "At least one of the pre-conditions did not hold",
            ));
        }
        self.cloud.put(path, body.into());
        self.cloud
            .encrypted
            .extend(kms_key.map(|key| (path.into(), key.into())));
        Ok(())
    }

    pub fn delete_object(&mut self, path: &str) -> Api<()> {
        self.may("s3:DeleteObject", &arn::s3(REGION, path), [])
            .map(|()| _ = self.cloud.objects.remove(path))
    }

    pub fn list_objects(&self, bucket: &str, prefix: &str) -> Api<Vec<String>> {
        self.may("s3:ListBucket", &arn::s3(REGION, bucket), [key("s3:prefix", [prefix])])?;
        let keys = self
            .cloud
            .objects
            .keys()
            .filter_map(|path| path.strip_prefix(bucket)?.strip_prefix('/'));
        Ok(keys.filter(|key| key.starts_with(prefix)).map(String::from).collect())
    }

    pub fn volumes(&mut self, tag_keys: &[String]) -> Api<Vec<Volume>> {
        self.may("ec2:DescribeVolumes", "*", [])
            .map(|()| self.cloud.ec2.describe(tag_keys))
    }

    pub fn volume(&mut self, id: &str) -> Api<Option<Volume>> {
        Ok(self.volumes(&[])?.into_iter().find(|volume| *volume.id == *id))
    }

    /// Every instance is an m5.large.
    pub fn network_limits(&self) -> Api<NetworkLimits> {
        self.may("ec2:DescribeInstanceTypes", "*", []).map(|()| NetworkLimits {
            interfaces: 3,
            ipv4_per_interface: 10,
        })
    }

    pub fn scaled(&self, instance: &str) -> Api<Option<Scaled>> {
        self.may("autoscaling:DescribeAutoScalingInstances", "*", [])?;
        Ok(self.cloud.scaling_state(instance).map(|state| Scaled {
            group: SCALING_GROUP.into(),
            state: state.into(),
        }))
    }

    /// Whoever plays Auto Scaling sees to the rest.
    pub fn terminate_in_group(&mut self, instance: &str) -> Api<()> {
        let tags = self
            .cloud
            .vpc
            .tags
            .iter()
            .map(|name| key(&format!("autoscaling:ResourceTag/{name}"), ["owned"]));
        self.may(
            "autoscaling:TerminateInstanceInAutoScalingGroup",
            &arn::scaling_group(REGION, SCALING_GROUP),
            tags,
        )?;
        let unknown = || {
            ApiError::new(
                400,
                "ValidationError",
                "Instance Id not found - No managed instance found",
            )
        };
        self.cloud.scaling_state(instance).ok_or_else(unknown)?;
        self.cloud.scale(instance, "Terminated", None);
        Ok(())
    }

    /// A heartbeat or a completion. Returns whether that hook held the instance.
    pub fn answer_hook(&mut self, action: &str, group: &str, hook: &str, instance: &str) -> Api<bool> {
        let tags = self
            .cloud
            .vpc
            .tags
            .iter()
            .map(|name| key(&format!("autoscaling:ResourceTag/{name}"), ["owned"]));
        self.may(action, &arn::scaling_group(REGION, group), tags)?;
        Ok((group == SCALING_GROUP || group.ends_with(super::CLUSTER))
            && self
                .cloud
                .answer_hook(instance, hook, action.ends_with("CompleteLifecycleAction")))
    }

    pub fn attach(&mut self, volume: &str, instance: &str, device: &str) -> Api<()> {
        self.may_on_instance("ec2:AttachVolume", instance, None)?;
        if let Some(kms_key) = self.may_on_volume("ec2:AttachVolume", volume, None)?.kms_key {
            let granted = self.may("kms:CreateGrant", &kms_key, [key("kms:GrantIsForAWSResource", [true])]);
            // EBS User Guide, "Requirements for Amazon EBS encryption".
            let uses = [
                "kms:Decrypt",
                "kms:DescribeKey",
                "kms:GenerateDataKeyWithoutPlaintext",
                "kms:ReEncrypt*",
            ];
            let through_ec2 = || [key("kms:ViaService", [format!("ec2.{REGION}.amazonaws.com")])];
            let usable = uses
                .iter()
                .try_for_each(|action| self.may(action, &kms_key, through_ec2()));
            granted
                .and(usable)
                .map_err(|_| ApiError::new(400, "CustomerKeyHasBeenRevoked", "The key was revoked"))?;
        }
        self.cloud.attach(volume, instance, device)
    }

    pub fn detach(&mut self, volume: &str, instance: &str) -> Api<()> {
        self.may_on_instance("ec2:DetachVolume", instance, None)?;
        self.may_on_volume("ec2:DetachVolume", volume, None)?;
        self.cloud.ec2.detach(volume, instance)
    }

    pub fn tag(&mut self, volume: &str, name: &str, value: &str) -> Api<()> {
        self.may_on_volume("ec2:CreateTags", volume, Some(key("aws:TagKeys", [name])))?;
        self.cloud.ec2.tag(volume, name, value)
    }

    pub fn untag(&mut self, volume: &str, name: &str) -> Api<()> {
        self.may_on_volume("ec2:DeleteTags", volume, Some(key("aws:TagKeys", [name])))?;
        self.cloud.ec2.untag(volume, name)
    }

    pub fn create_volume(&mut self, wanted: &NewVolume, token: &str) -> Api<VolumeId> {
        let tags = wanted
            .tags
            .iter()
            .map(|(name, value)| key(&format!("aws:RequestTag/{name}"), [value]));
        self.may("ec2:CreateVolume", &ec2_arn("volume", "*"), tags)?;
        self.may(
            "ec2:CreateTags",
            &ec2_arn("volume", "*"),
            [key("ec2:CreateAction", ["CreateVolume"])],
        )?;
        self.cloud.ec2.create_once(wanted, token)
    }

    pub fn instances(&self, ids: &[InstanceId]) -> Api<Vec<OtherInstance>> {
        self.may("ec2:DescribeInstances", "*", [])?;
        Ok(ids.iter().filter_map(|id| self.cloud.describe_instance(id)).collect())
    }

    /// Every instance has the tags of the VPC.
    pub fn tagged_instances(&self, tag_key: &str) -> Api<Vec<OtherInstance>> {
        let is_tagged = self.cloud.vpc.tags.iter().any(|tag| tag == tag_key);
        let ids = self.cloud.instances.keys().filter(|_| is_tagged);
        self.instances(&Vec::from_iter(ids.filter_map(|id| id.parse().ok())))
    }

    pub fn assign_ipv6_prefix(&mut self, interface: &str) -> Api<()> {
        self.may("ec2:AssignIpv6Addresses", &ec2_arn("network-interface", interface), [])?;
        self.cloud
            .instances
            .get_mut(&interface.replace("eni-", "i-"))
            .unwrap()
            .ipv6_prefixes += 1;
        Ok(())
    }

    pub fn checks_addresses(&self, instance: &str) -> Api<bool> {
        self.may_on_instance("ec2:DescribeInstanceAttribute", instance, None)?;
        Ok(self.cloud.instances[instance].checks_addresses)
    }

    pub fn set_address_check(&mut self, instance: &str, on: bool) -> Api<()> {
        self.may_on_instance(
            "ec2:ModifyInstanceAttribute",
            instance,
            Some(key("ec2:Attribute/SourceDestCheck", [on])),
        )?;
        // hashicorp/terraform-provider-aws, issue 7107.
        if self.cloud.instances[instance].network_interfaces > 1 {
            let message = format!(
                "There are multiple interfaces attached to instance '{instance}'. Please specify an interface ID for the operation instead."
            );
            return Err(ApiError::new(400, "InvalidInstanceID", message));
        }
        self.cloud.instances.get_mut(instance).unwrap().checks_addresses = on;
        Ok(())
    }

    pub fn route_tables(&self, tag_key: &str) -> Api<Vec<RouteTable>> {
        self.may("ec2:DescribeRouteTables", "*", [])?;
        Ok(Vec::from_iter(
            self.cloud
                .vpc
                .tags
                .iter()
                .any(|tag| tag == tag_key)
                .then(|| self.cloud.route_table()),
        ))
    }

    fn may_on_table(&self, action: &str, table: &str) -> Api<()> {
        let tags = self
            .cloud
            .vpc
            .tags
            .iter()
            .map(|name| key(&format!("ec2:ResourceTag/{name}"), ["owned"]));
        self.may(action, &ec2_arn("route-table", table), tags)
    }

    pub fn create_route(&mut self, table: &str, destination: IpNet, interface: &str) -> Api<()> {
        self.may_on_table("ec2:CreateRoute", table)?;
        self.cloud.add_route(destination, interface)
    }

    pub fn delete_route(&mut self, table: &str, destination: IpNet) -> Api<()> {
        self.may_on_table("ec2:DeleteRoute", table)?;
        let absent = || ApiError::new(400, "InvalidRoute.NotFound", format!("no route for {destination}"));
        self.cloud.vpc.routes.remove(&destination).map(drop).ok_or_else(absent)
    }

    pub fn zones_from(&mut self, name: &str) -> Api<Vec<Zone>> {
        self.may("route53:ListHostedZonesByName", "*", [])?;
        self.cloud.route53.zones_from(name)
    }

    pub fn zone(&mut self, id: &str) -> Api<Zone> {
        self.may("route53:GetHostedZone", &zone_arn(id), [])?;
        Ok(self.cloud.route53.zone(id)?.zone.clone())
    }

    pub fn page(&mut self, id: &str, from: [&str; 3], size: usize) -> Api<(Vec<RecordSet>, Option<RecordSet>)> {
        self.may("route53:ListResourceRecordSets", &zone_arn(id), [])?;
        self.cloud.route53.page(id, from, size)
    }

    pub fn change(&mut self, id: &str, changes: &[RecordChange]) -> Api<String> {
        let sets = || {
            changes
                .iter()
                .map(|(RecordChange::Create(set) | RecordChange::Delete(set))| set)
        };
        let names = key(
            "route53:ChangeResourceRecordSetsNormalizedRecordNames",
            sets().map(|set| &set.name),
        );
        let kinds = key(
            "route53:ChangeResourceRecordSetsRecordTypes",
            sets().map(|set| &set.kind),
        );
        self.may("route53:ChangeResourceRecordSets", &zone_arn(id), [names, kinds])?;
        self.cloud.route53.change(id, changes)
    }

    pub fn is_in_sync(&mut self, change: &str) -> Api<bool> {
        self.may(
            "route53:GetChange",
            &arn::route53(REGION, &format!("change/{change}")),
            [],
        )?;
        self.cloud.route53.is_in_sync(change)
    }
}
