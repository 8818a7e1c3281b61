//! The EKS front end: from a `NodeConfig` to the description of the node that nodeadm would make of it.

mod containerd;
mod draft;
mod host;
mod instance;
mod kubelet;
mod logind;
mod max_pods;
mod node_config;
mod shape;
mod soci;

pub(crate) use kubelet::PROVIDER_VARIABLE;
pub(crate) use logind::shutdown_delay_file;
pub(crate) use node_config::{CNI_BIN_DIR, VERBATIM_FLAGS};
pub use node_config::{MIME_TYPE, NodeConfig};

use crate::fields::Fields;
use crate::machine_facts::MachineFacts;
use agent_model::pki;
use agent_model::plan::{CniSpec, Etcd, Hooks, Instance, Login, Network, NodePlan};
use agent_model::problem::Problem;
use agent_model::protections::Protections;
use agent_model::store_layout::StoreUrl;
use agent_model::values::Reporting;
use agent_ports::names::{Version, is_word};
use agent_ports::{ApiAccess, Credential, NetworkLimits, Resources, paths};
use base64::prelude::*;
use draft::Draft;
use ipnet::IpNet;
use std::time::Duration;

/// Files that nodeadm writes before scripts run, each with the field that changes it.
pub const GENERATED_FILES: [(&str, &str); 5] = [
    (paths::CONTAINERD_CONFIG, "spec.containerd.config"),
    (containerd::BASE_SPEC, "spec.containerd.baseRuntimeSpec"),
    (kubelet::CONFIG, "spec.kubelet.config"),
    (kubelet::ENVIRONMENT, "spec.kubelet.flags"),
    (
        kubelet::PROVIDERS,
        "a file of your own, and name that with --image-credential-provider-config",
    ),
];

/// The server takes a token for 15 minutes from its signing.
pub const TOKEN_LIFE: Duration = Duration::from_secs(14 * 60);

pub fn check_name(name: &str) -> Result<(), String> {
    let is_valid = is_word(name.trim_end_matches(['-', '_']), "-_", 100);
    if !is_valid {
        return Err(format!("{name:?} is not an EKS cluster's name"));
    }
    Ok(())
}

/// Reads a CA from PEM, or from PEM in base64.
pub fn decode_ca(text: &str) -> Result<String, String> {
    let decoded = BASE64_STANDARD.decode(text.split_whitespace().collect::<String>()).ok();
    let pem = decoded
        .and_then(|bytes| String::from_utf8(bytes).ok())
        .or(text.contains("-----BEGIN").then(|| text.into()));
    pem.ok_or("it is neither PEM nor base64 of PEM".into())
}

/// Why kubelet could never trust its cluster. Offline that is only worth a warning.
pub fn unusable_ca(node: &NodePlan) -> Option<String> {
    let access = node.login.iam_access()?;
    let why = pki::parse_ca(access.ca.as_bytes())
        .err()
        .map(|why| format!("the cluster's certificate authority cannot be used: {why}"));
    why.or((!access.endpoint.starts_with("https://")).then(|| "the API server's endpoint is not https".into()))
}

/// All that a description takes beside the config.
pub struct Inputs<'a> {
    pub instance: &'a Instance,
    pub resources: Resources,
    pub facts: &'a MachineFacts,
    /// `None` if EC2 would not tell.
    pub network: Option<NetworkLimits>,
    /// cloud-init has parts of the user data to run.
    pub has_scripts: bool,
}

struct Cluster {
    name: String,
    endpoint: String,
    ca: String,
    services: IpNet,
    kubelet: Version,
    /// Images are pulled through the SOCI snapshotter.
    uses_soci: bool,
}

fn cluster(mut section: Fields, facts: &MachineFacts, unsupported: &mut Vec<String>) -> Result<Cluster, String> {
    let mut required = |key| section.take_text(key).ok_or(format!("spec.cluster.{key} is missing"));
    let name = required("name")?;
    let endpoint = required("apiServerEndpoint")?;
    let ca = decode_ca(&required("certificateAuthority")?)
        .map_err(|why| format!("spec.cluster.certificateAuthority: {why}"))?;
    let services = required("cidr")?
        .parse()
        .map_err(|_| "spec.cluster.cidr is not a CIDR; write it like 10.100.0.0/16")?;
    check_name(&name)?;
    // kubelet takes an address with no scheme.
    let endpoint = if endpoint.contains("://") {
        endpoint
    } else {
        format!("https://{endpoint}")
    };
    let url = url::Url::parse(&endpoint)
        .ok()
        .filter(|url| url.has_host())
        .ok_or("spec.cluster.apiServerEndpoint is not a URL")?;
    if section.is_on("enableOutpost") {
        return Err("spec.cluster.enableOutpost: the agent does not join local clusters on Outposts".into());
    }
    if url.path() != "/" {
        unsupported.push("the path in spec.cluster.apiServerEndpoint".into());
    }
    // It names only a cluster on Outposts.
    section.ignore(&["id"]);
    unsupported.extend(section.unread());
    let kubelet = facts
        .kubelet
        .ok_or("kubelet's version is not known; for `agent render`, give \"kubelet_version\"")?;
    Ok(Cluster {
        name,
        endpoint: url.origin().ascii_serialization(),
        ca,
        services,
        kubelet,
        uses_soci: false,
    })
}

