//! `agent import kops`: from Cluster and InstanceGroup manifests to a `cluster.toml`.

mod group;
mod hooks;
mod keysets;
mod omissions;
mod optional;
mod role;

pub use keysets::{Keyset, keyset};
pub use omissions::Omissions;

use crate::fields::{Fields, scalar};
use crate::native;
use agent_model::problem::Problem;
use agent_model::{text, yaml};
use agent_ports::names::{Version, ZoneId};
use ipnet::IpNet;
use serde_json::{Map, Value, json};

const ASK_FOR_FULL: &str = "import the output of `kops get cluster --full -o yaml`";
const USUAL_SERVICES: &str = "100.64.0.0/13";

pub struct Imported {
    pub config: String,
    pub omissions: Omissions,
    /// What `agent check` says of the result.
    pub errors: Vec<Problem>,
    pub warnings: Vec<Problem>,
}

/// `file` is what errors call the manifests.
pub fn kops(file: &str, bytes: &[u8]) -> Result<Imported, Problem> {
    let mut ignored = Vec::new();
    let (mut cluster, mut groups) = manifests(file, bytes, &mut ignored)?;
    let mut omissions = Omissions {
        serious: ignored.iter().map(|line| text::printable(line)).collect(),
        ..Omissions::default()
    };
    let mut lost = Vec::new();
    let etcd = etcd(&mut cluster, &mut groups, &mut lost);
    let settings = cluster_table(&mut cluster, &mut lost).map_err(|why| Problem::new(file, why))?;
    let dns = dns(&mut cluster, &mut lost);
    let cni = cni(&mut cluster, &mut lost);
    let inherited = group::Inherited {
        kubelet: cluster.take_map("kubelet"),
        control_plane_kubelet: [
            cluster.take_map("masterKubelet"),
            cluster.take_map("controlPlaneKubelet"),
        ]
        .concat(),
        sysctls: cluster.take_list("sysctlParameters"),
        hooks: cluster.take_list("hooks"),
    };
    // The agent's clusters always have it.
    cluster.take("authorization.rbac");

    let mut lost_of_groups = Vec::new();
    let mut converted = Map::new();
    for mut fields in groups {
        let mut lost = Vec::new();
        match group::convert(&mut fields, &inherited, &mut lost) {
            Some(group) => {
                lost.extend(fields.left_over());
                converted.insert(fields.name.clone(), group);
            }
            None => lost.push("all of it, since its role is none of Master, ControlPlane, Etcd and Node".into()),
        }
        lost_of_groups.push((format!("InstanceGroup {}", fields.name), lost));
    }

    let required = json!({ "cluster": settings, "dns": dns, "cni": cni, "etcd": etcd, "groups": converted });
    let mut optional = optional::Optional::take(&mut cluster, &required["groups"], &mut lost);
    let (config, errors, warnings) = loop {
        let mut document = required.clone();
        optional.add_to(&mut document);
        let config = as_toml(file, &document)?;
        let errors = match native::load("cluster.toml", config.as_bytes()) {
            Ok(checked) => break (config, Vec::new(), checked.warnings),
            Err(errors) => errors,
        };
        let dropped = optional.drop_refused(&errors);
        if dropped.is_empty() {
            break (config, errors, Vec::new());
        }
        lost.extend(dropped);
    };
    lost.extend(cluster.left_over());
    omissions.add(&format!("Cluster {}", cluster.name), lost);
    for (group, lost) in lost_of_groups {
        omissions.add(&group, lost);
    }
    Ok(Imported {
        config,
        omissions,
        errors,
        warnings,
    })
}

fn as_toml(file: &str, document: &Value) -> Result<String, Problem> {
    let mut config = String::from("version = 1\n");
    for name in [
        "cluster",
        "dns",
        "cni",
        "proxy",
        "containerd",
        "etcd",
        "control_plane",
        "addons",
        "groups",
    ] {
        if let Some(section) = without_blanks(json!({ name: document[name] })) {
            config += &format!(
                "\n{}",
                toml::to_string(&section).map_err(|error| Problem::new(file, error))?
            );
        }
    }
    Ok(config)
}

