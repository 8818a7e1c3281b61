//! The keys of `cluster.toml`. Each value is valid by itself; `checks` looks at them together.
//!
//! The comments on the keys are for users: `reference` makes the manual and the JSON Schema of them.

use agent_model::values::*;
use agent_ports::Filesystem;
use agent_ports::names::{DnsName, GroupName, Label, Version, ZoneId};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::net::IpAddr;

/// These are all the keys of `cluster.toml`. An unknown key is an error. The names that you choose, such as a group's,
/// are not case-sensitive. Validate a file with `agent check`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct ClusterConfig {
    /// The version of this file's format. It must be 1.
    pub version: u32,
    /// These settings are the same for every node of the cluster.
    pub cluster: Cluster,
    /// This table names the Route 53 hosted zone in which nodes publish their DNS records. Leave it out to publish
    /// none.
    pub dns: Option<Dns>,
    /// This table sets up the pod network (CNI).
    ///
    /// With `routes`, each node turns off its EC2 source/destination check, and the control plane keeps a route to each
    /// Node's pod CIDR in every VPC route table that has the tag `kubernetes.io/cluster/<cluster>`. AWS's default quota
    /// is 500 routes in a table. Your security groups must allow traffic from `pod_cidr`.
    pub cni: Cni,
    /// With this table, the nodes join an Amazon EKS cluster. They get the kubelet and containerd settings that nodeadm
    /// would give them, and authenticate with their IAM role. See [EKS](eks.md).
    pub eks: Option<Eks>,
    /// This table configures containerd, the container runtime.
    #[serde(default)]
    pub containerd: Containerd,
    /// This table sets the HTTP proxy for containerd and kubelet, and for the API server if its URL has no password. The proxy that the agent itself uses is set in
    /// [the machine image](image.md#proxies-and-endpoints), because the agent needs it before it can read this file.
    pub proxy: Option<Proxy>,
    /// Each of these tables describes one etcd cluster, such as `[etcd.main]` or `[etcd.events]`. If there are any, one
    /// must be called `main`. See [etcd](etcd.md) and its [EBS volumes](volumes.md).
    #[serde(default, deserialize_with = "distinct_keys")]
    pub etcd: BTreeMap<Label, Etcd>,
    /// This table configures kube-apiserver, kube-controller-manager and kube-scheduler.
    #[serde(default)]
    pub control_plane: ControlPlane,
    /// This table says what the control plane keeps in the cluster. See [Add-ons](addons.md).
    #[serde(default)]
    pub addons: Addons,
    /// Every [protection](security.md#protections) is on in a new cluster. Set one of these keys to `false` to go without
    /// it. A flag or a setting that would undo a protection is an error.
    #[serde(default)]
    pub protections: ProtectionSwitches,
    /// This table schedules etcd backups, which are snapshots in the state store.
    #[serde(default)]
    pub backups: Backups,
    /// This table describes the state store: the S3 bucket that holds this file, the cluster's keys and its backups.
    #[serde(default)]
    pub store: StoreSettings,
    /// This table says where nodes report their status.
    #[serde(default)]
    pub status: Reporting,
    /// Any keys of a group, from which every group starts. A group's own table is merged over the one here, and its own
    /// value or list replaces the one here.
    #[serde(default)]
    #[cfg_attr(test, schemars(with = "serde_json::Map<String, serde_json::Value>"))]
    pub defaults: toml::Table,
    /// A group is a set of instances with the same settings, like a kOps instance group or an EKS node group.
    ///
    /// An instance in a group with role `etcd` attaches one etcd member's volumes and runs only etcd. Its kubelet is
    /// standalone, so `kubectl get nodes` does not list it. If no group has that role, etcd runs on the instances with
    /// role `control-plane`.
    #[serde(deserialize_with = "distinct_keys")]
    pub groups: BTreeMap<GroupName, Group>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Cluster {
    /// The cluster's name, which must be a domain name such as `prod.example.com`. It is part of the tags of etcd's
    /// volumes and of the names of DNS records.
    pub name: DnsName,
    /// The version of Kubernetes, such as `1.34.1`. A version older than 1.27.0 gets a warning, and a control plane
    /// that the agent runs needs 1.31.0 or later. This key installs neither kubelet nor kubeadm: they come from the
    /// machine image.
    pub kubernetes_version: Version,
    /// The URL at which nodes reach the Kubernetes API server, as `https://host[:port]`.
    pub api_endpoint: ApiEndpoint,
    /// The CIDR range for the cluster IPs of Services. For dual-stack, give an IPv4 and an IPv6 range with a comma
    /// between them.
    pub service_cidr: Cidrs,
    /// The CIDR range for the addresses of pods. It is written like `service_cidr`, and must not overlap it. The CNI
    /// modes `bridge` and `ptp` require it.
    pub pod_cidr: Option<Cidrs>,
    /// The DNS domain of Services inside the cluster, which is kubelet's `clusterDomain`. Default: `cluster.local`.
    pub dns_domain: Option<DnsName>,
    /// The address of the DNS server that pods use, which is kubelet's `clusterDNS`. A cluster from Kubespray has it at
    /// the third address of `service_cidr`, or at 169.254.25.10 with NodeLocal DNSCache. Default: The tenth address of
    /// `service_cidr`.
    pub cluster_dns: Option<IpAddr>,
    /// Set this to `external` if you run the AWS cloud controller manager. Each Node then stays tainted until that
    /// controller initialises it, and the agent leaves VPC routes and the deletion of Nodes to it. The Node's
    /// `providerID` is set with `none` too. Default: `none`.
    #[serde(default)]
    pub cloud_provider: CloudProvider,
    /// How Nodes are named: `instance-id` or `private-dns-name`. The second gives
    /// `ip-10-0-0-1.<region>.compute.internal`, which is built from the instance's IP address and never from its
    /// hostname. With `[eks]`, `instance-id` needs an EKS access entry of type `EC2`. Default: `instance-id`, or
    /// `private-dns-name` with `[eks]`.
    pub node_name: Option<NodeNaming>,
    /// The container registry from which the images of the control plane, etcd, the add-ons and the pause container are
    /// pulled. Default: `registry.k8s.io`.
    pub image_repository: Option<Image>,
    /// The folder of a registry that has the image `coredns`. Set it to `image_repository` if your registry has CoreDNS
    /// beside the other images, as `kubeadm config images list` names it. Default: `coredns` in `image_repository`, as
    /// on `registry.k8s.io` and its mirrors.
    pub coredns_repository: Option<Image>,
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
    /// The name of the hosted zone, such as `example.com`.
    pub zone: Option<DnsName>,
    /// The ID of the hosted zone. It saves a call to Route 53, and is never ambiguous. If `zone` is set too, the ID is
    /// used.
    pub zone_id: Option<ZoneId>,
    /// Set this to `public` or `private` to choose between two hosted zones with the same name (split-horizon DNS).
    /// Default: Either kind.
    pub visibility: Option<Visibility>,
    /// The TTL of the DNS records, in seconds. Default: 60.
    pub ttl: Option<u32>,
    /// Whether each API server adds its private IP address to the DNS name `api.internal.<cluster>`. Default: `true`.
    pub api_internal: Option<bool>,
    /// Whether each API server adds its public IP address to the DNS name `api.<cluster>`. One that has no public
    /// address adds its private one. Default: `false`.
    #[serde(default)]
    pub api_public: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Eks {
    /// The name of the EKS cluster. It is case-sensitive.
    pub name: String,
    /// The EKS cluster's CA certificate, in PEM or in base64 as `aws eks describe-cluster` prints it.
    pub certificate_authority: String,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Cni {
    /// Where the CNI config comes from. Use `daemonset` for Cilium, Calico, the Amazon VPC CNI or any other add-on that
    /// installs its own: the agent then writes none. With `bridge` or `ptp`, the agent writes a config for that plugin
    /// from the Node's pod CIDR. With `conflist`, it writes the one that you give.
    pub mode: CniMode,
    /// The CNI config list for mode `conflist`, as a string of JSON.
    pub conflist: Option<Conflist>,
    /// The directory that holds the CNI plugins. Debian's package puts them in `/usr/lib/cni`. Default: `/opt/cni/bin`.
    pub bin_dir: Option<AbsolutePath>,
    /// The MTU of the pods' interfaces, in modes `bridge` and `ptp`. Default: The MTU of the interface that has the
    /// default route.
    pub mtu: Option<u32>,
    /// Whether traffic from pods that leaves the node gets the node's IP address as its source (SNAT), in modes
    /// `bridge` and `ptp`. Default: `true`.
    pub masquerade: Option<bool>,
    /// Whether pods on different nodes reach each other through VPC route tables, under their own IP addresses, in
    /// modes `bridge` and `ptp`. Default: `true`, unless there is no `[etcd]` table or `control_plane.managed` is
    /// `false`.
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
    /// The image of the pause (sandbox) container. Default: `pause:3.10.1` in `image_repository`.
    pub sandbox_image: Option<Image>,
    /// The registry mirrors to try first, for each registry or for `"*"`, such as
    /// `{ "docker.io" = ["https://mirror.example.com"] }`. If a mirror's URL contains `/v2/`, as that of an ECR
    /// pull-through cache does, the agent sets containerd's `override_path` for it.
    #[serde(default, deserialize_with = "distinct_keys")]
    pub mirrors: BTreeMap<Registry, Vec<MirrorUrl>>,
    /// Each of these tables gives the login for a registry or a mirror. `NAME` is its host, in quotes, with any port.
    #[serde(default, deserialize_with = "distinct_keys")]
    pub logins: BTreeMap<Registry, RegistryLogin>,
    /// Settings to merge over the `config.toml` that the agent generates. That file has config version 2 for containerd
    /// 1.7 and version 3 for containerd 2.x. To serve both, give each version's tables: a node takes its own, and
    /// refuses a config that has only the other's. containerd reads
    /// registry hosts from `/etc/containerd/certs.d`, unless you set its older `registry.mirrors` here.
    #[serde(default)]
    #[cfg_attr(test, schemars(with = "serde_json::Map<String, serde_json::Value>"))]
    pub config: toml::Table,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct RegistryLogin {
    /// The name of the [secret](configuration.md#secrets) that holds `user:password`.
    pub secret: SecretName,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct GroupContainerd {
    /// Settings to merge over `config` under `[containerd]`.
    #[cfg_attr(test, schemars(with = "serde_json::Map<String, serde_json::Value>"))]
    pub config: toml::Table,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum Gpu {
    Nvidia,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Addons {
    /// The files and folders of Kubernetes manifests to apply, by their paths from this file's folder. `init` and
    /// `publish` upload them.
    pub manifests: Vec<String>,
    /// Whether the cluster has kube-proxy. Turn it off if Cilium or another add-on replaces it. Default: `true`.
    pub kube_proxy: Option<bool>,
    /// Any fields of `KubeProxyConfiguration`, such as `{ mode = "nftables" }`.
    #[cfg_attr(test, schemars(with = "serde_json::Map<String, serde_json::Value>"))]
    pub kube_proxy_config: toml::Table,
    /// Whether the cluster has kubeadm's CoreDNS. Default: `true`.
    pub coredns: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Mount {
    /// The folder on the node, which is made if it does not exist. The pods see it at the same path.
    pub path: PlainPath,
    /// Whether the pods may write in it. Default: `false`.
    #[serde(default)]
    pub writable: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Proxy {
    /// The proxy's URL, as `http://host:port` or `https://host:port`.
    pub url: ProxyUrl,
    /// More hosts, domains and CIDR ranges to reach without the proxy (`NO_PROXY`). Private addresses, `.internal`, the
    /// API server and the cluster's own names and ranges never go through it.
    #[serde(default)]
    pub no_proxy: Vec<NoProxy>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Etcd {
    /// The names of the etcd members, such as `["a", "b", "c"]`. A member is one etcd server with an EBS volume of its
    /// own, and whichever instance attaches that volume runs it. An etcd cluster other than `main` must list the
    /// members of `main`, or some of them. The list is used only when the etcd cluster is first created: after that,
    /// change its members with `agent cluster member`.
    pub members: Vec<Label>,
    /// The filesystem for new volumes: `ext4` or `xfs`. `xfs` needs xfsprogs in the machine image. A volume that is
    /// already formatted keeps its filesystem. Default: `ext4`.
    #[serde(default)]
    pub filesystem: Filesystem,
    /// The container image of etcd. It must be etcd 3.5.10 or later, and must contain `etcdutl` as well as `etcd`. It
    /// does not change with `kubernetes_version`. Default: `etcd:3.5.33-0` in `image_repository`.
    pub image: Option<Image>,
    /// Settings to merge over etcd's config file, such as `{ quota-backend-bytes = 4294967296 }`.
    #[serde(default)]
    #[cfg_attr(test, schemars(with = "serde_json::Map<String, serde_json::Value>"))]
    pub settings: toml::Table,
    /// Whether each member serves its metrics and its health, and nothing else, to the network: in plain HTTP, on port 2381
    /// for `main`. Default: `false`, which serves them only on loopback.
    #[serde(default)]
    pub expose_metrics: bool,
    /// The ARN of the KMS key that encrypts the EBS volumes, if it is a customer managed key. Only `agent iam-policy`
    /// uses it, to allow the use of that key.
    pub kms_key: Option<KmsKey>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct ControlPlane {
    /// Whether the agent runs etcd and the control plane. Set it to `false` if another tool does. The agent then only
    /// mounts each etcd member's volumes and publishes its DNS records, and nodes with role `control-plane` join with a
    /// bootstrap token, as workers do. Default: `true` if the state store holds the cluster's private keys in
    /// `pki/private/`, where `agent cluster init` puts them, and otherwise `false`.
    pub managed: Option<bool>,
    /// The port on which the API servers listen. Default: The port of `api_endpoint`, if its host is an IP address or
    /// one of the API's names that `[dns]` publishes. Any other host is taken for a load balancer, and the port is then
    /// 6443.
    pub port: Option<std::num::NonZeroU16>,
    /// More DNS names and IP addresses for the API servers' certificates (SANs, like kubeadm's `certSANs`).
    pub extra_names: Vec<HostName>,
    /// Extra flags for kube-apiserver, such as `{ v = 2 }`. They are passed to kubeadm as `extraArgs`. A list repeats
    /// the flag, and `$(NAME)` in a value is not expanded. `enable-admission-plugins` adds to `NodeRestriction`.
    pub api_server_flags: BTreeMap<FlagName, FlagValues>,
    /// Extra flags for kube-controller-manager, written like `api_server_flags`.
    pub controller_manager_flags: BTreeMap<FlagName, FlagValues>,
    /// Extra flags for kube-scheduler, written like `api_server_flags`.
    pub scheduler_flags: BTreeMap<FlagName, FlagValues>,
    /// Each of these tables describes a file for the control plane, such as an audit policy or an authentication config.
    /// `NAME` is its path, in quotes. It is mounted at that path in each pod whose flags name it, directly or through
    /// another such file, and a change restarts only those pods. A file that none names is mounted in all three.
    #[serde(deserialize_with = "distinct_keys")]
    pub files: BTreeMap<PlainPath, ExtraFile>,
    /// Each of these tables describes a folder of the node that the three pods see, such as that of a KMS plugin's socket.
    pub mounts: Vec<Mount>,
    /// The environment variables of the three pods, such as `{ GOGC = 50 }`.
    pub env: BTreeMap<VariableName, Setting>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct StoreSettings {
    /// The ARN of the KMS key with which nodes and commands encrypt what they write to the bucket (SSE-KMS). Default:
    /// The bucket's default encryption.
    pub kms_key: Option<KmsKey>,
    /// Set this to `true` if your user data [pins an S3 object version](operating.md#pinning-a-config) of this file
    /// with `config_version`. Only `agent iam-policy` uses it, to allow `s3:GetObjectVersion`. Default: `false`.
    #[serde(default)]
    pub versioned: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Group {
    /// What the group's instances are: `worker`, `control-plane` or `etcd`.
    pub role: Role,
    /// The number of instances that you run in this group. It launches none. Only `agent check` uses it, to warn if
    /// there are more instances than etcd members, or than a route table or `pod_cidr` has room for.
    pub instances: Option<u32>,
    /// The Node labels to set besides those for the zone, region and instance type. kubelet may not set most keys under
    /// `kubernetes.io` and `k8s.io`, so the control plane adds those, if it is the agent's.
    #[serde(default)]
    pub labels: BTreeMap<LabelKey, LabelValue>,
    /// The taints with which the Node registers, each as `key=value:Effect`. With role `control-plane` they add
    /// to the control-plane taint, unless the list is empty. Default: None but that one.
    pub taints: Option<Vec<Taint>>,
    /// Whether each node publishes the DNS record `<instance id>.nodes.internal.<cluster>`. Default: `false`.
    #[serde(default)]
    pub publish_dns: bool,
    /// The kernel modules to load besides `overlay` and `br_netfilter`.
    #[serde(default)]
    pub kernel_modules: Vec<Module>,
    /// The sysctls to set besides those for IP forwarding and bridges, such as `{ "vm.max_map_count" = 262144 }`.
    #[serde(default)]
    pub sysctls: BTreeMap<SysctlKey, Setting>,
    /// Any fields of `KubeletConfiguration`, such as `{ maxPods = 50 }`. A table is merged with the agent's
    /// [default](configuration.md#kubelets-defaults) for that field, and a list replaces it. `evictionHard` adds to
    /// kubelet's own thresholds; set one to `"0%"` to turn it off.
    #[serde(default)]
    #[cfg_attr(test, schemars(with = "serde_json::Map<String, serde_json::Value>"))]
    pub kubelet: toml::Table,
    /// Extra command-line flags for kubelet, such as `{ v = 2 }`.
    #[serde(default)]
    pub kubelet_flags: BTreeMap<FlagName, Setting>,
    /// This table configures containerd on this group's nodes.
    #[serde(default)]
    pub containerd: GroupContainerd,
    /// Set this to `nvidia` to run containers with `/usr/bin/nvidia-container-runtime`. The machine image must have it, and
    /// the driver.
    pub gpu: Option<Gpu>,
    /// Whether to set kubelet's `maxPods` to the number of pods that the Amazon VPC CNI has addresses for. That is ENIs
    /// × (IPv4 addresses per ENI − 1) + 2, by EC2's limits for the instance type. Default: `false`.
    #[serde(default)]
    pub max_pods_from_network: bool,
    /// The path of the program `ecr-credential-provider`, from which kubelet then gets credentials for images in Amazon
    /// ECR. With this key, `agent iam-policy` allows pulls from ECR.
    pub ecr_credential_provider: Option<PlainPath>,
    /// The name of the Auto Scaling group's [launch lifecycle hook](auto-scaling.md#the-launch-hook). The agent
    /// completes the hook once the node works.
    pub launch_hook: Option<HookName>,
    /// The name of the Auto Scaling group's termination lifecycle hook. The agent completes the hook once the node has
    /// [removed its DNS records and detached its etcd volumes](auto-scaling.md#leaving).
    pub termination_hook: Option<HookName>,
    /// The container images to pull while the instance waits in a [warm pool](auto-scaling.md#warm-pools).
    #[serde(default)]
    pub warm_images: Vec<Image>,
    /// Whether containerd and kubelet keep their data on the instance's local NVMe disks
    /// ([instance store](extras.md#instance-store)). Default: `false`.
    #[serde(default)]
    pub instance_store: bool,
    /// Each of these tables describes an EBS [data volume](extras.md#data-volumes) that the node attaches and mounts.
    #[serde(default)]
    pub volumes: Vec<DataVolume>,
    /// Each of these tables describes a [file](extras.md#files-and-units) to write on the node. `NAME` is the file's
    /// path, in quotes.
    #[serde(default, deserialize_with = "distinct_keys")]
    pub files: BTreeMap<PlainPath, ExtraFile>,
    /// The [systemd units](extras.md#files-and-units) to install. Each key is a unit's name, and its value is the text
    /// of the unit file.
    #[serde(default, deserialize_with = "distinct_keys")]
    pub units: BTreeMap<UnitName, String>,
    /// Each of these tables describes a [program to download](extras.md#binaries) and install on the node.
    #[serde(default, deserialize_with = "distinct_keys")]
    pub binaries: BTreeMap<ProgramName, Binary>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct ExtraFile {
    /// The text of the file. Give this or `secret`.
    pub content: Option<String>,
    /// The name of the [secret](configuration.md#secrets) that holds the file's bytes.
    pub secret: Option<SecretName>,
    /// The file's permissions, in octal and in quotes. Default: `"0644"`, or `"0600"` for a secret.
    pub mode: Option<Mode>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, serde::Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    ControlPlane,
    Etcd,
    Worker,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct ProtectionSwitches {
    /// Whether Secrets are encrypted in etcd and its backups. Without it, those that are encrypted stay readable, unless
    /// you give an `encryption-provider-config` of your own. Default: `true`.
    pub secrets_encryption: Option<bool>,
    /// Whether Pod Security `baseline` is enforced in every namespace but `kube-system` and those with a level of their
    /// own. Default: `true`.
    pub pod_security: Option<bool>,
    /// Whether the API servers keep an audit log. Default: `true`.
    pub audit_log: Option<bool>,
    /// Whether creating a NetworkPolicy is refused in the CNI modes `bridge` and `ptp`, which enforce none. Set it to
    /// `false` if an add-on enforces them, or if you accept that they have no effect. Default: `true`.
    pub network_policy_guard: Option<bool>,
    /// Whether a client with no credentials may ask only for the API server's health. Default: `true`.
    pub limited_anonymous: Option<bool>,
    /// Whether a pod's token expires after its hour, and not after a year. Default: `true`.
    pub short_tokens: Option<bool>,
    /// Whether the control plane has no profiling and only strong ciphers, and keeps no `super-admin.conf`. Default:
    /// `true`.
    pub control_plane_hardening: Option<bool>,
    /// Whether kubelet gives pods the default seccomp profile and a limit on processes, leaves the kernel's settings
    /// alone, and has only strong ciphers. Default: `true`.
    pub kubelet_hardening: Option<bool>,
    /// Whether etcd's members compare their data, at start and after each compaction. Default: `true`.
    pub etcd_corruption_check: Option<bool>,
    /// Whether control-plane Nodes have the control-plane taint beside their group's `taints`. Default: `true`.
    pub control_plane_taint: Option<bool>,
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
