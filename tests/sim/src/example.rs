//! The project's example cluster, in a cloud.

use crate::cloud::{Cloud, REGION};
use crate::marks;
use agent_ports::names::VolumeId;
use std::collections::BTreeMap;

pub use crate::cloud::{CLUSTER, STORE};

pub const CONFIG: &str = include_str!("../../../examples/cluster.toml");
const USER_DATA: &str = include_str!("../../../examples/user-data.yaml");
/// The table of the second etcd cluster in [`CONFIG`].
pub const EVENTS: &str = "[etcd.events]\nmembers = [\"a\", \"b\", \"c\"]";
/// In a group's table, it keeps kubelet from starting.
pub const BAD_FLAG: &str = "kubelet_flags = { no-such-flag = true }";
pub const TOKEN: &str = "lab001.s3cr3ts3cr3ts3cr";

pub fn with_one_member() -> String {
    CONFIG
        .replace(r#"["a", "b", "c"]"#, r#"["a"]"#)
        .replace("instances = 3", "instances = 1")
}

/// One etcd cluster, on a group of its own.
pub fn with_dedicated_etcd() -> String {
    CONFIG.replace(EVENTS, "[groups.etcd]\nrole = \"etcd\"")
}

/// The smallest control plane: one instance, and one etcd cluster.
pub fn with_one_volume() -> String {
    without_events(&with_one_member())
}

/// For a config that began as [`with_one_member`].
pub fn without_events(config: &str) -> String {
    config.replace("[etcd.events]\nmembers = [\"a\"]", "")
}

/// For more nodes than a route table has room for.
pub fn without_routes(config: &str) -> String {
    config.replace("mode = \"bridge\"", "mode = \"bridge\"\nroutes = false")
}

/// Each worker publishes its own name.
pub fn with_node_records(config: &str) -> String {
    config.replace("role = \"worker\"", "role = \"worker\"\npublish_dns = true")
}

/// Every group has the hooks `launch` and `leave`.
pub fn with_hooks(config: &str) -> String {
    config.replace(
        "role = ",
        "launch_hook = \"launch\"\ntermination_hook = \"leave\"\nrole = ",
    )
}

pub const PROGRAM: &str = "#!/bin/sh\nexec sleep infinity\n";

/// Workers get a program from the store, a file, a unit, a data volume and instance store.
pub fn with_extras(config: &str) -> String {
    let extras = format!(
        r#"[groups.nodes]
instance_store = true
volumes = [{{ select = "role=cache", mount = "/srv/cache" }}]
binaries.hello = {{ sha256 = "{}", urls = ["{STORE}/hello"] }}
files."/etc/hello.conf" = {{ content = "hello\n", mode = "0640" }}
units."hello.service" = "[Service]\nExecStart=hello\n[Install]\nWantedBy=multi-user.target\n""#,
        crate::sha256_hex(PROGRAM)
    );
    config.replace("[groups.nodes]", &extras)
}

pub fn user_data(group: &str) -> String {
    USER_DATA.replace("control-plane", group)
}

/// The boot config by itself.
pub fn boot_config(group: &str) -> String {
    format!("store = \"{STORE}\"\ngroup = \"{group}\"\n")
}

pub fn record(prefix: &str) -> String {
    format!("{prefix}.internal.{CLUSTER}")
}

pub fn object_path(key: &str) -> String {
    format!("{}/{key}", STORE.trim_start_matches("s3://"))
}

impl Cloud {
    /// The store of a cluster that someone else runs, a route table, a public zone, and a main and an events volume for each member, in the member's own zone.
    pub fn with_example(seed: u64, ca: &str) -> Self {
        let mut cloud = Self::new(seed);
        cloud.iam.only_joins = true;
        cloud.vpc.tags.push(marks::cluster_tag(CLUSTER));
        cloud.store("cluster.toml", CONFIG);
        cloud.store("pki/ca.crt", ca);
        cloud.store("join/token", TOKEN);
        cloud.route53.create_zone(CLUSTER, false);
        for member in ['a', 'b', 'c'] {
            cloud.create_volume("main", member, member);
            cloud.create_volume("events", member, member);
        }
        cloud
    }

    pub fn store(&mut self, key: &str, body: impl Into<Vec<u8>>) {
        self.put(&object_path(key), body.into());
    }

    pub fn stored(&self, key: &str) -> Option<String> {
        self.objects
            .get(&object_path(key))
            .map(|bytes| String::from_utf8_lossy(bytes).into())
    }

    /// Leaves the bucket empty, and the roles fit for a cluster that the agent runs from `config`.
    pub fn empty_store(&mut self, config: &str) {
        self.objects.clear();
        self.iam.only_joins = false;
        self.iam.follow(config.as_bytes());
    }

    pub fn destroy_volume(&mut self, etcd_cluster: &str, member: char) {
        let volume = self.volume_of(etcd_cluster, member);
        self.ec2.delete(&volume);
    }

    /// For a config with no `[etcd.events]`.
    pub fn destroy_events_volumes(&mut self) {
        for member in ['a', 'b', 'c'] {
            self.destroy_volume("events", member);
        }
    }

    /// Moves a member's tags to a new volume, and returns the old one.
    pub fn renew_volume(&mut self, etcd_cluster: &str, member: char) -> VolumeId {
        let old = self.volume_of(etcd_cluster, member);
        let volume = self.ec2.volume(&old);
        volume.tags.retain(|key, _| !key.starts_with(marks::ETCD_TAG_PREFIX));
        let zone = volume.zone.chars().last().unwrap();
        self.create_volume(etcd_cluster, member, zone);
        old
    }

    pub fn unstore(&mut self, key: &str) -> Option<Vec<u8>> {
        self.objects.remove(&object_path(key))
    }

    /// Replaces the first `from` in the stored `cluster.toml`.
    pub fn edit_config(&mut self, from: &str, to: &str) {
        let config = String::from_utf8(self.unstore("cluster.toml").unwrap()).unwrap();
        assert!(config.contains(from), "the config has no {from:?}");
        self.store("cluster.toml", config.replacen(from, to, 1));
    }

    pub fn create_volume(&mut self, etcd_cluster: &str, member: char, zone: char) -> VolumeId {
        let tags = BTreeMap::from([
            (marks::cluster_tag(CLUSTER), "owned".to_owned()),
            (
                format!("{}{etcd_cluster}", marks::ETCD_TAG_PREFIX),
                format!("{member}/a,b,c"),
            ),
        ]);
        self.ec2.create(&format!("{REGION}{zone}"), tags)
    }

    /// What [`with_extras`] needs, for this many workers in a zone.
    pub fn provide_extras(&mut self, workers: usize, zone: char) -> Vec<VolumeId> {
        self.store("hello", PROGRAM);
        (0..workers)
            .map(|_| {
                self.ec2
                    .create(&format!("{REGION}{zone}"), [("role".into(), "cache".into())].into())
            })
            .collect()
    }

    pub fn volume_of(&mut self, etcd_cluster: &str, member: char) -> VolumeId {
        let key = format!("{}{etcd_cluster}", marks::ETCD_TAG_PREFIX);
        self.ec2
            .all()
            .into_iter()
            .find(|it| it.tags.get(&key).is_some_and(|value| value.starts_with(member)))
            .unwrap()
            .id
    }
}
