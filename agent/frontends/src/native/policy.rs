//! The least IAM policy for a group.

use super::statements::{VOLUME_KEY_ACTIONS, literal, only_through_s3, statement};
use super::{CloudProvider, ClusterConfig, Group, Role};
use crate::native;
use agent_clients::etcd::{Roster, backups};
use agent_clients::rollout::{Gate, Order, PassedConfig};
use agent_clients::{join_requests, tasks, versions};
use agent_model::store_layout::{self, StoreUrl};
use agent_model::values::{Download, Selector};
use agent_model::{etcd_names, marks};
use agent_ports::names::GroupName;
use agent_ports::partition;
use serde_json::{Value, json};

/// IAM fills in the ARN of the instance that calls.
const OWN_ARN: &str = "${ec2:SourceInstanceARN}";

/// `region` only selects the partition. Unless the config says otherwise, the agent runs the control plane.
pub fn for_group(config: &ClusterConfig, (name, group): (&GroupName, &Group), store: &StoreUrl, region: &str) -> Value {
    let managed = config.is_managed().unwrap_or(true);
    let mut policy = Policy {
        config,
        partition: partition(region),
        holds_slot: config.runs_etcd(group),
        uses_etcd: managed && group.role != Role::Worker,
        serves_api: managed && group.role == Role::ControlPlane,
        asks_for_certificates: managed && group.role == Role::Worker,
        statements: Vec::new(),
    };
    if let StoreUrl::S3 { bucket, prefix } = store {
        policy.store(name, group, bucket, prefix);
    }
    policy.copy_of_backups();
    policy.volumes(group);
    policy.data_volumes(group);
    policy.network(group);
    policy.records(group);
    policy.extras(group);
    json!({ "Version": "2012-10-17", "Statement": policy.statements })
}

struct Policy<'a> {
    config: &'a ClusterConfig,
    partition: &'static str,
    holds_slot: bool,
    uses_etcd: bool,
    serves_api: bool,
    asks_for_certificates: bool,
    statements: Vec<Value>,
}

/// The items whose condition holds.
fn wanted<T, const N: usize>(items: [(bool, T); N]) -> Vec<T> {
    items
        .into_iter()
        .filter_map(|(is_wanted, item)| is_wanted.then_some(item))
        .collect()
}

fn own_tags() -> Value {
    json!({ "aws:TagKeys": [marks::PLANNED_TAG, marks::USED_TAG] })
}