fn manifests(file: &str, bytes: &[u8], ignored: &mut Vec<String>) -> Result<(Fields, Vec<Fields>), Problem> {
    let text = text::decode(bytes).map_err(|why| Problem::new(file, why).suggest("save it as UTF-8"))?;
    let documents: Vec<Value> = yaml::documents(file, &text)
        .map_err(|(yaml::Error::OverLimit(problem) | yaml::Error::Invalid(problem))| problem)?;
    let mut clusters = Vec::new();
    let mut groups = Vec::new();
    let mut owners = Vec::new();
    // `kops get -o json` prints a list.
    for document in documents.iter().flat_map(|document| {
        document
            .as_array()
            .map_or(std::slice::from_ref(document), Vec::as_slice)
    }) {
        let spec = &document["spec"];
        let fields = Fields::new(scalar(&document["metadata"]["name"]).unwrap_or_default(), spec.clone());
        owners.extend(
            scalar(&document["metadata"]["labels"]["kops.k8s.io/cluster"]).map(|owner| (fields.name.clone(), owner)),
        );
        // The oldest manifests have no header.
        match document["kind"].as_str() {
            Some("Cluster") => clusters.push(fields),
            Some("InstanceGroup") => groups.push(fields),
            None if spec.get("role").is_some() => groups.push(fields),
            None if spec.get("kubernetesVersion").is_some() => clusters.push(fields),
            None if document.is_null() => {}
            kind => ignored.push(format!("a manifest of kind {}", kind.unwrap_or("unknown"))),
        }
    }
    match (clusters.pop(), clusters.len()) {
        (Some(cluster), 0) => {
            let strangers = owners
                .iter()
                .filter(|(_, owner)| !owner.eq_ignore_ascii_case(&cluster.name));
            ignored
                .extend(strangers.map(|(group, owner)| {
                    format!("InstanceGroup {group}: its label, which says that it is {owner}'s")
                }));
            Ok((cluster, groups))
        }
        (Some(_), others) => {
            Err(Problem::new(file, format!("it holds {} Clusters", others + 1)).suggest("import one at a time"))
        }
        (None, _) => {
            Err(Problem::new(file, "it holds no kOps Cluster").suggest("give it the output of `kops get all -o yaml`"))
        }
    }
}

fn cluster_table(cluster: &mut Fields, lost: &mut Vec<String>) -> Result<Value, String> {
    if let Some(provider) = cluster
        .take("cloudProvider")
        .filter(|provider| *provider != "aws" && provider.get("aws").is_none())
    {
        return Err(format!(
            "its cloudProvider is {provider}, and the agent runs only on AWS"
        ));
    }
    let version = cluster
        .take_text("kubernetesVersion")
        .ok_or("the Cluster needs a kubernetesVersion, like 1.34.3")?;
    // It may be the address of a build.
    let version: Version = version
        .trim_end_matches('/')
        .rsplit('/')
        .next()
        .unwrap_or_default()
        .parse()?;
    let api = cluster
        .take_text("masterInternalName")
        .unwrap_or_else(|| format!("api.internal.{}", cluster.name));
    let mut network = |key: &str| {
        cluster
            .take_text(key)
            .or_else(|| cluster.take_text(&format!("networking.{key}")))
    };
    let (services, pods) = default_ranges(network("nonMasqueradeCIDR").as_deref().unwrap_or("100.64.0.0/10"))?;
    let is_ipv4 = !services.contains(':');
    let pods = network("podCIDR").or(pods);
    let given = network("serviceClusterIPRange").or(cluster.take_text("kubeAPIServer.serviceClusterIPRange"));
    if given.is_none() && services != USUAL_SERVICES && is_ipv4 {
        lost.push(format!(
            "the service range (service_cidr is a guess: kOps now gives {USUAL_SERVICES}, and older ones gave {services}; {ASK_FOR_FULL})"
        ));
    }
    let services = given.unwrap_or(if is_ipv4 { USUAL_SERVICES.into() } else { services });
    // kOps has used the external controller, and instance ids as names, since Kubernetes 1.24.
    let external = cluster.take("cloudControllerManager").is_some() || version.minor >= 24;
    Ok(json!({
        "name": cluster.name,
        "kubernetes_version": version,
        "api_endpoint": format!("https://{api}"),
        "service_cidr": services,
        "pod_cidr": cluster.take_text("kubeControllerManager.clusterCIDR").or(pods),
        "dns_domain": cluster.take_text("clusterDNSDomain"),
        "cloud_provider": external.then_some("external"),
        "node_name": (!external).then_some("private-dns-name"),
    }))
}

/// As kOps has divided the range: its first eighth for services, and its second half for pods.
fn default_ranges(non_masquerade: &str) -> Result<(String, Option<String>), String> {
    let range: IpNet = non_masquerade
        .parse()
        .map_err(|_| format!("nonMasqueradeCIDR, {non_masquerade:?}, is not a CIDR"))?;
    if range.addr().is_ipv6() {
        return Ok(("fd00:5e4f:ce::/108".into(), None));
    }
    let part = |bits: u8, index| Some(range.subnets(range.prefix_len() + bits).ok()?.nth(index)?.to_string());
    Ok((
        part(3, 0).ok_or(format!("nonMasqueradeCIDR, {range}, is too small"))?,
        part(1, 1),
    ))
}

