//! The keys of `cluster.toml`. Each value is valid by itself; `checks` looks at them together.
//!
//! The comments on the keys are for users: `reference` makes the manual and the JSON Schema of them.

use agent_model::etcd_names::MAIN_ETCD;
use agent_model::values::*;
use agent_ports::Filesystem;
use agent_ports::names::{DnsName, GroupName, Label, Version, ZoneId};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::net::IpAddr;

/// Every key of `cluster.toml`. Unknown keys are errors, and names may be in any case. Check a file with `agent check`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct ClusterConfig {
    /// The format of this file, which is 1.
    pub version: u32,
    /// What every node must agree on.
    pub cluster: Cluster,
    /// The Route 53 zone for the cluster's records. Leave it out to publish nothing.
    pub dns: Option<Dns>,
    /// The pods' network.
    ///
    /// With `routes`, each node turns off its source/destination check, and the control plane keeps a route for each
    /// Node in every route table that has the tag `kubernetes.io/cluster/<cluster>`. AWS's default quota is 500 routes
    /// in a table. Security groups must admit `pod_cidr`.
    pub cni: Cni,
    /// The EKS cluster that the groups join. They then get nodeadm's settings, and log in with their role. See
    /// [EKS](eks.md).
    pub eks: Option<Eks>,
    /// The container runtime.
    #[serde(default)]
    pub containerd: Containerd,
    /// For containerd and kubelet. The agent's own is set in [the image](image.md#proxies-and-endpoints), since it
    /// needs one to read this file.
    pub proxy: Option<Proxy>,
    /// If there is any, one must be called `main`. See [etcd](etcd.md) and its [volumes](volumes.md).
    #[serde(default, deserialize_with = "distinct_keys")]
    pub etcd: BTreeMap<Label, Etcd>,
    /// The API servers, controller managers and schedulers.
    #[serde(default)]
    pub control_plane: ControlPlane,
    /// Snapshots of etcd, in the store.
    #[serde(default)]
    pub backups: Backups,
    /// The bucket.
    #[serde(default)]
    pub store: StoreSettings,
    /// Where nodes report.
    #[serde(default)]
    pub status: Reporting,
    /// Instances that are set up alike.
    ///
    /// Groups with role `etcd` take slots and run only etcd, with kubelet standalone and no Node. If there is no such
    /// group, those with role `control-plane` take the slots too.
    #[serde(deserialize_with = "distinct_keys")]
    pub groups: BTreeMap<GroupName, Group>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Cluster {
    /// A domain name. It is part of volume tags and of records.
    pub name: DnsName,
    /// Before 1.27.0 draws a warning, and the agent runs control planes from 1.31.0. kubelet and kubeadm come from the
    /// image.
    pub kubernetes_version: Version,
    /// `https://host[:port]`.
    pub api_endpoint: ApiEndpoint,
    /// One range, or one of each IP family with a comma between.
    pub service_cidr: Cidrs,
    /// In the form of `service_cidr`, which it must not overlap. `bridge` and `ptp` require it.
    pub pod_cidr: Option<Cidrs>,
    /// The cluster's own DNS domain. Default: `cluster.local`.
    pub dns_domain: Option<DnsName>,
    /// The name server that pods get. Kubespray uses the third address, or 169.254.25.10. Default: The tenth address of
    /// `service_cidr`.
    pub cluster_dns: Option<IpAddr>,
    /// `external` leaves the Node tainted until a cloud controller initialises it. It also leaves routes and the
    /// deleting of Nodes to that controller. The provider id is set either way. Default: `none`.
    #[serde(default)]
    pub cloud_provider: CloudProvider,
    /// `private-dns-name` gives `ip-10-0-0-1.<region>.compute.internal`, built from the address and never from the
    /// hostname. Under `[eks]`, `instance-id` needs an access entry of type `EC2`. Default: `instance-id`, and under
    /// `[eks]` `private-dns-name`.
    pub node_name: Option<NodeNaming>,
    /// Where the images of the control plane, etcd, the add-ons and the sandbox come from. Default: `registry.k8s.io`.
    pub image_repository: Option<Image>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum CloudProvider {
    #[default]
    None,
    External,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum NodeNaming {
    InstanceId,
    PrivateDnsName,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Dns {
    /// The hosted zone's name.
    pub zone: Option<DnsName>,
    /// The zone's id, which saves a look-up and is never ambiguous. It wins over `zone`.
    pub zone_id: Option<ZoneId>,
    /// `public` or `private`, to choose between zones of one name. Default: Either.
    pub visibility: Option<Visibility>,
    /// In seconds. Default: 60.
    pub ttl: Option<u32>,
    /// Each API server adds its address to `api.internal.<cluster>`. Default: `true`.
    pub api_internal: Option<bool>,
    /// Each API server adds its public address, if it has one, to `api.<cluster>`. Default: `false`.
    #[serde(default)]
    pub api_public: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Eks {
    /// The cluster's name in EKS, where case counts.
    pub name: String,
    /// Its CA, in PEM or as `aws eks describe-cluster` prints it.
    pub certificate_authority: String,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Cni {
    /// `bridge` or `ptp`, from the Node's pod CIDR; `conflist`, your own; `daemonset`, to write nothing.
    pub mode: CniMode,
    /// The JSON for mode `conflist`, as a string.
    pub conflist: Option<Conflist>,
    /// Where the plugins are. Debian's package uses `/usr/lib/cni`. Default: `/opt/cni/bin`.
    pub bin_dir: Option<AbsolutePath>,
    /// For `bridge` and `ptp`. Default: That of the default route's interface.
    pub mtu: Option<u32>,
    /// For `bridge` and `ptp`: hide pods behind the node's address for traffic that leaves the node. Default: `true`.
    pub masquerade: Option<bool>,
    /// For `bridge` and `ptp`: pods reach each other through the VPC, under their own addresses. Default: `true`,
    /// unless there is no etcd or `managed = false`.
    pub routes: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum CniMode {
    Bridge,
    Ptp,
    Conflist,
    Daemonset,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Containerd {
    /// The pause container's image. Default: `pause:3.10.1` in `image_repository`.
    pub sandbox_image: Option<Image>,
    /// For each registry, or `"*"`, the mirrors to try first: `{ "docker.io" = ["https://mirror.example.com"] }`. A
    /// path with `/v2/` in it is used whole.
    #[serde(default, deserialize_with = "distinct_keys")]
    pub mirrors: BTreeMap<Registry, Vec<MirrorUrl>>,
    /// A table merged over the generated `config.toml`, which has format 2 for containerd 1.7 and format 3 for 2.x.
    /// Tables of the other format are refused. Registry hosts are read from `/etc/containerd/certs.d`, unless this sets
    /// containerd's older `registry.mirrors`.
    #[serde(default)]
    #[cfg_attr(test, schemars(with = "serde_json::Map<String, serde_json::Value>"))]
    pub config: toml::Table,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Proxy {
    /// `http://host:port` or `https://host:port`.
    pub url: ProxyUrl,
    /// More hosts, domains and CIDRs to reach directly. Private addresses, `.internal`, the API and the cluster's own
    /// names and ranges always are.
    #[serde(default)]
    pub no_proxy: Vec<NoProxy>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Etcd {
    /// Those of `main`, or some of them. They count only until the cluster is founded.
    pub members: Vec<Label>,
    /// `xfs` needs xfsprogs in the image. It applies only when a volume is formatted. Default: `ext4`.
    #[serde(default)]
    pub filesystem: Filesystem,
    /// It needs `etcd` and `etcdutl`, 3.5.10 or later. It does not follow `kubernetes_version`. Default:
    /// `etcd:3.5.24-0` in `image_repository`.
    pub image: Option<Image>,
    /// A table merged over etcd's config file, such as `{ quota-backend-bytes = 4294967296 }`.
    #[serde(default)]
    #[cfg_attr(test, schemars(with = "serde_json::Map<String, serde_json::Value>"))]
    pub settings: toml::Table,
    /// The ARN of the volumes' key, if it is your own. Only `agent iam-policy` uses it.
    pub kms_key: Option<KmsKey>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct ControlPlane {
    /// `false` if someone else runs etcd and the API servers. Members then get only their volumes and names, and role
    /// `control-plane` joins by token. Default: Whether the store has `pki/private/`.
    pub managed: Option<bool>,
    /// Where the API servers listen. Default: That of `api_endpoint`, or 6443 if that is a load balancer's name.
    pub port: Option<std::num::NonZeroU16>,
    /// More names and addresses for the API servers' certificates.
    pub extra_names: Vec<HostName>,
    /// Passed to kubeadm as extra arguments, such as `{ v = 2 }`. `$(NAME)` is not expanded.
    pub api_server_flags: BTreeMap<FlagName, Setting>,
    /// As `api_server_flags`.
    pub controller_manager_flags: BTreeMap<FlagName, Setting>,
    /// As `api_server_flags`.
    pub scheduler_flags: BTreeMap<FlagName, Setting>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct StoreSettings {
    /// The ARN of the key with which nodes and commands write, by SSE-KMS. Default: The bucket's own encryption.
    pub kms_key: Option<KmsKey>,
    /// Boot configs pin versions of this file. Only `agent iam-policy` uses it. Default: `false`.
    #[serde(default)]
    pub versioned: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Group {
    /// `worker`, `control-plane` or `etcd`.
    pub role: Role,
    /// How many you run. Only `agent check` uses it, to warn of more instances than members or than routes.
    pub instances: Option<u32>,
    /// Added to the zone, region and instance type. Most keys under `kubernetes.io` and `k8s.io` are errors, since
    /// kubelet would not start.
    #[serde(default)]
    pub labels: BTreeMap<LabelKey, LabelValue>,
    /// Each is `key=value:Effect`. Default: The control-plane taint for that role, else none.
    pub taints: Option<Vec<Taint>>,
    /// Publish `<instance id>.nodes.internal.<cluster>`. Default: `false`.
    #[serde(default)]
    pub publish_dns: bool,
    /// Loaded beside `overlay` and `br_netfilter`.
    #[serde(default)]
    pub kernel_modules: Vec<Module>,
    /// Set beside forwarding and the bridge settings, such as `{ "vm.max_map_count" = 262144 }`.
    #[serde(default)]
    pub sysctls: BTreeMap<SysctlKey, Setting>,
    /// Any `KubeletConfiguration` field. Tables merge with the agent's [own](configuration.md#kubelets-defaults), and
    /// lists replace them.
    #[serde(default)]
    #[cfg_attr(test, schemars(with = "serde_json::Map<String, serde_json::Value>"))]
    pub kubelet: toml::Table,
    /// Extra flags, such as `{ v = 2 }`.
    #[serde(default)]
    pub kubelet_flags: BTreeMap<FlagName, Setting>,
    /// Set `maxPods` for the VPC CNI: interfaces × (addresses of each − 1) + 2, as EC2 gives them for the instance
    /// type. Default: `false`.
    #[serde(default)]
    pub max_pods_from_network: bool,
    /// The path of `ecr-credential-provider`, which kubelet then asks for ECR's images. The policy allows pulling.
    pub ecr_credential_provider: Option<PlainPath>,
    /// The [lifecycle hook](auto-scaling.md#the-launch-hook) to hold until the node works.
    pub launch_hook: Option<HookName>,
    /// The lifecycle hook to hold until the node [has left](auto-scaling.md#leaving).
    pub termination_hook: Option<HookName>,
    /// Images to pull in a [warm pool](auto-scaling.md#warm-pools).
    #[serde(default)]
    pub warm_images: Vec<Image>,
    /// Put containerd's and kubelet's directories on [instance store](extras.md#instance-store). Default: `false`.
    #[serde(default)]
    pub instance_store: bool,
    /// [Data volumes](extras.md#data-volumes).
    #[serde(default)]
    pub volumes: Vec<DataVolume>,
    /// [Files](extras.md#files-and-units), each under its path.
    #[serde(default, deserialize_with = "distinct_keys")]
    pub files: BTreeMap<PlainPath, ExtraFile>,
    /// The text of [systemd units](extras.md#files-and-units), each under its name.
    #[serde(default, deserialize_with = "distinct_keys")]
    pub units: BTreeMap<UnitName, String>,
    /// [Programs to download](extras.md#binaries).
    #[serde(default, deserialize_with = "distinct_keys")]
    pub binaries: BTreeMap<ProgramName, Binary>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct ExtraFile {
    /// The file's text.
    pub content: String,
    /// In octal, and in quotes. Default: `"0644"`.
    pub mode: Option<Mode>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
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
        if self.etcd.is_empty() {
            Some(false)
        } else {
            self.control_plane.managed
        }
    }

    /// Every slot's name, until the cluster is founded.
    pub fn members(&self) -> &[Label] {
        self.etcd
            .iter()
            .find(|(name, _)| &***name == MAIN_ETCD)
            .map_or(&[], |(_, main)| &main.members)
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
        if map
            .insert(name.parse().map_err(serde::de::Error::custom)?, value)
            .is_some()
        {
            return Err(serde::de::Error::custom(format!(
                "`{name}` is there twice, in two spellings; rename one"
            )));
        }
    }
    Ok(map)
}
