//! The least IAM policies for people and for CI. Only the operator's can read a CA's key.

use super::ClusterConfig;
use super::statements::{VOLUME_KEY_ACTIONS, literal, only_through_s3, statement};
use agent_clients::etcd::{Roster, backups};
use agent_clients::rollout::{Gate, Order, progress::Progress};
use agent_clients::{tasks, versions};
use agent_model::marks;
use agent_model::store_layout::{self as layout, StoreUrl};
use serde_json::{Value, json};

/// IAM fills in the caller's unique id, which for a role ends with the session's name.
const OWN_ID: &str = "${aws:userid}";

#[derive(Clone)]
pub enum Person {
    Operator,
    /// May check a config and try it with `--dry-run`. Whoever could publish one would be root on the control planes.
    Ci,
    Reader,
    /// May get a certificate as a member of this Kubernetes group.
    Login(String),
}

struct Policy<'a> {
    config: &'a ClusterConfig,
    partition: &'static str,
    statements: Vec<Value>,
}

/// The keys that a policy reaches in one store, as patterns.
struct Reach {
    read: Vec<String>,
    written: Vec<String>,
    listed: Vec<String>,
}

/// `region` only selects the partition.
pub fn policy(config: &ClusterConfig, person: &Person, store: &StoreUrl, region: &str) -> Value {
    let mut policy = Policy {
        config,
        partition: agent_ports::partition(region),
        statements: Vec::new(),
    };
    let reach = reach_of(person);
    policy.store("Store", store, config.store.kms_key.as_deref(), &reach);
    if !matches!(person, Person::Login(_)) {
        policy.allow(
            "SeeTheFleet",
            &["ec2:DescribeInstances", "ec2:DescribeVolumes"],
            ["*".into()],
            Value::Null,
        );
    }
    if matches!(person, Person::Operator) {
        if let Some(copy) = &config.backups.copy_to {
            policy.store("Copy", copy, config.backups.copy_kms_key.as_deref(), &reach);
        }
        policy.replacing();
        policy.restoring();
    }
    json!({ "Version": "2012-10-17", "Statement": policy.statements })
}

fn reach_of(person: &Person) -> Reach {
    let everything = || vec!["*".to_owned()];
    let folder = |name: &str| format!("{name}*");
    let for_status = vec![
        layout::CLUSTER_CONFIG.into(),
        versions::KEY.into(),
        Order::KEY.into(),
        Progress::KEY.into(),
        folder(Gate::FOLDER),
        folder(layout::STATUS_FOLDER),
        folder(Roster::FOLDER),
        format!("{}versions/*", layout::HISTORY),
        format!("{}*.proof.json", backups::FOLDER),
    ];
    let (read, written, listed) = match person {
        Person::Operator => (everything(), everything(), everything()),
        Person::Reader => (for_status, Vec::new(), everything()),
        Person::Ci => (
            [for_status, vec![folder(layout::ADDONS)]].concat(),
            Vec::new(),
            everything(),
        ),
        Person::Login(group) => {
            let answer = format!("{}{OWN_ID}", tasks::LOGIN_ANSWERS);
            let read = vec![layout::CLUSTER_CONFIG.into(), layout::CA.into(), answer.clone()];
            (read, vec![tasks::login_key(&literal(group), OWN_ID)], vec![answer])
        }
    };
    Reach { read, written, listed }
}

impl Policy<'_> {
    fn allow(&mut self, sid: &str, actions: &[&str], resources: impl IntoIterator<Item = String>, condition: Value) {
        self.statements.extend(statement(sid, actions, resources, condition));
    }

    fn store(&mut self, name: &str, store: &StoreUrl, kms_key: Option<&str>, reach: &Reach) {
        let StoreUrl::S3 { bucket, prefix } = store else { return };
        let bucket = format!("arn:{}:s3:::{bucket}", self.partition);
        let prefix = literal(prefix);
        let objects = |keys: &[String]| Vec::from_iter(keys.iter().map(|key| format!("{bucket}/{prefix}{key}")));
        self.allow(
            &format!("Read{name}"),
            &["s3:GetObject"],
            objects(&reach.read),
            Value::Null,
        );
        let changes = ["s3:PutObject", "s3:DeleteObject"];
        self.allow(&format!("Write{name}"), &changes, objects(&reach.written), Value::Null);
        let listed = Vec::from_iter(reach.listed.iter().map(|key| format!("{prefix}{key}")));
        let only_these = json!({ "StringLike": { "s3:prefix": listed } });
        self.allow(&format!("List{name}"), &["s3:ListBucket"], [bucket], only_these);
        let mut with_key = vec!["kms:Decrypt"];
        with_key.extend((!reach.written.is_empty()).then_some("kms:GenerateDataKey"));
        self.allow(
            &format!("Use{name}Key"),
            &with_key,
            kms_key.map(String::from),
            only_through_s3(),
        );
    }

    /// `kind` is such as `ec2:ResourceTag`.
    fn only_the_clusters(&self, kind: &str) -> Value {
        json!({ "Null": { format!("{kind}/{}", marks::cluster_tag(&self.config.cluster.name)): "false" } })
    }

    fn replacing(&mut self) {
        self.allow(
            "FindGroups",
            &["autoscaling:DescribeAutoScalingInstances"],
            ["*".into()],
            Value::Null,
        );
        self.allow(
            "ReplaceInstances",
            &["autoscaling:TerminateInstanceInAutoScalingGroup"],
            [format!("arn:{}:autoscaling:*:*:autoScalingGroup:*", self.partition)],
            self.only_the_clusters("autoscaling:ResourceTag"),
        );
    }

    /// Nothing here deletes or detaches a volume.
    fn restoring(&mut self) {
        let volumes = [format!("arn:{}:ec2:*:*:volume/*", self.partition)];
        self.allow(
            "MakeVolumes",
            &["ec2:CreateVolume"],
            volumes.clone(),
            self.only_the_clusters("aws:RequestTag"),
        );
        let when_made = json!({ "StringEquals": { "ec2:CreateAction": "CreateVolume" } });
        self.allow("TagNewVolumes", &["ec2:CreateTags"], volumes.clone(), when_made);
        let tagging = ["ec2:CreateTags", "ec2:DeleteTags"];
        self.allow("MoveTags", &tagging, volumes, self.only_the_clusters("ec2:ResourceTag"));
        let keys = self
            .config
            .etcd
            .values()
            .filter_map(|etcd| etcd.kms_key.as_deref().map(String::from));
        let actions = [&VOLUME_KEY_ACTIONS[..], &["kms:CreateGrant"]].concat();
        self.allow(
            "UseVolumeKeys",
            &actions,
            keys,
            json!({ "StringLike": { "kms:ViaService": "ec2.*" } }),
        );
    }
}