impl Policy<'_> {
    fn allow(&mut self, sid: &str, actions: &[&str], resources: impl IntoIterator<Item = String>, condition: Value) {
        self.statements.extend(statement(sid, actions, resources, condition));
    }

    fn ec2(&self, kind: &str) -> String {
        format!("arn:{}:ec2:*:*:{kind}/*", self.partition)
    }

    fn only_itself(&self) -> Value {
        json!({ "ArnLike": { "ec2:SourceInstanceARN": self.ec2("instance").replace("/*", "/${ec2:InstanceID}") } })
    }

    fn is_etcd_member(&self) -> bool {
        self.holds_slot && self.uses_etcd
    }

    fn takes_backups(&self) -> bool {
        self.is_etcd_member() && self.config.backups.enabled
    }

    /// The keys in the store that the group may read, as patterns.
    fn readable_keys(&self, name: &str, group: &Group) -> Vec<String> {
        let config = self.config;
        let is_member = self.is_etcd_member();
        let marks = marks::USED_FOLDER;
        let rosters = Roster::FOLDER;
        let snapshots = backups::FOLDER;
        let mut read = wanted([
            (true, store_layout::CLUSTER_CONFIG.into()),
            (true, Order::KEY.into()),
            (true, Gate::key(if self.serves_api { "*" } else { name })),
            (true, PassedConfig::key(name)),
            (self.serves_api, format!("{}*", store_layout::STATUS_FOLDER)),
            (self.uses_etcd, format!("{}*", store_layout::TASKS)),
            (group.role != Role::Etcd, store_layout::CA.into()),
            (self.asks_for_certificates, join_requests::answer_key(OWN_ARN)),
            (self.serves_api, format!("{}*", store_layout::JOIN_REQUESTS)),
            (self.serves_api, format!("{}*", store_layout::JOIN_ANSWERS)),
            (self.serves_api, format!("{}*", store_layout::ADDONS)),
            (self.serves_api, store_layout::ENCRYPTION_KEYS.into()),
            (group.role != Role::Etcd, store_layout::JOIN_TOKEN.into()),
            (self.serves_api, versions::KEY.into()),
            (self.serves_api, store_layout::CLUSTER_AUTHORITY.into()),
            (self.serves_api, store_layout::FRONT_PROXY_AUTHORITY.into()),
            (self.serves_api, store_layout::SERVICE_ACCOUNT_KEY.into()),
            (self.holds_slot, format!("{marks}*")),
            (self.uses_etcd, format!("{rosters}*")),
            (is_member, format!("{snapshots}*")),
        ]);
        let signs_for = config
            .etcd
            .keys()
            .filter(|name| is_member || (self.uses_etcd && etcd_names::serves_kubernetes(name)));
        read.extend(signs_for.map(|name| etcd_names::authority_key(name)));
        read.extend(config.secrets_of(group).into_iter().map(agent_clients::secrets::key));
        read
    }

    /// The keys in the store that the group may write, as patterns.
    fn writable_keys(&self, name: &str, group: &Group) -> Vec<String> {
        let marks = marks::USED_FOLDER;
        let rosters = Roster::FOLDER;
        let snapshots = backups::FOLDER;
        wanted([
            (
                self.config.status.report_to_store,
                format!("{}{OWN_ARN}.json", store_layout::STATUS_FOLDER),
            ),
            (self.asks_for_certificates, join_requests::request_key(name, OWN_ARN)),
            (self.serves_api, format!("{}*", store_layout::JOIN_ANSWERS)),
            (self.serves_api, store_layout::JOIN_TOKEN.into()),
            (self.serves_api, versions::KEY.into()),
            (self.serves_api, Gate::key("*")),
            (self.uses_etcd, format!("{}*", tasks::OUTCOMES)),
            (self.serves_api, format!("{}*", tasks::LOGIN_ANSWERS)),
            (!group.volumes.is_empty(), format!("{}*", marks::DATA_FOLDER)),
            (self.holds_slot, format!("{marks}*")),
            (self.is_etcd_member(), format!("{rosters}*")),
            (self.takes_backups(), format!("{snapshots}*")),
        ])
    }

    fn store(&mut self, name: &str, group: &Group, bucket: &str, prefix: &str) {
        let config = self.config;
        let bucket = format!("arn:{}:s3:::{bucket}", self.partition);
        let objects = |keys: Vec<String>| {
            keys.into_iter()
                .map(|key| format!("{bucket}/{}{key}", literal(prefix)))
                .collect::<Vec<_>>()
        };
        let snapshots = backups::FOLDER;
        let read = self.readable_keys(name, group);
        let written = self.writable_keys(name, group);
        let with_key = wanted([(true, "kms:Decrypt"), (!written.is_empty(), "kms:GenerateDataKey")]);
        self.allow(
            "UseStoreKey",
            &with_key,
            config.store.kms_key.as_deref().map(String::from),
            only_through_s3(),
        );
        self.allow("ReadStore", &["s3:GetObject"], objects(read), Value::Null);
        let pinned = wanted([(config.store.versioned, store_layout::CLUSTER_CONFIG.into())]);
        self.allow(
            "ReadPinnedConfig",
            &["s3:GetObjectVersion"],
            objects(pinned),
            Value::Null,
        );
        self.allow("WriteStore", &["s3:PutObject"], objects(written), Value::Null);
        self.allow(
            "ExpireBackups",
            &["s3:DeleteObject"],
            objects(wanted([(self.takes_backups(), format!("{snapshots}*"))])),
            Value::Null,
        );
        let of_nodes = [
            store_layout::JOIN_REQUESTS,
            store_layout::JOIN_ANSWERS,
            store_layout::STATUS_FOLDER,
        ];
        let of_nodes = of_nodes
            .iter()
            .filter(|_| self.serves_api)
            .map(|folder| format!("{folder}*"));
        let done_tasks = self.uses_etcd.then(|| format!("{}*", store_layout::TASKS));
        self.allow(
            "RemoveLeftovers",
            &["s3:DeleteObject"],
            objects(of_nodes.chain(done_tasks).collect()),
            Value::Null,
        );
        let only_marks =
            json!({ "StringLike": { "s3:prefix": format!("{}{}*", literal(prefix), marks::DATA_FOLDER) } });
        self.allow(
            "ListDataVolumes",
            &["s3:ListBucket"],
            wanted([(!group.volumes.is_empty(), bucket.clone())]),
            only_marks,
        );
        // Only a role that may list can learn that an object is absent. The bucket may hold other clusters too.
        let only_this_store = json!({ "StringLike": { "s3:prefix": format!("{}*", literal(prefix)) } });
        let mut listed = wanted([
            (true, Order::KEY.into()),
            (true, Gate::key(name)),
            (true, PassedConfig::key(name)),
            (config.eks.is_none(), store_layout::PROTECTIONS.into()),
            (self.asks_for_certificates, join_requests::answer_key(OWN_ARN)),
        ]);
        listed.extend(config.secrets_of(group).into_iter().map(agent_clients::secrets::key));
        let listed = Vec::from_iter(listed.iter().map(|key| format!("{}{key}", literal(prefix))));
        self.allow(
            "ListForJoining",
            &["s3:ListBucket"],
            wanted([(!self.holds_slot && !self.uses_etcd, bucket.clone())]),
            json!({ "StringLike": { "s3:prefix": listed } }),
        );
        self.allow(
            "ListStore",
            &["s3:ListBucket"],
            wanted([(self.holds_slot || self.uses_etcd, bucket.clone())]),
            only_this_store,
        );
    }

    /// The keys and the config there are a person's to write, so no node can read or replace them.
    fn copy_of_backups(&mut self) {
        let config = self.config;
        let Some(StoreUrl::S3 { bucket, prefix }) = config.backups.copy_to.as_ref().filter(|_| self.takes_backups())
        else {
            return;
        };
        let bucket = format!("arn:{}:s3:::{bucket}", self.partition);
        let snapshots = format!("{}{}*", literal(prefix), backups::FOLDER);
        let changes = ["s3:PutObject", "s3:DeleteObject"];
        self.allow("CopyBackups", &changes, [format!("{bucket}/{snapshots}")], Value::Null);
        self.allow(
            "ListCopies",
            &["s3:ListBucket"],
            [bucket],
            json!({ "StringLike": { "s3:prefix": snapshots } }),
        );
        let key = config.backups.copy_kms_key.as_deref().map(String::from);
        self.allow("UseCopyKey", &["kms:GenerateDataKey"], key, only_through_s3());
    }

    fn volumes(&mut self, group: &Group) {
        let config = self.config;
        let has_data = !group.volumes.is_empty();
        let looks = wanted([
            (self.holds_slot || self.uses_etcd || has_data, "ec2:DescribeVolumes"),
            // At a power-off, whoever has something to release asks whether it is only a reboot.
            (
                self.uses_etcd || self.holds_slot || group.publish_dns,
                "ec2:DescribeInstances",
            ),
        ]);
        self.allow("FindMembers", &looks, ["*".into()], Value::Null);
        let moves = wanted([
            (self.holds_slot || has_data, "ec2:AttachVolume"),
            (self.holds_slot, "ec2:DetachVolume"),
        ]);
        self.allow("AttachToItself", &moves, [self.ec2("instance")], self.only_itself());
        let members = Vec::from_iter(config.etcd.iter().filter(|_| self.holds_slot));
        // The cluster's tag alone would also cover its pods' volumes.
        for (index, (name, _)) in members.iter().enumerate() {
            let tags = [
                marks::cluster_tag(&config.cluster.name),
                format!("{}{name}", marks::ETCD_TAG_PREFIX),
            ];
            let tagged: serde_json::Map<_, _> = tags
                .iter()
                .map(|tag| (format!("ec2:ResourceTag/{tag}"), json!("false")))
                .collect();
            self.allow(
                &format!("MoveVolumes{index}"),
                &moves,
                [self.ec2("volume")],
                json!({ "Null": tagged }),
            );
            let marking = json!({ "Null": tagged, "ForAllValues:StringEquals": own_tags() });
            self.allow(
                &format!("MarkVolumes{index}"),
                &["ec2:CreateTags"],
                [self.ec2("volume")],
                marking,
            );
        }
        let keys = members
            .iter()
            .map(|(_, etcd)| &etcd.kms_key)
            .chain(group.volumes.iter().map(|volume| &volume.kms_key));
        let keys: Vec<_> = keys.filter_map(|key| key.as_deref().map(String::from)).collect();
        let through_ec2 = json!({ "StringLike": { "kms:ViaService": "ec2.*" } });
        self.allow(
            "UseVolumeKeysThroughEc2",
            &VOLUME_KEY_ACTIONS,
            keys.clone(),
            through_ec2,
        );
        self.allow(
            "UseVolumeKeys",
            &["kms:CreateGrant"],
            keys,
            json!({ "Bool": { "kms:GrantIsForAWSResource": "true" } }),
        );
    }

    /// However wide a selector is, it never reaches etcd's volumes.
    fn data_volumes(&mut self, group: &Group) {
        let untagged = |name| {
            (
                format!("ec2:ResourceTag/{}{name}", marks::ETCD_TAG_PREFIX),
                json!("true"),
            )
        };
        let not_etcds: serde_json::Map<_, _> = self.config.etcd.keys().map(untagged).collect();
        for (index, volume) in group.volumes.iter().enumerate() {
            let mut condition = if not_etcds.is_empty() {
                Value::Null
            } else {
                json!({ "Null": not_etcds })
            };
            let resource = match &volume.select {
                Selector::Id(id) => self.ec2("volume").replace("/*", &format!("/{id}")),
                Selector::Tag(key, value) => {
                    condition["StringEquals"] = json!({ format!("ec2:ResourceTag/{key}"): value });
                    self.ec2("volume")
                }
            };
            self.allow(
                &format!("AttachData{index}"),
                &["ec2:AttachVolume"],
                [resource.clone()],
                condition.clone(),
            );
            condition["ForAllValues:StringEquals"] = own_tags();
            self.allow(&format!("MarkData{index}"), &["ec2:CreateTags"], [resource], condition);
        }
    }

    fn extras(&mut self, group: &Group) {
        let has_hooks = group.launch_hook.is_some() || group.termination_hook.is_some();
        let pulls = group.ecr_credential_provider.is_some();
        let anywhere = wanted([
            (has_hooks, "autoscaling:DescribeAutoScalingInstances"),
            (group.max_pods_from_network, "ec2:DescribeInstanceTypes"),
            (pulls, "ecr:GetAuthorizationToken"),
            (pulls, "ecr:BatchGetImage"),
            (pulls, "ecr:GetDownloadUrlForLayer"),
        ]);
        if self.config.eks.is_some() {
            self.allow(
                "DescribeItself",
                &["ec2:DescribeInstances", "ec2:DescribeInstanceTypes"],
                ["*".into()],
                Value::Null,
            );
        }
        self.allow("ReadAnywhere", &anywhere, ["*".into()], Value::Null);
        let groups = wanted([(
            has_hooks,
            format!("arn:{}:autoscaling:*:*:autoScalingGroup:*", self.partition),
        )]);
        let tag = format!(
            "autoscaling:ResourceTag/{}",
            marks::cluster_tag(&self.config.cluster.name)
        );
        let actions = [
            "autoscaling:CompleteLifecycleAction",
            "autoscaling:RecordLifecycleActionHeartbeat",
        ];
        self.allow("HoldHooks", &actions, groups, json!({ "Null": { tag: "false" } }));
        let partition = self.partition;
        let objects = group
            .binaries
            .values()
            .flat_map(|binary| &binary.urls)
            .filter_map(|url| match url {
                Download::S3 { bucket, key } => Some(format!("arn:{partition}:s3:::{bucket}/{}", literal(key))),
                Download::Web(_) => None,
            });
        self.allow("DownloadBinaries", &["s3:GetObject"], objects, Value::Null);
    }

    fn network(&mut self, group: &Group) {
        let config = self.config;
        if !config.routes_pods() || group.role == Role::Etcd {
            return;
        }
        self.allow(
            "ReadOwnAddressCheck",
            &["ec2:DescribeInstanceAttribute"],
            [self.ec2("instance")],
            self.only_itself(),
        );
        // The same action could otherwise rewrite the instance's user data or security groups.
        let mut only_that = self.only_itself();
        only_that["StringEquals"] = json!({ "ec2:Attribute/SourceDestCheck": "false" });
        self.allow(
            "StopOwnAddressCheck",
            &["ec2:ModifyInstanceAttribute"],
            [self.ec2("instance")],
            only_that,
        );
        if self.serves_api && config.cluster.cloud_provider == CloudProvider::None {
            let tagged =
                json!({ "Null": { format!("ec2:ResourceTag/{}", marks::cluster_tag(&config.cluster.name)): "false" } });
            self.allow(
                "FindRouteTables",
                &["ec2:DescribeRouteTables"],
                ["*".into()],
                Value::Null,
            );
            self.allow(
                "RoutePods",
                &["ec2:CreateRoute", "ec2:DeleteRoute"],
                [self.ec2("route-table")],
                tagged,
            );
        }
    }

    fn records(&mut self, group: &Group) {
        let config = self.config;
        let cluster = &self.config.cluster.name;
        let mut names = wanted([
            (self.holds_slot, format!("etcd-*.internal.{cluster}")),
            (group.publish_dns, format!("*.nodes.internal.{cluster}")),
        ]);
        let api = native::api_records(config)
            .unwrap_or_default()
            .into_iter()
            .filter(|_| self.serves_api);
        names.extend(api.map(|record| record.name.to_string()));
        let Some(dns) = config.dns.as_ref().filter(|_| !names.is_empty()) else {
            return;
        };
        let route53 = |path: &str| [format!("arn:{}:route53:::{path}", self.partition)];
        let zone = route53(&format!("hostedzone/{}", dns.zone_id.as_deref().unwrap_or("*")));
        let changes = route53("change/*");
        let only_ours = json!({
            "ForAllValues:StringLike": { "route53:ChangeResourceRecordSetsNormalizedRecordNames": names },
            "ForAllValues:StringEquals": { "route53:ChangeResourceRecordSetsRecordTypes": ["A", "AAAA", "TXT"] },
        });
        self.allow(
            "FindZone",
            &wanted([(dns.zone_id.is_none(), "route53:ListHostedZonesByName")]),
            ["*".into()],
            Value::Null,
        );
        self.allow(
            "ReadZone",
            &["route53:GetHostedZone", "route53:ListResourceRecordSets"],
            zone.clone(),
            Value::Null,
        );
        self.allow("PublishNames", &["route53:ChangeResourceRecordSets"], zone, only_ours);
        self.allow("AwaitChanges", &["route53:GetChange"], changes, Value::Null);
    }
}