fn dns(cluster: &mut Fields, lost: &mut Vec<String>) -> Value {
    let kind = cluster
        .take_text("topology.dns.type")
        .or_else(|| cluster.take_text("networking.topology.dns"))
        .unwrap_or_default();
    let kind = kind.to_lowercase();
    let zone = cluster.take_text("dnsZone");
    let visibility = Some(&kind).filter(|kind| !kind.is_empty());
    match zone {
        _ if kind == "none" || cluster.name.ends_with(".k8s.local") => {
            lost.push("finding the API server without Route 53 (set api_endpoint to its load balancer)".into());
            Value::Null
        }
        Some(zone) if zone.parse::<ZoneId>().is_ok() && zone.contains('Z') => json!({ "zone_id": zone }),
        Some(zone) => json!({ "zone": zone, "visibility": visibility }),
        None => {
            lost.push(
                "the hosted zone, which kOps searches for (dns.zone is a guess: the cluster's parent domain)".into(),
            );
            let parent = cluster
                .name
                .split_once('.')
                .map(|(_, parent)| parent)
                .filter(|parent| parent.contains('.'));
            json!({ "zone": parent.unwrap_or(&cluster.name), "visibility": visibility })
        }
    }
}

fn cni(cluster: &mut Fields, lost: &mut Vec<String>) -> Value {
    let networking = cluster.take_map("networking");
    // kOps gives kubenet, its default, a ptp config.
    let add_ons: Vec<_> = networking
        .iter()
        .map(|(name, _)| name)
        .filter(|name| *name != "kubenet")
        .collect();
    lost.extend(
        add_ons
            .iter()
            .filter(|name| **name != "cni")
            .map(|name| format!("networking.{name} (list its manifests under [addons])")),
    );
    json!({ "mode": if add_ons.is_empty() { "ptp" } else { "daemonset" } })
}

/// Also adds a group for each that a member names and the manifests lack.
fn etcd(cluster: &mut Fields, groups: &mut Vec<Fields>, lost: &mut Vec<String>) -> Value {
    let mut clusters = Map::new();
    for spec in cluster.take_list("etcdClusters") {
        let mut etcd = Fields::new(String::new(), spec);
        let name = etcd.take_text("name").unwrap_or_default();
        let members = [etcd.take_list("etcdMembers"), etcd.take_list("members")].concat();
        for group in members.iter().filter_map(|member| scalar(&member["instanceGroup"])) {
            if !groups.iter().any(|known| known.name == group) {
                groups.push(Fields::new(group, json!({ "role": "Master" })));
            }
        }
        // Data cannot go back to an older minor version, and kOps' default is not in the manifest.
        let version = etcd
            .take_text("version")
            .and_then(|version| version.parse::<Version>().ok());
        if version.is_none() {
            lost.push(format!("the version of etcd cluster {name} ({ASK_FOR_FULL})"));
        }
        let newer_than_ours = version.filter(|version| *version >= Version::new(3, 6, 0));
        let image = newer_than_ours.map(|version| format!("registry.k8s.io/etcd:v{version}"));
        let keys = members
            .iter()
            .filter_map(|member| scalar(&member["kmsKeyId"]).or(scalar(&member["kmsKeyID"])));
        let kms_key = keys
            .into_iter()
            .find(|key| key.parse::<agent_model::values::KmsKey>().is_ok());
        let mut extras: std::collections::BTreeSet<_> = members
            .iter()
            .filter_map(Value::as_object)
            .flat_map(Map::keys)
            .cloned()
            .collect();
        extras
            .retain(|key| key != "name" && key != "instanceGroup" && (kms_key.is_none() || !key.starts_with("kmsKey")));
        lost.extend(
            etcd.left_over()
                .into_iter()
                .chain(extras)
                .map(|key| format!("etcdClusters.{name}.{key}")),
        );
        clusters.insert(
            name,
            json!({ "members": members.iter().filter_map(|member| scalar(&member["name"])).collect::<Vec<_>>(), "image": image, "kms_key": kms_key }),
        );
    }
    clusters.into()
}

/// TOML has no null, and empty tables are only clutter.
fn without_blanks(value: Value) -> Option<Value> {
    match value {
        Value::Object(map) => {
            let map: Map<_, _> = map
                .into_iter()
                .filter_map(|(key, value)| Some((key, without_blanks(value)?)))
                .collect();
            (!map.is_empty()).then(|| map.into())
        }
        Value::Array(items) if items.is_empty() => None,
        Value::Null => None,
        other => Some(other),
    }
}
