//! The keys of `cluster.toml`. Each value is valid by itself; `checks` looks at them together.

use super::extra_values::*;
use super::values::*;
use crate::names::{DnsName, GroupName, Label, Version, ZoneId};
use crate::ports::Filesystem;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

/// The etcd cluster whose volume is a slot's lock.
pub const MAIN_ETCD: &str = "main";
/// The etcd cluster in which the API server keeps Events, if there is one.
pub const EVENTS_ETCD: &str = "events";

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClusterConfig {
    pub version: u32,
    pub cluster: Cluster,
    pub dns: Option<Dns>,
    pub cni: Cni,
    #[serde(default)]
    pub containerd: Containerd,
    pub proxy: Option<Proxy>,
    #[serde(default, deserialize_with = "distinct_keys")]
    pub etcd: BTreeMap<Label, Etcd>,
    #[serde(default)]
    pub control_plane: ControlPlane,
    #[serde(default)]
    pub backups: Backups,
    #[serde(default)]
    pub store: StoreSettings,
    #[serde(default)]
    pub status: Reporting,
    #[serde(deserialize_with = "distinct_keys")]
    pub groups: BTreeMap<GroupName, Group>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cluster {
    pub name: DnsName,
    pub kubernetes_version: Version,
    pub api_endpoint: ApiEndpoint,
    pub service_cidr: Cidrs,
    pub pod_cidr: Option<Cidrs>,
    pub dns_domain: Option<DnsName>,
    pub cluster_dns: Option<IpAddr>,
    #[serde(default)]
    pub cloud_provider: CloudProvider,
    #[serde(default)]
    pub node_name: NodeNaming,
    pub image_repository: Option<Image>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CloudProvider {
    #[default]
    None,
    External,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NodeNaming {
    #[default]
    InstanceId,
    PrivateDnsName,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Dns {
    pub zone: Option<DnsName>,
    pub zone_id: Option<ZoneId>,
    pub visibility: Option<Visibility>,
    pub ttl: Option<u32>,
    pub api_internal: Option<bool>,
    #[serde(default)]
    pub api_public: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Visibility {
    Public,
    Private,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cni {
    pub mode: CniMode,
    pub conflist: Option<Conflist>,
    pub bin_dir: Option<AbsolutePath>,
    pub mtu: Option<u32>,
    pub masquerade: Option<bool>,
    pub routes: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CniMode {
    Bridge,
    Ptp,
    Conflist,
    Daemonset,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Containerd {
    pub sandbox_image: Option<Image>,
    #[serde(default, deserialize_with = "distinct_keys")]
    pub mirrors: BTreeMap<Registry, Vec<MirrorUrl>>,
    /// Merged over the generated config.
    #[serde(default)]
    pub config: toml::Table,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Proxy {
    pub url: ProxyUrl,
    #[serde(default)]
    pub no_proxy: Vec<NoProxy>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Etcd {
    pub members: Vec<Label>,
    #[serde(default)]
    pub filesystem: Filesystem,
    pub image: Option<Image>,
    /// Merged over the generated config file.
    #[serde(default)]
    pub settings: toml::Table,
    /// The volumes' key. Only the IAM policy needs it.
    pub kms_key: Option<KmsKey>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ControlPlane {
    /// Whether the agent runs etcd and the API servers. Left out, it does if the store has their keys.
    pub managed: Option<bool>,
    pub port: Option<std::num::NonZeroU16>,
    pub extra_names: Vec<HostName>,
    pub api_server_flags: BTreeMap<FlagName, Setting>,
    pub controller_manager_flags: BTreeMap<FlagName, Setting>,
    pub scheduler_flags: BTreeMap<FlagName, Setting>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Backups {
    pub enabled: bool,
    pub every: Period,
    pub keep: u32,
}

impl Default for Backups {
    fn default() -> Self {
        Self { enabled: true, every: Period(std::time::Duration::from_secs(3600)), keep: 7 * 24 }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StoreSettings {
    pub kms_key: Option<KmsKey>,
    /// Boot configs pin versions of this file. Only the IAM policy needs to know.
    #[serde(default)]
    pub versioned: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reporting {
    #[serde(default)]
    pub report_to_store: bool,
    pub metrics_listen: Option<SocketAddr>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Group {
    pub role: Role,
    pub instances: Option<u32>,
    #[serde(default)]
    pub labels: BTreeMap<LabelKey, LabelValue>,
    pub taints: Option<Vec<Taint>>,
    #[serde(default)]
    pub publish_dns: bool,
    #[serde(default)]
    pub kernel_modules: Vec<Module>,
    #[serde(default)]
    pub sysctls: BTreeMap<SysctlKey, Setting>,
    /// Any `KubeletConfiguration` field.
    #[serde(default)]
    pub kubelet: toml::Table,
    #[serde(default)]
    pub kubelet_flags: BTreeMap<FlagName, Setting>,
    #[serde(default)]
    pub max_pods_from_network: bool,
    pub ecr_credential_provider: Option<PlainPath>,
    pub launch_hook: Option<HookName>,
    pub termination_hook: Option<HookName>,
    #[serde(default)]
    pub warm_images: Vec<Image>,
    #[serde(default)]
    pub instance_store: bool,
    #[serde(default)]
    pub volumes: Vec<DataVolume>,
    #[serde(default, deserialize_with = "distinct_keys")]
    pub files: BTreeMap<PlainPath, ExtraFile>,
    #[serde(default, deserialize_with = "distinct_keys")]
    pub units: BTreeMap<UnitName, String>,
    #[serde(default, deserialize_with = "distinct_keys")]
    pub binaries: BTreeMap<ProgramName, Binary>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DataVolume {
    pub select: Selector,
    pub mount: PlainPath,
    #[serde(default)]
    pub filesystem: Filesystem,
    /// Only the IAM policy needs it.
    pub kms_key: Option<KmsKey>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ExtraFile {
    pub content: String,
    pub mode: Option<Mode>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Binary {
    pub sha256: Sha256,
    pub urls: Vec<Download>,
    pub directory: Option<PlainPath>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    ControlPlane,
    Etcd,
    Worker,
}

impl ClusterConfig {
    /// etcd runs on the groups made for it, or else on the control plane.
    pub fn runs_etcd(&self, group: &Group) -> bool {
        Some(group.role) == self.etcd_role()
    }

    pub(super) fn etcd_role(&self) -> Option<Role> {
        let dedicated = self.groups.values().any(|group| group.role == Role::Etcd);
        (!self.etcd.is_empty()).then_some(if dedicated { Role::Etcd } else { Role::ControlPlane })
    }

    /// Whether pods reach each other through VPC routes.
    pub fn routes_pods(&self) -> bool {
        let by_default = self.is_managed() != Some(false);
        matches!(self.cni.mode, CniMode::Bridge | CniMode::Ptp) && self.cni.routes.unwrap_or(by_default)
    }

    /// Whether the agent runs the control plane, unless only the store can tell.
    pub fn is_managed(&self) -> Option<bool> {
        if self.etcd.is_empty() { Some(false) } else { self.control_plane.managed }
    }

    /// Every slot's name, until the cluster is founded.
    pub fn members(&self) -> &[Label] {
        self.etcd.iter().find(|(name, _)| &***name == MAIN_ETCD).map_or(&[], |(_, main)| &main.members)
    }
}

/// Names are case-blind, so `[groups.Nodes]` must not silently replace `[groups.nodes]`.
fn distinct_keys<'de, D, K, V>(deserializer: D) -> Result<BTreeMap<K, V>, D::Error>
where
    D: serde::Deserializer<'de>,
    K: std::str::FromStr<Err = String> + Ord,
    V: Deserialize<'de>,
{
    let mut map = BTreeMap::new();
    for (name, value) in BTreeMap::<String, V>::deserialize(deserializer)? {
        if map.insert(name.parse().map_err(serde::de::Error::custom)?, value).is_some() {
            return Err(serde::de::Error::custom(format!("`{name}` is there twice, in two spellings; rename one")));
        }
    }
    Ok(map)
}
