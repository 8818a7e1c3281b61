//! What a front end needs beside its document, and getting it.

use crate::fault::Kind;
use crate::finding::{Code, Finding};
use crate::kops::gather::Objects;
use crate::machine_facts::MachineFacts;
use crate::names::{DnsName, Label};
use crate::node::Instance;
use crate::ports::{NetworkLimits, Ports};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// It is kept with the document, so that a reboot needs no AWS. It may hold keys.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Gathered {
    pub facts: MachineFacts,
    pub objects: Objects,
    pub members: BTreeSet<Label>,
    /// The user data has parts that cloud-init must run before containerd and kubelet start.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_scripts: bool,
}

/// With the instance type that they are of.
pub type Limits = Option<(String, NetworkLimits)>;

/// `known` is kept unless the instance's type has changed.
pub async fn network_limits(ports: &Ports, instance: &Instance, known: Limits) -> crate::ports::Outcome<Limits> {
    match instance.instance_type.as_ref().filter(|kind| known.as_ref().is_none_or(|known| known.0 != **kind)) {
        Some(kind) => Ok(Some((kind.clone(), ports.ec2.network_limits(&instance.region, kind).await?))),
        None => Ok(known),
    }
}

/// For a node that has joined without them, and must not now be held up by a refusal.
pub async fn network_limits_if_allowed(ports: &Ports, instance: &Instance, known: Limits) -> Result<Limits, Finding> {
    match network_limits(ports, instance, known.clone()).await {
        Err(fault) if matches!(fault.kind, Kind::Denied | Kind::Rejected) => Ok(known),
        limits => Ok(limits?),
    }
}

/// EKS names a Node by what EC2 says, which a VPC's own DHCP options do not change.
pub async fn private_dns_name(ports: &Ports, instance: &Instance) -> Result<String, Finding> {
    let found = ports.ec2.instances(&instance.region, std::slice::from_ref(&instance.id)).await?;
    found.into_iter().find_map(|it| it.private_dns_name).ok_or_else(|| {
        Finding::new(Code::AwsError, "EC2 gives this instance no private DNS name")
            .fixed_by("That passes on a new instance. If it lasts, turn on enableDnsHostnames for the VPC, or the feature gate InstanceIdNodeName.")
    })
}

/// With DHCP options that list several domains, there is one for each.
pub async fn host_names(ports: &Ports) -> Result<Vec<String>, Finding> {
    let answer = ports.metadata.get("meta-data/local-hostname").await.map_err(crate::phases::identity::unreachable)?;
    let answer = String::from_utf8_lossy(&answer.unwrap_or_default()).into_owned();
    Ok(answer.split_whitespace().filter_map(|name| Some(name.parse::<DnsName>().ok()?.to_string())).collect())
}
