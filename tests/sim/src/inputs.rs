//! Samples of what users write, for the tests of parsers, writers and limits.

use crate::example;
use agent_core::offline::{self, Facts};
use agent_frontends::boot_config::BootConfig;
use agent_frontends::native::{self, ClusterConfig};
use agent_model::file::File;
use agent_model::pki::Authority;
use agent_model::plan::NodePlan;
use agent_model::render::etcd::{IfEmpty, MemberSpec};
use std::io::Write;
use std::time::SystemTime;

pub const EVERY_KEY: &str = include_str!("../../inputs/cluster.toml");
pub const MANIFESTS: &str = include_str!("../../inputs/kops.yaml");
pub const KUBE_ENV: &str = "CloudProvider: aws\nClusterName: demo.example.com\nConfigBase: s3://example-state/demo\n\
                            InstanceGroupName: masters\nInstanceGroupRole: ControlPlane\nNodeupConfigHash: AAAA\n";

pub fn authority() -> Authority {
    Authority::generate("kubernetes", SystemTime::UNIX_EPOCH).unwrap()
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Each part is a type and a body.
pub fn mime(parts: &[(&str, &[u8])]) -> Vec<u8> {
    let mut bytes = Vec::from("Content-Type: multipart/mixed; boundary=\"part\"\nMIME-Version: 1.0\n");
    for (kind, body) in parts {
        bytes.extend([format!("\n--part\nContent-Type: {kind}\n\n").as_bytes(), body].concat());
    }
    [&bytes[..], b"\n--part--\n"].concat()
}

/// A group's node, and every file that it gets from the config, those of a live control plane included.
pub fn rendered(config: &ClusterConfig, group: &str) -> Result<(NodePlan, Vec<File>), String> {
    let facts: Facts = serde_json::from_str(include_str!("../../../examples/facts.json")).unwrap();
    let boot = BootConfig::parse("agent.toml", example::boot_config(group).as_bytes()).unwrap();
    let options = native::PlanOptions {
        key_generation: 0,
        secrets: Default::default(),
        protections: config.wanted_protections(),
        ..facts.known(true)
    };
    let node = native::describe(config, &boot, &facts.instance(), facts.resources(), &options)
        .map_err(|problem| problem.to_string())?;
    let mut files = offline::all(&node, &facts, None)
        .map_err(|why| agent_model::text::printable(&why))?
        .files;
    for etcd in node.etcd_clusters() {
        let (cluster, member, volume) = (
            node.cluster.clone(),
            etcd.founders[0].clone(),
            "vol-01".parse().unwrap(),
        );
        let seat = MemberSpec {
            trust: String::new(),
            cluster,
            etcd: etcd.clone(),
            member,
            volume,
            token: "0f3a".parse().unwrap(),
            port: 2379,
        };
        files.extend([seat.config(&IfEmpty::Exit), seat.manifest()]);
    }
    Ok((node, files))
}

/// The example cluster with this many groups of workers.
pub fn with_groups(count: usize) -> String {
    let group =
        |n| format!("[groups.g{n}]\nrole = \"worker\"\nlabels = {{ n = \"{n}\" }}\nkubelet = {{ maxPods = 58 }}\n");
    example::CONFIG.to_owned() + &(0..count).map(group).collect::<String>()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reader {
    Config,
    UserData,
    Manifests,
}

/// A name, who reads it, how to make it, and the limit that the refusal must name.
pub type Oversized = (&'static str, Reader, fn() -> Vec<u8>, &'static str);

fn laughs(first: &str, levels: usize) -> String {
    let level = |n: usize| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9));
    format!("a0: &a0 {first}\n{}", (1..=levels).map(level).collect::<String>())
}

fn cloud_config(more: &str) -> Vec<u8> {
    gzip((example::user_data("nodes") + more).as_bytes())
}

pub const OVERSIZED: &[Oversized] = &[
    ("large config", Reader::Config, || with_groups(20_000).into(), "1 MiB"),
    (
        "nested arrays",
        Reader::Config,
        || format!("a = {}", "[".repeat(1_000_000)).into(),
        "32 levels",
    ),
    (
        "nested keys",
        Reader::Config,
        || format!("{}a = 1", "a.".repeat(500_000)).into(),
        "32 levels",
    ),
    (
        "nested tables",
        Reader::Config,
        || {
            format!(
                "{}1{}",
                ("a.".repeat(70) + "a = {b.").repeat(70) + "c = ",
                "}".repeat(70)
            )
            .into()
        },
        "32 levels",
    ),
    (
        "gzip bomb",
        Reader::UserData,
        || gzip(&gzip(&vec![0; 1 << 20]).repeat(150)),
        "1 MiB",
    ),
    (
        "gzip in gzip",
        Reader::UserData,
        || (0..50).fold(b"x".into(), |inner, _| gzip(&inner)),
        "4 layers",
    ),
    (
        "many MIME parts",
        Reader::UserData,
        || gzip(&mime(&[("text/plain", &b"x"[..]); 20_000])),
        "100 MIME parts",
    ),
    (
        "nested MIME",
        Reader::UserData,
        || gzip("Content-Type: message/rfc822\n\n".repeat(30_000).as_bytes()),
        "100 MIME parts",
    ),
    (
        "gzip bombs as parts",
        Reader::UserData,
        || mime(&[("application/gzip", &gzip(&[b' '; 900_000])[..]); 90]),
        "1 MiB",
    ),
    (
        "aliases in cloud-config",
        Reader::UserData,
        || cloud_config(&laughs("x", 30)),
        "100000 values",
    ),
    (
        "aliases in manifests",
        Reader::Manifests,
        || laughs("x", 30).into(),
        "100000 values",
    ),
    (
        "aliases of long text",
        Reader::Manifests,
        || laughs(&"x".repeat(1 << 20), 4).into(),
        "8 MiB",
    ),
    (
        "nested YAML",
        Reader::Manifests,
        || "[".repeat(1_000_000).into(),
        "64 levels",
    ),
    (
        "many values",
        Reader::Manifests,
        || "- {}\n".repeat(800_000).into(),
        "100000 values",
    ),
];

impl Reader {
    pub fn refusal(self, bytes: &[u8]) -> Option<String> {
        match self {
            Self::Config => native::load("cluster.toml", bytes)
                .err()
                .map(|problems| problems[0].to_string()),
            Self::UserData => agent_frontends::boot::UserData::read(bytes)
                .err()
                .map(|problem| problem.to_string()),
            Self::Manifests => agent_frontends::import::kops("manifests", bytes)
                .err()
                .map(|problem| problem.to_string()),
        }
    }
}