pub fn describe(config: &NodeConfig, inputs: &Inputs) -> Result<NodePlan, Problem> {
    plan(config, inputs).map_err(|why| Problem::new("NodeConfig", why))
}

fn plan(config: &NodeConfig, inputs: &Inputs) -> Result<NodePlan, String> {
    let mut spec = config.spec();
    let mut unsupported = Vec::new();
    let mut cluster = cluster(spec.section("cluster"), inputs.facts, &mut unsupported)?;
    let mut gates = spec.section("featureGates");
    let mut draft = Draft::new(node_name(&mut gates, inputs)?, unsupported);
    let cluster_label = dns_label(&cluster.name).parse()?;
    let login = login(&cluster, &inputs.instance.region)?;

    cluster.uses_soci = gates.is_on("FastImagePull") && soci::describe(&mut draft, inputs)?;
    let restart_marker = instance::describe(&mut draft, spec.section("instance"), &cluster, inputs)?;
    // At boot, systemd then leaves the start to the agent, which waits for cloud-init.
    let condition = format!("[Unit]\nConditionPathExists={}\n[Service]\n", paths::SCRIPTS_DONE);
    let unit_lines = |service| restart_marker(service) + if inputs.has_scripts { &condition } else { "" };
    containerd::describe(
        &mut draft,
        spec.section("containerd"),
        &cluster,
        inputs,
        unit_lines("containerd"),
    )?;
    let provider = config.environment().remove(PROVIDER_VARIABLE);
    kubelet::describe(
        &mut draft,
        spec.section("kubelet"),
        &cluster,
        inputs,
        unit_lines("kubelet"),
        provider,
    )?;
    for gate in gates.left_over() {
        if gates.take(&gate).is_some_and(|value| value != false) {
            draft.unsupported.push(format!(
                "spec.featureGates.{gate}, which is not a gate that the agent knows"
            ));
        }
    }
    draft.unsupported.extend(spec.unread());
    // Every field is named, so that a new one makes someone decide what it is on EKS.
    Ok(NodePlan {
        name: draft.node_name,
        cluster: cluster_label,
        instance: inputs.instance.clone(),
        // A NodeConfig names no bucket.
        store: StoreUrl::Directory(format!("{}/store", paths::STATE)),
        store_kms_key: None,
        group: None,
        key_generation: 0,
        machine: draft.machine,
        storage: draft.storage,
        network: Network {
            cni: CniSpec::VpcAddOn {
                ipv6: cluster.services.addr().is_ipv6(),
            },
            dns: None,
            routed_pods: Vec::new(),
            needs_ipv6_prefix: false,
        },
        runtime: draft.runtime,
        kubelet: draft.kubelet,
        login,
        etcd: Etcd::None,
        control_plane: None,
        static_pods: Vec::new(),
        protokube: None,
        hooks: Hooks::default(),
        reporting: Reporting::NONE,
        protections: Protections::new(),
        pending_protections: Protections::new(),
        unsupported: draft.unsupported,
    })
}

fn node_name(gates: &mut Fields, inputs: &Inputs) -> Result<String, String> {
    if gates.is_on("InstanceIdNodeName") {
        return Ok(inputs.instance.id.to_string());
    }
    let name = inputs.facts.private_dns_name.as_deref();
    let name = name.ok_or("the instance's private DNS name is not known")?;
    Ok(name.parse::<agent_ports::names::DnsName>()?.to_string())
}

/// EKS allows more in a cluster's name than DNS does. The label only names the cluster in a status.
fn dns_label(cluster_name: &str) -> String {
    let hyphenated = cluster_name.replace('_', "-");
    let shortened: String = hyphenated.trim_end_matches('-').chars().take(63).collect();
    shortened.trim_end_matches('-').to_owned()
}

fn login(cluster: &Cluster, region: &str) -> Result<Login, String> {
    let endpoint = cluster.endpoint.replacen("http://", "https://", 1).parse()?;
    let access = ApiAccess {
        endpoint: cluster.endpoint.clone(),
        server_name: None,
        ca: cluster.ca.clone(),
        credential: Credential::Iam {
            cluster: cluster.name.clone(),
            region: region.to_owned(),
        },
    };
    Ok(Login::Iam(endpoint, access))
}
